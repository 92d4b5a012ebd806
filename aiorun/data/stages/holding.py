"""Saving the elements that a stage has taken in and not yet given out.

If the pipeline above can be replayed, the state points at the oldest such element, and a restore
reads on from there. Otherwise the elements themselves are stored.
"""

import bisect
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from aiorun.data.chunk import Chunk, Mark, State
from aiorun.data.elements import backup
from aiorun.data.places import ANYWHERE, THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage, is_count, is_list, is_tuple
from aiorun.errors import DataLossError

T = TypeVar("T")

_STEP = 1024  # elements regrouped in one go: about a millisecond's work
_FEW = 64  # too few to be worth leaving the loop for

# How many items have been read, and the mark and count that give the input's state after them.
Cursor = tuple[int, Mark, int]


class Held:
    """An element, and a `tag` of the holding stage's own that is saved with it."""

    __slots__ = ("before", "lent", "ordinal", "tag", "value")

    def __init__(self, ordinal: int, value: Any, before: Cursor | None) -> None:
        self.ordinal = ordinal
        self.value = value
        self.before = before
        self.tag: Any = None
        self.lent = False  # the element itself has gone on, and `value` is a copy

    def stored(self) -> Any:
        """Return the element as it was taken in. Another thread may be lending it just now."""
        copy = None if self.lent else backup(self.value)
        return self.value if self.lent else copy


# A moment costs one tuple: what was held then is what is held now, less what came later, plus
# what has been released since. Released elements are chained oldest first, so those that no
# moment can reach are freed. A link is [element, next link]. Now and then the chain is cut, so
# that an old moment keeps little alive: its last link then leads to a copy of what was held.
Link = list[Any]
Moment = tuple[Cursor, Link, Any]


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
        self._replayable = source.replayable
        self._keep = context.run.keeper(source)
        self._live: dict[int, Held] = {}
        self._released: Link = [None, None]
        self._chained = 0
        self._cursor: Cursor = (0, lambda _: state, 0)

    def saved_extra(self, initial: T) -> T:
        """Return the stage's other state as it was saved, or else `initial`."""
        return initial if self._saved_extra is None else self._saved_extra

    @property
    def must_restore(self) -> bool:
        return self._saved is not None

    async def restore(self) -> list[Held]:
        """Return the elements that were held at the save, oldest first, and hold them again."""
        saved, self._saved = self._saved, None
        if "values" in saved:
            await move_to(THREAD)
            values = list(map(backup, saved["values"]))  # until a delivery, it is saved again
            self._live = {i: Held(i, value, None) for i, value in enumerate(values, -len(values))}
        else:
            await self._replay(saved["span"], saved["at"])
        entries = list(self._live.values())
        for entry, tag in zip(entries, saved["tags"], strict=False):
            entry.tag = tag
        return entries

    async def _replay(self, span: int, wanted: list[int]) -> None:
        source = self.input
        while (first := (before := self._cursor)[0]) < span:
            chunk = await source.pull(min(span - first, _STEP))
            if self._context.draining:
                # Nothing was in flight yet. With nothing given out, the position stays as saved.
                while await source.pull():
                    pass
                return self._live.clear()
            items = list(chunk.items) if chunk else []
            start, stop = (bisect.bisect_left(wanted, n) for n in (first, first + len(items)))
            if chunk is None or (chunk.failed and start < stop):
                raise DataLossError("the input is not what it was at the saved position")
            for ordinal in wanted[start:stop]:
                index = ordinal - first
                cursor = (ordinal, chunk.mark, chunk.offset + index) if index else before
                self._live[ordinal] = Held(ordinal, items[index], cursor)
            self.skip(chunk)
            await move_to(ANYWHERE)

    def hold(self, chunk: Chunk) -> Iterator[Held]:
        """Hold the items of `chunk` one by one, as the caller goes through them."""
        mark, live, replayable = chunk.mark, self._live, self._replayable
        for count, value in enumerate(chunk.items, chunk.offset + 1):
            before = self._cursor
            ordinal = before[0]
            live[ordinal] = entry = Held(ordinal, value, before if replayable else None)
            self._cursor = (ordinal + 1, mark, count)
            yield entry

    def skip(self, chunk: Chunk) -> None:
        """Move past `chunk` without holding it."""
        length = len(chunk.items)
        self._cursor = (self._cursor[0] + length, chunk.mark, chunk.offset + length)

    def input_ended(self) -> None:
        position = self.input.position
        self._cursor = (self._cursor[0], lambda _: position(), 0)

    def lend(self, entry: Held) -> Any:
        """Return the element, for code that may change it while a state still has to hold it."""
        value = entry.value
        if not entry.lent:
            entry.value, entry.lent = self._keep(value), True
        return value

    def release(self, entry: Held) -> Any:
        # Chained before it is removed: a save on another thread must find it in one or the other.
        link: Link = [entry, None]
        self._released[1] = link
        self._released = link
        del self._live[entry.ordinal]
        self._chained += 1
        if self._chained > len(self._live) + _FEW:
            link[1] = self._live.copy()
            self._released, self._chained = [None, None], 0
        return self.lend(entry)

    def release_all(self, entries: Iterable[Held]) -> list[Any]:
        return [self.release(entry) for entry in entries]

    def moment(self, extra: Any = None) -> Moment:
        """Return the present, with the stage's other state, for `state` to work out later."""
        return (self._cursor, self._released, extra)

    def state(self, moment: Moment, tags: dict[int, Any] | None = None) -> State:
        """Return the state at `moment`. `tags`, by ordinal, stand in for tags that change."""
        link: Any
        (read, mark, count), link, extra = moment
        held, released = self._live.copy(), {}
        while isinstance(link := link[1], list):
            released[link[0].ordinal] = link[0]
        held = (held if link is None else link) | released
        entries = [held[ordinal] for ordinal in sorted(held) if ordinal < read]
        saved: dict[str, Any] = {
            "tags": [each.tag if tags is None else tags.get(each.ordinal) for each in entries]
        }
        can_replay = self._replayable and self._context.run.can_replay(self._source)
        if can_replay and entries and entries[0].before is not None:
            oldest, mark, count = entries[0].before
            saved |= {"span": read - oldest, "at": [each.ordinal - oldest for each in entries]}
        else:
            saved["values"] = [each.stored() for each in entries]
        return {**mark(count), self._depth: (saved, extra)}

    def chunk(self, items: Sequence[Any], moments: list[Moment], failed: bool = False) -> Chunk:
        return Chunk(items, lambda count: self.state(moments[count - 1]), failed=failed)


