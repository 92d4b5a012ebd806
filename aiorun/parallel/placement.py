"""Decides from measurements whether a function's calls belong on threads or in processes.

Two questions are put to each `Sample`, and recent samples vote.

*Does it wait or compute?* A call that is ready to run for most of its time computes. That can be
told only while few calls overlap: forty that queue for the GIL look just like forty that mostly
wait for a server.

*Does it hold the GIL?* Calls that compute, are offered two threads or more, and still keep only
one core busy between them, do.

Other programs can hide cores but cannot lend any. So time spent ready but without a core counts
as computing, and a few votes for scaling outweigh many for the GIL.
"""

import enum
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from aiorun.parallel.meter import Meter, Sample

START_SECONDS = 0.3  # to start worker processes and import NumPy in them
TRIP_SECONDS = 0.0004  # added to each call by the way to a process and back

_VOTERS = 24
_VOTES_TO_MOVE = 3
_VOTES_TO_WAIT = 3
_SECONDS_TO_WAIT = 0.03
_TRIPS_TO_JUDGE = 12
_LEAST_SAVING = 0.2  # the part of the time that processes must promise to save


class Workload(enum.Enum):
    """What a function's calls spend their time on."""

    UNKNOWN = "has not been measured"
    WAITS = "mostly waits"
    COMPUTES = "is CPU-bound, and its calls have not overlapped"
    SCALES = "is CPU-bound and scales on threads"
    HOLDS_GIL = "is CPU-bound and holds the GIL"

    @property
    def cpu_bound(self) -> bool:
        return self not in (Workload.UNKNOWN, Workload.WAITS)


class _Vote(NamedTuple):
    workload: Workload
    sample: Sample


