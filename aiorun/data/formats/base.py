"""What a file format must provide: runs of records, each with a place to start again from."""

import dataclasses
from collections.abc import Generator
from typing import Any, NamedTuple, Self

from aiorun.data.formats.listing import File
from aiorun.errors import ResourceExhaustedError


class Mark(NamedTuple):
    """A place from which a file can be read: `skip` lines after `offset`, which follows `line`
    lines. Offsets count bytes, or rows in Parquet."""

    offset: int = 0
    line: int = 0
    skip: int = 0


class Part(NamedTuple):
    """One of `count` shares of a file or of a list of files."""

    count: int = 1  # type: ignore[assignment]
    index: int = 0  # type: ignore[assignment]

    def of(self, total: int) -> tuple[int, int]:
        return total * self.index // self.count, total * (self.index + 1) // self.count


# A run of records, or the error of one bad record, and a mark at or before it.
Piece = tuple[Mark, list[Any] | Exception]


@dataclasses.dataclass(kw_only=True)
class Format:
    """A kind of file. Its fields are the user's options, and those that compare affect results."""

    def for_files(self, files: list[File]) -> Self:
        """Return what will read some of `files`, in one pass."""
        return self

    def can_split(self, file: File) -> bool:
        """Say whether `read` can find a part of `file` without reading the rest."""
        return False

    def read(self, file: File, mark: Mark, part: Part) -> Generator[Piece, None, None]:
        """Yield runs of records, and the errors of bad ones. Raise if the rest is out of reach."""
        raise NotImplementedError


def too_large(where: str, what: str, limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"{where}: {what} is over {limit:,} bytes; raise max_record_bytes if that is expected"
    )
