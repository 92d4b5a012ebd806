"""A pool of worker processes that any event loop can await."""

import asyncio
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from aiorun.arguments import check_callable, check_count, check_positive
from aiorun.errors import FailedPreconditionError, contain, name_of
from aiorun.workers.remote_errors import portable
from aiorun.workers.shipping import Shipped, pack_function, ship

if TYPE_CHECKING:
    from aiorun.workers.parcels import Parcel
    from aiorun.workers.snapshots import Snapshot
    from aiorun.workers.supervisor import Outcome, Supervisor

__all__ = ["ProcessPool", "Shipped", "Shipper", "portable", "ship"]

T = TypeVar("T")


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
        self._crew: _Crew | None = None

    @property
    def ready(self) -> int:
        """How many workers are up."""
        return self._crew.supervisor.ready if self._crew else 0

    def warm(self) -> None:
        """Start all the workers in the background."""
        self._open().supervisor.warm()

    async def run(
        self, shipped: "Shipped | Shipper", /, *args: Any, on_start: Callable[[], Any] | None = None
    ) -> Any:
        """Call a shipped function in a worker, and return its result or raise its error.

        A cancelled caller returns at once. Its call never starts if it is queued, and sees
        `check_cancelled` raise if it is running.

        Args:
            shipped: What `ship` returned, or a `Shipper`.
            args: Copied to the worker, except for shared arrays.
            on_start: Called on this loop when the function itself starts: after the wait in the
                queue, the worker's start and `setup`.

        Raises:
            WorkerCrashedError: The worker died during this call.
        """
        if not isinstance(shipped, Shipped | Shipper):
            raise TypeError(f"run takes a shipped function: pass ship({name_of(shipped)})")
        return await self._open().run(shipped, args, on_start)

    def close(self) -> None:
        """Cancel the calls that are left, and block until every worker has gone."""
        with self._lock:
            self._closed = True
        if self._crew is not None:
            self._crew.close()
            self._crew = None

    def _open(self) -> "_Crew":
        with self._lock:
            if self._closed:
                raise FailedPreconditionError("the process pool is closed")
            if self._crew is None or self._crew.supervisor.owner != os.getpid():  # or forked
                self._crew = _Crew(self.size, self._grace)
            return self._crew


class Shipper:
    """Stands for `fn` as it is at each call, and ships it again only when it has changed.

    `setup` is shipped once, so its result in each worker outlasts changes to `fn`.
    """

    def __init__(
        self, fn: Callable[..., Any], setup: Callable[[], Any] | Shipped | None = None
    ) -> None:
        check_callable("fn", fn)
        self._fn = fn
        self._setup = setup
        self._latest: tuple[Shipped, Snapshot] | None = None
        self._lock = threading.Lock()

    def current(self, limit: int | None = None) -> Shipped:
        """Return `fn` shipped. With a `limit` in bytes, raise `TooLarge` rather than do more."""
        from aiorun.workers.parcels import TooLarge
        from aiorun.workers.snapshots import Snapshot

        latest = self._latest
        if latest is not None and latest[1].matches(limit or sys.maxsize):
            return latest[0]
        if limit is not None:
            raise TooLarge
        with self._lock:
            if self._latest is latest or self._latest is None or not self._latest[1].matches():
                if self._setup is not None and not isinstance(self._setup, Shipped):
                    self._setup = ship(self._setup)
                # The snapshot must be older than the parcel, or a change in between would be
                # missed for good. Only packing finds what to watch, so pack before and after.
                snapshot = Snapshot(self._fn, pack_function(self._fn)[1])
                self._latest = ship(self._fn, self._setup), snapshot
            return self._latest[0]


class _Crew:
    """All that a pool needs once it is used: a supervisor, and threads for large copies."""

    def __init__(self, size: int, grace: float) -> None:
        if os.name != "posix":
            raise FailedPreconditionError('worker processes need Linux or macOS: use on="thread"')
        from aiorun.workers.supervisor import Supervisor

        self.supervisor = Supervisor(size, grace)
        self._copiers = ThreadPoolExecutor(size, "aiorun-process-copier")
        self._window = 4 * size
        self._gates: weakref.WeakValueDictionary[object, asyncio.Semaphore]
        self._gates = weakref.WeakValueDictionary()
        weakref.finalize(self, self.supervisor.close)

    def close(self) -> None:
        self.supervisor.close()
        self._copiers.shutdown()

    async def run(
        self, fn: Shipped | Shipper, args: tuple[Any, ...], on_start: Callable[[], Any] | None
    ) -> Any:
        from aiorun.workers import channels
        from aiorun.workers.parcels import LOOP_LIMIT, unpack
        from aiorun.workers.supervisor import Call

        loop = asyncio.get_running_loop()
        # Arguments are copied only for the next few calls. Each loop has its own allowance, so
        # that one that is stopped cannot hold up the others.
        gate = self._gates.get(loop) or self._gates.setdefault(
            loop, asyncio.Semaphore(self._window)
        )
        async with gate:
            shipped = fn if isinstance(fn, Shipped) else await self._do(fn.current)
            setup = shipped.setup and shipped.setup.key
            request = shipped.key, setup, on_start is not None, _directory(), _errstate(), args
            done: asyncio.Future[tuple[int, Parcel]] = loop.create_future()
            call = Call(
                shipped,
                await self._do(functools.partial(_pack_request, request)),
                functools.partial(_report, done, on_start),
            )
            self.supervisor.submit(call)
            try:
                kind, reply = await done
            except BaseException:
                self.supervisor.cancel(call)
                raise
        if reply.size <= LOOP_LIMIT:
            value = unpack(reply)
        else:
            value = await loop.run_in_executor(self._copiers, unpack, reply)
        if kind == channels.RAISED:
            raise contain(value)
        return value

    async def _do(self, work: Callable[..., T]) -> T:
        """Do `work` here if it proves small, and otherwise on a thread."""
        from aiorun.workers.parcels import LOOP_LIMIT, TooLarge

        try:
            return work(LOOP_LIMIT)
        except TooLarge:
            pass
        return await asyncio.get_running_loop().run_in_executor(self._copiers, work)


def _pack_request(request: object, limit: int = sys.maxsize) -> "Parcel":
    from aiorun.workers.by_value import ValuePacker

    try:
        return ValuePacker(limit).pack(request)
    except Exception as error:
        error.add_note("An argument could not be sent to a worker process.")
        raise


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _errstate() -> dict[str, Any]:
    state: dict[str, Any] = dict(np.geterr())
    if "call" in state.values() or "log" in state.values():
        state["call"] = np.geterrcall()
    return state


def _report(done: "asyncio.Future[Any]", on_start: Any, outcome: "Outcome") -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        done.get_loop().call_soon_threadsafe(_settle, done, on_start, outcome)


def _settle(done: "asyncio.Future[Any]", on_start: Any, outcome: "Outcome") -> None:
    from aiorun.workers import channels

    if done.done():
        return
    if isinstance(outcome, Exception):
        done.set_exception(outcome)
    elif outcome[0] == channels.STARTED:
        on_start()
    else:
        done.set_result(outcome)
