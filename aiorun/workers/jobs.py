"""A call that waits for a thread, and the way its outcome gets back to the caller."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from aiorun.arguments import check_callable
from aiorun.cancellation import CancelToken, current_token
from aiorun.errors import contain, name_of
from aiorun.workers.wakeups import mailbox_of


def is_async(fn: object) -> bool:
    """Whether calling `fn` gives a coroutine, as an `async def` and an op do."""
    while isinstance(fn, functools.partial | MethodType):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    marked = asyncio if sys.version_info < (3, 12) else inspect
    return any(map(marked.iscoroutinefunction, (fn, type(fn).__call__)))


def check_plain_function(fn: object) -> None:
    """Refuse what a thread cannot run."""
    if type(fn) is FunctionType and not fn.__code__.co_flags & inspect.CO_COROUTINE:
        return  # the full check costs more than a small job does
    check_callable("fn", fn)
    if is_async(fn):
        raise TypeError(
            f"{name_of(fn)} is an `async def` or an op, which needs an event loop: "
            "await it directly, or pass a plain `def`"
        )


class Job:
    """A call in its submitter's context. This kind reports to nobody, so `fn` must not raise."""

    __slots__ = ("args", "context", "fn")

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.fn = fn
        self.args = args
        self.context = contextvars.copy_context()

    def run(self) -> None:
        self.context.run(self.fn, *self.args)

    def drop(self) -> None:
        """Tell the submitter, from any thread, that this job will never run."""

    @property
    def abandoned(self) -> bool:
        """Whether the submitter has stopped waiting."""
        token = self.context.get(current_token)
        return token is not None and token.cancelled


class SubmittedJob(Job):
    """Reports to a `concurrent.futures.Future`."""

    __slots__ = ("future",)

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        Job.__init__(self, fn, args)
        self.future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run(self) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            result = self.context.run(self.fn, *self.args)
        except BaseException as error:
            self.future.set_exception(contain(error))
            del self  # the traceback holds this frame; no cycle may keep the arguments alive
        else:
            self.future.set_result(result)

    def drop(self) -> None:
        self.future.cancel()
        self.future.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`


class _FutureToken(CancelToken):
    """Reads as set from the moment an asyncio future is cancelled, with no callback to wait for."""

    __slots__ = ("future",)

    def __init__(self, parent: CancelToken | None, future: asyncio.Future[Any]) -> None:
        self._set = False
        self.parent = parent
        self.deadline = math.inf
        self.future = future

    @property
    def cancelled(self) -> bool:
        return self.future.cancelled() or super().cancelled


class AwaitedJob(Job):
    """Reports to a future of the running loop. Cancelling that future cancels the job.

    A burst of these is paid for mostly in garbage collection, so each keeps few objects alive.
    """

    __slots__ = ("_mailbox", "future")

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.fn = fn
        self.args = args
        self.context = contextvars.copy_context()
        loop = asyncio.get_running_loop()
        self.future: asyncio.Future[Any] = loop.create_future()
        self._mailbox = mailbox_of(loop)

    def run(self) -> None:
        future, context = self.future, self.context
        if future.cancelled():
            return
        token = _FutureToken(context.get(current_token), future)
        context.run(current_token.set, token)
        try:
            result = context.run(self.fn, *self.args)
        except BaseException as error:
            self._mailbox.post(future, None, contain(error))
            del self, future, context, token  # the traceback holds this frame: leave no cycle
        else:
            self._mailbox.post(future, result, None)

    def drop(self) -> None:
        self._mailbox.post(self.future, None, asyncio.CancelledError())