class Placement:
    """The verdict on one function, kept up to date by `record` from any thread.

    A driver runs its calls through `meter.run`, on threads, and asks `choose` where the next
    should go. While `workload` is UNKNOWN it should offer two threads: more blur the
    measurement, and one cannot show the GIL.

    Args:
        cpus: The cores that threads may use.
        processes: The worker processes that calls could move to.
        clock: Returns the time in seconds.

    Attributes:
        workload: What the calls spend their time on.
        cpu_per_call: The typical call's CPU seconds on its own thread.
        cpu_per_item: The same for one element.
        cores_per_call: The cores that a computing call keeps busy: more than 1 through BLAS.
        device: The last answer of `choose`.
    """

    def __init__(
        self, cpus: int, processes: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.meter = Meter(self.record)
        self.workload = Workload.UNKNOWN
        self.cpu_per_call = 0.0
        self.cpu_per_item = 0.0
        self.cores_per_call = 1.0
        self.device: Literal["thread", "process"] = "thread"
        self._cpus = cpus
        self._processes = min(processes, cpus)
        self._clock = clock
        self._lock = threading.Lock()
        self._votes: deque[_Vote] = deque(maxlen=_VOTERS)
        self._gil_votes = 0
        self._recheck_at = 0.0
        self._cpu_so_far = 0.0
        self._seconds_per_item = 0.0  # on threads, by the clock: a busy machine slows them too
        self._trips: deque[float] = deque(maxlen=_TRIPS_TO_JUDGE)
        self._kept_because: str | None = None

    @property
    def reason(self) -> str:
        """The verdict, as the rest of a sentence that starts with the function's name."""
        kept = self._kept_because if self.workload is Workload.HOLDS_GIL else None
        return self.workload.value + (f", but {kept}" if kept else "")

    def record(self, sample: Sample) -> None:
        """Take in the measurements of one call on a thread."""
        with self._lock:
            now = self._clock()
            self._cpu_so_far += sample.cpu * sample.calls
            workload = self._judge(sample)
            if workload is not Workload.UNKNOWN:
                self._recheck_at = now + max(2.0, 50 * sample.wall)  # rarely enough to cost little
                self._votes.append(_Vote(workload, sample))
                self._count_votes()
            elif now > self._recheck_at:
                # Only crowded calls for a long while: have the driver thin them out again.
                self._votes.clear()
                self.workload = Workload.UNKNOWN

    def record_trip(self, seconds: float, items: int = 1) -> None:
        """Take in the time of one call in a process, there and back, without any in a queue.

        If processes turn out to be no faster (large arguments, say), the work returns for good.
        """
        with self._lock:
            self._trips.append(seconds / max(items, 1))
            # The quickest, since start-up and other programs only ever add time.
            slow = min(self._trips) > self._seconds_per_item * self._processes
            if slow and len(self._trips) == _TRIPS_TO_JUDGE:
                self.keep_on_threads("processes were no faster")

    def keep_on_threads(self, because: str) -> None:
        """Rule processes out, `because` "it cannot be pickled", for example."""
        self._kept_because = because
        self.device = "thread"

    def choose(
        self, remaining: float | None = None, *, warm: bool = False
    ) -> Literal["thread", "process"]:
        """Return where the next call should run. Only pure work may be moved.

        Args:
            remaining: About how many items are left. Without it, the work is expected to go on
                for as long again as it has so far.
            warm: Whether the worker processes have started already.
        """
        if (
            self.device == "thread"
            and self.workload is Workload.HOLDS_GIL
            and self._kept_because is None
            and self._gil_votes >= _VOTES_TO_MOVE
        ):
            saving = 1 - (1 + TRIP_SECONDS / self.cpu_per_call) / self._processes
            ahead = self._cpu_so_far if remaining is None else remaining * self.cpu_per_item
            if saving >= _LEAST_SAVING and (warm or ahead * saving > START_SECONDS):
                self.device = "process"
        return self.device

    def _judge(self, sample: Sample) -> Workload:
        # The cap keeps a sleeper, which queues for a core whenever it wakes, from seeming busy.
        delay = min(sample.delay, 5 * sample.cpu) if sample.sleeps else sample.delay
        ready = min(sample.cpu + delay, sample.wall)
        if sample.cpu <= 0:
            return Workload.WAITS
        share = ready / sample.wall
        cores = share * sample.overlap
        # What the whole process would have used on a quiet machine. Below one core, nothing was
        # queueing for the GIL, so a call that was not running was waiting for something else.
        process_cores = sample.process_cores * max(1, ready / sample.cpu)
        if cores < 0.3 or max(cores, process_cores) < 0.7:
            return Workload.WAITS
        if share < 0.7 and sample.overlap > 2.5 and not self.workload.cpu_bound:
            return Workload.WAITS if cores < 0.6 else Workload.UNKNOWN
        if self._scales(sample, share):
            return Workload.SCALES
        if max(sample.offered, sample.overlap) > 1.7:
            return Workload.HOLDS_GIL if sample.gil else Workload.SCALES
        return Workload.COMPUTES

    def _scales(self, sample: Sample, share: float) -> bool:
        """Whether the call did what one that holds the GIL could not, on any machine."""
        # A short call may run whole while another is stopped halfway, and so seem to overlap it.
        if min(sample.cpu / sample.wall * sample.overlap, sample.process_cores) > 1.25:
            return True
        if sample.helper_cores > 0.3 and sample.process_cores > 0.8 * self._cpus:
            return True  # through BLAS or the like, it fills the machine already
        # Others got to run, and yet it hardly slept. Handing the GIL over costs a sleep or two.
        return share > 0.7 and sample.passed > 0 and sample.sleeps <= 1 + sample.cpu / 0.02

    def _count_votes(self) -> None:
        # Votes weigh as much as their calls took, so that quick cache hits do not outvote slow
        # fetches. No call outweighs the second longest, so that one stall decides nothing.
        heaviest = sorted(vote.sample.wall for vote in self._votes)[-2:][0]
        tally: defaultdict[Workload, float] = defaultdict(float)
        for workload, sample in self._votes:
            tally[workload] += min(sample.wall, heaviest)
        samples = [vote.sample for vote in self._votes if vote.workload.cpu_bound]
        if samples:
            self.cpu_per_call = statistics.fmean(sample.cpu for sample in samples)
            items = statistics.fmean(max(sample.items, 1) for sample in samples)
            self.cpu_per_item = self.cpu_per_call / items
            seconds = statistics.fmean(max(each.cpu, each.wall / each.overlap) for each in samples)
            self._seconds_per_item = seconds / items
            self.cores_per_call = 1 + statistics.median(each.helper_cores for each in samples[-5:])
        self._gil_votes = sum(vote.workload is Workload.HOLDS_GIL for vote in self._votes)
        if 2 * tally[Workload.WAITS] > sum(tally.values()):
            # A wrong WAITS lets a crowd onto the cores, so a call or two are not enough.
            votes, seconds = len(self._votes), tally[Workload.WAITS]
            if votes == _VOTERS or (votes >= _VOTES_TO_WAIT and seconds > _SECONDS_TO_WAIT):
                self.workload = Workload.WAITS
        elif tally[Workload.HOLDS_GIL] > 4 * tally[Workload.SCALES]:
            self.workload = Workload.HOLDS_GIL
        else:
            self.workload = Workload.SCALES if tally[Workload.SCALES] else Workload.COMPUTES
