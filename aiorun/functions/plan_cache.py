"""Keeps plans, and optimizes each off the loop while calls go on."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from aiorun.config import OptimizerConfig
from aiorun.errors import DeadlineExceededError
from aiorun.functions.executor import execute
from aiorun.functions.plan import Plan, Views
from aiorun.graph.program import Program
from aiorun.optimizer.driver import optimize
from aiorun.optimizer.registry import select_passes
from aiorun.runtime import Runtime

logger = logging.getLogger("aiorun.optimizer")

_MOST_PLANS = 64
_MOST_NODES = 250_000  # in all of a function's plans, though the newest always stays
_LARGE = 400  # nodes; with more, planning would hold up the loop and optimizing the first call
_PATIENCE = 1.0  # seconds that the first call of a small graph waits for the optimizer


class Planner:
    """Runs one graph, with the best plan that there is so far."""

    def __init__(self, build: Callable[[], Program], size: int, config: OptimizerConfig) -> None:
        select_passes("graph", config)  # a misspelt name raises here, not in the background
        self.build = build
        self.size = size
        self.config = config
        self.plan: Plan | None = None  # the final one
        self.draft: tuple[Program, Plan] | None = None
        self.drafting = threading.Lock()
        self.optimizing: asyncio.Task[None] | None = None
        self.error: Exception | None = None
        self.last_used = 0

    def suits(self, config: OptimizerConfig) -> bool:
        return config is self.config or config == self.config

    async def run_early(self, inputs: list[Any], handed: Views, runtime: Runtime) -> Any:
        """Run the graph, for a caller that finds no final plan."""
        is_large = self.size > _LARGE
        draft = self.draft or (
            await runtime.run_blocking(self.make_draft) if is_large else self.make_draft()
        )
        if not is_large and self.start_optimizing(draft, runtime):
            assert self.optimizing is not None
            await asyncio.wait([self.optimizing], timeout=_PATIENCE)
        if self.error is not None:
            raise self.error.with_traceback(None)
        try:
            return await execute(self.plan or draft[1], inputs, handed)
        finally:
            if is_large and not runtime.closed:  # only now, as the two would contend for the GIL
                self.start_optimizing(draft, runtime)

    def make_draft(self) -> tuple[Program, Plan]:
        with self.drafting:  # a crowd of first callers makes one between them
            draft = self.draft
            if draft is None:
                program = self.build()
                draft = self.draft = program, Plan(program, execute)
            return draft

    def start_optimizing(self, draft: tuple[Program, Plan], runtime: Runtime) -> bool:
        task = self.optimizing
        abandoned = task is None or task.cancelled() or task.get_loop().is_closed()
        if self.plan is not None or not abandoned:
            return False
        self.optimizing = runtime.spawn(self.optimize(*draft, runtime), name="aiorun-optimizer")
        return True

    async def optimize(self, program: Program, plan: Plan, runtime: Runtime) -> None:
        try:
            optimized = (await optimize(program, self.config)).graph
            if optimized is not program:
                plan = await runtime.run_blocking(Plan, optimized, execute)
        except DeadlineExceededError as error:
            logger.warning("%s runs unoptimized: %s", program.name, error)
        except Exception as error:
            if runtime.closed:
                self.optimizing = None  # the next runtime tries again
                return
            if self.config.fail_on_error:
                self.error = error
                return
            logger.warning("%s runs unoptimized", program.name, exc_info=error)
        self.plan, self.draft, self.optimizing = plan, None, None


class CacheInfo(NamedTuple):
    """How many calls found their plan, how many had to make one, and how many are kept."""

    hits: int
    misses: int
    size: int
    max_size: int


class PlanCache:
    """Planners by recorded structure. The one that was used longest ago goes first."""

    def __init__(self) -> None:
        self.planners: dict[Hashable, Planner] = {}
        self.hits = self.misses = 0
        self.has_warned = False  # of a slow body; here, since bound methods share the cache
        self.clock = itertools.count(1)
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, ()

    def get(self, key: Hashable, config: OptimizerConfig) -> Planner | None:
        planner = self.planners.get(key)
        if planner is None or not planner.suits(config):
            self.misses += 1
            return None
        self.hits += 1
        planner.last_used = next(self.clock)
        return planner

    def put(self, key: Hashable, planner: Planner) -> Planner:
        planner.last_used = next(self.clock)
        with self.lock:
            planners = self.planners
            planners[key] = planner
            while len(planners) > _MOST_PLANS or (
                len(planners) > 1 and sum(kept.size for kept in planners.values()) > _MOST_NODES
            ):
                del planners[min(planners.items(), key=lambda item: item[1].last_used)[0]]
        return planner

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, len(self.planners), _MOST_PLANS)
