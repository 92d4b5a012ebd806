"""Takes each chunk of a map to its device, and measures it there."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aiorun import tracing
from aiorun.cancellation import outcome_of
from aiorun.config import AUTO, POOLS
from aiorun.data.elements import size_of
from aiorun.data.kernel import LEAST_TO_VECTORIZE, Errors, Kernel, Outcome
from aiorun.data.places import LOOP, THREAD, Finished, Place, carry, move_to, set_off
from aiorun.data.run import Context
from aiorun.data.tuning import MOST_COROUTINES, Lessons, Tuner
from aiorun.errors import WorkerCrashedError, add_note, is_fatal
from aiorun.functions.kernel import Setup, setup_of
from aiorun.parallel.placement import Workload
from aiorun.workers import role

if TYPE_CHECKING:
    from aiorun.data.stages.map import Map
    from aiorun.workers.processes import Shipped

_TRIAL = 2 * LEAST_TO_VECTORIZE  # elements, in a chunk that shows whether vectorising works

Keep = Callable[[Any], Any] | None


class Runner:
    """One map's kernel and tuner. They carry over when `repeat` opens the map again."""

    def __init__(self, node: "Map", context: Context) -> None:
        self.node = node
        self.kernel = Kernel(node.steps, node.vectorize and node.pure, node.packs)
        self.keep_argument: Keep = None  # copies what is paired with the result of a flat_map
        self.vectorized = 0  # elements
        self.loop_seconds = 0.0  # that the loop computed while this map's coroutines overlapped
        self.distrusted = False  # its proof met elements that are not plain data
        self.cpus = context.run.runtime.inter_op_threads
        self._run = context.run
        self._runtime = runtime = context.run.runtime
        first, overlaps = node.steps[0], node.overlaps
        learnt: dict[object, Lessons] = runtime.state_of(first.origin, lambda _: {})
        key = (len(node.steps), node.on, overlaps)
        lessons = learnt.get(key) or learnt.setdefault(key, Lessons.anew(runtime, node.steps))
        size, concurrency = node.input.cardinality(), node.concurrency if overlaps else None
        self.policy = policy = first.policy
        if concurrency is AUTO and policy is not None and policy.limit is not None:
            concurrency = min(policy.limit, MOST_COROUTINES)  # the user knows what the server bears
        self.retries = 0
        self._retried_before = policy.retried if policy else 0
        self.tuner = tuner = Tuner(
            runtime,
            lessons,
            "loop" if first.is_async else node.on,
            concurrency,
            node.pure,
            context.wanted if size is None else min(size, context.wanted),
        )
        if first.is_async and node.may_run_ahead:
            tuner.overlap_coroutines()
        self._may_move = overlaps and node.on == "auto" and all(s.may_move for s in node.steps)
        self._may_move &= role.device is None  # a worker has one core, so it starts no others
        self._chunked = not node.input.lazy or overlaps  # its input comes many at a time
        self._shipping: asyncio.Task[Shipped] | None = None
        self._in_processes = 0
        self._reported: tuple[str, str] | None = None
        if self._may_move and lessons.moved and tuner.wants_processes():
            self._may_move = False
            tuner.use("process")

    @property
    def reason(self) -> str:
        """Why it runs where it does, as the rest of a sentence that starts with "it"."""
        if self.node.steps[0].is_async:
            return "is a coroutine"
        if self.node.on != "auto":
            return "asks for it"
        if self.distrusted:
            return "is given elements that are not plain data, for which no proof holds"
        if not self.node.overlaps:
            return "runs in order"
        return self.tuner.placement.reason if self.tuner.spread else "is too quick to spread"

    def copies_of(self, items: Sequence[Any]) -> Sequence[Any] | None:
        """Return `items` as they are before the calls, if a saved state may have to hold them."""
        keep = self.keep_argument
        return None if keep is None or self.kernel.proven else list(map(keep, items))

    def distrust_proof(self) -> None:
        self.distrusted = True
        self._may_move = self.kernel.proven = False
        self.tuner.go_one_by_one()
        if self.node.on == "auto":
            self.tuner.use("thread")

    async def run(
        self, items: Sequence[Any], careful: bool, keep: Keep, running: int
    ) -> tuple[Outcome, int]:
        """Return what comes of `items`, and its size in bytes.

        `running` counts the chunks that the stage's tasks have under way, this one included. It
        is 0 within the consumer's own pull.
        """
        tuner = self.tuner
        device = tuner.device
        if device in POOLS:
            await move_to(LOOP)
            outcome, seconds = await self._in_process(items)
        elif device == "thread" and running and not tuner.awaits:
            outcome, seconds = await self._among_threads(items, careful, keep, running)
        else:
            home = THREAD if device == "thread" else LOOP
            await move_to(home)
            start = time.perf_counter()
            outcome = await self.kernel.apply(items, home, careful, keep)
            seconds = time.perf_counter() - start
        nbytes = self.record(items, outcome, seconds)
        if tracing.listeners:
            self.trace(device, outcome.used, seconds, tuner.limit if running else 1)
        if self._may_move and running and tuner.wants_processes():
            await move_to(LOOP)
            self._begin_move()
        return outcome, nbytes

    def record(self, items: Sequence[Any], outcome: Outcome, seconds: float) -> int:
        """Learn from one chunk, and return the size of its results in bytes."""
        tuner, nbytes = self.tuner, size_of(outcome.values) if outcome.values else 0
        if outcome.vectorized:
            self.vectorized += outcome.used
        if self.policy is not None:
            self.retries = self.policy.retried - self._retried_before
        untried = self._chunked and tuner.size < _TRIAL and self.kernel.may_vectorize(items)
        tuner.record(outcome.used, seconds, nbytes, _TRIAL if untried else 1)
        if self._runtime.log_placement:
            self._report()
        return nbytes

    def trace(self, device: str, elements: int, seconds: float, limit: int) -> None:
        if device == "process":  # the rest are queued, which `seconds` leaves out
            limit = min(limit, self._runtime.process_count)
        start = time.monotonic() - seconds
        self._run.tracer.computed(self.node, start, on=device, elements=elements, limit=limit)

    def _report(self) -> None:
        verdict = self.tuner.device, self.reason
        if verdict != self._reported and verdict[1] != Workload.UNKNOWN.value:
            self._reported = verdict
            self._runtime.report_placement(self.node.describe(), *verdict)

    async def _among_threads(
        self, items: Sequence[Any], careful: bool, keep: Keep, running: int
    ) -> tuple[Outcome, float]:
        """Run beside other chunks: within the CPU budget, and watched for how the time is spent."""
        tuner = self.tuner
        # A number that the user gave is theirs to answer for.
        ticket = (await tuner.lessons.usage.admit())[0] if tuner.automatic else None
        step: Place | Finished[Outcome]
        try:
            await move_to(THREAD)
            if ticket is not None:
                ticket.begin()
            journey = self.kernel.apply(items, THREAD, careful, keep)
            step, seconds = tuner.placement.meter.run(_timed, (journey,), running, len(items))
        finally:
            if ticket is not None:
                ticket.end()
        if isinstance(step, Finished):
            return step.value, seconds
        try:
            await move_to(LOOP)
        except BaseException:
            journey.close()
            raise
        self._may_move = False
        tuner.overlap_coroutines()
        return await carry(journey, step), seconds

    def _begin_move(self) -> None:
        if self._may_move:
            self._may_move = False
            self._run.scope.spawn(self._move)

    async def _move(self) -> None:
        """Have the workers start and load the functions. Chunks stay on threads meanwhile."""
        try:
            shipped = await self._shipped()
            pool = self._runtime.processes
            pool.warm()
            trips = [pool.run(shipped, ()) for _ in range(pool.size)]
            for outcome in await asyncio.gather(*trips, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
        except Exception as error:
            return self._keep_on_threads(error)
        if not self.distrusted:
            self.tuner.lessons.moved = True
            self.tuner.use("process")

    def _keep_on_threads(self, error: Exception) -> None:
        self.tuner.placement.keep_on_threads(f"it cannot go to a process ({error})")
        self.tuner.use("thread")

    async def _shipped(self) -> "Shipped":
        if self._shipping is None:
            self._shipping = self._run.scope.spawn(self._runtime.run_blocking, self._ship)
        return await outcome_of(self._shipping)

    def _ship(self) -> "Shipped":
        from aiorun.workers.processes import ship

        # The kernel would run them itself, but then a crash would be blamed on an element.
        setups = [setup for step in self.node.steps if (setup := setup_of(step.fn))]
        return ship(self.kernel, partial(_prepare, setups) if setups else None)

    async def _in_process(self, items: Sequence[Any]) -> tuple[Outcome, float]:
        try:
            return await self._trip(items)
        except Exception as error:  # the trip's own: the function's come back in the outcome
            if self.node.on == "auto" and not isinstance(error, WorkerCrashedError):
                self._keep_on_threads(error)
                return await self._among_threads(items, False, None, 1)
            if is_fatal(error):
                add_note(error, f"in {self.node.describe()}; built at {self.node.line}")
                raise
            if len(items) == 1:
                return Outcome([], [], [(0, 0, error)], 1), 0.0
        # Only pure work goes in chunks, so it may run again, to find the element at fault.
        values: list[Any] = []
        sources: list[int] = []
        errors: Errors = []
        start = time.perf_counter()
        for index in range(len(items)):
            one, _ = await self._in_process(items[index : index + 1])
            await move_to(LOOP)
            values += one.values
            sources += [index] * len(one.values)
            errors += [(index, step, error) for _, step, error in one.errors]
        return Outcome(values, sources, errors, len(items)), time.perf_counter() - start

    async def _trip(self, items: Sequence[Any]) -> tuple[Outcome, float]:
        tuner = self.tuner
        pool = self._runtime.pool(self.node.on, self.node.pure and not self.distrusted)
        shipped = await self._shipped()
        self._in_processes += 1
        turns = max(1, self._in_processes / pool.size)  # its own, and those that it waits for
        start = time.perf_counter()
        try:
            result: tuple[Outcome, float] = await pool.run(shipped, items)
        finally:
            self._in_processes -= 1
        if self.node.on == "auto" and 2 * len(items) >= tuner.size:
            tuner.placement.record_trip((time.perf_counter() - start) / turns, len(items))
            if tuner.placement.device == "thread":
                tuner.use("thread")
        return result


def _timed(journey: Any) -> tuple[Place | Finished[Outcome], float]:
    start = time.perf_counter()
    return set_off(journey), time.perf_counter() - start


def _prepare(setups: list[Setup]) -> None:
    for setup in setups:
        setup.result()
