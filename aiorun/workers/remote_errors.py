"""Exceptions that arrive from another process whole: type, attributes, frames and causes.

Plain pickling drops the traceback and the cause, and calls the constructor with arguments that it
may not take.
"""

import contextlib
import traceback
import types
from collections.abc import Iterator
from typing import Any

_Frame = tuple[str, str, int]  # file, function, line
_NOT_COPIED = {"obj", "exceptions", "__suppress_context__", "__weakref__"}
_UNSET = object()


def portable(error: BaseException) -> Any:
    """Return an object that always pickles, and that unpickles as `error` with its traceback.

    Call it in a worker, to return an error inside a result. An argument or attribute of the error
    that cannot be pickled arrives as its `repr`.
    """
    return _Portable(error, {})


def duplicate(error: BaseException) -> BaseException:
    """Return a copy of `error`, so that raising it leaves no frame, note or context on the other.

    A class that cannot be made without its constructor, as some extensions', is not copied.
    """
    kind = type(error)
    try:
        twin = _construct(kind, _builtin_base(kind).__reduce__(error)[1])
    except Exception:
        return error
    chain = error.__cause__, error.__context__, error.__suppress_context__
    attributes = dict(_attributes(error))
    if hasattr(error, "__notes__"):
        attributes["__notes__"] = list(error.__notes__)
    _fill(twin, (attributes, [], chain))
    return twin.with_traceback(error.__traceback__)


def without_frames_of(error: BaseException, *modules: str) -> BaseException:
    """Drop the outermost frames of `error` that belong to these modules."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in modules:
        trace = trace.tb_next
    return error.with_traceback(trace)


class _Portable:
    def __init__(self, error: BaseException, seen: "dict[int, _Portable]") -> None:
        def link(other: BaseException | None) -> "_Portable | None":
            return None if other is None else seen.get(id(other)) or _Portable(other, seen)

        seen[id(error)] = self
        self.recipe = _recipe(error)
        if isinstance(error, BaseExceptionGroup):
            members = [link(member) for member in error.exceptions]
            kind = type(error) if _survives(type(error)) else BaseExceptionGroup
            self.recipe = _construct, (kind, (error.message, members))
        frames = [
            (frame.f_code.co_filename, frame.f_code.co_name, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        attributes = {name: _or_repr(value) for name, value in _attributes(error)}
        chain = link(error.__cause__), link(error.__context__), error.__suppress_context__
        self.state = attributes, frames, chain

    def __reduce__(self) -> Any:
        return *self.recipe, self.state, None, None, _fill


def _recipe(error: BaseException) -> tuple[Any, tuple[Any, ...]]:
    """Return the first way to make `error` again that works."""
    kind = type(error)
    base = _builtin_base(kind)
    if kind.__reduce__ is not base.__reduce__:  # the class knows best
        with contextlib.suppress(Exception):
            if _survives(_Made(_identity, (error,))):
                return _identity, (error,)
    arguments = tuple(map(_or_repr, base.__reduce__(error)[1]))
    if _survives(_Made(_construct, (kind, arguments))):
        return _construct, (kind, arguments)
    summary = traceback.format_exception_only(error)[0].strip()
    return RuntimeError, (f"a worker raised an error that cannot be pickled: {summary}",)


def _builtin_base(kind: type[BaseException]) -> Any:
    return next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def _attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    yield from vars(error).items()
    for kind in type(error).__mro__:
        # Slots, and such fields as ImportError.name. An AttributeError's `obj` could be anything.
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and name not in _NOT_COPIED:
                value = getattr(error, name, _UNSET)
                if value is not _UNSET and (value is not None or kind.__module__ != "builtins"):
                    yield name, value


class _Made:
    def __init__(self, *recipe: Any) -> None:
        self.recipe = recipe

    def __reduce__(self) -> Any:
        return self.recipe


def _survives(value: object) -> bool:
    from aiorun.workers.parcels import rehearse

    try:
        rehearse(value)
    except Exception:
        return False
    return True


def _or_repr(value: object) -> object:
    if type(value) in (str, int, bytes) or _survives(value):
        return value
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _identity(error: BaseException) -> BaseException:
    return error


def _construct(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Make an exception without the class's own constructor, whose arguments are unknown."""
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _fill(error: BaseException, state: tuple[dict[str, Any], list[_Frame], Any]) -> None:
    attributes, frames, chain = state
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # read-only, and so set already
            object.__setattr__(error, name, value)
    trace = None
    for file, function, line in reversed(frames):
        code = _blank.__code__.replace(
            co_filename=file, co_name=function, co_qualname=function, co_firstlineno=line or 0
        )
        frame = types.FunctionType(code, {})().gi_frame
        trace = types.TracebackType(trace, frame, 0, line or 0)
    names = "__traceback__", "__cause__", "__context__", "__suppress_context__"
    for name, value in zip(names, (trace, *chain), strict=True):
        object.__setattr__(error, name, value)  # the class may be a frozen dataclass


def _blank() -> Iterator[None]:
    """Lends its frame to a traceback. A generator's frame keeps no caller alive."""
    yield
