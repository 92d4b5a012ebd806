"""Runs a map whose results leave as they are finished."""

from collections import deque
from functools import partial

from aiorun.data.chunk import Chunk, State
from aiorun.data.places import LOOP, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage
from aiorun.data.stages.holding import Held, Holder
from aiorun.data.stages.map_ordered import Job, MapStage
from aiorun.data.stages.read_ahead import Slot


class UnorderedMapStage(MapStage):
    """Results leave as they are finished, so the state holds the inputs that have not."""

    def open_input(self, source: Node, context: Context, state: State) -> Stage:
        self._holder = Holder(source, self.node.depth, context, state)
        self._restored: deque[Held] = deque()
        return self._holder.input

    def should_overlap(self) -> bool:
        return True

    async def next_job(self) -> Job | None:
        holder = self._holder
        if holder.must_restore:
            self._restored += await holder.restore()
            await move_to(LOOP)
        if self._restored:
            entries = [self._restored.popleft()]
            return self._job(Chunk([], lambda _: {}), 0, entries)
        while True:
            chunk = await self._next_input(self.tuner.size)
            await move_to(LOOP)
            if chunk is None:
                return None
            entries = list(holder.hold(chunk))
            if not chunk.failed:
                return self._job(chunk, self.input.taken - len(entries), entries)
            self._finish(entries, [chunk], 0)  # at once: a failure cannot be saved
            self.announce()
            await self.room.until(self._has_room)

    def _job(self, chunk: Chunk, position: int, entries: list[Held]) -> Job:
        elements = list(map(self._holder.lend, entries))
        return chunk.replaced(elements), position, partial(self._finish, entries)

    def _finish(self, entries: list[Held], chunks: list[Chunk], nbytes: int) -> None:
        holder, remaining, marked = self._holder, iter(entries), []
        for chunk in chunks:
            moments = []
            for _ in range(len(chunk.items)):
                holder.release(next(remaining))
                moments.append(holder.moment())
            marked.append(holder.chunk(chunk.items, moments, chunk.failed))
        slot = Slot(len(entries))
        self.publish(slot, marked, nbytes)
        self.slots.append(slot)
