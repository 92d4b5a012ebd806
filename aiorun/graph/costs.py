"""Upper bounds, in nanoseconds, on how long a kernel takes with given arguments.

They decide whether it may run on the loop. Whatever they cannot bound costs `UNKNOWN`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy import ndarray  # `np.ndarray` is slow to look up, and this is on every call's path

Cost = Callable[[Sequence[Any]], float]

CHEAP = 100_000.0  # the most that one call of NumPy may cost on the loop
LONGEST_TURN = 500_000.0  # of work on the loop, before other tasks get their turn
WORTH_SHARING = 6e6  # less work than this does not repay bringing in another thread
CALL = 500.0  # any call of NumPy
UNKNOWN = math.inf

NUMERIC_DTYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefdgFDG")
NUMBERS = frozenset({bool, int, float, complex, *(dtype.type for dtype in NUMERIC_DTYPES)})
SCALARS = NUMBERS | {str, bytes, type, type(None), *map(type, NUMERIC_DTYPES)}
_BASIC_INDICES = frozenset({int, slice, type(None), type(...), np.intp})
_CONTAINERS = frozenset({tuple, list, dict, str, bytes})
_WITH_PLAIN_ATTRIBUTES = (ndarray, np.generic, tuple)


def unknown(args: Sequence[Any]) -> float:
    return UNKNOWN


def free(args: Sequence[Any]) -> float:
    return CALL


def broadcast_size(args: Sequence[Any]) -> float:
    """Bound the size of any element-wise result of `args`, whether or not they all broadcast."""
    shape: tuple[int, ...] = ()
    for arg in args:
        if type(arg) is ndarray:
            if arg.dtype not in NUMERIC_DTYPES:
                return UNKNOWN
            if not shape:
                shape = arg.shape
            elif arg.shape != shape:
                shape = tuple(map(max, zip_longest(shape[::-1], arg.shape[::-1], fillvalue=1)))
                shape = shape[::-1]
        elif type(arg) not in SCALARS:
            return UNKNOWN
    return math.prod(shape)


def total_size(args: Sequence[Any]) -> float:
    size = 0.0
    for arg in args:
        if type(arg) is ndarray and arg.dtype in NUMERIC_DTYPES:
            size += max(arg.size, *arg.shape, 1)  # reducing (0, n) gives n elements
        elif type(arg) in (tuple, list) and len(arg) <= 64:
            size += total_size(arg)
        elif type(arg) not in SCALARS:
            return UNKNOWN
    return size


def elementwise(per_element: float) -> Cost:
    return lambda args: CALL + per_element * broadcast_size(args)


def linear(per_element: float) -> Cost:
    return lambda args: 4 * CALL + per_element * total_size(args)


def product(args: Sequence[Any]) -> float:
    """The cost of `matmul` or `dot`."""
    if len(args) != 2 or not all(type(a) is ndarray and a.ndim and a.size for a in args):
        return UNKNOWN
    left, right = args
    uses_blas = left.dtype == right.dtype and left.dtype.char in "fd"
    products: float = left.size * right.size / left.shape[-1]
    return 2 * CALL + total_size(args) + products * (0.2 if uses_blas else 5.0)


def view(args: Sequence[Any]) -> float:
    return CALL if type(args[0]) is ndarray else UNKNOWN


def reshape(args: Sequence[Any]) -> float:
    array = args[0]
    reorders = any(isinstance(arg, str) for arg in args)
    if type(array) is ndarray and array.flags.c_contiguous and not reorders:
        return CALL
    return CALL + 5 * total_size(args)


def attribute(args: Sequence[Any]) -> float:
    """A property of an unknown object may do anything, and `imag` may allocate."""
    owner, name = args
    if name == "imag":
        return CALL + total_size(args)
    is_plain = type(owner) in _CONTAINERS or isinstance(owner, _WITH_PLAIN_ATTRIBUTES)
    return CALL if is_plain else UNKNOWN


def is_basic_index(index: Any) -> bool:
    """Whether indexing an array with `index` gives a view of it, or one element."""
    if type(index) is tuple:
        return _BASIC_INDICES.issuperset(map(type, index))
    return type(index) in _BASIC_INDICES


def subscript(args: Sequence[Any]) -> float:
    """The cost of `owner[index]`."""
    owner, index = args
    if type(owner) is not ndarray:
        return CALL if type(owner) in _CONTAINERS or isinstance(owner, tuple) else UNKNOWN
    if is_basic_index(index):
        return CALL
    if type(index) is ndarray and owner.size and owner.ndim:
        if index.dtype == bool:
            return CALL + 10 * total_size(args)
        return CALL + 10 * total_size((index,)) * total_size((owner,)) / len(owner)
    parts = index if type(index) is tuple else (index,)
    arrays = [part for part in parts if not is_basic_index(part)]
    return CALL + 10 * total_size((owner,)) * max(broadcast_size(arrays), 1)


def store(args: Sequence[Any]) -> float:
    """The cost of `owner[index] = value`."""
    return CALL + 5 * total_size(args[::2]) + subscript(args[:2])
