"""Follows a step's result through the user's code, to the tests that Python tells no object of.

Those are `is`, `type()`, and a `case` for a sequence or a mapping. Where the trail is unclear it is
dropped, because a test that is wrongly found refuses a correct program.
"""

import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from aiorun.functions.checks import Check
from aiorun.functions.flow import ANY, SELF, Call, Key, Place, Use, flow_of, inputs
from aiorun.workers.user_code import closure_of, is_users_module

# The search runs on the loop, nearest uses first, so it gives up rather than take long.
_MOST_USES = 200
_MOST_HELPERS = 8
_DEEPEST = 3  # containers within containers


@dataclasses.dataclass(eq=False)
class Scope:
    """One call of some code, under way or still to come. `call` is its place in `caller`."""

    code: CodeType
    globals: dict[str, Any]
    variables: dict[str, Any]
    caller: "Scope | None" = None
    call: Place = None
    is_running: bool = False


class Position(NamedTuple):
    """The result is the value at `place`, or within it under `keys`, from `since` in the code."""

    scope: Scope
    place: Place
    keys: tuple[Key, ...] = ()
    since: int = 0


class Trail:
    """Where the result of the instruction that `frames[0]` is running goes. The body is last.

    Attributes:
        checks: One for each test that the result gets to.
        may_vary: It went by what a variable holds, so another call may have other checks.
    """

    def __init__(self, frames: Sequence[FrameType], keys: tuple[Key, ...]) -> None:
        self.checks: list[Check] = []
        self.may_vary = False
        self._helpers: set[int] = set()  # the ids of their code
        self._body = frames[-1]
        scope, place = None, None
        for frame in reversed(frames):
            scope = Scope(frame.f_code, frame.f_globals, dict(frame.f_locals), scope, place, True)
            place = flow_of(frame.f_code).result_at[frame.f_lasti]
        assert scope is not None
        pending = collections.deque([_made_at(scope, place, keys)])
        seen, left = set(pending), _MOST_USES
        while pending and left:
            at = pending.popleft()
            for use in flow_of(at.scope.code).uses.get(at.place, [])[:left]:
                left -= 1
                if use.offset >= at.since or use.action == "move":
                    for onward in self._follow(at, use):
                        if onward not in seen and len(onward.keys) <= _DEEPEST:
                            seen.add(onward)
                            pending.append(onward)

    def _follow(self, at: Position, use: Use) -> Iterator[Position]:
        scope, keys = at.scope, at.keys
        match use.action:
            case "move":
                yield at._replace(place=use.target)
            case "put":
                yield Position(scope, use.target, (use.key, *keys))
            case "store":
                yield from _stored(Position(scope, use.target, (use.key, *keys), use.offset))
            case "take":
                if keys and _may_be_equal(keys[0], use.key):
                    yield Position(scope, use.target, keys[1:])
            case "call":
                # After `*` or `**`, an argument's key is that of the item.
                key, *within = (keys or (ANY,)) if use.key == ANY else (use.key, *keys)
                yield from self._enter(scope, use.target, key, tuple(within))
            case "return" | "yield":
                if scope.caller and scope.is_running:
                    yield _made_at(scope.caller, scope.call, keys)
                elif scope.caller:
                    keys = (ANY, *keys) if use.action == "yield" else keys
                    yield Position(scope.caller, scope.call, keys)
            case _:
                if not keys:
                    self._add_check(scope, use)

    def _add_check(self, scope: Scope, use: Use) -> None:
        found = self._look_up(scope, use.target)
        against: Any = None
        if use.action == "type":
            against = classes_in(found)
        elif use.action == "is":
            if len(found) != 1 or not _is_singleton(found[0]):
                return
            [against] = found
        line = next(line for _, end, line in scope.code.co_lines() if use.offset < end)
        self.checks.append(Check(use.action, f"{scope.code.co_filename}:{line}", against))

    def _enter(
        self, scope: Scope, place: Place, key: Key, keys: tuple[Key, ...]
    ) -> Iterator[Position]:
        """Follow the argument `key` of the call at `place`."""
        flow = flow_of(scope.code)
        call = flow.calls[place]
        callee = flow.constants.get(call.callee) or _unwrap(*self._look_up(scope, call.callee))
        if type(callee) is CodeType:
            inner = Scope(callee, scope.globals, scope.variables, scope, place)
        elif type(callee) is types.FunctionType and _is_users(callee.__globals__, self._body):
            self._helpers.add(id(callee.__code__))
            if len(self._helpers) > _MOST_HELPERS:
                return
            inner = Scope(callee.__code__, callee.__globals__, closure_of(callee), scope, place)
            for other, argument in call.arguments.items():
                for found in self._look_up(scope, argument, decides=False):
                    inner.variables[_parameter(inner.code, call, other)] = found
        else:
            if issubclass(type(callee), type):  # a dataclass, a named tuple or `dict(a=...)`
                fields = inspect.getattr_static(callee, "__match_args__", ())
                name = dict[Key, Key](enumerate(fields)).get(key, key)
                if callee is dict or name in fields:
                    yield Position(scope, place, (name if callee is dict else f".{name}", *keys))
            return
        if name := _parameter(inner.code, call, key):
            yield Position(inner, name, keys)
        elif isinstance(key, int):
            key -= inner.code.co_argcount - _is_bound(inner.code, call)
            yield Position(inner, inspect.getargs(inner.code).varargs, (key, *keys))
        elif key != SELF:
            yield Position(inner, inspect.getargs(inner.code).varkw, (key, *keys))

    def _look_up(self, scope: Scope, place: Place, decides: bool = True) -> list[Any]:
        """Return what the names of `place` stand for, without running any of the user's code."""
        found, code = [], scope.code
        for root, *attributes in flow_of(code).names.get(place, ()):
            is_local = root in code.co_varnames + code.co_cellvars + code.co_freevars
            space = scope.globals if root in scope.globals else vars(builtins)
            with contextlib.suppress(KeyError, AttributeError):
                thing = (scope.variables if is_local else space)[root]
                found.append(functools.reduce(inspect.getattr_static, attributes, thing))
                self.may_vary |= decides and is_local
        return found


