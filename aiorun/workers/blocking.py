"""Blocking calls on anyio's worker threads, under limiters of our own.

A cancelled caller returns at once. Its call never starts if it is still queued; otherwise it sees
`check_cancelled()` raise, and keeps its slot until it really ends.
"""

import asyncio
import concurrent.futures
import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from aiorun.cancellation import CancelToken, current_token
from aiorun.errors import FailedPreconditionError, contain, name_of
from aiorun.tracing import Load

if TYPE_CHECKING:
    from anyio import CapacityLimiter

T = TypeVar("T")

logger = logging.getLogger("aiorun")

_SECONDS_BEFORE_WARNING = 5.0

# How many blocking calls enclose this code. Each depth has its own limiter, so a call never waits
# for a slot that is held by a call that waits for it.
_depth: ContextVar[int] = ContextVar("aiorun.blocking_depth", default=0)


async def load_anyio() -> ModuleType:
    """Return anyio, imported on a thread: that takes long enough to stall a loop."""
    loading = _start_loading_anyio()
    return loading.result() if loading.done() else await asyncio.wrap_future(loading)


@functools.cache
def _start_loading_anyio() -> concurrent.futures.Future[ModuleType]:
    def load() -> ModuleType:
        import anyio.to_thread

        anyio.run(anyio.sleep, 0)  # imports its asyncio backend
        return anyio

    return on_new_thread(load, "aiorun-import")


def on_new_thread(fn: Callable[[], T], name: str) -> concurrent.futures.Future[T]:
    """Start `fn()` on a thread of its own. No one who waits for it can cancel it."""

    def run() -> None:
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class _Call(CancelToken):
    __slots__ = ("args", "claim", "depth", "error", "fn", "on_end", "result")

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], on_end: Callable[[], object] | None
    ) -> None:
        super().__init__(current_token.get())
        self.fn, self.args, self.on_end = fn, args, on_end
        self.depth = _depth.get()
        # Taken once: by the thread that starts the call, or by whoever withdraws it first.
        self.claim = threading.Lock()
        self.result: Any = None
        self.error: BaseException | None = None


class BlockingThreads:
    """Runs up to `size` blocking calls at once for each event loop."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._limiters: dict[tuple[asyncio.AbstractEventLoop, int], CapacityLimiter] = {}
        self._calls: set[_Call] = set()
        self._closed = False
        self._drained = threading.Event()

    @property
    def load(self) -> Load:
        started = [call.claim.locked() for call in self._calls.copy()]
        return Load("threads", "aiorun-blocking", self.size, sum(started), started.count(False))

    async def run(
        self,
        fn: Callable[..., T],
        args: tuple[Any, ...],
        on_end: Callable[[], object] | None = None,
    ) -> T:
        """Return `fn(*args)`, called on a worker thread.

        `on_end` is called once, on any thread, when the call has ended or will never start.
        """
        call = _Call(fn, args, on_end)
        self._calls.add(call)
        try:
            anyio = await load_anyio()
            if not self._closed:
                await anyio.to_thread.run_sync(
                    self._work, call, abandon_on_cancel=True, limiter=self._limiter(call.depth)
                )
        except BaseException:
            call.cancel()
            raise
        finally:
            self._withdraw(call)
        error, call.error = call.error, None
        if error is None:
            result: T = call.result
            call.result = None  # anyio's idle thread may still refer to the call
            return result
        try:
            if not (isinstance(error, asyncio.CancelledError) and call.cancelled):
                raise contain(error)
            if self._closed:
                raise FailedPreconditionError(f"the runtime closed before {name_of(fn)} finished")
            raise error  # the work that encloses this call was cancelled
        finally:
            del error  # its traceback holds this frame

    def close(self, patience: float = math.inf) -> None:
        """Cancel every call, and wait up to `patience` seconds for those that are running."""
        self._closed = True
        for call in self._calls.copy():
            self._withdraw(call)
            call.cancel()
        self._limiters.clear()
        give_up = time.monotonic() + patience
        if self._calls and not self._drained.wait(min(patience, _SECONDS_BEFORE_WARNING)):
            logger.warning(
                "cancelled, but still running as the runtime closes: %s. "
                "Call aiorun.check_cancelled() now and then in long work.",
                ", ".join(sorted({name_of(call.fn) for call in self._calls.copy()})),
            )
            self._drained.wait(None if patience == math.inf else give_up - time.monotonic())

    def _limiter(self, depth: int) -> "CapacityLimiter":
        key = (asyncio.get_running_loop(), depth)
        limiter = self._limiters.get(key)
        if limiter is None:
            import anyio

            for old in list(self._limiters):
                if old[0].is_closed():
                    self._limiters.pop(old, None)
            limiter = self._limiters[key] = anyio.CapacityLimiter(self.size)
        return limiter

    def _work(self, call: _Call) -> None:
        if not call.claim.acquire(blocking=False):
            return
        # anyio runs this in a copy of the caller's context, so there is nothing to reset.
        current_token.set(call)
        _depth.set(call.depth + 1)
        try:
            call.result = call.fn(*call.args)
        except BaseException as error:
            call.error = error
        self._end(call)

    def _withdraw(self, call: _Call) -> None:
        if call.claim.acquire(blocking=False):
            call.cancel()
            call.error = asyncio.CancelledError()
            self._end(call)

    def _end(self, call: _Call) -> None:
        if call.on_end is not None:
            call.on_end()
        self._calls.discard(call)
        if self._closed and not self._calls:
            self._drained.set()
