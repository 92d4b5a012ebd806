"""One thread that makes calls in order."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any, Self, TypeVar, TypeVarTuple

from aiorun.workers.crew import Crew, Worker
from aiorun.workers.jobs import AwaitedJob, SubmittedJob, check_plain_function

T = TypeVar("T")
Args = TypeVarTuple("Args")


class BackgroundWorker:
    """One thread, started on first use, behind an unbounded first-in, first-out queue.

    It suits objects that are bound to a thread, such as a SQLite connection, and blocking calls
    that must stay in order. Each call runs in a copy of its submitter's context. A worker that is
    dropped, or still open at exit, closes itself and runs what is queued.
    """

    def __init__(self, name: str = "aiorun-background") -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        self._crew = Crew(name, [Worker(0, name, ())])
        self._crew.close_with(self)

    def __repr__(self) -> str:
        return f"BackgroundWorker({self._crew.name!r})"

    def run(self, fn: Callable[[*Args], T], /, *args: *Args) -> asyncio.Future[T]:
        """Queue `fn(*args)` now, and return a future of the running loop to await.

        A cancelled call returns at once. If it was queued it never starts, and if it is running,
        `check_cancelled()` raises in it.
        """
        check_plain_function(fn)
        job = AwaitedJob(fn, args)
        self._crew.push(job, fifo=True)
        return job.future

    def submit(self, fn: Callable[[*Args], T], /, *args: *Args) -> concurrent.futures.Future[T]:
        """Queue `fn(*args)` from any thread."""
        check_plain_function(fn)
        job = SubmittedJob(fn, args)
        self._crew.push(job, fifo=True)
        return job.future

    def close(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, run the queued ones unless `cancel_futures`, and end the thread.

        With `wait=False` it returns at once, and is safe in a finalizer.
        """
        self._crew.close(cancel_futures)
        if wait:
            self._crew.join()

    async def aclose(self, *, cancel_futures: bool = False) -> None:
        """Close, and wait for the thread without blocking the loop."""
        self._crew.close(cancel_futures)
        await self._crew.ajoin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self.aclose()
