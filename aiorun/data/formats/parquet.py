"""Parquet: a dict for each row, read a few pages at a time."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from aiorun.data.formats.base import Format, Mark, Part, Piece
from aiorun.data.formats.extras import need
from aiorun.data.formats.listing import File
from aiorun.data.formats.rows import check_names, repeated, row_maker
from aiorun.data.formats.streams import READ_BYTES
from aiorun.errors import DataLossError

_BATCH_CELLS = 1 << 15


@dataclasses.dataclass(kw_only=True)
class ParquetFormat(Format):
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.columns = check_names("columns", self.columns)

    def can_split(self, file: File) -> bool:
        return True

    def read(self, file: File, mark: Mark, part: Part) -> Generator[Piece, None, None]:
        parquet, arrow = need("pyarrow.parquet", "parquet"), need("pyarrow", "parquet")
        where = file.name
        with file.open() as stream:
            try:
                table = parquet.ParquetFile(
                    stream,
                    buffer_size=1 << 20,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit="us",
                )
                names = self._names(table.schema_arrow.names, file)
                make = row_maker(names, {})
                row, stop = part.of(table.metadata.num_rows)
                row = max(row, mark.offset)
                for batch in _batches(table, names, row, stop) if row < stop else ():
                    columns = [_values(batch, name, where) for name in names]
                    yield Mark(row), list(map(make, *columns))
                    row += len(batch)
                    where = f"{file.name}, from row {row + 1}"
            except (arrow.ArrowException, OSError, UnicodeError) as error:
                # Arrow reports bad bytes as a bare OSError, which a real one from below never is.
                is_bare = type(error) is OSError and error.errno is None
                if isinstance(error, OSError | MemoryError) and not is_bare:
                    raise
                raise DataLossError(f"{where}: cannot read this as Parquet: {error}") from error

    def _names(self, present: list[str], file: File) -> list[str]:
        names = list(self.columns or present)
        if missing := set(names) - set(present):
            raise DataLossError(f"{file.name}: no column {min(missing)!r} among {present!r:.400}")
        if duplicates := set(names) & set(repeated(present)):
            raise DataLossError(f"{file.name}: more than one column is named {min(duplicates)!r}")
        return names


def _values(batch: Any, name: str, where: str) -> list[Any]:
    column = batch.column(name)
    # Python's times stop at microseconds. Arrow would fail, or use pandas if that is installed.
    if str(column.type).startswith(("timestamp[ns", "duration[ns")):
        return list(column.to_numpy(zero_copy_only=False))
    try:
        return column.to_pylist()  # type: ignore[no-any-return]
    except (ValueError, OverflowError) as error:
        raise DataLossError(f"{where}: Python cannot hold a value of {name!r}: {error}") from error


def _batches(table: Any, names: list[str], start: int, stop: int) -> Iterator[Any]:
    """Yield rows `start` to `stop`, and read no row group that lies outside them."""
    end = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        row, end = end, end + group.num_rows
        if max(row, start) >= min(end, stop):
            continue
        size = _batch_rows(group, names)
        for batch in table.iter_batches(size, [index], names, use_threads=False):
            if row + len(batch) > start:
                yield batch[max(start - row, 0) : stop - row]
            row += len(batch)
            if row >= stop:
                return
        if row != end:
            raise OSError(f"row group {index} has {end - row} fewer rows than the footer says")


def _batch_rows(group: Any, names: list[str]) -> int:
    """Return a number of rows that is quick to convert and small in memory."""
    wanted = {name.partition(".")[0] for name in names}
    chunks = map(group.column, range(group.num_columns))
    chosen = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in wanted]
    size = sum(chunk.total_uncompressed_size for chunk in chosen)
    cells = sum(chunk.num_values for chunk in chosen)
    batches = max(size / (4 * READ_BYTES), cells / _BATCH_CELLS, 1)
    # The cap is for dictionary-coded columns, whose stored size says little about their real one.
    return max(min(int(group.num_rows / batches), 2048), 1)
