"""A file's bytes, decompressed, in chunks. A cut or corrupt archive is never a short one."""

import dataclasses
import io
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

READ_BYTES = 1 << 18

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
_KNOWN_START = re.compile(b"|".join(b"(%b)" % start for start in _ADVICE))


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
            return _SUFFIXES.get(file.name[file.name.rfind(".") :].lower())
        return self.compression


class Stream:
    """An open file. Offsets count decompressed bytes.

    `head` is its first chunk, which is read once, however many times a format looks at it.
    """

    def __init__(self, file: File, raw: IO[bytes], compression: str | None) -> None:
        self.name = file.name
        self._compression = compression
        self._source: Any = _decompressed(raw, compression) if compression else raw
        self._offset = 0  # where the source stands
        self._end = sys.maxsize if compression else file.size
        self._fault: DataLossError | None = None  # why nothing can be read past `_end`
        if compression and not file.size:  # Python's gzip alone would take it for an empty archive
            self._break_off(EOFError("the file is empty"))
        self.head = self._read(0, READ_BYTES)

    def chunks(
        self, offset: int, stop: int = sys.maxsize, size: int = READ_BYTES
    ) -> Iterator[bytes]:
        """Yield the bytes from `offset` to `stop`, in chunks of `size` but for the last."""
        while offset < (end := min(offset + size, stop, self._end)):
            chunk = self.head[offset:end]
            if offset + len(chunk) < end:
                check_cancelled()
                chunk += self._read(offset + len(chunk), end)
            if chunk:
                yield chunk
            offset += len(chunk)
        if self._fault is not None and offset < stop:
            raise self._fault

    def _read(self, start: int, stop: int) -> bytes:
        pieces = []
        # A decompressor's `read` drops the good bytes that it holds when it meets bad ones.
        read = self._source.read1 if self._compression else self._source.read
        try:
            if start != self._offset:
                self._offset = start
                self._source.seek(start)
            while (missing := min(stop, self._end) - self._offset) > 0:
                if piece := read(missing):
                    pieces.append(piece)
                    self._offset += len(piece)
                else:
                    self._end = self._offset
        except Exception as error:
            if not (self._compression and _is_corruption(error)):
                raise
            self._break_off(error)
        return b"".join(pieces)

    def _break_off(self, error: Exception) -> None:
        fault = "is cut short" if isinstance(error, EOFError) else "is corrupt or of another kind"
        self._end = self._offset
        self._fault = DataLossError(
            f"{self.name}, offset {self._end}: the {self._compression} data {fault} ({error})"
        )


def advice_on(head: bytes) -> str:
    """Return advice for an error message if `head` is how a known kind of binary file starts."""
    match = _KNOWN_START.match(head)
    return list(_ADVICE.values())[match.lastindex - 1] if match and match.lastindex else ""


def _decompressed(raw: IO[bytes], compression: str) -> Any:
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
        while left and (skipped := self.read1(min(left, READ_BYTES))):
            left -= len(skipped)
        return offset - left

    def read1(self, size: int = READ_BYTES) -> bytes:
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
