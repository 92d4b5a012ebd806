"""What `ThreadPool` and `BackgroundWorker` both offer to an event loop."""

import asyncio
import weakref
from collections.abc import Callable
from typing import Self, TypeVar, TypeVarTuple

from aiorun.workers.crew import Crew
from aiorun.workers.jobs import AwaitedJob, check_plain_function

T = TypeVar("T")
Args = TypeVarTuple("Args")


class CrewOwner:
    """Closes its crew when it is collected: the threads refer to the crew, never to its owner."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        weakref.finalize(self, crew.close).atexit = False

    def run(self, fn: Callable[[*Args], T], /, *args: *Args) -> asyncio.Future[T]:
        """Queue `fn(*args)` now, and return a future of the running loop to await.

        A cancelled call returns at once. If it was queued it never starts, and if it is running,
        `check_cancelled()` raises in it.
        """
        check_plain_function(fn)
        job = AwaitedJob(fn, args)
        self._crew.push(job)
        return job.future

    async def aclose(self, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, run the queued ones unless `cancel_futures`, and await the threads."""
        self._crew.close(cancel_futures)
        await self._crew.ajoin()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
