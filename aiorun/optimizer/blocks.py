"""Walks element-wise steps over large arrays, a cache-sized block at a time, on several threads."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiorun.graph.program import Node
from aiorun.graph.site import NOWHERE, apply, gatherer
from aiorun.runtime import current_runtime

SMALLEST_BLOCKED = 1 << 16  # elements
_BLOCK_BYTES = 1 << 19  # of one buffer; with less, the threads would mostly wait for the GIL
_SCRATCH_BYTES = 1 << 22  # of all of one thread's buffers

Array = np.ndarray[Any, Any]
Block = tuple[slice, ...]


def run_in_blocks(
    steps: dict[int, Node], shape: tuple[int, ...], values: list[Any], kept: set[int]
) -> None:
    """Run `steps`, whose results all have `shape`, and store in `values` those that are `kept`."""
    sources = {i for node in steps.values() for i in node.inputs if i not in steps}
    arrays = {
        i: np.expand_dims(values[i], tuple(range(len(shape) - values[i].ndim)))
        for i in sources
        if type(values[i]) is np.ndarray and values[i].ndim
    }
    samples = _sample(steps, arrays, values)
    outputs = {i: np.empty_like(samples[i], shape=shape) for i in steps if i in kept}
    for index, output in outputs.items():
        values[index] = output

    # Walk in the order of memory: a transposed operand gives a transposed result.
    strides = samples[max(steps)].strides
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    walk = _Walk(steps, values, {i: samples[i].dtype for i in steps}, set(outputs))
    walk.arrays = [(i, array.transpose(axes)) for i, array in (arrays | outputs).items()]

    runtime = current_runtime()
    size = min(walk.block_size, max(SMALLEST_BLOCKED, math.prod(shape) // runtime.intra_op_threads))
    blocks = _cut([shape[axis] for axis in axes], size)
    runtime.compute.run_blocks(walk.run, blocks, runtime.intra_op_threads)


def _sample(steps: dict[int, Node], arrays: dict[int, Array], values: list[Any]) -> list[Any]:
    """Run the steps on a corner of each array, to learn the dtypes and layouts that NumPy picks."""
    samples = values.copy()
    for index, array in arrays.items():
        samples[index] = array[(slice(2),) * array.ndim]
    for index, node in steps.items():
        args = [samples[i] for i in node.inputs]
        # The last bit of a complex product depends on where in the array it falls.
        if any(type(arg) is np.ndarray and arg.dtype.kind == "c" for arg in args):
            raise NotImplementedError("blocks are for real numbers")
        samples[index] = apply(node.kernel, args)
        if samples[index].dtype.kind not in "biuf":
            raise NotImplementedError("blocks are for real numbers")
    return samples


def _cut(shape: list[int], size: int) -> Iterator[Block]:
    """Yield blocks of at most `size` elements, cutting as few of the inner axes as will do."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    rows = size // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            yield *(slice(at, at + 1) for at in outer), slice(start, start + rows)


class _Walk:
    """Runs the steps on one block, in buffers that each thread uses again and again."""

    def __init__(
        self, steps: dict[int, Node], values: list[Any], dtypes: dict[int, Any], outputs: set[int]
    ) -> None:
        self.values = values
        self.arrays: list[tuple[int, Array]] = []
        self.traps: Any = np.geterr()
        self.buffers: dict[int, Any] = {}  # the slot of each in `values`, and its dtype
        self.scratch: dict[int, dict[int, Array]] = {}  # by worker
        self.steps: list[tuple[Any, Any, int, bool]] = []
        self.full = max(steps)

        last_use = {source: index for index, node in steps.items() for source in node.inputs}
        slots, spare = list(range(len(values))), list[int]()
        for index, (kernel, inputs, _) in steps.items():
            operands = [slots[i] for i in inputs]
            spare += {slots[i] for i in inputs if last_use[i] == index and slots[i] in self.buffers}
            if index not in outputs:
                fitting = [slot for slot in spare if self.buffers[slot] == dtypes[index]]
                if fitting:
                    spare.remove(fitting[-1])
                    slots[index] = fitting[-1]
                self.buffers[slots[index]] = dtypes[index]
            if kernel.ufunc is not None:
                self.steps.append((kernel.ufunc, gatherer(operands), slots[index], True))
            else:
                self.steps.append((NOWHERE.bind(kernel, operands), None, slots[index], False))
        widest = max(dtype.itemsize for dtype in dtypes.values())
        in_all = sum(dtype.itemsize for dtype in self.buffers.values())
        self.block_size = min(_BLOCK_BYTES // widest, _SCRATCH_BYTES // max(in_all, 1))

    def run(self, block: Block, worker: int) -> None:
        values = self.values.copy()
        for index, array in self.arrays:
            cuts = [cut if length > 1 else slice(None) for cut, length in zip(block, array.shape)]  # noqa: B905
            values[index] = array[tuple(cuts)]
        shape = values[index].shape  # the outputs come last
        if worker not in self.scratch:
            self.scratch[worker] = {
                slot: np.empty(self.block_size, dtype) for slot, dtype in self.buffers.items()
            }
        for slot, buffer in self.scratch[worker].items():
            values[slot] = buffer[: math.prod(shape)].reshape(shape)
        with np.errstate(**self.traps):
            for fn, gather, slot, fills in self.steps:
                if fills:
                    fn(*gather(values), out=values[slot])
                elif slot in self.buffers:  # its new array serves as well as the buffer
                    values[slot] = fn(values)
                else:
                    values[slot][...] = fn(values)
