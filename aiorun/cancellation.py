"""Cooperative cancellation for code that runs on threads and in processes."""

import asyncio
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class CancelToken:
    """A flag that whoever waits for some work sets, and that the work polls.

    It also reads as set once `parent` is, or once `time.monotonic()` passes `deadline`: the
    loop may be too busy to set it in time.
    """

    __slots__ = ("_set", "deadline", "parent")

    def __init__(self, parent: "CancelToken | None" = None, deadline: float = math.inf) -> None:
        self._set = False
        self.parent = parent
        self.deadline = deadline

    def cancel(self) -> None:
        self._set = True

    @property
    def cancelled(self) -> bool:
        return (
            self._set
            or (self.deadline != math.inf and time.monotonic() >= self.deadline)
            or (self.parent is not None and self.parent.cancelled)
        )

    def run(self, fn: Callable[..., T], /, *args: Any) -> T:
        """Call `fn` with this as the token that `check_cancelled` reads."""
        previous = current_token.set(self)
        try:
            return fn(*args)
        finally:
            current_token.reset(previous)


current_token: ContextVar[CancelToken | None] = ContextVar("aiorun.cancel_token", default=None)


def check_cancelled() -> None:
    """Raise `asyncio.CancelledError` if nobody waits for the current work any more.

    Call it now and then in long work on a thread or in a process. Elsewhere it does nothing.
    """
    token = current_token.get()
    if token is not None and token.cancelled:
        raise asyncio.CancelledError


async def outcome_of(work: asyncio.Future[T]) -> T:
    """Await `work` that others need too, so a cancelled caller leaves it running.

    `asyncio.shield` will not do: from Python 3.14, it logs an error that comes afterwards.
    """
    if not work.done():
        await asyncio.wait([work])
    return work.result()
