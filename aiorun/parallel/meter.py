"""Measures how calls on threads spend their time."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# The kernel adds up a process's CPU time once a tick, so a short call cannot be asked about it.
_SHORTEST_SPAN = 0.02
_LONGEST_GAP = 0.25


class Sample(NamedTuple):
    """One call on a thread. Times are seconds.

    Attributes:
        wall: From its start on the thread to its end.
        cpu: Time that its thread ran.
        delay: Time that its thread was ready to run, but the machine had no core for it.
        process_cores: The cores that this whole process has kept busy lately, or 0 if unknown.
        helper_cores: Those of them that ran threads which are not Python's, such as BLAS's.
        overlap: The mean number of such calls under way meanwhile, itself included.
        passed: How many times another such call started or ended meanwhile.
        sleeps: How many times its thread went to sleep, for the GIL or anything else.
        offered: How many such calls had been handed to threads, itself included. A short call
            that holds the GIL keeps the others from starting, so this can exceed `overlap`.
        items: How many elements it dealt with.
        calls: How many calls it stands for: itself, and those left unmeasured before it.
        gil: Whether there was a GIL. A free-threaded Python may bring it back for an extension.
    """

    wall: float
    cpu: float
    delay: float = 0.0
    process_cores: float = 0.0
    helper_cores: float = 0.0
    overlap: float = 1.0
    passed: int = 0
    sleeps: int = 0
    offered: int = 1
    items: int = 1
    calls: int = 1
    gil: bool = True


class Meter:
    """Runs the calls of one function, on any threads, and reports a `Sample` for some of them.

    It measures every call at first, then ever fewer, down to ten a second.
    """

    def __init__(self, report: Callable[[Sample], object]) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._running = 0
        self._call_seconds = 0.0  # the integral of `_running` over time
        self._changes = 0
        self._changed_at = 0.0
        self._measured = 0
        self._skipped = 0
        self._measure_at = 0.0
        self._usage: _Usage | None = None
        self._cores = (0.0, 0.0)

    def run(
        self, fn: Callable[..., T], args: tuple[Any, ...], offered: int = 1, items: int = 1
    ) -> T:
        """Return `fn(*args)`, called on this thread."""
        if time.perf_counter() < self._measure_at:
            self._skipped += 1
            self._count(+1)
            try:
                return fn(*args)
            finally:
                self._count(-1)
        self._measured += 1
        calls, self._skipped = self._skipped + 1, 0
        self._measure_at = time.perf_counter() + min(0.1, (self._measured - 16) * 0.001)
        if self._usage is None or time.perf_counter() - self._usage.at > _LONGEST_GAP:
            self._usage, self._cores = _Usage(), (0.0, self._cores[1])
        # Reading the delay lets go of the GIL, so it stays outside the timed part.
        delay, sleeps, cpu = _run_queue_delay(), _sleeps(), time.thread_time()
        start, call_seconds = self._count(+1)
        changes = self._changes
        try:
            return fn(*args)
        finally:
            passed, sleeps = self._changes - changes, _sleeps() - sleeps
            end, call_seconds_after = self._count(-1)
            wall, cpu = end - start, time.thread_time() - cpu
            if end - (before := self._usage).at > _SHORTEST_SPAN:
                self._usage = usage = _Usage()
                self._cores = usage.cores_since(before)
            if wall > 0:
                overlap = (call_seconds_after - call_seconds) / wall
                delay = _run_queue_delay() - delay
                counts = passed, sleeps, offered, items, calls
                self._report(Sample(wall, cpu, delay, *self._cores, overlap, *counts, has_gil()))

    def _count(self, change: int) -> tuple[float, float]:
        with self._lock:
            now = time.perf_counter()
            self._call_seconds += self._running * (now - self._changed_at)
            self._changed_at = now
            self._running += change
            self._changes += 1
            return now, self._call_seconds


class _Usage:
    """The CPU time so far of this process, and of each of its Python threads."""

    def __init__(self) -> None:
        self.at = time.perf_counter()
        self.threads: dict[int, float] = {}
        if sys.platform == "linux":
            for thread in threading.enumerate():
                # This is the clock that pthread_getcpuclockid gives, which may crash if the
                # thread has just ended.
                with contextlib.suppress(OSError):
                    if (task := thread.native_id) is not None:
                        self.threads[task] = time.clock_gettime(~task << 3 | 6)
        self.process = time.process_time()

    def cores_since(self, before: "_Usage") -> tuple[float, float]:
        """Return the cores used by the process, and by those of its threads that are not ours."""
        span, process = self.at - before.at, self.process - before.process
        ours = sum(cpu - before.threads.get(task, 0) for task, cpu in self.threads.items())
        return process / span, max(0, process - ours) / span if self.threads else 0


def busy_time() -> float:
    """Return the seconds that this thread has computed, or would have if it had had a core."""
    return time.thread_time() + _run_queue_delay()


def has_gil() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()


def _sleeps() -> int:
    """Return how often this thread has gone to sleep, or 0 where the system does not say."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _run_queue_delay() -> float:
    """Return the seconds this thread has waited for a core, or 0 where the system does not say."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return 0.0
    try:
        return int(os.read(descriptor, 128).split()[1]) * 1e-9
    finally:
        os.close(descriptor)
