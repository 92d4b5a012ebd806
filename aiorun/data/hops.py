"""Makes frequent hops to the runtime's blocking threads cheap.

Taking such a thread costs several turns of the loop. So when one iterator's hops come in quick
succession, a thread stays for a moment after each, and the next hop is handed straight to it.
"""

import asyncio
import contextlib
import contextvars
import math
import queue
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from aiorun.runtime import Runtime
from aiorun.workers.jobs import AwaitedJob

if TYPE_CHECKING:
    from aiorun.data.scope import Scope

T = TypeVar("T")

_LINGER = 0.002  # seconds that a thread waits for the next hop
_TENURE = 0.1  # seconds after which it is given back anyway, since others may be queueing for it
_FIRST_HOPS = 2  # a short pipeline keeps no thread

current_hops = contextvars.ContextVar["Hops | None"]("aiorun.hops", default=None)


class Inbox(queue.SimpleQueue[AwaitedJob]):
    """The way to one kept thread."""

    offered = True  # another job may come
    retire_at = 0.0  # set when the thread starts


class Hops:
    """The threads that one iterator is keeping. Closing `scope` gives them back."""

    def __init__(self, runtime: Runtime, scope: "Scope") -> None:
        self._runtime = runtime
        self._scope = scope
        self._idle: list[Inbox] = []
        self._count = 0
        self._ended_at = -math.inf

    def call(self, fn: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Like `Runtime.run_blocking`."""
        self._count += 1
        frequent = self._idle or time.perf_counter() < self._ended_at + _LINGER
        if not frequent or self._count <= _FIRST_HOPS or self._scope.closed:
            return self._call_once(fn, args)
        try:
            inbox = self._idle.pop()
        except IndexError:
            return self._keep_thread(fn, args)
        inbox.put(job := AwaitedJob(self._work, (inbox, fn, args)))
        return job.future

    def _keep_thread(self, fn: Callable[..., T], args: tuple[Any, ...]) -> Awaitable[T]:
        inbox, before = Inbox(), contextvars.copy_context()
        inbox.put(job := AwaitedJob(self._work, (inbox, fn, args)))
        keeper = self._scope.spawn(self._runtime.run_blocking, self._serve, inbox, before)
        keeper.add_done_callback(partial(_abandon, inbox, job.future))
        return job.future

    async def _call_once(self, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
        result = await self._runtime.run_blocking(fn, *args)
        self._ended_at = time.perf_counter()
        return result

    def _work(self, inbox: Inbox, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
        result = fn(*args)
        # Before the caller hears of it, or its next hop might find no thread and take another.
        self._ended_at = time.perf_counter()
        if self._ended_at < inbox.retire_at:
            inbox.offered = True
            self._idle.append(inbox)
        return result

    def _serve(self, inbox: Inbox, before: contextvars.Context) -> None:
        # Each job has its caller's context, and needs what `run_blocking` adds to one.
        here = contextvars.copy_context()
        added = [(var, value) for var, value in here.items() if before.get(var) is not value]
        inbox.retire_at = time.perf_counter() + _TENURE
        while inbox.offered and (job := self._next_job(inbox)):
            inbox.offered = False
            for var, value in added:
                job.context.run(var.set, value)
            job.run()
            del job

    def _next_job(self, inbox: Inbox) -> AwaitedJob | None:
        while True:
            try:
                return inbox.get(timeout=_LINGER)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # the loop has just chosen this thread
                    self._idle.remove(inbox)
                    return None


def _abandon(inbox: Inbox, first: asyncio.Future[Any], keeper: asyncio.Task[None]) -> None:
    """A task that ended before it got a thread must not leave its first caller waiting."""
    if not keeper.cancelled():
        keeper.exception()  # the runtime has closed, which the caller learns by being cancelled
    if not inbox.retire_at:
        first.cancel()
