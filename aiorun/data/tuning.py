"""Chooses a map's chunk size, concurrency and device from its measurements."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from aiorun.config import POOLS, Auto, Device
from aiorun.data.chunk import CHUNK_BYTES, MAX_CHUNK
from aiorun.data.concurrency import FIRST_LIMIT, Controller
from aiorun.data.steps import Step
from aiorun.functions.usage import Usage
from aiorun.parallel.placement import Workload
from aiorun.runtime import Runtime

MOST_COROUTINES = 512  # under way in one stage, unless the user gives a number
_SHARE_OF_THREADS = 0.8  # of the runtime's blocking threads: the other stages need some too

# Seconds of work in a chunk. One that holds the GIL keeps the loop waiting for that long.
_CHUNK_SECONDS = 0.002
_GIL_FREE_CHUNK_SECONDS = 0.02
_POOL_CHUNK_SECONDS = {"process": 0.025, "cluster": 0.2}
_LONGEST_TRIAL = 0.1  # for a chunk that is stretched to see whether it can be vectorised

# Seconds for each element. Below the first, handing chunks to tasks costs more than it gains.
_CHEAP = 3e-6
_COSTLY = 6e-6


@dataclass
class Lessons:
    """What a runtime has learnt about one map. Each pass starts where the last one left off."""

    usage: Usage
    codes: list[object]  # of its functions
    cheap_codes: weakref.WeakSet[object]  # the runtime's: a service builds each pipeline anew
    cheap: bool
    size: int = 1
    limit: int = FIRST_LIMIT
    elements: int = 0
    bytes_per_element: float = 0.0
    moved: bool = False  # it has run in the worker processes, which have loaded its modules

    @staticmethod
    def anew(runtime: Runtime, steps: Sequence[Step]) -> "Lessons":
        codes = [step.code for step in steps]
        cheap_codes = runtime.state_of(Lessons, lambda _: weakref.WeakSet[object]())
        return Lessons(
            Usage(runtime), codes, cheap_codes, all(map(cheap_codes.__contains__, codes))
        )

    def conclude(self, cheap: bool) -> None:
        if cheap != self.cheap:
            self.cheap = cheap
            for code in self.codes:
                (self.cheap_codes.add if cheap else self.cheap_codes.discard)(code)


class Tuner:
    """One running map's settings, kept up to date by `record`.

    Args:
        expected: A guess at how many elements it will be given, or `math.inf` if there is none.

    Attributes:
        device: Where the next chunk should run.
        size: How many elements it should hold.
        limit: How many chunks may run at once.
        spread: Whether to overlap chunks at all. If not, they run in their consumer's pull.
        controller: What sets `limit`, while the calls mostly wait.
    """

    def __init__(
        self,
        runtime: Runtime,
        lessons: Lessons,
        on: Device,
        concurrency: int | Auto | None,
        pure: bool,
        expected: float,
    ) -> None:
        self.lessons = lessons
        self.placement = lessons.usage.placement
        self.device: Device = "thread" if on == "auto" else on
        self.automatic = isinstance(concurrency, Auto)
        self.awaits = False
        self.size = lessons.size
        self.limit = concurrency if isinstance(concurrency, int) else 1
        self.spread = concurrency is not None
        self.controller: Controller | None = None
        self.elements = 0
        self.busy_seconds = 0.0
        self._runtime = runtime
        self._overlaps = concurrency is not None
        self._pure = pure
        self._expected = expected
        self._earlier = lessons.elements
        self._single = False
        self._chunk_bytes = min(CHUNK_BYTES, runtime.memory_budget // 16)
        self._costly_chunks = 0
        if on in POOLS and not pure:  # a crash must harm no other element
            self.go_one_by_one()
        self._settle()

    def go_one_by_one(self) -> None:
        self._single, self.size = True, 1

    def overlap_coroutines(self) -> None:
        """Take note that each call gives a coroutine, which holds no thread while it waits."""
        if not self.awaits:
            self.awaits, self.controller = True, None
            self.go_one_by_one()
            self._settle()

    def use(self, device: Device) -> None:
        self.device = device
        self._settle()

    def record(self, count: int, seconds: float, nbytes: int, least: int = 1) -> None:
        """Take in one chunk's element count, time and output size.

        `least` is the size from which a chunk might be vectorised, if that is yet to be tried.
        """
        lessons = self.lessons
        self.elements += count
        self.busy_seconds += seconds
        lessons.elements += count
        lessons.bytes_per_element = nbytes / count
        # The time of a short leftover is mostly overhead, and says little.
        telling = 2 * count >= self.size or seconds > _CHUNK_SECONDS or nbytes > self._chunk_bytes
        if telling and not self._single:
            self._resize(seconds / count or 1e-9, least)
        if telling and self.automatic and not self.awaits:
            self._weigh(count, seconds)
            self._settle()

    def _resize(self, seconds_each: float, least: int) -> None:
        lessons = self.lessons
        most_bytes = self._chunk_bytes
        if self.device in POOLS:
            size = _POOL_CHUNK_SECONDS[self.device] / seconds_each
        elif self._overlaps and self.placement.workload is Workload.SCALES:
            # A core stands idle between two chunks, while the loop hands over the next.
            size = _GIL_FREE_CHUNK_SECONDS / seconds_each
            most_bytes = max(most_bytes, min(4 * CHUNK_BYTES, self._runtime.memory_budget // 64))
        else:
            size = _CHUNK_SECONDS / seconds_each
        size = min(size, 4 * self.size, MAX_CHUNK)
        if least * seconds_each < _LONGEST_TRIAL:
            size = max(size, least)
        size = min(size, most_bytes / (lessons.bytes_per_element or 1))
        if self._overlaps and not self._pure:
            # Calls within a chunk cannot overlap, so be slow to believe that they never wait.
            size = min(size, lessons.elements / (16 * self.limit))
        lessons.size = max(1, int(size))
        if self.spread and (left := self._expected - self.elements) > 0:
            # Shorter chunks near the end, so that the workers finish together.
            size = min(size, max(left / (2 * self.limit), _CHUNK_SECONDS / seconds_each))
        self.size = max(1, int(size))

    def _weigh(self, count: int, seconds: float) -> None:
        """Decide whether the calls are too cheap to spread. One slow chunk may be a stall."""
        costly = seconds > _COSTLY * count and seconds > _CHUNK_SECONDS / 2
        self._costly_chunks = self._costly_chunks + 1 if costly else 0
        if self._costly_chunks > (2 if self.lessons.elements > count else 0):
            self.lessons.conclude(cheap=False)
        elif seconds < _CHEAP * count or (count < FIRST_LIMIT and seconds < 10 * _CHEAP * count):
            self.lessons.conclude(cheap=True)

    def _settle(self) -> None:
        """Set what follows from the device and the kind of work."""
        if not self.automatic:
            return
        runtime, workload = self._runtime, self.placement.workload
        on_threads = self.device == "thread" and not self.awaits
        self.spread = not (self._pure and on_threads and self.lessons.cheap)
        if self.device not in POOLS and (not on_threads or workload is Workload.WAITS):
            threads = math.ceil(_SHARE_OF_THREADS * runtime.blocking_threads)
            cap = threads if on_threads else MOST_COROUTINES
            self.controller = self.controller or Controller(cap, self.lessons.limit)
            self.limit = self.controller.limit
            return
        self.controller = None
        if self.device == "process":
            self.limit = 2 * runtime.process_count  # so that each worker has its next chunk at hand
        elif self.device == "cluster":
            self.limit = 3 * runtime.pool("cluster").size  # and one more on its way
        elif workload is Workload.HOLDS_GIL:
            self.limit = min(2, runtime.inter_op_threads)  # the second shows if that changes
        elif workload is Workload.UNKNOWN:  # its gate lets few in, until it sees them sleep
            self.limit = max(runtime.inter_op_threads, 2 if self._pure else FIRST_LIMIT)
        else:
            self.limit = runtime.inter_op_threads

    def follow(self, controller: Controller) -> None:
        """Adopt the limit that `controller` has just set."""
        if controller is self.controller:
            self.limit, self.lessons.limit = controller.limit, controller.settled

    def wants_processes(self) -> bool:
        """Whether the calls hold the GIL, and enough of them are left to repay the move."""
        left = self._expected - self.elements
        # A dataset that has been run before will probably be run as often again.
        remaining = left + self._earlier if 0 <= left < math.inf else None
        return self.placement.choose(remaining, warm=self._runtime.processes_are_warm) == "process"
