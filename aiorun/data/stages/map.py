"""Applying the user's functions to each element: in order, or overlapped."""

import bisect
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from aiorun import tracing
from aiorun.config import Auto, Device, Effect
from aiorun.data.chunk import Chunk, Failure, State, failed
from aiorun.data.elements import detach, size_of
from aiorun.data.places import DRIVER, LOOP, THREAD, Finished, Place, carry, move_to, set_off
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, if_stateful, noted
from aiorun.data.stages.holding import Held, Holder
from aiorun.data.stages.read_ahead import Prefetch, PrefetchStage, ReadAhead, Slot
from aiorun.data.steps import Kernel, Outcome, Step
from aiorun.data.tuning import Tuner
from aiorun.errors import WorkerCrashedError

if TYPE_CHECKING:
    from aiorun.workers.processes import Shipped


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Node):
    """One step as written, or several that the optimizer has fused."""

    steps: tuple[Step, ...]
    concurrency: int | Auto | None = None
    on: Device = "auto"
    ordered: bool = True
    vectorize: bool = False
    packs: bool = False  # a worker process sends its results back stacked
    is_lookup: bool = False  # it turns a random-access source's indices into its elements

    def describe(self) -> str:
        return " + ".join(step.label for step in self.steps)

    def identify(self) -> str:
        suffix = "" if self.ordered else ", unordered"
        return "\n".join(step.label + suffix for step in self.steps)

    def open(self, context: Context, state: State) -> Stage:
        return (MapStage if self.ordered else UnorderedMapStage)(self, context, state)

    @property
    def is_noop(self) -> bool:
        return (
            self.concurrency is None
            and self.on == "auto"
            and all(step.is_identity and step.declared is Effect.ORDERED for step in self.steps)
        )

    @property
    def one_to_one(self) -> bool:
        return all(step.kind != "filter" for step in self.steps)

    @property
    def pure(self) -> bool:
        return all(step.pure for step in self.steps)

    @property
    def may_run_ahead(self) -> bool:
        return all(step.may_run_ahead for step in self.steps)

    @property
    def declared(self) -> bool:
        """Whether the user has allowed its calls to overlap, and so its input to be read ahead."""
        return all(step.declared is not Effect.ORDERED for step in self.steps)

    @property
    def overlaps(self) -> bool:
        if self.concurrency is None:
            return False
        return self.declared or (self.may_run_ahead and not self.input.lazy)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality() if self.one_to_one else None

    @property
    def lazy(self) -> bool:
        return not self.overlaps and (not self.may_run_ahead or self.input.lazy)

    @property
    def replayable(self) -> bool:
        return self.ordered and self.pure and self.may_run_ahead and self.input.replayable

    @property
    def stateful_object(self) -> Any:
        step = self.steps[0]
        return None if step.declared is Effect.PURE else if_stateful(step.written or step.fn)

    def bound(self) -> Node:
        return replace(self, steps=tuple([step.bound() for step in self.steps]))

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        return self.with_input(self.input.reindexed(reorder)) if self.one_to_one else None


