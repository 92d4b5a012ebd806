"""Whether this process is one of a pool's workers, and what a worker keeps between calls."""

from collections.abc import Callable
from contextvars import ContextVar

device: str | None = None
"""In a worker, "process" or "cluster". Its siblings have the other cores, so it keeps to one."""

residents: ContextVar[dict[int, object]] = ContextVar("aiorun.residents", default={})  # noqa: B039
"""What must stay alive between calls, by key. A worker with several clients has one for each."""

evictors: list[Callable[[int], None]] = []
"""For each open pool, a function that has its workers drop what they keep under a key."""


def evict(key: int) -> None:
    for evictor in evictors.copy():
        evictor(key)


def is_already(on: str) -> bool:
    """Whether work that asks for the device `on` is in a worker that it should not leave."""
    return device in (on, "cluster")
