"""A Dask cluster's workers, as a pool that any event loop can await.

The connection lives on a loop of its own, so none of Dask's work falls on the caller's.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiorun.errors import FailedPreconditionError, contain, fatal
from aiorun.workers.loop_tasks import BackgroundLoop
from aiorun.workers.shipping import Shipped, Shipper, error_settings

if TYPE_CHECKING:
    from aiorun.workers.cluster_link import Link

Hook = Callable[[], object] | None

_GRACE = 1.0  # seconds that closing waits for cancelled calls to end
_SECONDS_TO_RECONNECT = 0.2  # Dask backs off by itself while nothing listens


class Call:
    """One call, shared by its caller's loop and the connection's."""

    def __init__(
        self, shipped: Shipped | Shipper, args: Any, pure: bool, on_start: Hook, on_end: Hook
    ) -> None:
        self.shipped = shipped
        self.name = ""
        self.request = error_settings(), args
        self.pure = pure
        self.announce = on_start is not None
        self.cancelled = False
        self.failure: Exception | None = None
        self.task: asyncio.Task[tuple[bool, Any]] | None = None
        self._on_start, self._on_end = on_start, on_end
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[tuple[bool, Any]] = self._loop.create_future()

    def cancel(self) -> None:
        """Stop the work, and wait for a worker that has started it."""
        if self.task is not None and not self.cancelled:
            self.cancelled = True
            self.task.cancel()

    def abort(self, failure: Exception) -> None:
        """Fail at once."""
        self.failure = failure
        if self.task is not None:
            self.task.cancel()

    def started(self) -> None:
        self._post(self._deliver_start)

    def end(self, returned: bool, value: Any) -> None:
        if self._on_end is not None:
            self._on_end()  # from here, since the caller's loop may have closed
        self._post(self._deliver_end, returned, value)

    def _post(self, callback: Callable[..., None], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop is closed
            self._loop.call_soon_threadsafe(callback, *args)

    def _deliver_start(self) -> None:
        if self._on_start is not None and not self.outcome.done():
            self._on_start()

    def _deliver_end(self, returned: bool, value: Any) -> None:
        if not self.outcome.done():
            self.outcome.set_result((returned, value))


class Cluster:
    """Keeps a connection to a scheduler, from first use until `close`."""

    def __init__(self, target: Any) -> None:
        self.address, self._security = _locate(target)
        self._lock = threading.Lock()
        self._closed = False
        self._background: BackgroundLoop | None = None
        self._first_try: Future[None] = Future()
        self._first_try.set_running_or_notify_cancel()  # no one caller may cancel it
        self._link: Link | None = None
        self._problem: Exception | None = None  # why there is no link
        self._calls: set[Call] = set()

    @property
    def threads(self) -> int:
        link = self._link
        return link.threads if link else 0

    def pool(self, pure: bool) -> "ClusterPool":
        return ClusterPool(self, pure)

    def connect(self) -> Future[None]:
        """Return a future of the first try to connect."""
        self._on_own_loop(lambda: None)
        return self._first_try

    async def run(self, call: Call) -> Any:
        try:
            self._on_own_loop(self._begin, call)
        except FailedPreconditionError as error:
            call.end(False, error)
        try:
            returned, value = await call.outcome
        except asyncio.CancelledError:
            with contextlib.suppress(FailedPreconditionError):
                self._on_own_loop(call.cancel)
            raise
        if returned:
            return value
        try:
            raise contain(value)
        finally:
            del value, call  # the error holds this frame, which must not hold it

    def close(self) -> None:
        """Cancel the calls that are left and disconnect. The cluster itself goes on."""
        with self._lock:
            self._closed = True
            background, self._background = self._background, None
        if background is not None:
            asyncio.run_coroutine_threadsafe(self._hang_up(), background.loop).result()
            background.close()

    def _on_own_loop(self, callback: Callable[..., object], *args: Any) -> None:
        with self._lock:
            if self._closed:
                raise _closed_error()
            if self._background is None:
                self._background = BackgroundLoop(contextvars.Context())
                self._background.loop.call_soon_threadsafe(
                    self._start, context=contextvars.Context()
                )
            loop = self._background.loop
            loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())

    def _start(self) -> None:
        self._keeper = asyncio.create_task(self._stay_connected())

    async def _stay_connected(self) -> None:
        while not self._closed:  # a Dask client that is closing swallows a cancellation
            try:
                from aiorun.workers.cluster_link import connect

                async with connect(self.address, self._security) as self._link:
                    if not self._first_try.done():
                        self._first_try.set_result(None)
                    try:
                        await self._link.watch()
                    except Exception as error:  # closing a dead connection takes a while
                        self._lose(error)
            except Exception as error:
                self._lose(error)
            await asyncio.sleep(0 if self._closed else _SECONDS_TO_RECONNECT)

    def _lose(self, problem: Exception) -> None:
        self._problem, self._link = problem, None
        for call in self._calls:
            call.abort(self._unreachable(problem))
        if not self._first_try.done():
            self._first_try.set_exception(self._unreachable(problem))

    def _unreachable(self, problem: BaseException | None) -> Exception:
        if self._closed:
            return _closed_error()
        if isinstance(problem, ModuleNotFoundError):
            advice = 'pip install "aiorun-dataflow[cluster]" here and throughout the cluster'
            error = FailedPreconditionError(f"cannot use a cluster ({problem}): {advice}")
        else:
            reason = str(problem) or "it does not answer"
            error = FailedPreconditionError(
                f"no connection to the Dask scheduler at {self.address}: {reason}"
            )
        error.__cause__ = problem
        return fatal(error)

    def _begin(self, call: Call) -> None:
        async def serve() -> tuple[bool, Any]:
            if not self._first_try.done():
                await asyncio.wrap_future(self._first_try)
            if self._link is None:
                raise self._unreachable(self._problem)
            return await self._link.run(call)

        def report(task: asyncio.Task[tuple[bool, Any]]) -> None:
            self._calls.remove(call)
            call.task = None
            if task.cancelled():
                call.end(False, call.failure or _closed_error())
            elif (error := task.exception()) is None:
                call.end(*task.result())
            else:
                lost = isinstance(error, ConnectionError)
                call.end(False, self._unreachable(error) if lost else error)

        self._calls.add(call)
        call.task = asyncio.create_task(serve())
        call.task.add_done_callback(report)

    async def _hang_up(self) -> None:
        if tasks := [call.task for call in self._calls if call.task]:
            for call in self._calls:
                call.cancel()
            await asyncio.wait(tasks, timeout=_GRACE)
        self._lose(_closed_error())
        self._keeper.cancel()
        await asyncio.wait([self._keeper, *tasks])


@dataclass(frozen=True)
class ClusterPool:
    """A cluster, with the interface of `ProcessPool`. Only `pure` calls outlive their worker."""

    cluster: Cluster
    pure: bool

    @property
    def size(self) -> int:
        """How many calls can run at once, as last heard."""
        return max(1, self.cluster.threads)

    async def run(
        self, shipped: Shipped | Shipper, /, *args: Any, on_start: Hook = None, on_end: Hook = None
    ) -> Any:
        """As `ProcessPool.run`, but a worker that ignores a cancellation is not ours to kill."""
        return await self.cluster.run(Call(shipped, args, self.pure, on_start, on_end))


def _locate(target: Any) -> tuple[str, Any]:
    """Return the address of a Dask client's or cluster's scheduler, and its TLS settings."""
    if isinstance(target, str):
        address: object = target
    elif hasattr(target, "scheduler_comm") and hasattr(target, "submit"):
        address = getattr(target.scheduler, "address", None)
        if address is None:
            raise FailedPreconditionError("this Dask client is closed, or has not been awaited yet")
    else:
        address = getattr(target, "scheduler_address", None)
    if not isinstance(address, str) or not address:
        raise TypeError(
            "cluster must be a Dask client, a Dask cluster or an address such as "
            f'"tcp://127.0.0.1:8786", not {target!r}'
        )
    return address, getattr(target, "security", None)


def _closed_error() -> Exception:
    return fatal(FailedPreconditionError("the Runtime has closed its connection to the cluster"))
