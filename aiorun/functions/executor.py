"""Runs a plan: in a straight line while nothing could overlap, then under a scheduler."""

import asyncio
import time
from typing import Any

from aiorun import tracing
from aiorun.functions.plan import Plan, Views, note_view
from aiorun.functions.scheduler import OP_OVERHEAD, Scheduler
from aiorun.graph.costs import LONGEST_TURN
from aiorun.runtime import current_runtime


async def execute(plan: Plan, inputs: list[Any], handed: Views | None = None) -> Any:
    """Return the plan's output for `inputs`. Add the read-only views that ops get to `handed`."""
    runtime = current_runtime()
    values = inputs + plan.blank
    done, spent = 0, 0.0
    start = time.monotonic() if tracing.listeners else None
    try:
        for step in () if tracing.detailed or runtime.log_placement else plan.line:
            node = plan.nodes[step]
            kernel, args = node.kernel, []
            for source in node.inputs:
                args.append(values[source])
            try:
                if kernel.is_async:
                    cost = OP_OVERHEAD
                    values[step] = await plan.calls[step](args)
                elif (cost := kernel.cost(args)) <= kernel.cheap:
                    values[step] = plan.calls[step](args)
                    if step in plan.handed:
                        note_view(values[step], handed)
                else:
                    break
            except Exception as error:
                # Only `error` is unbound afterwards, and so makes no cycle with its traceback.
                error = node.blame(error)
                raise error from error.__cause__
            for source in plan.frees[step]:
                values[source] = None
            done += 1
            spent += cost
            if spent > LONGEST_TURN:
                spent = 0.0
                await asyncio.sleep(0)
        if done < len(plan.steps):
            args = []  # or the last operands would outlive their use
            await Scheduler(plan, values, runtime, handed).run(done)
    finally:
        if start is not None:
            tracing.emit("function", plan.name, start)
    return values[plan.output]
