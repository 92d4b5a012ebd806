"""The sentence, the page and the trace, mostly on events whose times the test chooses."""

import asyncio
import base64
import hashlib
import json
import os
import re
import time
from collections import Counter, defaultdict
from html.parser import HTMLParser
from itertools import pairwise

import pytest

import aiorun
from aiorun import Dataset, op, profile, tracing


def recorded(*spans, **options):
    """Return a profile of (category, name, start, end, details), in seconds from its start."""
    with profile(**options) as p:
        zero = time.monotonic()
        for category, name, start, end, details in sorted(spans, key=lambda span: span[3]):
            thread = details.pop("thread", 1)
            times = zero + start, zero + end
            tracing.publish(
                tracing.Event(category, name, *times, os.getpid(), "t", details, thread)
            )
    return p


class Page(HTMLParser):
    def __init__(self, p, folder):
        super().__init__()
        self.tags, self.attributes, self.texts, self._in = Counter(), [], defaultdict(list), None
        p.save(folder / "p.html")
        self.feed((folder / "p.html").read_text(encoding="utf-8"))
        self.data = json.loads(self.texts["script"][0])

    def handle_starttag(self, tag, attributes):
        self._in = tag
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_endtag(self, tag):
        self._in = None

    def handle_data(self, text):
        self.texts[self._in].append(text)


def trace_of(p, folder):
    p.save(folder / "p.json")
    return json.loads((folder / "p.json").read_text(encoding="utf-8"))["traceEvents"]


def test_a_maps_time_is_weighed_against_how_many_calls_it_may_overlap():
    shape = tracing.outline("source", (("source", ()), ("map(wide)", (0,)), ("map(narrow)", (1,))))

    def chunk(step, seconds, limit):
        details = {"outline": shape, "step": step, "on": "loop", "limit": limit, "elements": 1}
        return "stage", shape.steps[step][0], 0, seconds, details

    p = recorded(
        *(chunk(1, 50, 8) for _ in range(8)),
        chunk(2, 90, 1),
        ("pipeline", "source", 0, 100, {"outline": shape, "run": 0}),
    )
    assert p.bottleneck() == (
        "The pipeline over source is limited by map(narrow), which was busy 90% of the time "
        "(on the loop, 1 at a time)."
    )


def test_a_function_is_limited_by_its_longest_path_and_not_by_its_longest_step(tmp_path):
    shape = tracing.outline("f", (("a", ()), ("b", (0,)), ("aside", ()), ("join", (1, 2))))
    times = (0, 40), (40, 90), (0, 70), (90, 100)
    p = recorded(
        *(
            (
                "node",
                shape.steps[step][0],
                *span,
                {"outline": shape, "step": step, "device": "task"},
            )
            for step, span in enumerate(times)
        )
    )
    assert p.bottleneck() == (
        "The function f is limited by b, which takes 50.0 s of the 100 s on its longest path "
        "(3 steps)."
    )
    page = Page(p, tmp_path)
    assert (page.tags["circle"], page.tags["path"]) == (4, 3)


def test_a_large_graph_shows_its_longest_path_first(tmp_path):
    shape = tracing.outline("f", (("tiny", ()), ("main", (0,)), *[("aside", ())] * 500))
    times = (0, 1), (1, 100), *[(0, 50)] * 500
    p = recorded(
        *(("node", "", *span, {"outline": shape, "step": n}) for n, span in enumerate(times))
    )
    page = Page(p, tmp_path)
    assert {"tiny", "main"} <= set(page.texts["td"])
    assert f"Not shown: {502 - page.tags['circle']} more steps." in page.texts["p"]


@pytest.mark.parametrize(
    ("spans", "sentence"),
    [
        ([], "No work of aiorun's ended"),
        ([("op", "f", 99, 100, {"device": "loop"})], "elsewhere: the busiest work, f, was"),
        (
            [("op", "wide", 0, 30, {"device": "loop"}) for _ in range(9)]
            + [("op", "long", 40, 100, {"device": "thread"})],
            "The op long was running on threads 60% of the time",
        ),
        (
            [
                ("op", "f", 0, 100, {"device": "loop"}),
                ("batch", "f", 10, 100, {"size": 7, "wait": 10}),
            ],
            "The batched function f was busy 90% of the time, with 1 batch of 7.0 items",
        ),
        (
            [("op", "f", 0, 100, {"device": "loop"}), ("loop", "computing", 0, 80, {})],
            "blocked or computing 80% of the time",
        ),
    ],
)
def test_the_sentence_names_what_was_under_way_longest(spans, sentence, tmp_path):
    p = recorded(*spans)
    assert sentence in p.bottleneck()
    assert Page(p, tmp_path).texts["h1"] == [p.bottleneck()]


