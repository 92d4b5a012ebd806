"""Runs a map whose results leave as they are finished."""

from collections import deque
from functools import partial

from aiorun.data.chunk import Chunk, State
from aiorun.data.places import LOOP, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage
from aiorun.data.stages.holding import Holder
from aiorun.data.stages.map_ordered import Job, MapStage
from aiorun.data.stages.read_ahead import Slot


class UnorderedMapStage(MapStage):
    """Results leave as they are finished, so the state holds the inputs that have not."""

    def open_input(self, source: Node, context: Context, state: State) -> Stage:
        self._holder = Holder(source, self.node.depth, context, state)
        self._restored: deque[int] = deque()
        return self._holder.input

    def should_overlap(self) -> bool:
        return True

    async def next_job(self) -> Job | None:
        holder = self._holder
        if holder.must_restore:
            self._restored += await holder.restore()
            await move_to(LOOP)
        if self._restored:
            return self._job(Chunk([], lambda _: {}), 0, [self._restored.popleft()])
        while True:
            chunk = await self._next_input(self.tuner.size)
            await move_to(LOOP)
            if chunk is None:
                return None
            ordinals = holder.hold(chunk)
            if not chunk.failed:
                return self._job(chunk, self.input.taken - len(ordinals), ordinals)
            self._finish(ordinals, [chunk], 0)  # at once: a failure cannot be saved
            self.announce()
            await self.room.until(self._has_room)

    def _job(self, chunk: Chunk, position: int, held: list[int]) -> Job:
        return chunk.replaced(self._holder.lend(held)), position, partial(self._finish, held)

    def _finish(self, held: list[int], chunks: list[Chunk], nbytes: int) -> None:
        holder, moment = self._holder, self._holder.moment()
        holder.let_go(held)

        def mark(count: int) -> State:
            return holder.state(moment, gone=held[:count])

        marked, done = [], 0
        for chunk in chunks:
            marked.append(Chunk(chunk.items, mark, done, chunk.failed))
            done += len(chunk.items)
        slot = Slot(len(held))
        self.publish(slot, marked, nbytes)
        self.slots.append(slot)
