"""A finished pass in a file. docs/state-format.md gives the layout.

Each writer fills a file of its own and then renames it, so a reader sees a whole pass or none.
"""

import contextlib
import copy
import fcntl
import glob
import os
import secrets
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from aiorun.data import codec, columns
from aiorun.data.chunk import CHUNK_BYTES
from aiorun.data.elements import size_of
from aiorun.data.fingerprint import CACHE_MAGIC, changeable_part, fingerprint
from aiorun.data.stages.base import Node, is_tuple
from aiorun.data.stages.cache import Origin, Shelf
from aiorun.errors import DataLossError, InvalidArgumentError

_FRAME = struct.Struct("<QQ")  # the size of the bytes that follow, and how many elements they hold
_LEAST_COUNT, _LEAST_BYTES = 256, CHUNK_BYTES // 4  # smaller chunks wait to share a frame

# A pass may change what its own functions hold, such as a count of calls, and is no staler for
# that. So for each file that this process wrote: its label, and the label just after the pass.
_labels: dict[Path, tuple[list[str], list[str]]] = {}


class CacheFile:
    def __init__(self, path: str | os.PathLike[str], key: object) -> None:
        if key is None:
            raise InvalidArgumentError(
                "a cache on disk needs key=, such as key='v1': aiorun cannot see that a service "
                "or a library has changed, so change the key when they do"
            )
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {key!r}")
        self.path = Path(path).expanduser().absolute()
        self.key = key
        self.label: list[str] | None = None  # of the last pass that it wrote
        if self.path.is_dir():
            raise InvalidArgumentError(f"{self.path} is a folder: name a file in it")

    def describe(self) -> str:
        return f"key={self.key!r}"  # without the path, so that a job can resume elsewhere

    def shelf(self, pipeline: Node) -> Shelf:
        return _FileShelf(self, pipeline)


class _FileShelf:
    def __init__(self, store: CacheFile, pipeline: Node) -> None:
        self._store = store
        self._pipeline = pipeline
        self._path = store.path
        self._files = contextlib.ExitStack()
        self._waiting: list[Sequence[Any]] = []
        self._waiting_count = self._waiting_bytes = self._written = 0

    def look(self) -> Origin | None:
        store = self._store
        self._label = [store.key, *fingerprint(self._pipeline)]
        fresh = [self._label]
        if (written := _labels.get(self._path)) and written[1] == self._label:
            fresh.append(written[0])
        if store.label and self._pipeline.one_shot:  # it cannot be made again
            fresh.append(store.label)
        try:
            self._file: IO[bytes] = self._files.enter_context(self._path.open("rb"))
        except FileNotFoundError:
            return None
        if not CACHE_MAGIC.startswith(self._file.read(len(CACHE_MAGIC))):
            raise InvalidArgumentError(
                f"{self._path} is not a cache, so it will not be replaced: choose another path"
            )
        with contextlib.suppress(DataLossError):  # then it is as good as stale
            header = self._read_value(self._read_frame()[0])
            if is_tuple(header, 2) and header[0] in fresh and is_tuple(header[1], 2):
                return Origin(*header[1])
        return None

    def read(self, start: int) -> Iterator[Sequence[Any]]:
        try:
            if start:  # the counts of skipped frames have no checksum, so check their sum first
                first = self._file.tell()
                for _ in self._frames():
                    pass
                self._file.seek(first)
            for passed, size, count in self._frames():
                if not start or passed + count > start:
                    yield _as_run(self._read_value(size), count)[max(0, start - passed) :]
        except DataLossError as error:
            raise DataLossError(
                f"cannot read the cache {self._path}: {error}. Delete it to have it made again"
            ) from error

    def _frames(self) -> Iterator[tuple[int, int, int]]:
        """Stop at each frame's value, and yield the elements before it, its size and its count."""
        passed = 0
        while (frame := self._read_frame())[0]:
            size, count = frame
            end = self._file.tell() + size
            yield passed, size, count
            self._file.seek(end)
            passed += count
        if frame[1] != passed:
            raise DataLossError(f"it has {passed} elements instead of {frame[1]}")

    def _read_frame(self) -> tuple[int, int]:
        if len(data := self._file.read(_FRAME.size)) == _FRAME.size:
            size, count = _FRAME.unpack(data)
            if size <= os.fstat(self._file.fileno()).st_size - self._file.tell():
                return size, count
        raise DataLossError("it is cut short")

    def _read_value(self, size: int) -> Any:
        return codec.decode(self._file.read(size))

    def begin(self, origin: Origin) -> None:
        self._files.close()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(self._path)
        self._partial = self._path.with_name(f".{self._path.name}.{secrets.token_hex(8)}.partial")
        self._files.callback(self._partial.unlink, missing_ok=True)
        self._file = self._files.enter_context(self._partial.open("xb"))
        with contextlib.suppress(OSError):  # where there are no locks, nothing is removed either
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(CACHE_MAGIC)
        self._write_frame((self._label, tuple(origin)), 0)
        self._file.flush()

    def add(self, items: Sequence[Any]) -> None:
        self._waiting_count += len(items)
        self._waiting_bytes += size_of(items)
        # The first frames are short, so an element that cannot be stored is refused at once.
        full = self._waiting_count > min(self._written, _LEAST_COUNT)
        if full or self._waiting_bytes >= _LEAST_BYTES:
            self._waiting.append(items)
            self._write_waiting()
        else:
            self._waiting.append(copy.deepcopy(items))

    def _write_waiting(self) -> None:
        items = columns.concatenate(self._waiting)
        tree = columns.transposed(items)
        self._write_frame(tree if type(tree) is list else (tree,), len(items))
        self._written += len(items)
        self._waiting, self._waiting_count, self._waiting_bytes = [], 0, 0

    def _write_frame(self, value: object, count: int) -> None:
        data = codec.encode(value)
        self._file.writelines([_FRAME.pack(len(data), count), data])

    def finish(self) -> None:
        if self._waiting:
            self._write_waiting()
        self._file.write(_FRAME.pack(0, self._written))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        self._store.label = label = self._label
        _labels.pop(self._path, None)
        if (after := [*label[:2], *changeable_part(self._pipeline)]) != label:
            _labels[self._path] = label, after

    def close(self) -> None:
        self._files.close()


def _as_run(value: Any, count: int) -> Sequence[Any]:
    """Return a frame's elements: a list of them, or a tuple that holds them as columns."""
    tree = value[0] if is_tuple(value, 1) else value
    lengths = {
        (len(leaf),) if type(leaf) is list else getattr(leaf, "shape", ())[:1]
        for leaf in columns.leaves(tree)
    }
    if lengths == {(count,)}:
        return columns.untransposed(tree, count)
    raise DataLossError("a frame does not hold what it claims")


def _remove_abandoned(path: Path) -> None:
    """Remove what crashed writers left. A live one locks its file before it writes to it."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            if file.read(1):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
