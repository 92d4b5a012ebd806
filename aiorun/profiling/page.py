"""A recording as one HTML page that needs nothing else.

Users' names reach the page in two ways only: through `escape`, and as JSON that the script draws
as text. The page's policy lets no other script run, and nothing be fetched.
"""

import base64
import hashlib
import json
import math
from html import escape
from importlib.resources import files

from aiorun.profiling.analysis import Analysis, Work
from aiorun.profiling.charts import PLACES, Chart, Row
from aiorun.profiling.recording import Recording, counted, duration, holds_its_thread
from aiorun.profiling.timeline import KINDS, colour_of, colours, timeline

_MOST_CHARTS = 8
_MOST_ROWS = 40
_ROWS_OF_A_LARGE_GRAPH = 16  # its longest path, and then its slowest steps
_ROW_HEIGHT = 28  # pixels, as in the style sheet
_WIDEST_GRAPH = 180

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>aiorun profile</title>
<style>{style}</style>
<header>
<p class="brand">aiorun profile</p>
<h1>{sentence}</h1>
<p class="advice">{advice}</p>
<dl>{facts}</dl>
</header>
<section id="time">
<div class="heading"><h2>Timeline</h2>
<p>Drag to zoom in. Ctrl + wheel zooms, Shift + wheel pans, and so do W, A, S and D.</p>
<button id="reset">Show all</button></div>
<canvas id="axis"></canvas>
<div id="tracks"><canvas id="timeline" role="img" aria-label="Timeline"></canvas></div>
</section>
{sections}
<div id="tip" hidden><b></b><span></span><span></span></div>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</html>
"""


def to_html(recording: Recording) -> str:
    analysis, palette = Analysis(recording), colours(recording)
    assets = files("aiorun.profiling")
    script = (assets / "page.js").read_text(encoding="utf-8")
    data = json.dumps(timeline(recording, palette), separators=(",", ":"))
    sections = [_chart(chart) for chart in analysis.charts[:_MOST_CHARTS]]
    sections.append(_more(len(analysis.charts) - _MOST_CHARTS, "graph"))
    if analysis.work:
        sections.append(_totals(analysis.work, recording.seconds, palette))
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=(assets / "page.css").read_text(encoding="utf-8"),
        sentence=escape(analysis.finding.sentence),
        advice=escape(analysis.finding.advice),
        facts=_facts(recording),
        sections="\n".join(sections),
        data=data.replace("<", "\\u003c"),  # or a name could end the element
        script=script,
    )


def _facts(recording: Recording) -> str:
    spans = recording.spans
    threads = {(span.process, span.thread_id) for span in spans if holds_its_thread(span)}
    facts = {
        "recorded": duration(recording.seconds),
        "spans": f"{len(spans):,}",
        "working threads": len(threads),
        "worker processes": len({span.process for span in spans if span.category == "process"}),
    }
    if stalls := [span for span in spans if (span.category, span.name) == ("loop", "blocked")]:
        facts["longest block of the loop"] = duration(max(each.end - each.start for each in stalls))
    if recording.dropped:
        facts["earlier events dropped"] = f"{recording.dropped:,}"
    return "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in facts.items())


def _chart(chart: Chart) -> str:
    ranked = sorted(enumerate(chart.rows), key=lambda each: (not each[1].critical, -each[1].share))
    rows = dict(sorted(ranked if len(ranked) <= _MOST_ROWS else ranked[:_ROWS_OF_A_LARGE_GRAPH]))
    graph, width = _graph(rows)
    if chart.kind == "pipeline":
        title = "Pipeline over"
        columns = "Elements", "Own time", "Share of its capacity used"
    else:
        title = "Function"
        columns = "Runs", "Mean time", "Share of the longest path"
    lines = [
        f'<tr{" class=critical" * row.critical}>{_name(row.label)}<td class="soft">'
        f"{escape(row.place)}<td>{row.count:,}<td>{duration(row.seconds)}{_bar(row.share)}"
        for row in rows.values()
    ]
    return (
        f'<section><div class="heading"><h2>{title} {escape(chart.name)}</h2>'
        f"<p>{escape(chart.finding.sentence)}</p></div>"
        f'<div class="chart" style="padding-left:{width}px">{graph}'
        f"{_table(('Step', 'Runs on', *columns), lines)}</div>"
        f"{_more(len(chart.rows) - len(rows), 'step')}</section>"
    )


def _graph(rows: dict[int, Row]) -> tuple[str, int]:
    """Draw a dot for each row, in a column that it keeps down to the last row that waits for it."""
    last_reader = {source: step for step, row in rows.items() for source in row.inputs}
    column: dict[int, int] = {}
    held: dict[int, int] = {}  # by column, the step that needs it last
    for step in rows:
        column[step] = next(free for free in range(len(rows)) if held.get(free, -1) <= step)
        held[column[step]] = last_reader.get(step, step)
    pitch = min(18, _WIDEST_GRAPH // len(held))
    x = {step: 8 + pitch * column[step] for step in rows}
    y = {step: _ROW_HEIGHT * (2 * line + 3) // 2 for line, step in enumerate(rows)}
    plain, critical = list[str](), list[str]()
    for step, row in rows.items():
        for source in filter(rows.__contains__, row.inputs):
            turn, bend = y[step] - _ROW_HEIGHT, y[step] - _ROW_HEIGHT // 2
            (critical if row.critical and rows[source].critical else plain).append(
                f'<path d="M{x[source]} {y[source]}V{turn}'
                f'C{x[source]} {bend} {x[step]} {bend} {x[step]} {y[step]}"/>'
            )
    dots = [
        f'<circle cx="{x[step]}" cy="{y[step]}" r="5"{" class=critical" * row.critical}></circle>'
        for step, row in rows.items()
    ]
    width, height = max(x.values()) + 12, _ROW_HEIGHT * (len(rows) + 1)
    shapes = f'{"".join(plain)}<g class="critical">{"".join(critical)}</g>{"".join(dots)}'
    return f'<svg width="{width}" height="{height}">{shapes}</svg>', width


def _totals(works: list[Work], seconds: float, palette: dict[str, str]) -> str:
    lines = []
    for work in works[:_MOST_ROWS]:
        lengths = sorted(span.end - span.start for span in work.spans)
        median, slow = (lengths[math.ceil(part * len(lengths)) - 1] for part in (0.5, 0.99))
        kind = f"{KINDS.get(work.category, work.category)} {PLACES.get(work.device, '')}"
        lines.append(
            f'<tr style="--bar:var(--{colour_of(work.category, work.name, palette)})">'
            f'{_name(work.name)}<td class="soft">{escape(kind)}<td>{len(lengths):,}'
            f"<td>{duration(median)}<td>{duration(slow)}<td>{duration(sum(lengths))}"
            f"{_bar(work.active / (seconds or 1))}"
        )
    columns = "Name", "Kind", "Count", "Median", "99th", "Total", "Share of the time under way"
    return (
        f'<section><div class="heading"><h2>Totals</h2></div>{_table(columns, lines)}'
        f"{_more(len(works) - _MOST_ROWS, 'name')}</section>"
    )


def _table(columns: tuple[str, ...], lines: list[str]) -> str:
    return f"<table><tr>{''.join(f'<th>{column}' for column in columns)}{''.join(lines)}</table>"


def _name(name: str) -> str:
    return f'<td class="name" title="{escape(name)}">{escape(name)}'


def _bar(share: float) -> str:
    return f'<td><div class="bar"><div><i style="width:{share:.1%}"></i></div>{share:.0%}</div>'


def _more(count: int, noun: str) -> str:
    return f'<p class="more">Not shown: {counted(count, f"more {noun}")}.</p>' if count > 0 else ""
