"""The object that the user's function receives in place of an array or a NumPy scalar."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from aiorun.data.vectorize.batch import Batch, ChunkRefusal, ConversionRefusal, Refusal
from aiorun.data.vectorize.dispatch import apply, is_numeric
from aiorun.data.vectorize.rules.indexing import assign

_BITWISE = ("and", "or", "xor", "lshift", "rshift")
OTHER_OPERATORS = ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert")
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", *_BITWISE)
_OVERFLOWING: dict[object, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
}
_DESCRIPTIVE = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes"})


class Proxy(Batch):
    """Behaves as one element's value does, while it computes for all of them."""

    __slots__ = ()

    def _apply(self, key: object, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return apply(self, key, op, args, kwargs)
        except Refusal as refusal:
            self._attempt.refuse(refusal)

    def _describe(self) -> Any:
        if not is_numeric(self._sample):  # A string's length and dtype vary by element.
            self._attempt.refuse(Refusal("it looks into a value that is not a real number"))
        return self._sample

    def _check_writable(self) -> None:
        if isinstance(self._sample, np.ndarray) and not self._sample.flags.writeable:
            self._attempt.refuse(Refusal("it writes to its input or to a captured array"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            self._attempt.refuse(Refusal("it writes into an array that all elements would share"))
        op = ufunc if method == "__call__" else getattr(ufunc, method)
        if op is ufunc and isinstance(args[0], np.generic | np.ndarray):
            # This may be `constant + x` as well as `np.add(constant, x)`, and on scalars the two
            # differ: the operator warns of overflow, and has another way to take a power.
            if op is np.power and self._sample.ndim == 0:
                self._attempt.refuse(Refusal("it raises a NumPy constant to a scalar's power"))
            op = _OVERFLOWING.get(op, op)
        return self._apply(op, op, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size) and args and args[0] is self:
            return function(self._describe(), *args[1:], **kwargs)
        return self._apply(function, function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # NumPy probes for protocols.
            raise AttributeError(name)
        if name in _DESCRIPTIVE:
            return getattr(self._describe(), name)
        if name == "T":
            return self.transpose()
        if not callable(getattr(np.ndarray, name, None)):
            self._attempt.refuse(Refusal(f"it uses `.{name}`, which has no batching rule"))

        def method(value: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(value, name)(*args, **kwargs)

        return lambda *args, **kwargs: self._apply(name, method, self, *args, **kwargs)

    def __len__(self) -> int:
        return len(self._describe())

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.getitem, operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        self._apply(assign, assign, self, key, value)

    def __round__(self, digits: int | None = None) -> Any:
        return self._apply("round", round, self, digits)

    def __bool__(self) -> bool:
        # A test on which all elements agree, as a passing `assert` is, takes one path for all.
        truth = bool(self._describe())
        if np.count_nonzero(self._rows) != truth * self._attempt.count:
            self._attempt.refuse(ChunkRefusal("it branches on the data; `np.where` would not"))
        return truth

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        reason = "it needs the data as a plain array, to convert it or to index a table"
        self._attempt.refuse(ConversionRefusal(reason))

    def __index__(self) -> NoReturn:
        self._attempt.refuse(ConversionRefusal("it uses the data as an index or count"))

    def _to_python(self, *args: Any) -> NoReturn:
        self._attempt.refuse(Refusal("it turns the data into a Python number or string"))

    __int__ = __float__ = __complex__ = __trunc__ = __bytes__ = __contains__ = _to_python
    __repr__ = __format__ = __hash__ = __reduce_ex__ = __sizeof__ = _to_python


def _forward(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *other: self._apply(op, op, self, *other)


def _reflected(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self._apply(op, op, other, self)


def _in_place(op: Callable[..., Any], in_place_op: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Proxy, other: Any) -> Any:
        self._check_writable()
        chosen = in_place_op if isinstance(self._sample, np.ndarray) else op
        return self._apply(chosen, chosen, self, other)

    return method


def _define_operators() -> None:
    # Operators are not routed through ufuncs, as NumPy's mixin would: on scalars the two differ.
    for name in OTHER_OPERATORS:
        setattr(Proxy, f"__{name}__", _forward(getattr(operator, name)))
    for name in ARITHMETIC:
        op = getattr(operator, f"__{name}__")
        setattr(Proxy, f"__{name}__", _forward(op))
        setattr(Proxy, f"__r{name}__", _reflected(op))
        setattr(Proxy, f"__i{name}__", _in_place(op, getattr(operator, f"__i{name}__")))
    for name, define in [("__divmod__", _forward), ("__rdivmod__", _reflected)]:
        setattr(Proxy, name, define(divmod))


_define_operators()
