"""Runs a loop's blocks in worker processes, on behalf of threads that wait for them."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from aiorun.cancellation import check_cancelled
from aiorun.errors import FailedPreconditionError, name_of
from aiorun.runtime import Runtime

T = TypeVar("T")

_POLL = 0.01  # seconds between looks at the cancel token

in_process_block = contextvars.ContextVar("aiorun.in_process_block", default=False)


class ProcessCaller(Generic[T]):
    """Calls one function in the runtime's processes, and never returns while it still runs."""

    def __init__(self, runtime: Runtime, fn: Callable[..., T]) -> None:
        from aiorun.workers.processes import ship

        self._pool = runtime.processes
        self._loop = runtime.background_loop()
        self._shipped = ship(_InProcess(fn))

    def __call__(self, *args: Any) -> T:
        ended, settled = threading.Event(), threading.Event()
        call = self._pool.run(self._shipped, *args, on_end=ended.set)
        try:
            future = asyncio.run_coroutine_threadsafe(call, self._loop)
        except RuntimeError:
            call.close()
            raise _closed_error() from None
        future.add_done_callback(lambda _: settled.set())
        try:
            while not (settled.wait(_POLL) or self._loop.is_closed()):
                check_cancelled()
        except BaseException:
            future.cancel()  # the pool kills a worker that takes no notice
            while not (ended.wait(_POLL) or self._loop.is_closed()):
                pass
            raise
        if future.cancelled() or not future.done():
            raise _closed_error()
        try:
            result: T = future.result()
        finally:
            del future  # an error's traceback holds this frame
        return result


def _closed_error() -> Exception:
    return FailedPreconditionError("the Runtime closed while this parallel_for was running")


class _InProcess:
    """Tells the loops nested in `fn` that the other cores have blocks of their own."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self.__name__ = name_of(fn)

    def __call__(self, *args: Any) -> Any:
        in_process_block.set(True)  # each call has a context of its own
        return self._fn(*args)
