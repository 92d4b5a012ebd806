"""Decompresses a file. Python's own file classes will not do: `bz2` and `lzma` end in silence at a
damaged stream unless it is the first, and none opens the bare zlib stream that TensorFlow writes.
"""

import importlib
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

from aiorun.cancellation import check_cancelled
from aiorun.data.formats.extras import need

_INPUT_BYTES = 1 << 15
_SKIP_BYTES = 1 << 18
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": lambda: importlib.import_module("bz2").BZ2Decompressor(),
    "xz": lambda: importlib.import_module("lzma").LZMADecompressor(),
    "zstd": lambda: need(_ZSTD, "files").ZstdDecompressor(),
    "zlib": zlib.decompressobj,
}


class BadData(Exception):
    """The fault is the content's, and not that of the disk or network beneath it."""


class Decompressed:
    """The content of the compressed streams that follow each other in `raw`."""

    def __init__(self, raw: IO[bytes], compression: str) -> None:
        self._raw = raw
        self._new_decompressor = DECOMPRESSORS[compression]
        self._decompressor = self._new_decompressor()
        self._offset = 0

    def seek(self, offset: int) -> None:
        if offset < self._offset:
            self._raw.seek(0)
            self._decompressor, self._offset = self._new_decompressor(), 0
        while self._offset < offset and self.read(min(offset - self._offset, _SKIP_BYTES)):
            check_cancelled()

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, and none only at the end."""
        while True:
            hungry = False
            if self._decompressor.eof:
                if not (data := self._next_stream()):
                    return b""
                self._decompressor = self._new_decompressor()
            # zlib hands back the input that it had no room for, whereas the others keep it.
            elif not (data := getattr(self._decompressor, "unconsumed_tail", b"")):
                hungry = getattr(self._decompressor, "needs_input", True)
                data = self._raw.read(_INPUT_BYTES) if hungry else b""
            try:
                output: bytes = self._decompressor.decompress(data, size)
            except MemoryError:
                raise
            except Exception as error:
                cure = "" if self._offset else "; if it is not compressed, pass compression=None"
                raise BadData(f"is corrupt or of another kind ({error}){cure}") from error
            if output:
                self._offset += len(output)
                return output
            if hungry and not data and not self._decompressor.eof:
                raise BadData("is cut short")

    def _next_stream(self) -> bytes:
        """Return the first bytes of the next stream, if any. Zeros between streams are padding."""
        data: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not data and (more := self._raw.read(_INPUT_BYTES)):
            data = more.lstrip(b"\0")
        return data
