"""Tells whether a function that was packed would still be packed the same."""

import operator
import sys
import types
from typing import Any

import numpy as np
from cloudpickle import cloudpickle
from numpy.typing import NDArray

from aiorun.borrowing import is_frozen
from aiorun.workers.by_value import PER_PROCESS, CachedFunction, ValuePacker
from aiorun.workers.parcels import Packer
from aiorun.workers.shared_memory import segment_of
from aiorun.workers.user_code import closure_of

# These cannot change, or have their contents watched apart, or are not copied at all.
_KNOWN_BY_IDENTITY = (
    type,
    types.FunctionType,
    types.ModuleType,
    types.CodeType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    CachedFunction,
    np.ufunc,
    *PER_PROCESS,
)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_BLOCK = 1 << 18


class Snapshot:
    """Every value that the packed code can reach by a name, and the contents of the mutable ones.

    Checking costs one comparison for each name, and one pass over the mutable values.
    """

    def __init__(self, root: object, packer: ValuePacker) -> None:
        self._root = root
        self._functions = [
            (fn, tuple(cloudpickle._extract_code_globals(fn.__code__))) for fn in packer.functions
        ]
        self._registries = packer.registries
        self._classes = [cls for cls, _ in packer.classes]
        self._module_reads = packer.module_reads
        self._values = self._read()
        self._mutable = [value for value in self._values if not _is_constant(value)]
        contents = _Contents(self._mutable)
        self._identities = contents.identities
        self._frames = contents.frames
        self._buffers = [buffer.copy() for buffer in contents.buffers]

    def matches(self, limit: int = sys.maxsize) -> bool:
        """Whether nothing has changed. Raises `TooLarge` rather than read over `limit` bytes."""
        if not _same_objects(self._read(), self._values):
            return False
        if not self._mutable:
            return True
        try:
            contents = _Contents(self._mutable, limit)
        except Exception:
            return False  # packing it again will say what is wrong
        return (
            _same_objects(contents.identities, self._identities)
            and contents.frames == self._frames
            and all(map(_same_bytes, contents.buffers, self._buffers))
        )

    def _read(self) -> list[object]:
        values = [self._root]
        for fn, names in self._functions:
            values += fn.__code__, fn.__defaults__, *closure_of(fn).values(), *vars(fn).values()
            values += map(fn.__globals__.get, names)
            if fn.__kwdefaults__:
                values += fn.__kwdefaults__.values()
        for cls in self._classes:
            values += (value for name, value in vars(cls).items() if name not in _BOOKKEEPING)
        for registry in self._registries:
            values += registry.values()
        values += (vars(module).get(name) for module, name in self._module_reads)
        return values


_BOOKKEEPING = {"_abc_impl", "__slotnames__", "__annotations__", "__dataclass_fields__"}


class _Contents(Packer):
    """The pickle of some values, with placeholders for whatever is known by its identity."""

    def __init__(self, values: list[object], limit: int = sys.maxsize) -> None:
        super().__init__(limit)
        self.identities: list[object] = []
        self.dump(values)
        self.frames = [frame.obj for frame in self.output.frames]
        self.buffers = [np.frombuffer(view, np.uint8) for view in self.output.buffers]

    def reducer_override(self, obj: Any) -> Any:
        if obj is object:
            return NotImplemented
        if _is_known_by_identity(obj):
            self.identities.append(obj)
            return object, ()
        return super().reducer_override(obj)


def _is_known_by_identity(value: Any) -> bool:
    if type(value) is np.ndarray:
        return segment_of(value) is not None or (is_frozen(value) and not value.dtype.hasobject)
    return issubclass(type(value), _KNOWN_BY_IDENTITY)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return type(value) in _ATOMS or _is_known_by_identity(value)


def _same_objects(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _same_bytes(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> bool:
    return a.size == b.size and all(
        np.array_equal(a[start : start + _BLOCK], b[start : start + _BLOCK])
        for start in range(0, a.size, _BLOCK)
    )
