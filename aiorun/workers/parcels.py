"""Pickles in a form that crosses between processes: a few bytes, or files in shared memory."""

import marshal
import mmap
import os
import pickle
import sys
import types
import weakref
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from aiorun.errors import ResourceExhaustedError
from aiorun.workers.shared_memory import File, Segment, attach, memory_file, segment_of

MAX_INLINE = 64 * 1024  # a longer pickle goes in a file
MAX_FILES = 250  # Linux lets a message carry 253
LOOP_LIMIT = 512 * 1024  # the bytes that the event loop may pack or unpack itself
_OWN_BUFFER = 32 * 1024  # an array this large is written straight from its own memory
_ALIGNMENT = 64

# A class that was copied to a worker must come back as the original. cloudpickle would find the
# original, but then overwrite its methods with the worker's copies.
lent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
borrowed_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Parcel(NamedTuple):
    """Either a short pickle in `data`, or a file that holds one and then any shared arrays' files.

    The first file holds an index, the pickle and the large buffers that the pickle refers to.
    """

    data: bytes
    files: list[File]

    @property
    def size(self) -> int:
        return os.fstat(self.files[0].fd).st_size if self.files else len(self.data)


class TooLarge(BaseException):
    """Stops work that has passed its limit. Not an `Exception`, which user code might catch."""


class _Output:
    """Collects what a pickler writes. Being Python, it lets go of the GIL between frames."""

    def __init__(self, limit: int) -> None:
        self.room = limit
        self.frames: list[memoryview] = []
        self.buffers: list[memoryview] = []

    def spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise TooLarge

    def write(self, frame: bytes) -> None:
        self.frames.append(memoryview(frame))
        self.spend(len(frame))

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if not isinstance(view.obj, Segment):
            if view.nbytes < _OWN_BUFFER:
                return True
            self.spend(view.nbytes)
        self.buffers.append(view)
        return False


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs one object. Raises `TooLarge` rather than handle more than `limit` bytes."""

    # cloudpickle's is a ChainMap, which costs a microsecond for every object pickled.
    dispatch_table: Any = None

    def __init__(self, limit: int = sys.maxsize) -> None:
        self.output = _Output(limit)
        self.dispatch_table = _reducers()
        super().__init__(self.output, 5, self.output.keep_in_band)

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), np.ndarray):
            return self.reduce_array(obj)
        if issubclass(type(obj), type) and obj in borrowed_classes:
            return _lent_class, (borrowed_classes[obj],)
        if type(obj) is types.CodeType:  # cloudpickle drops the file name that tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)

    def reduce_array(self, array: NDArray[Any]) -> Any:
        if type(array) is np.ndarray and (segment := segment_of(array)) is not None:
            offset = array.ctypes.data - np.frombuffer(segment, np.uint8).ctypes.data
            layout = array.shape, array.dtype, offset if array.size else 0, array.strides
            return _shared_view, (pickle.PickleBuffer(segment), array.flags.writeable, *layout)
        if array.nbytes > self.output.room:
            raise TooLarge
        if not array.flags.forc:
            array = array.copy()  # NumPy's pickling would make this copy with the GIL held
        return array.__reduce_ex__(5)

    def pack(self, obj: object) -> Parcel:
        self.dump(obj)
        frames, buffers = self.output.frames, self.output.buffers
        length = sum(map(len, frames))
        if length <= MAX_INLINE and not buffers:
            return Parcel(b"".join(frames), [])

        # Each buffer's place is an offset and a size, or the number of a shared array's file.
        places: list[tuple[int, int] | int] = []
        shared: dict[File, int] = {}
        writes, end = [], 0
        for view in frames:
            writes.append((end, view))
            end += len(view)
        for view in buffers:
            if isinstance(view.obj, Segment):
                places.append(shared.setdefault(view.obj.file, 1 + len(shared)))
            else:
                end += -end % _ALIGNMENT
                places.append((end, len(view)))
                writes.append((end, view))
                end += len(view)
        if len(shared) >= MAX_FILES:
            raise ResourceExhaustedError(
                f"one call can carry {MAX_FILES - 1} shared arrays, not {len(shared)}: "
                "use views of one larger shared array"
            )
        index = memoryview(marshal.dumps((length, places)) + end.to_bytes(8))
        file = memory_file(end + len(index))
        for offset, view in (*writes, (end, index)):
            while view:
                written = os.pwrite(file.fd, view, offset)
                offset, view = offset + written, view[written:]
        return Parcel(b"", [file, *shared])


def _reducers() -> dict[type, Any]:
    own, registered = cloudpickle.Pickler.dispatch_table.maps
    return {**registered, **own}


def unpack(parcel: Parcel, *, mapped: bool = False) -> Any:
    """Rebuild the object in `parcel`.

    With `mapped`, large arrays are not copied until written to. They then hold a descriptor and
    the whole file for as long as any of them lives, which suits arguments but not results.
    """
    if not parcel.files:
        return pickle.loads(parcel.data)
    fd, size = parcel.files[0].fd, parcel.size
    end = int.from_bytes(os.pread(fd, 8, size - 8))
    length, places = marshal.loads(os.pread(fd, size - end, end))
    whole = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)) if mapped else None
    buffers: list[Any] = []
    for place in places:
        if isinstance(place, int):
            buffers.append(attach(parcel.files[place]))
        elif whole is not None:
            buffers.append(whole[place[0] : place[0] + place[1]])
        else:
            buffers.append(np.empty(place[1], np.uint8))
            _Input(fd, place[0], place[1]).readinto(buffers[-1].data)
    return pickle.load(_Input(fd, 0, length), buffers=buffers)


class _Input:
    """Reads part of a file, and lets go of the GIL between the frames of a pickle."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self.fd, self.offset, self.end = fd, offset, offset + size

    def read(self, size: int) -> bytes:
        data = os.pread(self.fd, min(size, self.end - self.offset), self.offset)
        self.offset += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (count := os.preadv(self.fd, [buffer[done:]], self.offset)):
            done += count
            self.offset += count
        return done

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 5 has no lines")


def _shared_view(
    segment: Segment, writeable: bool, shape: Any, dtype: Any, offset: int, strides: Any
) -> NDArray[Any]:
    array: NDArray[Any] = np.ndarray(shape, dtype, segment, offset, strides)
    array.flags.writeable = writeable
    return array


def _lent_class(key: int) -> type:
    return lent_classes[key]


def rehearse(obj: object) -> None:
    """Raise whatever packing `obj` here and unpacking it elsewhere would raise."""
    unpack(_Rehearsal().pack(obj))


class _Rehearsal(Packer):
    """Packs for this very process, where every class is at hand and must be left as it is."""

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), type) and obj in borrowed_classes:
            lent_classes[id(obj)] = obj
            return _lent_class, (id(obj),)
        return super().reducer_override(obj)
