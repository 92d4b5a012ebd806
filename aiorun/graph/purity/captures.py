"""Reads what a function captures, without running any of the user's code."""

import functools
import operator
import re
import struct
import types
import weakref
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from aiorun import borrowing
from aiorun.graph.purity import plain
from aiorun.graph.purity.library import ERROR, GETTER, find_rule, is_library


class Via(Enum):
    """A way from one object to another."""

    GLOBAL = auto()
    CELL = auto()
    DEFAULT = auto()
    ATTRIBUTE = auto()
    SLOT = auto()  # an attribute of a built-in type, which runs no code
    CALL = auto()  # the class's `__call__`
    ITEM = auto()


class Step(NamedTuple):
    source: int
    via: Via
    name: Any


class Kind(Enum):
    MISSING = auto()
    TOO_LARGE = auto()
    REPEAT = auto()  # detail: the position of the same object, met before
    DATA = auto()  # detail: a Layout
    COLLECTION = auto()  # holds more than data; detail: its type and its keys or positions
    LIBRARY = auto()  # detail: its name and rule
    FUNCTION = auto()  # detail: its code
    METHOD = auto()
    BUILTIN_METHOD = auto()  # detail: its name
    UNBOUND = auto()  # detail: its name
    PARTIAL = auto()
    PROPERTY = auto()
    MODULE = auto()
    OBJECT = auto()  # detail: whether its fields are frozen


class Shape(NamedTuple):
    """All that a proof may know about an object. It holds none of the user's data."""

    kind: Kind
    detail: Any = None


class Layout(NamedTuple):
    mutable: bool = False
    array: bool = False
    is_set: bool = False
    nested: bool = False  # its items are, or hold, something other than atoms
    holds_sets: bool = False


class _Property(NamedTuple):
    getter: types.MethodType


_MISSING: Any = object()
_ATOMS = plain.SCALARS | {re.Pattern, re.RegexFlag, struct.Struct, type(...)}
_ATOMS |= {type(np.dtype(code)) for code in "?bhilqBHILQefdFD"}
_DATA = _ATOMS | plain.PLAIN | plain.SETS
_ATOM = Shape(Kind.DATA, Layout())
_MAX_COLLECTION = 256
# What can change is checked anew for each proof, on the event loop.
_MAX_MUTABLE = 50_000
_known_frozensets: dict[int, tuple[weakref.ref[Any], Shape]] = {}

