"""What a runtime owns on event loops: tasks, close callbacks and a loop of its own."""

import asyncio
import concurrent.futures
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("aiorun")

CloseCallback = Callable[[], Awaitable[object]]


class LoopTasks:
    """The tasks and close callbacks that belong to one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()
        self._callbacks: dict[object, CloseCallback] = {}

    def spawn(
        self, coro: Coroutine[Any, Any, T], name: str | None, context: contextvars.Context
    ) -> asyncio.Task[T]:
        task = self.loop.create_task(coro, name=name, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def on_close(self, callback: CloseCallback) -> Callable[[], None]:
        key = object()
        self._callbacks[key] = callback

        def remove() -> None:
            self._callbacks.pop(key, None)

        return remove

    def close(self, context: contextvars.Context) -> None:
        """From another thread: run the callbacks, newest first, then cancel and await the tasks.

        A loop that has stopped can do neither, so nothing waits for it.
        """
        if not (self.loop.is_running() and (self._tasks or self._callbacks)):
            return
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def start() -> None:
            task = self.loop.create_task(self._close())
            task.add_done_callback(lambda _: done.set_result(None))

        try:
            self.loop.call_soon_threadsafe(start, context=context)
        except RuntimeError:  # it closed just now
            return
        while self.loop.is_running() and not done.done():
            concurrent.futures.wait([done], timeout=0.05)

    async def _close(self) -> None:
        while self._callbacks or self._tasks:
            while self._callbacks:
                _, callback = self._callbacks.popitem()
                try:
                    await callback()
                except (Exception, asyncio.CancelledError):
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise  # the loop itself is ending
                    logger.exception("%r failed as the runtime closed", callback)
            if tasks := self._tasks.copy():
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)


class BackgroundLoop:
    """An event loop on a daemon thread, for callers that block."""

    def __init__(self, context: contextvars.Context) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopped = self.loop.create_future()
        running = threading.Event()
        self.loop.call_soon(running.set)
        self._thread = threading.Thread(
            target=self._serve, args=(context,), name="aiorun-loop", daemon=True
        )
        self._thread.start()
        running.wait()

    def _serve(self, context: contextvars.Context) -> None:
        async def until_stopped() -> None:
            await self._stopped

        # On the way out, a Runner cancels what is left and closes async generators.
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(until_stopped(), context=context)

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stopped.set_result, None)
        self._thread.join()
