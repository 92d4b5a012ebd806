"""aiorun's own errors, and the notes that tie a user's error to the line that set the work up."""

import sys
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


class AiorunError(Exception):
    """Base of the errors that aiorun itself raises. Your own exceptions are never wrapped."""


class InvalidArgumentError(AiorunError, ValueError):
    """An argument has the right type but cannot be used."""


class FailedPreconditionError(AiorunError, RuntimeError):
    """The object is not in a state that allows this call: closed, say, or uninitialised."""


class NotFoundError(AiorunError, LookupError):
    """A name or handle refers to nothing."""


class OutOfRangeError(AiorunError):
    """The iterator has no more elements."""


class DataLossError(AiorunError, ValueError):
    """Stored data is cut short, corrupt or ambiguous."""


class ResourceExhaustedError(AiorunError):
    """A queue, a budget or a stated limit is full."""


class DeadlineExceededError(AiorunError, TimeoutError):
    """Work ran past its timeout. From `optimize`, `graph` is the untouched input."""

    graph: Any = None


class WorkerCrashedError(AiorunError):
    """A worker died while it ran this call. A negative `exit_code` is a signal's number."""

    exit_code: int | None = None


def user_line() -> str:
    """Return "file:line" of the nearest caller outside aiorun."""
    frame = sys._getframe(1)
    # By module, not by file: a dataclass's generated `__init__` has no file.
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("aiorun."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def name_of(fn: object) -> str:
    """Return what a message should call `fn`."""
    fn = getattr(fn, "func", fn)  # a partial
    return getattr(fn, "__name__", type(fn).__name__)


def add_note(error: BaseException, note: str) -> None:
    """Add `note` once: one exception object may be raised again and again."""
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def fatal(error: E) -> E:
    """Mark `error` as one that any arguments would meet, so that no dataset skips past it.

    A mark, since the error may be the user's own. It travels with the error from a worker.
    """
    vars(error)["_aiorun_fatal"] = True
    return error


def is_fatal(error: BaseException) -> bool:
    """Whether `fatal` has marked `error`."""
    return "_aiorun_fatal" in vars(error)


def contain(error: BaseException) -> Exception:
    """Return what a caller should see for `error`, which user code raised of its own accord.

    Ordinary exceptions pass unchanged. The others would stop the loop (`SystemExit`), pass for
    the caller's own cancellation (`CancelledError`) or for a normal end (`StopIteration`), so
    they become the cause of a `RuntimeError`, as they do in a generator.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    contained = RuntimeError(f"user code raised {error!r}")
    contained.__cause__ = error
    return contained
