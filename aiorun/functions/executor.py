"""Runs a plan: in a straight line while nothing could overlap, then under a scheduler."""

import asyncio
import time
from typing import Any

from aiorun import tracing
from aiorun.functions.plan import Plan
from aiorun.functions.scheduler import LONGEST_TURN, OP_OVERHEAD, Scheduler
from aiorun.graph.costs import CHEAP
from aiorun.runtime import current_runtime


async def execute(plan: Plan, inputs: list[Any]) -> Any:
    """Return the plan's output for `inputs`."""
    runtime = current_runtime()
    values = inputs + plan.blank
    done, spent = 0, 0.0
    start = time.monotonic() if tracing.listeners else None
    try:
        for step in () if tracing.detailed or runtime.log_placement else plan.line:
            try:
                if step.is_async:
                    cost = OP_OVERHEAD
                    values[step.index] = await step.run(values)
                elif (cost := step.cost(step.gather(values))) <= CHEAP:
                    values[step.index] = step.run(values)
                else:
                    break
            except Exception as error:
                # Only `error` is unbound afterwards, and so makes no cycle with its traceback.
                error = step.node.blame(error)
                raise error from error.__cause__
            for index in step.frees:
                values[index] = None
            done += 1
            spent += cost
            if spent > LONGEST_TURN:
                spent = 0.0
                await asyncio.sleep(0)
        if done < len(plan.steps):
            await Scheduler(plan, values, runtime).run(done)
    finally:
        if start is not None:
            tracing.emit("function", plan.name, start)
    return values[plan.output]
