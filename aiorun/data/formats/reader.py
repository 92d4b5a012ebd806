"""Reads a list of files a block at a time, from a position that can be saved after any record.

A format yields its records with a mark: a place in the file from which it can start again. A
position is a mark and a count of the entries (records and errors) to drop after it, so it costs
nothing to keep, and a restore rereads one block at most.
"""

import functools
import hashlib
import heapq
import os
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from aiorun.data.formats.base import Format, Mark, Part
from aiorun.data.formats.listing import File
from aiorun.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError, add_note


class Position(NamedTuple):
    """In `file`, `before` entries precede `mark`, and `done` have been passed."""

    file: int = 0
    mark: Mark = Mark()
    before: int = 0
    done: int = 0


class Block(NamedTuple):
    """Records, or else one error, with the position of the first and the distance between them."""

    records: list[Any]
    error: Exception | None
    start: Position
    step: int = 1


class Reader:
    """The blocks of one shard of some files. It holds at most one file open."""

    def __init__(self, format: Format, files: list[File], shard: Part) -> None:
        self.format, self.files, self.shard = format.for_files(files), files, shard

    def blocks(self, position: Position) -> Generator[Block, None, None]:
        """Yield the blocks after `position`. Raise only what is not the fault of the content."""
        for index, part in sorted(_deal(self.files, self.shard).items()):
            if index >= position.file:
                start = position if index == position.file else Position(index)
                yield from self._file_blocks(start, part)

    def _file_blocks(self, start: Position, part: Part) -> Iterator[Block]:
        file = self.files[start.file]
        step, phase = 1, 0
        if part.count > 1 and not self.format.can_split(file):  # read all, and keep every `step`th
            (step, phase), part = part, Part()
        mark, before, seen = start.mark, start.before, start.before
        pieces = self.format.read(file, mark, part)
        try:
            for piece_mark, piece in pieces:
                if piece_mark != mark:
                    mark, before = piece_mark, seen
                first = max(seen, start.done)
                first += (phase - first) % step
                here = Position(start.file, mark, before, first)
                if isinstance(piece, Exception):
                    if first == seen:
                        yield Block([], piece, here, step)
                    seen += 1
                else:
                    if records := piece[first - seen :: step]:
                        yield Block(records, None, here, step)
                    seen += len(piece)
        except (DataLossError, ResourceExhaustedError) as error:
            add_note(error, "The rest of this file is out of reach; reading goes on with the next.")
            yield Block([], error, Position(start.file + 1), step=0)
        except Exception as error:
            add_note(error, f"while reading {file.name}")
            raise
        finally:
            pieces.close()

    def state(self, position: Position) -> list[Any]:
        """Return `position` as plain data that also identifies the files."""
        return [self._fingerprint, position.file, *position.mark, position.before, position.done]

    def position(self, state: list[Any]) -> Position:
        """Return the position that `state` holds, if the files are still the same."""
        stamp, file, offset, line, skip, before, done = state
        # A restore has checked this already, unless a function made the reader from an element.
        if stamp != self._fingerprint:
            others = " or a file after it" if len(self.files) > 1 else ""
            raise InvalidArgumentError(
                f"cannot resume from the saved state: {self.files[0].name}{others} has changed"
            )
        return Position(file, Mark(offset, line, skip), before, done)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.files)


def _deal(files: list[File], shard: Part) -> dict[int, Part]:
    """Return the part that `shard` reads of each of its files, by their index.

    Files go whole, each to the shard with the fewest bytes so far. If they would not go round
    evenly, every shard gets a part of the largest ones.
    """
    by_size = sorted(range(len(files)), key=lambda index: -files[index].size)
    spare = sum(file.size > 0 for file in files) % shard.count
    parts = dict.fromkeys(by_size[:spare], shard)
    loads = [(0, owner) for owner in range(shard.count)]
    for index in by_size[spare:]:
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + files[index].size, owner))
        if owner == shard.index:
            parts[index] = Part()
    return parts


def fingerprint(files: list[File]) -> str:
    # Without their folders, so that the data may be mounted elsewhere on the next run.
    facts = [(os.path.basename(file.name), file.size, file.version) for file in files]
    return hashlib.blake2b(ascii(facts).encode(), digest_size=8).hexdigest()
