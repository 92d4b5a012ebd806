"""The one path that every operation on a proxy takes."""

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, signature
from itertools import repeat
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from aiorun.data.vectorize.batch import (
    NAMED_OPERANDS,
    Array,
    Batch,
    Call,
    Captured,
    ChunkRefusal,
    Refusal,
    Rule,
)
from aiorun.data.vectorize.rules import RULES

# The most that one value may take for all the elements of an attempt. It bounds memory when small
# elements have large temporaries. Smaller blocks would repeat the cost of the proxies too often.
BLOCK_BYTES = 2 << 20

_NUMERIC = frozenset(np.dtype(code) for code in "?bhilqBHILQefd")
_PLAIN = (int, float, str, np.dtype, type, range, type(None), type(...))


class TooWide(Refusal):
    """A value is too large to hold for this many elements."""

    def __init__(self, element_bytes: int) -> None:
        super().__init__("its arrays are so large that single calls are as fast")
        self.element_bytes = element_bytes


def is_numeric(value: Any) -> bool:
    """Whether `value` is a plain, non-empty NumPy array or scalar of real numbers or booleans."""
    if type(value) is np.ndarray:
        return value.dtype in _NUMERIC and value.size > 0 and value.flags.aligned
    return isinstance(value, np.generic) and value.dtype in _NUMERIC


def apply(
    proxy: Batch, key: object, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Compute `op(*args, **kwargs)`, which involves `proxy`, by the rule registered for `key`."""
    rule, operand_places = _find_rule(key, len(args), tuple(kwargs))
    count = proxy._attempt.count
    if proxy._attempt.has_stand_ins:
        args = Captured.unwrap(args)
        kwargs = {name: Captured.unwrap(value) for name, value in kwargs.items()}
    varying: set[int | str] = set()
    sample_args = [_sample(value, place, varying) for place, value in enumerate(args)]
    sample_kwargs = {name: _sample(value, name, varying) for name, value in kwargs.items()}
    if not varying <= operand_places:
        raise Refusal(f"an option of {_name(key)} depends on the data")
    if "ddof" in kwargs and not _has_freedom(*sample_args, **sample_kwargs):
        # NumPy reports this with `warnings.warn`, which cannot be caught for one thread alone.
        raise Refusal("it takes a variance with no degrees of freedom")

    result = op(*sample_args, **sample_kwargs)
    several = isinstance(result, tuple | list)
    for sample in result if several else (result,):
        if not is_numeric(sample):
            raise Refusal(f"{_name(key)} gives it something other than NumPy's real numbers")
        if sample.nbytes * count > BLOCK_BYTES:
            raise TooWide(sample.nbytes)

    rows = rule(Call(op, result, count), *args, **kwargs)
    if rows is None:
        rows = _one_by_one(op, args, kwargs, count, several)
    source = args[0] if isinstance(args[0], Batch) else proxy
    if several:
        return type(result)(_wrap(*pair, source) for pair in zip(rows, result, strict=True))
    return _wrap(rows, result, source)


def _name(key: object) -> str:
    return f"`.{key}()`" if isinstance(key, str) else f"`{getattr(key, '__name__', key)}`"


@functools.cache
def _find_rule(key: object, positional: int, keywords: tuple[str, ...]) -> tuple[Rule, set[Any]]:
    """The rule for a call, and the positions and keywords at which it takes batches."""
    if key not in RULES:
        raise Refusal(f"it uses {_name(key)}, which has no batching rule")
    accepted = signature(RULES[key])
    try:
        places = accepted.bind(None, *range(positional), **{name: name for name in keywords})
    except TypeError:
        raise Refusal(f"it passes {_name(key)} an argument that has no batching rule") from None
    operands: set[int | str] = set()
    for name, place in places.arguments.items():
        if name in NAMED_OPERANDS or accepted.parameters[name].kind is Parameter.POSITIONAL_ONLY:
            operands.update(place if isinstance(place, tuple) else [place])
    return RULES[key], operands


def _has_freedom(a: Any, axis: Any = None, *, ddof: float, **_: Any) -> Any:
    return ddof < np.prod(a.shape if axis is None else np.take(a.shape, axis))


def _sample(value: Any, place: int | str, varying: set[int | str]) -> Any:
    """An argument as the first element sees it. Adds its `place` to `varying` if it has batches."""
    if isinstance(value, Batch):
        varying.add(place)
        value = value._sample
    elif type(value) in (tuple, list):
        return type(value)([_sample(item, place, varying) for item in value])
    elif isinstance(value, slice):
        if any(isinstance(end, Batch) for end in (value.start, value.stop, value.step)):
            raise Refusal("the bounds of a slice depend on the data")
        return value
    elif isinstance(value, _PLAIN):
        return value
    if not is_numeric(value):
        raise Refusal("it computes with something other than NumPy's real numbers")
    return value


def _elements(value: Any, count: int) -> Iterable[Any]:
    """`value` as each element in turn sees it."""
    if type(value) in (tuple, list) and value:
        return map(type(value), zip(*[_elements(item, count) for item in value], strict=True))
    if not isinstance(value, Batch):
        return repeat(value, count)
    if isinstance(value._sample, np.ndarray) and value._sample.ndim == 0:
        return (value._rows[index, ...] for index in range(count))
    return value._rows


def _one_by_one(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], count: int, several: bool
) -> Any:
    if kwargs:
        calls = zip(_elements(args, count), _elements([*kwargs.values()], count), strict=True)
        results = [op(*each, **dict(zip(kwargs, named, strict=True))) for each, named in calls]
    else:
        results = list(map(op, *[_elements(arg, count) for arg in args]))
    return [np.array(part) for part in zip(*results, strict=True)] if several else np.array(results)


def _wrap(rows: Array, sample: Any, source: Batch) -> Batch:
    """Make a batch of a rule's result, and establish what `Batch` promises about its memory."""
    if rows.dtype != sample.dtype or rows.shape != (source._attempt.count, *sample.shape):
        raise ChunkRefusal("the dtype or shape of a value depends on the data")
    if sample is source._sample and isinstance(sample, np.ndarray):
        return source
    is_view = isinstance(sample, np.ndarray) and np.may_share_memory(sample, source._sample)
    rows_are_view = np.may_share_memory(rows, source._rows)
    if is_view and not rows_are_view and sample.flags.writeable:
        raise Refusal("it takes a view of a temporary at a place that depends on the data")
    if is_view and rows_are_view:
        if rows.strides[1:] != sample.strides:  # They may differ along axes of length one.
            rows = as_strided(rows, strides=(rows.strides[0], *sample.strides))
    elif rows_are_view or rows.strides[1:] != sample.strides or not rows.flags.writeable:
        rows = _copy_with_strides(rows, sample)
    return type(source)(source._attempt, rows, sample)


def _copy_with_strides(rows: Array, sample: Any) -> Array:
    steps = list(zip(sample.shape, sample.strides, strict=True))
    reach = sample.itemsize + sum((length - 1) * abs(stride) for length, stride in steps)
    if reach != sample.nbytes:
        raise Refusal("it takes a strided view at a place that depends on the data")
    start = sum((1 - length) * stride for length, stride in steps if stride < 0)
    memory = np.empty(rows.size, rows.dtype)
    copy: Array = np.ndarray(rows.shape, rows.dtype, memory, start, (reach, *sample.strides))
    copy[...] = rows
    return copy
