"""Keeps count of what a pass has delivered, since that is what a saved state stands for."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import length_hint
from typing import Any, NamedTuple

from aiorun.data.checkpoint import Checkpoint
from aiorun.data.chunk import Chunk, Mark, Position


class Delivery(NamedTuple):
    """The chunk that is being handed out, and what gives the state at any point in it."""

    cursor: Iterator[Any]
    length: int
    mark: Mark
    offset: int
    before: Position
    costly: bool  # making it again would repeat effects


class Ledger:
    """Consumers take elements straight from a list's iterator, which does the counting."""

    def __init__(self, start: Checkpoint) -> None:
        self.start = start
        self.restored_elements = iter(start.pending)
        self._delivery: Delivery | None = None

    def hand_out(self, chunk: Chunk, before: Position, has_effects: bool) -> Iterator[Any]:
        """Return a cursor over `chunk`, which follows the position `before`."""
        cursor, costly = iter(list(chunk.items)), has_effects and not chunk.failed
        self._delivery = Delivery(
            cursor, len(chunk.items), chunk.mark, chunk.offset, before, costly
        )
        return cursor

    def now(self) -> Callable[[], Checkpoint]:
        """Note the present position. Working it out may be slow, so that is left for later."""
        start = self.start
        if (delivery := self._delivery) is None:
            left = list(copy.copy(self.restored_elements))
            return lambda: replace(start, pending=left)
        cursor, length, mark, offset, before, costly = delivery
        rest = copy.copy(cursor)  # other threads go on taking from the cursor itself
        if delivered := length - length_hint(rest):
            return lambda: replace(start, state=mark(offset + delivered), pending=[])
        if length and costly:  # its caller gave up waiting
            return lambda: replace(start, state=mark(offset + length), pending=list(rest))
        return lambda: replace(start, state=before(), pending=[])
