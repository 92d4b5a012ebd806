"""What stages hand to each other: a run of elements that knows the saved state after each."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiorun.data import columns

# A chunk holds a few milliseconds of work, and no more than these unless one element is larger.
MAX_CHUNK = 4096
CHUNK_BYTES = 1 << 20

# Each stage's own state, under its node's depth. A stage that has no entry is at its start, so a
# stateless stage can be fused, added or dropped without changing what is saved.
State = dict[int | str, Any]

# States are worked out only when someone saves: until then they are just these closures.
Mark = Callable[[int], State]
Position = Callable[[], State]


@dataclass
class Failure:
    """An error in an element's place. From a map, also the element and its step's origin."""

    error: Exception
    element: Any = None
    origin: object = None


class Chunk:
    """One or more values, or else a single `Failure`."""

    __slots__ = ("failed", "items", "mark", "offset")

    def __init__(
        self, items: Sequence[Any], mark: Mark, offset: int = 0, failed: bool = False
    ) -> None:
        self.items = items
        self.mark = mark
        self.offset = offset
        self.failed = failed

    def position(self, count: int | None = None) -> Position:
        """Return where the pipeline stands after `count` (at least 1) items, or after all."""
        return partial(self.mark, self.offset + (len(self.items) if count is None else count))

    def part(self, start: int, stop: int) -> "Chunk":
        return Chunk(self.items[start:stop], self.mark, self.offset + start, self.failed)

    def replaced(self, items: Sequence[Any]) -> "Chunk":
        """Return a chunk with one new value for each of these items."""
        return Chunk(items, self.mark, self.offset)

    def selected(self, items: Sequence[Any], indices: Sequence[int]) -> "Chunk":
        """Return a chunk whose `items[k]` comes from this one's item `indices[k]`."""
        mark, offset = self.mark, self.offset
        return Chunk(items, lambda count: mark(offset + indices[count - 1] + 1))

    def with_state(self, depth: int, own: Callable[[int], Any]) -> "Chunk":
        """Return these items, with `own(count)` as one more stage's state after `count`."""
        mark, offset = self.mark, self.offset
        return Chunk(
            self.items, lambda count: {**mark(offset + count), depth: own(count)}, 0, self.failed
        )


def failed(failure: Failure, position: Position) -> Chunk:
    return Chunk([failure], lambda _: position(), failed=True)


def join(chunks: list[Chunk]) -> Chunk:
    """Return chunks of values as one."""
    if len(chunks) == 1:
        return chunks[0]
    marks = [(chunk.mark, chunk.offset) for chunk in chunks]
    starts = [0, *itertools.accumulate([len(chunk.items) for chunk in chunks])]

    def mark(count: int) -> State:
        index = bisect.bisect_left(starts, count) - 1
        inner, offset = marks[index]
        return inner(offset + count - starts[index])

    return Chunk(columns.concatenate([chunk.items for chunk in chunks]), mark)
