"""An op's function with its `setup=` applied, as a plain callable that can travel."""

import inspect
import os
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from aiorun.cancellation import CancelToken
from aiorun.errors import contain, fatal, name_of
from aiorun.runtime import current_runtime
from aiorun.workers import role
from aiorun.workers.slots import Slots


class Setup:
    """Calls `fn` once in each process and keeps the result. After a failure, it tries again."""

    def __init__(self, key: int, fn: Callable[[], Any] | None = None) -> None:
        self.key = key
        self.fn = fn
        self.ready = False
        self._result: Any = None
        self._lock = threading.Lock()
        self._turn = Slots(1)
        _setups[key] = self

    @classmethod
    def of(cls, fn: Callable[[], Any]) -> "Setup":
        """Return a new one. Workers keep their results for as long as it lives."""
        setup = cls(-1 - int.from_bytes(os.urandom(8)) // 2, fn)  # shipments count up from 1
        weakref.finalize(setup, role.evict, setup.key).atexit = False
        return setup

    def result(self) -> Any:
        if not self.ready:
            with self._lock:
                if not self.ready:
                    assert self.fn is not None
                    try:
                        self._result = self.fn()
                    except BaseException as error:  # `sys.exit` too
                        raise fatal(contain(error))  # noqa: B904
                    self.ready = True
        return self._result

    async def prepare(self) -> None:
        """Have the result ready. However many callers wait for it, they take up one thread."""
        if self.ready:
            return
        await self._turn.acquire()
        try:
            if not self.ready:
                # The load serves every caller, so it goes on if this one is cancelled.
                await current_runtime().run_blocking(CancelToken().run, self.result)
        finally:
            self._turn.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.key,), {"fn": self.fn}


# However often a setup is sent to a process, it is one object there. A copy that came from
# elsewhere is kept alive, since the next call brings a new kernel that must find its result.
_setups: weakref.WeakValueDictionary[int, Setup] = weakref.WeakValueDictionary()


def _arrive(key: int) -> Setup:
    setup = _setups.get(key)
    if setup is None:
        setup = role.residents.get()[key] = Setup(key)
    return setup


class KernelWithSetup:
    """Calls `fn` with the result of `setup` inserted among the arguments, at `position`."""

    def __init__(self, fn: Callable[..., Any], setup: Setup, position: int) -> None:
        self.fn = fn
        self.setup = setup
        self.position = position
        self.__name__ = name_of(fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        at = self.position
        return self.fn(*args[:at], self.setup.result(), *args[at:], **kwargs)


def setup_of(kernel: Callable[..., Any]) -> Setup | None:
    """Return the setup that an op's kernel runs at its first call, if it has one."""
    kernel = getattr(kernel, "__func__", kernel)
    return kernel.setup if isinstance(kernel, KernelWithSetup) else None


def plain_result(name: str, result: object) -> Any:
    """Return what the `def` called `name` returned, unless it left its work in a coroutine."""
    if isinstance(result, types.CoroutineType):
        result.close()
        raise TypeError(
            f"{name} is a plain `def` but returned the coroutine {result.__qualname__}: "
            "make it an `async def` that awaits it, or an @aiorun.function"
        )
    return result


def apply_setup(
    fn: Callable[..., Any], setup: Setup, is_async: bool
) -> tuple[Callable[..., Any], inspect.Signature | None]:
    """Return the kernel, and the signature that its callers see if `fn` has one."""
    position, signature = _without_setup_parameter(fn)
    call = KernelWithSetup(fn, setup, position)
    if not is_async:
        return call, signature

    async def kernel(*args: Any, **kwargs: Any) -> Any:
        await setup.prepare()
        return await call(*args, **kwargs)

    kernel.__name__ = name_of(fn)
    return kernel, signature


def _without_setup_parameter(fn: Callable[..., Any]) -> tuple[int, inspect.Signature | None]:
    try:
        signature = inspect.signature(fn)
    except ValueError:  # some built-ins have none
        return 0, None
    parameters = list(signature.parameters.values())
    position = 1 if parameters and parameters[0].name in ("self", "cls") else 0
    if len(parameters) <= position or parameters[position].kind >= inspect.Parameter.KEYWORD_ONLY:
        raise TypeError(
            f"{name_of(fn)} needs a first parameter for the result of setup=, "
            f"as in `def {name_of(fn)}({'self, ' * position}model, ...)`"
        )
    if parameters[position].kind != inspect.Parameter.VAR_POSITIONAL:
        del parameters[position]
    return position, signature.replace(parameters=parameters)
