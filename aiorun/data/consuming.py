"""Ways to run a dataset that close its iterator themselves."""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from aiorun.config import Effect
from aiorun.data.building import then
from aiorun.data.chunk import MAX_CHUNK
from aiorun.data.iterator import Iterator, iterate
from aiorun.data.pipeline import Pipeline
from aiorun.data.stages.indexed import Counter
from aiorun.data.stages.map import Map
from aiorun.data.stages.sequence import Repeat
from aiorun.data.steps import Step
from aiorun.errors import InvalidArgumentError, OutOfRangeError
from aiorun.functions.op import Op
from aiorun.runtime import current_runtime


class AsyncPass:
    """What `async for x in ds` runs. Nobody can save it, so nothing is kept for a state."""

    __slots__ = ("__anext__", "aclose")  # the iterator's own, since a wrapper costs every element

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.__anext__, self.aclose = iterator.__anext__, iterator.aclose

    def __aiter__(self) -> Self:
        return self


class BlockingPass:
    """What `for x in ds` runs. Leaving the loop closes the iterator at once, on that thread."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        finally:
            del self  # an error's traceback must not put off the closing

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._iterator.close()


async def to_list(dataset: Pipeline) -> list[Any]:
    may_be_endless = any(isinstance(node, Counter | Repeat) for node in dataset.node.walk())
    # Counting may have to list files.
    if (
        may_be_endless
        and await current_runtime().run_blocking(dataset.node.cardinality) == math.inf
    ):
        raise InvalidArgumentError("to_list() of an endless dataset would never end: take(n) first")
    async with iterate(dataset, None, None, MAX_CHUNK, private=True) as iterator:
        return [element async for element in iterator]


async def reduce(dataset: Pipeline, fn: Callable[[Any, Any], Any], state: Any) -> Any:
    """The fold is the pipeline's last, ordered step, so a blocking `fn` stays off the loop."""
    step = Step.of(fn, "fold", "reduce", dataset.node.depth + 1, Effect.ORDERED)

    def fold(element: Any) -> Any:
        nonlocal state
        result = step.fn(state, element)
        if inspect.isawaitable(result):
            return finish(result)
        state = result
        return None

    async def finish(result: Any) -> None:
        nonlocal state
        state = await result

    folding = replace(step, fn=fold, kind="map", declared=Effect.ORDERED)
    folded = type(dataset)(then(dataset.node, Map, steps=(folding,)))
    async with iterate(folded, None, None, MAX_CHUNK, private=True) as iterator:
        async for _ in iterator:
            pass
    return state


async def single(dataset: Pipeline) -> Any:
    async with iterate(dataset, None, None, private=True) as iterator:
        async for element in iterator:
            async for _ in iterator:
                raise InvalidArgumentError("single() found more than one element")
            return element
    raise OutOfRangeError("single() found no element: the dataset is empty")


SINGLE: Op[..., Any] = Op(single)
