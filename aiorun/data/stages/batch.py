"""Batching, by count and by time."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiorun.data import columns
from aiorun.data.chunk import Chunk, State
from aiorun.data.places import LOOP, THREAD, drive, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, count_of
from aiorun.data.stages.holding import Holder, earlier, saved_holding

_MOST = 256  # batches made in one go


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(Node):
    """`collate` is one of our own functions. The user's is a map below a batch of lists."""

    size: int
    collate: Callable[[Sequence[Any]], Any]
    drop_remainder: bool = False
    timeout: float | None = None
    label: str
    changed_by_drain = True

    def describe(self) -> str:
        return self.label

    def contents(self) -> Any:
        return self.collate, self.timeout

    def accepts(self, saved: Any) -> bool:
        held = saved_holding(saved)
        return held is not None and len(held.tags) < self.size

    def open(self, context: Context, state: State) -> Stage:
        return BatchStage(self, context, state)

    def cardinality(self) -> Cardinality:
        spare = 0 if self.drop_remainder else self.size - 1
        count = count_of(self.input.cardinality(), lambda n: (n + spare) // self.size)
        return count if self.timeout is None else None

    @property
    def replayable(self) -> bool:
        return self.input.replayable and self.timeout is None


class BatchStage(Stage):
    """Between batches nothing is held. Only an error can show a state in mid-batch."""

    node: Batch

    def __init__(self, node: Batch, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        # After a timeout, the pull goes on while the short batch is delivered.
        upstream = context if node.timeout is None else context.reading_ahead()
        self._holder = Holder(node.input, node.depth, upstream, state)
        self._input = self._holder.input
        self._held: list[int] = []  # the batch so far, up to the last error
        self._parts: list[Chunk] = []  # and since
        self._have = 0
        self._due: float | None = None
        self._filling: asyncio.Task[bool] | None = None

    async def produce(self, need: int) -> None:
        holder, source, size = self._holder, self._input, self.node.size
        if holder.must_restore:
            self._held = list(await holder.restore())
            self._have = len(self._held)
        if self.node.timeout is not None and not await self._ready_in_time(self.node.timeout):
            await move_to(THREAD)
            self._emit_batches([self._finish_batch()])
        elif not await source.fill(size - self._have):
            self.end()
            if self._have and not self.node.drop_remainder:
                await move_to(THREAD)
                last = self._finish_batch()
                holder.input_ended()
                self._emit_batches([last])
        elif source.failing:
            self._pass_failure(source.take())
        else:
            while source.available and not source.failing and not self.available:
                if self._have + source.available < size:
                    self._add(source.take())
                else:
                    await move_to(THREAD)
                    self._cut_batches()

    def _add(self, part: Chunk) -> None:
        self._parts.append(part)
        self._have += len(part.items)

    def _cut_batches(self) -> None:
        """Fill the batch so far, and make as many more as the same chunk can."""
        size, missing = self.node.size, self.node.size - self._have
        more = min((self._input.available - missing) // size, _MOST)
        chunk = self._input.take(missing + more * size)
        self._add(chunk.part(0, missing) if more else chunk)
        runs, items = [self._finish_batch()], chunk.items
        if more:
            self._holder.skip(chunk.part(missing, len(items)))
            runs += [items[start : start + size] for start in range(missing, len(items), size)]
        self._emit_batches(runs)

    async def _ready_in_time(self, timeout: float) -> bool:
        """Wait for input until the batch is due. A pull that is too late goes on for the next."""
        await move_to(LOOP)
        now = asyncio.get_running_loop().time()
        if self._have and self._due is None:
            self._due = now + timeout
        if self._filling is None:
            if self._input.available:
                return True
            if self._due is not None and now >= self._due:
                return False
            self._filling = self.context.scope.spawn(drive, self._input.fill)
        await asyncio.wait([self._filling], timeout=self._due and self._due - now)
        if not self._filling.done():
            return False
        filled, self._filling = self._filling, None
        filled.result()
        return True

    def _pass_failure(self, failure: Chunk) -> None:
        holder = self._holder
        for part in self._parts:
            self._held += holder.hold(part)
        self._parts = []
        holder.skip(failure)
        self.emit(holder.chunk(list(failure.items), [holder.moment()], failed=True))

    def _finish_batch(self) -> Sequence[Any]:
        """Return the elements of the batch so far, and begin another."""
        runs: list[Sequence[Any]] = [self._holder.release(self._held)] if self._held else []
        for part in self._parts:
            self._holder.skip(part)
            runs.append(part.items)
        self._held, self._parts, self._have, self._due = [], [], 0, None
        return columns.concatenate(runs)

    def _emit_batches(self, runs: list[Sequence[Any]]) -> None:
        """Emit a batch of each of `runs`, which are the latest elements read."""
        holder, moment, size, total = self._holder, self._holder.moment(), self.node.size, len(runs)

        def mark(count: int) -> State:
            return holder.state(earlier(moment, (total - count) * size))

        batches: list[Any] = []
        for index, run in enumerate(runs):
            try:
                batches.append(self.node.collate(run))
            except Exception as error:
                self.emit(Chunk(batches, mark, index - len(batches)))
                self.fail(error, partial(mark, index + 1))
                batches = []
        self.emit(Chunk(batches, mark, total - len(batches)))
