"""Makes a kernel of any NumPy function, ufunc or method, with NumPy itself doing the work.

The tables only add knowledge. A function that is in none still works: it runs on the pool, and its
result is taken to share memory with its operands.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiorun.config import Effect
from aiorun.graph import costs
from aiorun.graph.kernel import Form, Kernel


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_QUICK_UFUNCS = _names(
    "add subtract multiply divide negative positive absolute square maximum minimum less "
    "less_equal greater greater_equal equal not_equal logical_and logical_or logical_not "
    "bitwise_and bitwise_or bitwise_xor invert isnan isfinite where clip astype"
)
_REDUCTIONS = _names("sum prod mean std var min max amin amax argmin argmax any all ptp norm")
_LIKE_REDUCTIONS = _names("count_nonzero nansum nanmean nanmin nanmax copy")
_COPIES = _names(
    "cumsum cumprod concatenate concat stack hstack vstack dstack column_stack append flatten "
    "nonzero flatnonzero argwhere roll trace"
)
_MAYBE_COPIES = _names("round around diff nan_to_num conj conjugate real imag fill copyto")
_SORTS = _names("sort argsort unique median")
_FILLS = _names("zeros_like ones_like empty_like full_like")
_VIEWS = _names(
    "transpose permute_dims matrix_transpose swapaxes moveaxis squeeze expand_dims broadcast_to "
    "flip fliplr flipud diagonal view item shape ndim size"
)
_READ_ONLY_VIEWS = _names("diagonal diag broadcast_to")
_SPLITS = _names("split array_split hsplit vsplit unstack")
_WRITING_FUNCTIONS = _names("copyto put putmask place put_along_axis fill_diagonal")
_WRITING_METHODS = _names("sort partition fill put setfield")
# Whether these write to the first operand depends on a value, so they are taken to.
_WRITING_OPTIONS = {"nan_to_num": "copy", "byteswap": "inplace"} | dict.fromkeys(
    _names("median nanmedian percentile nanpercentile quantile nanquantile"), "overwrite_input"
)
# Older NumPy releases give no signatures for what is written in C.
_OUT_POSITIONS = {"dot": 2, "concatenate": 2, "concat": 2, "byteswap": 1}

UNARY_OPERATORS: dict[str, np.ufunc] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
BINARY_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}

GETITEM = Kernel(
    name="getitem", fn=operator.getitem, form=Form.ACCESS, cost=costs.subscript, aliases=(0,)
)
GETATTR = Kernel(name="getattr", fn=getattr, form=Form.ACCESS, cost=costs.attribute, aliases=(0,))
SETITEM = Kernel(
    name="setitem", fn=operator.setitem, cost=costs.store, effect=Effect.CONCURRENT, writes=(0,)
)


def element_cost(name: str) -> float:
    """Return the most nanoseconds for each element of a kernel that can fuse."""
    name = name.removesuffix("_in_place")
    return 2.0 if name in _QUICK_UFUNCS else 5.0 if name in _REDUCTIONS or name == "sqrt" else 20.0


@functools.cache
def operator_kernel(name: str, ufunc: np.ufunc, in_place: bool = False) -> Kernel:
    """Return the kernel of a Python operator, which works on whatever an op returns too."""
    kernel = ufunc_kernel(ufunc, "__call__", ufunc.nin, ())
    if name == "pow":  # it picks another ufunc for some exponents, so no one can stand in for it
        kernel = dataclasses.replace(kernel, ufunc=None)
    if not in_place:
        return dataclasses.replace(kernel, fn=getattr(operator, f"__{name}__"))
    return dataclasses.replace(
        kernel,
        name=f"{kernel.name}_in_place",
        fn=getattr(operator, f"__i{name}__"),
        form=Form.UPDATE,
        effect=Effect.CONCURRENT,
        aliases=(0,),
        writes=(0,),
    )


@functools.lru_cache(maxsize=1024)
def ufunc_kernel(ufunc: np.ufunc, method: str, count: int, keywords: tuple[str, ...]) -> Kernel:
    """Return the kernel that calls `ufunc.method` with `count` positional operands."""
    name = ufunc.__name__
    if method != "__call__":
        kernel = Kernel(
            name=f"{name}.{method}", fn=getattr(ufunc, method), keywords=keywords, aliases=()
        )
        if method in ("reduce", "accumulate"):
            kernel = dataclasses.replace(kernel, form=Form.SHAPED, cost=costs.linear(20))
        if method == "at":
            kernel = dataclasses.replace(kernel, fn=functools.partial(_scatter, ufunc))
        return _writing(kernel, count, 0 if method == "at" else None)
    kernel = Kernel(name=name, fn=ufunc, keywords=keywords, aliases=(), form=Form.SHAPED)
    if ufunc is np.matmul:
        kernel = dataclasses.replace(kernel, cost=costs.product)
    elif ufunc.signature is not None:
        kernel = dataclasses.replace(kernel, form=Form.OTHER)
    elif getattr(np, name, None) is ufunc:  # another library's may take any time for an element
        kernel = dataclasses.replace(kernel, cost=costs.elementwise(element_cost(name)))
    if ufunc.signature is None and ufunc.nout == 1 and not keywords:
        kernel = dataclasses.replace(kernel, form=Form.ELEMENTWISE, ufunc=ufunc)
    return _writing(kernel, count, None)


def _scatter(ufunc: np.ufunc, target: Any, *args: Any) -> None:
    """`ufunc.at`, which of itself would write to a borrowed array, read-only or not."""
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError("output array is read-only")
    ufunc.at(target, *args)


@functools.lru_cache(maxsize=1024)
def function_kernel(fn: Callable[..., Any] | str, count: int, keywords: tuple[str, ...]) -> Kernel:
    """Return the kernel of a NumPy function, or of the array method named `fn`."""
    is_method = isinstance(fn, str)
    name = fn if isinstance(fn, str) else fn.__name__
    kernel = Kernel(name=name, fn=fn, keywords=keywords, **_traits(name, count, keywords))
    if name in _READ_ONLY_VIEWS:
        kernel = dataclasses.replace(kernel, fn=functools.partial(_read_only_view, fn))
    option = _WRITING_OPTIONS.get(name)
    if (
        name in (_WRITING_METHODS if is_method else _WRITING_FUNCTIONS)
        or option in keywords
        or (option is not None and count > _position(fn, option))
    ):
        return _writing(kernel, count, 0)
    out = _position(fn, "out")
    return _writing(kernel, count, out if count > out else None)


def _read_only_view(fn: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
    """Hide the view's base, or it would pass for one that is read-only just while borrowed."""
    view = getattr(args[0], fn)(*args[1:], **kwargs) if isinstance(fn, str) else fn(*args, **kwargs)
    if not isinstance(view, np.ndarray) or view.flags.writeable or view.dtype.kind == "T":
        return view  # `as_strided` takes no variable-width strings
    return np.lib.stride_tricks.as_strided(view, subok=True, writeable=False)


