"""CSV: a dict for each row, or an error that names its line.

A file is never split: from its middle, nothing shows whether a line end is inside quotes.
"""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from aiorun.arguments import check_callable, check_count
from aiorun.data.formats.base import Mark, Part, Piece, too_large
from aiorun.data.formats.csv_header import QUOTE_HINT, TITLE_HINT, Header, csv, read_header
from aiorun.data.formats.listing import File
from aiorun.data.formats.rows import check_names, row_maker
from aiorun.data.formats.text import UNDECODABLE, Text, TextFormat
from aiorun.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError, add_note

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _boolean(cell: str) -> bool:
    if (value := _BOOLEANS.get(cell.strip().lower())) is None:
        raise ValueError(f"expected one of {', '.join(_BOOLEANS)}")
    return value


class _FirstFile(NamedTuple):
    """What a pass compares later files with. `line` is the header's bytes, if it is line 1."""

    name: str
    header: Header
    line: bytes


@dataclasses.dataclass(kw_only=True)
class CsvFormat(TextFormat):
    delimiter: str | None = None
    names: Sequence[str] | None = None
    types: Mapping[str, Callable[[str], Any]] | None = None
    skip_lines: int = 0
    skip_blank: bool = True
    quoted: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InvalidArgumentError(
                f"delimiter must be one character, no quote or line end, not {self.delimiter!r}"
            )
        self.names = check_names("names", self.names)
        self.skip_lines = check_count("skip_lines", self.skip_lines, 0)
        if not isinstance(self.types, Mapping | None):
            raise TypeError(f'types must be a dict such as {{"age": int}}, not {self.types!r:.80}')
        self.first: _FirstFile | None = None
        self.converters: dict[str, Callable[[str], Any]] = {}
        for name, convert in (self.types or {}).items():
            check_callable(f"types[{name!r}]", convert)
            self.converters[name] = _boolean if convert is bool else convert  # bool("no") is True

    def for_files(self, files: list[File]) -> Self:
        # Every shard and every restore goes by the same file, so that they give the same errors.
        format, first = copy.copy(self), next((file for file in files if file.size), None)
        if first and len(files) > 1:
            with contextlib.suppress(DataLossError, ResourceExhaustedError), first.open() as raw:
                header = self._header(text := Text(first, raw, self))
                if header is not None:
                    is_one_line = header.end == 1 and self.names is None
                    line = text.first_line() if is_one_line else b""
                    format.first = _FirstFile(first.name, header, line)
        return format

    def read(self, file: File, mark: Mark, part: Part) -> Generator[Piece, None, None]:
        with file.open() as raw:
            text = Text(file, raw, self)
            if header := self._header(text):
                self._check_columns(header.names, text.where(header.end or 1))
                start = mark if any(mark) else Mark(skip=header.end)
                yield from _Rows(self, text, header).read(start)

    def _header(self, text: Text) -> Header | None:
        # Working a header out takes longer than reading a small file.
        if self.first and self.first.line and text.stream.head.startswith(self.first.line):
            return self.first.header
        return read_header(text, self.delimiter, self.names, self.skip_lines, self.quoted)

    def _check_columns(self, names: list[str], where: str) -> None:
        if self.first and set(names).isdisjoint(self.first.header.names):
            raise DataLossError(
                f"{where}: the columns {names!r:.200} include none of {self.first.name}'s; "
                "a file with no header row needs a read_csv of its own, with names="
            )
        if missing := [name for name in self.converters if name not in names]:
            raise DataLossError(
                f"{where}: types names {missing[0]!r}, but the columns are {names!r:.200}; "
                f"{TITLE_HINT}"
            )


