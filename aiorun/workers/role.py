"""Whether this process is one of a pool's workers."""

from contextvars import ContextVar

device: str | None = None
"""In a worker, "process" or "cluster". Its siblings have the other cores, so it keeps to one."""

residents: ContextVar[list[object]] = ContextVar("aiorun.residents", default=[])  # noqa: B039
"""What must stay alive between calls. A worker with several clients has a list for each."""


def is_already(on: str) -> bool:
    """Whether work that asks for the device `on` is in a worker that it should not leave."""
    return device in (on, "cluster")
