"""One connection to a Dask scheduler, and the calls that go through it. All on one loop."""

import asyncio
import contextlib
import itertools
import logging
import pickle
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import dask
import distributed
from dask.utils import parse_timedelta

from aiorun.cancellation import outcome_of
from aiorun.errors import WorkerCrashedError, fatal
from aiorun.workers.by_value import ValuePacker
from aiorun.workers.cluster import Call
from aiorun.workers.cluster_ledger import Ledger
from aiorun.workers.cluster_worker import (
    REFUSED,
    Order,
    flatten,
    inflate,
    local_clients,
    serve,
)
from aiorun.workers.parcels import TooLarge
from aiorun.workers.shipping import Shipped

T = TypeVar("T")

_POLL_SECONDS = 0.5
_SECONDS_TO_CLOSE = 5
_SECONDS_TO_WARN = 10  # of calls that wait for a cluster with no workers
_SECONDS_TO_GATHER = 0.003  # Dask spends far less on a call that is submitted among others
# Calls in Dask's hands, for each of the cluster's threads. Each holds a copy of its arguments.
_SMALL_CALLS, _LARGE_CALLS = 32, 4
_SMALL = 64 * 1024
_LARGEST_IN_TASK = 1 << 20  # Dask frowns on larger tasks, so larger arguments are stored apart


@contextlib.asynccontextmanager
async def connect(address: str, security: Any) -> AsyncIterator["Link"]:
    """Connect with a client of our own. Closing it frees all that the cluster holds for us."""
    client = distributed.Client(
        address, security=security, asynchronous=True, set_as_default=False, name="aiorun"
    )
    link = Link(client)
    local_clients.add(client.id)
    try:
        await client
        async with asyncio.timeout(_patience()):
            await client.register_plugin(Ledger())
        await link.poll()
        yield link
    finally:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(client.close(), _SECONDS_TO_CLOSE)
        local_clients.discard(client.id)


