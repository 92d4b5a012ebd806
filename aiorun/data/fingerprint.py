"""A digest of all that can be seen of a pipeline, to tell whether a cache of it is stale.

When in doubt it differs, which only costs a pass. What lies outside the process, and the code of
installed libraries, are left to the cache's key.
"""

import asyncio
import contextlib
import copyreg
import functools
import gc
import hashlib
import io
import logging
import os
import re
import secrets
import stat
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterator, MappingView
from contextvars import ContextVar
from http.cookiejar import CookieJar
from typing import Any

import numpy as np

from aiorun.cancellation import check_cancelled
from aiorun.data import codec
from aiorun.data.checkpoint import identity
from aiorun.data.columns import Columns, is_tensor, transposed
from aiorun.data.elements import fitting
from aiorun.data.local_imports import imported_names, source_of
from aiorun.data.pipeline import Pipeline
from aiorun.data.stages.base import Node
from aiorun.data.stages.indexed import RandomAccess
from aiorun.data.stages.iterated import Iterated
from aiorun.data.stages.map import Map
from aiorun.data.vectorize.inspection import loaded_names
from aiorun.functions.function import Function
from aiorun.functions.kernel import Setup
from aiorun.functions.op import Op
from aiorun.workers.user_code import closure_of, is_users_module

logger = logging.getLogger("aiorun.data")

CACHE_MAGIC = b"AIORCACHE\n"  # how the file of a cache starts

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_BUILT_IN = frozenset({list, tuple, dict, set, frozenset})
# Packages, modules and classes whose objects only schedule, connect or report. They decide no
# result, and they change as they are used. Anything that is not listed counts.
_MACHINERY = re.compile(
    r"""( _abc | _thread | threading | asyncio.locks | asyncio.unix_events | uvloop | filelock
    | anyio._backends | anyio._core._synchronization | multiprocessing.(synchronize|queues|pool)
    | concurrent.futures.(thread|process) | aiorun.(runtime|workers)
    | socket.socket | ssl.SSLContext | urllib3.(_collections|connection) | aiohttp.connector
    | httpcore2?.(Async)?ConnectionPool | httpx2?._client.ClientState | botocore.(hooks|loaders)
    | tqdm | rich.(console|progress) | loguru | prometheus_client | opentelemetry | psutil
    | _csv.writer | _json | numpy.lib._npyio_impl.BagObj
    )\b""",
    re.VERBOSE,
)
_STEP = 4096  # items hashed in one go: the loop waits for the GIL meanwhile
_FEW = 16
_MANY = 256  # a longer container is hashed once, however many objects hold it


def fingerprint(node: Node) -> list[str]:
    """Return a digest of the steps and of all that cannot change as they run, then of the rest."""
    fixed = [each.contents() for each in _steps(node) if not _may_change_itself(each)]
    whole = _digest([identity(node), [each for each in fixed if each is not None]])
    return [whole, *changeable_part(node)]


def changeable_part(node: Node) -> list[str]:
    """Return the end of the fingerprint: what a pass may itself change, as a count of calls."""
    return [_digest(_contents(each)) for each in _steps(node) if _may_change_itself(each)]


def _steps(node: Node) -> list[Node]:
    return [each for each in node.walk() if not each.is_noop]


def _contents(node: Node) -> Any:
    return node.source if isinstance(node, Iterated) else node.contents()


def _may_change_itself(node: Node) -> bool:
    if isinstance(node, Map):
        return not all(step.bound().proven for step in node.steps)
    return not isinstance(node, RandomAccess) and _contents(node) is not None


def _digest(value: Any) -> str:
    try:
        return _Hasher().digest(value)
    except Exception as error:  # it is nested too deep, or is changing, or resists a look
        logger.warning("a cache on disk cannot be checked, so it is made again: %s", error)
        return secrets.token_hex(32)


