"""`Iterator.stats`: what each stage has done so far, and which one the consumer waits for."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from aiorun.data.cures import cure_for
from aiorun.data.explain import reads_ahead
from aiorun.data.run import Meter
from aiorun.data.stages.base import Node
from aiorun.data.stages.read_ahead import Prefetch

_NOTICEABLE = 0.25  # the share of its time that the consumer must wait for a stage to be blamed
_STARVED = 0.8  # of the time that a parallel map kept its consumer waiting, to blame its input


class StageStats(NamedTuple):
    """One stage's figures so far.

    Attributes:
        name: The step, as `explain()` shows it.
        elements: How many it has handed on, errors included.
        busy: Seconds of its own work. Calls that overlap each count.
        waiting: Seconds that it waited for its inputs.
        placement: "loop", "thread" or "process" for a map, and otherwise None.
        concurrency: How many calls, or chunks of calls, it now lets run at once.
        chunk_size: How many elements a map now takes at a time, and otherwise None.
        vectorized: How many elements a map has computed a whole chunk at a time.
        buffered_bytes: An estimate of what it holds ready.
        errors: How many elements failed here, or were skipped here for having failed.
        retries: How many attempts a mapped op has made again meanwhile, for any caller.
    """

    name: str
    elements: int
    busy: float
    waiting: float
    placement: str | None
    concurrency: int
    chunk_size: int | None
    vectorized: int
    buffered_bytes: int
    errors: int
    retries: int


@dataclass(frozen=True, repr=False)
class Stats:
    """A running or finished pass, measured. Print it for a table.

    Attributes:
        stages: Each stage, sources first.
        bottleneck: The one that the consumer mostly waits for, or None if it hardly waits.
        advice: One sentence that names the bottleneck and the cure.
    """

    stages: tuple[StageStats, ...] = ()
    bottleneck: StageStats | None = None
    advice: str = "No element has been asked for yet."

    def __repr__(self) -> str:
        heading = ("stage", "elements", "busy", "waiting", "on", "at once", "buffered", "errors")
        rows = [heading, *map(_cells, self.stages)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        return "\n".join([*lines, self.advice] if self.stages else [self.advice])


def _cells(stage: StageStats) -> tuple[str, ...]:
    return (
        stage.name,
        f"{stage.elements:,}",
        f"{stage.busy:.3f} s",
        f"{stage.waiting:.3f} s",
        (stage.placement or "") + (", vectorised" if stage.vectorized else ""),
        str(stage.concurrency),
        f"{stage.buffered_bytes / 1e6:.1f} MB",
        f"{stage.errors:,}" + (f" ({stage.retries:,} retries)" if stage.retries else ""),
    )


def stats(root: Node | None, meters: dict[object, Meter]) -> Stats:
    return Stats() if root not in meters or root is None else _Reading(root, meters).stats()


class _Reading:
    """The meters of a pipeline at one moment, with pulls that are under way counted so far."""

    def __init__(self, root: Node, meters: dict[object, Meter]) -> None:
        now = time.perf_counter()
        self._root = root
        self._meters = {node: meters[node] for node in root.walk() if node in meters}
        self._pulled = {
            node: meter.pull_seconds + now - (meter.pulling_since or now)
            for node, meter in self._meters.items()
        }
        last = self._meters[root]
        self._elapsed = (now if last.pulling_since else last.pulled_until) - last.opened

    def stats(self) -> Stats:
        rows = {node: self._row(node, meter) for node, meter in self._meters.items()}
        waited = self._pulled[self._root]
        if waited <= _NOTICEABLE * self._elapsed:
            advice = "The pipeline keeps up: the code that reads it is the bottleneck."
            return Stats(tuple(rows.values()), None, advice)
        _, node, ahead = max(self._blame(self._root, waited, False), key=lambda each: each[0])
        cure = cure_for(node, self._meters[node].runner, ahead, self._elapsed)
        advice = f"The bottleneck is {node.describe()}: {cure}"
        return Stats(tuple(rows.values()), rows[node], advice)

    def _inputs(self, node: Node) -> dict[Node, float]:
        return {each: self._pulled[each] for each in node.inputs if each in self._pulled}

    def _row(self, node: Node, meter: Meter) -> StageStats:
        waiting, runner = sum(self._inputs(node).values()), meter.runner
        if runner is None:
            busy = 0.0 if isinstance(node, Prefetch) else max(0.0, self._pulled[node] - waiting)
            settings = None, getattr(node, "concurrency", None) or 1, None, 0
        else:
            tuner = runner.tuner
            busy, limit = tuner.busy_seconds, tuner.limit if tuner.spread else 1
            settings = tuner.device, limit, tuner.size, runner.vectorized  # type: ignore[assignment]
        counts = meter.buffered_bytes, meter.errors, runner.retries if runner else 0
        return StageStats(node.describe(), meter.elements, busy, waiting, *settings, *counts)

    def _blame(self, node: Node, seconds: float, ahead: bool) -> Iterator[tuple[float, Node, bool]]:
        """Share out `seconds` that were spent waiting for `node`, among it and the steps above."""
        inputs, pulled, runner = self._inputs(node), self._pulled[node], self._meters[node].runner
        waiting = sum(inputs.values())
        if isinstance(node, Prefetch):
            passed_on = 1.0
        elif runner is not None and runner.tuner.spread:  # it works and waits at the same time
            passed_on = float(waiting > _STARVED * pulled)
        else:
            passed_on = min(1.0, waiting / pulled) if pulled else 0.0
        yield seconds * (1 - passed_on), node, ahead
        for source, share in inputs.items():
            part = seconds * passed_on * share / (waiting or 1)
            yield from self._blame(source, part, ahead or reads_ahead(node))
