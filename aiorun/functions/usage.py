"""What one runtime has learnt about one op, and what follows for its next call."""

import math
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiorun.cancellation import current_token
from aiorun.functions.kernel import Setup
from aiorun.functions.moving import Remote, WeakMethod
from aiorun.parallel.placement import Placement, Workload
from aiorun.runtime import Runtime
from aiorun.workers.cpu_gate import CpuGate, Ticket

if TYPE_CHECKING:
    from aiorun.workers.processes import Shipper

# A call that computes for less is not worth queueing behind other ops' long ones.
_LEAST_CPU_TO_HOLD = 0.0001
_FIRST_CALLS_INTERVAL = 0.005


class Usage:
    """One op's measurements, place in the CPU budget and shipped copies, in one runtime."""

    def __init__(self, runtime: Runtime) -> None:
        budget = runtime.inter_op_threads
        self.placement = Placement(budget, runtime.process_count)
        self.callers = 0
        self.in_processes = 0
        self.move_begun = False
        self.move_ready = False
        self.reported: tuple[str, str] | None = None
        self._runtime = runtime
        # Calls pass through here until the first have been measured. It is the op's own, so
        # that an op that only waits is never stuck behind others that compute.
        self._first_calls = CpuGate(min(2, budget), budget, _FIRST_CALLS_INTERVAL)
        self._shippers: dict[int | None, Shipper] = {}  # by the id of a method's instance

    async def admit(self) -> tuple[Ticket | None, int]:
        """Wait for a share of the CPU budget. Also return how many calls threads are offered."""
        # A call from inside other work borrows that work's share.
        gate, weight = self._gate() if current_token.get() is None else (None, 0)
        while gate is not None:
            ticket = await gate.enter(weight)
            entered, (gate, weight) = gate, self._gate()
            if gate is entered and weight <= ticket.weight:
                return ticket, min(self.callers, gate.capacity // ticket.weight)
            ticket.end()  # the verdict changed meanwhile
        return None, min(self.callers, self._runtime.blocking_threads)

    def _gate(self) -> tuple[CpuGate | None, int]:
        """Return the gate for the next call, and the cores that it takes up there."""
        placement = self.placement
        if placement.workload is Workload.UNKNOWN:
            return self._first_calls, 1
        if placement.workload is Workload.WAITS or placement.cpu_per_call < _LEAST_CPU_TO_HOLD:
            return None, 0
        cores = math.ceil(placement.cores_per_call - 0.3)  # a sliver of a core is noise
        return self._runtime.cpu_gate, min(cores, self._runtime.inter_op_threads)

    def wants_processes(self) -> bool:
        choose = self.placement.choose
        warm = self._runtime.processes_are_warm
        return "process" in (choose(warm=warm), choose(self.callers, warm=warm))

    def shipper(self, kernel: Callable[..., Any], setup: Setup | None) -> "Shipper":
        """Return what stands for `kernel` in processes. It takes `args` and `kwargs` whole."""
        from aiorun.workers.processes import Shipper

        key = id(kernel.__self__) if isinstance(kernel, types.MethodType) else None
        shipper = self._shippers.get(key)
        if shipper is None:
            keep = True
            if isinstance(kernel, types.MethodType):
                try:
                    kernel = WeakMethod(kernel, lambda _: self._shippers.pop(key, None))
                except TypeError:  # the instance has __slots__, so its end would go unnoticed
                    keep = False
            shipper = Shipper(Remote(kernel), None if setup is None else setup.result)
            if keep:
                self._shippers[key] = shipper
        return shipper
