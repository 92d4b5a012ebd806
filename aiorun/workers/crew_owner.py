"""What `ThreadPool` and `BackgroundWorker` have in common."""

import asyncio
import concurrent.futures
import weakref
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, Self, TypeVar, TypeVarTuple

from aiorun.workers.crew import Crew
from aiorun.workers.jobs import AwaitedJob, SubmittedJob, check_plain_function

T = TypeVar("T")
P = ParamSpec("P")
Args = TypeVarTuple("Args")
Owner = TypeVar("Owner", bound="CrewOwner")


class CrewOwner(concurrent.futures.Executor):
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

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Queue `fn(*args, **kwargs)` from any thread."""
        check_plain_function(fn)
        job = SubmittedJob(partial(fn, **kwargs) if kwargs else fn, args)
        self._crew.push(job)
        return job.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new tasks, run the queued ones unless `cancel_futures`, and end the threads."""
        self._crew.close(cancel_futures)
        if wait:
            self._crew.join()

    async def aclose(self, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, run the queued ones unless `cancel_futures`, and await the threads."""
        self._crew.close(cancel_futures)
        await self._crew.ajoin()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def internal(owner: Owner) -> Owner:
    """Mark a pool as aiorun's own: at exit it stays open until the runtimes have closed."""
    owner._crew.internal = True
    return owner
