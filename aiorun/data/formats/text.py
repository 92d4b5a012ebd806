"""Decodes a file into blocks of whole lines, for every text format."""

import codecs
import dataclasses
import io
import sys
from collections.abc import Iterator
from typing import IO, NamedTuple

from aiorun.data.formats.base import Mark, too_large
from aiorun.data.formats.listing import File
from aiorun.data.formats.streams import READ_BYTES, Stream, StreamFormat, advice_on
from aiorun.errors import DataLossError, InvalidArgumentError

# Stands for bytes that do not decode, so that they cost their own line and no other.
UNDECODABLE = "\udcff"
codecs.register_error("aiorun.mark", lambda error: (UNDECODABLE, error.end))

_OTHER_BREAKS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # `splitlines` ends a line at these too
_BYTE_ORDER_MARKS = {
    "\ufeff".encode(name): name
    for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
}


@dataclasses.dataclass(kw_only=True)
class TextFormat(StreamFormat):
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InvalidArgumentError(f"{self.encoding!r} is not a text encoding") from None
        self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")


class Lines(NamedTuple):
    """Whole lines that start at `mark` and fill `size` bytes."""

    mark: Mark
    size: int
    lines: list[str]
    damaged: bool


class Text:
    """An open text file. LF, CRLF and CR each end a line, as they do for `open`."""

    def __init__(self, file: File, raw: IO[bytes], options: TextFormat) -> None:
        self.stream = Stream(file, raw, options.compression_of(file))
        self.limit = options.max_record_bytes
        head = self.stream.head
        bom = next(filter(head.startswith, _BYTE_ORDER_MARKS), b"")
        self.encoding = _BYTE_ORDER_MARKS.get(bom, options.encoding)
        self.lf, self.cr = "\n".encode(self.encoding), "\r".encode(self.encoding)
        self.start, self.stop, self.whole = len(bom), sys.maxsize, True
        advice = advice_on(head)
        if not advice and b"\0" in head[:4] and len(self.lf) == 1:
            advice = "if it is text, pass its encoding, such as encoding='utf-16-le'"
        if head and self.encoding in ("utf-16", "utf-32"):
            advice = f"it has no byte-order mark: pass encoding='{self.encoding}-le', or -be"
        if advice:
            raise DataLossError(f"{self.where(1)}: this is not {self.encoding} text; {advice}")

    def narrow(self, start: int, stop: int) -> None:
        """Keep to a range of bytes, with both of its ends moved on to the next line's start."""
        if start:
            self.start, self.whole = self._next_line(start), False
        self.stop = self._next_line(stop) if stop else 0

    def blocks(self, mark: Mark, *, keep_ends: bool = False) -> Iterator[Lines]:
        offset, line = max(mark.offset, self.start), mark.line
        for data in self._whole_lines(offset):
            if data is None:
                raise too_large(self.where(line + 1), "the line", self.limit)
            text = data.decode(self.encoding, "aiorun.mark")
            lines = _split(text, keep_ends)
            if "\ufeff" in text:  # files that were joined keep their byte-order marks
                lines = [each.lstrip("\ufeff") for each in lines]
            yield Lines(Mark(offset, line), len(data), lines, UNDECODABLE in text)
            offset, line = offset + len(data), line + len(lines)

    def first_line(self) -> bytes:
        """Return the bytes through the first line feed, or none if that lies past `head`."""
        head = self.stream.head
        end = self._find(head, self.lf) + len(self.lf)
        return head[:end] if end <= len(head) else b""

    def where(self, line: int) -> str:
        origin = "" if self.whole else f" counting from offset {self.start}"
        return f"{self.stream.name}, line {line}{origin}"

    def undecodable(self, line: int) -> DataLossError:
        return DataLossError(
            f"{self.where(line)}: the bytes are not valid {self.encoding}; "
            "pass the file's encoding, such as encoding='cp1252'"
        )

    def _whole_lines(self, offset: int) -> Iterator[bytes | None]:
        """Yield runs of whole lines, then None if one is too long."""
        width = len(self.lf)
        # No line inside one chunk can pass the limit, so only those that span chunks need a check.
        size = max(min(READ_BYTES, self.limit) // width, 1) * width
        held: list[bytes] = []
        held_size, after_cr = 0, False
        for chunk in self.stream.chunks(offset, self.stop, size):
            first = min(self._find(chunk, self.lf), self._find(chunk, self.cr))
            if after_cr and not chunk.startswith(self.lf):
                yield b"".join(held)
                held, held_size = [], 0
            if held_size + first > self.limit:
                yield None
                return
            # A CR at the very end may be half of a CRLF, so it waits for the next chunk.
            after_cr = len(chunk) % width == 0 and chunk.endswith(self.cr)
            end = len(chunk) - width * after_cr
            cut = max(self._after_last(chunk, self.lf, end), self._after_last(chunk, self.cr, end))
            if cut:
                yield b"".join([*held, memoryview(chunk)[:cut]])
                held, held_size = [], 0
            held.append(chunk[cut:])
            held_size += end - cut
        if rest := b"".join(held):
            yield rest

    def _next_line(self, offset: int) -> int:
        offset -= offset % len(self.lf)
        for chunk in self.stream.chunks(offset, size=1 << 12):
            if (found := self._find(chunk, self.lf)) < len(chunk):
                return offset + found + len(self.lf)
            offset += len(chunk)
        return offset

    @staticmethod
    def _find(data: bytes, end: bytes) -> int:
        """Find the character `end`, or give the size. In UTF-16 its bytes may straddle two."""
        found = data.find(end)
        while found > 0 and found % len(end):
            found = data.find(end, found + 1)
        return len(data) if found < 0 else found

    @staticmethod
    def _after_last(data: bytes, end: bytes, stop: int) -> int:
        found = data.rfind(end, 0, stop)
        while found > 0 and found % len(end):
            found = data.rfind(end, 0, found + len(end) - 1)
        return 0 if found < 0 else found + len(end)


def _split(text: str, keep_ends: bool) -> list[str]:
    if not any(map(text.__contains__, _OTHER_BREAKS)):
        return text.splitlines(keep_ends)
    lines = io.StringIO(text, newline="").readlines()
    return lines if keep_ends else [line.rstrip("\r\n") for line in lines]
