"""Keeping a finished pass, so that later ones need not run the pipeline above."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from aiorun.data.checkpoint import are_seeds_of, reseeded, unseeded_values
from aiorun.data.chunk import Chunk, State
from aiorun.data.columns import Columns, copy_column, leaves, map_leaves
from aiorun.data.elements import detach, fitting
from aiorun.data.places import THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Source, Stage, is_count, is_tuple
from aiorun.data.stages.batch import Batch
from aiorun.data.stages.map import Map
from aiorun.errors import DataLossError, FailedPreconditionError, add_note

_STEP = 1024  # elements copied in one go
_FEW = 16  # too few to be worth leaving the loop for


class Origin(NamedTuple):
    """What it takes to make a pass again. `luck` is not 0 if timing decided its order."""

    seeds: list[int]
    luck: int


class Shelf(Protocol):
    """One pass's access to a store. Only copies go in and out: later stages may change theirs."""

    def look(self) -> Origin | None:
        """Return the origin of the finished pass that is there, if there is one."""

    def read(self, start: int) -> Iterator[Sequence[Any]]:
        """Yield runs of that pass's elements, from number `start`."""

    def begin(self, origin: Origin) -> None: ...
    def add(self, items: Sequence[Any]) -> None: ...
    def finish(self) -> None: ...

    def close(self) -> None:
        """Drop what was begun and not finished."""


class Store(Protocol):
    def describe(self) -> str: ...
    def shelf(self, pipeline: Node) -> Shelf: ...


class Memory:
    finished: tuple[Origin, list[Any]] | None = None

    def describe(self) -> str:
        return ""

    def shelf(self, pipeline: Node) -> Shelf:
        return _MemoryShelf(self)


class _MemoryShelf:
    """Keeps runs of elements. Long columns stay columns, for the steps that are quick on them."""

    def __init__(self, store: Memory) -> None:
        self._store = store
        self._runs: list[Any] = []

    def look(self) -> Origin | None:
        origin, self._runs = self._store.finished or (None, [])
        return origin

    def read(self, start: int) -> Iterator[Sequence[Any]]:
        for run in self._runs:
            while part := run[start : start + _STEP]:
                part = part[: fitting(part)]
                start += len(part)
                yield _copied(part)
            start -= len(run)

    def begin(self, origin: Origin) -> None:
        self._origin, self._runs = origin, []

    def add(self, items: Sequence[Any]) -> None:
        run = _copied(items if len(items) > _FEW else list(items))
        if type(run) is list and self._runs and type(self._runs[-1]) is list:
            self._runs[-1] += run
        else:
            self._runs.append(run)

    def finish(self) -> None:
        self._store.finished = (self._origin, self._runs)

    def close(self) -> None:
        self._runs = []


def _copied(items: Sequence[Any]) -> Sequence[Any]:
    if type(items) is Columns and all(leaf.dtype != object for leaf in leaves(items.tree)):
        return Columns(map_leaves(copy_column, items.tree), len(items))
    return list(map(detach, items))


@dataclass(frozen=True, eq=False, kw_only=True)
class Cache(Node):
    store: Store = field(default_factory=Memory)
    written: Node | None = None  # its input, before the optimizer's rewrites

    def describe(self) -> str:
        return f"cache({self.store.describe()})"

    def for_one_pass(self) -> Node:
        return replace(self, written=self.input)

    def accepts(self, saved: Any) -> bool:
        if not is_tuple(saved, 4):
            return False
        seeds, luck, given, computing = saved
        counts = is_count(given) and is_count(luck) and bool(luck) == self.depends_on_timing
        if not (counts and are_seeds_of(self.input, seeds) and type(computing) is bool):
            return False
        if luck and not computing:
            with contextlib.closing(self.shelf()) as shelf:
                if shelf.look() != Origin(seeds, luck):
                    raise self.gone()
        return True

    def shelf(self) -> Shelf:
        return self.store.shelf(self.written or self.input)

    def gone(self) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"the state was saved while reading a {self.describe()} that is gone, and timing "
            "decided its order: keep it with cache(path, key=...), or keep the order above it"
        )

    def open(self, context: Context, state: State) -> Stage:
        return CacheStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    @property
    def replayable(self) -> bool:
        # With seeds left to chance, a replay from the very start might find another pass's order.
        return self.input.replayable and not unseeded_values(self.input)

    @property
    def one_shot(self) -> bool:
        return False

    @property
    def depends_on_timing(self) -> bool:
        return any(map(_depends_on_timing, self.walk()))

    @property
    def in_memory(self) -> bool:
        return isinstance(self.store, Memory)


