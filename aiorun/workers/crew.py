"""The threads and queues behind `ThreadPool` and `BackgroundWorker`.

A crew has a fixed number of workers. A worker is a place to run jobs, and needs a thread to fill
it: one of the crew's own, one borrowed from an executor, or a caller that stands in for it. So
however jobs arrive, no more run at once than there are workers.

Jobs are taken without the lock. They are added, and workers go idle, only under it, which gives
the invariant: while a job is queued, either no worker is idle or one is awake to look for it.
"""

import asyncio
import atexit
import concurrent.futures
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from aiorun import tracing
from aiorun.errors import FailedPreconditionError, name_of
from aiorun.workers import thread_settings
from aiorun.workers.jobs import Job
from aiorun.workers.thread_settings import Setting

# A worker prefers the newest job it submitted itself, but not this many times in a row: a job
# that resubmits itself must not starve the rest.
_LONGEST_STREAK = 64
_EXIT_GRACE = 1.0  # seconds that the interpreter's exit waits for a job that nobody wants


class Worker:
    def __init__(self, index: int, name: str, settings: Sequence[Setting]) -> None:
        self.index = index
        self.name = name
        self.settings = settings
        self.queue: deque[Job] = deque()  # its owner takes from the right, thieves from the left
        self.partition = range(0)  # the workers it robs first
        self.streak = 0
        self.job: Job | None = None
        self.thread: threading.Thread | None = None
        self.alarm: threading.Lock | None = None  # set while its thread sleeps on it


class _Place(threading.local):
    worker: Worker | None = None


