"""A digest of all that can be seen of a pipeline, to tell whether a cache of it is stale.

When in doubt it differs, which only costs a pass. What it cannot see is left to the cache's key.
"""

import contextlib
import dis
import hashlib
import operator
import os
import re
import stat
import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from aiorun.data import codec
from aiorun.data.checkpoint import identity
from aiorun.data.columns import Columns
from aiorun.data.stages.base import Node
from aiorun.errors import ResourceExhaustedError
from aiorun.functions.op import Op
from aiorun.graph.purity import all_immutable

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_DEPTH = 32
_STEP = 4096  # items hashed in one go: the loop waits for the GIL meanwhile


def fingerprint(node: Node) -> str:
    contents = [each.contents() for each in node.walk() if not each.is_noop]
    return _digest([identity(node), [each for each in contents if each is not None]], ())


def _digest(value: Any, inside: tuple[int, ...]) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, inside):
        digest.update(piece.encode() if isinstance(piece, str) else piece)
    return digest.hexdigest()


def _pieces(value: Any, inside: tuple[int, ...]) -> Iterator[Any]:
    yield f"<{type(value).__name__} "
    if type(value) in _ATOMS:
        yield ascii(value)
    elif id(value) not in inside and len(inside) < _DEPTH:
        inside = (*inside, id(value))
        if isinstance(value, list | tuple):
            for start in range(0, len(value), _STEP):
                if _ATOMS.issuperset(map(type, run := value[start : start + _STEP])):
                    yield ascii(list(run))
                else:
                    for item in run:
                        yield from _pieces(item, inside)
        elif isinstance(value, set | frozenset):
            yield from sorted(_digest(member, inside) for member in value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype.descr} {value.shape}"
            rows = np.atleast_1d(value)
            step = 1 + len(rows) * (1 << 20) // (rows.nbytes + 1)
            yield from (rows[start : start + step].tobytes() for start in range(0, len(rows), step))
        elif (parts := _parts(value)) is not None:
            yield from _pieces(parts, inside)
        else:
            yield from _encoded(value)
    yield ">"


def _parts(value: Any) -> Any:
    match value:
        case dict():
            return list(value.items())
        case np.ndarray():
            return [value.tolist()]
        case Columns():
            return [value.tree]
        case os.PathLike():
            return [os.fspath(value), _file_stamp(value)]
        case partial():
            return [value.func, value.args, value.keywords]
        case Op():
            return [value.fn, value.setup]
        case types.MethodType():
            return [value.__func__, value.__self__ if isinstance(value.__self__, Op) else None]
        case types.FunctionType():
            return _function_parts(value)
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case types.BuiltinFunctionType():  # such as `",".join`, or `pattern.findall`
            owner = value.__self__
            return [value.__name__, owner if type(owner) in (*_ATOMS, re.Pattern) else None]
        case type() | np.ufunc():
            return [value.__name__]
        case re.Pattern():
            return [value.pattern, value.flags]
        case operator.itemgetter() | operator.attrgetter() | operator.methodcaller():
            return value.__reduce__()
        case _ if callable(value):  # a wrapper, such as `functools.cache`, or the user's object
            code = getattr(value, "__wrapped__", type(value).__call__)
            return [code if isinstance(code, types.FunctionType) else None, *_encoded(value)]
    return None


def _encoded(value: Any) -> list[bytes]:
    try:
        return [codec.encode(value)]
    except (TypeError, ResourceExhaustedError):  # only its type counts
        return []


def _function_parts(fn: types.FunctionType) -> list[Any]:
    """Return its code, and the constants and functions that it was made with."""
    code, captured = fn.__code__, [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    assigned = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        if name not in assigned:  # such as a counter of calls
            with contextlib.suppress(ValueError):  # the cell is empty
                captured.append(cell.cell_contents)
    ours = (fn.__module__ or "").startswith("aiorun.")  # a new release must not make caches stale
    fixed = [each for each in captured if callable(each) or all_immutable([each])]
    return [None if ours else code, fixed]


def _file_stamp(path: os.PathLike[str]) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size, status.st_mtime_ns
    return None
