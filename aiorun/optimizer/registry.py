"""The passes that the meta-optimizer knows, by kind and name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from aiorun.arguments import check_callable, check_choice
from aiorun.config import OptimizerConfig
from aiorun.errors import InvalidArgumentError

Kind = Literal["graph", "dataset"]
When = Literal["always", "once", "last"]
Rewrite = TypeVar("Rewrite", bound=Callable[[Any], Any])


@dataclass(frozen=True)
class Pass:
    name: str
    rewrite: Callable[[Any], Any]
    when: When


_passes: dict[str, dict[str, Pass]] = {"graph": {}, "dataset": {}}


def register_pass(
    name: str, *, kind: Kind = "graph", when: When = "always"
) -> Callable[[Rewrite], Rewrite]:
    """Add the decorated function to the optimizer's passes, after those already there.

    A pass takes a graph or a dataset and returns a rewritten one, or its input for "no change".
    A long pass calls `check_cancelled()` now and then, so that it stops at the deadline.

    Args:
        name: What reports and `OptimizerConfig` call the pass.
        kind: "graph" or "dataset".
        when: "always" runs it in every iteration, "once" in the first, "last" after the last.
    """
    if not isinstance(name, str):
        raise TypeError('register_pass takes a name: write @register_pass("my_pass")')
    check_choice("kind", kind, _passes)
    check_choice("when", when, ("always", "once", "last"))

    def register(rewrite: Rewrite) -> Rewrite:
        check_callable("a pass", rewrite)
        taken = _passes[kind].get(name)
        # Running a notebook cell again defines the same function again.
        if taken is not None and _identity(taken.rewrite) != _identity(rewrite):
            raise InvalidArgumentError(f"there is already a {kind} pass named {name!r}")
        _passes[kind][name] = Pass(name, rewrite, when)
        return rewrite

    return register


def _identity(fn: object) -> object:
    return getattr(fn, "__module__", None), getattr(fn, "__qualname__", fn)


def select_passes(kind: str, config: OptimizerConfig) -> list[Pass]:
    """Return the passes of `kind` that `config` asks for. It may name those of any kind."""
    known = {name for passes in _passes.values() for name in passes}
    for name in (*(config.passes or ()), *config.disable):
        if name not in known:
            raise InvalidArgumentError(
                f"no pass is named {name!r}; the passes are {', '.join(sorted(known))}"
            )
    passes = _passes[kind]
    names = passes if config.passes is None else config.passes
    return [passes[name] for name in names if name in passes and name not in config.disable]
