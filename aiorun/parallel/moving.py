"""Moves a pure loop from threads to processes, once its blocks are seen to hold the GIL."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from aiorun.errors import name_of
from aiorun.parallel.blocks import Block
from aiorun.parallel.placement import Placement, Workload
from aiorun.parallel.process_blocks import ProcessCaller
from aiorun.runtime import Runtime

T = TypeVar("T")

_LONG = 0.02  # seconds: a shorter loop would not repay the proof, the measurements and the trips
_MOST_PROBES = 6  # for each thread


class History:
    """The last loop over one function: enough to spare the short ones any further cost."""

    total = 0
    seconds = 0.0

    def may_be_long(self, total: int, nanoseconds_each: float | None) -> bool:
        if nanoseconds_each is not None:
            return total * nanoseconds_each > _LONG * 1e9
        return total * self.seconds > _LONG * self.total if self.total else total > 1


class Mover(Generic[T]):
    """Runs the blocks of one loop, each where those before it suggest.

    A thread that waits for a process keeps its place in the CPU budget, which that process uses.

    Attributes:
        decided: Whether enough has been measured for the remaining blocks to be full-sized.
    """

    def __init__(self, runtime: Runtime, body: Callable[[Block, int], T], total: int) -> None:
        self.decided = False
        self._runtime = runtime
        self._body = body
        self._total = total
        self._threads = runtime.intra_op_threads
        self._placement = Placement(self._threads, runtime.process_count)
        self._lock = threading.Lock()
        self._caller: ProcessCaller[T] | None = None
        self._members: set[int] = set()

    def __call__(self, block: Block, member: int) -> T:
        placement = self._placement
        if placement.device == "thread":
            return self._on_thread(block, member)
        try:
            return self._in_process(block, member)
        except Exception as error:
            failure = f"in a process it raised {error!r}"
        # Running it again gives the error that it would give without the move, if there is one.
        result = self._body(block, member)
        placement.keep_on_threads(failure)
        self._report()
        return result

    def _on_thread(self, block: Block, member: int) -> T:
        placement, units = self._placement, block.stop - block.start
        self._members.add(member)
        began = time.perf_counter()
        result = placement.meter.run(self._body, (block, member), len(self._members), units)
        left = self._total - block.stop
        if (
            (time.perf_counter() - began) * left < _LONG * units
            or placement.choose(left, warm=self._runtime.processes_are_warm) == "process"
            or placement.workload is Workload.SCALES
            or block.number >= _MOST_PROBES * self._threads
        ):
            self.decided = True
        return result

    def _in_process(self, block: Block, member: int) -> T:
        with self._lock:
            if self._caller is None:
                self._runtime.processes.warm()
                self._caller = ProcessCaller(self._runtime, self._body, "process", pure=True)
                self._report()
        began = time.perf_counter()
        result = self._caller(block, member)
        self._placement.record_trip(time.perf_counter() - began, block.stop - block.start)
        return result

    def _report(self) -> None:
        what = f"parallel_for({name_of(self._body)})"
        self._runtime.report_placement(what, self._placement.device, self._placement.reason)
