"""Rules for operations along an axis: reductions, running totals and sorting."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from aiorun.data.vectorize.batch import Array, Batch, Call, row_axis, rule


def _axes(x: Batch, axis: Any) -> Any:
    if axis is None or x._sample.ndim == 0:
        return tuple(range(1, x._rows.ndim))
    return row_axis(normalize_axis_tuple(axis, x._sample.ndim))


def _lanes(x: Batch, axis: Any) -> tuple[Array, int]:
    """The rows and their axis, for an operation that flattens its input when given no axis."""
    if axis is None or x._sample.ndim == 0:
        return x._rows.reshape(len(x._rows), -1), 1
    return x._rows, row_axis(axis)


def _in_summation_order(x: Batch) -> Array | None:
    """Rows that NumPy will add in the order in which it adds each element, if there are such.

    It adds pairwise along the axis that is innermost in memory, a buffer at a time, and in
    sequence along the others. It rounds half floats whenever it leaves its inner loop.
    """
    sample = x._sample
    if sample.size > np.getbufsize() or sample.dtype == np.float16:
        return None
    if not (sample.flags.c_contiguous or (sample.ndim == 1 and sample.strides[0] > 0)):
        return None
    return np.ascontiguousarray(x._rows)


@rule(np.sum, np.prod, np.mean, np.nansum, "sum", "prod", "mean")
def _sum(call: Call, x: Batch, /, axis: Any = None, dtype: Any = None, *, keepdims: Any = 0) -> Any:
    return _accumulate(call, x, axis, dtype)


@rule(np.std, np.var, "std", "var")
def _variance(
    call: Call, x: Batch, /, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False
) -> Any:
    return _accumulate(call, x, axis, None, ddof=ddof)


def _accumulate(call: Call, x: Batch, axis: Any, dtype: Any, **options: Any) -> Any:
    if call.result.dtype.kind == "f":
        rows = None if call.result.dtype == np.float16 else _in_summation_order(x)
    else:
        rows = x._rows if dtype is None or x._rows.dtype.kind != "f" else None
    if rows is None:
        return None
    return call.op(rows, axis=_axes(x, axis), dtype=dtype, **options).reshape(call.shape)


@rule(np.any, np.all, np.count_nonzero, "any", "all")
def _count(call: Call, x: Batch, /, axis: Any = None, *, keepdims: Any = False) -> Any:
    return call.op(x._rows, axis=_axes(x, axis)).reshape(call.shape)


@rule(np.max, np.min, np.amax, np.amin, np.ptp, "max", "min")
def _extreme(call: Call, x: Batch, /, axis: Any = None, *, keepdims: Any = False) -> Any:
    rows = _count(call, x, axis)
    if rows.dtype.kind == "f" and not rows.all() and _has_negative_zero(x._rows):
        return None  # Whether 0.0 or -0.0 wins depends on the order of the comparisons.
    return rows


def _has_negative_zero(rows: Array) -> bool:
    return bool((np.signbit(rows) & (rows == 0)).any())


@rule(np.argmax, np.argmin, "argmax", "argmin")
def _position(call: Call, x: Batch, /, axis: Any = None, *, keepdims: Any = False) -> Any:
    return call.op(*_lanes(x, axis)).reshape(call.shape)


@rule(np.cumsum, np.cumprod, "cumsum", "cumprod")
def _running(call: Call, x: Batch, /, axis: Any = None) -> Any:
    return call.op(*_lanes(x, axis))


@rule(np.sort, np.argsort, "argsort")
def _sort(call: Call, x: Batch, /, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return call.op(*_lanes(x, axis), kind=kind, stable=stable)


@rule(np.median)
def _median(call: Call, x: Batch, /, axis: Any = None, *, keepdims: Any = False) -> Any:
    if isinstance(axis, tuple | list) or x._rows.dtype == np.float16:
        return None
    return call.op(*_lanes(x, axis)).reshape(call.shape)


@rule(np.quantile, np.percentile)
def _quantile(call: Call, x: Batch, /, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if isinstance(axis, tuple | list) or x._rows.dtype not in (np.float32, np.float64):
        return None
    rows, axis = _lanes(x, axis)
    return np.moveaxis(call.op(rows, q, axis), np.ndim(q), 0).reshape(call.shape)


@rule(np.diff)
def _diff(call: Call, x: Batch, /, n: int = 1, axis: int = -1) -> Any:
    return np.diff(x._rows, n, row_axis(axis))


@rule(np.linalg.norm)
def _norm(
    call: Call, x: Batch, /, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    rows = _in_summation_order(x)
    if rows is None or ord not in (None, 1, 2, np.inf):
        return None
    if axis is None and (ord is None or (ord == 2 and x._sample.ndim == 1)):
        # Here alone NumPy takes the root of a BLAS dot product.
        flat = rows.reshape(call.size, 1, -1).astype(call.result.dtype, copy=False)
        return np.sqrt(flat @ flat.mT).reshape(call.shape)
    axes = _axes(x, axis)
    return np.linalg.norm(rows, ord, axes).reshape(call.shape) if len(axes) == 1 else None
