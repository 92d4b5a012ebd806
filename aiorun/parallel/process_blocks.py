"""Runs a loop's blocks in processes or on a cluster, on behalf of threads that wait for them."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from aiorun.cancellation import check_cancelled
from aiorun.errors import FailedPreconditionError, fatal
from aiorun.runtime import Runtime

T = TypeVar("T")

_POLL = 0.01  # seconds between looks at the cancel token


class ProcessCaller(Generic[T]):
    """Calls one function in one of the runtime's pools, and never returns while it still runs."""

    def __init__(self, runtime: Runtime, fn: Callable[..., T], on: str, pure: bool) -> None:
        from aiorun.workers.processes import ship

        self._pool = runtime.pool(on, pure)
        self._loop = runtime.background_loop()
        self._shipped = ship(fn)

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
    return fatal(FailedPreconditionError("the Runtime closed while this parallel_for was running"))
