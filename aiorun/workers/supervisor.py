"""The side of a process pool that needs no event loop: its queue, its workers and their fates.

Calls wait in one socket that all workers read, so a worker goes from one call to the next without
waiting for this process, and no call waits behind a slow one while a worker is free. Results
come back on a second socket, which the callers' loops read themselves to spare a thread switch. The
rest (a worker's start, its death, its request for a function) is for the supervisor's own thread.
"""

import contextlib
import functools
import itertools
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from aiorun.errors import FailedPreconditionError, ResourceExhaustedError, WorkerCrashedError, fatal
from aiorun.workers import channels, role
from aiorun.workers.channels import Board, Channel
from aiorun.workers.children import Child, describe_exit
from aiorun.workers.parcels import Parcel
from aiorun.workers.shared_memory import File, memory_file
from aiorun.workers.shipping import Shipped

Outcome = tuple[int, Parcel] | Exception

_EVERY_CALL = -1


class Call:
    """A request on its way. `report` hears that it STARTED, if it asked to, and how it ended."""

    __slots__ = ("cancelled", "number", "report", "request", "resent", "shipped", "slot", "worker")

    def __init__(
        self, shipped: Shipped, request: Parcel, report: Callable[[Outcome], None], resent: bool
    ) -> None:
        self.shipped = shipped
        self.request = request
        self.report = report
        self.resent = resent
        self.number = 0
        self.slot: int | None = None
        self.worker: Child | None = None  # the one that answered
        self.cancelled = False

    def cut_short(self) -> WorkerCrashedError:
        """Return the error for a result that stopped halfway. Blocks until its worker has gone."""
        assert self.worker is not None
        self.worker.kill()  # in case it lives on without its end of the stream
        self.worker.join()
        return _crash_during(self, self.worker.exit_code, " while it sent its result")


