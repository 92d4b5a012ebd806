"""Rules for operations that move numbers without changing them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from aiorun.data.vectorize.batch import Array, Batch, Call, row_axis, rule, sample_of
from aiorun.data.vectorize.rules.elementwise import cast, converts_like_a_cast


@rule(np.ravel, np.copy, np.atleast_1d, np.atleast_2d, np.atleast_3d, "ravel", "flatten", "copy")
def _same_order(call: Call, x: Batch, /) -> Any:
    return x._rows.reshape(call.shape)


@rule(np.reshape, np.squeeze, np.expand_dims, "squeeze")
def _reshape(call: Call, x: Batch, /, shape: Any = None, *, axis: Any = None) -> Any:
    return _same_order(call, x)


@rule("reshape")
def _reshape_method(call: Call, x: Batch, /, *shape: Any) -> Any:
    return _same_order(call, x)


@rule(np.transpose)
def _transpose(call: Call, x: Batch, /, axes: Any = None) -> Any:
    order = range(x._sample.ndim)[::-1] if axes is None else np.ravel(axes)
    return x._rows.transpose(0, *map(row_axis, order))


@rule("transpose")
def _transpose_method(call: Call, x: Batch, /, *axes: Any) -> Any:
    return _transpose(call, x, axes[0] if len(axes) == 1 else axes or None)


@rule(np.swapaxes, np.moveaxis, "swapaxes")
def _move_axes(call: Call, x: Batch, /, first: Any, second: Any) -> Any:
    return call.op(x._rows, row_axis(first), row_axis(second))


@rule(np.flip)
def _flip(call: Call, x: Batch, /, axis: Any = None) -> Any:
    return np.flip(x._rows, row_axis(tuple(range(x._sample.ndim)) if axis is None else axis))


@rule(np.flipud, np.fliplr)
def _flip_named(call: Call, x: Batch, /) -> Any:
    return _flip(call, x, 0 if call.op is np.flipud else 1)


@rule(np.rot90)
def _rot90(call: Call, x: Batch, /, k: int = 1, axes: Any = (0, 1)) -> Any:
    return np.rot90(x._rows, k, row_axis(axes))


@rule(np.broadcast_to)
def _broadcast_to(call: Call, x: Batch, /, shape: Any) -> Any:
    return np.broadcast_to(call.aligned(x), call.shape)


@rule(np.roll)
def _roll(call: Call, x: Batch, /, shift: Any, axis: Any = None) -> Any:
    if x._sample.ndim == 0:
        return None
    if axis is None:
        return np.roll(x._rows.reshape(call.size, -1), shift, 1).reshape(call.shape)
    return np.roll(x._rows, shift, row_axis(axis))


@rule(np.repeat, "repeat")
def _repeat(call: Call, x: Batch, /, repeats: Any, axis: Any = None) -> Any:
    if axis is None or x._sample.ndim == 0:
        return np.repeat(x._rows.reshape(call.size, -1), repeats, 1)
    return np.repeat(x._rows, repeats, row_axis(axis))


@rule(np.tile)
def _tile(call: Call, x: Batch, /, reps: Any) -> Any:
    return np.tile(call.aligned(x), reps)


@rule(np.pad)
def _pad(
    call: Call, x: Batch, /, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0
) -> Any:
    copying = mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    if not copying or np.ndim(constant_values):
        return None
    widths = [(0, 0), *np.broadcast_to(pad_width, (x._sample.ndim, 2))]
    options = {"constant_values": constant_values} if mode == "constant" else {}
    return np.pad(x._rows, widths, mode, **options)


@rule(np.zeros_like, np.ones_like)
def _filled(call: Call, x: Batch, /, dtype: Any = None) -> Any:
    return np.broadcast_to(call.result, call.shape)


@rule(np.full_like)
def _full_like(call: Call, x: Batch, /, fill_value: Any, dtype: Any = None) -> Any:
    return _filled(call, x)


@rule(np.split, np.array_split)
def _split(call: Call, x: Batch, /, sections: Any, axis: int = 0) -> Any:
    return call.op(x._rows, sections, row_axis(axis))


def _parts(call: Call, parts: Any) -> list[Array]:
    """The rows of each part, in the result's dtype."""
    dtype = call.result.dtype
    return [call.rows(part).astype(dtype, copy=False) for part in parts]


@rule(np.array, np.asarray)
def _array(call: Call, nested: Any, /, dtype: Any = None) -> Any:
    if isinstance(nested, Batch) and isinstance(nested._sample, np.ndarray):
        return (
            nested._rows if call.result is nested._sample else cast(nested._rows, call.result.dtype)
        )
    rows = _filled(call, nested).copy()
    for place, batch in _batches_in(nested, (slice(None),)):
        if not converts_like_a_cast(batch._rows.dtype, rows.dtype):
            return None
        rows[place] = batch._rows
    return rows


def _batches_in(nested: Any, place: tuple[Any, ...]) -> Iterator[tuple[Any, Batch]]:
    if isinstance(nested, Batch):
        yield place, nested
    elif isinstance(nested, tuple | list):
        for index, item in enumerate(nested):
            yield from _batches_in(item, (*place, index))


@rule(np.concatenate)
def _concatenate(call: Call, parts: Any, /, axis: Any = 0) -> Any:
    if axis is None:
        return None
    return np.concatenate(_parts(call, parts), row_axis(axis))


@rule(np.stack)
def _stack(call: Call, parts: Any, /, axis: int = 0) -> Any:
    return np.stack(_parts(call, parts), row_axis(axis))


@rule(np.hstack, np.vstack, np.dstack, np.column_stack)
def _stack_named(call: Call, parts: Any, /) -> Any:
    # Each of these gives its parts some axes of length one, then concatenates them.
    shapes = [call.op([sample_of(part)]).shape for part in parts]
    rows = [
        part.reshape(-1, *shape) for part, shape in zip(_parts(call, parts), shapes, strict=True)
    ]
    axis = {np.vstack: 0, np.dstack: 2}.get(call.op, min(1, call.result.ndim - 1))
    return np.concatenate(rows, axis + 1)


@rule(np.append)
def _append(call: Call, first: Any, second: Any, /, axis: Any = None) -> Any:
    if axis is not None:
        return _concatenate(call, [first, second], axis)
    return np.concatenate(
        [part.reshape(call.size, -1) for part in _parts(call, [first, second])], 1
    )
