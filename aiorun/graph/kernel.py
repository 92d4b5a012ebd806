"""What a node does, and what the optimizer and the executor may assume about it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from aiorun.config import Effect
from aiorun.graph import costs


class Form(enum.Enum):
    """How a kernel's result relates to its operands."""

    SOURCE = enum.auto()  # it has none: an input or a constant
    ELEMENTWISE = enum.auto()  # each element depends on the matching elements alone
    SHAPED = enum.auto()  # each of its dimensions is 1 or one of theirs, as for `matmul`
    REDUCTION = enum.auto()  # it is shaped, and combines the first along an axis, as `sum` does
    VIEW = enum.auto()  # it rearranges the first, as `transpose` does
    ACCESS = enum.auto()  # it is an item or an attribute of the first
    UPDATE = enum.auto()  # it is the first, changed in place
    METHOD = enum.auto()  # it comes from a method of the first, an object of unknown type
    OTHER = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """A function of a node's operands. Kernels are cached, so they compare by identity.

    Attributes:
        fn: The function, or the name of a method of the first operand.
        when_heavy: What to call in place of `fn` on the pool, where it may use more threads.
        keywords: The names under which the last operands are passed.
        cost: Bounds its time for given operands.
        cheap: The highest `cost` at which it runs on the loop.
        is_async: It returns an awaitable, and runs as a task.
        blocks: That task takes a blocking thread or a process.
        aliases: The operands whose memory the result may share. None means any.
        writes: The operands that it changes.
        ufunc: A ufunc that does the same to numeric arrays, and so can fill a given buffer. For an
            update, it is the one that would fill the first operand.
    """

    name: str
    fn: Callable[..., Any] | str | None = None
    when_heavy: Callable[..., Any] | None = None
    keywords: tuple[str, ...] = ()
    form: Form = Form.OTHER
    cost: costs.Cost = costs.unknown
    cheap: float = costs.CHEAP
    effect: Effect = Effect.PURE
    is_async: bool = False
    blocks: bool = False
    aliases: tuple[int, ...] | None = None
    writes: tuple[int, ...] = ()
    ufunc: np.ufunc | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(Kernel):
    """An argument. `type` is what `type_of` must give for it; `shape` is set if it is fixed."""

    type: Any
    shape: tuple[int, ...] | None = None
    form: Form = Form.SOURCE


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Kernel):
    value: Any
    name: str = "constant"
    form: Form = Form.SOURCE


def type_of(value: object) -> Any:
    """Return the dtype of an ordinary array, and the class of anything else."""
    return value.dtype if type(value) is ndarray and value.ndim else type(value)


SKIPPED: Any = object()
"""The value of a node that failed, or that needs one that did, on the way to a `catch`."""

CATCH = Kernel(
    name="catch",
    fn=lambda value, types, default: default if value is SKIPPED else value,
    cost=costs.free,
)

ITEM = Kernel(name="item", fn="__getitem__", form=Form.ACCESS, cost=costs.free, aliases=(0,))
"""One of several results, which a kernel returned as a tuple."""
