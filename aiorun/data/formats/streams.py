"""A file's bytes, decompressed, in chunks. A cut or corrupt archive is never a short one."""

import contextlib
import dataclasses
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from aiorun.arguments import check_choice, check_count
from aiorun.cancellation import check_cancelled
from aiorun.data.formats.extras import need
from aiorun.data.formats.listing import File
from aiorun.data.formats.reader import Format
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
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&",
    "xz": rb"\xfd7zX",
    "zstd": rb"\(\xb5/\xfd",
    "zlib": rb"x\x9c",
}
# How files of other kinds start, and what to do about them.
_ADVICE = {
    **{
        start: f"it looks compressed: pass compression={name!r}"
        for name, start in _COMPRESSIONS.items()
    },
    rb"PK\x03\x04": "it looks like a spreadsheet or a zip archive: export it as text, or "
    "pass 'zip://*::' followed by its URL",
    rb"PAR1\x15": "it looks like Parquet: use read_parquet",
}


@dataclasses.dataclass(kw_only=True)
class StreamFormat(Format):
    """A format whose records follow each other in a stream of bytes."""

    compression: str | None = "infer"
    max_record_bytes: int = dataclasses.field(default=64 << 20, compare=False)

    def __post_init__(self) -> None:
        self.max_record_bytes = check_count("max_record_bytes", self.max_record_bytes)
        if self.compression is not None:
            self.compression = str(self.compression).lower()  # TensorFlow's users write "GZIP"
            check_choice("compression", self.compression, ["infer", *_COMPRESSIONS])

    def compression_of(self, file: File) -> str | None:
        if self.compression == "infer":
            return _SUFFIXES.get(os.path.splitext(file.name)[1].lower())
        return self.compression

    @contextlib.contextmanager
    def open(self, file: File) -> Iterator["Stream"]:
        compression = self.compression_of(file)
        if compression and not file.size:  # Python's gzip alone would take it for an empty archive
            raise DataLossError(f"{file.name}, offset 0: the {compression} data is cut short")
        with file.open() as raw, _decompressed(raw, compression) as stream:
            yield Stream(file.name, stream, compression)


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
        return next(self.chunks(0, 8), b"")


def advice_on(head: bytes) -> str:
    """Return advice for an error message if `head` is how a known kind of binary file starts."""
    return next((advice for start, advice in _ADVICE.items() if re.match(start, head)), "")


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
