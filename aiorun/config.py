"""Settings that several layers share."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

from aiorun.arguments import check_count, check_positive

Device = Literal["auto", "loop", "thread", "process", "cluster"]
DEVICES: Final = ("auto", "loop", "thread", "process", "cluster")
POOLS: Final = ("process", "cluster")  # the devices to which functions are shipped


class Auto(enum.Enum):
    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "AUTO"

    __str__ = __repr__


AUTO: Final = Auto.AUTO
"""Leaves a number to the runtime, which sets it from live measurements."""


class Effect(enum.IntEnum):
    """What the runtime may do with a function. Each kind allows all that the one before does."""

    ORDERED = 0  # call it when asked for, in order, one call at a time
    CONCURRENT = 1  # overlap its calls and run it ahead
    PURE = 2  # merge equal calls, vectorise it, move it to a process, rerun it after a crash


@dataclass(frozen=True)
class OptimizerConfig:
    """How `optimize` rewrites a graph or a dataset.

    Args:
        timeout: Seconds allowed for all passes together, or None for no limit.
        iterations: How many times to run the list of passes.
        passes: Names of the passes to run, in order. None means all; `()` means none.
        disable: Names of passes to leave out.
        fail_on_error: Raise a pass's error, instead of undoing the pass and reporting it.
    """

    timeout: float | None = 300.0
    iterations: int = 2
    passes: Sequence[str] | None = None
    disable: Sequence[str] = ()
    fail_on_error: bool = False

    def __post_init__(self) -> None:
        if self.timeout is not None:
            check_positive("timeout", self.timeout)
        check_count("iterations", self.iterations)
        for field in ("passes", "disable"):
            names = getattr(self, field)
            if isinstance(names, str):
                raise TypeError(f"{field} takes a list of names: write {field}=[{names!r}]")
            if names is not None:
                object.__setattr__(self, field, tuple(names))
