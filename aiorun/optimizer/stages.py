"""Sorts the steps of a fused kernel into stages, each of which is one walk over one shape."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiorun.graph.analysis import reduction_options
from aiorun.graph.kernel import Form
from aiorun.graph.program import Node

Shape = tuple[int, ...]

_LONGEST_ROW = 1 << 15  # elements; a block holds whole rows if it is to reduce them


class Stage(NamedTuple):
    """Steps whose results have `shape`, or else one number for each row of that shape.

    A stage with no shape cannot be cut into blocks.
    """

    shape: Shape
    steps: dict[int, Node]
    shapes: dict[int, Shape]  # of each step's result

    @property
    def reduces(self) -> bool:
        return any(node.kernel.form is Form.REDUCTION for node in self.steps.values())


def stages(steps: dict[int, Node], values: Sequence[Any]) -> Iterator[Stage]:
    """Yield stages in an order that works. The caller runs each, into `values`, before the next."""
    has_rows = all(_is_row_major(value) for value in values if type(value) is np.ndarray)
    waiting: dict[int, Stage] = {}  # the stage of each step that has not run
    by_shape: dict[Shape, Stage] = {}

    def flush() -> list[Stage]:
        """Smallest first, as broadcasting only enlarges."""
        ordered = [by_shape.pop(shape) for shape in sorted(by_shape, key=_rank)]
        waiting.clear()
        return ordered

    def shape_of(index: int) -> Shape:
        if index in waiting:
            return waiting[index].shapes[index]
        return values[index].shape if type(values[index]) is np.ndarray else ()

    for index, node in steps.items():
        if node.kernel.form is Form.REDUCTION:
            walked = shape_of(node.inputs[0])
            options = {name: values[i] for name, i in reduction_options(node).items()}
            is_last = len(walked) > 1 and options["axis"] in (-1, len(walked) - 1)
            if not (has_rows and is_last and walked[-1] <= _LONGEST_ROW):
                yield from flush()
                yield Stage((), {index: node}, {})
                continue
            shape = (*walked[:-1], 1) if options.get("keepdims") else walked[:-1]
        else:
            distinct = set(map(shape_of, node.inputs)) - {()}
            walked = shape = (
                distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
            )
            if node.kernel.form is Form.UPDATE and shape != shape_of(node.inputs[0]):
                raise NotImplementedError("an update cannot enlarge its array")
            for source in node.inputs:  # work on the rows' numbers stays with the rows
                if source in waiting and shape_of(source) == shape:
                    walked = waiting[source].shape
        if 0 in walked:
            raise NotImplementedError("there is nothing to walk")
        earlier = {waiting[i].shape for i in node.inputs if i in waiting} - {walked}
        if any(_rank(other) >= _rank(walked) for other in earlier):
            yield from flush()
        stage = waiting[index] = by_shape.setdefault(walked, Stage(walked, {}, {}))
        stage.steps[index], stage.shapes[index] = node, shape
    yield from flush()


def _rank(shape: Shape) -> tuple[int, int]:
    return math.prod(shape), len(shape)


def _is_row_major(array: np.ndarray[Any, Any]) -> bool:
    strides = [stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
    return strides == sorted(strides, reverse=True) and min(strides, default=1) > 0
