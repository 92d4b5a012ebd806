"""`@batched`: a function of a list, made an op of one item."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, TypedDict, Unpack, overload

from aiorun import tracing
from aiorun.arguments import check_callable, check_count, check_positive
from aiorun.batching.model import Model
from aiorun.batching.queue import Limits, Queue
from aiorun.errors import InvalidArgumentError, name_of
from aiorun.functions.op import Op
from aiorun.runtime import current_runtime

_DEFAULT_QUEUE = 1024


class Batcher:
    """Takes each call to the queue for its instance, loop and runtime. Idle queues are dropped."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        max_size: int = 64,
        max_wait: float = 0.0,
        max_queue: int | None = None,
        key: Callable[[Any], Hashable] | None = None,
        size: Callable[[Any], int] | None = None,
        concurrency: int = 1,
        pure: bool = False,
    ) -> None:
        max_size = check_count("max_size", max_size)
        concurrency = check_count("concurrency", concurrency)
        if max_wait != 0 and check_positive("max_wait", max_wait) == math.inf:
            raise InvalidArgumentError("max_wait must be finite, or a last item would never leave")
        if max_queue is None:
            max_queue = max(_DEFAULT_QUEUE, 0 if size else 4 * max_size * concurrency)
        for option, callback in (("key", key), ("size", size)):
            if callback is not None:
                check_callable(option, callback)
                if inspect.iscoroutinefunction(callback) or isinstance(callback, Op):
                    raise TypeError(f"{option} must be a plain, quick `def`")
        if not isinstance(pure, bool):
            raise TypeError(f"pure must be True or False, not {pure!r}")
        self.limits = Limits(max_size, max_wait, check_count("max_queue", max_queue), concurrency)
        self._model = Model(fn, pure, concurrency)
        self._key = key
        self._size = size
        self._queues: dict[Hashable, Queue] = {}
        tracing.register(self)

    def loads(self) -> list[tracing.Load]:
        queues = list(self._queues.values())
        size = self.limits.concurrency * max(1, len(queues))
        busy, queued = sum(each.running for each in queues), sum(each.depth for each in queues)
        return [tracing.Load("batches", self._model.name, size, busy, queued)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queues": {}}

    async def submit(self, instance: object, item: Any) -> Any:
        name, limits = self._model.name, self.limits
        size = 1 if self._size is None else check_count("an item's size", self._size(item), 0)
        if size > limits.max_size:
            raise InvalidArgumentError(
                f"this item has size {size}, but {name} takes at most {limits.max_size} in a "
                "batch: split it, or raise max_size"
            )
        key = None if self._key is None else self._key(item)
        hash(key)  # a bad key fails here, before anything is queued
        runtime = current_runtime()
        place = id(instance), asyncio.get_running_loop(), runtime
        queue = self._queues.get(place)
        if queue is None:
            forget = functools.partial(self._queues.pop, place, None)
            queue = self._queues[place] = Queue(self._model.bind(instance), limits, runtime, forget)
        return await queue.submit(item, key, size)


class _Options(TypedDict, total=False):
    max_size: int
    max_wait: float
    max_queue: int | None
    key: Callable[[Any], Hashable] | None
    size: Callable[[Any], int] | None
    concurrency: int
    pure: bool


@overload
def batched(fn: Callable[..., Any], /, **options: Unpack[_Options]) -> Op[..., Any]: ...
@overload
def batched(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Op[..., Any]]: ...
def batched(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Turn a function of a list into a concurrent op of one item, whose calls share batches.

        @aiorun.batched(max_size=64)
        def predict(rows):  # a `def`, an `async def`, an op or a function; or a method
            return np.stack(rows) @ W

        await predict(row)

    An idle batcher starts at once, and a busy one gathers what arrives meanwhile. The function
    returns one result for each item, in order. An exception in a result's place is raised to that
    caller alone. One that the function raises goes to the whole batch, unless it is pure.

    Args:
        max_size: The most items in a batch or, with `size`, the most that their sizes add up to.
        max_wait: Seconds that an item may wait for its batch to fill.
        max_queue: The most items that may wait. Further calls raise `ResourceExhaustedError` at
            once. Default: 1,024, or four rounds of batches if that is more.
        key: Only items with equal `key(item)` share a batch. It runs on the loop.
        size: `size(item)` is what an item counts for, such as its rows. It runs on the loop.
        concurrency: The most batches that run at once.
        pure: Declares that the function has no effect, so that a batch that raises may be run
            again in halves to find the items at fault. A pure op or a proof of purity does too.
    """
    if unknown := options.keys() - _Options.__annotations__.keys():
        known = ", ".join(_Options.__annotations__)
        raise TypeError(f"batched has no option {min(unknown)!r}: it takes {known}")
    if fn is None:
        return functools.partial(batched, **options)
    is_method = _check_function(fn)
    batcher = Batcher(fn, **options)

    async def function(item: Any) -> Any:
        return await batcher.submit(None, item)

    async def method(self: object, item: Any) -> Any:
        return await batcher.submit(self, item)

    call: Any = method if is_method else function
    functools.update_wrapper(call, fn, ("__module__", "__qualname__", "__doc__"), updated=())
    del call.__wrapped__  # its parameter is a list, which would mislead whoever inspects this
    call.__name__ = name_of(fn)
    call.batch_limits = batcher.limits
    return Op(call, concurrent=True)


def _check_function(fn: Any) -> bool:
    """Refuse what cannot take a batch, and return whether `fn` takes an instance first."""
    if isinstance(fn, int):
        raise TypeError(f"batched takes its options by name: write @batched(max_size={fn})")
    if isinstance(fn, staticmethod | classmethod):
        raise TypeError(f"put @{type(fn).__name__} above @batched, not below it")
    check_callable("a batched function", fn)
    try:
        signature = inspect.signature(fn)
    except ValueError:  # some built-ins have none
        return False
    is_method = next(iter(signature.parameters), None) in ("self", "cls")
    try:
        signature.bind(*[None] * (1 + is_method))
    except TypeError:
        raise TypeError(
            f"{name_of(fn)} must take one list, as in `def {name_of(fn)}({'self, ' * is_method}"
            "items)`. Put further arguments in each item; key= keeps unlike items apart"
        ) from None
    return is_method
