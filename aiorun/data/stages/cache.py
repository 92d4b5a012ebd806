"""Keeping a finished pass, so that later ones need not run the pipeline above."""

from dataclasses import dataclass, field
from typing import Any

from aiorun.data.chunk import Chunk, State
from aiorun.data.elements import detach
from aiorun.data.places import THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage
from aiorun.data.stages.indexed import Items


@dataclass
class Store:
    """A finished pass, and the epoch that it was made in."""

    finished: tuple[list[Any], int] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Cache(Node):
    store: Store = field(default_factory=Store)

    def describe(self) -> str:
        return "cache()"

    def open(self, context: Context, state: State) -> Stage:
        return CacheStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    @property
    def one_shot(self) -> bool:
        return False


class CacheStage(Stage):
    """Its state is (epoch, elements given, whether the input's state stands beside it)."""

    node: Cache

    def __init__(self, node: Cache, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        finished = node.store.finished
        fresh = (finished[1] if finished else context.epoch, 0, False)
        self._epoch, self._given, mid_pass = state.get(node.depth, fresh)
        self._reading = finished is not None and finished[1] == self._epoch and not mid_pass
        self._recording: list[Any] | None = None
        self._skip = 0
        if finished is not None and self._reading:
            self._input = Items(data=finished[0], line=node.line).start(context, {0: self._given})
            return
        # Saved while reading a cache that this process lacks: make it again, up to that point.
        if not mid_pass:
            self._recording, self._skip, self._given, state = [], self._given, 0, {}
        self._input = node.input.start(context.child(epoch=self._epoch), state)

    async def produce(self, need: int) -> None:
        if (chunk := await self._input.pull(512, need)) is None:
            if self._recording is not None and not self.context.draining:
                self.node.store.finished = (self._recording, self._epoch)
            return self.end()
        before, epoch, depth = self._given, self._epoch, self.node.depth
        if chunk.failed:
            self._recording = None  # a cached pass would hide this element for good
            return self.emit(chunk.with_state(depth, lambda _: (epoch, before, True)))
        if len(chunk.items) > 16:
            await move_to(THREAD)
        self._given += len(chunk.items)
        # Copies go in and come out, since a later stage may change elements in place.
        if self._reading:
            copies = list(map(detach, chunk.items))
            return self.emit(Chunk(copies, lambda count: {depth: (epoch, count, False)}, before))
        if self._recording is not None:
            self._recording += map(detach, chunk.items)
        chunk = chunk.with_state(depth, lambda count: (epoch, before + count, True))
        self.emit(chunk.part(max(0, self._skip - before), len(chunk.items)))
