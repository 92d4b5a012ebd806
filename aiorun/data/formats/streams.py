"""A file's bytes, decompressed, in chunks. A cut or corrupt archive is never a short one."""

import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import IO

from aiorun.arguments import check_choice, check_count
from aiorun.cancellation import check_cancelled
from aiorun.data.formats.base import Format
from aiorun.data.formats.compression import DECOMPRESSORS, BadData, Decompressed
from aiorun.data.formats.listing import File
from aiorun.errors import DataLossError

READ_BYTES = 1 << 18

_SUFFIXES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".zlib": "zlib",
    ".zz": "zlib",
}
_COMPRESSED_STARTS = {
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
        for name, start in _COMPRESSED_STARTS.items()
    },
    rb"PK\x03\x04": "it looks like a spreadsheet or a zip archive: export it as text, or "
    "pass 'zip://**::' followed by its path",
    rb"\xd0\xcf\x11\xe0": "it looks like a spreadsheet: export it as text",
    rb"(?s:.{257})ustar(?:  )?\x00": "it is a tar archive: pass 'tar://**::' followed by its path",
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
            check_choice("compression", self.compression, ["infer", *DECOMPRESSORS])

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
        self._source = Decompressed(raw, compression) if compression else raw
        self._offset = 0  # where the source stands
        self._end = sys.maxsize if compression else file.size
        self._fault: DataLossError | None = None  # why nothing can be read past `_end`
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
        try:
            if start != self._offset:
                self._offset = start
                self._source.seek(start)
            while (missing := min(stop, self._end) - self._offset) > 0:
                if piece := self._source.read(missing):
                    pieces.append(piece)
                    self._offset += len(piece)
                else:
                    self._end = self._offset
        except BadData as error:
            self._end = self._offset
            self._fault = DataLossError(
                f"{self.name}, offset {self._end}: the {self._compression} data {error}"
            )
        return b"".join(pieces)


def advice_on(head: bytes) -> str:
    """Return advice for an error message if `head` is how a known kind of binary file starts."""
    match = _KNOWN_START.match(head)
    return list(_ADVICE.values())[match.lastindex - 1] if match and match.lastindex else ""