def _traits(name: str, count: int, keywords: tuple[str, ...]) -> dict[str, Any]:
    plain = set(keywords) <= {"min", "max", "a_min", "a_max"}
    if plain and (name == "clip" or (name, count) in (("where", 3), ("astype", 2))):
        cost = costs.elementwise(element_cost(name))
        return {"form": Form.ELEMENTWISE, "cost": cost, "aliases": ()}
    given = ("ord" if name == "norm" else "axis",) * (count - 1) + keywords
    if name in _REDUCTIONS and sorted(given) in (["axis"], ["axis", "keepdims"]):
        return {"form": Form.REDUCTION, "cost": costs.linear(element_cost(name)), "aliases": ()}
    fills = name in _FILLS and count <= 2 and "shape" not in keywords
    if fills or name in _REDUCTIONS or name in _LIKE_REDUCTIONS:
        return {"form": Form.SHAPED, "cost": costs.linear(5), "aliases": ()}
    if name in ("dot", "inner"):
        return {"form": Form.SHAPED, "cost": costs.product, "aliases": ()}
    if name in _COPIES or name in _SORTS:
        return {"cost": costs.linear(100 if name in _SORTS else 5), "aliases": ()}
    if name in _MAYBE_COPIES:
        return {"cost": costs.linear(10)}
    if name in _VIEWS:
        return {"form": Form.VIEW, "cost": costs.view}
    if name in _SPLITS:
        return {"form": Form.VIEW, "cost": costs.linear(50)}
    if name in ("reshape", "ravel"):
        return {"form": Form.VIEW if name == "reshape" else Form.OTHER, "cost": costs.reshape}
    return {"form": Form.SHAPED} if name in ("einsum", "tensordot") else {}


def _position(fn: Callable[..., Any] | str, parameter: str) -> int:
    """Return where `parameter` comes among the positional ones, or a number past them all."""
    name = fn if isinstance(fn, str) else fn.__name__
    try:
        signature = inspect.signature(getattr(np.ndarray, fn) if isinstance(fn, str) else fn)
    except ValueError:
        signature = inspect.Signature()
    for position, found in enumerate(signature.parameters.values()):
        if found.name == parameter and found.kind <= found.POSITIONAL_OR_KEYWORD:
            return position
    if name in _OUT_POSITIONS:
        return _OUT_POSITIONS[name]
    if isinstance(fn, str) and not signature.parameters and callable(getattr(np, fn, None)):
        return _position(getattr(np, fn), parameter)
    return 1 << 30


def _writing(kernel: Kernel, count: int, target: int | None) -> Kernel:
    """Mark `kernel` as changing its operand `target`, if any, and its `out=`."""
    writes: tuple[int, ...] = () if target is None else (target,)
    if "out" in kernel.keywords:
        writes += (count + kernel.keywords.index("out"),)
    if not writes:
        return kernel
    return dataclasses.replace(
        kernel, form=Form.OTHER, effect=Effect.CONCURRENT, aliases=writes, writes=writes, ufunc=None
    )
