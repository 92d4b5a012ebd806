"""Runs a loop's blocks in worker processes, on behalf of threads that wait for them."""

import asyncio
import concurrent.futures
import contextvars
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from aiorun.cancellation import check_cancelled
from aiorun.runtime import Runtime

T = TypeVar("T")

_POLL = 0.01  # seconds between looks at the cancel token
_BUSY, _BARRED = 0, 1  # the ledger's columns

in_process_block = contextvars.ContextVar("aiorun.in_process_block", default=False)


class ProcessCaller(Generic[T]):
    """Calls one function in the runtime's processes, and never returns while it still runs.

    The pool's cancelled calls return at once, so a ledger in shared memory has a row for each
    member of the loop: the id of the process that is busy with its call, and whether that call
    has been given up. Each side writes its own column before it reads the other's.
    """

    def __init__(self, runtime: Runtime, fn: Callable[..., T], members: int) -> None:
        from aiorun.workers.processes import ship
        from aiorun.workers.shared_memory import shared_array

        self._pool = runtime.processes
        self._loop = runtime.background_loop()
        self._ledger = shared_array((members, 2), "int64")
        self._shipped = ship(_Entered(fn, self._ledger))

    def __call__(self, member: int, *args: Any) -> T:
        call = self._pool.run(self._shipped, member, *args)
        future: concurrent.futures.Future[T] = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            while not future.done():
                check_cancelled()
                with suppress(TimeoutError):
                    future.exception(_POLL)
        except BaseException:
            row = self._ledger[member]
            row[_BARRED] = 1
            future.cancel()  # the pool kills a worker that takes no notice
            while _is_alive(int(row[_BUSY])):
                time.sleep(_POLL / 10)
            raise
        return future.result()


class _Entered:
    """`fn`, with each call entered in the ledger."""

    def __init__(self, fn: Callable[..., Any], ledger: Any) -> None:
        self.func = fn  # under this name, messages call it what they call `fn`
        self._ledger = ledger

    def __call__(self, member: int, *args: Any) -> Any:
        row = self._ledger[member]
        row[_BUSY] = os.getpid()
        try:
            if row[_BARRED]:
                raise asyncio.CancelledError
            in_process_block.set(True)  # each call has a context of its own
            return self.func(*args)
        finally:
            row[_BUSY] = 0


def _is_alive(process_id: int) -> bool:
    if process_id:
        with suppress(OSError):
            os.kill(process_id, 0)  # sends nothing
            return True
    return False
