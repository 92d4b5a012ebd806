"""Stages that read several pipelines side by side."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aiorun.data.chunk import Chunk, State
from aiorun.data.columns import Columns, rebuild, rows_like
from aiorun.data.randomness import Seed, Uniform
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, is_count, is_list, is_tuple
from aiorun.data.stages.indexed import sliced
from aiorun.data.stages.sequence import total_of
from aiorun.errors import add_note

_STEP = 2048  # elements mixed in one go


@dataclass(frozen=True, eq=False, kw_only=True)
class Zip(Node):
    shape: tuple[None, ...] | dict[Any, None]  # of a row
    nests_states = True

    def describe(self) -> str:
        names = list(self.shape) if isinstance(self.shape, dict) else f"{len(self.shape)} datasets"
        return f"zip({names})"

    def accepts(self, saved: Any) -> bool:
        return _each_fits(self.inputs, saved)

    def open(self, context: Context, state: State) -> Stage:
        return ZipStage(self, context, state)

    def cardinality(self) -> Cardinality:
        sizes = [node.cardinality() for node in self.inputs]
        return None if None in sizes else min(size or 0 for size in sizes)

    @property
    def replayable(self) -> bool:
        return all(node.replayable for node in self.inputs)

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        def aligned(source: Node) -> Node:
            return reorder(sliced(source, lambda all: all[: int(self.cardinality() or 0)], "align"))

        inputs = tuple(filter(None, (node.reindexed(aligned) for node in self.inputs)))
        return replace(self, inputs=inputs) if len(inputs) == len(self.inputs) else None


class ZipStage(Stage):
    node: Zip

    def __init__(self, node: Zip, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._upstream = context.child()
        saved = state.get(0) or [{}] * len(node.inputs)
        self._inputs = [
            each.start(self._upstream, own) for each, own in zip(node.inputs, saved, strict=True)
        ]

    async def produce(self, need: int) -> None:
        for source in self._inputs:
            if not await source.fill():
                self.end()
                return await self._upstream.scope.close()
        count = min([source.available for source in self._inputs])
        chunks = [source.take(count) for source in self._inputs]
        marks = [(chunk.mark, chunk.offset) for chunk in chunks]

        def mark(count: int) -> State:
            return {0: [inner(offset + count) for inner, offset in marks]}

        if failures := [chunk.items[0] for chunk in chunks if chunk.failed]:
            for other in failures[1:]:
                add_note(failures[0].error, f"another part of this row failed: {other.error!r}")
            return self.emit(Chunk(failures[:1], mark, failed=True))
        parts, shape = [chunk.items for chunk in chunks], self.node.shape
        trees = [part.tree for part in parts if type(part) is Columns]
        if len(trees) == len(parts):
            return self.emit(Chunk(Columns(rebuild(shape, trees), count), mark))
        self.emit(Chunk(list(rows_like(shape, parts)), mark))


@dataclass(frozen=True, eq=False, kw_only=True)
class Mix(Node):
    weights: tuple[float, ...]
    seed: Seed
    stop_on_empty: bool
    nests_states = True
    changed_by_drain = True

    def describe(self) -> str:
        return f"mix({list(self.weights)}, {self.seed}, stop_on_empty={self.stop_on_empty})"

    def accepts(self, saved: Any) -> bool:
        if not (is_tuple(saved, 3) and is_tuple(saved[1], len(self.weights))):
            return False
        drawn, weights, states = saved
        pairs = zip(weights, self.weights, strict=True)
        known = all(type(weight) is float and weight in (0, given) for weight, given in pairs)
        return is_count(drawn) and known and any(weights) and _each_fits(self.inputs, states)

    def open(self, context: Context, state: State) -> Stage:
        return MixStage(self, context, state)

    def cardinality(self) -> Cardinality:
        pairs = zip(self.inputs, self.weights, strict=True)
        sizes = [node.cardinality() for node, weight in pairs if weight]
        if self.stop_on_empty:
            return math.inf if set(sizes) == {math.inf} else None
        return total_of(sizes)

    @property
    def replayable(self) -> bool:
        return all(node.replayable for node in self.inputs)


class MixStage(Stage):
    node: Mix

    def __init__(self, node: Mix, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._upstream = context.child()
        self._drawn, self._weights, saved = state.get(0, (0, node.weights, [{}] * len(node.inputs)))
        self._inputs = [
            each.start(self._upstream, own) for each, own in zip(node.inputs, saved, strict=True)
        ]
        self._positions = [source.position for source in self._inputs]
        self._uniform = Uniform(node.seed.key("mix", context.epoch))
        self._live_weights = np.array(self._weights)
        self._bounds = self._live_weights.cumsum().data  # `bisect` is quick on a memoryview
        self._step = 1  # draws to look at, about twice as many as were of use last time

    def _choices(self, count: int) -> Iterator[int]:
        bounds, total = self._bounds, self._bounds[-1]
        draws = self._uniform.at(self._drawn, count)
        return (bisect.bisect_right(bounds, draw * total) for draw in draws)

    async def produce(self, need: int) -> None:
        inputs, first, weights = self._inputs, self._drawn, self._weights
        index = next(self._choices(1))
        if not await inputs[index].fill():
            return await self._retire(index)
        failing = inputs[index].failing
        choices = [index] if failing else self._ready_choices()
        before = self._positions.copy()
        chunks = {index: inputs[index].take(count) for index, count in Counter(choices).items()}
        marks = {index: (chunk.mark, chunk.offset) for index, chunk in chunks.items()}
        for index in chunks:
            self._positions[index] = inputs[index].position
        self._drawn += len(choices)

        def mark(count: int) -> State:
            taken = Counter(choices[:count])
            states = [
                marks[index][0](marks[index][1] + taken[index]) if index in taken else position()
                for index, position in enumerate(before)
            ]
            return {0: (first + count, weights, states)}

        rests = {index: iter(chunk.items) for index, chunk in chunks.items()}
        self.emit(Chunk([next(rests[index]) for index in choices], mark, failed=failing))

    def _ready_choices(self) -> list[int]:
        """Return the next draws, up to the first whose input has no value ready."""
        choices: list[int] = []
        ready: dict[int, int] = {}
        for index in self._choices(self._step):
            if index not in ready:
                source = self._inputs[index]
                ready[index] = 0 if not source.available or source.failing else source.available
            if not ready[index]:
                break
            ready[index] -= 1
            choices.append(index)
        self._step = min(2 * len(choices) + 8, _STEP)
        return choices

    async def _retire(self, index: int) -> None:
        self._positions[index] = self._inputs[index].position
        draining = self.context.draining
        if not draining:  # a drained input has not ended: a restore must still read it
            self._weights = (*self._weights[:index], 0.0, *self._weights[index + 1 :])
        self._live_weights[index] = 0.0
        self._bounds = self._live_weights.cumsum().data
        self._drawn += 1
        if not self._bounds[-1] or (self.node.stop_on_empty and not draining):
            self.end()
            await self._upstream.scope.close()


def _each_fits(inputs: tuple[Node, ...], states: Any) -> bool:
    return is_list(states, len(inputs)) and all(map(Node.fits, inputs, states))
