"""What the proxies and the batching rules share: batches, calls and the table of rules."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Refusal(BaseException):
    """Stops an attempt to vectorise. No `Exception`, so that library code lets it through."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class ChunkRefusal(Refusal):
    """The obstacle lies in this chunk's values, so another chunk may do better."""


class ConversionRefusal(Refusal):
    """NumPy asked for a proxy's concrete value, in a place where it offers no dispatch."""


class Attempt:
    """One call of the function on `count` elements at once."""

    __slots__ = ("count", "has_stand_ins", "refusal")

    def __init__(self, count: int, has_stand_ins: bool) -> None:
        self.count = count
        self.has_stand_ins = has_stand_ins
        self.refusal: Refusal | None = None

    def refuse(self, refusal: Refusal) -> NoReturn:
        """Raise `refusal`, and remember it: C code that probes an object may clear the error."""
        self.refusal = self.refusal or refusal
        raise refusal


class Batch:
    """One of the function's values, for all the elements.

    `_sample` is the first element's value, computed by the operations just as the user wrote them.
    So NumPy itself checks every argument and settles every type, dtype, shape and layout.

    `_rows[i]` is element i's value, with the sample's strides, because the order in which NumPy
    adds depends on them. Two batches' rows share memory when their samples do, or are read-only.

    The names are private because the user's function can see them.
    """

    __slots__ = ("_attempt", "_rows", "_sample")

    def __init__(self, attempt: Attempt, rows: Array, sample: Any) -> None:
        self._attempt = attempt
        self._rows = rows
        self._sample = sample


class Captured:
    """Stands in for an array that is the same for all elements. Rules never see one."""

    _array: Array

    @staticmethod
    def unwrap(value: Any) -> Any:
        """`value`, with the array in place of each stand-in."""
        if type(value) in (tuple, list):
            return type(value)(map(Captured.unwrap, value))
        return value._array if isinstance(value, Captured) else value


class Call(NamedTuple):
    """The operation that a rule is to batch, and its result for the first element."""

    op: Callable[..., Any]
    result: Any
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows that the rule is to return."""
        return (self.size, *self.result.shape)

    def rows(self, value: Any) -> Array:
        """`value` for each element, whether it is a batch or the same for all."""
        if isinstance(value, Batch):
            return value._rows
        return np.broadcast_to(value, (self.size, *np.shape(value)))

    def aligned(self, value: Any, ndim: int | None = None) -> Any:
        """`value`, ready to broadcast to elements of `ndim` axes (by default, the result's)."""
        if not isinstance(value, Batch):
            return value  # Untouched, so that Python numbers stay weakly typed.
        missing = (self.result.ndim if ndim is None else ndim) - value._sample.ndim
        return value._rows[(slice(None), *[None] * missing)] if missing else value._rows


def sample_of(value: Any) -> Any:
    """`value` as the first element sees it."""
    return value._sample if isinstance(value, Batch) else value


def row_axis(axis: Any) -> Any:
    """The axis, or axes, of the rows that correspond to an element's `axis`."""
    if isinstance(axis, tuple | list):
        return tuple(row_axis(each) for each in axis)
    return axis + 1 if axis >= 0 else axis


# A rule takes a `Call`, then the operation's arguments, which NumPy has already accepted. It
# returns the rows, or None where one call on all of them might not give the same bits: that one
# operation then runs element by element. Arguments that its signature lacks are refused. Only
# its positional-only parameters, and those named here, are ever given batches.
NAMED_OPERANDS = frozenset({"operands", "a_min", "a_max", "min", "max", "indices"})
Rule: TypeAlias = Callable[..., Any]
RULES: dict[object, Rule] = {}


def rule(*operations: object) -> Callable[[Rule], Rule]:
    """Register a rule for functions, ufuncs, operators and (given by name) array methods."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register
