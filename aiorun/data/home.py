"""The event loop that an iterator's tasks run on, as seen from any thread."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any

from aiorun.data.places import Journey
from aiorun.errors import FailedPreconditionError
from aiorun.runtime import Runtime

Spawn = Callable[..., asyncio.Task[Any]]


class Home:
    """The loop of the first task that uses the iterator, or else the runtime's background loop."""

    def __init__(self, runtime: Runtime) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._runtime = runtime

    def settle(self) -> None:
        """Make the running loop the home, if there is none yet."""
        self.loop = self.loop or asyncio._get_running_loop()

    @property
    def is_gone(self) -> bool:
        return self.loop is not None and self.loop.is_closed()

    @property
    def is_idle(self) -> bool:
        """Whether the loop has stopped, for good or until its next `run_until_complete`."""
        return self.loop is not None and not self.loop.is_running()

    def check(self) -> None:
        if self.is_idle:
            raise FailedPreconditionError(
                "this iterator's event loop is not running: make and use it inside one asyncio.run"
            )

    def call(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)` on the loop: now if this is its thread, and otherwise soon."""
        self.loop = loop = self.loop or self._runtime.background_loop()
        if loop is asyncio._get_running_loop():
            fn(*args)
        else:
            with contextlib.suppress(RuntimeError):  # it has closed, and its tasks with it
                loop.call_soon_threadsafe(fn, *args)

    def wait_for(self, spawn: Spawn, start: Callable[..., Journey[Any]], *args: Any) -> Any:
        """Block until the task `spawn(start, *args)` has ended, and return its result."""
        ended: concurrent.futures.Future[asyncio.Task[Any] | None] = concurrent.futures.Future()

        def begin() -> None:
            try:
                spawn(start, *args).add_done_callback(ended.set_result)
            except (asyncio.CancelledError, FailedPreconditionError):
                ended.set_result(None)

        self.check()
        self.call(begin)
        if (task := ended.result()) is None or task.cancelled():
            raise FailedPreconditionError("this iterator is closed")
        return task.result()