def _is_users(namespace: dict[str, Any], body: FrameType) -> bool:
    """Whether `namespace` is the user's module. The body's package is, even if installed."""
    name, home = str(namespace.get("__name__")), str(body.f_globals.get("__name__"))
    return name.split(".")[0] == home.split(".")[0] or is_users_module(sys.modules.get(name))


def classes_in(thing: Any) -> tuple[Any, ...]:
    """Return the classes in nested tuples and unions."""
    if type(thing) in (tuple, list, set, frozenset):
        return sum(map(classes_in, thing), ())
    if type(thing) is types.UnionType:
        return classes_in(thing.__args__)
    return (thing,) if issubclass(type(thing), type) else ()


def _made_at(scope: Scope, place: Place, keys: tuple[Key, ...]) -> Position:
    """In `list(map(op, items))`, it is `list` that is running when `op` is called."""
    return Position(scope, place, (ANY, *keys) if place in flow_of(scope.code).collecting else keys)


def _stored(at: Position) -> Iterator[Position]:
    """Yield `at`, and the same container in each caller that passed it down."""
    yield at
    code, caller = at.scope.code, at.scope.caller
    if caller and (call := flow_of(caller.code).calls.get(at.scope.call)):
        for key, argument in call.arguments.items():
            if _parameter(code, call, key) == at.place:
                yield from _stored(Position(caller, argument, at.keys, call.offset))


def _may_be_equal(one: Key, other: Key) -> bool:
    is_attribute = str(one).startswith(".") or str(other).startswith(".")
    return one == other or (ANY in (one, other) and not is_attribute)


def _is_singleton(thing: Any) -> bool:
    return type(thing) is object or issubclass(type(thing), (type(None), bool, enum.Enum, type))


def _is_bound(code: CodeType, call: Call) -> bool:
    """Whether `call` fills a method's first parameter unseen, unlike `Base.method(self)`."""
    return code.co_varnames[:1] in (("self",), ("cls",)) and call.arguments.get(0) != "self"


def _parameter(code: CodeType, call: Call, key: Key) -> str:
    """Return the name under which `code` gets the argument `key`, or "" if it has none."""
    if key == SELF:
        return code.co_varnames[0] if _is_bound(code, call) else ""
    if isinstance(key, str):
        return key if key in inputs(code) else ""
    return "".join(code.co_varnames[_is_bound(code, call) : code.co_argcount][key : key + 1])


def _unwrap(callee: Any = None, *_: Any) -> Any:
    """Return the function that calling a method, a `Function` or another object comes down to."""
    if type(callee) in (types.MethodType, staticmethod, classmethod):
        return callee.__func__
    if type(callee).__module__ == "aiorun.functions.function":
        return callee.fn
    if issubclass(type(callee), types.FunctionType | type):
        return callee
    return inspect.getattr_static(callee, "__call__", None)
