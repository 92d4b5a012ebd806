"""Turning elements into a batch, and a batch back into elements."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from aiorun.data.columns import (
    Columns,
    copy_column,
    is_branch,
    is_tensor,
    leaves,
    map_leaves,
    rebuild,
    untransposed,
)
from aiorun.errors import InvalidArgumentError

_NUMERIC = (int, float, complex, np.number, np.bool_, np.datetime64, np.ndarray)


def stack(items: Sequence[Any]) -> Any:
    """Stack arrays, tensors and numbers, through tuples and dicts. Anything else goes in lists."""
    if type(items) is Columns and all(map(_stacks, leaves(items.tree))):
        return map_leaves(lambda column: _native(copy_column(column)), items.tree)
    return _through_structure(lambda column, _: _stack(column), list(items), None)


def _native(batch: Any) -> Any:
    """NumPy keeps or drops a foreign byte order, depending on how the rows were joined."""
    if isinstance(batch, np.ndarray) and not batch.dtype.isnative:
        return batch.astype(batch.dtype.newbyteorder("="))
    return batch


def _stacks(column: Any) -> bool:
    return column.ndim > 1 or is_tensor(column) or column.dtype.kind in "biufcmM"


def _stack(column: list[Any]) -> Any:
    kinds = set(map(type, column))
    if kinds == {int}:
        try:
            return np.fromiter(column, np.int64, len(column))
        except OverflowError:  # NumPy's own choice could be floats, which would round them
            return np.array(column, np.uint64 if min(column) >= 0 and max(column) < 2**64 else "O")
    torch = sys.modules.get("torch")
    if torch and all(issubclass(kind, torch.Tensor) for kind in kinds):
        join = torch.stack
    elif all(issubclass(kind, _NUMERIC) for kind in kinds):
        join = np.ma.stack if any(hasattr(kind, "mask") for kind in kinds) else np.array
    else:
        return column
    try:
        return _native(join(column))
    except (ValueError, RuntimeError):
        shapes = list(dict.fromkeys(tuple(np.shape(item)) for item in column))
        if len(shapes) == 1:
            raise
    raise InvalidArgumentError(
        f"cannot stack shapes {shapes[0]} and {shapes[1]} into one batch: use padded_batch(), "
        "or batch(size, collate=list) to keep them apart"
    )


def pad(items: Sequence[Any], shapes: Any, values: Any) -> Any:
    """Like `stack`, but pad arrays and lists at the end of each axis until they are alike."""
    return _through_structure(_pad, list(items), (shapes, values))


def _pad(column: list[Any], options: tuple[Any, Any]) -> Any:
    shape, value = options
    tensors = all(map(is_tensor, column))
    if not (tensors or isinstance(column[0], (list, np.ndarray))):
        return _stack(column)
    arrays = column if tensors else [np.asarray(item) for item in column]
    shapes = [array.shape for array in arrays]
    sizes = (len(arrays), *_padded_shape(shapes, shape))
    if tensors:
        batch = column[0].new_full(sizes, value or 0)
    else:
        # An empty list has no dtype of its own, and must not turn integers into floats.
        typed = [a for a, item in zip(arrays, column, strict=True) if a.size or item is a]
        batch = _filled(sizes, np.result_type(*{array.dtype for array in typed or arrays}), value)
    for index, array in enumerate(arrays):
        batch[(index, *_corner(shapes[index]))] = array
    return batch


@lru_cache(1024)
def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _padded_shape(shapes: list[tuple[int, ...]], shape: Any) -> list[int]:
    if len(ranks := set(map(len, shapes))) > 1:
        raise InvalidArgumentError(f"cannot pad arrays that have {sorted(ranks)} axes to one shape")
    needed = [max(sizes) for sizes in zip(*shapes, strict=True)]
    wanted: Any = (
        [None] * len(needed) if shape is None else [shape] if np.isscalar(shape) else shape
    )
    if len(wanted) != len(needed) or any(
        size is not None and size < need for size, need in zip(wanted, needed, strict=True)
    ):
        raise InvalidArgumentError(
            f"elements that need shape {tuple(needed)} do not fit {shape}: "
            "raise that size, or give None for the axis"
        )
    return [need if size is None else size for size, need in zip(wanted, needed, strict=True)]


def _filled(shape: tuple[int, ...], dtype: np.dtype[Any], value: Any) -> np.ndarray:
    if value is None:
        return np.zeros(shape, dtype)
    # A Python number widens the dtype only if it is of a higher kind, as 0.5 is for integers.
    typed = np.asarray(value) if isinstance(value, str | bytes) else value
    return np.full(shape, value, np.result_type(dtype, typed))


def _through_structure(
    combine: Callable[[list[Any], Any], Any], items: list[Any], options: tuple[Any, ...] | None
) -> Any:
    """Apply `combine` to each leaf's column. An option may follow the structure, or cover it."""
    first = items[0]
    if not is_branch(first):
        return combine(items, options)
    keys: Any = first.keys() if isinstance(first, dict) else range(len(first))
    if isinstance(first, dict):
        unlike = [item for item in items if not isinstance(item, dict) or item.keys() != keys]
    else:
        unlike = [item for item in items if not isinstance(item, tuple) or len(item) != len(first)]
    if unlike:
        raise InvalidArgumentError(
            f"cannot batch {_describe(first)} with {_describe(unlike[0])}: give the elements one "
            "structure, or use batch(size, collate=list) to keep them apart"
        )
    for option in options or ():
        _check_follows(first, option)
    parts = []
    for key in keys:
        chosen = options and tuple(map(partial(_option_for, key), options))
        parts.append(_through_structure(combine, [item[key] for item in items], chosen))
    return rebuild(first, parts)


def _check_follows(item: Any, option: Any) -> None:
    misnamed = isinstance(option, dict) and isinstance(item, dict) and option.keys() - item.keys()
    miscounted = isinstance(option, tuple) and isinstance(item, tuple) and len(option) != len(item)
    if misnamed or miscounted:
        raise InvalidArgumentError(f"the padding option {option} does not match {_describe(item)}")


def _option_for(key: Any, option: Any) -> Any:
    if isinstance(option, dict):
        return option.get(key)
    return option[key] if isinstance(option, tuple) and isinstance(key, int) else option


def _describe(item: Any) -> str:
    if isinstance(item, dict):
        return f"a dict with keys {list(item)}"
    return f"a tuple of {len(item)}" if is_branch(item) else f"a {type(item).__name__}"


def unstack(batch: Any) -> Sequence[Any]:
    """Return the elements of `batch`."""
    if type(batch) is list:
        return batch.copy()
    columns = leaves(batch)
    for column in columns:
        if hasattr(column, "columns"):  # iterating over a data frame gives only their names
            raise InvalidArgumentError(
                f"a {type(column).__name__} is not an array: "
                "write {name: frame[name].to_numpy() for name in frame.columns}"
            )
        if not isinstance(column, list | range) and getattr(column, "ndim", 0) == 0:
            raise InvalidArgumentError(
                f"cannot unbatch a {type(column).__name__}: a batch is a list or an array, "
                "or a tuple or dict of them"
            )
    lengths = set(map(len, columns))
    if len(lengths) != 1:
        raise InvalidArgumentError(f"a batch's parts must have one length, not {sorted(lengths)}")
    return untransposed(batch, lengths.pop(), borrowed=True)
