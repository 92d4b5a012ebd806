"""Makes frequent hops to the runtime's blocking threads cheap.

Taking such a thread costs several turns of the loop. So when one iterator's hops come in quick
succession, a thread stays for a moment after each, and the next hop is handed straight to it.
"""

import asyncio
import contextvars
import math
import queue
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from aiorun.runtime import Runtime
from aiorun.workers.jobs import AwaitedJob

if TYPE_CHECKING:
    from aiorun.data.scope import Scope

T = TypeVar("T")

_LINGER = 0.002  # seconds that a thread waits for the next hop
_TENURE = 0.1  # seconds after which it is given back anyway, since others may be queueing for it
_FIRST_HOPS = 8  # a short pipeline keeps no thread

current_hops = contextvars.ContextVar["Hops | None"]("aiorun.hops", default=None)


class Hops:
    """The threads that one iterator is keeping. Closing `scope` gives them back."""

    def __init__(self, runtime: Runtime, scope: "Scope") -> None:
        self._runtime = runtime
        self._scope = scope
        self._idle: list[queue.SimpleQueue[AwaitedJob]] = []
        self._count = 0
        self._ended_at = -math.inf

    def call(self, fn: Callable[[Any], T], argument: Any) -> Awaitable[T]:
        """Like `Runtime.run_blocking`."""
        self._count += 1
        frequent = self._idle or time.perf_counter() < self._ended_at + _LINGER
        if not frequent or self._count <= _FIRST_HOPS or self._scope.closed:
            return self._call_once(fn, argument)
        job = AwaitedJob(fn, (argument,))
        try:
            self._idle.pop().put(job)
        except IndexError:
            first, before = [job], contextvars.copy_context()
            keeper = self._scope.spawn(self._runtime.run_blocking, self._serve, first, before)
            keeper.add_done_callback(lambda _: _abandon(keeper, first))
        return job.future

    async def _call_once(self, fn: Callable[[Any], T], argument: Any) -> T:
        result = await self._runtime.run_blocking(fn, argument)
        self._ended_at = time.perf_counter()
        return result

    def _serve(self, first: list[AwaitedJob], before: contextvars.Context) -> None:
        # Each job has its caller's context, and needs what `run_blocking` adds to one.
        here = contextvars.copy_context()
        added = [(var, value) for var, value in here.items() if before.get(var) is not value]
        inbox = queue.SimpleQueue[AwaitedJob]()
        retire_at = time.perf_counter() + _TENURE
        job = first.pop() if first else None
        while job is not None:
            for var, value in added:
                job.context.run(var.set, value)
            job.run()
            job = None
            self._ended_at = time.perf_counter()
            if self._ended_at < retire_at:
                job = self._wait_for_job(inbox)

    def _wait_for_job(self, inbox: queue.SimpleQueue[AwaitedJob]) -> AwaitedJob | None:
        self._idle.append(inbox)
        try:
            return inbox.get(timeout=_LINGER)
        except queue.Empty:
            try:
                self._idle.remove(inbox)
            except ValueError:  # the loop has just chosen this thread
                return inbox.get()
        return None


def _abandon(keeper: asyncio.Task[None], first: list[AwaitedJob]) -> None:
    """A task that ended before it got a thread must not leave its first caller waiting."""
    if not keeper.cancelled():
        keeper.exception()  # the runtime has closed, which the caller learns by being cancelled
    for job in first:
        job.future.cancel()
