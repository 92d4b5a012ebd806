"""Functions made ready to run in another process."""

import itertools
import sys
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiorun.arguments import check_callable
from aiorun.errors import InvalidArgumentError, ResourceExhaustedError, fatal, name_of
from aiorun.workers import role

if TYPE_CHECKING:
    from aiorun.workers.by_value import ValuePacker
    from aiorun.workers.parcels import Parcel
    from aiorun.workers.snapshots import Snapshot

_keys = itertools.count(1)


class Shipped:
    """A function and the values that it read at one moment. Each worker loads it once."""

    __slots__ = ("__weakref__", "key", "name", "parcel", "setup")

    def __init__(self, name: str, parcel: "Parcel", setup: "Shipped | None") -> None:
        self.key = next(_keys)
        self.name = name
        self.parcel = parcel
        self.setup = setup

    def __repr__(self) -> str:
        return f"<Shipped {self.name}>"


def ship(fn: Callable[..., Any], setup: Callable[[], Any] | Shipped | None = None) -> Shipped:
    """Pickle `fn` as it is now, with the user's own code and the values that it reads.

    This takes as long as the captured values are large, so call it off the event loop.

    Args:
        fn: What the workers will call.
        setup: Run once in each worker, which passes its result to `fn` as the first argument.
            Functions that are given the same `Shipped` share that result.

    Raises:
        InvalidArgumentError: `fn` cannot be pickled, or captures a random generator.
    """
    if setup is not None and not isinstance(setup, Shipped):
        setup = ship(setup)
    return Shipped(name_of(fn), _pack(fn)[0], setup)


class Shipper:
    """Stands for `fn` as it is at each call, and ships it again only when it has changed.

    `setup` is shipped once, so its result in each worker outlasts changes to `fn`.
    """

    def __init__(
        self, fn: Callable[..., Any], setup: Callable[[], Any] | Shipped | None = None
    ) -> None:
        check_callable("fn", fn)
        self._fn = fn
        self._setup = setup
        self._latest: tuple[Shipped, Snapshot] | None = None
        self._lock = threading.Lock()

    def current(self, limit: int = sys.maxsize) -> Shipped:
        """Return `fn` shipped. With a `limit` in bytes, raise `TooLarge` rather than do more."""
        latest = self._latest
        if latest is not None and latest[1].matches(limit):
            return latest[0]

        from aiorun.workers.parcels import TooLarge
        from aiorun.workers.snapshots import Snapshot

        if limit != sys.maxsize:
            raise TooLarge
        with self._lock:
            if self._latest is latest or self._latest is None or not self._latest[1].matches():
                if self._setup is not None and not isinstance(self._setup, Shipped):
                    self._setup = ship(self._setup)
                # The snapshot must be older than the parcel, or a change in between would be
                # missed for good. Only pickling finds what to watch, so that is done twice.
                snapshot = Snapshot(self._fn, _pack(self._fn)[1])
                self._latest = ship(self._fn, self._setup), snapshot
            return self._latest[0]


def error_settings() -> dict[str, Any]:
    """Return this context's `np.errstate`, for a worker to adopt."""
    state: dict[str, Any] = dict(np.geterr())
    if "call" in state.values() or "log" in state.values():
        state["call"] = np.geterrcall()
    return state


def _pack(fn: Callable[..., Any]) -> "tuple[Parcel, ValuePacker]":
    from aiorun.workers.by_value import FunctionPacker

    check_callable("fn", fn)
    packer = FunctionPacker()
    try:
        # The search path goes first, since it may have grown since the worker started. The
        # classes go last, since pickling `fn` is what lists them.
        return packer.pack((_SearchPath(), fn, packer.classes)), packer
    except (ResourceExhaustedError, MemoryError) as error:
        fatal(error)
        raise
    except Exception as error:
        problem = f"cannot send {name_of(fn)} to a worker process: {error}{_culprit(packer)}"
        if isinstance(error, InvalidArgumentError):
            raise fatal(InvalidArgumentError(problem)) from None
        cure = (
            "Create that object inside the function or in setup=, "
            'or run the function with on="thread"'
        )
        raise fatal(InvalidArgumentError(f"{problem}. {cure}")) from error


def _culprit(packer: "ValuePacker") -> str:
    """Name a variable that cannot be packed, looking in the innermost function first."""
    import inspect

    for fn in reversed(packer.functions):
        try:
            found = inspect.getclosurevars(fn)
        except ValueError:  # a cell that is not assigned yet
            continue
        variables = {name: packer.as_global(value) for name, value in found.globals.items()}
        for name, value in {**variables, **found.nonlocals}.items():
            try:
                type(packer)().dump(value)
            except Exception:
                if not isinstance(value, types.FunctionType):
                    return f" ({fn.__name__} reads it through `{name}`)"
    return ""


class _SearchPath:
    def __reduce__(self) -> Any:
        return _extend_search_path, (list(sys.path),)


def _extend_search_path(path: list[str]) -> None:
    if role.device != "cluster":  # another machine has paths of its own
        sys.path[:] = dict.fromkeys(path + sys.path)
