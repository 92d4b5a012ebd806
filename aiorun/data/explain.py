"""`Dataset.explain`: the plan that would run, what holds each step back, and what to write."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace

from aiorun.config import AUTO, Effect
from aiorun.data.pipeline import Pipeline
from aiorun.data.stages.base import Node
from aiorun.data.stages.indexed import Items
from aiorun.data.stages.interleave import Interleave
from aiorun.data.stages.iterated import Iterated
from aiorun.data.stages.map import Map
from aiorun.data.stages.read_ahead import Prefetch
from aiorun.data.steps import Step
from aiorun.errors import DeadlineExceededError
from aiorun.optimizer.driver import run_passes
from aiorun.runtime import current_runtime

_TAKE_OPTIONS = ("map(", "filter(", "flat_map(", "random_map(")
_PLACES = {"loop": "on the loop", "thread": "on threads", "process": "in processes"}


class Explanation(str):
    """Text that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def explain(pipeline: Pipeline) -> Explanation:
    pipeline = pipeline.bound()
    try:
        lines = _lines(run_passes(pipeline, current_runtime().optimizer).graph.node, False)
    except DeadlineExceededError as error:
        lines = iter([f"(as written, since {error})", *_lines(pipeline.node, False)])
    return Explanation("\n".join(lines))


def _lines(node: Node, ahead: bool) -> Iterator[str]:
    """Yield the lines for `node` and the steps above. `ahead`: a step below reads ahead of it."""
    for source in node.inputs:
        lines = _lines(source, ahead or reads_ahead(node))
        if len(node.inputs) == 1:
            yield from lines
        else:
            yield f"- {next(lines)}"
            yield from (f"  {line}" for line in lines)
    yield node.describe() + (f": {_manner(node)}" if isinstance(node, Map) else "")
    if advice := advice_for(node, ahead):
        yield from textwrap.wrap(advice, 96, initial_indent="    ", subsequent_indent="    ")


def reads_ahead(node: Node) -> bool:
    """Whether the user has let `node` run the effects above it before they are asked for."""
    if isinstance(node, Prefetch):
        return bool(node.size) and not node.injected
    return isinstance(node, Map) and node.overlaps and node.declared


def _manner(node: Map) -> str:
    if node.steps[0].is_async:
        place = (
            _PLACES["loop"] if node.on in ("auto", "loop") else f"through its op, on={node.on!r}"
        )
    elif node.on != "auto":
        place = _PLACES.get(node.on, f"on={node.on!r}")
    elif node.overlaps and all(step.may_move for step in node.steps):
        place = "on threads or in processes"
    else:
        place = _PLACES["thread"]
    if not node.overlaps:
        pace = "one call at a time"
    elif node.concurrency is AUTO:
        pace = "in parallel"
    else:
        pace = f"up to {node.concurrency} at once"
    parts = [pace, place]
    if not node.ordered:
        parts.append("unordered")
    if node.vectorize and any(step.kind in ("map", "filter") for step in node.steps):
        parts.append("vectorised where the data allow")
    if node.packs:
        parts.append("stacked for the batch")
    return ", ".join(parts)


def advice_for(node: Node, ahead: bool) -> str | None:
    """Return why `node` does one thing at a time and what to write, if something would help."""
    if isinstance(node, Iterated) and not ahead:
        return "It is read only on demand. Write .prefetch() below it if it may be read ahead."
    if isinstance(node, Items) and node.lazy and not ahead:
        return (
            "It holds one object twice, which could change in between. "
            "Write .prefetch() below it if it will not."
        )
    if isinstance(node, Interleave) and node.concurrency is None and node.cycle_length > 1:
        return "Its pipelines are read in turn. Write concurrency=AUTO to read them at once."
    if not isinstance(node, Map) or node.overlaps:
        return None
    if node.on == "loop" and not node.steps[0].is_async:
        return 'It runs on the loop, one call at a time. Drop on="loop" if it is slow.'
    if held := next((step for step in node.steps if not step.may_run_ahead), None):
        return f"{_obstacle(held)} {_cure(node, held)}"
    if replace(node, concurrency=AUTO).overlaps:
        return "The map_parallelization pass is off. Write concurrency=AUTO, or turn it on."
    if node.steps[0].ours:
        return None
    return (
        "It is pure, but its input is made only on demand. "
        "Write .prefetch() above it if that may run ahead."
    )


def _obstacle(step: Step) -> str:
    if step.proof is None:
        return "It is not declared free to overlap, and a coroutine cannot be proven so."
    if step.proof.pure:
        return f"It reads `{step.proof.reads_mutable}`, which could change while it ran ahead."
    return f"It is not proven pure: {step.proof.reason}."


def _cure(node: Map, step: Step) -> str:
    if node.is_lookup:
        return (
            "If lookups may overlap, write "
            "Dataset.range(len(items)).map(items.__getitem__, concurrency=AUTO)."
        )
    if not step.label.startswith(_TAKE_OPTIONS):
        return "If it is slow, move the work into a map, which can be declared pure or concurrent."
    if step.is_async:
        return "Write concurrency=AUTO if its calls may overlap."
    if step.proof is not None and step.proof.pure and step.declared is Effect.ORDERED:
        return "Make that immutable, or write pure=True if it will not change."
    return "Write pure=True if it only computes, or concurrency=AUTO if its calls may overlap."