class _Rows:
    """One pass over a file's rows. A row may span blocks of lines, so marks fall inside blocks."""

    def __init__(self, format: CsvFormat, text: Text, header: Header) -> None:
        self.format, self.text, self.header = format, text, header
        self.make = row_maker(header.names, format.converters)
        self.done = 0  # the line on which the last whole row ended
        self.pending: list[str] = []  # the lines after that one
        self.damaged = False  # whether some of them may not have decoded

    def read(self, mark: Mark) -> Iterator[Piece]:
        self.done, limit = mark.line + mark.skip, self.text.limit
        size = unfinished = 0
        try:
            for block in self.text.blocks(mark, keep_ends=True):
                if not self.pending:
                    mark, self.damaged = block.mark, False
                self.pending += block.lines[max(self.done - block.mark.line, 0) :]
                self.damaged |= block.damaged
                # Parsing a long row again after every block would take quadratic time.
                if (size := size + block.size) > min(2 * unfinished, limit):
                    yield from self.parse_pending(mark)
                    mark = block.mark if block.mark.line <= self.done else mark
                    size = unfinished = sum(map(len, self.pending))
                    if unfinished > limit:
                        what = "a quote may be left open, as the row"
                        raise too_large(self.text.where(self.done + 1), what, limit)
        except (DataLossError, ResourceExhaustedError):
            yield from self.parse_pending(mark)
            raise
        if size > unfinished:
            yield from self.parse_pending(mark)
        if self.pending:
            raise DataLossError(
                f"{self.text.where(self.done + 1)}: a quote is left open, or the file is cut "
                f"short; {QUOTE_HINT}"
            )

    def parse_pending(self, earlier: Mark) -> Iterator[Piece]:
        mark = Mark(earlier.offset, earlier.line, skip=self.done - earlier.line)
        return zip(itertools.repeat(mark), self.parse(self.pending, self.damaged))

    def parse(self, lines: list[str], damaged: bool) -> Iterator[list[Any] | Exception]:
        """Yield the whole rows among `lines`, and move `done` past them."""
        reader = csv.reader(lines, **self.header.dialect)
        make, titles, origin, used = self.make, self.header.cells, self.done, 0
        records: list[Any] = []
        while used < len(lines):
            try:
                for row in reader:
                    if damaged or row == titles or not any(row):
                        records += self.examine(row, origin + used + 1)
                    else:
                        try:
                            records.append(make(*row))
                        except Exception:
                            records += self.examine(row, origin + used + 1)
                    used = reader.line_num
            except Exception as error:
                if isinstance(error, csv.Error) and "end of data" in str(error):
                    break
                yield records
                if isinstance(error, csv.Error):
                    where = self.text.where(origin + used + 1)
                    broken = DataLossError(f"{where}: the quotes are broken; {QUOTE_HINT}")
                    if reader.line_num > used + 1:  # nothing shows where the next row begins
                        self.pending = []
                        raise broken from None
                    yield broken
                else:
                    yield error
                records, used = [], reader.line_num
        self.done, self.pending = origin + used, lines[used:]
        yield records

    def examine(self, row: list[str], line: int) -> list[dict[str, Any]]:
        """Return an unusual row's record, or none if it is blank, or raise what is wrong."""
        names, where = self.header.names, self.text.where(line)
        if UNDECODABLE in (joined := "".join(row)):
            raise self.text.undecodable(line)
        if not joined.strip() and (self.format.skip_blank or len(row) <= 1):
            if self.format.skip_blank or len(names) > 1:
                return []
            row = row or [""]
        if not len(names) <= len(row) <= len(self.header.cells or names) or any(row[len(names) :]):
            raise DataLossError(
                f"{where}: the row has {len(row)} fields, but the columns are {len(names)}: "
                f"{names!r:.200}; check its quotes and delimiter, or {TITLE_HINT}"
            )
        if row == self.header.cells and len(names) > 1:
            raise DataLossError(f"{where}: the header appears again, as if files had been joined")
        record: dict[str, Any] = dict(zip(names, row, strict=False))
        for name, convert in self.format.converters.items():
            try:
                record[name] = convert(record[name]) if record[name] else None
            except (ValueError, ArithmeticError) as error:
                cause = f"cannot convert {record[name]!r:.60} in column {name!r} ({error!s:.200})"
                raise DataLossError(f"{where}: {cause}") from error
            except Exception as error:
                add_note(error, f"while converting column {name!r} of {where}")
                raise
        return [record]
