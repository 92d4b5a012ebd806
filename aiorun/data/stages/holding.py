"""Saving the elements that a stage has taken in and not yet given out.

If the pipeline above can be replayed, the state points at the oldest such element, and a restore
reads on from there. Otherwise the elements themselves are stored.
"""

import bisect
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from aiorun.data.chunk import Chunk, Mark, State
from aiorun.data.elements import backup
from aiorun.data.places import ANYWHERE, THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, is_count, is_list, is_tuple
from aiorun.errors import DataLossError

T = TypeVar("T")

_STEP = 1024  # elements read again in one go
_LEAST_CHAIN = 64  # released elements that an old moment may always keep alive

# How many items have been read, and the mark and count that give the input's state after them.
Cursor = tuple[int, Mark, int]

# A moment is a point in the pass whose state can be worked out later. It costs one tuple: what was
# held then is what is held now, less what came later, plus what has been released since. Releases
# are chained oldest first, so those that no moment can reach are freed. A link is [release, next
# link]. Now and then the chain is cut, so that an old moment keeps little alive: its last link
# then leads to a copy of what was held.
Link = list[Any]
Moment = tuple[Cursor, Link, Any]


class _Contents:
    """What is held, by ordinal: the number that an element got as it came in.

    An object for each element would cost more in garbage collection than all the rest.
    """

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        # If it can be read again: the cursor before its chunk, and that chunk's mark and offset.
        self.arrivals: dict[int, tuple[Cursor, Mark, int] | None] = {}
        self.tags: dict[int, Any] = {}
        self.tables: tuple[dict[int, Any], ...] = (self.values, self.arrivals, self.tags)

    def copy(self) -> "_Contents":
        copy = _Contents()
        for theirs, ours in zip(copy.tables, self.tables, strict=True):
            theirs.update(ours)
        return copy


class Holding(NamedTuple):
    """A holder's entry in a saved state. `values` is empty if they are to be read again."""

    tags: list[Any]
    values: list[Any]
    extra: Any


def saved_holding(saved: Any) -> Holding | None:
    """Return the parts of `saved`, or None if no holder can have saved it."""
    if not is_tuple(saved, 2) or type(held := saved[0]) is not dict:
        return None
    if not is_list(tags := held.get("tags")):
        return None
    if "values" in held:
        return (
            Holding(tags, held["values"], saved[1]) if is_list(held["values"], len(tags)) else None
        )
    span, at = held.get("span", -1), held.get("at")
    if not (is_list(at, len(tags)) and set(map(type, at)) <= {int} and is_count(span)):
        return None
    return Holding(tags, [], saved[1]) if all(map(operator.lt, [-1, *at], [*at, span])) else None


