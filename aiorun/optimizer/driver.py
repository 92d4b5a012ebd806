"""The meta-optimizer: runs passes over a graph or a dataset, under one deadline.

Subjects are immutable, so undoing a pass is keeping its input, and a pass that is abandoned at the
deadline can harm nothing.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from aiorun.cancellation import CancelToken, check_cancelled, current_token
from aiorun.config import OptimizerConfig
from aiorun.errors import DeadlineExceededError, add_note, contain
from aiorun.optimizer.registry import Pass, select_passes
from aiorun.optimizer.report import PassRun, Report

logger = logging.getLogger("aiorun.optimizer")


class Subject(Protocol):
    """What the optimizer needs of the immutable thing that it rewrites.

    One that calls library functions also has a `name`, and `map_functions(rewrite)`, which returns
    it with each function `f` that it calls directly replaced by `rewrite(f)`.
    """

    @property
    def kind(self) -> str:
        """Which passes apply: "graph" or "dataset"."""

    @property
    def node_count(self) -> int: ...

    def validate(self) -> None:
        """Raise if a pass has left this malformed."""


S = TypeVar("S", bound=Subject)


@dataclass(frozen=True)
class Optimized(Generic[S]):
    """The rewritten graph or dataset, and what each pass did to it."""

    graph: S
    report: Report


async def optimize(subject: S, config: OptimizerConfig | None = None) -> Optimized[S]:
    """Rewrite a `Graph` or a `Dataset` on a worker thread. The input is left as it is.

    `config` defaults to the runtime's. The result has the rewritten `.graph` and a `.report`.

    Raises:
        DeadlineExceededError: `config.timeout` passed. The error's `.graph` is the input.
    """
    import anyio

    from aiorun.runtime import current_runtime

    if not hasattr(subject, "node_count"):
        raise TypeError(
            f"optimize takes a Graph or a Dataset, not {type(subject).__name__}; "
            "fn.trace(*args) gives a function's Graph"
        )
    runtime = current_runtime()
    config = config or runtime.optimizer
    try:
        with anyio.fail_after(config.timeout) as scope:
            result: Optimized[S] = await runtime.run_blocking(run_passes, subject, config)
            return result
    except TimeoutError:
        if not scope.cancelled_caught:
            raise
        raise _deadline_error(subject, config) from None


def run_passes(subject: S, config: OptimizerConfig) -> Optimized[S]:
    """Do the work of `optimize` on this thread. Only passes that check for it meet the deadline."""
    deadline = math.inf if config.timeout is None else time.monotonic() + config.timeout
    session = _Session(select_passes(subject.kind, config), config)
    try:
        rewritten = CancelToken(current_token.get(), deadline).run(session.optimize, subject, None)
    except asyncio.CancelledError:
        if time.monotonic() < deadline:
            raise
        raise _deadline_error(subject, config) from None
    return Optimized(rewritten, Report(session.runs))


def _deadline_error(subject: Subject, config: OptimizerConfig) -> DeadlineExceededError:
    error = DeadlineExceededError(
        f"optimizing a {subject.kind} of {subject.node_count} nodes took over {config.timeout} s"
    )
    error.graph = subject
    return error


class _Session:
    """One call of the optimizer: the main graph, then each function that it can reach, once."""

    def __init__(self, passes: list[Pass], config: OptimizerConfig) -> None:
        self.passes = passes
        self.config = config
        self.runs: list[PassRun] = []
        self.library: dict[int, tuple[Any, Any]] = {}  # id -> (original, which pins the id; result)

    def optimize(self, subject: S, function: str | None) -> S:
        for iteration in range(1, self.config.iterations + 1):
            before = subject
            for step in self.passes:
                if step.when == "always" or (step.when == "once" and iteration == 1):
                    subject = self.run(step, subject, function, iteration)
            if subject is before:
                break  # a fixed point
        for step in self.passes:
            if step.when == "last":
                subject = self.run(step, subject, function, iteration)
        map_functions: Callable[..., S] | None = getattr(subject, "map_functions", None)
        if map_functions is not None:
            subject = map_functions(self.optimize_function)
        check_cancelled()
        return subject

    def optimize_function(self, function: Any) -> Any:
        if id(function) not in self.library:
            self.library[id(function)] = function, self.optimize(function, function.name)
        return self.library[id(function)][1]

    def run(self, step: Pass, subject: S, function: str | None, iteration: int) -> S:
        check_cancelled()
        start, failure = time.monotonic(), None
        try:
            result: S = step.rewrite(subject)
            if result is not subject:
                if getattr(result, "kind", None) != subject.kind:
                    raise TypeError(f"the pass returned {result!r}, not a {subject.kind}")
                result.validate()
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            check_cancelled()
            result, failure = subject, contain(error)
            add_note(failure, f"in the optimizer pass {step.name!r}")
            if self.config.fail_on_error:
                raise failure from failure.__cause__
            logger.warning("undid the pass %r, which failed", step.name, exc_info=failure)
        counts, seconds = (subject.node_count, result.node_count), time.monotonic() - start
        changed = result is not subject
        self.runs.append(
            PassRun(step.name, function, iteration, *counts, seconds, changed, failure)
        )
        return result
