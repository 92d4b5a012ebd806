"""`profile`: keeps the latest trace events of a `with` block."""

import asyncio
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Self

from aiorun import tracing
from aiorun.arguments import check_count
from aiorun.errors import FailedPreconditionError, InvalidArgumentError
from aiorun.profiling.analysis import Analysis
from aiorun.profiling.lag import LagWatch
from aiorun.profiling.page import to_html
from aiorun.profiling.perfetto import to_json
from aiorun.profiling.recording import Recording

_LAG_INTERVAL = 0.01
_SHORTEST_STALL = 0.02  # a busy thread alone can keep the GIL from the loop for 5 ms at a time
_BUSY_INTERVAL = 0.05
_BUSY = 0.75  # of a core
_FORMATS = {".html": to_html, ".json": to_json}


class Profile:
    """What `profile` returns. It can be read and saved during its block, and after it."""

    def __init__(self, max_events: int) -> None:
        self._events: deque[tracing.Event] = deque(maxlen=check_count("max_events", max_events))
        self._seen = 0
        self._start: float | None = None
        self._end: float | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._start is not None:
            raise FailedPreconditionError(
                "this profile has been used: call aiorun.profile() again for another"
            )
        self._start = time.monotonic()
        self._stack.enter_context(tracing.listen(self._record))
        if asyncio._get_running_loop() is not None:
            self._stack.callback(LagWatch(_LAG_INTERVAL, _LoopSpans(self._record)).stop)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()
        self._end = time.monotonic()

    def _record(self, event: tracing.Event) -> None:
        # No lock: collecting an abandoned coroutine can emit an event from inside this very call.
        self._events.append(event)
        self._seen += 1

    @property
    def events(self) -> list[tracing.Event]:
        """The events that are kept, in the order that they were reported."""
        return list(self._events.copy())

    @property
    def dropped(self) -> int:
        """How many of the oldest events have made room for newer ones."""
        return max(0, self._seen - len(self._events))

    def bottleneck(self) -> str:
        """Return a sentence that says what the time went on."""
        return Analysis(self._recording()).finding.sentence

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that stands alone (`.html`), or a trace for Perfetto (`.json`).

        This blocks, so a server should write `await asyncio.to_thread(p.save, path)`.
        """
        path = Path(path)
        if (render := _FORMATS.get(path.suffix.lower())) is None:
            raise InvalidArgumentError(
                f"cannot tell a format from {path.name!r}: end it in .html for a page, "
                "or in .json for Perfetto"
            )
        path.write_bytes(render(self._recording()).encode(errors="replace"))

    def _recording(self) -> Recording:
        if self._start is None:
            raise FailedPreconditionError(
                "this profile has not started: write `with aiorun.profile() as p:`"
            )
        events = self.events
        return Recording.of(events, self._start, self._end or time.monotonic(), self.dropped)


class _LoopSpans:
    """Records when a loop is blocked, and when many short turns keep its thread computing."""

    def __init__(self, record: Callable[[tracing.Event], None]) -> None:
        self._record = record
        self._thread = threading.current_thread().name
        self._since, self._cpu = time.monotonic(), time.thread_time()

    def __call__(self, due: float) -> None:
        now = time.monotonic()
        if now - due >= _SHORTEST_STALL:
            self._span("blocked", due, now)
        if now - self._since >= _BUSY_INTERVAL:
            cpu = time.thread_time()
            if cpu - self._cpu >= _BUSY * (now - self._since):
                self._span("computing", self._since, now)
            self._since, self._cpu = now, cpu

    def _span(self, name: str, start: float, end: float) -> None:
        self._record(tracing.Event("loop", name, start, end, os.getpid(), self._thread, {}))


def profile(*, max_events: int = 100_000) -> Profile:
    """Record what aiorun runs during a `with` block, on every thread and in worker processes.

        with aiorun.profile() as p:
            await main()
        p.save("profile.html")

    Args:
        max_events: How many of the latest events to keep, at about 400 bytes each.
    """
    return Profile(max_events)
