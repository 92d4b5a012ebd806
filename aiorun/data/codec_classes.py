"""Takes dataclasses and namedtuples apart, and rebuilds them without running any of their code."""

import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from aiorun.errors import DataLossError

# A class made inside a function cannot be found by its name, so remember those that were stored.
_stored: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


@functools.lru_cache(256)
def signature_of(cls: type) -> str | None:
    """Return "module:Name(fields)" if instances can be made and dropped with no code of `cls`."""
    members = {
        name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()
    }
    if "__del__" in members:
        return None
    if issubclass(cls, tuple) and "_make" in members and "_fields" in members:
        fields = members["_fields"]
    elif "__dataclass_fields__" in members and _has_plain_layout(cls):
        fields = [field.name for field in dataclasses.fields(cls)]
    else:
        return None
    return f"{cls.__module__}:{cls.__qualname__}({','.join(fields)})"


def _has_plain_layout(cls: type) -> bool:
    try:
        object.__new__(cls)
    except TypeError:  # abstract, or built on a type such as dict, whose items we would lose
        return False
    return True


def remember(signature: str, cls: type) -> None:
    _stored[signature] = cls


def find_class(signature: str) -> type:
    module, _, name = signature.partition("(")[0].partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr, which would let a lazy module import something.
        kind = type if issubclass(type(found), type) else object
        lookup: Callable[[Any, str], Any] = kind.__getattribute__
        is_namespace = issubclass(type(found), type | types.ModuleType)
        found = lookup(found, "__dict__").get(part) if is_namespace else None
    if issubclass(type(found), type) and signature_of(found) == signature:
        return found  # type: ignore[no-any-return]
    if cls := _stored.get(signature):
        return cls
    raise DataLossError(
        f"the saved data holds a {signature[:200]}, but no dataclass or namedtuple of that name "
        "and those fields is loaded: define it at the top of its module, and import that first"
    )


@functools.lru_cache(256)
def _slots(cls: type) -> dict[str, Any]:
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


def attributes_of(value: object) -> dict[str, Any]:
    """Return all that an instance holds, with whatever `__post_init__` added to its fields."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    return {**(in_dict or {}), **in_slots}


def rebuild(cls: Any, names: list[str], items: list[Any]) -> Any:
    if issubclass(cls, tuple):
        if len(items) != len(cls._fields):
            raise ValueError(f"wrong number of fields for {cls.__qualname__}")
        return tuple.__new__(cls, items)
    value, slots = object.__new__(cls), _slots(cls)
    for name, item in zip(names, items, strict=True):
        if type(name) is not str:
            raise ValueError(f"bad attribute of {cls.__qualname__}")
        if name in slots:
            slots[name].__set__(value, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item
    return value
