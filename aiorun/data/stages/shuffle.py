"""Shuffling through a buffer, for inputs without random access."""

import heapq
import math
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import State
from aiorun.data.randomness import Seed, Uniform
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, is_count, is_tuple
from aiorun.data.stages.holding import Held, Regrouping, saved_holding


@dataclass(frozen=True, eq=False, kw_only=True)
class Shuffle(Node):
    size: float
    seed: Seed

    def describe(self) -> str:
        return f"shuffle({self.size}, {self.seed})"

    def accepts(self, saved: Any) -> bool:
        if (held := saved_holding(saved)) is None or not is_tuple(held.extra, 2):
            return False
        drawn, now = held.extra
        timed = all(type(time) is float and 0 <= time < math.inf for time in (now, *held.tags))
        return is_count(drawn) and timed and len(held.tags) < self.size

    def open(self, context: Context, state: State) -> Stage:
        return ShuffleStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


class ShuffleStage(Regrouping):
    """Each element draws an exponential wait, and the one due first leaves.

    Such waits have no memory, so this is a uniform pick from the buffer. Unlike picking a slot,
    it does not depend on how the buffer is laid out, so the layout need not be saved.
    """

    node: Shuffle

    def __init__(self, node: Shuffle, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._uniform = Uniform(node.seed.key("buffer", context.epoch))
        self._drawn, self._now = self.holder.saved_extra((0, 0.0))
        self._heap: list[tuple[float, int, Held]] = []

    def accept(self, entry: Held) -> None:
        if entry.tag is None:
            entry.tag = self._now - math.log(1.0 - self._uniform[self._drawn])
            self._drawn += 1
        heapq.heappush(self._heap, (entry.tag, entry.ordinal, entry))
        if len(self._heap) >= self.node.size:
            self.flush()

    def flush(self) -> bool:
        if not self._heap:
            return False
        self._now, _, entry = heapq.heappop(self._heap)
        self.give(self.holder.release(entry))
        return True

    def extra(self) -> Any:
        return (self._drawn, self._now)
