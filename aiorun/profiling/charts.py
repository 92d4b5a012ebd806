"""Where the time went among the steps of one pipeline, or of one function."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from aiorun.profiling.recording import counted, covered, device_of, duration, grouped, total
from aiorun.tracing import Event, Outline

PLACES = {"loop": "on the loop", "thread": "on threads", "process": "in processes"}


class Finding(NamedTuple):
    sentence: str
    advice: str = ""


@dataclass
class Row:
    """One step. `share` is from 0 to 1, and `critical` steps are those that set the pace."""

    label: str
    inputs: tuple[int, ...]
    place: str
    count: int
    seconds: float
    share: float
    critical: bool = False


class Chart(NamedTuple):
    """`active` is for how long it was under way, however many runs overlapped."""

    kind: str
    name: str
    rows: list[Row]
    active: float
    finding: Finding


def pipeline_chart(outline: Outline, spans: list[Event]) -> Chart:
    """The bottleneck is the step, or the consumer, that used the most of its capacity.

    Waits alone would mislead: a consumer waits on the last step, whichever one is slow.
    """
    groups = grouped(spans, lambda span: (span.category, span.details.get("step")))
    waits = groups.get(("pipeline", None), [])
    runs = grouped(waits, lambda span: (span.process, span.details["run"])).values()
    lives = [(run[0].start, max(span.end for span in run)) for run in runs]
    if not lives:  # the consumer's first pull has yet to return
        lives = [(spans[0].start, max(span.end for span in spans))]
    life = sum(end - start for start, end in lives)
    pulls = [groups.get(("pull", step), []) for step in range(len(outline.steps))]

    rows, advice = [], []
    for step, (label, inputs) in enumerate(outline.steps):
        if chunks := groups.get(("stage", step)):
            seconds = total(chunks)
            used = sum((chunk.end - chunk.start) / chunk.details["limit"] for chunk in chunks)
            device, limit = device_of(chunks[-1]), chunks[-1].details["limit"]
            place = f"{PLACES.get(device, f'on the {device}')}, {limit} at a time"
            advice.append(_advice_for_map(device, limit))
        else:
            used = seconds = max(0.0, total(pulls[step]) - sum(total(pulls[i]) for i in inputs))
            place = ""
            advice.append("" if inputs else "Read several sources at once, with interleave.")
        elements = sum(pull.details["elements"] for pull in pulls[step])
        rows.append(Row(label, inputs, place, elements, seconds, _share(used, life)))
    consuming = max(0.0, life - total(waits)) if waits else 0.0
    share = _share(consuming, life)
    rows.append(Row("the consumer", (len(rows) - 1,), "", rows[-1].count, consuming, share))
    advice.append("The time is in the loop that takes the elements. Move its work into a map.")

    worst = max(range(len(rows)), key=lambda step: rows[step].share)
    row = rows[worst]
    row.critical = True
    sentence = (
        f"The pipeline over {outline.name} is limited by {row.label}, which was busy "
        f"{row.share:.0%} of the time{f' ({row.place})' if row.place else ''}."
    )
    return Chart("pipeline", outline.name, rows, covered(lives), Finding(sentence, advice[worst]))


def _advice_for_map(device: str, limit: int) -> str:
    if device == "process":
        return "Give the runtime more processes, or make the function cheaper."
    if limit == 1:
        return "If its calls may overlap, give it concurrency= or pure=True."
    if device == "loop":
        return "Raise its concurrency=, if what it calls can take more."
    return 'If it waits, raise its concurrency=. If it computes in Python, try on="process".'


def function_chart(outline: Outline, spans: list[Event]) -> Chart:
    """The bottleneck is the slowest step on the longest path, taking each step's mean time."""
    groups = grouped(spans, lambda span: span.details["step"])
    rows: list[Row] = []
    finish: list[float] = []
    for step, (label, inputs) in enumerate(outline.steps):
        runs = groups.get(step, [])
        mean = total(runs) / (len(runs) or 1)
        device = Counter(map(device_of, runs)).most_common(1)[0][0] if runs else ""
        place = "as a task" if device == "task" else PLACES.get(device, "")
        rows.append(Row(label, inputs, place, len(runs), mean, 0.0))
        finish.append(mean + max((finish[i] for i in inputs), default=0.0))

    longest = max(finish)
    for row in rows:
        row.share = _share(row.seconds, longest)
    candidates: range | tuple[int, ...] = range(len(rows))
    while candidates:
        row = rows[max(reversed(candidates), key=finish.__getitem__)]
        row.critical, candidates = True, row.inputs

    path = [row for row in rows if row.critical]
    row = max(path, key=lambda row: row.seconds)
    sentence = (
        f"The function {outline.name} is limited by {row.label}, which takes "
        f"{duration(row.seconds)} of the {duration(longest)} on its longest path "
        f"({counted(len(path), 'step')})."
    )
    active = covered((span.start, span.end) for span in spans)
    return Chart("function", outline.name, rows, active, Finding(sentence))


def _share(part: float, whole: float) -> float:
    return min(1.0, part / whole) if whole > 0 else 0.0