def test_once_events_are_dropped_shares_are_of_the_time_that_the_rest_cover(tmp_path):
    p = recorded(*(("op", "f", n, n + 1, {"device": "loop"}) for n in range(100)), max_events=10)
    assert "100% of the time" in p.bottleneck()
    assert "earlier events dropped" in Page(p, tmp_path).texts["dt"]


def test_the_timeline_has_every_span_and_none_overlap_in_a_lane(tmp_path):
    p = recorded(*(("op", "f", n, n + 2.5, {"device": "loop"}) for n in range(50)))
    (track,) = Page(p, tmp_path).data["tracks"]
    lanes = [list(zip(lane[::4], lane[1::4], strict=True)) for lane in track["lanes"]]
    assert (len(lanes), sum(map(len, lanes))) == (3, 50)
    assert all(a + length <= b for lane in lanes for (a, length), (b, _) in pairwise(lane))


def test_many_names_do_not_make_an_endless_page(tmp_path):
    p = recorded(*(("op", f"f{n}", n, n + 1, {"device": "loop"}) for n in range(1000)))
    page = Page(p, tmp_path)
    assert page.tags["tr"] < 100 and len(page.data["tracks"]) < 100
    assert sum(len(lane) // 4 for track in page.data["tracks"] for lane in track["lanes"]) == 1000


async def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    name = "</script><img src=x onerror=\"f('&amp;')\"><!--{script}"

    def named(x):
        return [x]

    def body(x):
        return op(named)(x)

    named.__name__ = body.__name__ = name
    with profile() as p:
        await aiorun.function(body)(1)
        await Dataset.from_iterable([1]).map(named).to_list()
        async with aiorun.ThreadPool(1, name + "\ud800") as pool:
            await pool.run(named, 1)
        tracing.emit("op", "\ud800", device="loop")
    page = Page(p, tmp_path)
    assert (page.tags["img"], page.tags["script"]) == (0, 2)
    assert {"src", "href", "onerror"}.isdisjoint(dict(page.attributes))
    assert {name, f"map({name})"} <= set(page.texts["td"])
    assert f"Function {name}" in page.texts["h2"]
    assert name in [kind[0] for kind in page.data["kinds"]]
    assert {name, "?"} <= {entry["name"] for entry in trace_of(p, tmp_path)}

    script, (style,) = page.texts["script"][1], page.texts["style"]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    assert ("content", policy) in page.attributes
    assert not re.search(r"https?:|url\(|@import|innerHTML", script + style)


async def test_overlapping_calls_are_async_pairs_in_the_trace(tmp_path):
    everyone = asyncio.Barrier(3)

    @op
    async def meet():
        await everyone.wait()

    with profile() as p:
        await asyncio.gather(meet(), meet(), meet())
    pairs = defaultdict(list)
    for entry in trace_of(p, tmp_path):
        if entry["name"] == "meet":
            pairs[entry["id2"]["local"]].append(entry)
    assert [[entry["ph"] for entry in pair] for pair in pairs.values()] == [["b", "e"]] * 3
    assert max(b["ts"] for b, _ in pairs.values()) <= min(e["ts"] for _, e in pairs.values())


def test_slices_nest_on_each_thread_and_threads_that_share_a_name_stay_apart(tmp_path):
    p = recorded(
        ("op", "outer", 0, 10, {"device": "thread"}),
        ("op", "inner", 2, 10, {"device": "thread"}),
        ("op", "astride", 5, 15, {"device": "thread"}),
        ("op", "beside", 5, 15, {"device": "thread", "thread": 2}),
    )
    entries = trace_of(p, tmp_path)
    slices = {entry["name"]: entry["tid"] for entry in entries if entry["ph"] == "X"}
    assert slices["outer"] == slices["inner"] != slices["beside"]
    assert [entry["ph"] for entry in entries if entry["name"] == "astride"] == ["b", "e"]
    assert {e["tid"] for e in entries if e["name"] == "thread_name"} == set(slices.values())


def test_a_pool_task_shows_how_long_it_was_queued(tmp_path):
    p = recorded(
        ("pool", "schedule", 1, 1, {"pool": "p", "task": 7, "fn": "f"}),
        ("pool", "f", 4, 5, {"pool": "p", "task": 7}),
    )
    (task,) = [entry for entry in trace_of(p, tmp_path) if entry["ph"] != "M"]
    assert (task["name"], task["args"]) == ("f", {"pool": "p", "wait": pytest.approx(3)})
