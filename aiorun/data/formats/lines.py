"""Formats with one record to a line: plain text and JSON Lines."""

import dataclasses
import itertools
import json
from collections.abc import Generator, Iterator
from typing import Any

from aiorun.data.formats.base import Mark, Part, Piece
from aiorun.data.formats.listing import File
from aiorun.data.formats.text import UNDECODABLE, Text, TextFormat
from aiorun.errors import DataLossError

# json.loads spends half its time on a short line in the Python layers above this scanner.
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]


@dataclasses.dataclass(kw_only=True)
class LineFormat(TextFormat):
    skip_blank: bool = True

    def can_split(self, file: File) -> bool:
        return self.compression_of(file) is None

    def read(self, file: File, mark: Mark, part: Part) -> Generator[Piece, None, None]:
        with file.open() as raw:
            text = Text(file, raw, self)
            if part.count > 1:
                text.narrow(*part.of(file.size))
            for mark_here, _, lines, damaged in text.blocks(mark):
                number = mark_here.line + 1
                runs = itertools.groupby(lines, _is_damaged) if damaged else [(False, lines)]
                for is_damaged, group in runs:
                    run = list(group)
                    if is_damaged:
                        pieces: Any = map(text.undecodable, range(number, number + len(run)))
                    else:
                        pieces = self.parse(run, number, text)
                    yield from zip(itertools.repeat(mark_here), pieces)
                    number += len(run)

    def parse(self, lines: list[str], first: int, text: Text) -> Iterator[list[Any] | Exception]:
        yield list(filter(str.lstrip, lines)) if self.skip_blank else lines


class JsonlFormat(LineFormat):
    def parse(self, lines: list[str], first: int, text: Text) -> Iterator[list[Any] | Exception]:
        records: list[Any] = []
        for number, line in enumerate(lines, first):
            if not (stripped := line.strip()):
                continue
            try:
                value, end = _scan(stripped, 0)
                if end < len(stripped):
                    raise json.JSONDecodeError("Extra data", stripped, end)
                records.append(value)
            except (StopIteration, ValueError, RecursionError) as error:
                yield records
                yield DataLossError(f"{text.where(number)}: {_explain(error, line)}")
                records = []
        yield records


def _is_damaged(line: str) -> bool:
    return UNDECODABLE in line


def _explain(error: Exception, line: str) -> str:
    if isinstance(error, StopIteration):
        error = json.JSONDecodeError("Expecting value", line, error.value)
    if not isinstance(error, json.JSONDecodeError):
        return f"cannot read this JSON: {error}"
    if line.strip() in ("[", "{"):
        return "this looks like one JSON document, not JSON Lines: read it with json.load"
    column = len(line) - len(line.lstrip()) + error.pos + 1
    return (
        f"not valid JSON: {error.msg.removesuffix(' at')} at column {column} of {line[:60]!r}; "
        "each line must hold one whole value"
    )
