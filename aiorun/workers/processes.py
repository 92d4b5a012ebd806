"""A pool of worker processes that any event loop can await."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from aiorun.arguments import check_count, check_positive
from aiorun.errors import FailedPreconditionError, fatal, name_of
from aiorun.tracing import Load
from aiorun.workers.remote_errors import portable
from aiorun.workers.shipping import Shipped, Shipper, ship

if TYPE_CHECKING:
    from aiorun.workers.courier import Courier

__all__ = ["ProcessPool", "Shipped", "Shipper", "portable", "ship"]


class ProcessPool:
    """Up to `size` worker processes, started as calls need them.

    It belongs to no event loop, and several may use it at once. A worker that is still busy
    `grace` seconds after its call was cancelled is killed and replaced.
    """

    def __init__(self, size: int, *, grace: float = 1.0) -> None:
        self.size = check_count("size", size)
        self._grace = check_positive("grace", grace)
        self._lock = threading.Lock()
        self._closed = False
        self._opening: Future[Courier] | None = None
        self._owner = os.getpid()

    @property
    def ready(self) -> int:
        """How many workers are up."""
        opening = self._opening
        return opening.result().supervisor.ready if opening and _succeeded(opening) else 0

    @property
    def load(self) -> Load:
        opening, busy, callers = self._opening, 0, 0
        if opening and _succeeded(opening):
            busy, callers = opening.result().supervisor.busy, opening.result().callers
        return Load("processes", "aiorun-processes", self.size, busy, max(0, callers - busy))

    def warm(self) -> None:
        """Start all the workers in the background."""
        self._open().add_done_callback(_warm)

    async def run(
        self,
        shipped: Shipped | Shipper,
        /,
        *args: Any,
        on_start: Callable[[], object] | None = None,
        on_end: Callable[[], object] | None = None,
    ) -> Any:
        """Call a shipped function in a worker, and return its result or raise its error.

        A cancelled caller returns at once. Its call never starts if it is queued, and sees
        `check_cancelled` raise if it is running.

        Args:
            shipped: What `ship` returned, or a `Shipper`.
            args: Copied to the worker, except for shared arrays.
            on_start: Called on this loop when the function itself starts: after the wait in the
                queue, the worker's start and `setup`.
            on_end: Called once, on any thread, when no worker has the call or ever will. For a
                cancelled call, that may be as late as the end of the grace period.

        Raises:
            WorkerCrashedError: The worker died during this call.
        """
        if not isinstance(shipped, (Shipped, Shipper)):
            raise TypeError(f"run takes a shipped function: pass ship({name_of(shipped)})")
        try:
            opening = self._open()
            courier = opening.result() if opening.done() else await asyncio.wrap_future(opening)
        except BaseException:
            if on_end is not None:
                on_end()
            raise
        return await courier.run(shipped, args, on_start, on_end)

    def close(self) -> None:
        """Cancel the calls that are left, and block until every worker has gone."""
        with self._lock:
            self._closed = True
            opening = self._opening
        if opening is not None and self._owner == os.getpid():
            self._opener.join()
            if _succeeded(opening):
                opening.result().close(wait=True)
            self._finalizer.detach()
            self._opening = None

    def _open(self) -> "Future[Courier]":
        with self._lock:
            if self._closed:
                raise fatal(FailedPreconditionError("the process pool is closed"))
            opening = self._opening
            forked = self._owner != os.getpid()  # the parent's workers are not this process's
            if opening is None or forked or (opening.done() and opening.exception()):
                self._owner = os.getpid()
                self._opening = opening = Future()
                opening.set_running_or_notify_cancel()  # no one caller may cancel it
                self._finalizer = weakref.finalize(self, _abandon, opening)
                self._finalizer.atexit = False  # its runtime may need it in order to close
                self._opener = threading.Thread(
                    target=_create, args=(opening, self.size, self._grace), name="aiorun-processes"
                )
                self._opener.start()
            return opening


def _create(opening: "Future[Courier]", size: int, grace: float) -> None:
    """Set up a pool on a thread, since the imports alone would stall a loop."""
    try:
        if os.name != "posix":
            raise FailedPreconditionError('worker processes need a POSIX system: use on="thread"')
        from aiorun.workers.courier import Courier

        opening.set_result(Courier(size, grace))
    except Exception as error:
        opening.set_exception(fatal(error))


def _succeeded(opening: "Future[Courier]") -> bool:
    return opening.done() and opening.exception() is None


def _warm(opening: "Future[Courier]") -> None:
    if _succeeded(opening):
        opening.result().supervisor.warm()


def _abandon(opening: "Future[Courier]") -> None:
    # Garbage collection must not block whatever it interrupts.
    opening.add_done_callback(
        lambda done: done.result().close(wait=False) if _succeeded(done) else None
    )
