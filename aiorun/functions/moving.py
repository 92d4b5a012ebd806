"""Whether a call of an op may move to a process, and what stands for the op there."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiorun.errors import name_of
from aiorun.functions.kernel import plain_result

if TYPE_CHECKING:
    from aiorun.graph.purity import Proof


class Remote:
    """Calls a kernel in a worker, with `args` and `kwargs` that came whole."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel
        self.__name__ = name_of(kernel)

    def __call__(self, *request: Any) -> Any:
        # The pool puts the result of the setup first, but the kernel finds that by itself.
        *_, args, kwargs = request
        return plain_result(self.__name__, self.kernel(*args, **kwargs))


class WeakMethod:
    """Pickles as a bound method, without keeping its instance alive."""

    def __init__(self, method: types.MethodType, on_end: Callable[[Any], object]) -> None:
        self._instance = weakref.ref(method.__self__, on_end)
        self._fn = method.__func__
        self.__name__ = name_of(method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fn(self._instance(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._fn, self._instance())


def obstacle_to_moving(kernel: Callable[..., Any], arguments: int) -> str | None:
    """Return why an op that is not declared pure must stay in this process, if it must."""
    from aiorun.graph.purity import prove

    return _obstacle(prove(kernel, arguments=arguments))


def _obstacle(proof: "Proof") -> str | None:
    if not proof.pure:
        return f"it is not declared pure=True, and {proof.reason}"
    if proof.reads_mutable:
        return f"it is not declared pure=True, and reads `{proof.reads_mutable}`, which may change"
    if not proof.process_safe:
        return "its result may differ in another process"
    return None


def is_proven_for(
    kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether this very call may move. Captures change, so no proof outlasts a call."""
    from aiorun.graph.purity import all_immutable, all_plain, prove

    if kwargs and not isinstance(kernel, types.FunctionType):  # a library's `out=`, perhaps
        return False
    proof = prove(kernel, arguments=len(args))
    suits = all_immutable if proof.mutates else all_plain
    return _obstacle(proof) is None and suits([*args, *kwargs.values()])
