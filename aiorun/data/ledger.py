"""Keeps count of what a pass has delivered, since that is what a saved state stands for."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import length_hint
from typing import Any, NamedTuple

from aiorun.data.checkpoint import Checkpoint
from aiorun.data.chunk import Chunk, Mark, Position, State


class Delivery(NamedTuple):
    """The chunk that is being handed out, and what gives the state at any point in it."""

    cursor: Iterator[Any]
    length: int
    mark: Mark
    offset: int
    before: Position
    costly: bool  # making it again would repeat effects
    uncopied: int  # the run's count of that name after this chunk was made
    uncopied_before: int


class Noted(NamedTuple):
    """A position, which is true only while the run's `uncopied` has not moved on from this."""

    work_out: Callable[[], Checkpoint]
    uncopied: int


class Ledger:
    """Consumers take elements straight from a list's iterator, which does the counting."""

    def __init__(self, start: Checkpoint) -> None:
        self.start = start
        self.restored_elements = iter(start.pending)
        self._delivery: Delivery | None = None

    def hand_out(
        self, chunk: Chunk, before: Position, has_effects: bool, uncopied: int
    ) -> Iterator[Any]:
        """Return a cursor over `chunk`, which follows the position `before`."""
        cursor, costly = iter(list(chunk.items)), has_effects and not chunk.failed
        earlier = self._delivery.uncopied if self._delivery else 0
        self._delivery = Delivery(
            cursor, len(chunk.items), chunk.mark, chunk.offset, before, costly, uncopied, earlier
        )
        return cursor

    def now(self) -> Noted:
        """Note the present position. Working it out may be slow, so that is left for later."""

        def at(state: State, *pending: Any) -> Checkpoint:
            return replace(self.start, state=state, pending=list(pending))

        if (delivery := self._delivery) is None:
            left = list(copy.copy(self.restored_elements))
            return Noted(lambda: at(self.start.state, *left), 0)
        cursor, length, mark, offset, before, costly, uncopied, earlier = delivery
        rest = copy.copy(cursor)  # other threads go on taking from the cursor itself
        if delivered := length - length_hint(rest):
            return Noted(lambda: at(mark(offset + delivered)), uncopied)
        if length and costly:  # its caller gave up waiting
            return Noted(lambda: at(mark(offset + length), *rest), uncopied)
        return Noted(lambda: at(before()), earlier if length else uncopied)
