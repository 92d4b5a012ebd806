"""Waiting for a condition that any thread may bring about."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from aiorun.workers.wakeups import mailbox_of


class Signal:
    """Whoever changes the state calls `notify`; waiters then test their condition again.

    A waiter signs up before its last test, so no change can slip by. There is no lock, which
    makes it safe to use from a finalizer.
    """

    def __init__(self) -> None:
        self._wakers: deque[Callable[[], object]] = deque()

    @property
    def is_watched(self) -> bool:
        return bool(self._wakers)

    def notify(self) -> None:
        if not self._wakers:
            return
        for _ in range(len(self._wakers)):
            try:
                wake = self._wakers.popleft()
            except IndexError:  # another thread is notifying too
                return
            wake()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            future = asyncio.get_running_loop().create_future()
            self._wakers.append(waker := partial(_wake, future))
            try:
                if not condition():
                    await future
            finally:
                if future.cancelled() or not future.done():
                    with contextlib.suppress(ValueError):
                        self._wakers.remove(waker)

    def block_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            event = threading.Event()
            self._wakers.append(event.set)
            if not condition():
                event.wait()


def _wake(future: asyncio.Future[None]) -> None:
    loop = future.get_loop()
    if loop is not asyncio._get_running_loop():
        mailbox_of(loop).post(future, None, None)
    elif not future.done():
        future.set_result(None)
