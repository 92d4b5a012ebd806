"""Turning elements into PyTorch tensors on a device."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiorun.arguments import check_count
from aiorun.data.chunk import State
from aiorun.data.columns import children, is_branch, rebuild
from aiorun.data.formats.extras import need
from aiorun.data.places import THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage
from aiorun.data.stages.read_ahead import Prefetch
from aiorun.errors import InvalidArgumentError


def prefetched_to(node: Node, device: Any, buffer_size: int) -> Node:
    """Return `node` copied to `device` ahead of its consumer. It saves as a `prefetch` does."""
    size = check_count("buffer_size", buffer_size)
    copied = ToDevice(inputs=(node,), depth=node.depth, device=_resolve(device))
    return Prefetch(inputs=(copied,), depth=node.depth + 1, size=size)


def _resolve(name: Any) -> Any:
    torch = need("torch", "torch")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InvalidArgumentError(
            f'{name!r} is not a device, as "cpu" and "cuda:0" are: {error}'
        ) from None
    if device.type != "cuda":
        try:
            torch.empty(0, device=device)
        except Exception as error:  # its type depends on the backend
            raise InvalidArgumentError(
                f'cannot use {name!r} with this PyTorch build or machine: pass "cpu"'
            ) from error
        return device
    index = device.index
    if index is None:  # each thread has its own current GPU, and the caller's is meant
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if index >= (count := torch.cuda.device_count()):
        raise InvalidArgumentError(
            f'cannot use {name!r}, since PyTorch finds {count} GPUs: pass "cpu", or check the '
            "PyTorch build and CUDA_VISIBLE_DEVICES"
        )
    return torch.device("cuda", index)


@dataclass(frozen=True, eq=False, kw_only=True)
class ToDevice(Node):
    device: Any

    def describe(self) -> str:
        return f"to_device({self.device})"

    def identify(self) -> str:
        return ""  # a run may resume on another device

    def open(self, context: Context, state: State) -> Stage:
        return ToDeviceStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    @property
    def replayable(self) -> bool:
        return self.input.replayable


class ToDeviceStage(Stage):
    def __init__(self, node: ToDevice, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._input = node.input.start(context, state)
        self._copier = _Copier(node.device)

    async def produce(self, need: int) -> None:
        # One at a time, so that the buffer below bounds what the device holds.
        if (chunk := await self._input.pull(1)) is None:
            return self.end()
        if chunk.failed:
            return self.emit(chunk)
        await move_to(THREAD)
        try:
            self.emit(chunk.replaced([self._copier.copy(chunk.items[0])]))
        except Exception as error:
            self.fail(error, chunk.position())


class _Copier:
    """Copies the arrays and tensors of an element. The copies share no memory with them."""

    def __init__(self, device: Any) -> None:
        self._torch = need("torch", "torch")
        self._device = device
        self._is_gpu = device.type == "cuda"
        self._stream: Any = None

    def copy(self, element: Any) -> Any:
        """Return `element` on the device, once its uploads have ended."""
        if not self._is_gpu:
            return self._walk(element)
        cuda = self._torch.cuda
        with cuda.device(self._device):  # or pinning would claim memory on GPU 0
            if self._stream is None:
                self._stream = cuda.Stream()
            try:
                return self._walk(element)
            finally:
                self._stream.synchronize()

    def _walk(self, value: Any) -> Any:
        if isinstance(value, self._torch.Tensor):
            return self._from_tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._from_array(value) if value.dtype.kind in "biufc" else value
        if callable(getattr(type(value), "to", None)):
            return value.to(self._device)  # a PackedSequence, a tokenizer's output, a graph
        if is_branch(value):
            return rebuild(value, [self._walk(part) for part in children(value)])
        if isinstance(value, list):
            return [self._walk(part) for part in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            record = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(record, field.name, self._walk(getattr(value, field.name)))
            return record
        return value

    def _from_array(self, array: Any) -> Any:
        if np.ma.is_masked(array):
            raise InvalidArgumentError("a tensor has no mask: map `array.filled(value)` first")
        torch = self._torch
        dtype = torch.from_numpy(np.empty(0, array.dtype.newbyteorder("="))).dtype
        host = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=self._is_gpu)
        host.numpy()[...] = array  # whatever its strides and byte order
        return self._upload(host) if self._is_gpu else host.to(self._device)

    def _from_tensor(self, tensor: Any) -> Any:
        torch = self._torch
        if not (self._is_gpu and tensor.is_cpu and tensor.layout is torch.strided):
            return tensor.to(self._device, copy=True)
        if not tensor.is_pinned():
            # `pin_memory()` keeps the strides, and so fails for an expanded tensor.
            tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
        return self._upload(tensor)

    def _upload(self, pinned: Any) -> Any:
        cuda = self._torch.cuda
        with cuda.stream(self._stream):
            tensor = pinned.to(self._device, non_blocking=True)
        # Its memory belongs to the side stream, which would reuse it for the next batch as soon as
        # the tensor is dropped, while kernels that read it may still be queued.
        tensor.record_stream(cuda.default_stream(self._device))
        return tensor
