"""Pickles in a form that crosses between processes: a few bytes, or files in shared memory."""

import contextlib
import marshal
import mmap
import os
import pickle
import socket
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
_OBJECT_COST = 512  # an object that is reduced in Python takes as long as this many bytes
_OWN_BUFFER = 32 * 1024  # an array this large is written straight from its own memory
_STREAMED = 1024 * 1024  # from this size, an array that is read once goes in a stream
_ALIGNMENT = 64
_IN_FILE, _IN_STREAM, _SHARED = range(3)

# A class that was copied to a worker must come back as the original. cloudpickle would find the
# original, but then overwrite its methods with the worker's copies.
lent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
borrowed_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Socket(socket.socket):
    """A socket that closes with its last reference.

    Its owner's finalizer cannot do that: in a cycle the socket's own may run first, and warn.
    """

    def __del__(self) -> None:
        self.close()


class Stream:
    """Large buffers on their way through a socket, straight from the arrays that own them.

    For data that is read once this beats a file: both sides copy at the same time, through a
    buffer that stays in the cache, and no third copy is ever allocated.
    """

    def __init__(self, views: list[memoryview]) -> None:
        self._views = views
        entry, end = socket.socketpair()
        self._entry = Socket(fileno=entry.detach())
        self._entry.setblocking(True)
        end.setblocking(True)
        self._end = [File(end.detach())]

    def take_end(self) -> File:
        """Hand over the reader's end. While the writer holds it too, pouring could never fail."""
        return self._end.pop()

    def pour(self) -> None:
        """Block until the reader has everything or is gone, or until `abort`."""
        with contextlib.suppress(OSError):
            while self._views:
                self._entry.sendall(self._views.pop(0), socket.MSG_NOSIGNAL)
        self.abort()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._entry.shutdown(socket.SHUT_RDWR)


class Parcel(NamedTuple):
    """Either a short pickle in `data`, or files, with the work of unpacking them in `data`.

    The first file holds the pickle, the buffers that it refers to, and their index. The others
    are shared arrays and the end of a `stream`, which the sender must pour.
    """

    data: bytes
    files: list[File]
    stream: Stream | None = None

    @property
    def cost(self) -> int:
        """The work of unpacking it, in bytes or their equivalent."""
        return int.from_bytes(self.data) if self.files else len(self.data)


class TooLarge(BaseException):
    """Stops work that has passed its limit. Not an `Exception`, which user code might catch."""


class StreamCutError(Exception):
    """The sender of a parcel died or gave up before it had poured everything."""


class _Output:
    """Collects what a pickler writes. Being Python, it lets go of the GIL between frames."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0
        self.frames: list[memoryview] = []
        self.buffers: list[memoryview] = []

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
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
        self.output.spend(_OBJECT_COST)
        if issubclass(type(obj), np.ndarray):
            return self.reduce_array(obj)
        if issubclass(type(obj), type) and obj in borrowed_classes:
            return _lent_class, (borrowed_classes[obj],)
        if type(obj) is types.CodeType:  # cloudpickle drops the file name that tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)

    def reduce_array(self, array: NDArray[Any]) -> Any:
        if (segment := segment_of(array)) is not None:
            if type(array) is not np.ndarray:
                return np.ndarray.view, (array.view(np.ndarray), type(array))
            offset = array.ctypes.data - np.frombuffer(segment, np.uint8).ctypes.data
            layout = array.shape, array.dtype, offset if array.size else 0, array.strides
            return _shared_view, (pickle.PickleBuffer(segment), array.flags.writeable, *layout)
        if self.output.spent + array.nbytes > self.output.limit:
            raise TooLarge
        if type(array) is np.ndarray and array.dtype.kind in "mM":
            # Times export no buffer, so NumPy would copy them, and lose their byte order too.
            return np.ndarray.view, (array.view(np.int64), array.dtype)
        if not array.flags.forc:
            array = array.copy()  # NumPy's pickling would make this copy with the GIL held
        return array.__reduce_ex__(5)

    def pack(self, obj: object, *, read_once: bool = False) -> Parcel:
        self.dump(obj)
        frames, buffers = self.output.frames, self.output.buffers
        length = sum(map(len, frames))
        if length <= MAX_INLINE and not buffers:
            return Parcel(b"".join(frames), [])

        places: list[tuple[int, int, int]] = []  # for each buffer: how it goes, where, its size
        shared: dict[File, int] = {}
        streamed = []
        writes, end = [], 0
        for view in frames:
            writes.append((end, view))
            end += len(view)
        for view in buffers:
            if isinstance(view.obj, Segment):
                places.append((_SHARED, shared.setdefault(view.obj.file, 1 + len(shared)), 0))
            elif read_once and len(view) >= _STREAMED:
                places.append((_IN_STREAM, 0, len(view)))
                streamed.append(view)
            else:
                end += -end % _ALIGNMENT
                places.append((_IN_FILE, end, len(view)))
                writes.append((end, view))
                end += len(view)
        if len(shared) > MAX_FILES - 2:
            raise ResourceExhaustedError(
                f"one call can carry {MAX_FILES - 2} shared arrays, not {len(shared)}: "
                "use views of one larger shared array"
            )
        index = memoryview(marshal.dumps((length, places)) + end.to_bytes(8))
        file = memory_file(end + len(index))
        for offset, view in (*writes, (end, index)):
            while view:
                written = os.pwrite(file.fd, view, offset)
                offset, view = offset + written, view[written:]
        cost = self.output.spent.to_bytes(8)
        if not streamed:
            return Parcel(cost, [file, *shared])
        stream = Stream(streamed)
        return Parcel(cost, [file, *shared, stream.take_end()], stream)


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
    fd = parcel.files[0].fd
    size = os.fstat(fd).st_size
    end = int.from_bytes(os.pread(fd, 8, size - 8))
    length, places = marshal.loads(os.pread(fd, size - end, end))
    whole = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)) if mapped else None
    buffers: list[Any] = []
    for how, where, count in places:
        if how == _SHARED:
            buffers.append(attach(parcel.files[where]))
        elif how == _IN_STREAM:
            buffers.append(_drink(parcel.files[-1].fd, count))
        elif whole is not None:
            buffers.append(whole[where : where + count])
        else:
            buffers.append(np.empty(count, np.uint8))
            _Input(fd, where, count).readinto(buffers[-1].data)
    return pickle.load(_Input(fd, 0, length), buffers=buffers)


def _drink(fd: int, size: int) -> NDArray[np.uint8]:
    buffer = np.empty(size, np.uint8)
    rest = buffer.data
    with socket.socket(fileno=os.dup(fd)) as stream:
        stream.setblocking(True)
        while rest:
            # One call for it all, since each return would have to wait for the GIL.
            count = stream.recv_into(rest, min(len(rest), 1 << 30), socket.MSG_WAITALL)
            if not count:
                raise StreamCutError
            rest = rest[count:]
    return buffer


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
