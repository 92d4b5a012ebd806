"""A pool of worker processes that any event loop can await."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiorun.arguments import check_count, check_positive
from aiorun.errors import FailedPreconditionError, name_of
from aiorun.workers.remote_errors import portable
from aiorun.workers.shipping import Shipped, Shipper, ship

if TYPE_CHECKING:
    from aiorun.workers.dispatch import Dispatcher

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
        self._dispatcher: Dispatcher | None = None

    @property
    def ready(self) -> int:
        """How many workers are up."""
        return self._dispatcher.supervisor.ready if self._dispatcher else 0

    def warm(self) -> None:
        """Start all the workers in the background."""
        self._open().supervisor.warm()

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
            on_end: Called once on this loop when no worker has the call or ever will. For a
                cancelled call, that may be as late as the end of the grace period.

        Raises:
            WorkerCrashedError: The worker died during this call.
        """
        if not isinstance(shipped, (Shipped, Shipper)):
            raise TypeError(f"run takes a shipped function: pass ship({name_of(shipped)})")
        return await self._open().run(shipped, args, on_start, on_end)

    def close(self) -> None:
        """Cancel the calls that are left, and block until every worker has gone."""
        with self._lock:
            self._closed = True
        if dispatcher := self._dispatcher:
            dispatcher.close(wait=True)
            self._finalizer.detach()
            self._dispatcher = None

    def _open(self) -> "Dispatcher":
        with self._lock:
            if self._closed:
                raise FailedPreconditionError("the process pool is closed")
            # A forked child starts workers of its own.
            if self._dispatcher is None or self._dispatcher.supervisor.owner != os.getpid():
                if os.name != "posix":
                    raise FailedPreconditionError(
                        'worker processes need a POSIX system: use on="thread"'
                    )
                from aiorun.workers.dispatch import Dispatcher

                self._dispatcher = Dispatcher(self.size, self._grace)
                self._finalizer = weakref.finalize(self, _abandon, self._dispatcher)
            return self._dispatcher


def _abandon(dispatcher: "Dispatcher") -> None:
    # Garbage collection must not block whatever it interrupts, but the interpreter's exit may.
    dispatcher.close(wait=not threading.main_thread().is_alive())
