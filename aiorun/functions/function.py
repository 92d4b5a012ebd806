"""`@function`: a plain `def` whose calls run as dataflow graphs."""

import functools
import inspect
import logging
import time
import types
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

import numpy as np

from aiorun import borrowing
from aiorun.arguments import check_callable
from aiorun.errors import name_of
from aiorun.functions.executor import execute
from aiorun.functions.graph import Graph
from aiorun.functions.nests import leaves
from aiorun.functions.op import Op, mark_as_coroutine_function
from aiorun.functions.plan import Views
from aiorun.functions.plan_cache import CacheInfo, PlanCache, Planner
from aiorun.functions.recorder import Recorder
from aiorun.functions.recording_state import recorder
from aiorun.functions.tape import Entry, KnownChecks, to_program
from aiorun.functions.tracer import trace
from aiorun.graph.kernel import Constant, Input, type_of
from aiorun.graph.program import Program, size_with_callees
from aiorun.runtime import current_runtime
from aiorun.workers.jobs import is_async

R = TypeVar("R")

logger = logging.getLogger("aiorun.functions")

_SLOW_BODY = 0.05  # seconds


class Function(Generic[R]):
    """A `def` made awaitable by `@function`.

    Attributes:
        fn: The function as written. For a method, it is bound to the instance.
    """

    __name__: str

    def __init__(self, fn: Callable[..., R]) -> None:
        _check_body(fn)
        _keep_freed_memory()
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name = self.__name__ = name_of(fn)
        self._plans = PlanCache()
        self._checks = KnownChecks()
        mark_as_coroutine_function(self)

    def __repr__(self) -> str:
        return f"<function {self.name}, run as a graph>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or not isinstance(self.fn, types.FunctionType):
            return self
        bound = object.__new__(type(self))  # all instances share the plans
        method = types.MethodType(self.fn, instance)
        vars(bound).update(vars(self), fn=method, __wrapped__=method)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, R]:
        outer: Recorder | None = recorder.get()
        if outer is not None and outer.root is not None:  # it becomes part of the calling function
            named = {name: outer.wrap(arg) for name, arg in kwargs.items()}
            return self.fn(*map(outer.wrap, args), **named)  # type: ignore[return-value]
        call = self._run(args, kwargs)
        call.__qualname__ = self.name  # type: ignore[attr-defined]  # for "was never awaited"
        return call

    async def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runtime, tape = current_runtime(), Recorder(self.name, self._checks)
        handed: Views = []
        try:
            start = time.perf_counter()
            output = tape.run(self.fn, args, kwargs)
            if (seconds := time.perf_counter() - start) > _SLOW_BODY:
                self._warn_of_slow_body(seconds, len(tape.entries))
            key = tuple(map(type_of, tape.inputs)), tuple(tape.entries), output
            planner = self._plans.get(key, runtime.optimizer)
            if planner is None:
                build = functools.partial(_build, self.name, *key)
                size = len(tape.inputs) + size_with_callees([entry[0] for entry in tape.entries])
                planner = self._plans.put(key, Planner(build, size, runtime.optimizer))
            if planner.plan is not None:
                result = await execute(planner.plan, tape.inputs, handed)
            else:
                result = await planner.run_early(tape.inputs, handed, runtime)
            if tape.error is not None:
                raise tape.error
            if tape.borrowed:
                borrowing.unlock_views(leaves(result), tape.borrowed, leaves((args, kwargs)))
            return result
        except ValueError as raised:
            borrowing.explain(raised)
            raise
        finally:
            tape.error = None  # its traceback holds this frame
            if handed:
                views = [view() for view in handed]
                borrowing.unlock_views(views, tape.borrowed, leaves((args, kwargs)))
            borrowing.give_back(tape.borrowed)

    def _warn_of_slow_body(self, seconds: float, nodes: int) -> None:
        if not self._plans.has_warned:
            self._plans.has_warned = True
            logger.warning(
                "the body of %s held the event loop for %.0f ms, to record %d nodes. Work on "
                "captured arrays alone is done on the spot unless they are wrapped in aiorun.lazy; "
                "blocking calls belong in an op; and a long body can be traced once with .trace()",
                *(self.name, seconds * 1e3, nodes),
            )

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """Run the body once, and return what it recorded as a `Graph`. No op runs.

        Array arguments, and any wrapped in `lazy`, become the graph's inputs. Other arguments are
        fixed, and captured arrays are copied in as constants.
        """
        return trace(self.name, self.fn, args, kwargs)

    def cache_info(self) -> CacheInfo:
        """Return the plan cache's `hits`, `misses`, `size` and `max_size`."""
        return self._plans.info()


mark_as_coroutine_function(Function.__call__)


def function(fn: Callable[..., R], /) -> Function[R]:
    """Make a plain `def` awaitable, and run each call as an optimized dataflow graph.

        @aiorun.function
        def score(url, query):  # the fetch and embed(query) overlap
            return np.tanh(embed(fetch(url)) @ W) @ embed(query)

        await score(url, "cats")

    The body runs on every call, but only records: its array arguments and the results of ops are
    `Value`s. Independent steps then overlap, with the results, effects and errors that running
    them one by one would give. The arrays that a call uses are read-only until it returns.
    """
    return Function(fn)


@functools.cache
def _keep_freed_memory() -> None:
    """Have glibc reuse freed arrays, as it does in any program that has once freed a large one.

    Until then it returns a pool thread's temporaries to the system after every kernel, and faulting
    them in again takes several times as long as the arithmetic.
    """
    np.empty(16 << 20, np.uint8)


def _build(name: str, types: tuple[Any, ...], entries: tuple[Entry, ...], output: int) -> Program:
    kernels: dict[tuple[bool, Any], Input] = {}  # a long body has many inputs, but few types
    sources: dict[int, Input | Constant] = {}
    for number, kind in enumerate(types):
        key = isinstance(kind, type), kind
        if key not in kernels:
            kernels[key] = Input(name="input", type=kind)
        sources[~number] = kernels[key]
    return to_program(name, sources, entries, output)


def _check_body(fn: Any) -> None:
    if isinstance(fn, staticmethod | classmethod):
        raise TypeError(f"put @{type(fn).__name__} above @function, not below it")
    check_callable("a function's body", fn)
    name = name_of(fn)
    if isinstance(fn, Op | Function | Graph):
        raise TypeError(f"{name} is awaitable already: call it from the body of a function instead")
    if is_async(fn):
        raise TypeError(
            f"{name} is an `async def`, but a function's body only records. Write `def {name}`, "
            "drop each `await`, and put @aiorun.op on the coroutine functions that it calls"
        )
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{name} is a generator, but a function returns one value: return a list")
