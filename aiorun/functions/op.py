"""`@op`: a function, with where it runs and what the runtime may do with it."""

import asyncio
import functools
import inspect
import sys
import types
from collections.abc import Callable, Coroutine
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from aiorun.arguments import check_callable, check_choice
from aiorun.config import DEVICES, Device, Effect
from aiorun.errors import InvalidArgumentError, add_note, name_of, user_line
from aiorun.functions.dispatch import Dispatcher
from aiorun.functions.kernel import Setup, apply_setup
from aiorun.functions.policy import Policy, RetryOn
from aiorun.functions.recording_state import recorder
from aiorun.workers.jobs import is_async

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Owner = TypeVar("Owner")
State = TypeVar("State")
State_co = TypeVar("State_co", covariant=True)


def mark_as_coroutine_function(target: Any) -> None:
    """Tell frameworks to await what `target` returns, although it is no `async def`."""
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(target)
    else:
        target._is_coroutine = asyncio.coroutines._is_coroutine  # type: ignore[attr-defined]


class Op(Generic[P, R]):
    """A function made awaitable by `@op`, which describes the arguments.

    Attributes:
        fn: The function as written. For a method, it is bound to the instance.
        kernel: `fn` with `setup=` applied: a plain callable that cloudpickle can send.
        effect: The declared effect. A proof of purity depends on the arguments, so is not here.
        policy: Its `timeout`, `retries`, `limit` and `rate`, if any is set. If so, only
            `run` honours them; calling `kernel` does not.
        line: Where it was defined, as "file:line".
    """

    __name__: str

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        on: Device = "auto",
        pure: bool = False,
        concurrent: bool = False,
        timeout: float | None = None,
        retries: int = 0,
        retry_on: RetryOn = Exception,
        limit: int | None = None,
        rate: float | None = None,
        setup: Callable[[], Any] | None = None,
    ) -> None:
        _check_function(fn)
        check_choice("on", on, DEVICES)
        for option, value in (("pure", pure), ("concurrent", concurrent)):
            if not isinstance(value, bool):
                hint = ": limit= caps the calls at once" if option == "concurrent" else ""
                raise TypeError(f"{option} must be True or False, not {value!r}{hint}")
        functools.update_wrapper(self, fn, updated=())
        self.fn = self.kernel = fn
        self.name = self.__name__ = name_of(fn)
        self.on = on
        self.effect = Effect.PURE if pure else Effect.CONCURRENT if concurrent else Effect.ORDERED
        self.is_async = is_async(fn)
        self.setup = setup
        self.line = user_line()
        if self.is_async and on not in ("auto", "loop"):
            raise InvalidArgumentError(
                f"{self.name} is an `async def`, so it runs on the loop: drop on={on!r}, "
                "or make it a plain `def`"
            )
        once = None
        if setup is not None:
            _check_setup(setup)
            once = Setup.of(setup)
            self.kernel, self.__signature__ = apply_setup(fn, once, self.is_async)
        policy = Policy(self.name, timeout, retries, retry_on, limit, rate)
        self.policy = None if policy.is_empty else policy
        self._dispatcher = Dispatcher(self.name, on, self.is_async, pure, once, self.policy)
        mark_as_coroutine_function(self)

    def __repr__(self) -> str:
        return f"<op {self.name} on={self.on!r}, {self.effect.name.lower()}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        recording = recorder.get()
        if recording is not None:
            return recording.call_op(self, args, kwargs)  # type: ignore[no-any-return]
        call = self.run(*args, **kwargs)
        call.__qualname__ = self.name  # type: ignore[attr-defined]  # for "was never awaited"
        return call

    async def run(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the op now. Unlike a plain call, this is never recorded by an `@function`."""
        try:
            result: R = await self._dispatcher.call(self.kernel, args, kwargs)
        except Exception as error:
            add_note(error, f"in op {self.name}, defined at {self.line}")
            raise
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Op[Concatenate[Owner, Rest], R]", instance: Owner, owner: type | None = None
    ) -> "Op[Rest, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self.fn, types.FunctionType | Op):
            return self
        return _BoundOp(self, instance)


mark_as_coroutine_function(Op.__call__)


class _BoundOp(Op[..., Any]):
    """An op looked up on an instance. All instances share its limits and its setup."""

    def __init__(self, unbound: Op[..., Any], instance: object) -> None:
        vars(self).update(vars(unbound))
        self.__self__ = instance
        self.fn = self.__wrapped__ = types.MethodType(unbound.fn, instance)
        self.kernel = types.MethodType(unbound.kernel, instance)
        if signature := getattr(unbound, "__signature__", None):
            self.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _BoundOp)
            and self._dispatcher is other._dispatcher
            and self.__self__ is other.__self__
        )

    def __hash__(self) -> int:
        return hash((self._dispatcher, id(self.__self__)))


class _Options(TypedDict, total=False):
    on: Device
    pure: bool
    concurrent: bool
    timeout: float | None
    retries: int
    retry_on: RetryOn
    limit: int | None
    rate: float | None


_OPTION_NAMES = (*_Options.__annotations__, "setup")


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> Op[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Op[P, R]: ...


class _DecoratorWithSetup(Protocol[State_co]):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[State_co, P], Coroutine[Any, Any, R]], /
    ) -> Op[P, R]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[State_co, P], R], /) -> Op[P, R]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Owner, State_co, P], Coroutine[Any, Any, R]], /
    ) -> Op[Concatenate[Owner, P], R]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Owner, State_co, P], R], /
    ) -> Op[Concatenate[Owner, P], R]: ...


@overload
def op(fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[_Options]) -> Op[P, R]: ...
@overload
def op(fn: Callable[P, R], /, **options: Unpack[_Options]) -> Op[P, R]: ...
@overload
def op(
    fn: Callable[..., Any], /, *, setup: Callable[[], Any], **options: Unpack[_Options]
) -> Op[..., Any]: ...
@overload
def op(**options: Unpack[_Options]) -> _Decorator: ...
@overload
def op(
    *, setup: Callable[[], State], **options: Unpack[_Options]
) -> _DecoratorWithSetup[State]: ...
def op(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a `def` or an `async def` an op: awaitable, and usable in functions and datasets.

        @aiorun.op(concurrent=True, timeout=5, retries=3, limit=16)
        async def fetch(url): ...

    Args:
        on: "loop", "thread", "process", "cluster" or "auto". With "auto" a coroutine runs on the
            loop and a `def` on threads, from which pure work that holds the GIL moves to processes.
        pure: Its result depends on its arguments alone, and it has no effect. Equal calls may be
            merged, and it may be moved to a process.
        concurrent: Its calls may overlap and run ahead in a function or a dataset.
        timeout: Seconds for each attempt, not counting queues or `setup`. Past them, the work is
            cancelled and `DeadlineExceededError` is raised.
        retries: Further attempts after a failure, with jittered backoff. None starts until the
            one before has really ended.
        retry_on: The exception types to retry (default: all), or a function of the error that
            returns True, False, or the seconds to wait first.
        limit: The most calls at once, among all callers.
        rate: The most attempts a second, among all callers, evenly spaced.
        setup: Called once in each process that runs the op. Its result is passed as the first
            argument (after `self`).
    """
    if unknown := options.keys() - _OPTION_NAMES:
        raise TypeError(f"op has no option {min(unknown)!r}: it takes {', '.join(_OPTION_NAMES)}")
    return functools.partial(Op, **options) if fn is None else Op(fn, **options)


def _check_function(fn: Any) -> None:
    if isinstance(fn, str):
        raise TypeError(f"op takes its options by name: write @op(on={fn!r})")
    if isinstance(fn, staticmethod | classmethod):
        raise TypeError(f"put @{type(fn).__name__} above @op, not below it")
    check_callable("an op", fn)
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(
            f"{name_of(fn)} is a generator, but an op returns one value: return a list, "
            f"or use Dataset.from_generator({name_of(fn)})"
        )


def _check_setup(setup: Callable[[], Any]) -> None:
    check_callable("setup", setup)
    if is_async(setup):
        raise TypeError(
            "setup must be a plain `def`: its result serves every event loop in the process"
        )
