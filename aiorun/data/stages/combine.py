"""Stages that read several pipelines side by side."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aiorun.data.chunk import Chunk, Mark, Position, State
from aiorun.data.columns import Columns, rebuild, rows_like
from aiorun.data.randomness import Seed, Uniform
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, is_count, is_list, is_tuple
from aiorun.data.stages.indexed import sliced
from aiorun.data.stages.sequence import total_of
from aiorun.errors import add_note

_STEP = 2048  # elements mixed in one go

# One draw of a mix: an input that went on by one element, or an input and its new mark and count.
Move = int | tuple[int, Mark, int]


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
    """Deals from a chunk of each input.

    Marks share a snapshot of the inputs and a log of the moves since. A snapshot for each chunk
    would make the cost grow with the square of the number of inputs.
    """

    node: Mix

    def __init__(self, node: Mix, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._upstream = context.child()
        self._drawn, self._weights, saved = state.get(0, (0, node.weights, [{}] * len(node.inputs)))
        self._inputs = [
            each.start(self._upstream, own) for each, own in zip(node.inputs, saved, strict=True)
        ]
        self._held = [_nothing_at(source.position) for source in self._inputs]
        self._rests: list[Iterator[Any]] = [iter(())] * len(self._inputs)  # of the chunks held
        self._left = [0] * len(self._inputs)
        self._ended_inputs: list[int] = []  # only ever added to
        self._start_log()
        self._uniform = Uniform(node.seed.key("mix", context.epoch))
        self._live_weights = np.array(self._weights)
        self._bounds = self._live_weights.cumsum().data  # `bisect` is quick on a memoryview
        self._step = 1  # draws to look at, about twice as many as were of use last time

    def _start_log(self) -> None:
        self._snapshot = list(map(self._place, range(len(self._inputs))))
        self._log: list[Move] = []

    def _choices(self, count: int) -> Iterator[int]:
        bounds, total = self._bounds, self._bounds[-1]
        draws = self._uniform.at(self._drawn, count)
        return (bisect.bisect_right(bounds, draw * total) for draw in draws)

    async def produce(self, need: int) -> None:
        if len(self._log) > 8 * len(self._inputs):
            self._start_log()
        source = self._inputs[index := next(self._choices(1))]
        if self._left[index] and self.context.draining:  # the input decides what is still given
            source.put_back(held := self._held[index], len(held.items) - self._left[index])
            self._let_go(index)
        if not self._left[index] and not await source.fill():
            return await self._retire(index)
        mark = self._mark_from_here()
        failing = not self._left[index] and source.failing
        items = self._deal(failing)
        self._drawn += len(items)
        self.emit(Chunk(items, mark, failed=failing))

    def _deal(self, failing: bool) -> list[Any]:
        """Return one failure, or else the next values, up to a draw whose input has none ready."""
        items, left, rests, log = [], self._left, self._rests, self._log
        for index in self._choices(1 if failing else self._step):
            if left[index]:
                log.append(index)
            elif (source := self._inputs[index]).available and source.failing == failing:
                self._held[index] = chunk = source.take()
                rests[index], left[index] = iter(chunk.items), len(chunk.items)
                log.append((index, chunk.mark, chunk.offset + 1))
            else:
                break
            items.append(next(rests[index]))
            left[index] -= 1
            if not left[index]:
                self._let_go(index)
        self._step = min(2 * len(items) + 8, _STEP)
        return items

    def _place(self, index: int) -> tuple[Mark, int]:
        held = self._held[index]
        return held.mark, held.offset + len(held.items) - self._left[index]

    def _let_go(self, index: int) -> None:
        """Keep an input's place, but none of its elements."""
        self._held[index] = Chunk((), *self._place(index))
        self._rests[index], self._left[index] = iter(()), 0

    def _mark_from_here(self) -> Mark:
        first, weights, snapshot = self._drawn, self._weights, self._snapshot
        log, ended = self._log, self._ended_inputs
        logged, dropped = len(log), len(ended)

        def mark(count: int) -> State:
            places, live = snapshot.copy(), list(weights)
            for move in log[: logged + count]:
                if isinstance(move, int):
                    places[move] = places[move][0], places[move][1] + 1
                else:
                    places[move[0]] = move[1:]
            for index in ended[:dropped]:
                live[index] = 0.0
            return {0: (first + count, tuple(live), [inner(at) for inner, at in places])}

        return mark

    async def _retire(self, index: int) -> None:
        self._held[index] = held = _nothing_at(self._inputs[index].position)
        self._log.append((index, held.mark, 0))
        draining = self.context.draining
        if not draining:  # a drained input has not ended: a restore must still read it
            self._ended_inputs.append(index)
        self._live_weights[index] = 0.0
        self._bounds = self._live_weights.cumsum().data
        self._drawn += 1
        if not self._bounds[-1] or (self.node.stop_on_empty and not draining):
            self.end()
            await self._upstream.scope.close()


def _nothing_at(position: Position) -> Chunk:
    return Chunk((), lambda _: position())


def _each_fits(inputs: tuple[Node, ...], states: Any) -> bool:
    return is_list(states, len(inputs)) and all(map(Node.fits, inputs, states))