# Looking a class up by id, unlike by hash, cannot call its metaclass.
_ATOM_IDS = frozenset(map(id, _ATOMS))
_DATE_IDS = frozenset(map(id, plain.DATES))
_DATA_IDS = frozenset(map(id, _DATA))
_INERT_CLASS_MEMBERS = frozenset(
    {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__"}
)
_mro = vars(type)["__mro__"].__get__
_members = vars(type)["__dict__"].__get__
_module_members = vars(types.ModuleType)["__dict__"].__get__


class Captures:
    """The objects that a proof has looked at, numbered from the function itself, with their trail.

    A proof depends on these shapes alone, so it holds for any function whose trail has the same.
    """

    def __init__(self, root: object) -> None:
        self.objects: list[Any] = []
        self.shapes: list[Shape] = []
        self.trail: dict[Step, int] = {}
        self._positions: dict[int, int] = {}
        self._add(root)

    def follow(self, step: Step) -> int:
        """The position of the object that `step` leads to."""
        if step not in self.trail:
            self.trail[step] = self._add(_fetch(self.objects[step.source], step.via, step.name))
        return self.trail[step]

    def _add(self, target: object) -> int:
        earlier = self._positions.get(id(target))
        shape = _describe(target) if earlier is None else Shape(Kind.REPEAT, earlier)
        self.objects.append(target)
        self.shapes.append(shape)
        if earlier is not None:
            return earlier
        position = len(self.objects) - 1
        if shape is not _ATOM and shape.kind not in (Kind.LIBRARY, Kind.MISSING):
            self._positions[id(target)] = position
        return position


def _fetch(source: Any, via: Via, name: Any) -> Any:
    match via:
        case Via.GLOBAL:
            if type(source.__globals__) is not dict or type(source.__builtins__) is not dict:
                return _MISSING
            return source.__globals__.get(name, source.__builtins__.get(name, _MISSING))
        case Via.CELL:
            try:
                return source.__closure__[source.__code__.co_freevars.index(name)].cell_contents
            except ValueError:
                return _MISSING
        case Via.DEFAULT:
            return defaults_of(source).get(name, _MISSING)
        case Via.ATTRIBUTE:
            return _attribute(source, name)
        case Via.SLOT:
            return getattr(source, name)
        case Via.CALL:
            method = _class_member(type(source), "__call__")
            is_plain = type(method) is types.FunctionType
            return types.MethodType(method, source) if is_plain else _MISSING
        case Via.ITEM:
            return source[name]


def defaults_of(function: types.FunctionType) -> dict[str, Any]:
    """The default of each parameter that has one."""
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    positional = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    return positional | (function.__kwdefaults__ or {})


def _class_member(cls: type, name: str) -> Any:
    for base in _mro(cls):
        if name in _members(base):
            return _members(base)[name]
    return _MISSING


def _attribute(owner: Any, name: str) -> Any:
    """`owner.name`, where the ordinary rules give it."""
    cls = type(owner)
    if cls is types.ModuleType:
        if owner is np and name == "fft":  # NumPy imports it on first use
            return np.fft
        return _module_members(owner).get(name, _MISSING)
    if cls is type:
        return _bound(_class_member(owner, name), _MISSING, owner)
    lookup = _class_member(cls, "__getattribute__")
    if not any(lookup is base.__getattribute__ for base in (object, tuple, types.SimpleNamespace)):
        return _MISSING
    member = _class_member(cls, name)
    if _class_member(type(member), "__set__") is _MISSING:
        storage = _class_member(cls, "__dict__")
        if type(storage) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            fields = storage.__get__(owner)
            if dict.__contains__(fields, name):
                return dict.__getitem__(fields, name)
        elif storage is not _MISSING:
            return _MISSING
    return _bound(member, owner, cls)


def _bound(member: Any, instance: Any, cls: type) -> Any:
    kind = type(member)
    if kind is staticmethod:
        return member.__func__
    if kind is classmethod and type(member.__func__) is types.FunctionType:
        return types.MethodType(member.__func__, cls)
    if kind is types.FunctionType:
        return member if instance is _MISSING else types.MethodType(member, instance)
    if instance is not _MISSING:
        if kind is property and type(member.fget) is types.FunctionType:
            return _Property(types.MethodType(member.fget, instance))
        if kind is types.MemberDescriptorType or kind is type(Step.source):
            try:
                return member.__get__(instance)
            except (AttributeError, IndexError, TypeError):
                return _MISSING
    return member if _class_member(kind, "__get__") is _MISSING else _MISSING


def _describe(target: Any) -> Shape:
    cls = type(target)
    if target is _MISSING:
        return Shape(Kind.MISSING)
    if id(cls) in _ATOM_IDS:
        return _ATOM
    if id(cls) in _DATE_IDS:
        return _ATOM if plain.all_immutable([target]) else Shape(Kind.OBJECT, False)
    if cls is frozenset:
        return _describe_frozenset(target)
    if id(cls) in _DATA_IDS:
        return _describe_data(target)
    if cls is slice and _are_scalars([target.start, target.stop, target.step]):
        return _ATOM
    if cls is types.ModuleType:
        return Shape(Kind.MODULE)
    if entry := find_rule(target):
        return Shape(Kind.LIBRARY, entry)
    if cls is types.FunctionType and not is_library(dict.get(target.__globals__, "__name__")):
        return Shape(Kind.FUNCTION, target.__code__)
    if cls is types.MethodType:
        return Shape(Kind.METHOD)
    if cls is types.BuiltinMethodType and type(target.__self__) is not types.ModuleType:
        if target.__self__ is not None:
            return Shape(Kind.BUILTIN_METHOD, target.__name__)
    elif cls is types.MethodDescriptorType and id(target.__objclass__) in _DATA_IDS:
        return Shape(Kind.UNBOUND, target.__name__)
    if cls is functools.partial:
        return Shape(Kind.PARTIAL, (len(target.args), tuple(target.keywords)))
    if cls is _Property:
        return Shape(Kind.PROPERTY)
    if cls is operator.itemgetter and _are_scalars(target.__reduce__()[1]):
        return Shape(Kind.LIBRARY, ("itemgetter", GETTER))
    if cls is type and _is_inert_error(target):
        return Shape(Kind.LIBRARY, ("exception", ERROR))
    return Shape(Kind.OBJECT, _is_frozen(cls))


def _describe_frozenset(target: frozenset[Any]) -> Shape:
    key, known = id(target), _known_frozensets
    if key not in known:
        known[key] = weakref.ref(target, lambda _: known.pop(key, None)), _describe_data(target)
    return known[key][1]


def _describe_data(target: Any) -> Shape:
    cls = type(target)
    if cls is np.ndarray:
        if target.dtype.hasobject:
            return Shape(Kind.OBJECT, False)
        return Shape(Kind.DATA, Layout(mutable=not borrowing.is_frozen(target), array=True))
    if cls is bytearray:
        return Shape(Kind.DATA, Layout(mutable=True, array=True))
    if len(target) > _MAX_MUTABLE and cls not in (tuple, frozenset):
        return Shape(Kind.TOO_LARGE)
    items = [*target, *target.values()] if cls in plain.MAPPINGS else list(target)
    within = plain.types_within(items, _DATA, wary=True)
    if within is None:
        if len(target) <= _MAX_COLLECTION and cls in (tuple, list):
            return Shape(Kind.COLLECTION, (cls, range(len(target))))
        if len(target) <= _MAX_COLLECTION and cls is dict and _are_scalars(target):
            return Shape(Kind.COLLECTION, (cls, tuple(target)))
        return Shape(Kind.OBJECT, False)
    others = within - _ATOMS - plain.DATES - {tuple}
    if cls is tuple and not others:
        return _ATOM
    layout = Layout(
        mutable=not others | {cls} <= {tuple, frozenset},
        is_set=cls in plain.SETS,
        nested=bool(others),
        holds_sets=not others.isdisjoint(plain.SETS),
    )
    return Shape(Kind.DATA, layout)


def _are_scalars(items: Iterable[object]) -> bool:
    return all(id(type(item)) in _ATOM_IDS for item in items)


def _is_inert_error(cls: type) -> bool:
    """Whether `cls` is an exception class that adds no code to the built-in ones."""
    return issubclass(cls, BaseException) and all(
        not base.__flags__ & (1 << 9) or _members(base).keys() <= _INERT_CLASS_MEMBERS  # heap type
        for base in _mro(cls)
    )


def _is_frozen(cls: type) -> bool:
    parameters = _class_member(cls, "__dataclass_params__")
    if parameters is not _MISSING:
        return _attribute(parameters, "frozen") is True
    return issubclass(cls, tuple) and _class_member(cls, "__dict__") is _MISSING
