"""The side of a process pool that lives on event loops: it turns calls into awaitables."""

import asyncio
import contextlib
import contextvars
import functools
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from aiorun.errors import contain
from aiorun.workers import channels
from aiorun.workers.by_value import ValuePacker
from aiorun.workers.channels import Board
from aiorun.workers.parcels import LOOP_LIMIT, Parcel, TooLarge, unpack
from aiorun.workers.shipping import Shipped, Shipper
from aiorun.workers.supervisor import Call, Outcome, Supervisor, closed_error

T = TypeVar("T")


class _Line:
    """One loop's connection to a pool. The loop keeps it alive until either of them closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop, supervisor: Supervisor, window: int):
        self.loop = loop
        self.supervisor = supervisor
        # Arguments are copied only for the next few calls. Each loop has its own allowance, so
        # that one that is stopped cannot hold up the others.
        self.gate = asyncio.Semaphore(window)
        contextvars.Context().run(loop.add_reader, supervisor.results.fileno(), self._read)

    def _read(self) -> None:
        self.supervisor.collect()

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._remove_reader)

    def _remove_reader(self) -> None:
        self.loop.remove_reader(self.supervisor.results.fileno())


class Dispatcher:
    """All that a pool needs once it is used: a supervisor, and threads for large copies."""

    def __init__(self, size: int, grace: float) -> None:
        self.supervisor = Supervisor(size, grace)
        self._window = Board.SLOTS_PER_WORKER * size
        self._copiers = ThreadPoolExecutor(size + 1, "aiorun-process-copier")
        self._lines: weakref.WeakValueDictionary[int, _Line] = weakref.WeakValueDictionary()

    def close(self, *, wait: bool) -> None:
        if self.supervisor.owner == os.getpid():  # a forked child must leave its parent's alone
            self.supervisor.close(wait=wait)
            for line in list(self._lines.values()):
                line.hang_up()
            self._copiers.shutdown(wait)

    async def run(
        self, fn: Shipped | Shipper, args: tuple[Any, ...], on_start: Callable[[], Any] | None
    ) -> Any:
        loop = asyncio.get_running_loop()
        line = self._lines.get(id(loop))
        if line is None:
            line = self._lines[id(loop)] = _Line(loop, self.supervisor, self._window)
        async with line.gate:
            shipped = fn if isinstance(fn, Shipped) else await self._do(fn.current)
            setup = shipped.setup and shipped.setup.key
            request = shipped.key, setup, on_start is not None, _directory(), _errstate(), args
            done: asyncio.Future[tuple[int, Parcel]] = loop.create_future()
            report = functools.partial(_report, done, on_start)
            call = Call(shipped, await self._do(_pack_request, request), report)
            self.supervisor.submit(call)
            try:
                kind, reply = await done
            except BaseException:
                self.supervisor.cancel(call)
                raise
            value = await self._do(_unpack_reply, reply)
        if kind == channels.RETURNED:
            return value
        try:
            raise contain(value)
        finally:
            del value  # the traceback holds this frame, which must not hold the error in turn

    async def _do(self, work: Callable[..., T], *args: Any) -> T:
        """Do `work` here if it proves small, and otherwise on a thread."""
        with contextlib.suppress(TooLarge):
            return work(*args, limit=LOOP_LIMIT)
        try:
            running = self._copiers.submit(work, *args)
        except RuntimeError:
            raise closed_error() from None
        return await asyncio.wrap_future(running)


def _pack_request(request: object, limit: int = sys.maxsize) -> Parcel:
    try:
        return ValuePacker(limit).pack(request)
    except Exception as error:
        error.add_note("An argument could not be sent to a worker process.")
        raise


def _unpack_reply(reply: Parcel, limit: int = sys.maxsize) -> Any:
    if reply.size > limit:
        raise TooLarge
    try:
        return unpack(reply)
    except Exception as error:
        error.add_note("The result of a worker process could not be unpickled.")
        raise
    finally:
        reply.files.clear()  # freeing a large file takes time, which this thread can spare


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


def _report(done: "asyncio.Future[Any]", on_start: Any, outcome: Outcome) -> None:
    loop = done.get_loop()
    if asyncio._get_running_loop() is not loop:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_report, done, on_start, outcome)
    elif done.done():
        pass
    elif isinstance(outcome, Exception):
        done.set_exception(outcome)
    elif outcome[0] == channels.STARTED:
        on_start()
    else:
        done.set_result(outcome)
