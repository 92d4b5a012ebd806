"""Trace events. Emitters test `if tracing.listeners:` first, so they cost nothing when off."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Event(NamedTuple):
    """A span of work, or an instant if `start == end`. Times are `time.monotonic()` seconds."""

    category: str
    name: str
    start: float
    end: float
    process: int
    thread: str
    details: dict[str, Any]


listeners: list[Callable[[Event], None]] = []


def emit(category: str, name: str, start: float | None = None, **details: Any) -> None:
    """Report a span on this thread from `start` until now, or an instant."""
    now = time.monotonic()
    thread = threading.current_thread().name
    publish(Event(category, name, start or now, now, os.getpid(), thread, details))


def publish(event: Event) -> None:
    for listener in tuple(listeners):
        listener(event)


@contextmanager
def listen(listener: Callable[[Event], None]) -> Iterator[None]:
    """Call `listener` with every event, on the thread that emits it, until the block ends."""
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
