"""Holds blocking calls that compute to a CPU budget, without trapping those that sleep."""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable

from aiorun.tracing import Load
from aiorun.workers.slots import Slots

_ASLEEP = 0.1  # cores used by all the admitted calls together, below which they only wait
_BUSY = 0.7  # cores used by each admitted call, above which they are not in each other's way


class Ticket:
    """One call's place in a gate. Call `begin` on its thread, and `end` once on any."""

    __slots__ = ("_gate", "clock", "seen", "weight")

    def __init__(self, gate: "CpuGate", weight: int) -> None:
        self._gate = gate
        self.weight = weight
        self.clock: Callable[[], float] | None = None
        self.seen: float | None = None  # what `clock` read when the gate last looked

    def begin(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            clock_id = time.pthread_getcpuclockid(threading.get_ident())
            self.clock = lambda: time.clock_gettime(clock_id)
        else:
            self.clock = time.process_time

    def end(self) -> None:
        self._gate._leave(self)


class CpuGate:
    """Admits calls in order, `start` at once at first.

    While calls queue, it looks at those inside every `interval` seconds. If each keeps a core
    busy, it doubles their number, up to `budget`. If all are asleep it doubles it regardless:
    they may be waiting for one that is still in the queue.
    """

    def __init__(self, start: int, budget: int, interval: float) -> None:
        self._start = start
        self._budget = budget
        self._interval = interval
        self._slots = Slots(start)
        self._tickets: set[Ticket] = set()
        self._watchers: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._looked_at = 0.0
        self._looks_asleep = 0

    @property
    def capacity(self) -> int:
        return self._slots.capacity

    @property
    def load(self) -> Load:
        busy = sum(ticket.weight for ticket in self._tickets.copy())
        return Load("cores", "aiorun-cpu-budget", self.capacity, busy, self._slots.waiting)

    async def enter(self, weight: int = 1) -> Ticket:
        """Wait for room for a call that keeps `weight` cores busy (at most `start`)."""
        if not self._slots.try_acquire(weight):
            loop = asyncio.get_running_loop()
            if loop not in self._watchers:
                self._watchers.add(loop)
                loop.call_later(self._interval, self._watch, loop)
            await self._slots.acquire(weight)
        ticket = Ticket(self, weight)
        self._tickets.add(ticket)
        return ticket

    def _leave(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket)
        self._looks_asleep = 0
        if not self._tickets and not self._slots.waiting:
            self._slots.capacity = self._start  # the loop that widened it may have ended
        self._slots.release(ticket.weight)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._slots.waiting:
            self._watchers.discard(loop)
            self._slots.resize(self._start)
            return
        loop.call_later(self._interval, self._watch, loop)
        now = time.monotonic()
        if now - self._looked_at < self._interval / 2:  # another loop has just looked
            return
        elapsed, self._looked_at = now - self._looked_at, now
        used = [self._cpu_since_last_look(ticket) for ticket in self._tickets.copy()]
        cores = [seconds / elapsed for seconds in used if seconds is not None]
        capacity = self.capacity
        if not cores or len(cores) < len(used):  # calls come and go
            self._slots.resize(min(capacity, self._budget))
        elif sum(cores) < _ASLEEP:
            # One look is not enough: a long garbage collection stops every thread.
            self._looks_asleep += 1
            if self._looks_asleep > 1:
                self._slots.resize(capacity * 2)
        else:
            self._looks_asleep = 0
            self._slots.resize(min(capacity * (2 if min(cores) > _BUSY else 1), self._budget))

    @staticmethod
    def _cpu_since_last_look(ticket: Ticket) -> float | None:
        if ticket.clock is None:
            return None
        before = ticket.seen
        with contextlib.suppress(OSError):  # its thread has ended, while its caller's loop stood
            ticket.seen = ticket.clock()
        return None if before is None or ticket.seen is None else ticket.seen - before
