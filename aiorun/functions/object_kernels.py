"""The kernels that are not NumPy's: ops, methods of their results, packing and unpacking."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from aiorun.config import Effect
from aiorun.graph import costs
from aiorun.graph.kernel import Form, Kernel, type_of
from aiorun.runtime import current_runtime

_BUILT_IN = (str, bytes, dict, list, tuple, set, frozenset, int, float)


@functools.lru_cache(maxsize=1024)
def op_kernel(name: str, effect: Effect, blocks: bool, keywords: tuple[str, ...]) -> Kernel:
    """The op itself is the first operand: it may be new for each call, as a bound method is."""
    return Kernel(
        name=name, fn="run", keywords=keywords, effect=effect, is_async=True, blocks=blocks
    )


async def _call_blocking(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if type(getattr(fn, "__self__", None)) in _BUILT_IN:
        return fn(*args, **kwargs)
    result = await current_runtime().run_blocking(functools.partial(fn, *args, **kwargs))
    return await result if inspect.isawaitable(result) else result


@functools.lru_cache(maxsize=256)
def method_kernel(keywords: tuple[str, ...], form: Form = Form.METHOD) -> Kernel:
    """Calls its first operand, a method that may block or change its object: `reply.json()`."""
    return Kernel(
        name="call",
        fn=_call_blocking,
        keywords=keywords,
        form=form,
        effect=Effect.CONCURRENT,
        is_async=True,
        blocks=True,
        writes=(0,),
    )


@functools.lru_cache(maxsize=256)
def effect_kernel(name: str, keywords: tuple[str, ...]) -> Kernel:
    """Calls its first operand, a NumPy function that writes a file or calls the user's code."""
    return Kernel(
        name=name,
        fn=_call_blocking,
        keywords=keywords,
        effect=Effect.ORDERED,
        is_async=True,
        blocks=True,
    )


@functools.lru_cache(maxsize=256)
def pack_kernel(name: str) -> Kernel:
    """The first operand is a `Layout`."""
    return Kernel(name=name, fn="build", cost=costs.free)


def _unpack(value: Any, count: int) -> tuple[Any, ...]:
    items = tuple(itertools.islice(value, count + 1))
    if len(items) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    return items


UNPACK = Kernel(
    name="unpack",
    fn=_unpack,
    form=Form.VIEW,
    cost=lambda args: (
        costs.CALL if isinstance(args[0], (*_BUILT_IN, np.ndarray)) else costs.UNKNOWN
    ),
    aliases=(0,),
)


def check_argument(value: Any, name: str, kind: Any, shape: tuple[int, ...] | None) -> Any:
    """Return `value`, unless a traced graph would compute the wrong thing for it."""
    if kind is not object:
        found = type_of(value)
        if isinstance(found, type) != isinstance(kind, type) or found != kind:
            raise TypeError(
                f"{name} was traced as {getattr(kind, '__name__', kind)}, but is "
                f"{getattr(found, '__name__', found)}: trace again, or call the function itself"
            )
    if shape is not None and value.shape != shape:
        raise TypeError(
            f"{name} has shape {value.shape}, but the body relied on its shape when it was traced "
            f"with {shape}: trace again, or call the function itself"
        )
    return value


CHECK_ARGUMENT = Kernel(name="check_argument", fn=check_argument, cost=costs.free)
