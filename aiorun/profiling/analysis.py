"""Sums a recording up, and names its bottleneck."""

import statistics
from typing import NamedTuple

from aiorun.profiling.charts import PLACES, Chart, Finding, function_chart, pipeline_chart
from aiorun.profiling.recording import (
    Recording,
    counted,
    covered,
    device_of,
    duration,
    grouped,
    total,
)
from aiorun.tracing import Event

# Work encloses other work, so several kinds may be under way for about as long. The first of these
# explains the most.
_SUSPECTS = ("pipeline", "batch", "function", "parallel_for", "op", "stage", "pool")
_ABOUT_AS_LONG = 0.8
_MOSTLY_ELSEWHERE = 0.2
_CLOGGED = 0.5  # of the time. Past it, all else looks slow because it waits for a turn on the loop


class Work(NamedTuple):
    """The spans of one kind and name. `active` is for how long at least one was under way."""

    category: str
    name: str
    device: str
    spans: list[Event]
    active: float


class Analysis:
    """
    Attributes:
        charts: Each pipeline and function, the longest active first.
        work: Everything else that ran, likewise.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        outlines = grouped(recording.spans, lambda span: span.details.get("outline"))
        self.charts = [
            (function_chart if spans[0].category == "node" else pipeline_chart)(outline, spans)
            for outline, spans in outlines.items()
            if outline is not None
        ]
        self.charts.sort(key=lambda chart: -chart.active)
        kinds = grouped(recording.spans, lambda span: (span.category, span.name, device_of(span)))
        self.work = [
            Work(*kind, spans, covered((span.start, span.end) for span in spans))
            for kind, spans in kinds.items()
            if kind[0] not in ("pull", "pipeline", "node")  # the charts have these
        ]
        self.work.sort(key=lambda work: -work.active)
        self.finding = self._find_bottleneck()

    def _find_bottleneck(self) -> Finding:
        seconds = self.recording.seconds or 1
        spans = self.recording.spans
        clogged = covered((span.start, span.end) for span in spans if span.category == "loop")
        if clogged >= _CLOGGED * seconds:
            return Finding(
                f"The event loop is the limit: it was blocked or computing {clogged / seconds:.0%} "
                "of the time.",
                "Move blocking and CPU-heavy code off the loop, into ops, or make fewer calls.",
            )
        suspects: list[tuple[str, Chart | Work]] = [(chart.kind, chart) for chart in self.charts]
        suspects += [
            (work.category, work)
            for work in self.work
            if work.category in _SUSPECTS and work.category != "function"
        ]
        if not suspects:
            return Finding("No work of aiorun's ended during this profile.")
        longest = max(suspect.active for _, suspect in suspects)
        _, culprit = min(
            (each for each in suspects if each[1].active >= _ABOUT_AS_LONG * longest),
            key=lambda each: _SUSPECTS.index(each[0]),
        )
        share = culprit.active / seconds
        if share < _MOSTLY_ELSEWHERE:
            return Finding(
                f"Most of the time went elsewhere: the busiest work, {culprit.name}, was under "
                f"way for only {share:.0%} of it."
            )
        return culprit.finding if isinstance(culprit, Chart) else _describe(culprit, share)


def _describe(work: Work, share: float) -> Finding:
    count, mean = len(work.spans), duration(total(work.spans) / len(work.spans))
    if work.category == "batch":
        size = statistics.fmean(span.details["size"] for span in work.spans)
        wait = statistics.fmean(span.details["wait"] for span in work.spans)
        return Finding(
            f"The batched function {work.name} was busy {share:.0%} of the time, with "
            f"{counted(count, 'batch', 'batches')} of {size:.1f} items and {mean} on average.",
            f"The oldest item in a batch had waited {duration(wait)} on average.",
        )
    subject, unit = {
        "op": (f"The op {work.name}", "call"),
        "stage": (f"The step {work.name}", "chunk"),
        "parallel_for": (f"parallel_for({work.name})", "block"),
        "pool": (f"The pool task {work.name}", "call"),
    }[work.category]
    place = f" {PLACES[work.device]}" if work.device in PLACES else ""
    return Finding(
        f"{subject} was running{place} {share:.0%} of the time, in {counted(count, unit)} of "
        f"{mean} on average."
    )