class MapStage(ReadAhead):
    """Chunks run within the consumer's own pull until the tuner says to spread them over tasks."""

    node: Map

    def __init__(self, node: Map, context: Context, state: State) -> None:
        super().__init__(node, context, state, allowed=node.declared)
        first, overlaps = node.steps[0], node.overlaps
        if self.meter.tuner is None:
            self.meter.tuner = self._make_tuner(overlaps)
        self.tuner: Tuner = self.meter.tuner
        self.kernel = self.meter.kernel = self.meter.kernel or Kernel(
            node.steps, node.vectorize and node.pure, node.packs
        )
        self._waits_its_turn = not node.may_run_ahead  # it runs only for what is asked for
        self._careful = self._waits_its_turn and not node.pure
        self._rests_on_proof = first.proven
        self._object = node.stateful_object
        if self._object is not None and node.ordered and node.depth in state:
            self._object.load_state_dict(state[node.depth])
        self._shipped: Shipped | None = None
        self._workers = self._running = 0
        self._pulling = self._input_ended = False
        source = node.input
        self._gathers = overlaps and source.lazy
        if self._gathers:  # its elements come one at a time, and chunks must be made of them
            source = Prefetch(inputs=(source,), depth=source.depth, size=1, gathers=True)
        self.input = self.open_input(
            source, context.reading_ahead() if overlaps else context, state
        )

    def _make_tuner(self, overlaps: bool) -> Tuner:
        node = self.node
        is_async = node.steps[0].is_async
        tuner = Tuner(
            self.context.run.runtime,
            "loop" if is_async else node.on,
            node.concurrency if overlaps else None,
            node.pure,
            movable=all(step.may_move for step in node.steps),
        )
        tuner.one_by_one |= is_async and node.may_run_ahead
        return tuner

    def open_input(self, source: Node, context: Context, state: State) -> Stage:
        return source.start(context, state)

    async def produce(self, need: int) -> None:
        if self.started or self.tuner.spread:
            return await super().produce(need)
        if (chunk := await self._next_input(need)) is None:
            return self.end()
        chunks, _ = await self._compute(chunk, self.input.taken - len(chunk.items))
        for each in chunks:
            self.emit(each)

    async def _next_input(self, need: int = 1) -> Chunk | None:
        source, size = self.input, self.tuner.size
        if self._gathers and isinstance(source, PrefetchStage):
            source.size = max(size, self.tuner.limit // 4)
        chunk = await source.pull(min(need, size) if self._waits_its_turn else size)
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
        self._rests_on_proof = self.context.run.proofs_hold = False
        self._careful = not self.node.declared
        self._waits_its_turn = not self.node.declared
        self.tuner.one_by_one = True
        self.tuner.size = 1
        if self.node.on == "auto":
            self.tuner.keep_on_threads("its elements are not plain data")

    async def _compute(self, chunk: Chunk, position: int) -> tuple[list[Chunk], int]:
        """Return what comes of `chunk`, whose first item is number `position`, and its bytes."""
        if chunk.failed:
            return [self._with_object(chunk)], 0
        tuner, items = self.tuner, chunk.items
        device = tuner.device
        await move_to(THREAD if device == "thread" else LOOP)
        start = time.monotonic()
        if device == "process":
            outcome = await self._in_process(items)
        elif device == "loop":
            outcome = await self.kernel.apply(items, LOOP, self._careful, self._keep())
        else:
            outcome = await self._on_this_thread(items)
        if outcome.used < len(items) and not self.started:
            self.input.put_back(chunk, outcome.used)
        nbytes = size_of(outcome.values) if outcome.values else 0
        tuner.record(outcome.used, time.monotonic() - start, nbytes)
        if tracing.listeners:
            details = {"elements": outcome.used, "limit": tuner.limit if self.started else 1}
            self.context.run.tracer.computed(self.node, start, on=device, **details)
        chunks = self._arrange(chunk, outcome, position)
        return chunks if self._object is None else list(map(self._with_object, chunks)), nbytes

    def _keep(self) -> Callable[[Any], Any] | None:
        # An ordered function may refill and return one array again and again.
        return detach if self._careful and self._waits_its_turn and self.context.keeps else None

    async def _on_this_thread(self, items: Sequence[Any]) -> Outcome:
        journey = self.kernel.apply(items, THREAD, self._careful, self._keep())
        step: Place | Finished[Outcome]
        if self.started:
            step = self.tuner.placement.meter.run(set_off, (journey,), self._running, len(items))
        else:
            step = set_off(journey)
        if isinstance(step, Finished):
            return step.value
        self.tuner.one_by_one = True  # it returned a coroutine, and those should overlap
        await move_to(DRIVER)
        return await carry(journey, step)

    async def _in_process(self, items: Sequence[Any]) -> Outcome:
        from aiorun.workers.processes import ship

        runtime = self.context.run.runtime
        try:
            if self._shipped is None:
                self._shipped = await runtime.run_blocking(ship, self.kernel)
            outcome: Outcome = await runtime.processes.run(self._shipped, items)
            return outcome
        except Exception as error:  # the trip's own: the function's come back in the outcome
            if self.node.on == "auto" and not isinstance(error, WorkerCrashedError):
                self.tuner.keep_on_threads(f"it cannot go to a process: {error}")
                await move_to(THREAD)
                return await self._on_this_thread(items)
            if len(items) == 1:
                return Outcome([], [], [(0, 0, error)], 1)
        # Only pure work goes in chunks, so it may run again, to find the element at fault.
        values: list[Any] = []
        sources, errors = [], []
        for index in range(len(items)):
            one = await self._in_process(items[index : index + 1])
            await move_to(LOOP)
            values += one.values
            sources += [index] * len(one.values)
            errors += [(index, step, error) for _, step, error in one.errors]
        return Outcome(values, sources, errors, len(items))

    def _arrange(self, chunk: Chunk, outcome: Outcome, position: int) -> list[Chunk]:
        """Return the values, split around the errors."""
        values, sources, errors, _ = outcome
        if not errors:
            return [chunk.selected(values, sources)] if values else []
        chunks, done = [], 0
        for index, number, error in errors:
            before = bisect.bisect_left(sources, index)
            chunks.append(chunk.selected(values[done:before], sources[done:before]))
            step, element = self.node.steps[number], chunk.items[index]
            failure = Failure(
                noted(error, step.label, position + index, step.line),
                element[1] if step.kind == "random" else element,
                step.depth,
            )
            chunks.append(failed(failure, chunk.position(index + 1)))
            done = before
        self.meter.errors += len(errors)
        chunks.append(chunk.selected(values[done:], sources[done:]))
        return [each for each in chunks if each.items]

    def _with_object(self, chunk: Chunk) -> Chunk:
        if self._object is None:
            return chunk
        saved = self.context.snapshot(self._object.state_dict, now=self.started)
        return chunk.with_state(self.node.depth, lambda _: saved())

    def begin(self) -> None:
        self._hire()

    def _hire(self) -> None:
        """Add workers, if every one is busy and there may be more."""
        if self._workers == self._running and not self._pulling:
            ready = self.input.available // self.tuner.size
            for _ in range(min(self.tuner.limit - self._workers, max(1, ready))):
                self._workers += 1
                self.spawn(self._work)

    def _has_room(self) -> bool:
        coming = (self._running + 1) * self.tuner.size * self.tuner.bytes_per_element
        # Twice the limit, so that one slow element does not idle the other workers.
        return len(self.slots) < 2 * self.tuner.limit and self.within_budget(coming)

    async def _work(self) -> None:
        """Take the next chunk and compute it, again and again. One worker pulls at a time."""
        while not self._pulling and self._workers <= self.tuner.limit:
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
            chunk, position, finish = job
            chunks, nbytes = await self._compute(chunk, position)
            await move_to(DRIVER)
            self._running -= 1
            finish(chunks, nbytes)
            self.announce()
        self._workers -= 1
        self.exhausted = self._input_ended and not self._running
        self.announce()

    async def next_job(self) -> "Job | None":
        chunk = await self._next_input()
        await move_to(DRIVER)
        if chunk is None:
            return None
        slot = Slot(len(chunk.items))
        self.slots.append(slot)
        position = self.input.taken - slot.count
        return chunk, position, lambda chunks, nbytes: self.publish(slot, chunks, nbytes)


# A chunk, the number of its first item, and what to do with its results and their size.
Job = tuple[Chunk, int, Callable[[list[Chunk], int], None]]


class UnorderedMapStage(MapStage):
    """Results leave as they are finished, so the state holds the inputs that have not."""

    def open_input(self, source: Node, context: Context, state: State) -> Stage:
        self._holder = Holder(source, self.node.depth, context, state)
        self._restored: deque[Held] = deque()
        return self._holder.input

    async def produce(self, need: int) -> None:
        await ReadAhead.produce(self, need)

    async def next_job(self) -> Job | None:
        holder = self._holder
        if holder.must_restore:
            self._restored += await holder.restore()
            await move_to(DRIVER)
        if self._restored:
            entries = [self._restored.popleft()]
            return Chunk([entries[0].value], lambda _: {}), 0, partial(self._finish, entries)
        while True:
            chunk = await self._next_input()
            await move_to(DRIVER)
            if chunk is None:
                return None
            entries = list(holder.hold(chunk))
            if not chunk.failed:
                return chunk, self.input.taken - len(entries), partial(self._finish, entries)
            self._finish(entries, [chunk], 0)  # at once: a failure cannot be saved
            self.announce()
            await self.room.until(self._has_room)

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
