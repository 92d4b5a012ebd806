"""A work-stealing pool of threads for computation."""

import concurrent.futures
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from aiorun.arguments import check_count
from aiorun.errors import InvalidArgumentError
from aiorun.workers.crew import Crew, Worker
from aiorun.workers.crew_owner import CrewOwner
from aiorun.workers.jobs import SubmittedJob, check_plain_function
from aiorun.workers.team import Team
from aiorun.workers.thread_settings import Setting

B = TypeVar("B")
T = TypeVar("T")


class ThreadPool(CrewOwner):
    """Threads that start on demand and serve any number of event loops, or none.

    Submitting never blocks. A task runs in a copy of its submitter's context. Tasks from outside
    start in the order given; a worker runs the tasks that it submitted itself newest first, and
    idle workers steal the oldest.

    Args:
        threads: The most tasks that run at once.
        name: Threads are called `name-0`, `name-1` and so on.
        executor: A thread executor of your own to borrow threads from. It is never shut down.
        affinity: CPU numbers. Each thread is bound to one of them, in turn.
        numa_node: Bind every thread to the CPUs of this NUMA node.
        flush_denormals: Treat denormal floats as zero, and round to nearest, in every task. BLAS
            is held to one thread, in the whole process, until the pool has shut down.
    """

    def __init__(
        self,
        threads: int,
        name: str = "aiorun-pool",
        *,
        executor: concurrent.futures.Executor | None = None,
        affinity: Iterable[int] | None = None,
        numa_node: int | None = None,
        flush_denormals: bool = False,
    ) -> None:
        threads = check_count("threads", threads)
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if executor is not None:
            _check_executor(executor)
        settings: list[list[Setting]] = [[] for _ in range(threads)]
        if affinity is not None or numa_node is not None:
            from aiorun.workers.affinity import bindings

            settings = [[binding] for binding in bindings(threads, affinity, numa_node)]
        if flush_denormals:
            from aiorun.workers import float_mode
            from aiorun.workers.blas import limit_blas

            flush = float_mode.flush_denormals()
            settings = [[*others, flush] for others in settings]
        workers = [Worker(index, f"{name}-{index}", settings[index]) for index in range(threads)]
        super().__init__(Crew(name, workers, executor))
        if flush_denormals:
            # BLAS's own threads keep their mode, and would leave part of a product unflushed.
            release = limit_blas(1)
            self._crew.stopped.add_done_callback(lambda _: release())

    def __repr__(self) -> str:
        return f"ThreadPool({self.num_threads}, name={self.name!r})"

    @property
    def name(self) -> str:
        """The prefix of the threads' names."""
        return self._crew.name

    @property
    def num_threads(self) -> int:
        """The most tasks that run at once."""
        return len(self._crew.workers)

    def current_thread_id(self) -> int:
        """Return 0 to `num_threads - 1` in a task of this pool, and -1 anywhere else."""
        worker = self._crew.place.worker
        return -1 if worker is None else worker.index

    def schedule_with_hint(
        self, fn: Callable[[], T], start: int, limit: int
    ) -> concurrent.futures.Future[T]:
        """Queue `fn()` for one of the threads `start` to `limit - 1`.

        Another thread may steal it rather than stay idle. From a task of this pool, the hint is
        ignored.
        """
        check_plain_function(fn)
        job = SubmittedJob(fn, ())
        self._crew.push(job, hint=self._thread_range(start, limit))
        return job.future

    def set_steal_partitions(self, partitions: Sequence[tuple[int, int]]) -> None:
        """Give each thread a `(start, limit)` range of threads to steal from before any other."""
        if len(partitions) != self.num_threads:
            raise InvalidArgumentError(
                f"give one (start, limit) pair for each of the {self.num_threads} threads, "
                f"not {len(partitions)}"
            )
        ranges = [self._thread_range(start, limit) for start, limit in partitions]
        for worker, partition in zip(self._crew.workers, ranges, strict=True):
            worker.partition = partition

    def _thread_range(self, start: int, limit: int) -> range:
        if not check_count("start", start, 0) < check_count("limit", limit) <= self.num_threads:
            raise InvalidArgumentError(
                f"a range of threads needs start < limit <= {self.num_threads}, "
                f"not ({start}, {limit})"
            )
        return range(start, limit)

    def run_blocks(
        self, fn: Callable[[B, int], T], blocks: Iterable[B], limit: int | None = None
    ) -> list[T]:
        """Call `fn(block, worker_id)` for each block, `limit` at once, and wait for the results.

        The caller takes blocks too, in a worker's place, so calls nest without deadlock and the
        pool's size bounds them all together. `worker_id` is below `limit` and `num_threads`, and
        no two running blocks of a call share one. The error of the earliest failed block is
        raised. An error, a cancellation or `shutdown(cancel_futures=True)` stops later blocks, and
        none is running on return.
        """
        check_plain_function(fn)
        limit = self.num_threads if limit is None else check_count("limit", limit)
        return Team(self._crew, fn, blocks, limit).run()


def _check_executor(executor: object) -> None:
    if not isinstance(executor, concurrent.futures.Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    if isinstance(executor, concurrent.futures.ProcessPoolExecutor):
        raise TypeError('executor must run on threads: for processes, use on="process"')
