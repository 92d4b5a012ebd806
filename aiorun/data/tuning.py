"""Chooses a map's chunk size, concurrency and device from its measurements."""

from aiorun.config import Auto, Device
from aiorun.data.chunk import CHUNK_BYTES, MAX_CHUNK
from aiorun.parallel.placement import Placement, Workload
from aiorun.runtime import Runtime

_CHUNK_SECONDS = 0.002
_PROCESS_CHUNK_SECONDS = 0.01
_WORTH_SPREADING = 5e-6  # seconds for each element
_WAITING_CONCURRENCY = 16


class Tuner:
    """One map's settings, kept up to date by `record`.

    Attributes:
        device: Where the next chunk should run.
        size: How many elements it should hold.
        limit: How many chunks may run at once.
        spread: Whether to overlap chunks at all. Until then they run in their consumer's pull.
    """

    def __init__(
        self,
        runtime: Runtime,
        on: Device,
        concurrency: int | Auto | None,
        pure: bool,
        movable: bool,
    ) -> None:
        self.placement = Placement(runtime.inter_op_threads, runtime.process_count)
        self.device = "thread" if on == "auto" else on
        self.size = 1
        self.one_by_one = on == "process" and not pure  # a crash must harm no other element
        self.spread = concurrency is not None and not (
            isinstance(concurrency, Auto) and pure and self.device == "thread"
        )
        self.elements = 0
        self.busy_seconds = 0.0
        self.bytes_per_element = 0.0
        self._runtime = runtime
        self._concurrency = concurrency
        self._pure = pure
        self._movable = movable and on == "auto"

    @property
    def limit(self) -> int:
        if not isinstance(self._concurrency, Auto):
            return self._concurrency or 1
        if self.device == "process":
            return 2 * self._runtime.process_count
        if self.device == "loop" or self.placement.workload is Workload.WAITS:
            return _WAITING_CONCURRENCY
        return self._runtime.inter_op_threads

    def record(self, count: int, seconds: float, nbytes: int) -> None:
        """Take in one chunk's element count, time and output size."""
        self.elements += count
        self.busy_seconds += seconds
        self.bytes_per_element = nbytes / count
        if self.one_by_one:
            self.size = 1
            return
        target = _PROCESS_CHUNK_SECONDS if self.device == "process" else _CHUNK_SECONDS
        size = min(count * target / (seconds or 1e-9), count * CHUNK_BYTES / (nbytes or 1))
        size = min(size, 4 * self.size, MAX_CHUNK)
        if self._concurrency is not None and not self._pure:
            # Calls within a chunk cannot overlap, so be slow to believe that they never wait.
            size = min(size, self.elements / (16 * self.limit))
        self.size = max(1, int(size))
        if self._concurrency is None:
            return
        if self.busy_seconds > 0.005 and self.busy_seconds > _WORTH_SPREADING * self.elements:
            self.spread = True
        if self._movable:
            self.device = self.placement.choose(warm=self._runtime.processes_are_warm)

    def keep_on_threads(self, because: str) -> None:
        self.placement.keep_on_threads(because)
        self.device = "thread"
