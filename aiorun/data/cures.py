"""What to tell the user about the step that a pass waits for."""

from aiorun.data.explain import advice_for
from aiorun.data.runner import Runner
from aiorun.data.stages.base import Node
from aiorun.data.stages.flatten import FlatMap
from aiorun.parallel.placement import Workload

_NEARLY = 0.8  # of what a rate allows
_BUSY = 0.5  # of the loop's time


def cure_for(node: Node, runner: Runner | None, ahead: bool, elapsed: float) -> str:
    """Return why `node` is slow and what to do, as the end of a sentence."""
    if advice := advice_for(node, ahead):
        why, _, cure = advice.rpartition(". ")
        return f"{why[0].lower()}{why[1:]}; {cure[0].lower()}{cure[1:]}"
    if runner is not None:
        return _cure_for_map(runner, elapsed)
    if isinstance(node, FlatMap):
        return "it reads one result at a time; interleave(concurrency=AUTO) reads several at once."
    if node.inputs:
        return "its work grows with the elements, so give it fewer or smaller ones, or cache() it."
    return "it is read as fast as it gives, so interleave() several sources, or cache() it."


def _cure_for_map(runner: Runner, elapsed: float) -> str:
    node, tuner = runner.node, runner.tuner
    if runner.distrusted and not node.declared:
        return f"it {runner.reason}, so write pure=True if it only computes."
    if not tuner.spread and runner.vectorized and not runner.kernel.refusal:
        return "it is vectorised already, so give NumPy less to do, or cache() it."
    if not tuner.spread and not runner.kernel.refusal:
        return (
            "its calls are so quick that the cost is Python's own, so batch first and map arrays."
        )
    if tuner.awaits or tuner.placement.workload is Workload.WAITS:
        return _cure_for_waiting(runner, elapsed)
    if tuner.device == "thread" and tuner.placement.workload is Workload.HOLDS_GIL:
        if not node.pure:
            return "it holds the GIL, so write pure=True if it only computes, to use processes."
        return f'it {tuner.placement.reason}; on="process" insists on processes.'
    if not tuner.automatic and tuner.limit < runner.cpus:
        return f"it computes {tuner.limit} at a time, so raise concurrency= or write AUTO."
    if refusal := runner.kernel.refusal:
        return f"it is not vectorised, because {refusal}; rewrite that part, or add cores."
    return "it computes on the cores that it has, so make it cheaper, cache() it, or add cores."


def _cure_for_waiting(runner: Runner, elapsed: float) -> str:
    tuner, policy = runner.tuner, runner.policy
    if limits := getattr(runner.node.steps[0].fn, "batch_limits", None):
        return (
            f"it runs batches of up to {limits.max_size}, {limits.concurrency} at a time, so raise "
            "batched(max_size=, concurrency=) or make the model cheaper."
        )
    if policy and policy.rate and tuner.elements + runner.retries > _NEARLY * policy.rate * elapsed:
        return f"it is held to its op's rate={policy.rate:g}, so raise that if the server allows."
    if 10 * runner.retries > tuner.elements:
        return (
            f"its op has retried {runner.retries:,} times, so see why calls fail, "
            "or give it the server's limit= or rate=."
        )
    if runner.loop_seconds > _BUSY * elapsed:
        return "the event loop is busy computing, so move that work from `async def` to a `def`."
    if policy and policy.limit and tuner.limit >= policy.limit:
        return f"it is held to its op's limit={policy.limit}, so raise that if the server allows."
    if tuner.controller is None:
        return f"it mostly waits, {tuner.limit} at a time, so raise concurrency= or write AUTO."
    if tuner.limit >= tuner.controller.cap:
        threads = "" if tuner.awaits else " and Runtime(blocking_threads=)"
        return f"it is at AUTO's cap of {tuner.limit} calls, so raise concurrency={threads}."
    return (
        f"it mostly waits, and AUTO has found no gain yet beyond {tuner.controller.settled} "
        "calls at once, so look at what it waits for."
    )
