"""Trace events. Emitters test `if tracing.listeners:` first, so they cost nothing when off.

Those that fire for each graph node or pull, or that change how work is run, test `detailed`
instead, so that a listener can stay on in production without paying for them.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Event(NamedTuple):
    """A span of work, or an instant if `start == end`. Times are `time.monotonic()` seconds."""

    category: str
    name: str
    start: float
    end: float
    process: int
    thread: str
    details: dict[str, Any]
    thread_id: int = 0  # threads may share a name


listeners: list[Callable[[Event], None]] = []
detailed: list[Callable[[Event], None]] = []  # those of them that want everything


def emit(category: str, name: str, start: float | None = None, **details: Any) -> None:
    """Report a span on this thread from `start` until now, or an instant."""
    now = time.monotonic()
    start = now if start is None else start
    thread, thread_id = threading.current_thread().name, threading.get_ident()
    publish(Event(category, name, start, now, os.getpid(), thread, details, thread_id))


def publish(event: Event) -> None:
    for listener in tuple(listeners):
        listener(event)


@contextmanager
def listen(listener: Callable[[Event], None], *, in_detail: bool = True) -> Iterator[None]:
    """Call `listener` with every event, on the thread that emits it, until the block ends."""
    with ExitStack() as stack:
        for group in (listeners, detailed) if in_detail else (listeners,):
            group.append(listener)
            stack.callback(group.remove, listener)
        yield


Steps = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class Outline:
    """The shape of a function or a pipeline, with no reference to its data.

    Each step is a label and the numbers of the earlier steps that it waits for. An event names
    one with the details `outline` and `step`.
    """

    name: str
    steps: Steps

    def __reduce__(self) -> tuple[Any, ...]:
        return outline, (self.name, self.steps)


@functools.lru_cache(maxsize=256)
def outline(name: str, steps: Steps) -> Outline:
    """Return one object for equal outlines, so that every pass over a dataset adds up."""
    return Outline(name, steps)


class Load(NamedTuple):
    """How full a pool or a batcher is at this moment."""

    kind: str
    name: str
    size: int
    busy: int
    queued: int


class Loaded(Protocol):
    def loads(self) -> Iterable[Load]:
        """Any thread may call this."""


_loaded = weakref.WeakValueDictionary[int, Loaded]()


def register(owner: Loaded) -> None:
    """Have `current_loads` ask `owner`, for as long as it lives."""
    _loaded[id(owner)] = owner


def current_loads() -> list[Load]:
    owners = [reference() for reference in _loaded.valuerefs()]  # a copy, made in one step
    return [load for owner in owners if owner is not None for load in owner.loads()]
