"""Making an iterator's dataset on first use."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Callable
from typing import Any

from aiorun.cancellation import outcome_of
from aiorun.data.home import Home
from aiorun.data.stages.base import check_own
from aiorun.errors import FailedPreconditionError, contain
from aiorun.runtime import Runtime, current_runtime

Outcome = concurrent.futures.Future[BaseException | None]


class OneShot:
    """Runs a factory once, in a task of its own, so that no caller's cancellation reaches it."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._claim = threading.Lock()
        self._home: Home | None = None
        self._task: asyncio.Task[None] | None = None
        self._outcome = Outcome()
        self._outcome.set_running_or_notify_cancel()

    def start(self, bind: Callable[[Any], None]) -> Outcome:
        """Return a future of the factory's error, or of None once `bind` has had its result."""
        with self._claim:
            if self._home is not None:
                return self._outcome
            self._home = home = Home(runtime := current_runtime())
            home.settle()
        try:
            home.call(self._spawn, runtime, bind)
        except FailedPreconditionError as closed:  # the runtime is
            self._outcome.set_result(closed)
        return self._outcome

    def _spawn(self, runtime: Runtime, bind: Callable[[Any], None]) -> None:
        self._task = runtime.spawn(self._make(runtime, bind))
        self._task.add_done_callback(self._report)

    def _report(self, task: asyncio.Task[None]) -> None:
        closed = FailedPreconditionError("this iterator was closed before its factory returned")
        self._outcome.set_result(closed if task.cancelled() else task.exception())

    async def _make(self, runtime: Runtime, bind: Callable[[Any], None]) -> None:
        try:
            if inspect.iscoroutinefunction(self._factory):
                dataset = self._factory()
            else:
                dataset = await runtime.run_blocking(self._factory)
            if inspect.isawaitable(dataset):
                dataset = await dataset
        except BaseException as error:
            check_own(error)
            if (contained := contain(error)) is error:
                raise
            raise contained from error
        self._task = None  # binding drops the factory, and that must not cancel this task
        bind(dataset)

    def cancel(self) -> None:
        if self._home is not None and self._home.loop is not None and not self._home.is_gone:
            self._home.call(lambda: self._task and self._task.cancel())

    async def wait(self) -> None:
        """Return once the factory is not running."""
        if self._home is not None:
            await outcome_of(asyncio.wrap_future(self._outcome))
