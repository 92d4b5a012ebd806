"""Runs a map whose results keep their order: within its consumer's pull, or ahead on tasks."""

import bisect
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aiorun.data.chunk import Chunk, Failure, State, failed
from aiorun.data.elements import detach
from aiorun.data.kernel import Outcome
from aiorun.data.places import LOOP, TIME_SLICE, move_to
from aiorun.data.run import Context
from aiorun.data.runner import Runner
from aiorun.data.stages.base import Node, Stage, load_object, noted
from aiorun.data.stages.read_ahead import Prefetch, PrefetchStage, ReadAhead, Slot

if TYPE_CHECKING:
    from aiorun.data.stages.map import Map

# A chunk, the number of its first item, and what to do with its results and their size.
Job = tuple[Chunk, int, Callable[[list[Chunk], int], None]]


class MapStage(ReadAhead):
    """Tasks, here called workers, compute the chunks for as long as the tuner says to spread them.

    The rest of the time each chunk runs within the consumer's own pull.
    """

    node: "Map"

    def __init__(self, node: "Map", context: Context, state: State) -> None:
        super().__init__(node, context, state, allowed=node.declared)
        overlaps = node.overlaps
        self.runner = self.meter.runner = self.meter.runner or Runner(node, context)
        self.tuner = self.runner.tuner
        self._waits_its_turn = not node.may_run_ahead  # it runs only for what is asked for
        self._careful = self._waits_its_turn and not node.pure
        self._rests_on_proof = node.steps[0].proven
        if self.runner.distrusted:
            self._distrust_proof()
        self._object = node.stateful_object
        if self._object is not None and node.ordered and node.depth in state:
            load_object(self._object, state[node.depth])
        self._workers = self._running = 0
        self._pulling = self._input_ended = False
        source = node.input
        self._on_demand = source.lazy and not overlaps
        self._gathers = overlaps and source.lazy
        if self._gathers:  # its elements come one at a time, and chunks must be made of them
            source = Prefetch(inputs=(source,), depth=source.depth, size=1, gathers=True)
        self.input = self.open_input(source, self.upstream() if overlaps else context, state)

    def open_input(self, source: Node, context: Context, state: State) -> Stage:
        return source.start(context, state)

    def should_overlap(self) -> bool:
        return self.tuner.spread and not self._waits_its_turn

    async def produce(self, need: int) -> None:
        if self.ahead:
            return await super().produce(need)
        if self.should_overlap():
            await self.start()
            return await super().produce(need)
        source, tuner, until = self.input, self.tuner, time.perf_counter() + TIME_SLICE
        while True:
            size = min(need, tuner.size) if self._waits_its_turn else tuner.size
            if (chunk := await self._next_input(size)) is None:
                return self.end()
            count = len(chunk.items)
            chunks, _ = await self._compute(chunk, source.taken - count)
            for each in chunks:
                self.emit(each)
            need -= count
            if self._on_demand:  # the input gives one at a time: make the rest on this same trip
                more = need > 0 and count == 1 and not (chunks and chunks[0].failed)
            else:  # chunks start small, and these together are still no more than one
                more = tuner.size > size and not tuner.spread and await self._may_go_on()
            if not more or time.perf_counter() > until:
                return

    async def _may_go_on(self) -> bool:
        """Whether more input is at hand, for which the function may run unasked."""
        source, step = self.input, self.node.steps[0]
        if self._waits_its_turn:
            return False
        at_hand = await source.fill() if source.node.instant else source.available
        if not at_hand or source.failing:  # a fatal error must not overtake what is ready
            return False
        return not self._rests_on_proof or step.suits(source.upcoming(self.tuner.size))

    async def _next_input(self, size: int) -> Chunk | None:
        source = self.input
        if self._gathers and isinstance(source, PrefetchStage):
            source.size = max(size, self.tuner.limit // 4)
        chunk = await source.pull(size)
        if chunk is None or chunk.failed:
            return chunk
        if self._rests_on_proof and not self.node.steps[0].suits(chunk.items):
            self._distrust_proof()
            source.put_back(chunk, 1)
            chunk = chunk.part(0, 1)
        if self._waits_its_turn:
            await self.context.run.asked()
        return chunk

    def _distrust_proof(self) -> None:
        """From now on, treat the function as what it was declared to be."""
        self._rests_on_proof = False
        self.context.run.distrusted.add(self.node)
        self._careful = self._waits_its_turn = not self.node.declared
        self.runner.distrust_proof()

    async def _compute(self, chunk: Chunk, position: int) -> tuple[list[Chunk], int]:
        """Return what comes of `chunk`, whose first item is number `position`, and its bytes."""
        if chunk.failed:
            return [self._with_object(chunk)], 0
        # An ordered function may refill and return one array again and again.
        keep = detach if self._careful and self.context.keeps else None
        copies = self.runner.copies_of(chunk.items)
        outcome, nbytes = await self.runner.run(chunk.items, self._careful, keep, self._running)
        if outcome.used < len(chunk.items):
            self.input.put_back(chunk, outcome.used)
        chunks = self._arrange(chunk, outcome, position, copies)
        return chunks if self._object is None else list(map(self._with_object, chunks)), nbytes

    def _arrange(
        self, chunk: Chunk, outcome: Outcome, position: int, copies: Sequence[Any] | None
    ) -> list[Chunk]:
        """Return the values, split around the errors."""
        values, sources, errors, used, _ = outcome
        if copies is not None:
            values = [(copies[at], pair[1]) for at, pair in zip(sources, values, strict=True)]
        if len(values) == used:
            return [chunk.replaced(values)]
        chunks, done = [], 0
        for index, number, error in errors:
            before = bisect.bisect_left(sources, index)
            chunks.append(chunk.selected(values[done:before], sources[done:before]))
            step, element = self.node.steps[number], chunk.items[index]
            failure = Failure(
                noted(error, step.label, position + index, step.line),
                element[1] if step.kind == "random" else element,
                step.origin,
            )
            chunks.append(failed(failure, chunk.position(index + 1)))
            done = before
        self.meter.errors += len(errors)
        if done:
            values, sources = values[done:], sources[done:]
        chunks.append(chunk.selected(values, sources))
        return [each for each in chunks if each.items]

    def _with_object(self, chunk: Chunk) -> Chunk:
        if self._object is None:
            return chunk
        saved = self.context.snapshot(self._object.state_dict, now=self.ahead)
        return chunk.with_state(self.node.depth, lambda _: saved())

    def begin(self) -> None:
        self.exhausted = False
        self._hire()

    def emptied(self) -> None:
        self.ahead = False
        self.ended = self._input_ended

    def _hire(self) -> None:
        """Add workers, if every one is busy and there may be more."""
        tuner = self.tuner
        if self._workers == self._running and not self._pulling:
            # Each that starts a chunk hires the next, so only a crowd need be hired at once.
            ready = min(self.input.available, self._window - len(self.slots)) if tuner.awaits else 1
            for _ in range(min(tuner.limit - self._workers, max(1, ready))):
                self._workers += 1
                self.spawn(self._work)

    @property
    def _window(self) -> int:
        """How many slots there may be: enough that one slow element does not idle the others."""
        return self.tuner.limit * (2 if self.tuner.controller is None else 4)

    def _has_room(self) -> bool:
        coming = (self._running + 1) * self.tuner.size * self.tuner.lessons.bytes_per_element
        return len(self.slots) < self._window and self.within_budget(coming)

    async def _work(self) -> None:
        """Take the next chunk and compute it, again and again. One worker pulls at a time."""
        while not self._pulling and self._workers <= self.tuner.limit and self.should_overlap():
            self._pulling = True
            if not self._has_room():
                await self.room.until(self._has_room)
            job = await self.next_job()
            if job is None:
                self._input_ended = True
                break  # still pulling, so that no other worker will
            self._pulling = False
            self._running += 1
            self._hire()
            await self._do(*job)
            self.announce()
        self._workers -= 1
        self.exhausted = not self._workers
        self.announce()

    async def _do(
        self, chunk: Chunk, position: int, finish: Callable[[list[Chunk], int], None]
    ) -> None:
        tuner = self.tuner
        controller = None if chunk.failed else tuner.controller
        call, start = controller.begin() if controller else (0, 0), time.perf_counter()
        chunks, nbytes = await self._compute(chunk, position)
        await move_to(LOOP)
        if controller is not None:
            seconds = (time.perf_counter() - start) / len(chunk.items)
            full = self._running >= tuner.limit or len(self.slots) >= self._window
            failures = any(each.failed for each in chunks)
            controller.end(call, seconds, failures, self.waiting and full)
            tuner.follow(controller)
        self._running -= 1
        finish(chunks, nbytes)

    async def next_job(self) -> Job | None:
        chunk = await self._next_input(self.tuner.size)
        await move_to(LOOP)
        if chunk is None:
            return None
        slot = Slot(len(chunk.items))
        self.slots.append(slot)
        return chunk, self.input.taken - slot.count, partial(self.publish, slot)
