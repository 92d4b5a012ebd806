"""A fair semaphore that belongs to no event loop."""

import asyncio
import threading
from collections import OrderedDict


class Slots:
    """Hands out `capacity` slots in order of arrival, to tasks on any number of loops.

    Any thread may release, so a slot comes back even if its taker's loop has closed since.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._taken = 0
        self._waiters: OrderedDict[asyncio.Future[None], int] = OrderedDict()
        self._granted: dict[asyncio.Future[None], int] = {}  # served, but not yet awake
        # Re-entrant, because collecting an abandoned coroutine releases from wherever it happens.
        self._lock = threading.RLock()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def try_acquire(self, count: int = 1) -> bool:
        with self._lock:
            if self._waiters or self._taken + count > self.capacity:
                return False
            self._taken += count
            return True

    async def acquire(self, count: int = 1) -> None:
        with self._lock:
            if self.try_acquire(count):
                return
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[waiter] = count
        try:
            await waiter
        except BaseException:
            with self._lock:
                self._waiters.pop(waiter, None)
                self.release(self._granted.pop(waiter, 0))
            raise
        del self._granted[waiter]

    def release(self, count: int = 1) -> None:
        with self._lock:
            self._taken -= count
            while self._waiters:
                waiter, wanted = next(iter(self._waiters.items()))
                if self._taken + wanted > self.capacity:
                    return
                del self._waiters[waiter]
                self._taken += wanted
                self._granted[waiter] = wanted
                if not wake(waiter):
                    self._taken -= self._granted.pop(waiter)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self.release(0)


def wake(waiter: asyncio.Future[None]) -> bool:
    """Complete `waiter` from any thread. Return False if its loop has closed."""
    loop = waiter.get_loop()
    try:
        if asyncio._get_running_loop() is loop:
            _complete(waiter)
        else:
            loop.call_soon_threadsafe(_complete, waiter)
    except RuntimeError:
        return False
    return True


def _complete(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
