"""The side of a process pool that needs no event loop: its queue, its workers and their fates.

Calls wait in one socket that all workers read, so a worker goes from one call to the next without
waiting for this process, and no call waits behind a slow one while a worker is free. All that
comes back, a worker's death included, arrives in order on a second socket, which one thread reads.
"""

import contextlib
import itertools
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from aiorun.errors import FailedPreconditionError, ResourceExhaustedError, WorkerCrashedError
from aiorun.workers import channels
from aiorun.workers.channels import Board, Channel
from aiorun.workers.parcels import Parcel
from aiorun.workers.shared_memory import memory_file
from aiorun.workers.shipping import Shipped

Outcome = tuple[int, Parcel] | Exception

# The worker imports aiorun from where this process did, and never imports `__main__`.
_BOOTSTRAP = """\
import sys
numbers, sys.path[:] = sys.argv[1].split(), sys.argv[2:]
del sys.argv[1:]
from aiorun.workers.process_main import main
main(*map(int, numbers))"""

_ONE_THREAD = {
    f"{library}_THREADS": "1"
    for library in ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "BLIS_NUM", "VECLIB_MAXIMUM")
}


class Call:
    """A request on its way. `report` hears that it STARTED, if it asked to, and how it ended."""

    __slots__ = ("cancelled", "number", "report", "request", "shipped", "slot")

    def __init__(self, shipped: Shipped, request: Parcel, report: Callable[[Outcome], None]):
        self.shipped = shipped
        self.request = request
        self.report = report
        self.number = 0
        self.slot: int | None = None
        self.cancelled = False