class CacheStage(Stage):
    """Its state is (*origin, elements given, whether the input's state stands beside it)."""

    node: Cache

    def __init__(self, node: Cache, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._state = state
        self._shelf = node.shelf()
        self._input: Stage | None = None
        self._recording = self._computing = False
        self._given = self._skip = 0
        context.scope.on_close(self._close)

    async def produce(self, need: int) -> None:
        try:
            if self._input is None:
                await self._reach_shelf()
                self._input = self._open()
            await self._pass_on(await self._input.pull(_STEP, need))
        finally:
            if self.context.scope.closed:  # while this ran on a thread that could not be stopped
                self._shelf.close()

    def _open(self) -> Stage:
        node, saved = self.node, self._state.get(self.node.depth)
        if saved is not None and saved[-1]:
            self._origin, self._given = Origin(*saved[:2]), saved[2]
            return self._compute(self._state)
        found, given = self._shelf.look(), saved[2] if saved else 0
        self._origin = Origin(*saved[:2]) if saved else found or self._new_origin()
        if self._origin == found:
            self._given = given
            return _Kept(node, self.context, self._shelf.read(given))
        if saved and self._origin.luck:
            raise node.gone()
        # If it was saved while reading a cache that is gone, make that again, up to the same point.
        self._shelf.begin(self._origin)
        self._recording, self._skip = True, given
        return self._compute({})

    def _new_origin(self) -> Origin:
        luck = 1 + secrets.randbits(61) if self.node.depends_on_timing else 0
        return Origin(unseeded_values(self.node.input), luck)

    def _compute(self, state: State) -> Stage:
        self._computing = True
        source = reseeded(self.node.input, self._origin.seeds)
        # Always the first epoch, so that the order does not depend on which pass filled the cache.
        return source.start(self.context.child(epoch=0), state)

    async def _pass_on(self, chunk: Chunk | None) -> None:
        before, depth = self._given, self.node.depth
        origin, computing = self._origin, self._computing
        if chunk is None and self.context.draining:
            return self.end()
        if before < self._skip and (chunk is None or chunk.failed):
            cause = chunk.items[0].error if chunk else None
            raise DataLossError("the cache could not be made again as it was saved") from cause
        if chunk is None:
            if self._recording:
                await self._reach_shelf()
                self._shelf.finish()
            return self.end()
        if chunk.failed:
            self._recording = False  # a cached pass would hide this element for good
            return self.emit(chunk.with_state(depth, lambda _: (*origin, before, True)))
        if self._recording:
            await self._reach_shelf(len(chunk.items))
            try:
                self._shelf.add(chunk.items)
            except Exception as error:
                add_note(error, f"in {self.node.describe()}; built at {self.node.line}")
                raise
        self._given += len(chunk.items)
        chunk = chunk.with_state(depth, lambda count: (*origin, before + count, computing))
        self.emit(chunk.part(max(0, self._skip - before), len(chunk.items)))

    async def _reach_shelf(self, count: int = 0) -> None:
        if count > _FEW or not self.node.in_memory:
            await move_to(THREAD)

    async def _close(self) -> None:
        await self._reach_shelf()
        self._shelf.close()


class _Kept(Source):
    """The elements of a finished pass."""

    def __init__(self, node: Node, context: Context, runs: Iterator[Sequence[Any]]) -> None:
        super().__init__(node, context.child(meters={}), {})
        self._runs = runs

    async def produce(self, need: int) -> None:
        await move_to(THREAD)
        if (run := next(self._runs, None)) is None:
            return self.end()
        self.emit(Chunk(run, lambda _: {}))


def _depends_on_timing(node: Node) -> bool:
    if isinstance(node, Map):
        return not node.ordered
    return isinstance(node, Batch) and node.timeout is not None
