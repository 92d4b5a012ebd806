"""Saving the elements that a stage has taken in and not yet given out.

If the pipeline above can be replayed, the state points at the oldest such element, and a restore
reads on from there. Otherwise the elements themselves are stored.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from aiorun.data.chunk import Chunk, Mark, State
from aiorun.data.places import ANYWHERE, THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage
from aiorun.errors import DataLossError

T = TypeVar("T")

_STEP = 1024  # elements regrouped in one go: about a millisecond's work
_FEW = 64  # too few to be worth leaving the loop for

# How many items have been read, and the mark and count that give the input's state after them.
Cursor = tuple[int, Mark, int]


class Held:
    """An element, and a `tag` of the holding stage's own that is saved with it."""

    __slots__ = ("before", "next_released", "ordinal", "tag", "value")

    def __init__(self, ordinal: int, value: Any, before: Cursor | None) -> None:
        self.ordinal = ordinal
        self.value = value
        self.before = before
        self.tag: Any = None
        self.next_released: Held | None = None


# A moment costs one tuple: what was held then is what is held now, less what came later, plus
# what has been released since. Released elements are chained oldest first, so those that no
# moment can reach are freed.
Moment = tuple[Cursor, Held, Any]


class Holder:
    """Reads `source` for the stage at `depth`, and can tell what that held at any past moment."""

    def __init__(self, source: Node, depth: int, context: Context, state: State) -> None:
        self.input = source.start(context.keeping(), state)
        self._saved: Any
        self._saved, self._saved_extra = state.get(depth, (None, None))
        self._depth = depth
        self._run = context.run
        self._replayable = source.replayable
        self._live: dict[int, Held] = {}
        self._released = Held(-1, None, None)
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
            count = len(saved["values"])
            entries = [Held(i - count, value, None) for i, value in enumerate(saved["values"])]
            self._live = {entry.ordinal: entry for entry in entries}
        else:
            entries = await self._replay(self.input, saved["span"], set(saved["at"]))
        for entry, tag in zip(entries, saved["tags"], strict=True):
            entry.tag = tag
        return entries

    async def _replay(self, source: Stage, span: int, wanted: set[int]) -> list[Held]:
        while self._cursor[0] < span:
            chunk = await source.pull(span - self._cursor[0])
            if chunk is None:
                raise DataLossError("the input ended before the saved position: it has changed")
            for entry in self.hold(chunk):
                if entry.ordinal not in wanted:
                    del self._live[entry.ordinal]
            await move_to(ANYWHERE)
        return list(self._live.values())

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

    def release(self, entry: Held) -> Any:
        # Chained before it is removed: a save on another thread must find it in one or the other.
        self._released.next_released = entry
        self._released = entry
        del self._live[entry.ordinal]
        return entry.value

    def release_all(self, entries: Iterable[Held]) -> list[Any]:
        return [self.release(entry) for entry in entries]

    def moment(self, extra: Any = None) -> Moment:
        """Return the present, with the stage's other state, for `state` to work out later."""
        return (self._cursor, self._released, extra)

    def state(self, moment: Moment, tags: dict[int, Any] | None = None) -> State:
        """Return the state at `moment`. `tags`, by ordinal, stand in for tags that change."""
        (read, mark, count), entry, extra = moment
        held = self._live.copy()
        while entry := entry.next_released:  # type: ignore[assignment]
            held[entry.ordinal] = entry
        entries = [held[ordinal] for ordinal in sorted(held) if ordinal < read]
        saved: dict[str, Any] = {
            "tags": [each.tag if tags is None else tags.get(each.ordinal) for each in entries]
        }
        if entries and entries[0].before is not None and self._run.proofs_hold:
            oldest, mark, count = entries[0].before
            saved |= {"span": read - oldest, "at": [each.ordinal - oldest for each in entries]}
        else:
            saved["values"] = [each.value for each in entries]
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
