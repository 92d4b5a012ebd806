"""`Value`: what a function's body holds in place of an array or an op's result."""

import copy
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from aiorun.errors import FailedPreconditionError
from aiorun.functions import object_kernels, shapes
from aiorun.functions.bytecode import code_info, unpacking_count
from aiorun.functions.recording_state import recorder
from aiorun.functions.tape import current_errstate
from aiorun.graph import numpy_kernels
from aiorun.graph.kernel import CATCH, ITEM, Form, Kernel
from aiorun.graph.numpy_kernels import GETATTR, GETITEM, SETITEM

if TYPE_CHECKING:
    from aiorun.functions.recorder import Recorder

_getframe = sys._getframe
_FILE_WRITERS = {"save", "savez", "savez_compressed", "savetxt", "tofile", "dump"}
_METADATA = {np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type}


class Value:
    """An array or an op's result inside an `@function`, which is not computed yet.

    Use it as you would the real thing: operators, NumPy's functions, methods, indexing, attributes
    and unpacking are recorded. What needs its contents at once (`if`, `float()`, `str()`) raises a
    `TypeError` that says what to write instead.
    """

    __slots__ = ("_reference", "_tape")
    _tape: "Recorder"
    _reference: int

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` and `case str()` go by, once the real type has not matched."""
        frame = _getframe(1)
        tape: Recorder | None = recorder.get()
        if tape is None or tape.root is None or code_info(frame).is_ours or tape is not self._tape:
            return type(self)
        return tape.class_of(self, frame)

    def catch(self, types: type[Exception] | tuple[type[Exception], ...], default: Any) -> Any:
        """Return this value, or `default` if computing it raises one of `types`.

        It covers the steps that lead here, except those that something uncaught needs too.
        """
        for kind in types if isinstance(types, tuple) else (types,):
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TypeError(f"catch takes exception classes, as `except` does, not {kind!r}")
        return self._tape.record(CATCH, _getframe(1), self, types, default)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        tape, frame = self._tape, _getframe(1)
        if "out" in kwargs and len(kwargs["out"]) == 1:
            [kwargs["out"]] = kwargs["out"]
        kernel = numpy_kernels.ufunc_kernel(ufunc, method, len(args), tuple(kwargs))
        if "(vectorized)" in kernel.name:  # `np.frompyfunc`, around the user's own code
            return tape.record_effect(kernel.name, frame, getattr(ufunc, method), args, kwargs)
        return tape.record(kernel, frame, *args, *kwargs.values())

    def __array_function__(
        self, fn: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        tape, frame = self._tape, _getframe(1)
        is_question = fn in _METADATA and len(args) == 1 and not kwargs
        if is_question and type(known := tape.known(self)) is np.ndarray:
            return fn(known)
        if fn.__name__ in _FILE_WRITERS or any(map(_is_callback, (*args, *kwargs.values()))):
            return tape.record_effect(fn.__name__, frame, fn, args, kwargs)
        kernel = numpy_kernels.function_kernel(fn, len(args), tuple(kwargs))
        return tape.record(kernel, frame, *args, *kwargs.values())

    def __getitem__(self, index: Any) -> Any:
        return self._tape.record(GETITEM, _getframe(1), self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        frame = _getframe(1)
        if not _instruction(frame).startswith("STORE_"):  # `shuffle` would swap views of rows
            self._tape.refuse(
                "compiled code is changing this value item by item. Do it in an op, or for a "
                "shuffle write `value[rng.permutation(len(value))]`"
            )
        self._tape.record(SETITEM, frame, self, index, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a Value has no attribute {name!r}")
        if not hasattr(np.ndarray, name):
            known = self._tape.known(self, relies_on_shape=False)
            if type(known) is np.ndarray and known.ndim:
                getattr(known, name)  # raises, so that `hasattr` tells the truth
        return self._tape.record(GETATTR, _getframe(1), self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel = object_kernels.method_kernel(tuple(kwargs))
        return self._tape.record(kernel, _getframe(1), self, *args, *kwargs.values())

    def __len__(self) -> int:
        known = self._tape.known(self)
        if known is shapes.UNKNOWN:
            self._tape.refuse(
                "len() needs a length now, but this one is known only when the function runs. "
                "Write `value.shape[0]` for an array, or take the length in an op"
            )
        return len(known)

    def __iter__(self) -> Iterator[Any]:
        tape, frame = self._tape, _getframe(1)
        count = unpacking_count(frame)
        if count is not None:
            items = tape.record(object_kernels.UNPACK, frame, self, count)
            return iter([tape.record(ITEM, frame, items, at) for at in range(count)])
        known = tape.known(self)
        if known is shapes.UNKNOWN:
            tape.refuse(
                "a loop, `*` or `**` needs this value's length now, but that is known only when "
                "the function runs. Unpack it (`a, b = value`), index it, or do this in an op"
            )
        return iter([tape.record(GETITEM, frame, self, at) for at in range(len(known))])

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: Any = None) -> Any:
        return self._tape.record(_ROUND, _getframe(1), self, digits)

    def __copy__(self) -> Any:
        return self._tape.record(_COPY, _getframe(1), self)

    def __deepcopy__(self, memo: object) -> Any:
        return self._tape.record(_DEEPCOPY, _getframe(1), self)

    def __repr__(self) -> str:
        if self._tape.root is not None and _is_formatting(_getframe(1)):
            return str(self)
        return f"<Value in {self._tape.name}>"

    if TYPE_CHECKING:  # `_install` adds the operators

        def __add__(self, other: Any) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __add__
        __matmul__ = __rmatmul__ = __and__ = __or__ = __xor__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__

        def __neg__(self) -> Any: ...


def new_value(tape: "Recorder", reference: int) -> Value:
    value = Value()
    value._tape = tape
    value._reference = reference
    return value


class _Method(Value):
    """`value.sum` and the like. If it is not called, it was an attribute of an op's result."""

    __slots__ = ("_name", "_owner")

    def __init__(self, name: str, owner: Value) -> None:
        self._tape, self._name, self._owner = owner._tape, name, owner

    @property
    def _reference(self) -> int:  # type: ignore[override]
        value: Value = self._tape.record(GETATTR, _getframe(1), self._owner, self._name)
        return value._reference

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tape, name, frame = self._tape, self._name, _getframe(1)
        if name in _FILE_WRITERS:
            return tape.record_effect(name, frame, self, args, kwargs)
        if name in ("resize", "setflags"):
            tape.refuse(f"`{name}` would change the array itself. Reshape it, or do this in an op")
        if name in ("put", "take") and "out" not in kwargs and tape.is_opaque(self._owner):
            # It may be a queue's or a client's, so must not be merged or left unawaited.
            kernel = object_kernels.method_kernel(tuple(kwargs), Form.OTHER)
            return tape.record(kernel, frame, self, *args, *kwargs.values())
        kernel = numpy_kernels.function_kernel(name, 1 + len(args), tuple(kwargs))
        return tape.record(kernel, frame, self._owner, *args, *kwargs.values())


class Lazy(Value):
    """A plain value, which becomes an input of whichever function uses it."""

    __slots__ = ("_given",)

    def __init__(self, given: Any) -> None:
        self._given = given

    @property
    def _tape(self) -> "Recorder":  # type: ignore[override]
        tape: Recorder | None = recorder.get()
        if tape is None:
            raise FailedPreconditionError(
                "a lazy value can be used only inside an @aiorun.function"
            )
        return tape

    @property
    def _reference(self) -> int:  # type: ignore[override]
        return self._tape.refer(self._given)

    def __repr__(self) -> str:
        return f"lazy({self._given!r})"


def lazy(value: Any) -> Any:
    """Make a `Value` of a plain one, so that work on it alone is recorded too.

    In a function's body, `W @ W` on a captured array is computed on the spot, on the loop;
    `lazy(W) @ W` becomes a node. As an argument of `fn.trace`, `lazy("text")` makes an input of
    what would be fixed in the graph.
    """
    return value if isinstance(value, Value) else Lazy(value)


def _is_callback(arg: Any) -> bool:
    if type(arg) in (list, tuple):
        return any(map(_is_callback, arg[:64]))
    return callable(arg) and not isinstance(arg, Value | type | np.ufunc)


def _instruction(frame: Any) -> str:
    name: str = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return name


def _is_formatting(frame: Any) -> bool:
    """Whether `repr` is making text for the program, as in `f"{value!r}"`, not for a debugger."""
    return _instruction(frame) in ("FORMAT_VALUE", "CONVERT_VALUE", "FORMAT_SIMPLE", "BINARY_OP")


_ROUND = Kernel(name="round", fn=round)
_COPY = Kernel(name="copy", fn=copy.copy)
_DEEPCOPY = Kernel(name="deepcopy", fn=copy.deepcopy, aliases=())

_REFUSALS = {
    "__bool__": "`if`, `and`, `or`, `not`, `max` and `sorted` need this value now. Use `np.where`, "
    "`&`, `|`, `np.max` or `np.argsort`, or do this in an op or around the function",
    "__array__": "NumPy needs this value's contents now. Drop `np.asarray`, build with `np.stack`, "
    "or wrap the other array: `aiorun.lazy(table)[value]`",
    "__index__": "an index or a size is needed now. Wrap what it indexes, as in "
    "`aiorun.lazy(table)[value]`, or do this in an op",
    "__hash__": "a dict or a set needs this value now. Write `aiorun.lazy(table)[value]`",
    "__contains__": "`in` needs this value now. Use `np.isin`, or test it in an op",
    "__delitem__": "`del` is not recorded. Do it in an op",
    "__await__": "a function's body does not await. Drop the `await`",
    "__reduce_ex__": "pickling needs this value now. Do it in an op",
    **dict.fromkeys(
        ("__float__", "__int__", "__complex__"),
        "a Python number is needed now. Use `value.item()` or `astype`, NumPy in place of `math`, "
        "and `aiorun.lazy(array).copy()` for an array to store it in; or do this after the call",
    ),
    **dict.fromkeys(
        ("__str__", "__format__", "__bytes__", "__fspath__"),
        "text is needed now. Join strings with `+`, or format or print the value in an op",
    ),
}


def _unary(kernel: Kernel) -> Callable[[Value], Any]:
    return lambda self: self._tape.record(kernel, _getframe(1), self)


def _in_place(kernel: Kernel) -> Callable[[Value, Any], Any]:
    return lambda self, other: self._tape.record(kernel, _getframe(1), self, other)


def _binary(kernel: Kernel, reflected: bool = False) -> Callable[[Value, Any], Any]:
    """`Recorder.record`, unrolled for two operands and no write: most of what bodies do."""

    def record(self: Value, other: Any) -> Any:
        tape, frame = self._tape, _getframe(1)
        if frame is tape.frame and current_errstate() is tape.errstate:
            site = tape.sites[frame.f_lasti]
        else:
            site = tape.locate(frame)
        a = self._reference
        b = other._reference if type(other) is Value and other._tape is tape else tape.refer(other)
        value = Value()
        value._tape = tape
        value._reference = len(tape.entries)
        tape.entries.append((kernel, site, b, a) if reflected else (kernel, site, a, b))
        return value

    return record


def _refusal(problem: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: self._tape.refuse(problem)


def _metadata(name: str) -> property:
    """Shapes and dtypes are plain Python where they follow from those of the arguments."""

    def get(self: Value) -> Any:
        known = self._tape.known(self, relies_on_shape=name not in ("dtype", "itemsize"))
        if isinstance(known, np.ndarray):
            return getattr(known, name)
        return self._tape.record(GETATTR, _getframe(1), self, name)

    return property(get)


def _install() -> None:
    make = numpy_kernels.operator_kernel
    members: dict[str, Any] = {name: _refusal(problem) for name, problem in _REFUSALS.items()}
    for name, ufunc in numpy_kernels.UNARY_OPERATORS.items():
        members[f"__{name}__"] = _unary(make(name, ufunc))
    for name, ufunc in numpy_kernels.COMPARISONS.items():
        members[f"__{name}__"] = _binary(make(name, ufunc))
    for name, ufunc in numpy_kernels.BINARY_OPERATORS.items():
        members[f"__{name}__"] = _binary(make(name, ufunc))
        members[f"__r{name}__"] = _binary(make(name, ufunc), reflected=True)
        members[f"__i{name}__"] = _in_place(make(name, ufunc, in_place=True))
    for name in ("shape", "ndim", "size", "nbytes", "dtype", "itemsize"):
        members[name] = _metadata(name)
    for name, member in vars(np.ndarray).items():
        if callable(member) and not name.startswith("_"):
            members[name] = property(functools.partial(_Method, name))
    for name, member in members.items():
        setattr(Value, name, member)


_install()
