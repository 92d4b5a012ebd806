"""Works out a CSV file's delimiter and columns from its first lines, or says why it cannot."""

import contextlib
import dataclasses
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from aiorun.data.formats.base import Mark
from aiorun.data.formats.rows import repeated
from aiorun.data.formats.text import UNDECODABLE, Text
from aiorun.errors import DataLossError, ResourceExhaustedError

TITLE_HINT = "if a title comes before the header, pass skip_lines="
QUOTE_HINT = "if quotes are ordinary text in this file, pass quoted=False"

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 20
_BLANK = re.compile(r'(?:[\s,;|]|""(?!"))*+')  # a row of empty cells
_DECLARED = re.compile(r'sep=([^"\r\n])\s*')  # Excel's way to name the delimiter
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_QUOTED = re.compile(r'"(?<![^,;\t|\r\n ]")[^"]*(?:""[^"]*)*"')


def _private_csv() -> Any:
    """Load the standard parser afresh: its limit on a field's size is global to each copy."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(min(sys.maxsize, 2**31 - 1))
    return module


csv = _private_csv()


@dataclasses.dataclass
class Header:
    """`cells` is the header row as written, and data begins after `end` lines."""

    dialect: dict[str, Any]
    cells: list[str]
    names: list[str]
    end: int


def read_header(
    text: Text, delimiter: str | None, names: Sequence[str] | None, skip_lines: int, quoted: bool
) -> Header | None:
    """Return the file's header, or None if it has no rows."""
    lines = itertools.chain.from_iterable(
        block.lines for block in text.blocks(Mark(), keep_ends=True)
    )
    filled = (
        item
        for item in enumerate(lines, 1)
        if item[0] > skip_lines and not _BLANK.fullmatch(item[1])
    )
    if (first := next(filled, None)) and (declared := _DECLARED.fullmatch(first[1])):
        skip_lines = first[0]
        delimiter, first = delimiter or declared[1], next(filled, None)
    if first is None:
        return None
    number, line = first
    sample = [line, *_more(lines, text.limit)]
    where = text.where(number)
    if names is None and _JSON_OBJECT.match(line):
        raise DataLossError(
            f"{where}: this is JSON, not a header; use read_jsonl, or a glob such as **/*.csv"
        )
    dialect = _dialect(delimiter or _choose_delimiter(sample, quoted, where), line, quoted)
    if names is not None:
        return Header(dialect, [], list(names), skip_lines)
    reader = csv.reader(sample, **dialect)
    try:
        cells = next(reader)
    except csv.Error:
        raise DataLossError(f"{where}: the header's quotes are broken; {QUOTE_HINT}") from None
    if UNDECODABLE in "".join(cells):
        raise text.undecodable(number)
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:  # spreadsheets pad rows to the widest that was ever used
        names.pop()
    if duplicates := repeated(names):
        what = f"is named {duplicates[0]!r}" if duplicates[0] else "has no name"
        raise DataLossError(
            f"{where}: more than one column {what}; "
            f"pass names= with skip_lines={number} to rename them, or {TITLE_HINT}"
        )
    end = number - 1 + reader.line_num
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(filter(any, reader))
    width = len(names)
    if sum([any(row[width:]) for row in rows if len(row) > width]) > max(len(rows) / 2, 1):
        raise DataLossError(
            f"{where}: most rows have more fields than the header, {names!r:.200}; {TITLE_HINT}"
        )
    return Header(dialect, cells, names, end)


def _more(lines: Iterator[str], limit: int) -> Iterator[str]:
    # A fault among these lines is met again, in its place, when the rows are read.
    with contextlib.suppress(DataLossError, ResourceExhaustedError):
        for line in itertools.islice(lines, 5 * _SAMPLE_ROWS):
            yield line
            if (limit := limit - len(line)) < 0:
                return


def _dialect(delimiter: str, header: str, quoted: bool) -> dict[str, Any]:
    spaced = 0 < header.count(delimiter) == header.count(delimiter + " ")  # "a, b, c"
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return {"delimiter": delimiter, "skipinitialspace": spaced, "quoting": quoting, "strict": True}


def _choose_delimiter(sample: list[str], quoted: bool, where: str) -> str:
    # A delimiter inside quotes must not count, even when the quotes follow another delimiter.
    text = _QUOTED.sub("x", "".join(sample)) if quoted else "".join(sample)
    rows = list(filter(str.strip, text.replace("\r", "\n").split("\n")))[:_SAMPLE_ROWS]
    found = [delimiter for delimiter in _DELIMITERS if delimiter in rows[0]]
    if len(found) > 1:
        steady = [each for each in found if len({row.count(each) for row in rows}) == 1]
        found = steady or found
    if len(found) > 1:
        listed = " or ".join(map(repr, found))
        raise DataLossError(f"{where}: the delimiter could be {listed}; pass delimiter=")
    if found:
        return found[0]
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in row for row in rows) >= len(rows):
            raise DataLossError(
                f"{where}: this line has one column, but those below are split by {delimiter!r}; "
                f"{TITLE_HINT}, or if there is one column, delimiter="
            )
    return ","
