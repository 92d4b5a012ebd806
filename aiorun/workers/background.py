"""One thread that makes calls in order."""

import concurrent.futures
from collections.abc import Callable
from typing import Self, TypeVar, TypeVarTuple

from aiorun.workers.crew import Crew, Worker
from aiorun.workers.crew_owner import CrewOwner
from aiorun.workers.jobs import SubmittedJob, check_plain_function

T = TypeVar("T")
Args = TypeVarTuple("Args")


class BackgroundWorker(CrewOwner):
    """One thread, started on first use, behind an unbounded first-in, first-out queue.

    It suits objects that are bound to a thread, such as a SQLite connection, and blocking calls
    that must stay in order. Each call runs in a copy of its submitter's context. A worker that is
    dropped, or still open at exit, closes itself and runs what is queued.
    """

    def __init__(self, name: str = "aiorun-background") -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        super().__init__(Crew(name, [Worker(0, name, ())], fifo=True))

    def __repr__(self) -> str:
        return f"BackgroundWorker({self._crew.name!r})"

    def submit(self, fn: Callable[[*Args], T], /, *args: *Args) -> concurrent.futures.Future[T]:
        """Queue `fn(*args)` from any thread."""
        check_plain_function(fn)
        job = SubmittedJob(fn, args)
        self._crew.push(job)
        return job.future

    def close(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, run the queued ones unless `cancel_futures`, and end the thread.

        With `wait=False` it returns at once, and is safe in a finalizer.
        """
        self._crew.close(cancel_futures)
        if wait:
            self._crew.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