class _Hasher:
    """Like pickling, but by value throughout, and the same in every process."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        self._known: dict[int, tuple[Any, str]] = {}  # keeping the object keeps its id in use

    def digest(self, value: Any) -> str:
        digest = hashlib.sha256()
        self._write(value, digest.update)
        return digest.hexdigest()

    def _write(self, value: Any, write: Callable[[bytes], None]) -> None:
        kind = type(value)
        write(f"<{kind.__name__} ".encode())
        if kind in _ATOMS:
            write(value if kind is bytes and len(value) > _STEP else ascii(value).encode())
        elif issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            write(f"{value.dtype.descr} {value.shape}".encode())
            if kind not in (np.ndarray, np.memmap):  # it may have a mask, or a unit
                self._write(getattr(value, "__dict__", None), write)
            rows = np.atleast_1d(np.asarray(value))
            step = 1 + len(rows) * (1 << 20) // (rows.nbytes + 1)
            for start in range(0, len(rows), step):
                check_cancelled()
                write(rows[start : start + step].tobytes())
        elif id(value) not in self._open:
            self._open.add(id(value))
            try:
                self._write_parts(value, write)
            finally:
                self._open.remove(id(value))
        write(b">")

    def _write_parts(self, value: Any, write: Callable[[bytes], None]) -> None:
        if type(value) in _BUILT_IN and len(value) <= _MANY:
            self._write_members(value, write)
        elif type(value) is Columns:
            self._write([value.tree], write)
        elif is_tensor(value):
            write(_tensor_bytes(value))
        else:
            write(self._of_object(value).encode())

    def _write_members(self, value: Any, write: Callable[[bytes], None]) -> None:
        kind = type(value)
        if kind is list or kind is tuple:
            for start in range(0, len(value), _STEP):
                check_cancelled()
                if _ATOMS.issuperset(map(type, run := value[start : start + _STEP])):
                    write(ascii(list(run)).encode())
                elif len(run) >= _FEW and all(isinstance(item, os.PathLike) for item in run):
                    # These are data, and too many to open in case one is a cache.
                    write(ascii([(os.fspath(path), _file_stamp(path)) for path in run]).encode())
                else:
                    for item in run if len(run) < _FEW else _by_column(run):
                        self._write(item, write)
        elif kind is dict:
            parts = list(value.items()) if len(value) < _FEW else (list(value), [*value.values()])
            self._write(parts, write)
        else:
            for member in sorted([self.digest(member) for member in list(value)]):
                write(member.encode())

    def _of_object(self, value: Any) -> str:
        if id(value) not in self._known:
            digest = hashlib.sha256()
            if type(value) in _BUILT_IN:
                self._write_members(value, digest.update)
            else:
                parts = _parts(value)
                self._write(_reduced(value) if parts is None else parts, digest.update)
            self._known[id(value)] = value, digest.hexdigest()
        return self._known[id(value)][1]


def _by_column(items: Any) -> Iterator[Any]:
    """Yield `items`, but for each run of like records or arrays a mark and its columns."""
    step = fitting(items)
    for start in range(0, len(items), step):
        if type(tree := transposed(run := items[start : start + step])) is list:
            yield from run
        else:
            yield ..., tree


def _parts(value: Any) -> Any:
    """Return what stands for `value`, if its pickle would not do."""
    match value:
        case _ if _MACHINERY.match(_full_name(type(value))):
            return []
        case types.FunctionType():
            return _function_parts(value)
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts, value.co_exceptiontable]
        case types.GeneratorType():
            return _frame_parts(value.gi_frame)
        case types.AsyncGeneratorType():
            return _frame_parts(value.ag_frame)
        case types.ModuleType():
            return [value.__name__, *(_public(value) if is_users_module(value) else ())]
        case type():
            return _class_parts(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.BuiltinMethodType() | types.MethodWrapperType():
            return [value.__qualname__, value.__self__]
        case types.GetSetDescriptorType():
            return [value.__qualname__]
        case types.CellType():
            return [value.cell_contents]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.MappingProxyType():
            return [dict(value)]
        case MappingView() | CookieJar():  # a jar notes when it was last used
            return list(value)  # type: ignore[arg-type]
        case weakref.ref():
            return [value()]
        case asyncio.Future():  # `result()` would raise, or mark an error as seen
            return [value._result]  # type: ignore[attr-defined]
        case ContextVar():
            return [value.name, value.get(None)]
        case struct.Struct():
            return [value.format]
        case np.vectorize():  # its private attributes change with use
            return _public(value)
        case np.ufunc() if value.__name__.endswith("(vectorized)"):  # no attribute has its function
            return [
                value.nin,
                value.nout,
                value.identity,
                *filter(callable, gc.get_referents(value)),
            ]
        case os.PathLike():  # settings may name a cache, which must not go stale by being written
            stamp = _file_stamp(value)
            return [os.fspath(value), None if stamp is None or _is_cache(value) else stamp]
        case _ if value is os.environ:  # some of it differs on each run
            return []
        case io.IOBase() if "r" in str(getattr(value, "mode", "")):
            return [_file_stamp(getattr(value, "name", ""))]
        case io.IOBase() if value.closed or not value.readable():
            return []
        case _ if type(value).__module__ in ("botocore.client", "aiobotocore.client"):
            # A client's other attributes differ on each run, and change as it is used.
            meta = getattr(value, "meta", value)
            return [getattr(meta, name, None) for name in ("endpoint_url", "region_name")]
        case Op():
            return [value.fn, value.setup]
        case Function() | Setup():
            return [value.fn]
        case Pipeline():
            return [identity(value.node), [*map(_contents, _steps(value.node))]]
        case _ if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            if _is_installed(type(value).__module__):  # as `functools.cache` makes
                return [value.__wrapped__, *_public(value)]
    return None


def _public(value: Any) -> list[tuple[str, Any]]:
    return [item for item in list(vars(value).items()) if not item[0].startswith("_")]


def _function_parts(fn: types.FunctionType) -> list[Any]:
    code, home = fn.__code__, fn.__globals__.get("__name__") or ""
    captured = [fn.__defaults__, fn.__kwdefaults__, *closure_of(fn).values()]
    if home.startswith("aiorun."):  # a new release must not make caches stale
        return [fn.__name__, captured]
    attributes = {} if _is_installed(home) else vars(fn)
    return [code, attributes, _reached(code, fn.__globals__, captured)]


def _frame_parts(frame: types.FrameType | None) -> list[Any]:
    if frame is None:
        return []
    local = dict(frame.f_locals)
    reached = _reached(frame.f_code, frame.f_globals, list(local.values()))
    return [frame.f_code, frame.f_lasti, list(local), reached]


def _reached(code: types.CodeType, scope: dict[str, Any], captured: list[Any]) -> list[Any]:
    """Return `captured`, and what the user's `code` names: globals, imports and their contents."""
    if _is_installed(scope.get("__name__")):
        return captured
    found = captured + [scope.get(name) for name in sorted(loaded_names(code, "LOAD_GLOBAL"))]
    imports = sorted(imported_names(code, scope.get("__package__")))
    found += filter(None, [source_of(name) for name in imports if name not in sys.modules])
    found += filter(is_users_module, map(sys.modules.get, imports))
    modules = list(filter(is_users_module, found))
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    names = sorted({name for opname in reads for name in loaded_names(code, opname)})
    for module in modules:
        found += (values := list(map(vars(module).get, names)))
        modules += [value for value in values if is_users_module(value) and value not in modules]
    # A module that it reads nothing from is being passed on, and so counts whole.
    read = {id(module) for module in modules if not vars(module).keys().isdisjoint(names)}
    return [value.__name__ if id(value) in read else value for value in found]


