"""A task that stays for job after job, and starts each without waiting for a turn of the loop.

Between jobs the task waits on a stand-in for a future, which keeps the task's wake-up call instead
of scheduling it. Whoever brings a job makes that call on the spot, so the job runs, as that task,
until it first has to wait: just as asyncio's eager tasks do when they are created.
"""

import asyncio
import contextvars
import operator
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from aiorun.data.places import LOOP, move_to
from aiorun.data.signal import Signal
from aiorun.workers.wakeups import mailbox_of

Job = Callable[[], Awaitable[object]]
Assignments = list[tuple[contextvars.ContextVar[Any], Any]]

_MOST_NESTED = 8  # jobs on one stack: each takes a dozen frames or more of the recursion limit
_UNSET = object()


class OwnTask:
    """Runs jobs in order, until one raises or it is cancelled or retired. Make it on its loop.

    Args:
        spawn: Starts the task, as `Scope.spawn` does.
        last: What it does as it ends.
    """

    def __init__(self, spawn: Callable[..., asyncio.Task[None]], last: Job | None = None) -> None:
        self._serving = True
        self._stands_for = contextvars.copy_context()
        self._variables = _variables()
        self._jobs: deque[Job] = deque()  # the first is running
        self._bed = _Bed()
        self._mailbox = mailbox_of(self._bed.loop)  # or each hop to a thread would make one anew
        self._idle = Signal()
        self.task = spawn(self._serve, last)
        self.task.add_done_callback(self._stop)

    def can_stand_in(self) -> bool:
        """Whether it is as good as a new task: alive, and with the caller's context variables."""
        theirs, ours = _variables(), self._variables
        same = len(theirs) == len(ours) and all(map(operator.is_, theirs, ours))
        return same and self._serving and not self.task.cancelling()

    async def on_behalf(self, assigned: Assignments, job: Job) -> None:
        """As a job, run `job`, and list the context variables that it set for its caller to copy.

        From then on, this task stands in only for a caller that has.
        """
        before = contextvars.copy_context()
        await job()
        for variable, value in contextvars.copy_context().items():
            if before.get(variable, _UNSET) is not value:
                assigned.append((variable, value))
                self._stands_for.run(variable.set, value)
                self._variables = self._stands_for.run(_variables)

    def start(self, job: Job) -> None:
        """Run `job` as far as it goes without waiting, unless an earlier one is still running."""
        self._jobs.append(job)
        self._bed.wake()

    async def run(self, job: Job) -> None:
        """From a pull, wherever that is, run `job` to its end, or to the task's."""
        if asyncio._get_running_loop() is not self._bed.loop:
            await move_to(LOOP)
        self.start(job)
        if self._jobs:
            await move_to(LOOP)
            await self._idle.until(self._is_idle)

    def retire(self) -> None:
        """End the task, once it has run the jobs that it has."""
        self._serving = False
        self._bed.wake()

    async def _serve(self, last: Job | None) -> None:
        jobs, bed = self._jobs, self._bed
        try:
            while jobs or self._serving:
                if jobs:
                    await jobs[0]()
                    jobs.popleft()
                else:
                    self._idle.notify()
                    await bed
        finally:
            if last is not None:
                await last()

    def _is_idle(self) -> bool:
        return not self._jobs or self.task.done()

    def _stop(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            try:
                task.result()
            except asyncio.CancelledError as error:
                error.__traceback__ = None  # its frames would keep the pass alive, in a cycle
        self._serving = False
        self._jobs.clear()
        self._idle.notify()


def _variables() -> list[object]:
    context = contextvars.copy_context()
    return [*context, *context.values()]


class _Stack(threading.local):
    jobs = 0  # that are running on this thread, each started by the one before


_stack = _Stack()


class _Bed:
    """As much of a future as a task needs in order to wait on it, again and again."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._asyncio_future_blocking = False
        self._sleeper: tuple[Callable[..., object], contextvars.Context] | None = None

    def __await__(self) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        yield self

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self.loop

    def add_done_callback(self, fn: Callable[..., object], *, context: contextvars.Context) -> None:
        self._sleeper = fn, context

    def result(self) -> None:
        pass

    def cancel(self, msg: object = None) -> bool:
        self.loop.call_soon(self.wake)
        return False  # so the task raises the cancellation itself, when it wakes

    def wake(self) -> None:
        if self._sleeper is None:
            return
        if (nested := _stack.jobs) >= _MOST_NESTED:
            self.loop.call_soon(self.wake)
            return
        (fn, context), self._sleeper = self._sleeper, None
        if caller := asyncio.current_task(self.loop):
            asyncio._leave_task(self.loop, caller)
        _stack.jobs = nested + 1
        try:
            context.run(fn, self)
        finally:
            _stack.jobs = nested
            if caller:
                asyncio._enter_task(self.loop, caller)