class Regrouping(Stage):
    """A stage that takes elements in one at a time, and gives them out later or in groups."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self.holder = Holder(node.input, node.depth, context, state)
        self._items: list[Any] = []
        self._moments: list[Moment] = []
        self._flushing = False

    def accept(self, entry: Held) -> None:
        """Take in an element. After a restore it may have a tag, from the first time."""
        raise NotImplementedError

    def flush(self) -> bool:
        """Give out one more item now that the input has ended, or return False."""
        raise NotImplementedError

    def give(self, item: Any) -> None:
        self._items.append(item)
        self._moments.append(self.holder.moment(self.extra()))

    def extra(self) -> Any:
        """Return the stage's other state, which a restore finds in `holder.saved_extra`."""

    async def produce(self, need: int) -> None:
        holder = self.holder
        if holder.must_restore:
            await self._accept_all(await holder.restore())
        elif self._flushing:
            await move_to(THREAD)
            while len(self._items) < _STEP and not self.ended:
                self.ended = not self.flush()
        elif (chunk := await holder.input.pull(_STEP)) is None:
            self._flushing = True
            holder.input_ended()
        elif chunk.failed:
            holder.skip(chunk)
            self.emit(holder.chunk(list(chunk.items), [holder.moment(self.extra())], failed=True))
        else:
            await self._accept_all(holder.hold(chunk), len(chunk.items))
        if self._items:
            self.emit(holder.chunk(self._items, self._moments))
            self._items, self._moments = [], []

    async def _accept_all(self, entries: Iterable[Held], count: int = _STEP) -> None:
        await move_to(THREAD if count > _FEW else ANYWHERE)
        for entry in entries:
            self.accept(entry)
