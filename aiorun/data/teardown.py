"""Closing a pass: once, from a task, a thread or a finalizer."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from aiorun.data.home import Home
from aiorun.data.places import LOOP, Journey, Place, carry, drive_blocking, move_to, set_off
from aiorun.data.scope import Scope
from aiorun.data.signal import Signal
from aiorun.errors import FailedPreconditionError
from aiorun.runtime import Runtime

logger = logging.getLogger("aiorun")


class Teardown:
    """Calls `stop` at once, and then closes `scope`. Closing `earlier` is part of the job."""

    def __init__(
        self,
        runtime: Runtime,
        home: Home,
        scope: Scope,
        stop: Callable[[], None],
        earlier: "Teardown | None",
    ) -> None:
        self._runtime = runtime
        self._home = home
        self._scope = scope
        self._stop: Callable[[], None] | None = stop
        self._earlier = earlier
        self._claim = threading.Lock()
        self._done = False
        self._finished = Signal()
        self._error: Exception | None = None
        self._awaited = False
        self.unregister: Callable[[], None] = lambda: None

    def register(self) -> None:
        """Have the runtime close this pass if it closes first. Call this on the loop."""
        self.unregister = self._runtime.on_close(self.aclose)

    async def wait_for_earlier(self) -> None:
        if (earlier := self._earlier) is not None and not earlier._done:
            await move_to(LOOP)
            await earlier.wait()
        self._earlier = None

    async def wait(self) -> None:
        await self._finished.until(lambda: self._done)

    def close_soon(self) -> None:
        """Begin to close. If nobody waits for the outcome, an error is logged."""
        if self._begin() and isinstance(step := set_off(closing := self._close()), Place):
            self._home.settle()
            self._home.call(self._carry, closing, step)

    def _carry(self, closing: Journey[None], step: Place) -> None:
        try:
            self._spawn(carry, closing, step)
        except FailedPreconditionError:  # the runtime has closed meanwhile
            closing.close()

    def abandon(self) -> None:
        """Close, from a finalizer: that may have interrupted anything, so it only leaves word."""
        if (loop := self._home.loop) is not None and not self._claim.locked():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.close_soon)

    async def aclose(self) -> None:
        self._awaited = True
        self.close_soon()
        if not self._done:
            import anyio

            with anyio.CancelScope(shield=True):
                await self.wait()
        self._raise_error()

    def close(self) -> None:
        """Close and wait, unless that would block a loop or wait for one that is not running."""
        if asyncio._get_running_loop() is not None or self._home.is_idle:
            return self.close_soon()
        self._awaited = True
        if self._begin():
            drive_blocking(self._close(), partial(self._home.wait_for, self._spawn))
        self._raise_error()

    def _begin(self) -> bool:
        if not self._claim.acquire(blocking=False):
            return False
        stop, self._stop = self._stop, None
        assert stop is not None
        stop()
        if self._home.is_gone or self._runtime.closed:  # and so are the tasks
            self._finish()
        return not self._done

    async def _close(self) -> None:
        try:
            await self._scope.close()
            await self.wait_for_earlier()
        except Exception as error:
            if self._awaited:
                self._error = error
            else:
                logger.exception("a source failed as its iterator closed")
        finally:
            self._finish()

    def _finish(self) -> None:
        self.unregister()
        self._done = True
        self._finished.notify()

    def _spawn(self, start: Callable[..., Journey[Any]], *args: Any) -> asyncio.Task[Any]:
        return self._runtime.spawn(start(*args))

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
