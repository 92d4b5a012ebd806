"""A file's bytes, decompressed, in chunks. A cut or corrupt archive is never a short one."""

import contextlib
import dataclasses
import io
import os
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from aiorun.arguments import check_choice
from aiorun.cancellation import check_cancelled
from aiorun.data.formats.extras import need
from aiorun.data.formats.listing import File
from aiorun.errors import DataLossError

CHUNK_BYTES = 1 << 18

_SUFFIXES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zlib": "zlib",
    ".zz": "zlib",
}
_SIGNATURES = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zX": "xz",
    b"(\xb5/\xfd": "zstd",
    b"x\x9c": "zlib",
}


def check_compression(compression: str | None) -> str | None:
    """Return the name in lower case, since TensorFlow's users know "GZIP" and "ZLIB"."""
    if compression is None:
        return None
    check_choice("compression", str(compression).lower(), ["infer", *_SIGNATURES.values()])
    return compression.lower()


def compression_of(file: File, compression: str | None) -> str | None:
    if compression == "infer":
        return _SUFFIXES.get(os.path.splitext(file.name)[1].lower())
    return compression


@dataclasses.dataclass
class Stream:
    """An open file. Offsets count decompressed bytes."""

    name: str
    raw: Any
    compression: str | None

    def chunks(
        self, offset: int, stop: int = sys.maxsize, size: int = CHUNK_BYTES
    ) -> Iterator[bytes]:
        """Yield the bytes from `offset` to `stop`, in chunks of `size` but for the last."""
        pieces: list[bytes] = []
        try:
            self.raw.seek(offset)
            # A decompressor's `read` drops the good bytes that it holds when it meets bad ones.
            read = self.raw.read1 if self.compression else self.raw.read
            boundary = min(offset + size, stop)
            while offset < stop and (piece := read(boundary - offset)):
                pieces.append(piece)
                offset += len(piece)
                if offset == boundary:
                    yield b"".join(pieces)
                    check_cancelled()
                    pieces, boundary = [], min(offset + size, stop)
        except Exception as error:
            if not (self.compression and _is_corruption(error)):
                raise
            if pieces:
                yield b"".join(pieces)
            fault = (
                "is cut short" if isinstance(error, EOFError) else "is corrupt or of another kind"
            )
            raise DataLossError(
                f"{self.name}, offset {offset}: the {self.compression} data {fault} ({error})"
            ) from error
        if pieces:
            yield b"".join(pieces)

    def head(self) -> bytes:
        return next(self.chunks(0, 4), b"")


@contextlib.contextmanager
def open_stream(file: File, compression: str | None) -> Iterator[Stream]:
    compression = compression_of(file, compression)
    with file.open() as raw, _decompressed(raw, compression) as stream:
        yield Stream(file.name, stream, compression)


def compression_hint(head: bytes) -> str:
    """Return advice for an error message if `head` is how a compressed file starts."""
    names = [name for signature, name in _SIGNATURES.items() if head.startswith(signature)]
    return f"it looks compressed: pass compression={names[0]!r}" if names else ""


def _decompressed(raw: IO[bytes], compression: str | None) -> Any:
    if compression is None:
        return contextlib.nullcontext(raw)
    if compression == "zlib":
        return _ZlibFile(raw)
    if compression == "zstd" and sys.version_info < (3, 14):
        need("backports.zstd", "files")  # fsspec's second choice ends a cut file in silence
    return need("fsspec.compression", "files").compr[compression](raw, mode="rb")


def _is_corruption(error: Exception) -> bool:
    """Tell a decompressor's complaint from a failure of the disk or network beneath it."""
    names = ("BadGzipFile", "IsalError", "LZMAError", "ZstdError")  # not all can be imported
    is_bz2 = type(error) is OSError and error.args == ("Invalid data stream",)
    return is_bz2 or isinstance(error, EOFError | zlib.error) or type(error).__name__ in names


class _ZlibFile(io.BufferedIOBase):
    """The bare zlib stream that TensorFlow writes, which neither Python nor fsspec opens."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw = raw
        self._decompressor = zlib.decompressobj()

    def seek(self, offset: int, whence: int = 0) -> int:
        self._raw.seek(0)
        self._decompressor, left = zlib.decompressobj(), offset
        while left and (skipped := self.read1(min(left, CHUNK_BYTES))):
            left -= len(skipped)
        return offset - left

    def read1(self, size: int = CHUNK_BYTES) -> bytes:
        while True:
            if self._decompressor.eof:  # another stream may follow
                if not (data := self._decompressor.unused_data or self._raw.read(1)):
                    return b""
                self._decompressor = zlib.decompressobj()
            else:
                data = self._decompressor.unconsumed_tail or self._raw.read(1 << 14)
            if output := self._decompressor.decompress(data, size):
                return output
            if not data and not self._decompressor.eof:
                raise EOFError("no end-of-stream marker")