class Link:
    def __init__(self, client: Any) -> None:
        self.threads = 0
        self._lost = asyncio.Event()
        self._client = client
        self._numbers = itertools.count()
        self._calls: dict[str, Call] = {}
        self._stored = weakref.WeakKeyDictionary[Shipped, asyncio.Future[str]]()
        self._unused: list[str] = []  # any thread may append
        self._small, self._large = asyncio.Semaphore(0), asyncio.Semaphore(0)
        self._most_threads = 0
        self._outbox: dict[Order, asyncio.Future[Any]] = {}
        client._stream_handlers["aiorun-started"] = self._started
        client._reconnect = self._disconnected

    async def watch(self) -> None:
        """Keep in touch with the scheduler. Raise once it is lost."""
        idle = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._lost.wait()
            await self.poll()
            idle = idle + _POLL_SECONDS if self._calls and not self.threads else 0
            if idle == _SECONDS_TO_WARN:
                logging.getLogger("aiorun").warning("calls are waiting: the cluster has no workers")

    async def poll(self) -> None:
        client = self._client
        if client.status != "running" or self._lost.is_set():
            raise ConnectionError("the connection closed")
        unused = [self._unused.pop() for _ in range(len(self._unused))]
        async with asyncio.timeout(_patience()):
            self.threads, stranded = await self._ask("poll", client=client.id, unused=unused)
        while self._most_threads < max(1, self.threads):
            self._most_threads += 1
            for window in [self._small] * _SMALL_CALLS + [self._large] * _LARGE_CALLS:
                window.release()
        for call in filter(None, map(self._calls.get, stranded)):
            if not call.pure or call.cancelled:
                call.abort(_not_rerun(call))

    async def run(self, call: Call) -> tuple[bool, Any]:
        """Return whether the function returned, and its result or error."""
        async with self._small, contextlib.AsyncExitStack() as while_large:
            await while_large.enter_async_context(self._large)
            try:
                shipped, request = _pack(call, _SMALL)
            except TooLarge:
                shipped, request = await asyncio.to_thread(_pack, call, sys.maxsize)
            if len(request) <= _SMALL:
                await while_large.aclose()
            function = await self._store(shipped)
            setup = await self._store(shipped.setup) if shipped.setup else None
            try:
                reply = await self._submit(call, function, setup, request)
            except _Bystander:  # once more; the second time, loading it is the likely killer
                reply = await self._submit(call, function, setup, request)
            if reply == REFUSED:
                raise _not_rerun(call)
            if len(reply) <= _SMALL:
                return _unpack(reply)
            return await asyncio.to_thread(_unpack, reply)

    async def _submit(self, call: Call, function: str, setup: str | None, request: bytes) -> bytes:
        client = self._client
        # Dask groups tasks, and learns how long they take, by the part before the first dash.
        key = f"{call.name.replace('-', '_')}-{next(self._numbers)}.{client.id}"
        apart = len(request) > _LARGEST_IN_TASK
        order = Order(
            client.id, key, function, setup, None if apart else request, call.pure, call.announce
        )
        self._calls[key] = call
        future = None
        try:
            if apart:
                await self._upload(key, request)
            future = await self._hand_in(order)
            # Dask fetches results in shared batches, which one caller must not cancel.
            reply: asyncio.Future[bytes] = _detached(future)
            return await outcome_of(reply)
        except distributed.KilledWorker as error:
            problem = f"{error.allowed_failures + 1} Dask workers died while they had {call.name}"
            if await self._ask("cancel", key=key):
                raise WorkerCrashedError(problem) from None
            cause = "before it started: its setup or its imports may be killing them"
            raise fatal(_Bystander(f"{problem}, {cause}")) from None
        except distributed.client.FutureCancelledError as error:
            raise ConnectionError(f"Dask dropped the call: {error.reason}") from None
        except asyncio.CancelledError:
            if self._outbox.pop(order, None) is None and call.failure is None:
                with contextlib.suppress(Exception):
                    if await self._ask("cancel", key=key) and future is not None:
                        await asyncio.wait([reply])
            raise
        finally:
            del self._calls[key]
            if apart:
                self._unused.append(key)
            if future is not None:
                future.release()

    def _hand_in(self, order: Order) -> asyncio.Future[Any]:
        """Return a future of the call's Dask future."""
        loop = asyncio.get_running_loop()
        if not self._outbox:
            loop.call_later(_SECONDS_TO_GATHER if len(self._calls) > 1 else 0, self._flush)
        handed_in = self._outbox[order] = loop.create_future()
        return handed_in

    def _flush(self) -> None:
        outbox = {order: waiter for order, waiter in self._outbox.items() if not waiter.done()}
        self._outbox = {}
        if not outbox:
            return
        try:
            # Dask would take an object apart, and pickle it several times, to work out a hash.
            pickles = [pickle.dumps(order) for order in outbox]
            futures = self._client.map(serve, pickles, key=[order.key for order in outbox])
        except Exception as error:
            for waiter in outbox.values():
                waiter.set_exception(ConnectionError(error))
        else:
            for waiter, future in zip(outbox.values(), futures, strict=True):
                waiter.set_result(future)

    async def _store(self, shipped: Shipped) -> str:
        """Have the scheduler keep `shipped`, for as long as it lives, for workers to fetch."""

        async def send() -> str:
            key = f"{shipped.key}.{self._client.id}"
            weakref.finalize(shipped, self._unused.append, key)
            try:
                await self._upload(key, await asyncio.to_thread(flatten, shipped.parcel))
            except Exception as error:
                del self._stored[shipped]
                fatal(error)
                raise
            return key

        if shipped not in self._stored:
            self._stored[shipped] = _detached(send())
        return await outcome_of(self._stored[shipped])

    async def _upload(self, key: str, data: bytes) -> None:
        framed = distributed.protocol.to_serialize(data)
        await self._ask("store", client=self._client.id, key=key, data=framed)

    async def _ask(self, verb: str, **details: Any) -> Any:
        try:
            return await getattr(self._client.scheduler, f"aiorun_{verb}")(**details)
        except OSError:
            self._lost.set()
            raise

    async def _disconnected(self) -> None:
        """Dask would reconnect unnoticed, to a scheduler that has dropped all that we stored."""
        self._client.scheduler_comm = None  # which ends its wait for messages
        self._lost.set()

    def _started(self, key: str) -> None:
        if call := self._calls.get(key):
            call.started()


class _Bystander(WorkerCrashedError):
    """Dask blames every task that a dying worker held, even one that had not started."""


def _patience() -> Any:
    """Return the seconds after which a silent scheduler counts as lost."""
    return parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))


def _detached(work: Awaitable[T]) -> asyncio.Future[T]:
    """Start `work`, whose error nobody may be left to see."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def _pack(call: Call, limit: int) -> tuple[Shipped, bytes]:
    shipped = call.shipped if isinstance(call.shipped, Shipped) else call.shipped.current(limit)
    call.name = shipped.name
    try:
        return shipped, flatten(ValuePacker(limit).pack(call.request))
    except Exception as error:
        error.add_note("An argument could not be sent to the cluster.")
        raise


def _unpack(reply: bytes) -> tuple[bool, Any]:
    try:
        returned, value = inflate(reply)
    except Exception as error:
        error.add_note("A result from the cluster could not be read.")
        raise
    return returned, value


def _not_rerun(call: Call) -> Exception:
    return WorkerCrashedError(
        f"the Dask worker that ran {call.name} was lost. The call may have had its effects, so it "
        "was not run again: pure=True allows that"
    )
