"""Shuffling through a buffer, for inputs without random access."""

import heapq
import math
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import State
from aiorun.data.randomness import Seed, Uniform
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, is_count, is_tuple
from aiorun.data.stages.holding import saved_holding
from aiorun.data.stages.regrouping import STEP, Progress, Regrouping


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
        self._heap: list[tuple[float, int]] = []

    def resume(self, tags: dict[int, Any]) -> None:
        self.holder.tags.update(tags)
        self._heap = [(due, ordinal) for ordinal, due in tags.items()]
        heapq.heapify(self._heap)

    def accept(self, ordinals: list[int]) -> None:
        heap, tags, now, room = self._heap, self.holder.tags, self._now, self.node.size - 1
        leaving, draws = [], self._uniform.at(self._drawn, len(ordinals))
        for ordinal, draw in zip(ordinals, draws, strict=True):
            tags[ordinal] = due = now - math.log(1.0 - draw)
            if len(heap) < room:
                heapq.heappush(heap, (due, ordinal))
            else:
                now, first = heapq.heappushpop(heap, (due, ordinal))
                leaving.append(first)
        self._drawn += len(ordinals)
        if leaving:
            self._give(leaving, displaced=True)

    def flush(self) -> None:
        if not self._heap:
            return self.end()
        count = min(len(self._heap), STEP)
        self._give([heapq.heappop(self._heap)[1] for _ in range(count)], displaced=False)

    def _give(self, leaving: list[int], displaced: bool) -> None:
        """If they were `displaced`, each left as one of the latest elements came in."""
        drawn, times = self._drawn, list(map(self.holder.tags.__getitem__, leaving))

        def after(index: int) -> Progress:
            unread = len(leaving) - 1 - index if displaced else 0
            return Progress(unread, index + 1, (drawn - unread, times[index]))

        self._now = times[-1]
        self.give(self.holder.elements(leaving), leaving, after)

    def extra(self) -> Any:
        return (self._drawn, self._now)
