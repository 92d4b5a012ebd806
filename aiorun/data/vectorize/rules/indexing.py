"""Rules for reading and writing by index."""

import operator
from typing import Any

import numpy as np

from aiorun.data.vectorize.batch import Array, Batch, Call, Refusal, row_axis, rule, sample_of
from aiorun.data.vectorize.rules.elementwise import converts_like_a_cast


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Batch) and entry._rows.dtype == bool


def _elements_last(rows: Array) -> Array:
    """Index arrays may move their axes to the front, but they never disturb the last one."""
    return rows.transpose(*range(1, rows.ndim), 0)


def _sparing_last(entries: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*entries, slice(None)) if any(each is ... for each in entries) else (*entries, ...)


@rule(operator.getitem)
def _getitem(call: Call, x: Any, key: Any, /) -> Any:
    entries = _entries(key)
    if any(map(_is_mask, entries)):
        raise Refusal("it selects by a mask, so shapes depend on the data; `np.where` would not")
    if not any(isinstance(entry, Batch) for entry in entries):
        rows = _elements_last(x._rows)[_sparing_last(entries)]
        return rows.transpose(-1, *range(rows.ndim - 1))
    samples = [np.asarray(sample_of(entry)) for entry in entries]
    if any(sample.dtype.kind not in "iu" for sample in samples):
        return None
    ndim = max(sample.ndim for sample in samples)
    indices = tuple(call.aligned(entry, ndim) for entry in entries)
    if not isinstance(x, Batch):
        return x[indices]
    return x._rows[(np.arange(call.size).reshape(-1, *[1] * ndim), *indices)]


@rule(np.take, "take")
def _take(call: Call, x: Any, /, indices: Any, axis: Any = None) -> Any:
    if not isinstance(x, Batch):
        return np.take(x, call.rows(indices), axis) if axis in (None, 0) else None
    if isinstance(indices, Batch) or x._sample.ndim == 0:
        return None
    if axis is None:
        return np.take(x._rows.reshape(call.size, -1), indices, 1)
    return np.take(x._rows, indices, row_axis(axis))


def assign(target: Any, key: Any, value: Any) -> Any:
    """`target[key] = value`, as an operation with a result."""
    target[key] = value
    return target


@rule(assign)
def _assign(call: Call, target: Batch, key: Any, value: Any, /) -> Any:
    entries, rows, sample = _entries(key), target._rows, sample_of(value)
    if any(map(_is_mask, entries)) and np.ndim(sample):
        raise Refusal("it assigns through a mask, so shapes depend on the data")
    if isinstance(value, Batch):
        if not converts_like_a_cast(sample.dtype, rows.dtype):
            return None
        if np.may_share_memory(value._rows, rows):
            return None
    elif isinstance(value, list | tuple):
        return None
    else:
        value = assign(np.empty(np.shape(value), rows.dtype), ..., value)

    if _is_mask(key) and key._rows.shape == rows.shape and key is not target:
        np.copyto(rows, call.aligned(value), where=key._rows)
    elif all(each is None or each is ... or type(each) in (int, slice) for each in entries):
        source = _elements_last(value._rows) if isinstance(value, Batch) else value[..., None]
        _elements_last(rows)[_sparing_last(entries)] = source
    elif isinstance(key, Batch) and isinstance(key._sample, np.integer) and not np.ndim(sample):
        rows[np.arange(call.size), key._rows] = call.aligned(value, rows.ndim - 2)
    else:
        return None
    return rows