class Crew:
    def __init__(
        self,
        name: str,
        workers: list[Worker],
        executor: concurrent.futures.Executor | None = None,
        fifo: bool = False,
    ) -> None:
        self.name = name
        self.workers = workers
        self.closed = False
        self.cancelled = False  # closed, and the work that has not started is unwanted
        self.internal = False  # a runtime may need it in order to close
        self._executor = executor
        self._fifo = fifo  # a worker's own jobs wait their turn too
        self._reset()
        _crews.add(self)
        tracing.register(self)

    def loads(self) -> Iterator[tracing.Load]:
        if not self.stopped.done():
            size, queued = len(self.workers), sum(map(len, self._queues))
            yield tracing.Load("threads", self.name, size, size - len(self._idle), queued)

    def _reset(self) -> None:
        """Begin with no threads and no jobs: at first, and again in the child of a fork."""
        self._lock = threading.RLock()  # re-entrant, as a finalizer may submit or close at any time
        self._shared: deque[Job] = deque()
        self._queues = [self._shared, *(worker.queue for worker in self.workers)]
        self._idle = self.workers[::-1]  # a stack: the last to work has the warmest cache
        self.place = _Place()
        self.stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.stopped.set_running_or_notify_cancel()  # so that no waiter can cancel it
        for worker in self.workers:
            worker.queue.clear()
            worker.thread = worker.alarm = worker.job = None
        self._note_if_stopped()

    # Adding jobs

    def push(self, job: Job, hint: range | None = None) -> None:
        """Queue `job`, for one of the workers in `hint` if it comes from outside."""
        if tracing.listeners:
            tracing.emit("pool", "schedule", pool=self.name, task=id(job), fn=name_of(job.fn))
        me, chosen = self.place.worker, None
        with self._lock:
            if self.closed:
                raise self._closed_error()
            if me is not None and not self._fifo:
                me.queue.append(job)
            elif hint is None:
                self._shared.append(job)
            else:
                idle = [worker for worker in self._idle if worker.index in hint]
                chosen = idle[-1] if idle else self.workers[_random.choice(hint)]
                chosen.queue.appendleft(job)
            if self._idle:
                try:
                    self._wake(chosen if chosen and chosen in self._idle else self._idle[-1])
                except Exception:  # no thread to be had
                    if self.withdraw(job):
                        raise

    def withdraw(self, job: Job) -> bool:
        """Take `job` back, unless a worker has it already."""
        for queue in filter(None, reversed(self._queues)):
            with suppress(ValueError):
                queue.remove(job)
                return True
        return False

    def _closed_error(self) -> Exception:
        return FailedPreconditionError(f"{self.name!r} is shut down and takes no more work")

    def _wake(self, worker: Worker) -> None:
        self._idle.remove(worker)
        if worker.alarm is not None:
            alarm, worker.alarm = worker.alarm, None
            alarm.release()
            return
        try:
            if self._executor is None:
                serve = thread_settings.without_inherited(lambda: self._serve(worker))
                thread = threading.Thread(target=serve, name=worker.name, daemon=True)
                thread.start()
                worker.thread = thread
            else:
                loan = self._executor.submit(self._serve, worker)
                loan.add_done_callback(lambda _: self._lose(worker) if loan.cancelled() else None)
        except Exception:
            self._idle.insert(0, worker)
            raise

    def _lose(self, worker: Worker) -> None:
        """The executor was shut down before it lent `worker` a thread."""
        self.close(cancel=True)
        with self._lock:
            self._idle.append(worker)
        self._note_if_stopped()

    # Running jobs

    def _serve(self, worker: Worker) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        with self._acting_as(worker):
            while True:
                self._run_queued(worker)
                with self._lock:
                    if any(self._queues):
                        continue
                    self._idle.append(worker)
                    if self.closed or self._executor is not None:
                        break
                    worker.alarm = alarm
                alarm.acquire()
        self._note_if_stopped()

    def _run_queued(self, worker: Worker) -> None:
        while (job := self._take(worker)) is not None:
            worker.job = job
            start = time.monotonic() if tracing.listeners else None
            try:
                job.run()
                if start is not None:
                    tracing.emit("pool", self._label(job), start, pool=self.name, task=id(job))
            except BaseException as error:  # from a done-callback or a listener
                _report(error)
            worker.job = job = None

    def _label(self, job: Job) -> str:
        """Our own functions' names would mean nothing in a profile, so those take the pool's."""
        ours = str(getattr(job.fn, "__module__", "")).startswith("aiorun.")
        return self.name if ours else name_of(job.fn)

    def _take(self, worker: Worker) -> Job | None:
        while True:
            try:
                if worker.queue and worker.streak < _LONGEST_STREAK:
                    worker.streak += 1
                    return worker.queue.pop()
                worker.streak = 0
                if self._shared:
                    return self._shared.popleft()
                if not any(self._queues):
                    return None
                for index in (worker.index, *worker.partition, *range(len(self.workers))):
                    if queue := self.workers[index].queue:
                        return queue.popleft()
            except IndexError:  # another worker got there first
                pass

    @contextmanager
    def _acting_as(self, worker: Worker) -> Iterator[None]:
        with thread_settings.applied(worker.settings):
            self.place.worker = worker
            try:
                yield
            finally:
                self.place.worker = None

    @contextmanager
    def stand_in(self) -> Iterator[bool]:
        """Take an idle worker's place for the block, if need be. Yields whether we have one."""
        if self.place.worker is not None:
            yield True
            return
        with self._lock:
            if self.closed:
                raise self._closed_error()
            worker = self._idle.pop(0) if self._idle else None  # the coldest, or one not started
        if worker is None:
            yield False
            return
        try:
            worker.job = Job(self.stand_in, ())  # never run: it tells if the caller is abandoned
            with self._acting_as(worker):
                yield True
        finally:
            worker.job = None
            with self._lock:
                self._idle.insert(0, worker)
                if any(self._queues) or (self.closed and worker.alarm is not None):
                    self._wake(worker)
            self._note_if_stopped()

    # Stopping

    def close(self, cancel: bool = False) -> None:
        """Refuse new jobs, and let the threads end once the queued ones are run or cancelled."""
        dropped = []
        with self._lock:
            self.closed = True
            self.cancelled |= cancel
            for queue in self._queues if cancel else ():
                with suppress(IndexError):
                    while True:
                        dropped.append(queue.popleft())
            for worker in [worker for worker in self._idle if worker.alarm is not None]:
                self._wake(worker)
        for job in dropped:
            job.drop()
        self._note_if_stopped()

    def _note_if_stopped(self) -> None:
        with self._lock:
            stopped = self.closed and len(self._idle) == len(self.workers)
        if stopped:
            with suppress(concurrent.futures.InvalidStateError):
                self.stopped.set_result(None)

    def join(self) -> None:
        """Wait, after `close`, for the threads to end. A job cannot wait for itself."""
        if self.place.worker is None:
            self.stopped.result()
            for worker in self.workers:
                if worker.thread is not None:
                    worker.thread.join()

    async def ajoin(self) -> None:
        if self.place.worker is None:
            await asyncio.wrap_future(self.stopped)
            self.join()  # the threads have only to return

    def _finish(self) -> None:
        """At exit, run what is queued, unless every busy worker is stuck in an abandoned job."""
        self.close()
        _crews.discard(self)
        before = None
        while concurrent.futures.wait([self.stopped], _EXIT_GRACE / 2).not_done:
            with self._lock:
                jobs = [worker.job for worker in self.workers if worker not in self._idle]
            if jobs == before and all(job is not None and job.abandoned for job in jobs):
                self.close(cancel=True)
                return
            before = jobs


def _report(error: BaseException) -> None:
    thread = threading.current_thread()
    threading.excepthook(
        threading.ExceptHookArgs((type(error), error, error.__traceback__, thread))
    )


_random = random.Random()  # our own, so that a seeded program draws the same numbers
_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


def finish_users_work() -> None:
    """Run what the user's own pools have queued. That may need a runtime, so exit starts here."""
    for crew in list(_crews):
        if not crew.internal:
            crew._finish()


def _at_exit() -> None:
    # The runtimes' hook is registered later, so it has run, and what is left is mere clean-up.
    finish_users_work()
    crews = list(_crews)
    for crew in crews:
        crew.close()
    concurrent.futures.wait([crew.stopped for crew in crews], _EXIT_GRACE)


def _after_fork() -> None:
    for crew in list(_crews):
        crew._reset()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