class Supervisor:
    """Runs calls on up to `size` workers. Any thread may use it; only `close` blocks."""

    def __init__(self, size: int, grace: float) -> None:
        self.owner = os.getpid()
        self._size = size
        self._grace = grace
        self._board = Board(memory_file(Board.size(size)), size)
        self._queue, self._queue_exit = Channel.pair()
        self._events, self._events_entry = Channel.pair()
        self.results, self._results_entry = Channel.pair()
        self._numbers = itertools.count(1)
        self._watched: weakref.WeakSet[Shipped] = weakref.WeakSet()

        self._lock = threading.RLock()  # garbage collection may cancel a call at any point
        self._workers: dict[int, Child] = {}
        self._backlog: deque[Call] = deque()  # waiting for a slot, or for room in the queue
        self._posted: dict[int, Call] = {}  # in the queue or with a worker
        self._free_slots = list(range(len(self._board.cancelled)))
        self._deadlines: deque[tuple[float, int]] = deque()  # when to kill a cancelled call
        self._spent: list[File] = []
        self._wanted = 0  # the workers to keep up even with nothing to do
        self._false_starts = 0  # workers in a row that died before they were ready
        self._closed = False
        self._evict = functools.partial(_forget, self.owner, self._workers)
        role.evictors.append(self._evict)

        self._thread = threading.Thread(target=self._serve, name="aiorun-processes", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> int:
        return sum(worker.ready for worker in list(self._workers.values()))

    @property
    def busy(self) -> int:
        return sum(self._board.stage[index] != channels.WAITING for index in list(self._workers))

    def warm(self) -> None:
        with self._lock:
            self._wanted = self._size
            self._hire()

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._closed:
                raise _closed_error()
            call.number = next(self._numbers)
            self._backlog.append(call)
            self._hire()
            self._post_backlog()

    def cancel(self, call: Call) -> bool:
        """Return whether the call is yet to report its end, since a worker may have it."""
        with self._lock:
            call.cancelled = True
            if call.request.stream is not None:
                call.request.stream.abort()
            if call.number not in self._posted or call.slot is None:
                return False
            self._board.cancelled[call.slot] = call.number
            self._deadlines.append((time.monotonic() + self._grace, call.number))
            self._events_entry.post(channels.WAKE, wait=False)
            return True

    def collect(self) -> bool:
        """Report the next message on `results` to its call. Return False if there is none."""
        with self._lock:
            try:
                kind, index, number, parcel = self.results.take(wait=False)
            except BlockingIOError:  # another loop was quicker
                return False
            call = self._posted.get(number) if kind == channels.STARTED else self._retire(number)
            self._post_backlog()
            if call is not None and not call.cancelled:
                call.worker = self._workers.get(index)
                call.report(_too_many_files() if parcel is None else (kind, parcel))
            elif call is not None and kind != channels.STARTED:
                self._discard(parcel or channels.EMPTY)
                call.report(_closed_error())  # only a caller that `close` cancelled still waits
            return True

    def close(self, *, wait: bool) -> None:
        """Fail the calls that are left and stop the workers, by force after the grace period."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for call in (*self._posted.values(), *self._backlog):
                    self.cancel(call)
                self._fail_waiting(_closed_error)
                for call in list(self._posted.values()):
                    call.report(_closed_error())
                for worker in self._workers.values():
                    self._queue.post(channels.STOP, wait=False)
                    if not worker.ready:
                        worker.kill()
                self._deadlines.append((time.monotonic() + self._grace, _EVERY_CALL))
                self._events_entry.post(channels.WAKE, wait=False)
        if wait:
            self._thread.join()

    def _hire(self) -> None:
        needed = min(self._size, max(self._wanted, len(self._posted) + len(self._backlog)))
        while len(self._workers) < needed and not self._closed:
            index = min(set(range(self._size)) - self._workers.keys())
            self._board.reset(index)
            arguments = [str(self.owner), str(index), str(self._size)]
            ends = self._queue_exit, self._results_entry, self._events_entry
            shared = [self._board.file.fd, *(end.fileno() for end in ends)]
            try:
                self._workers[index] = Child(index, arguments, shared, self._events_entry)
            except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
                if not self._workers:
                    self._give_up_hiring(f"could not be started: {error}", None)
                return

    def _give_up_hiring(self, reason: str, exit_code: int | None) -> None:
        """Leave the calls to the other workers, if there are any. The next call tries again."""
        self._wanted = 0
        if not self.ready:
            self._fail_waiting(lambda: fatal(_crash(f"a worker process {reason}", exit_code)))

    def _post_backlog(self) -> None:
        while self._backlog and self._free_slots:
            call, slot = self._backlog[0], self._free_slots[-1]
            if not call.cancelled:
                try:
                    if not self._queue.post(
                        channels.CALL, call.number, slot, call.request, wait=False
                    ):
                        return  # the queue is full, so a reply is due and will bring us back
                except OSError as error:
                    call.report(error)
                else:
                    call.slot = self._free_slots.pop()
                    self._posted[call.number] = call
            self._backlog.popleft()

    def _retire(self, number: int, *, requeue: bool = False) -> Call | None:
        call = self._posted.pop(number, None)
        if call is not None and call.slot is not None:
            self._free_slots.append(call.slot)
            if not requeue:
                self._discard(call.request)
        return call

    def _discard(self, parcel: Parcel) -> None:
        """Leave a parcel's files for the supervisor's thread, since large ones are slow to free."""
        if parcel.files:
            self._spent += parcel.files
            parcel.files.clear()
            self._events_entry.post(channels.WAKE, wait=False)

    def _collect_all(self) -> None:
        while self.collect():
            pass

    def _fail_waiting(self, error: Callable[[], Exception]) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                if call := self._retire(self._queue_exit.take(wait=False)[1]):
                    call.report(error())
        while self._backlog:
            self._backlog.popleft().report(error())

    def _serve(self) -> None:
        events = select.poll()
        events.register(self._events, select.POLLIN)
        while self._workers or not self._closed:
            if self._deadlines:
                remaining = self._deadlines[0][0] - time.monotonic()
                if remaining <= 0 or not events.poll(remaining * 1000):
                    self._kill_for(self._deadlines.popleft()[1])
                    continue
            self._handle(*self._events.take())
        role.evictors.remove(self._evict)
        with self._lock:
            self._posted.clear()  # `close` has failed them, and their errors may outlive the pool

    def _handle(self, kind: int, index: int, number: int, _: Parcel | None) -> None:
        self._spent.clear()
        with self._lock:
            if kind == channels.WANT:
                self._supply(self._workers[index], number)
            elif kind == channels.READY:
                self._workers[index].ready = True
                self._false_starts = 0
            elif kind == channels.ENDED:
                self._collect_all()  # it may have finished its call before it died
                self._bury(self._workers.pop(index), number)

    def _supply(self, worker: Child, key: int) -> None:
        shipped = self._posted[self._board.call_of(worker.index)].shipped
        if shipped.key != key and shipped.setup is not None:
            shipped = shipped.setup
        if shipped not in self._watched:
            self._watched.add(shipped)
            weakref.finalize(shipped, self._evict, key).atexit = False
        try:
            worker.inbox.post(channels.SHIPMENT, key, 0, shipped.parcel)
        except OSError:
            worker.kill()  # if it is not dead already, it would wait for ever

    def _kill_for(self, number: int) -> None:
        with self._lock:
            self._collect_all()  # the caller's loop may be gone
            if number in self._posted:  # queued or in its setup: its end must not go unread
                self._deadlines.append((time.monotonic() + self._grace, number))
            for index, worker in self._workers.items():
                if number == _EVERY_CALL:
                    worker.kill()
                elif self._board.is_running(index, number):
                    # Once dismissed it takes no other call, so look again and kill no bystander.
                    self._board.dismissed[index] = True
                    if self._board.is_running(index, number):
                        worker.kill()

    def _bury(self, worker: Child, exit_code: int) -> None:
        worker.join()
        if self._closed:
            return
        if not worker.ready:
            self._false_starts += 1
            if self._false_starts <= self._size:  # it may have been bad luck
                self._hire()
            elif worker.failure is not None:
                self._give_up_hiring(f"could not be started: {worker.failure}", None)
            else:
                self._give_up_hiring(f"{describe_exit(exit_code)} while it started", exit_code)
            return
        stage = self._board.stage[worker.index]
        untouched = stage == channels.WAITING
        if call := self._retire(self._board.call_of(worker.index), requeue=untouched):
            if untouched and not call.cancelled:  # the worker was dying when it took the call
                self._backlog.appendleft(call)
            elif stage == channels.LOADING and not (call.resent or call.cancelled):
                call.report((channels.RESEND, channels.EMPTY))  # it may have been bad luck
            elif stage == channels.LOADING:
                call.report(fatal(_crash_during(call, exit_code, " while it loaded that function")))
            elif stage == channels.SETTING_UP:
                call.report(fatal(_crash_during(call, exit_code, " during its setup")))
            else:
                call.report(_crash_during(call, exit_code))
        self._wanted = max(self._wanted, len(self._workers) + 1)
        self._hire()
        self._post_backlog()


def _forget(owner: int, workers: dict[int, Child], key: int) -> None:
    # Garbage collection calls this, on any thread and at any moment, so it takes no lock.
    for worker in list(workers.values()) if os.getpid() == owner else ():
        with contextlib.suppress(OSError):
            worker.inbox.post(channels.FORGET, key, wait=False)


def _crash(message: str, exit_code: int | None) -> WorkerCrashedError:
    error = WorkerCrashedError(message)
    error.exit_code = exit_code
    return error


def _crash_during(call: Call, exit_code: int, when: str = "") -> WorkerCrashedError:
    fate = describe_exit(exit_code)
    return _crash(f"the worker process that ran {call.shipped.name} {fate}{when}", exit_code)


def _too_many_files() -> Exception:
    return ResourceExhaustedError("too many files are open to receive a result: raise `ulimit -n`")


def _closed_error() -> Exception:
    return fatal(FailedPreconditionError("the process pool is closed"))
