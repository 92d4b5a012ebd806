"""Ways for tests to wait for threads and for time without sleeping."""

import asyncio
import selectors
import threading
import time

import pytest

import aiorun
from aiorun.parallel.meter import has_gil

needs_gil = pytest.mark.skipif(not has_gil(), reason="this Python has no GIL")


async def until(condition):
    """Return once another thread or process has made `condition()` true."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def poll_until_cancelled():
    while True:
        aiorun.check_cancelled()
        time.sleep(0.001)


def burn(seconds):
    """Hold the GIL for `seconds` of this thread's CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Crowd:
    """Counts the threads or tasks inside a `with` block."""

    def __init__(self):
        self.now = self.peak = self.entered = 0
        self._lock = threading.Lock()

    def __enter__(self):
        with self._lock:
            self.now += 1
            self.entered += 1
            self.peak = max(self.peak, self.now)

    def __exit__(self, *exc_info):
        with self._lock:
            self.now -= 1


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it. For work that uses no threads."""

    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return super().select(None if timeout is None else 0)

        super().__init__(Selector())

    def time(self):
        return self.now


def run_in_virtual_time(main):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(main)