def _class_parts(cls: type) -> list[Any]:
    if _is_installed(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    # Python keeps notes of its own under other double-underscore names, and adds to them later.
    members = [
        (name, member)
        for name, member in list(vars(cls).items())
        if callable(member) or not name.startswith("__") or name == "__pydantic_fields__"
    ]
    return [cls.__name__, cls.__bases__, members]


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_installed(module_name: Any) -> bool:
    return (module := sys.modules.get(module_name)) is not None and not is_users_module(module)


def _holds_only_attributes(kind: type) -> bool:
    """Whether its objects have no room for anything else, such as a pointer for native code."""
    members = [vars(cls).values() for cls in kind.__mro__ if "__slots__" in vars(cls)]
    slots = sum(type(each) is types.MemberDescriptorType for some in members for each in some)
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ <= object.__basicsize__ + pointers * struct.calcsize("P")


def _reduced(value: Any) -> list[Any]:
    """Return what pickle would store, or failing that its attributes."""
    reduce: Any = copyreg.dispatch_table.get(type(value))
    try:
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception as error:  # whatever the object refuses with
        if _holds_only_attributes(kind := type(value)):
            return [kind, object.__getstate__(value)]
        raise TypeError(
            f"the pipeline holds a {_full_name(kind)}, whose contents cannot be "
            "seen. Create it in an op's setup=, or inside the function or generator that uses it"
        ) from error
    if isinstance(parts, str):  # its name
        return [getattr(value, "__module__", None), parts]
    return [*parts[:3], *[list(items or ()) for items in parts[3:5]]]


def _tensor_bytes(tensor: Any) -> bytes:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return codec.encode(plain.cpu(), max_bytes=sys.maxsize)


def _is_cache(path: os.PathLike[Any]) -> bool:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(len(CACHE_MAGIC)) == CACHE_MAGIC
    return False


def _file_stamp(path: Any) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size, status.st_mtime_ns
    return None
