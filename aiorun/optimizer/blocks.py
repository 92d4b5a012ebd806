"""Walks a stage over large arrays, a cache-sized block at a time, on several threads."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from aiorun.graph.numpy_kernels import operator_kernel
from aiorun.graph.program import Node
from aiorun.graph.site import NOWHERE, apply, gatherer
from aiorun.optimizer.stages import Stage
from aiorun.runtime import current_runtime

SMALLEST_BLOCKED = 1 << 16  # elements
_BLOCK_BYTES = 1 << 19  # of one buffer; with less, the threads would mostly wait for the GIL
_SCRATCH_BYTES = 1 << 22  # of all of one thread's buffers
_CACHE_LINE = 64  # bytes
_POWER = operator_kernel("pow", np.power)

Array = np.ndarray[Any, Any]
Block = tuple[slice, ...]


def run_in_blocks(stage: Stage, values: list[Any], kept: Container[int]) -> None:
    """Run the steps of `stage`, and store in `values` the results that are `kept`."""
    shape, steps = stage.shape, stage.steps
    sources = {i for node in steps.values() for i in node.inputs if i not in steps}
    arrays = {
        i: values[i][(None,) * (len(shape) - values[i].ndim)]
        for i in sources
        if type(values[i]) is np.ndarray and values[i].ndim
    }
    samples = _sample(steps, arrays, values)
    outputs = {i: np.empty_like(samples[i], shape=stage.shapes[i]) for i in steps if i in kept}
    for index, output in outputs.items():
        values[index] = output
    arrays |= outputs

    walk = _Walk(stage, values, {i: samples[i].dtype for i in steps}, outputs)
    if not stage.reduces:
        # Walk in the order of memory: a transposed operand gives a transposed result.
        strides = samples[max(steps)].strides
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        arrays = {index: array.transpose(axes) for index, array in arrays.items()}
        shape = tuple(shape[axis] for axis in axes)
    walk.arrays, walk.shape = arrays, shape
    runtime = current_runtime()
    runtime.compute.run_blocks(walk.run, _cut(shape, walk.block_size), runtime.intra_op_threads)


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
        with np.errstate(all="ignore"):  # part of a row may sum to zero where the whole does not
            samples[index] = apply(node.kernel, args)
        if samples[index].dtype.kind not in "biuf":
            raise NotImplementedError("blocks are for real numbers")
    return samples


def _cut(shape: Sequence[int], size: int) -> Iterator[Block]:
    """Yield even blocks of at most `size` elements, cutting as few of the inner axes as will do."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    count = math.ceil(shape[axis] / (size // math.prod(shape[axis + 1 :])))
    rows = math.ceil(shape[axis] / count)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            yield *(slice(at, at + 1) for at in outer), slice(start, min(start + rows, shape[axis]))


def _is_two(exponent: Any) -> bool:
    """`x ** 2` is NumPy's `square`, which unlike the operator can fill a buffer."""
    return type(exponent) is int and exponent == 2


def _aligned(size: int, dtype: Any) -> Array:
    """Return an empty array whose vector stores do not straddle cache lines."""
    memory = np.empty(size * dtype.itemsize + _CACHE_LINE, np.uint8)
    start = -memory.__array_interface__["data"][0] % _CACHE_LINE
    return np.ndarray(size, dtype, memory, start)


class _Walk:
    """Runs the steps on one block, in buffers that each thread uses again and again."""

    def __init__(
        self, stage: Stage, values: list[Any], dtypes: dict[int, Any], outputs: Container[int]
    ) -> None:
        self.values = values
        self.arrays: dict[int, Array] = {}
        self.shape = stage.shape
        self.outputs = outputs
        self.traps: Any = np.geterr()
        self.buffers: dict[int, Any] = {}  # the slot of each in `values`, and its dtype
        self.scratch: dict[int, dict[int, Array]] = {}  # by worker
        self.steps: list[tuple[Any, Any, int]] = []

        last_use = {source: index for index, node in stage.steps.items() for source in node.inputs}
        slots, spare = list(range(len(values))), list[int]()
        for index, (kernel, inputs, _) in stage.steps.items():
            operands = [slots[i] for i in inputs]
            spare += {slots[i] for i in inputs if last_use[i] == index and slots[i] in self.buffers}
            is_full = stage.shapes[index] == stage.shape
            if is_full and index not in outputs:
                fitting = [slot for slot in spare if self.buffers[slot] == dtypes[index]]
                if fitting:
                    spare.remove(fitting[-1])
                    slots[index] = fitting[-1]
                self.buffers[slots[index]] = dtypes[index]
            ufunc = kernel.ufunc
            if (
                is_full
                and kernel is _POWER
                and _is_two(values[inputs[1]])
                and dtypes[index].kind == "f"
            ):
                ufunc, operands = np.square, operands[:1]
            if is_full and ufunc is not None:
                self.steps.append((ufunc, gatherer(operands), slots[index]))
            else:
                self.steps.append((NOWHERE.bind(kernel, operands), None, slots[index]))
        widest = max(dtype.itemsize for dtype in dtypes.values())
        in_all = sum(dtype.itemsize for dtype in self.buffers.values())
        self.block_size = min(_BLOCK_BYTES // widest, _SCRATCH_BYTES // max(in_all, 1))
        if stage.reduces:
            self.block_size = max(self.block_size, stage.shape[-1])

    def run(self, block: Block, worker: int) -> None:
        values = self.values.copy()
        for index, array in self.arrays.items():
            cuts = [cut if length > 1 else slice(None) for cut, length in zip(block, array.shape)]  # noqa: B905
            values[index] = array[tuple(cuts)]
        shape = (*[cut.stop - cut.start for cut in block], *self.shape[len(block) :])
        if worker not in self.scratch:
            self.scratch[worker] = {
                slot: _aligned(self.block_size, dtype) for slot, dtype in self.buffers.items()
            }
        for slot, buffer in self.scratch[worker].items():
            values[slot] = buffer[: math.prod(shape)].reshape(shape)
        with np.errstate(**self.traps):
            for fn, gather, slot in self.steps:
                if gather is not None:
                    fn(*gather(values), out=values[slot])
                elif slot in self.outputs:
                    values[slot][...] = fn(values)
                else:  # its new array serves as well as a buffer
                    values[slot] = fn(values)
