"""Stages that run whole pipelines one after another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import Chunk, State
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, is_count, is_list, is_tuple
from aiorun.data.stages.indexed import Joined, RandomAccess


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Node):
    count: int | None

    def describe(self) -> str:
        return f"repeat({self.count})"

    def accepts(self, saved: Any) -> bool:
        return is_count(saved)

    def open(self, context: Context, state: State) -> Stage:
        return RepeatStage(self, context, state)

    @property
    def is_noop(self) -> bool:
        return self.count == 1

    def cardinality(self) -> Cardinality:
        size = self.input.cardinality()
        if size == 0 or self.count == 0:
            return 0
        return math.inf if self.count is None else size and size * self.count

    @property
    def replayable(self) -> bool:
        return self.input.replayable


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Node):
    nests_states = True

    def describe(self) -> str:
        return f"concatenate({len(self.inputs)} datasets)"

    def accepts(self, saved: Any) -> bool:
        if not (is_tuple(saved, 3) and is_count(saved[0]) and saved[0] < len(self.inputs)):
            return False
        turn, inner, objects = saved
        counts = [len(node.stateful_objects) for node in self.inputs]
        finished = is_list(objects, turn) and all(map(is_list, objects, counts))
        return finished and self.inputs[turn].fits(inner)

    def open(self, context: Context, state: State) -> Stage:
        return ConcatenateStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return total_of([node.cardinality() for node in self.inputs])

    @property
    def replayable(self) -> bool:
        return all(node.replayable for node in self.inputs)

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        parts = tuple(node for node in self.inputs if isinstance(node, RandomAccess))
        return reorder(Joined(inputs=parts)) if parts == self.inputs else None


def total_of(sizes: list[Cardinality]) -> Cardinality:
    if math.inf in sizes:
        return math.inf
    return None if None in sizes else sum(size or 0 for size in sizes)


class InTurn(Stage):
    """Opens pipeline number 0, 1 and so on, each when the one before has ended."""

    def __init__(self, node: Node, context: Context, state: State, turn: int, inner: State) -> None:
        super().__init__(node, context, state)
        self.turn = turn
        self._open(inner)

    def pipeline(self) -> tuple[Node, int] | None:
        """Return this turn's pipeline and its epoch, or None if there are no more."""
        raise NotImplementedError

    def marked(self, chunk: Chunk) -> Chunk:
        raise NotImplementedError

    def _open(self, state: State) -> None:
        if (upcoming := self.pipeline()) is None:
            return self.end()
        self._upstream = self.context.child(epoch=upcoming[1])
        self.input = upcoming[0].start(self._upstream, state)
        self.resumed = bool(state)

    async def produce(self, need: int) -> None:
        if (chunk := await self.input.pull(need=need)) is not None:
            return self.emit(self.marked(chunk))
        await self._upstream.scope.close()
        if self.context.draining:
            return self.end()
        self.turn += 1
        self._open({})


class RepeatStage(InTurn):
    node: Repeat

    def __init__(self, node: Repeat, context: Context, state: State) -> None:
        self.resumed = True
        super().__init__(node, context, state, state.get(node.depth, 0), state)

    def pipeline(self) -> tuple[Node, int] | None:
        count = self.node.count
        if count is None:
            was_empty = not self.resumed and not self.input.taken
            return None if was_empty else (self.node.input, self.context.epoch + self.turn)
        if self.turn >= count:
            return None
        return self.node.input, self.context.epoch * count + self.turn

    def marked(self, chunk: Chunk) -> Chunk:
        turn = self.turn
        return chunk.with_state(self.node.depth, lambda _: turn)


class ConcatenateStage(InTurn):
    def __init__(self, node: Concatenate, context: Context, state: State) -> None:
        turn, inner, objects = state.get(0, (0, {}, []))
        for finished, saved in zip(node.inputs, objects, strict=False):
            finished.load_objects(saved)
        self._objects: list[list[object]] = objects.copy()  # only ever added to
        super().__init__(node, context, state, turn, inner)

    def pipeline(self) -> tuple[Node, int] | None:
        inputs = self.node.inputs
        if len(self._objects) < self.turn:
            self._objects.append(inputs[self.turn - 1].save_objects())
        return (inputs[self.turn], self.context.epoch) if self.turn < len(inputs) else None

    def marked(self, chunk: Chunk) -> Chunk:
        turn, mark, objects = self.turn, chunk.mark, self._objects

        def nested(count: int) -> State:
            return {0: (turn, mark(count), objects[:turn])}

        return Chunk(chunk.items, nested, chunk.offset, chunk.failed)
