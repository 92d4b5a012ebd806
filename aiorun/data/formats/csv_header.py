"""Works out a CSV file's delimiter and columns from its first lines, or says why it cannot."""

import contextlib
import dataclasses
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from aiorun.data.formats.reader import Mark
from aiorun.data.formats.rows import repeated
from aiorun.data.formats.text import UNDECODABLE, Text
from aiorun.errors import DataLossError, ResourceExhaustedError

TITLE_HINT = "if a title comes before the header, pass skip_lines="

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 20
_BLANK = re.compile(r'(?:[\s,;|]|""(?!"))*+')  # a row of empty cells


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
    text: Text, delimiter: str | None, names: Sequence[str] | None, skip_lines: int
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
    if (first := next(filled, None)) and (declared := re.fullmatch(r'sep=([^"\r\n])\s*', first[1])):
        skip_lines = first[0]  # Excel's convention
        delimiter, first = delimiter or declared[1], next(filled, None)
    if first is None:
        return None
    number, line = first
    sample = [line, *_more(lines, text.limit)]
    where = text.where(number)
    dialect = _dialect(delimiter or _choose_delimiter(sample, where), line)
    if names is not None:
        return Header(dialect, [], list(names), skip_lines)
    reader = csv.reader(sample, **dialect)
    try:
        cells = next(reader)
    except csv.Error as error:
        raise DataLossError(f"{where}: the header's quotes are broken ({error})") from None
    if UNDECODABLE in "".join(cells):
        raise text.undecodable(number)
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:  # spreadsheets pad rows to the widest that was ever used
        names.pop()
    if duplicates := repeated(names):
        raise DataLossError(
            f"{where}: more than one column is named {duplicates[0]!r}; "
            f"pass names= with skip_lines={number} to rename them, or {TITLE_HINT}"
        )
    end = number - 1 + reader.line_num
    wider: list[bool] = []
    with contextlib.suppress(csv.Error):
        wider.extend(any(row[len(names) :]) for row in reader if any(row))
    if sum(wider) > max(len(wider) / 2, 1):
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


def _dialect(delimiter: str, header: str) -> dict[str, Any]:
    spaced = 0 < header.count(delimiter) == header.count(delimiter + " ")  # "a, b, c"
    return {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}


def _choose_delimiter(sample: list[str], where: str) -> str:
    # A delimiter inside quotes must not count, even when the quotes follow another delimiter.
    text = re.sub(r'"(?<![^,;\t|\r\n ]")[^"]*(?:""[^"]*)*"', "x", "".join(sample))
    rows = list(filter(str.strip, text.replace("\r", "\n").split("\n")))[:_SAMPLE_ROWS]
    widths = {delimiter: [row.count(delimiter) + 1 for row in rows] for delimiter in _DELIMITERS}
    found = [delimiter for delimiter, counts in widths.items() if counts[0] > 1]
    steady = [delimiter for delimiter in found if len(set(widths[delimiter])) == 1]
    if len(choices := steady or found) > 1:
        listed = " or ".join(map(repr, choices))
        raise DataLossError(f"{where}: the delimiter could be {listed}; pass delimiter=")
    if choices:
        return choices[0]
    for delimiter, counts in widths.items():
        if 2 * sum(count > 1 for count in counts) >= len(counts):
            raise DataLossError(
                f"{where}: this line has one column, but those below are split by {delimiter!r}; "
                f"{TITLE_HINT}, or if there is one column, delimiter="
            )
    return ","
