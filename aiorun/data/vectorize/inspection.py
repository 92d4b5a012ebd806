"""Find code that would notice a proxy, or hide its refusal, and so compute something else."""

import builtins
import dis
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TypeGuard

import numpy as np

_TYPE_TESTS = (
    *(isinstance, type, id, hasattr, getattr, dir, vars, callable, eval, exec, globals),
    *(np.isscalar, np.iterable, operator.is_, operator.is_not, operator.attrgetter),
)
_TYPE_TEST_NAMES = {id(test): test.__name__ for test in _TYPE_TESTS}
_OPCODES = {
    "PUSH_EXC_INFO": "it has a `try` or `with` block",
    "MATCH_CLASS": "it matches on a type",
    "MATCH_SEQUENCE": "it matches on a type",
}
_INERT = (int, float, str, bytes, np.ndarray, np.generic, np.ufunc, type(None))
_MOST_OBJECTS = 2000


def find_obstacle(function: object) -> str | None:
    """Why `function`, or something that it can reach, must not be given proxies, if it must not."""
    names = {"__call__", "__getitem__", "__init__"}
    seen: dict[int, object] = {}

    def unseen(values: Iterable[object]) -> list[object]:
        return [
            value for value in values if id(value) not in seen and not isinstance(value, _INERT)
        ]

    pending = [function]
    while pending:
        value = pending.pop()
        seen[id(value)] = value
        if len(seen) > _MOST_OBJECTS:
            return "it reaches too many objects to check"
        if id(value) in _TYPE_TEST_NAMES:
            return f"it uses `{_TYPE_TEST_NAMES[id(value)]}`"
        if isinstance(value, CodeType):
            names.update(value.co_names)
            if obstacle := _obstacle_in(value):
                return obstacle
        pending += unseen(_references(value))
        if not pending:
            # Any attribute that the code names may be read from any object that it reaches.
            pending = unseen(
                found for owner in seen.values() for found in _attributes(owner, names)
            )
    return None


def _obstacle_in(code: CodeType) -> str | None:
    if "__class__" in code.co_names:
        return "it uses `__class__`"
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in _OPCODES:
            return _OPCODES[instruction.opname]
        if instruction.opname == "IS_OP" and before.opname != "LOAD_CONST":
            return "it compares with `is`"
    return None


@functools.lru_cache(maxsize=256)
def loaded_names(code: CodeType, opname: str) -> frozenset[str]:
    """The names that `code`, and the code nested in it, load with the instruction `opname`."""
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == opname)
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return own.union(*[loaded_names(each, opname) for each in nested])


def is_user_function(value: object) -> TypeGuard[FunctionType]:
    """Whether `value` is Python code from outside NumPy, whose functions dispatch or refuse."""
    return isinstance(value, FunctionType) and str(value.__module__).split(".")[0] != "numpy"


def _references(value: object) -> Iterator[object]:
    if is_user_function(value):
        yield value.__code__
        yield from (value.__defaults__, value.__kwdefaults__)
        yield from (cell.cell_contents for cell in value.__closure__ or ())
        for name in loaded_names(value.__code__, "LOAD_GLOBAL"):
            yield value.__globals__.get(name, vars(builtins).get(name))
        yield from map(sys.modules.get, loaded_names(value.__code__, "IMPORT_NAME"))
    elif isinstance(value, CodeType):
        yield value.co_consts
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, tuple | list | set | frozenset):
        yield from value


def _attributes(owner: object, names: set[str]) -> Iterator[object]:
    if isinstance(owner, ModuleType):
        yield from map(vars(owner).get, names)
    elif isinstance(owner, type) or type(owner).__module__ != "builtins":
        for name in names:
            found = inspect.getattr_static(owner, name, None)
            is_slot = inspect.ismemberdescriptor(found) and not isinstance(owner, type)
            yield getattr(owner, name, None) if is_slot else found
