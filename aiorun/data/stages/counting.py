"""Stages that go by an element's position. Errors pass through them, and slices count none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import MAX_CHUNK, Chunk, State
from aiorun.data.columns import pick
from aiorun.data.randomness import Seed, Uniform
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, count_of, is_count
from aiorun.data.stages.combine import Zip
from aiorun.data.stages.indexed import Positions, sliced


class Counted(Node):
    """A step whose whole state is how many items have come in."""

    def accepts(self, saved: Any) -> bool:
        return is_count(saved)

    @property
    def replayable(self) -> bool:
        return self.input.replayable


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Counted):
    """Keeps the values at `start`, `start + step` and so on, before `stop`."""

    start_at: int = 0
    stop: int | None = None
    step: int = 1
    label: str

    def describe(self) -> str:
        return self.label

    def open(self, context: Context, state: State) -> Stage:
        return SliceStage(self, context, state)

    @property
    def is_noop(self) -> bool:
        return (self.start_at, self.stop, self.step) == (0, None, 1)

    def choose(self, indices: range) -> range:
        return indices[self.start_at : self.stop : self.step]

    def cardinality(self) -> Cardinality:
        size = self.input.cardinality()
        if self.stop is not None and (size is not None or self.stop == 0):
            size = min(size or 0, self.stop)
        return count_of(size, lambda n: len(self.choose(range(n))))

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        return self.input.reindexed(lambda source: reorder(sliced(source, self.choose, self.label)))


class Counting(Stage):
    def __init__(self, node: Counted, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        stop = node.stop if isinstance(node, Slice) else None
        self.upstream = context.child() if stop is None else context.child(wanted=stop)
        self.input = node.input.start(self.upstream, state)
        self.counted: int = state.get(node.depth, 0)

    def count(self, chunk: Chunk, failures_too: bool = False) -> Chunk:
        """Count the items of `chunk`, and return it with the count in its state."""
        before = self.counted
        if chunk.failed and not failures_too:
            return chunk.with_state(self.node.depth, lambda _: before)
        self.counted += len(chunk.items)
        return chunk.with_state(self.node.depth, lambda count: before + count)


class SliceStage(Counting):
    node: Slice

    async def produce(self, need: int) -> None:
        node, before = self.node, self.counted
        left = MAX_CHUNK if node.stop is None else node.stop - before
        first = max(node.start_at - before, (node.start_at - before) % node.step)
        wanted = min(left, first + (need - 1) * node.step + 1)
        if left <= 0 or (chunk := await self.input.pull(left, wanted)) is None:
            self.end()
            return await self.upstream.scope.close()
        chunk = self.count(chunk)
        if not chunk.failed:
            indices = range(first, len(chunk.items), node.step)
            chunk = chunk.selected(chunk.items[first :: node.step], indices)
        self.emit(chunk)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Counted):
    """Keeps each value whose own random number is in [`low`, `high`): one part of a split."""

    low: float
    high: float
    seed: Seed

    def describe(self) -> str:
        return f"split({self.low:g} to {self.high:g}, {self.seed})"

    def open(self, context: Context, state: State) -> Stage:
        return SampleStage(self, context, state)


class SampleStage(Counting):
    node: Sample

    def __init__(self, node: Sample, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._uniform = Uniform(node.seed.key("split", 0))

    async def produce(self, need: int) -> None:
        before, low, high = self.counted, self.node.low, self.node.high
        if (chunk := await self.input.pull()) is None:
            return self.end()
        # A failure counts, so that an error on one pass does not move later elements across.
        chunk = self.count(chunk, failures_too=True)
        draws = enumerate(self._uniform.at(before, len(chunk.items)))
        kept = [index for index, draw in draws if low <= draw < high]
        if kept:
            self.emit(chunk if chunk.failed else chunk.selected(pick(chunk.items, kept), kept))


@dataclass(frozen=True, eq=False, kw_only=True)
class Enumerate(Counted):
    """Makes (position, element) pairs. With a seed, the position is (key, position)."""

    first: int = 0

    def describe(self) -> str:
        return f"enumerate({self.first})" if self.seed is None else f"random_map({self.seed})"

    def open(self, context: Context, state: State) -> Stage:
        return EnumerateStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        if self.seed is not None:
            return self.with_input(self.input.reindexed(reorder))
        positions = Positions(data=range(self.first, self.first + (1 << 62)))
        return Zip(inputs=(positions, self.input), shape=(None, None)).reindexed(reorder)


class EnumerateStage(Counting):
    node: Enumerate

    async def produce(self, need: int) -> None:
        first, seed = self.node.first + self.counted, self.node.seed
        if (chunk := await self.input.pull(need=need)) is None:
            return self.end()
        chunk = self.count(chunk, failures_too=True)
        if not chunk.failed:
            labels: Any = range(first, first + len(chunk.items))
            if seed is not None:
                key = seed.key(f"map {self.node.depth}", self.context.epoch)
                labels = [(key, position) for position in labels]
            chunk = chunk.replaced(list(zip(labels, chunk.items, strict=True)))
        self.emit(chunk)


@dataclass(frozen=True, eq=False, kw_only=True)
class TakeWhile(Node):
    """Turns (element, verdict) pairs into the elements before the first false verdict."""

    def describe(self) -> str:
        return "take_while()"

    def open(self, context: Context, state: State) -> Stage:
        return TakeWhileStage(self, context, state)

    @property
    def replayable(self) -> bool:
        return self.input.replayable


class TakeWhileStage(Stage):
    def __init__(self, node: TakeWhile, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._upstream = context.child()
        self._input = node.input.start(self._upstream, state)

    async def produce(self, need: int) -> None:
        if (chunk := await self._input.pull()) is None:
            return self.end()
        if chunk.failed:
            return self.emit(chunk)
        items = []
        for element, verdict in chunk.items:
            if not verdict:
                self.end()
                await self._upstream.scope.close()
                break
            items.append(element)
        self.emit(chunk.replaced(items))
