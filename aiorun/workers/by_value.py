"""Pickling that copies the user's own code, with the values that it reads.

A worker that imported the user's modules instead would run their top level again, and would miss
any global that was set since. Installed libraries are imported as usual.
"""

import enum
import functools
import importlib
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from cloudpickle import cloudpickle
from numpy.typing import NDArray

from aiorun.errors import InvalidArgumentError
from aiorun.workers.parcels import Packer, borrowed_classes, lent_classes
from aiorun.workers.shared_memory import segment_of
from aiorun.workers.user_code import closure_of, is_users_module

ClassState = tuple[int, dict[str, Any], list[tuple[Any, dict[str, Any]]]]
CachedFunction: type[Any] = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]

# A module's or a class's lock guards its state, of which each worker has its own copy.
PER_PROCESS: dict[type, Any] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}


def _is_copied(definition: Any) -> bool:
    """Whether a function or a class travels by value."""
    if isinstance(definition, type) and definition.__flags__ & 0x300 != 0x200:
        return False  # static or immutable, so written in C
    home = sys.modules.get(getattr(definition, "__module__", None) or "")
    return is_users_module(home) or not cloudpickle._should_pickle_by_reference(definition)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class ValuePacker(Packer):
    """Packs a call's arguments, and notes the functions, classes and modules that it copied."""

    def __init__(self, limit: int = sys.maxsize) -> None:
        super().__init__(limit)
        self.functions: list[types.FunctionType] = []
        self.classes: list[tuple[type, ClassState]] = []
        self.module_reads: list[tuple[Any, str]] = []
        self.registries: list[Mapping[type, Any]] = []
        self._stand_ins: dict[int, _Anew] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType:
            if obj.__code__ is _DISPATCHER_CODE and _is_copied(obj):  # its cache cannot be pickled
                self.registries.append(obj.registry)
                make = functools.singledispatch, (obj.__wrapped__,)
                return *make, dict(obj.registry), None, None, _fill_dispatcher
            return self._reduce_function(obj) if _is_copied(obj) else NotImplemented
        if issubclass(kind, type) and _is_copied(obj):
            return self._reduce_class(obj)
        if kind is CachedFunction and _is_copied(obj.__wrapped__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is functools.cached_property:  # it holds a lock before Python 3.12
            return kind, (obj.func,), {"attrname": obj.attrname}
        if is_users_module(obj):
            return _ModuleCopy, (obj.__name__,)
        return super().reducer_override(obj)

    def _reduce_function(self, fn: types.FunctionType) -> Any:
        self.functions.append(fn)
        make, arguments, (attributes, slots), *_ = self._dynamic_function_reduce(fn)
        found = slots["__globals__"]
        slots["__globals__"] = {name: self.as_global(value) for name, value in found.items()}
        # Annotations would drag in every class that they name, and all that its methods read.
        if is_users_module(sys.modules.get(fn.__module__)):
            slots["__annotations__"] = {}

        # `settings.SCALE` reads a global too. Copy those attributes that the code names.
        modules = list(filter(is_users_module, [*found.values(), *closure_of(fn).values()]))
        reads = []
        for module in modules:
            for name in sorted(vars(module).keys() & _names_in(fn.__code__)):
                value = vars(module)[name]
                reads.append((module, name, self.as_global(value)))
                self.module_reads.append((module, name))
                if is_users_module(value) and value not in modules:
                    modules.append(value)
        return make, arguments, (attributes, slots, reads), None, None, _fill_function

    def as_global(self, value: object) -> object:
        if type(value) in PER_PROCESS:
            return self._stand_ins.setdefault(id(value), _Anew(PER_PROCESS[type(value)]))
        return value

    def _reduce_class(self, cls: type) -> Any:
        lent_classes[id(cls)] = cls
        make, arguments, (namespace, _), *_ = cloudpickle._dynamic_class_reduce(cls)
        namespace = {name: self.as_global(value) for name, value in namespace.items()}
        members = []
        if issubclass(cls, enum.Enum):  # cloudpickle drops what their constructor assigned
            members = [(member, vars(member)) for member in cls.__members__.values()]
        state = id(cls), namespace, members
        self.classes.append((cls, state))
        return make, arguments, state, None, None, _fill_class


class FunctionPacker(ValuePacker):
    """Packs a function that many calls will use, so that none of them can change its captures."""

    def reducer_override(self, obj: Any) -> Any:
        if _is_random_generator(obj):
            # `from random import choice` captures the module's own, and a worker has one too.
            for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
                if obj is getattr(sys.modules.get(module), name, None):
                    return getattr, (sys.modules[module], name)
            raise InvalidArgumentError(
                f"it captures a random generator ({type(obj).__name__}), of which every worker "
                "would get a copy that repeats the same numbers. Make one inside the function "
                "from a seed that you pass, or use random_map or parallel_for(seed=...)"
            )
        return super().reducer_override(obj)

    def reduce_array(self, array: NDArray[Any]) -> Any:
        reduced = super().reduce_array(array)
        if segment_of(array) is not None:
            return reduced
        return *reduced[:2], reduced[2:3], None, None, _fill_read_only


def _is_random_generator(obj: object) -> bool:
    kind = type(obj)
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    return "numpy.random" in sys.modules and issubclass(
        kind, np.random.Generator | np.random.RandomState | np.random.BitGenerator
    )


class _Anew:
    def __init__(self, make: Any) -> None:
        self.make = make

    def __reduce__(self) -> Any:
        return self.make, ()


class _ModuleCopy(types.ModuleType):
    """Holds the attributes that were copied, and imports the module only for any other."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)

    def __reduce__(self) -> Any:
        return importlib.import_module, (self.__name__,)


def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _fill_dispatcher(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, fn in registry.items():
        dispatcher.register(kind, fn)


def _fill_function(fn: types.FunctionType, state: Any) -> None:
    attributes, slots, reads = state
    cloudpickle._function_setstate(fn, (attributes, slots))
    for module, name, value in reads:
        setattr(module, name, value)


_class_versions: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def _fill_class(cls: type, state: ClassState) -> None:
    """Give a worker's copy of a class these methods, and so the globals that came with them."""
    key, namespace, members = state
    borrowed_classes[cls] = key
    _class_versions[cls] = id(namespace)
    cloudpickle._class_setstate(cls, (namespace, {}))
    for member, attributes in members:
        member.__dict__.update(attributes)


def restore_classes(classes: list[tuple[type, ClassState]]) -> None:
    """Undo what later pickles did to these classes. All share one copy, so `isinstance` works."""
    for cls, state in classes:
        if _class_versions[cls] != id(state[1]):
            _fill_class(cls, state)


def _fill_read_only(array: NDArray[Any], state: tuple[Any, ...]) -> None:
    if state:
        array.__setstate__(*state)
    array.flags.writeable = False
