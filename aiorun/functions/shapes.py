"""Works out a recorded value's shape and dtype, when the body asks, without computing it.

NumPy does the reasoning, on stand-ins that have the right shapes but no data of their own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aiorun.graph import costs
from aiorun.graph.kernel import Form, Kernel
from aiorun.graph.numpy_kernels import GETATTR
from aiorun.graph.site import apply

UNKNOWN: Any = object()


@functools.lru_cache(maxsize=1024)
def hollow(shape: tuple[int, ...], dtype: Any) -> Any:
    return np.broadcast_to(np.ones((), dtype), shape)


def stand_in(value: Any) -> Any:
    """Return what takes the place of an outside value."""
    if type(value) is np.ndarray:
        return hollow(value.shape, value.dtype) if value.dtype.kind in "biufc" else UNKNOWN
    plain = type(value) in costs.SCALARS or costs.is_basic_index(value)
    plain = plain or (type(value) is list and all(type(item) is int for item in value))
    return value if plain else UNKNOWN


def infer(kernel: Kernel, args: Sequence[Any]) -> Any:
    """Return the stand-in for the result of `kernel`, given those for its operands."""
    if kernel.form is Form.UPDATE and type(args[0]) is np.ndarray and args[0].ndim:
        return args[0]
    if any(arg is UNKNOWN for arg in args):
        return UNKNOWN
    try:
        if kernel.form is Form.ACCESS:
            if kernel is GETATTR and args[1] not in ("T", "mT", "real"):
                return UNKNOWN
            if kernel is not GETATTR and not costs.is_basic_index(args[1]):
                return UNKNOWN
            return _hollow_out(apply(kernel, args))
        if kernel.form is Form.VIEW:
            # Any further array says how to rearrange the first, and its data is not here.
            if any(type(arg) is np.ndarray for arg in args[1:]) or type(args[0]) in costs.SCALARS:
                return UNKNOWN
            return _hollow_out(apply(kernel, args))
        if kernel.form in (Form.ELEMENTWISE, Form.SHAPED, Form.REDUCTION):
            # The body asks the same on every call. Floats vary, but only their type matters.
            return _in_miniature(kernel, *map(_describe, args))
    except Exception:
        pass  # the call itself will meet the error, in its turn
    return UNKNOWN


def _hollow_out(result: Any) -> Any:
    """Return the stand-in for a result, whose numbers mean nothing."""
    if isinstance(result, np.ndarray | np.generic):
        return hollow(result.shape, result.dtype)
    if isinstance(result, list | tuple) and all(type(part) is np.ndarray for part in result):
        return type(result)(map(_hollow_out, result))
    return UNKNOWN


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def _describe(arg: Any) -> Any:
    if type(arg) is np.ndarray:
        return _Array(arg.shape, arg.dtype)
    return 1.0 if type(arg) is float else arg


@functools.lru_cache(maxsize=1024, typed=True)
def _in_miniature(kernel: Kernel, *args: Any) -> Any:
    """Run the kernel with each distinct length made a distinct small one, and map them back."""
    arrays = [arg for arg in args if type(arg) is _Array]
    lengths = sorted({1}.union(*(array.shape for array in arrays)))
    if lengths[0] == 0 or not arrays:
        return UNKNOWN
    if kernel.form is Form.ELEMENTWISE:
        if tuple in map(type, args):  # an operand, whose length would stay as it is
            return UNKNOWN
    elif any(not array.shape and array.dtype.kind in "iub" for array in arrays):
        return UNKNOWN  # it may be an axis, and its value is not known yet
    small = {length: rank for rank, length in enumerate(lengths, 1)}
    miniatures = [
        hollow(tuple(small[n] for n in arg.shape), arg.dtype) if type(arg) is _Array else arg
        for arg in args
    ]
    if "ddof" in kernel.keywords:  # it could exceed a small length, and draw a warning
        miniatures[kernel.keywords.index("ddof") - len(kernel.keywords)] = 0
    with np.errstate(all="ignore"):
        result = apply(kernel, miniatures)
    if not isinstance(result, np.ndarray | np.generic) or result.dtype.kind not in "biufc":
        return UNKNOWN
    return hollow(tuple(lengths[rank - 1] for rank in result.shape), result.dtype)
