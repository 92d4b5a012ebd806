"""One thread that makes calls in order."""

from aiorun.workers.crew import Crew, Worker
from aiorun.workers.crew_owner import CrewOwner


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

    def close(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, run the queued ones unless `cancel_futures`, and end the thread.

        With `wait=False` it returns at once, and is safe in a finalizer.
        """
        self.shutdown(wait, cancel_futures=cancel_futures)
