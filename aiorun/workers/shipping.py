"""Functions made ready to run in another process."""

import itertools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiorun.arguments import check_callable
from aiorun.errors import InvalidArgumentError, ResourceExhaustedError, name_of

if TYPE_CHECKING:
    from aiorun.workers.by_value import ValuePacker
    from aiorun.workers.parcels import Parcel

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
    return Shipped(name_of(fn), pack_function(fn)[0], setup)


def pack_function(fn: Callable[..., Any], limit: int = sys.maxsize) -> "tuple[Parcel, ValuePacker]":
    from aiorun.workers.by_value import FunctionPacker

    check_callable("fn", fn)
    packer = FunctionPacker(limit)
    try:
        # The search path goes first, since it may have grown since the worker started.
        return packer.pack((_SearchPath(), fn)), packer
    except (ResourceExhaustedError, MemoryError):
        raise
    except Exception as error:
        problem = f"cannot send {name_of(fn)} to a worker process"
        if isinstance(error, InvalidArgumentError):
            raise InvalidArgumentError(f"{problem}: {error}{_culprit(packer)}") from None
        raise InvalidArgumentError(
            f"{problem}: {error}{_culprit(packer)}. Create that object inside the function or "
            'in setup=, or run the function with on="thread"'
        ) from error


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
    sys.path[:] = dict.fromkeys(path + sys.path)
