"""Finds the user's own functions that a body can name, without running any of the user's code."""

import collections
import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from aiorun.functions.flow import Links, Place, flow_of
from aiorun.functions.op import Op

OP = "<op>"  # the place that every op comes from, as a function comes from the id of its code

# The search runs on the loop, so it gives up rather than take long.
MOST_FUNCTIONS = 100
_MOST_OBJECTS = 5000
_MOST_ITEMS = 32  # of one container


def find_helpers(frames: Sequence[FrameType], links: Links) -> dict[int, CodeType]:
    """Return the code of `frames` and of their helpers, by id. The body's frame is the last.

    Each helper and op is linked to the name under which it was found.
    """
    is_users = functools.cache(functools.partial(_is_users, frames[-1].f_globals.get("__name__")))
    codes: dict[int, CodeType] = {}
    names: set[str] = set()
    pending: collections.deque[tuple[Place, Any]] = collections.deque()  # nearest first
    members: dict[str, list[Any]] = collections.defaultdict(list)  # until some code names them
    seen: set[tuple[Place, int]] = set()

    def add(outer: CodeType, namespace: dict[str, Any], variables: Mapping[str, Any]) -> None:
        pending.extend((flow_of(outer).variable(name), variables[name]) for name in variables)
        for code in _with_nested(outer):
            codes[id(code)] = code
            names.update(code.co_names)
            pending.extend((name, namespace[name]) for name in code.co_names if name in namespace)

    for frame in frames:
        add(frame.f_code, frame.f_globals, frame.f_locals)
    while pending and len(seen) < _MOST_OBJECTS and len(codes) < MOST_FUNCTIONS:
        place, thing = pending.popleft()
        kind = type(thing)
        if (place, id(thing)) not in seen:
            seen.add((place, id(thing)))
            if issubclass(kind, Op):
                links.assign([OP], place)
            elif kind is types.FunctionType and is_users(thing.__globals__.get("__name__")):
                links.assign([id(thing.__code__)], place)
                links.put([id(thing.__code__)], (place,))  # it may have been in a container
                add(thing.__code__, thing.__globals__, _closure(thing))
            elif is_users(_home(thing)):
                for name, member in _members(thing):
                    members[name].append(member)
                    if name == "__call__":
                        pending.append((place, member))
            else:
                pending.extend((place, inner) for inner in _wrapped(thing))
        if not pending:
            for name in sorted(names.intersection(members)):
                pending.extend((f".{name}", member) for member in members.pop(name))
    return codes


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _closure(fn: types.FunctionType) -> dict[str, Any]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _members(thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a module, a class or an object, and those that it inherits."""
    for kind in (thing if issubclass(type(thing), type) else type(thing)).__mro__[:-1]:
        yield from list(vars(kind).items())
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(thing, "__dict__").items())


def _wrapped(thing: Any) -> Sequence[Any]:
    """Return what a container, a method or a decorator may hold for the body to call."""
    kind = type(thing)
    if kind in (list, tuple, dict):
        return list(itertools.islice(thing.values() if kind is dict else thing, _MOST_ITEMS))
    if kind is types.MethodType:
        return thing.__func__, thing.__self__
    if kind in (staticmethod, classmethod):
        return (thing.__func__,)
    if kind is functools.partial:
        return (thing.func,)
    if kind is types.FunctionType or _home(thing) == "aiorun.functions.function":
        return (vars(thing).get("__wrapped__"),)
    return ()


def _home(thing: Any) -> str:
    """Return the name of a module, or of that which defines a class or an object's class."""
    if type(thing) is types.ModuleType:
        return str(vars(thing).get("__name__"))
    return str(getattr(thing if issubclass(type(thing), type) else type(thing), "__module__", ""))


def _is_users(home: object, module: object) -> bool:
    """The package of the body, which is in the module `home`, is the user's even if installed."""
    from aiorun.workers.by_value import is_users_module

    is_beside = str(module).partition(".")[0] == str(home).partition(".")[0]
    return is_beside or is_users_module(sys.modules.get(str(module)))
