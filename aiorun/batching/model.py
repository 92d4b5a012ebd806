"""The function behind a batcher: calling it on a list, and judging what comes back."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from typing import Any, NamedTuple

import numpy as np

from aiorun.cancellation import check_cancelled
from aiorun.config import Effect
from aiorun.data.columns import is_tensor
from aiorun.errors import InvalidArgumentError, name_of
from aiorun.functions.op import Op
from aiorun.graph.purity import all_immutable, all_plain, prove
from aiorun.runtime import current_runtime

_POLL_SECONDS = 0.05
_BYTES_TO_COPY_ON_THE_LOOP = 1 << 20
# These have a length and can be iterated, but not by item.
_NOT_BY_ITEM = (Mapping, Set, str, bytes, tuple)


class BoundModel(NamedTuple):
    """The function as an op, bound to its instance if it is a method."""

    op: Any  # an `Op`
    pure: bool

    async def results_of(self, returned: Any, count: int) -> list[Any]:
        """Return one result for each of `count` items, which the next batch cannot overwrite."""
        name = self.op.name
        is_table = hasattr(returned, "columns")
        if not isinstance(returned, Sized) or isinstance(returned, _NOT_BY_ITEM) or is_table:
            raise TypeError(
                f"{name} must return a list or an array with a result for each item, "
                f"not {type(returned).__name__}. For several outputs, return list(zip(a, b))"
            )
        results = list(returned)  # type: ignore[call-overload]
        if len(results) != count:
            raise InvalidArgumentError(
                f"{name} returned {len(results)} results for a batch of {count}: it must return "
                "one for each item, in order"
            )
        if sum(view.nbytes for view in _views_in(results)) > _BYTES_TO_COPY_ON_THE_LOOP:
            return await current_runtime().run_blocking(list, map(_detached, results))
        return list(map(_detached, results))

    def is_proven_for(self, items: list[Any]) -> bool:
        """Whether a call with `items` provably has no effect."""
        if self.op.setup is not None:
            return False
        proof = prove(self.op.fn)
        return proof.pure and (all_immutable if proof.mutates else all_plain)(items)


class Model:
    """A batched function, and whose turn it is to run it on each instance."""

    def __init__(self, fn: Callable[..., Any], pure: bool, concurrency: int) -> None:
        self._op = fn if isinstance(fn, Op) else Op(fn, pure=pure)
        self.name = name_of(fn)
        self._pure = pure or self._op.effect is Effect.PURE
        self._concurrency = concurrency
        self._turns: weakref.WeakValueDictionary[int, threading.Semaphore]
        self._turns = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._function = self._bind(None)  # or every call to an idle batcher would pay for it

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._op, self._pure, self._concurrency)

    def bind(self, instance: object) -> BoundModel:
        return self._function if instance is None else self._bind(instance)

    def _bind(self, instance: object) -> BoundModel:
        op = self._op
        if instance is not None:
            bound: Op[..., Any] = op.__get__(instance)
            # An op does not bind an @function that it wraps.
            op = bound if bound is not op else Op(op.fn.__get__(instance))
        if not op.is_async and op.on in ("auto", "thread") and op.effect is Effect.ORDERED:
            # The thread of a cancelled batch may still be inside the function when the next batch
            # starts, and other loops have batches of their own.
            with self._lock:
                turn = self._turns.setdefault(id(instance), threading.Semaphore(self._concurrency))
            op = copy.copy(op)
            op.kernel = functools.partial(_in_turn, turn, op.kernel)
        return BoundModel(op, self._pure)


def _is_view(result: Any) -> bool:
    if isinstance(result, np.ndarray | np.void):
        return result.base is not None
    # Any tensor may be one: in inference mode, a view does not know its base.
    return is_tensor(result) and not result.is_sparse


def _views_in(results: Iterable[Any]) -> Iterator[Any]:
    for result in results:
        if type(result) in (tuple, dict):
            yield from _views_in(result.values() if type(result) is dict else result)
        elif _is_view(result):
            yield result


def _detached(result: Any) -> Any:
    """Copy the views in `result`: models reuse their output buffers."""
    if type(result) is tuple:
        return tuple(map(_detached, result))
    if type(result) is dict:
        return {key: _detached(value) for key, value in result.items()}
    if not _is_view(result):
        return result
    return result.copy() if isinstance(result, np.ndarray | np.void) else result.clone()


def _in_turn(turn: threading.Semaphore, kernel: Callable[..., Any], items: list[Any]) -> Any:
    while not turn.acquire(timeout=_POLL_SECONDS):
        check_cancelled()
    try:
        check_cancelled()
        return kernel(items)
    finally:
        turn.release()
