"""Lays a recording's spans out in tracks and lanes, as the data that the page's script draws."""

import heapq
import os
from collections import defaultdict
from typing import Any, NamedTuple

from aiorun.profiling.recording import (
    Recording,
    details_of,
    duration,
    grouped,
    holds_its_thread,
    process_name,
    total,
)
from aiorun.tracing import Event

KINDS = {
    "batch": "batch",
    "function": "function",
    "load": "loading in a worker",
    "loop": "event loop",
    "node": "step of a function",
    "op": "op",
    "parallel_for": "parallel_for block",
    "pipeline": "the consumer waits",
    "pool": "pool task",
    "process": "call in a worker",
    "pull": "pull, with those of its inputs",
    "stage": "chunk of a map",
}
_COLOURS = 9  # as many as the style sheet has
_MOST_TRACKS = 80


class Track(NamedTuple):
    """Tracks are shown in the order in which they sort."""

    rank: int
    section: str
    position: int
    title: str


def colours(recording: Recording) -> dict[str, str]:
    """Give each name a colour of the style sheet, so that those that took longest differ."""
    working = (span for span in recording.spans if span.category not in ("pipeline", "loop"))
    names = grouped(filter(_is_work, working), lambda span: span.name)
    ranked = sorted(names, key=lambda name: -total(names[name]))
    return {name: f"c{rank % _COLOURS}" for rank, name in enumerate(ranked)}


def colour_of(category: str, name: str, palette: dict[str, str]) -> str:
    if category == "loop":
        return "alarm" if name == "blocked" else "hot"
    return "quiet" if category in ("pipeline", "load") else palette.get(name, "quiet")


def _is_work(span: Event) -> bool:
    """A pull from anything but a source is mostly a wait for the steps above it."""
    return span.category != "pull" or not span.details["outline"].steps[span.details["step"]][1]


def timeline(recording: Recording, palette: dict[str, str]) -> dict[str, Any]:
    """Each lane is a flat list, with four numbers to a span: start and length in microseconds,
    and its places in `kinds` and in `notes`."""
    kinds: dict[tuple[str, str], int] = {}
    notes: dict[str, int] = {}

    def encode(lane: list[Event]) -> list[float]:
        numbers: list[float] = []
        for span in lane:
            numbers += (
                round((span.start - recording.start) * 1e6, 1),
                round((span.end - span.start) * 1e6, 1),
                kinds.setdefault((span.category, span.name), len(kinds)),
                notes.setdefault(_note(span), len(notes)),
            )
        return numbers

    tracks = [
        {"section": track.section, "title": track.title, "lanes": list(map(encode, _lanes(spans)))}
        for track, spans in sorted(_tracks(recording.spans).items())
    ]
    return {
        "length": recording.seconds * 1e6,
        "tracks": tracks,
        "kinds": [
            [name, KINDS.get(category, category), colour_of(category, name, palette)]
            for category, name in kinds
        ],
        "notes": list(notes),
    }


def _tracks(spans: list[Event]) -> dict[Track, list[Event]]:
    def step_of(span: Event) -> tuple[object, object]:
        return span.details.get("outline"), span.details.get("step")

    maps = {step_of(span) for span in spans if span.category == "stage"}
    tracks = defaultdict(list)
    for span in spans:
        if span.category == "pull" and step_of(span) in maps:
            continue  # the map's chunks say more
        if span.category == "node" and not holds_its_thread(span):
            continue  # the op or the function that it calls has a span of its own
        tracks[_track_of(span)].append(span)
    if len(tracks) > _MOST_TRACKS:
        slight = sorted(tracks, key=lambda track: -total(tracks[track]))[_MOST_TRACKS - 1 :]
        merged = [span for track in slight for span in tracks.pop(track)]
        tracks[Track(6, "The rest", 0, f"{len(slight):,} more tracks")] = sorted(merged, key=_start)
    return tracks


def _start(span: Event) -> float:
    return span.start


def _track_of(span: Event) -> Track:
    category, details = span.category, span.details
    if span.process != os.getpid():
        return Track(5, "Worker processes", 0, f"{process_name(span.process)} {span.process}")
    if category == "loop":
        return Track(0, "Event loop", 0, span.name)
    if category in ("pipeline", "pull", "stage") and "outline" in details:
        outline = details["outline"]
        title = "the consumer waits" if category == "pipeline" else span.name
        return Track(
            1, f"Pipeline over {outline.name}", details.get("step", len(outline.steps)), title
        )
    if category == "function":
        return Track(2, "Functions", 0, span.name)
    if holds_its_thread(span):
        return Track(4, "Threads", 0, span.thread)
    if category == "batch":
        return Track(3, "Ops", 1, f"batches of {span.name}")
    return Track(3, "Ops", 0, span.name)


def _lanes(spans: list[Event]) -> list[list[Event]]:
    """Put each span in the first lane that is free, which is below any that encloses it."""
    lanes: list[list[Event]] = []
    free: list[int] = []
    taken: list[tuple[float, int]] = []
    for span in spans:
        while taken and taken[0][0] <= span.start:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heapq.heappop(free)
        lanes[lane].append(span)
        heapq.heappush(taken, (span.end, lane))
    return lanes


def _note(span: Event) -> str:
    details = details_of(span).items()
    return ", ".join(f"{key}: {duration(it) if key == 'wait' else it}" for key, it in details)
