"""Rules for operations that treat each number on its own."""

import itertools
import operator
from typing import Any

import numpy as np

from aiorun.data.vectorize.batch import Array, Batch, Call, rule, sample_of

_IN_PLACE = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
        *("and", "or", "xor", "lshift", "rshift"),
    )
}


@rule(operator.truediv, operator.floordiv, operator.mod, operator.pos, operator.invert)
@rule(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
@rule(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
@rule(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.fmod)
@rule(np.negative, np.positive, np.absolute, np.fabs, np.sign, np.square, np.sqrt)
@rule(np.less, np.less_equal, np.equal, np.not_equal, np.greater, np.greater_equal)
@rule(np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
@rule(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift)
@rule(np.floor, np.ceil, np.trunc, np.rint, np.isnan, np.isinf, np.isfinite, np.heaviside)
@rule(np.maximum, np.minimum, np.deg2rad, np.rad2deg, np.radians, np.degrees, np.gcd, np.lcm)
def _exact(call: Call, /, *operands: Any) -> Any:
    """These have one right answer, whichever of its loops NumPy picks."""
    return call.op(*map(call.aligned, operands))


@rule(divmod, np.divmod, np.modf)
def _exact_pair(call: Call, /, *operands: Any) -> Any:
    return _exact(call._replace(result=call.result[0]), *operands)


@rule(operator.add, operator.sub, operator.mul, operator.neg, operator.abs)
def _arithmetic(call: Call, /, *operands: Any) -> Any:
    if isinstance(call.result, np.integer):
        # Integer scalars warn when they overflow, and arrays do not.
        limits = np.iinfo(call.result.dtype)
        for corner in itertools.product(*map(_extremes, operands)):
            if not limits.min <= call.op(*corner) <= limits.max:
                return None
    return _exact(call, *operands)


def _extremes(value: Any) -> tuple[int, ...]:
    if isinstance(value, Batch):
        return int(value._rows.min()), int(value._rows.max())
    return (int(value),)


@rule(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.cbrt)
@rule(np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.arctan2, np.hypot)
@rule(np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh, np.logaddexp, np.logaddexp2)
def _approximated(call: Call, /, *operands: Any) -> Any:
    """NumPy's SIMD and scalar loops round these differently, and it picks one by the strides."""
    backwards = any(
        stride < 0 for operand in operands for stride in getattr(sample_of(operand), "strides", ())
    )
    if backwards or call.result.dtype == np.float16:
        return None
    aligned = [call.aligned(operand) for operand in operands]
    return call.op(*[a.copy() if min(getattr(a, "strides", ()) or [0]) < 0 else a for a in aligned])


@rule(operator.pow, np.power)
def _power(call: Call, base: Any, exponent: Any, /) -> Any:
    if call.op is operator.pow and isinstance(call.result, np.generic):
        return None  # Scalars use the C library's `pow`.
    if isinstance(exponent, Batch) or np.ndim(exponent):
        # An exponent that is constant along NumPy's inner loop may become a square or a root.
        return _exact(call, base, exponent) if call.result.dtype.kind in "iu" else None
    return _approximated(call, base, exponent) if call.result.size > 1 else None


@rule(np.reciprocal)
def _reciprocal(call: Call, x: Batch, /) -> Any:
    return _exact(call, x) if call.result.dtype.kind == "f" else None


@rule(*_IN_PLACE)
def _in_place(call: Call, target: Batch, other: Any, /) -> Any:
    if call.op is operator.ipow:
        return None
    np.copyto(target._rows, _IN_PLACE[call.op](target._rows, call.aligned(other)), "same_kind")
    return target._rows


@rule(np.where)
def _where(call: Call, condition: Any, x: Any, y: Any, /) -> Any:
    return _exact(call, condition, x, y)


@rule(np.isclose)
def _isclose(call: Call, a: Any, b: Any, /, *, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    if np.ndim(rtol) or np.ndim(atol):
        return None
    return np.isclose(call.aligned(a), call.aligned(b), rtol, atol)


@rule(np.clip, "clip")
def _clip(
    call: Call, x: Any, /, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    rows = np.clip(call.aligned(x), *map(call.aligned, bounds))
    varying = any(isinstance(bound, Batch) or np.ndim(bound) for bound in bounds)
    # The loops for constant and for varying bounds choose differently between 0.0 and -0.0.
    if rows.dtype.kind == "f" and (varying or call.result.size == 1) and not rows.all():
        return None
    return rows


@rule(np.round, np.around, "round")
def _round(call: Call, x: Batch, /, decimals: int = 0) -> Any:
    return np.round(x._rows, decimals) if decimals >= 0 or call.result.dtype.kind == "f" else None


@rule(np.nan_to_num)
def _nan_to_num(
    call: Call, x: Batch, /, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    return np.nan_to_num(x._rows, nan=nan, posinf=posinf, neginf=neginf)


@rule(np.astype, "astype")
def _astype(call: Call, x: Batch, /, dtype: Any, *, copy: bool = True) -> Any:
    if call.result is x._sample and isinstance(call.result, np.ndarray):
        return x._rows
    return cast(x._rows, call.result.dtype)


def cast(rows: Array, dtype: np.dtype[Any]) -> Array | None:
    """A copy of `rows` as `dtype`, or None if C leaves the conversion of some value undefined."""
    if rows.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min - 1 < float(rows.min()) <= float(rows.max()) < limits.max + 1:
            return None
    return rows.astype(dtype)


def converts_like_a_cast(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether storing scalars is like casting them. An integer that does not fit is an error."""
    return np.can_cast(source, target) or source.kind == target.kind == "f"


@rule(np.isin)
def _isin(call: Call, x: Any, values: Any, /, *, invert: bool = False) -> Any:
    return None if isinstance(values, Batch) else np.isin(x._rows, values, invert=invert)


def _is_fixed_and_sorted(table: Any) -> bool:
    # NumPy starts each search from where the last one ended, which matters in an unsorted table.
    if isinstance(table, Batch):
        return False
    table = np.asarray(table)
    return bool((table[:-1] < table[1:]).all())


@rule(np.searchsorted)
def _searchsorted(call: Call, table: Any, x: Any, /, side: Any = "left") -> Any:
    return np.searchsorted(table, x._rows, side) if _is_fixed_and_sorted(table) else None


@rule(np.digitize)
def _digitize(call: Call, x: Any, /, bins: Any, right: bool = False) -> Any:
    return np.digitize(x._rows, bins, right) if _is_fixed_and_sorted(bins) else None


@rule(np.interp)
def _interp(call: Call, x: Any, xp: Any, fp: Any, /, left: Any = None, right: Any = None) -> Any:
    if isinstance(fp, Batch) or not _is_fixed_and_sorted(xp):
        return None
    return np.interp(call.rows(x), xp, fp, left, right)