class Holder:
    """Reads `source` for the stage at `depth`, and can tell what that held at any past moment."""

    def __init__(self, source: Node, depth: int, context: Context, state: State) -> None:
        self.input = source.start(context.keeping(), state)
        self._saved: Any
        self._saved, self._saved_extra = state.get(depth, (None, None))
        self._source = source
        self._depth = depth
        self._context = context
        self._replayable = source.replayable and context.run.saveable
        self._keep = context.run.keeper(source)
        self._live = _Contents()
        self._at_cuts: list[weakref.ref[_Contents]] = []  # the copies that cuts have left
        self.tags = self._live.tags  # the stage's own, saved with the elements: for all, or none
        self._released: Link = [None, None]
        self._chained = 0
        self._cursor: Cursor = (0, lambda _: state, 0)

    def saved_extra(self, initial: T) -> T:
        """Return the stage's other state as it was saved, or else `initial`."""
        return initial if self._saved_extra is None else self._saved_extra

    @property
    def must_restore(self) -> bool:
        return self._saved is not None

    async def restore(self) -> dict[int, Any]:
        """Hold again what was held at the save. Return its tags by ordinal, oldest first."""
        saved, self._saved = self._saved, None
        if "values" in saved:
            await move_to(THREAD)
            values = list(map(backup, saved["values"]))  # until a delivery, it is saved again
            self._live.values.update(enumerate(values, -len(values)))
            if self._replayable:
                self._live.arrivals.update(dict.fromkeys(self._live.values))
        else:
            await self._replay(saved["span"], saved["at"])
        return dict(zip(self._live.values, saved["tags"], strict=False))  # a drain leaves none

    async def _replay(self, span: int, wanted: list[int]) -> None:
        source, live = self.input, self._live
        while (first := self._cursor[0]) < span:
            chunk = await source.pull(min(span - first, _STEP))
            if self._context.draining:
                # Nothing was in flight yet. With nothing given out, the position stays as saved.
                while await source.pull():
                    pass
                return self.let_go(list(live.values))
            items = list(chunk.items) if chunk else []
            start, stop = (bisect.bisect_left(wanted, n) for n in (first, first + len(items)))
            if chunk is None or (chunk.failed and start < stop):
                raise DataLossError("the input is not what it was at the saved position")
            live.values.update({at: items[at - first] for at in wanted[start:stop]})
            self._arrive(chunk, wanted[start:stop])
            await move_to(ANYWHERE)

    def hold(self, chunk: Chunk) -> list[int]:
        """Hold the items of `chunk`, and return their ordinals."""
        first = self._cursor[0]
        ordinals = list(range(first, first + len(chunk.items)))
        self._live.values.update(zip(ordinals, chunk.items, strict=True))
        self._arrive(chunk, ordinals)
        return ordinals

    def _arrive(self, chunk: Chunk, held: list[int]) -> None:
        if self._replayable:
            arrival = (self._cursor, chunk.mark, chunk.offset)
            self._live.arrivals.update(dict.fromkeys(held, arrival))
        self.skip(chunk)

    def skip(self, chunk: Chunk) -> None:
        """Move past `chunk` without holding it."""
        length = len(chunk.items)
        self._cursor = (self._cursor[0] + length, chunk.mark, chunk.offset + length)

    def input_ended(self) -> None:
        position = self.input.position
        self._cursor = (self._cursor[0], lambda _: position(), 0)

    def elements(self, ordinals: list[int]) -> list[Any]:
        return list(map(self._live.values.__getitem__, ordinals))

    def lend(self, ordinals: list[int]) -> list[Any]:
        """Return the elements themselves, and leave copies wherever a state may look for them."""
        values = self.elements(ordinals)
        if (kept := self._keep(values)) is not values:
            pairs = zip(ordinals, kept, values, strict=True)
            if copies := {ordinal: copy for ordinal, copy, value in pairs if copy is not value}:
                for contents in filter(None, [self._live, *(ref() for ref in self._at_cuts)]):
                    held = contents.values
                    held.update({at: copy for at, copy in copies.items() if at in held})
        return values

    def release(self, ordinals: list[int]) -> list[Any]:
        """Lend the elements, and stop holding them."""
        values = self.lend(ordinals)
        self.let_go(ordinals)
        return values

    def let_go(self, ordinals: list[int]) -> None:
        """Stop holding elements that have been lent."""
        live = self._live
        # Chained before they are removed: a save on another thread must find each in one place.
        if self._context.run.saveable:
            rows = [list(map(each.__getitem__, ordinals)) if each else [] for each in live.tables]
            link: Link = [(ordinals, rows), None]
            self._released[1] = link
            self._released = link
            self._chained += len(ordinals)
        for table in filter(None, live.tables):
            for ordinal in ordinals:
                del table[ordinal]
        if self._chained > len(live.values) + _LEAST_CHAIN:
            self._released[1] = copy = live.copy()
            self._at_cuts = [ref for ref in self._at_cuts if ref()] + [weakref.ref(copy)]
            self._released, self._chained = [None, None], 0

    def moment(self, extra: Any = None) -> Moment:
        """Return the present, with the stage's other state, for `state` to work out later."""
        return (self._cursor, self._released, extra)

    def state(
        self, moment: Moment, tags: dict[int, Any] | None = None, gone: Sequence[int] = ()
    ) -> State:
        """Return the state at `moment`, had the ordinals that are `gone` been released by then.

        `tags` stand in for tags that change.
        """
        (read, mark, count), link, extra = moment
        held = self._since(link)
        ordinals = sorted(held.values.keys() - gone)
        del ordinals[bisect.bisect_left(ordinals, read) :]
        saved: dict[str, Any] = {"tags": list(map((tags or held.tags).get, ordinals))}
        arrival = held.arrivals.get(ordinals[0]) if ordinals else None
        if arrival and self._context.run.can_replay(self._source):
            oldest, (before, mark, offset) = ordinals[0], arrival
            mark, count = before[1:] if oldest == before[0] else (mark, offset + oldest - before[0])
            saved |= {"span": read - oldest, "at": [ordinal - oldest for ordinal in ordinals]}
        else:
            copies = [backup(held.values[ordinal]) for ordinal in ordinals]
            # One that another thread has lent meanwhile may have changed, but it left a copy.
            now = self._since(link).values
            pairs = zip(ordinals, copies, strict=True)
            saved["values"] = [
                copy if now[at] is held.values[at] else now[at] for at, copy in pairs
            ]
        return {**mark(count), self._depth: (saved, extra)}

    def _since(self, link: Any) -> _Contents:
        """Return all that has been held since `link` was the last, up to the next cut."""
        held, releases = self._live.copy(), []
        while isinstance(link := link[1], list):
            releases.append(link[0])
        if link is not None:
            held = link.copy()
        for ordinals, rows in releases:
            for table, row in zip(held.tables, rows, strict=True):
                table.update(zip(ordinals, row, strict=False))
        return held

    def chunk(self, items: Sequence[Any], moments: list[Moment], failed: bool = False) -> Chunk:
        return Chunk(items, lambda count: self.state(moments[count - 1]), failed=failed)


def earlier(moment: Moment, unread: int, extra: Any = None) -> Moment:
    """Return `moment` as it was before the last `unread` items of the latest chunk came in."""
    (read, mark, count), link, _ = moment
    return (read - unread, mark, count - unread), link, extra
