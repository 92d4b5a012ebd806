"""Keeps count of what a pass has delivered, since that is what a saved state stands for."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import length_hint
from typing import Any, NamedTuple

from aiorun.data.checkpoint import Checkpoint
from aiorun.data.chunk import Chunk, Mark, State

# A point in the pass: the mark and count that give its state, and the run's `uncopied` there.
Point = tuple[Mark, int, int]


class Noted(NamedTuple):
    """A position, which is true only while the run's `uncopied` has not moved on from this."""

    work_out: Callable[[], Checkpoint]
    uncopied: int


class Ledger:
    """Consumers take elements straight from a deque's iterator, which does the counting.

    Unlike a list's, it gives each element once even to threads that have no GIL between them.
    """

    def __init__(self, start: Checkpoint) -> None:
        self._start = start
        self.restored_elements = iter(deque(start.pending))
        first: Point = (lambda _: start.state, 0, 0)
        # The chunk that is being handed out: its cursor and length, whether making it again would
        # repeat effects, and the points before and after it. One tuple, for other threads' sake.
        self._delivery = (self.restored_elements, len(start.pending), True, first, first)

    def hand_out(self, chunk: Chunk, has_effects: bool, uncopied: int) -> Iterator[Any]:
        """Return a cursor over `chunk`, which follows the last one."""
        items = deque(chunk.items)
        cursor, after = iter(items), (chunk.mark, chunk.offset + len(items), uncopied)
        costly = has_effects and not chunk.failed
        self._delivery = (cursor, len(items), costly, self._delivery[-1], after)
        return cursor

    def now(self) -> Noted:
        """Note the present position. Working it out may be slow, so that is left for later."""

        def at(state: State, *pending: Any) -> Checkpoint:
            return replace(self._start, state=state, pending=list(pending))

        cursor, length, costly, before, after = self._delivery
        rest = copy.copy(cursor)  # other threads go on taking from the cursor itself
        left, (mark, count, uncopied) = length_hint(rest), after
        if after is before or (left == length and costly):  # restored, or its caller gave up
            return Noted(lambda: at(mark(count), *rest), uncopied)
        if left == length > 0:
            (mark, count, uncopied), left = before, 0
        return Noted(lambda: at(mark(count - left)), uncopied)