class _Worker:
    """A process, and the thread that starts it and waits for its end."""

    def __init__(self, index: int, command: list[str], shared: list[int], replies: Channel):
        self.index = index
        self.ready = False
        self.failure: Exception | None = None
        self.inbox, inbox = Channel.pair()
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False
        self._thread = threading.Thread(
            target=self._keep,
            args=(command, shared, [inbox], replies),
            name=f"aiorun-process-{index}",
            daemon=True,
        )
        self._thread.start()

    def _keep(
        self, arguments: list[str], shared: list[int], inbox: list[Channel], replies: Channel
    ) -> None:
        # Linux kills the worker when the thread that started it ends, so this one outlasts it.
        code = 1
        try:
            with inbox.pop() as end:
                descriptors = [*shared, end.fileno()]
                numbers = " ".join([*arguments, *map(str, descriptors)])
                flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
                self._process = subprocess.Popen(
                    [sys.executable, *flags, "-c", _BOOTSTRAP, numbers, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=os.environ | _ONE_THREAD,
                    start_new_session=True,  # out of reach of Ctrl-C, even while Python starts
                )
            if self._killed:
                self.kill()
            code = self._process.wait()
        except Exception as error:
            self.failure = error
        replies.post(channels.ENDED, self.index, code)

    def kill(self) -> None:
        """End the process, and any that it started."""
        self._killed = True
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def join(self) -> None:
        self._thread.join()


class Supervisor:
    """Runs calls on up to `size` workers. Any thread may use it; only `close` blocks."""

    def __init__(self, size: int, grace: float) -> None:
        self.owner = os.getpid()
        self._size = size
        self._grace = grace
        self._board = Board(memory_file(Board.size(size)), size)
        self._queue, self._queue_exit = Channel.pair()
        self._replies, self._replies_entry = Channel.pair()
        self._numbers = itertools.count(1)
        self._watched: weakref.WeakSet[Shipped] = weakref.WeakSet()

        self._lock = threading.RLock()  # garbage collection may cancel a call at any point
        self._workers: dict[int, _Worker] = {}
        self._backlog: deque[Call] = deque()  # waiting for a slot, or for room in the queue
        self._posted: dict[int, Call] = {}  # in the queue or with a worker
        self._free_slots = list(range(len(self._board.cancelled)))
        self._deadlines: deque[tuple[float, int]] = deque()  # when to kill a cancelled call
        self._wanted = 0  # the workers to keep up even with nothing to do
        self._closed = False

        self._thread = threading.Thread(target=self._serve, name="aiorun-processes", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> int:
        return sum(worker.ready for worker in list(self._workers.values()))

    def warm(self) -> None:
        with self._lock:
            self._wanted = self._size
            self._hire()

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._closed:
                raise closed_error()
            call.number = next(self._numbers)
            self._backlog.append(call)
            self._hire()
            self._post_backlog()

    def cancel(self, call: Call) -> None:
        with self._lock:
            call.cancelled = True
            if call.number in self._posted and call.slot is not None:
                self._board.cancelled[call.slot] = call.number
                self._deadlines.append((time.monotonic() + self._grace, call.number))
                self._replies_entry.post(channels.WAKE, wait=False)

    def close(self) -> None:
        """Fail the calls that are left, and wait until every worker has gone."""
        if os.getpid() != self.owner:  # the workers of a forked child's parent are not its own
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._fail_waiting(closed_error)
                for call in list(self._posted.values()):
                    self.cancel(call)
                    call.report(closed_error())
                for worker in self._workers.values():
                    self._queue.post(channels.STOP, wait=False)
                    if not worker.ready:
                        worker.kill()
                self._deadlines.append((time.monotonic() + self._grace, _EVERY_CALL))
                self._replies_entry.post(channels.WAKE, wait=False)
        if not threading.current_thread().name.startswith("aiorun-process"):
            self._thread.join()

    def _hire(self) -> None:
        needed = min(self._size, max(self._wanted, len(self._posted) + len(self._backlog)))
        while len(self._workers) < needed and not self._closed:
            index = min(set(range(self._size)) - self._workers.keys())
            self._board.taken[index][:] = bytes(channels.HEADER.size)
            self._board.stage[index] = channels.WAITING
            self._board.dismissed[index] = False
            arguments = [str(self.owner), str(index), str(self._size)]
            shared = [self._board.file.fd, self._queue_exit.fileno(), self._replies_entry.fileno()]
            try:
                self._workers[index] = _Worker(index, arguments, shared, self._replies_entry)
            except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
                self._give_up_hiring(f"could not be started: {error}", None)
                return

    def _give_up_hiring(self, reason: str, exit_code: int | None) -> None:
        """Leave the calls to the other workers, if there are any. The next call tries again."""
        self._wanted = 0
        if not self._workers:
            self._fail_waiting(lambda: _crash(f"a worker process {reason}", exit_code))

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

    def _retire(self, number: int) -> Call | None:
        call = self._posted.pop(number, None)
        if call is not None and call.slot is not None:
            self._free_slots.append(call.slot)
        return call

    def _fail_waiting(self, error: Callable[[], Exception]) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                if call := self._retire(self._queue_exit.take(wait=False)[1]):
                    call.report(error())
        while self._backlog:
            self._backlog.popleft().report(error())

    def _serve(self) -> None:
        replies = select.poll()
        replies.register(self._replies, select.POLLIN)
        while self._workers or not self._closed:
            if self._deadlines:
                remaining = self._deadlines[0][0] - time.monotonic()
                if remaining <= 0 or not replies.poll(remaining * 1000):
                    self._kill_for(self._deadlines.popleft()[1])
                    continue
            self._handle(*self._replies.take())

    def _handle(self, kind: int, index: int, number: int, parcel: Parcel | None) -> None:
        if kind in (channels.RETURNED, channels.RAISED):
            with self._lock:
                call = self._retire(number)
                self._post_backlog()
            if call is not None:
                call.report(_too_many_files() if parcel is None else (kind, parcel))
                call.request = Parcel()  # freeing a large one takes time, so do it here
            return
        with self._lock:
            if kind == channels.STARTED:
                self._posted[number].report((kind, Parcel()))
            elif kind == channels.WANT:
                self._supply(self._workers[index], number)
            elif kind == channels.READY:
                self._workers[index].ready = True
            elif kind == channels.ENDED:
                self._bury(self._workers.pop(index), number)

    def _supply(self, worker: _Worker, key: int) -> None:
        shipped = self._posted[self._board.call_of(worker.index)].shipped
        if shipped.key != key and shipped.setup is not None:
            shipped = shipped.setup
        if shipped not in self._watched:
            self._watched.add(shipped)
            weakref.finalize(shipped, _forget, self.owner, self._workers, key).atexit = False
        try:
            worker.inbox.post(channels.SHIPMENT, key, 0, shipped.parcel)
        except OSError:
            worker.kill()  # if it is not dead already, it would wait for ever

    def _kill_for(self, number: int) -> None:
        board = self._board
        with self._lock:
            for index, worker in self._workers.items():

                def busy(index: int = index) -> bool:
                    return board.stage[index] == channels.RUNNING and board.call_of(index) == number

                if number == _EVERY_CALL:
                    worker.kill()
                elif busy():
                    # Once dismissed it takes no other call, so look again and kill no bystander.
                    board.dismissed[index] = True
                    if busy():
                        worker.kill()

    def _bury(self, worker: _Worker, exit_code: int) -> None:
        worker.join()
        if self._closed:
            return
        if not worker.ready:
            if worker.failure is not None:
                self._give_up_hiring(f"could not be started: {worker.failure}", None)
            else:
                self._give_up_hiring(f"{_describe(exit_code)} while it started", exit_code)
            return
        if call := self._retire(self._board.call_of(worker.index)):
            if self._board.stage[worker.index] == channels.WAITING:
                self._backlog.appendleft(call)  # delivered to a worker that was already dying
            else:
                what = f"the worker process that ran {call.shipped.name} {_describe(exit_code)}"
                call.report(_crash(what, exit_code))
        self._wanted = max(self._wanted, len(self._workers) + 1)
        self._hire()
        self._post_backlog()


_EVERY_CALL = -1


def _forget(owner: int, workers: dict[int, _Worker], key: int) -> None:
    # Garbage collection calls this, on any thread and at any moment, so it takes no lock.
    for worker in list(workers.values()) if os.getpid() == owner else ():
        with contextlib.suppress(OSError):
            worker.inbox.post(channels.FORGET, key, wait=False)


def _describe(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = {number.value: number.name for number in signal.Signals}.get(-exit_code)
    hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
    return f"was killed by {name or f'signal {-exit_code}'}{hint}"


def _crash(message: str, exit_code: int | None) -> WorkerCrashedError:
    error = WorkerCrashedError(message)
    error.exit_code = exit_code
    return error


def _too_many_files() -> Exception:
    return ResourceExhaustedError("too many files are open to receive a result: raise `ulimit -n`")


def closed_error() -> Exception:
    return FailedPreconditionError("the process pool is closed")
