"""Reach operations for which NumPy has no dispatch, such as `table[x]` and `np.array([x, y])`.

These ask the proxy for its value instead of handing it the call. A function that does them is
copied, and the copy sees stand-ins for `numpy` and for its captured arrays. The function itself
and its module are left as they are.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from aiorun.data.vectorize.batch import Array, Captured
from aiorun.data.vectorize.inspection import is_user_function, loaded_names
from aiorun.data.vectorize.proxy import ARITHMETIC, OTHER_OPERATORS, Proxy


def with_stand_ins(value: Any, copies: dict[FunctionType, FunctionType]) -> Any:
    """What a function that has captured `value` is to see instead. `copies` ends recursion."""
    if value is np:
        return _NumPy()
    if type(value) is np.ndarray and value.ndim > 0:
        return _Table(value)
    if type(value) is MethodType:
        return MethodType(with_stand_ins(value.__func__, copies), value.__self__)
    if type(value) is functools.partial:
        function, *args = [with_stand_ins(each, copies) for each in (value.func, *value.args)]
        keywords = {name: with_stand_ins(each, copies) for name, each in value.keywords.items()}
        return functools.partial(function, *args, **keywords)
    if is_user_function(value):
        return copies.get(value) or _copy(value, copies)
    return value


def _copy(function: FunctionType, copies: dict[FunctionType, FunctionType]) -> FunctionType:
    scope, closure = dict(function.__globals__), function.__closure__ or ()
    cells = tuple(CellType() for _ in closure)
    copy = copies[function] = FunctionType(function.__code__, scope, closure=cells)
    for name in scope.keys() & loaded_names(function.__code__, "LOAD_GLOBAL"):
        scope[name] = with_stand_ins(scope[name], copies)
    for cell, original in zip(cells, closure, strict=True):
        cell.cell_contents = with_stand_ins(original.cell_contents, copies)
    copy.__defaults__ = tuple(with_stand_ins(each, copies) for each in function.__defaults__ or ())
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _proxies(value: Any) -> Iterator[Proxy]:
    if isinstance(value, Proxy):
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from _proxies(item)


def _dispatching(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for proxy in _proxies(args):
            return proxy._apply(op, op, *args, **kwargs)
        return op(*Captured.unwrap(args), **kwargs)

    return call


class _Table(Captured):
    """A read-only array that proxies can index. It leaves all else to the array."""

    def __init__(self, array: Array) -> None:
        self._array = array.view()
        self._array.flags.writeable = False

    __getitem__ = _dispatching(operator.getitem)
    take = _dispatching(np.take)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._array, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._array, name)


def _delegate_operators() -> None:
    def delegate(name: str) -> Callable[..., Any]:
        return lambda table, *args: getattr(table._array, name)(*Captured.unwrap(args))

    arithmetic = [side + name for side in ("", "r", "i") for name in ARITHMETIC]
    for name in [*arithmetic, *OTHER_OPERATORS, "len", "iter", "bool", "contains", "hash", "repr"]:
        setattr(_Table, f"__{name}__", delegate(f"__{name}__"))


_delegate_operators()


class _NumPy:
    """`numpy`, with constructors that accept proxies."""

    array = staticmethod(_dispatching(np.array))
    asarray = staticmethod(_dispatching(np.asarray))
    take = staticmethod(_dispatching(np.take))

    def eye(self, *args: Any, **kwargs: Any) -> _Table:
        """For `np.eye(classes)[label]`."""
        return _Table(np.eye(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)
