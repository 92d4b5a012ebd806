"""Runs an `async def` whose calls overlap, and whose results keep their order.

Each element must have a call of its own, which would make it a chunk of its own in a `MapStage`.
Here only the call is made for each element. Input is pulled, and results are passed on, in runs.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiorun import tracing
from aiorun.data.chunk import Chunk, State
from aiorun.data.places import LOOP, check_own, move_to
from aiorun.data.run import Context
from aiorun.data.stages.map_ordered import MapStage
from aiorun.data.stages.read_ahead import Slot
from aiorun.parallel.meter import busy_time

if TYPE_CHECKING:
    from aiorun.data.stages.map import Map

_PENDING: Any = object()
_TIMING_INTERVAL = 0.01  # seconds: asking how busy the loop is takes several system calls


class _Run:
    """A chunk of input, and the results so far. The first `passed` have been passed on."""

    __slots__ = ("chunk", "copies", "failures", "passed", "position", "results", "seconds")

    def __init__(self, chunk: Chunk, position: int, copies: Sequence[Any] | None) -> None:
        self.chunk = chunk
        self.copies = copies
        self.position = position
        self.results = [None if chunk.failed else _PENDING] * len(chunk.items)
        self.failures: dict[int, BaseException] = {}
        self.seconds = 0.0
        self.passed = 0


class CoroutineMapStage(MapStage):
    """One task feeds a queue of calls, and workers, which wait when it is empty, make them."""

    def __init__(self, node: "Map", context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._runs: deque[_Run] = deque()
        self._calls: deque[tuple[_Run, int, Any]] = deque()  # not yet begun
        self._idle: list[asyncio.Future[None]] = []
        self._unpassed = 0
        self._passing = False  # `_pass_on` is due to be called

    def begin(self) -> None:
        self._timed_at, self._loop_clock = time.perf_counter(), busy_time()
        self.spawn(self._feed)

    def is_wanted(self) -> bool:
        return super().is_wanted() and not self._runs

    def _room(self) -> int:
        """Return how many more elements to pull now."""
        limit, each = self.tuner.limit, self.tuner.lessons.bytes_per_element
        if not self.tuner.lessons.elements:  # results may be large: queue none until one is known
            return limit - self._unpassed - self.buffered
        count = min(self._window - self._unpassed - self.buffered, limit - len(self._calls))
        while count > 0 and not self.fits((self._unpassed + count) * each):
            count //= 2
        return count if self._runs or self.slots else max(1, count)

    async def _feed(self) -> None:
        while True:
            await self.room.until(lambda: self._room() > 0)
            chunk = await self._next_input(max(1, self._room()))
            await move_to(LOOP)
            if chunk is None:
                self._input_ended = True
                return self._pass_on()
            position = self.input.taken - len(chunk.items)
            self._runs.append(run := _Run(chunk, position, self.runner.copies_of(chunk.items)))
            self._unpassed += len(chunk.items)
            if chunk.failed:
                self._pass_on()
            else:
                self._calls += [(run, index, item) for index, item in enumerate(chunk.items)]
                self._hire()

    def _hire(self) -> None:
        """Wake or start a worker for each call that may begin."""
        awake = self._workers - len(self._idle)
        for _ in range(min(self.tuner.limit, self._running + len(self._calls)) - awake):
            if not self._idle:
                self._workers += 1
                self.spawn(self._work)
            elif not (idle := self._idle.pop()).done():
                idle.set_result(None)

    async def _work(self) -> None:
        loop, tuner, calls = asyncio.get_running_loop(), self.tuner, self._calls
        while True:
            if not calls or self._running >= tuner.limit:
                self._idle.append(idle := loop.create_future())
                await idle
                continue
            await self._call(*calls.popleft())
            if not self._passing:
                self._passing = True
                loop.call_soon(self._pass_on)
            await move_to(LOOP)  # calls that never wait must not keep the loop

    async def _call(self, run: _Run, index: int, item: Any) -> None:
        tuner, failed = self.tuner, False
        controller = tuner.controller
        call, start = controller.begin() if controller else (0, 0), time.perf_counter()
        self._running += 1
        try:
            run.results[index] = await self.runner.kernel.call_once(item)
        except BaseException as error:
            check_own(error)
            run.results[index], run.failures[index], failed = None, error, True
        seconds = time.perf_counter() - start
        run.seconds += seconds
        if controller is not None:
            full = self._running >= tuner.limit or self._unpassed >= self._window
            controller.end(call, seconds, failed, self.waiting and full)
            tuner.follow(controller)
        self._running -= 1
        if tracing.listeners:
            self.runner.trace("loop", 1, seconds, tuner.limit)

    def _pass_on(self) -> None:
        """Put the results that are next in order in the buffer."""
        self._passing = False
        if self.context.scope.closed:
            return
        while self._runs:
            run = self._runs[0]
            start = stop = run.passed
            while stop < len(run.results) and run.results[stop] is not _PENDING:
                stop += 1
            if stop > start:
                self._publish(run, start, stop)
            if stop < len(run.results):
                break
            self._runs.popleft()
        self.exhausted = self._input_ended and not self._runs
        self._time_loop()
        self._hire()
        self.room.notify()
        self.announce()

    def _time_loop(self) -> None:
        if (now := time.perf_counter()) - self._timed_at > _TIMING_INTERVAL:
            self._timed_at, before, self._loop_clock = now, self._loop_clock, busy_time()
            self.runner.loop_seconds += self._loop_clock - before

    def _publish(self, run: _Run, start: int, stop: int) -> None:
        chunk, nbytes = run.chunk.part(start, stop), 0
        chunks = [chunk]
        if not chunk.failed:
            failures = {at - start: run.failures.pop(at) for at in [*run.failures] if at < stop}
            outcome = self.runner.kernel.assemble(chunk.items, run.results[start:stop], failures)
            nbytes = self.runner.record(chunk.items, outcome, run.seconds)
            copies = run.copies and run.copies[start:stop]
            chunks = self._arrange(chunk, outcome, run.position + start, copies)
        run.results[start:stop] = [None] * (stop - start)
        run.passed, run.seconds = stop, 0.0
        self._unpassed -= stop - start
        self.publish(slot := Slot(stop - start), list(map(self._with_object, chunks)), nbytes)
        self.slots.append(slot)
