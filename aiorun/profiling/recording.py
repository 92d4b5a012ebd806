"""A profile's events, tidied into spans that every view can take as they are."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

from aiorun.tracing import Event

K = TypeVar("K", bound=Hashable)

_BOOKKEEPING = frozenset({"outline", "step", "run", "task"})


class Recording(NamedTuple):
    """Spans that lie between `start` and `end`, each before those that it encloses."""

    spans: list[Event]
    start: float
    end: float
    dropped: int

    @classmethod
    def of(cls, events: list[Event], start: float, end: float, dropped: int) -> Self:
        if dropped:  # events are reported as they end, so from here on none is missing
            start = events[0].end
        spans, scheduled = [], {}
        for event in events:
            if event.category == "pool":
                task = event.process, event.details["task"]
                if "fn" in event.details:  # the moment at which it was queued
                    scheduled[task] = event.start
                    continue
                if task in scheduled:
                    wait = max(0.0, event.start - scheduled.pop(task))
                    event = event._replace(details={**event.details, "wait": wait})
            if event.end >= start:
                spans.append(event if event.start >= start else event._replace(start=start))
        spans.sort(key=lambda span: (span.start, -span.end))
        return cls(spans, start, max([end, *(span.end for span in spans)]), dropped)

    @property
    def seconds(self) -> float:
        return self.end - self.start


def grouped(spans: Iterable[Event], key: Callable[[Event], K]) -> dict[K, list[Event]]:
    groups = defaultdict(list)
    for span in spans:
        groups[key(span)].append(span)
    return dict(groups)


def total(spans: Iterable[Event]) -> float:
    return sum(span.end - span.start for span in spans)


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """Return for how long at least one of `intervals` was under way."""
    seconds, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        if end > reached:
            seconds += end - max(start, reached)
            reached = end
    return seconds


def device_of(span: Event) -> str:
    return str(span.details.get("device") or span.details.get("on") or "")


def holds_its_thread(span: Event) -> bool:
    """Whether `span` ran on one thread without a break. Others overlap freely, as tasks do."""
    if span.category in ("pool", "parallel_for", "process", "load"):
        return True
    return device_of(span) == "thread" or (span.category, device_of(span)) == ("node", "loop")


def details_of(span: Event) -> dict[str, Any]:
    """Return the details that mean something to a reader."""
    return {key: value for key, value in span.details.items() if key not in _BOOKKEEPING}


def process_name(process: int) -> str:
    return "Main process" if process == os.getpid() else "Worker process"


def duration(seconds: float) -> str:
    """Return `seconds` to about three figures, in the unit that suits them."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    value = seconds * scale
    return f"{value:,.{0 if value >= 100 or unit == 'µs' else 1 if value >= 10 else 2}f} {unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
