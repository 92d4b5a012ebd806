"""Measures how late an event loop runs its timers, which is how long anything ready has to wait."""

import asyncio
import contextvars
import time
from collections.abc import Callable


class LagWatch:
    """Calls `report(due)` every `interval` seconds, with the time at which it should have.

    Make it on the loop, which keeps it alive. Any thread may stop it.
    """

    def __init__(self, interval: float, report: Callable[[float], None]) -> None:
        self._interval = interval
        self._report: Callable[[float], None] | None = report
        self._set_timer()

    def stop(self) -> None:
        """Report a timer that is overdue already. The timer itself runs out unheeded."""
        report, self._report = self._report, None
        if report is not None and time.monotonic() > self._due:
            report(self._due)

    def _set_timer(self) -> None:
        self._due = time.monotonic() + self._interval
        loop = asyncio.get_running_loop()
        loop.call_later(self._interval, self._ring, context=contextvars.Context())

    def _ring(self) -> None:
        if (report := self._report) is not None:
            due = self._due
            self._set_timer()
            report(due)
