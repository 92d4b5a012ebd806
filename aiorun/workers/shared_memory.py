"""Memory that processes share.

It lives in files that have no name and travel as descriptors. The kernel frees one when its last
user lets go or dies, so there is nothing to unlink, track or leak.
"""

import contextlib
import math
import mmap
import numbers
import os
import weakref
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiorun.arguments import check_count
from aiorun.errors import InvalidArgumentError, ResourceExhaustedError


class File:
    """A descriptor that closes with its last reference."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone at interpreter exit
        close(self.fd)


def memory_file(size: int) -> File:
    """Return a nameless file of `size` zero bytes that can be written without a bus error."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux builds have memfd_create
        file = File(os.memfd_create("aiorun"))
        os.ftruncate(file.fd, size)
        return file

    import tempfile

    for directory in ("/dev/shm", None):
        try:
            with tempfile.TemporaryFile(prefix="aiorun", dir=directory) as temporary:
                file = File(os.dup(temporary.fileno()))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fd, 0, size)
            os.ftruncate(file.fd, size)
            return file
        except OSError as error:
            reason = error.strerror
    raise ResourceExhaustedError(
        f"cannot get {size:,} bytes to share with a worker process ({reason}): send less at a "
        "time, free space in /dev/shm or TMPDIR, or raise the limit that `ulimit` shows"
    )


class Segment(mmap.mmap):
    """The mapping under a shared array. Arrays own it, and nothing closes it but their end."""

    file: File


_segments: weakref.WeakValueDictionary[tuple[int, int], Segment] = weakref.WeakValueDictionary()


def attach(file: File) -> Segment:
    """Return this process's one mapping of `file`, so that NumPy can see which arrays overlap."""
    status = os.fstat(file.fd)
    identity = status.st_dev, status.st_ino
    segment = _segments.get(identity)
    if segment is None:
        segment = _segments[identity] = Segment(file.fd, 0)
        segment.file = file
    return segment


def segment_of(array: NDArray[Any]) -> Segment | None:
    """Return the segment under `array`, if it is a view of a shared array and nothing more."""
    if getattr(array, "__dict__", None):  # a subclass with state of its own, such as a mask
        return None
    base: object = array.base
    while base is not None and not isinstance(base, Segment):
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return base


def shared_array(shape: int | Iterable[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """Return an array of zeros that worker processes read and write in place.

    The array and its views reach a worker without a copy, whether passed or captured. Its memory
    is freed once no process refers to it.
    """
    lengths = [shape] if isinstance(shape, numbers.Number) else cast(Iterable[int], shape)
    shape = tuple(check_count("each length in shape", length, 0) for length in lengths)
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise InvalidArgumentError(
            f"a shared array cannot have dtype {dtype}, whose items point into one process's "
            "memory: use a numeric or fixed-width dtype"
        )
    size = max(1, math.prod(shape) * dtype.itemsize)  # an empty file cannot be mapped
    return np.ndarray(shape, dtype, attach(memory_file(size)))
