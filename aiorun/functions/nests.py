"""Takes apart and rebuilds tuples, lists, dicts, slices and dataclasses."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from aiorun.graph.costs import SCALARS

_BOUNDS = {int, type(None)}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class Layout:
    """Everything about a container but its children."""

    __slots__ = ("keys", "kind", "shell")

    def __init__(self, kind: type[Any], keys: tuple[Any, ...] | None = None, shell: Any = None):
        self.kind = kind
        self.keys = keys
        self.shell = shell  # an emptied copy, for a dict or a dataclass

    def build(self, *children: Any) -> Any:
        if self.keys is None:
            return self.kind(children) if self.kind in (tuple, list) else self.kind(*children)
        built = copy.copy(self.shell)
        for key, child in zip(self.keys, children, strict=True):
            if self.kind in _DICTS:
                built[key] = child
            else:
                object.__setattr__(built, key, child)  # it may be frozen, and was checked already
        return built


_sequence_layout: Callable[..., Layout] = functools.lru_cache(maxsize=256)(Layout)


class Nest(NamedTuple):
    """A container as it was when scanned. Each child is a `Nest` or a leaf."""

    container: Any
    keys: tuple[Any, ...] | None
    children: Sequence[Any]
    leaf_types: set[type]

    def layout(self) -> Layout:
        kind = type(self.container)
        if self.keys is None:
            return _sequence_layout(kind)
        shell = copy.copy(self.container)
        if kind in _DICTS:
            shell.clear()
        else:
            shell = Layout(kind, self.keys, shell).build(*[None] * len(self.keys))
        return Layout(kind, self.keys, shell)

    def holds(self, kinds: type | tuple[type, ...]) -> bool:
        return any(issubclass(kind, kinds) for kind in self.leaf_types)

    def leaves(self) -> Iterator[Any]:
        for child in self.children:
            yield from child.leaves() if type(child) is Nest else (child,)

    def rebuild(self, convert: Callable[[Any], Any]) -> Any:
        """Return a new container, with `convert(child)` for each child."""
        return self.layout().build(*map(convert, self.children))

    def has_changed(self) -> bool:
        keys, children = _open(self.container) or (None, ())
        if keys != self.keys or len(children) != len(self.children):
            return True
        return any(
            now is not then.container or then.has_changed()
            if type(then) is Nest
            else now is not then
            for now, then in zip(children, self.children, strict=True)
        )


def scan(obj: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Return a `Nest` for a container, and anything else as it is."""
    opened = None if type(obj) is Nest else _open(obj)
    if opened is None or id(obj) in ancestors:
        return obj
    keys, children = opened
    types = set(map(type, children))
    if not types <= SCALARS:
        ancestors += (id(obj),)
        children, types = [scan(child, ancestors) for child in children], set()
        for child in children:
            types |= child.leaf_types if type(child) is Nest else {type(child)}
    return Nest(obj, keys, children, types)


def leaves(obj: Any) -> Iterator[Any]:
    """Yield what is in the container `obj`, at any depth, or else `obj` itself."""
    nest = obj if type(obj) is ndarray else scan(obj)
    yield from nest.leaves() if type(nest) is Nest else (obj,)


def is_plain_index(index: Any) -> bool:
    """Whether `index` is made of ints and slices of ints: common, immutable, and quick to tell."""
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            if not {type(part.start), type(part.stop), type(part.step)} <= _BOUNDS:
                return False
        elif type(part) not in _BOUNDS and part is not ...:
            return False
    return True


def restore(scanned: Any) -> Any:
    """Return a copy of the containers as they were when scanned."""
    return scanned.rebuild(restore) if type(scanned) is Nest else scanned


def _open(obj: Any) -> tuple[tuple[Any, ...] | None, Sequence[Any]] | None:
    kind = type(obj)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return None, tuple(obj)
    if kind is slice:
        return None, (obj.start, obj.stop, obj.step)
    if kind in _DICTS:
        return tuple(obj), tuple(obj.values())
    if hasattr(kind, "__dataclass_fields__"):
        declared = [field.name for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
        names = tuple(dict.fromkeys([*declared, *getattr(obj, "__dict__", ())]))
        return names, [getattr(obj, name) for name in names]
    return None
