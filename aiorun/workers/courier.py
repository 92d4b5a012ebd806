"""The side of a process pool that lives on event loops: it turns calls into awaitables."""

import asyncio
import contextlib
import contextvars
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from aiorun import tracing
from aiorun.errors import contain
from aiorun.workers import channels
from aiorun.workers.by_value import ValuePacker
from aiorun.workers.channels import Board
from aiorun.workers.parcels import LOOP_LIMIT, Parcel, StreamCutError, TooLarge, unpack
from aiorun.workers.shipping import Shipped, Shipper, error_settings
from aiorun.workers.supervisor import Call, Outcome, Supervisor

T = TypeVar("T")
Hook = Callable[[], object] | None


class _Line:
    """One loop's connection to a pool. The loop keeps it alive until either of them closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop, supervisor: Supervisor, window: int):
        self.loop = loop
        self.supervisor = supervisor
        # Arguments are copied only for the next few calls. Each loop has its own allowance, so
        # that one that is stopped cannot hold up the others.
        self.gate = asyncio.Semaphore(window)
        self.callers = 0
        contextvars.Context().run(loop.add_reader, supervisor.results.fileno(), self._read)

    def _read(self) -> None:
        self.supervisor.collect()

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._remove_reader)

    def _remove_reader(self) -> None:
        self.loop.remove_reader(self.supervisor.results.fileno())


class Courier:
    """All that a pool needs once it is used: a supervisor, and threads for large copies."""

    def __init__(self, size: int, grace: float) -> None:
        self.supervisor = Supervisor(size, grace)
        self._window = Board.SLOTS_PER_WORKER * size
        self._copiers: set[threading.Thread] = set()
        self._lines: weakref.WeakValueDictionary[int, _Line] = weakref.WeakValueDictionary()

    @property
    def callers(self) -> int:
        lines = [reference() for reference in self._lines.valuerefs()]
        return sum(line.callers for line in lines if line is not None)

    def close(self, *, wait: bool) -> None:
        if self.supervisor.owner == os.getpid():  # a forked child must leave its parent's alone
            self.supervisor.close(wait=wait)
            for line in list(self._lines.values()):
                line.hang_up()
            for copier in list(self._copiers) if wait else ():
                with contextlib.suppress(RuntimeError):  # it is only just being started
                    copier.join()

    async def run(
        self, fn: Shipped | Shipper, args: tuple[Any, ...], on_start: Hook, on_end: Hook
    ) -> Any:
        loop = asyncio.get_running_loop()
        line = self._lines.get(id(loop))
        if line is None:
            line = self._lines[id(loop)] = _Line(loop, self.supervisor, self._window)
        waiter = _Waiter(loop, self._copy, on_start, on_end)
        call = None
        line.callers += 1
        try:
            async with line.gate:
                shipped = fn if isinstance(fn, Shipped) else await self._do(fn.current)
                setup = shipped.setup and shipped.setup.key
                flags = on_start is not None, bool(tracing.detailed)
                request = shipped.key, setup, *flags, _directory(), error_settings(), args
                while True:  # twice at most, and packed anew since a stream can be read only once
                    resent = call is not None
                    call = Call(
                        shipped, await self._do(_pack_request, request), waiter.report, resent
                    )
                    self.supervisor.submit(call)
                    if call.request.stream is not None:
                        self._copy(call.request.stream.pour)
                    kind, reply = await waiter.done
                    if kind != channels.RESEND:
                        break
                    waiter.done = loop.create_future()
                if isinstance(reply, Parcel):
                    value, events = _unpack(reply)
                else:
                    try:
                        value, events = await asyncio.wrap_future(reply)
                    except StreamCutError:
                        raise await asyncio.wrap_future(self._copy(call.cut_short)) from None
        except BaseException:
            if call is None or not self.supervisor.cancel(call):
                waiter.end()
            raise
        finally:
            line.callers -= 1
            del waiter, call  # an error holds this frame, which must hold neither it nor a socket
        for event in events:
            tracing.publish(event)
        if kind == channels.RETURNED:
            return value
        try:
            raise contain(value)
        finally:
            del value, reply

    async def _do(self, work: Callable[..., T], *args: Any) -> T:
        """Do `work` here if it proves small, and otherwise on a thread."""
        try:
            return work(*args, limit=LOOP_LIMIT)
        except TooLarge:
            pass
        return await asyncio.wrap_future(self._copy(work, *args))

    def _copy(self, work: Callable[..., T], *args: Any) -> Future[T]:
        """Do `work` on a thread of its own. The windows bound how many there are.

        In an executor, a result could wait for a thread while all of them wait to pour arguments
        to the worker that is sending it, and the interpreter's exit would wait for those too.
        """
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def copy() -> None:
            try:
                future.set_result(work(*args))
            except BaseException as error:
                future.set_exception(contain(error))
            self._copiers.discard(threading.current_thread())

        copier = threading.Thread(target=copy, name="aiorun-process-copier", daemon=True)
        self._copiers.add(copier)
        try:
            copier.start()
        except RuntimeError:
            self._copiers.discard(copier)
            raise
        return future


class _Waiter:
    """Carries what becomes of a call to its loop, from whichever thread learns of it."""

    __slots__ = ("_copy", "_loop", "_on_end", "_on_start", "done")

    def __init__(
        self, loop: asyncio.AbstractEventLoop, copy: Any, on_start: Hook, on_end: Hook
    ) -> None:
        self.done: asyncio.Future[tuple[int, Parcel | Future[Any]]] = loop.create_future()
        self._loop, self._copy, self._on_start = loop, copy, on_start
        self._on_end = [] if on_end is None else [on_end]  # popped, by whichever thread is first

    def report(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception) or outcome[0] in (channels.RETURNED, channels.RAISED):
            self.end()  # from here, since the loop may have closed
        news: Any = outcome
        if not isinstance(outcome, Exception) and outcome[1].files and outcome[1].cost > LOOP_LIMIT:
            # The worker may be waiting to pour, so start now, even if this call's loop is stopped.
            try:
                news = outcome[0], self._copy(_unpack, outcome[1])
            except RuntimeError as error:  # no thread could be started
                news = error
        if asyncio._get_running_loop() is self._loop:
            self._deliver(news)
        else:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._deliver, news)

    def _deliver(self, news: Any) -> None:
        if not isinstance(news, Exception) and news[0] == channels.STARTED:
            if self._on_start is not None and not self.done.done():
                self._on_start()
            return
        if self.done.done():
            return
        if isinstance(news, Exception):
            self.done.set_exception(news)
        else:
            self.done.set_result(news)

    def end(self) -> None:
        try:
            on_end = self._on_end.pop()
        except IndexError:
            return
        on_end()


def _pack_request(request: object, limit: int = sys.maxsize) -> Parcel:
    try:
        return ValuePacker(limit).pack(request, read_once=True)
    except Exception as error:
        error.add_note("An argument could not be sent to a worker process.")
        raise


def _unpack(reply: Parcel) -> Any:
    try:
        return unpack(reply)
    except Exception as error:
        error.add_note("The result of a worker process could not be read.")
        raise
    finally:
        reply.files.clear()  # freeing a large file takes time, which this thread can spare


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None
