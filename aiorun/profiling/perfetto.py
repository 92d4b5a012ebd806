"""A recording in the Trace Event Format, which Perfetto opens.

The slices of one thread must nest there. Spans that do not hold a thread overlap as they please,
so each becomes an async pair with an id of its own, and Perfetto stacks those that share a name.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from aiorun.profiling.recording import Recording, details_of, holds_its_thread, process_name

_PREFIXES = {
    "batch": "batch of ",
    "load": "load ",
    "loop": "event loop ",
    "node": "node ",
    "pipeline": "wait for ",
    "pull": "pull from ",
}


def to_json(recording: Recording) -> str:
    trace = {
        "traceEvents": list(_entries(recording)),
        "displayTimeUnit": "ms",
        "metadata": {"dropped_events": recording.dropped},
    }
    # Unescaped, a lone surrogate is replaced on saving. Escaped, Perfetto would refuse the file.
    return json.dumps(trace, separators=(",", ":"), default=str, ensure_ascii=False)


def _entries(recording: Recording) -> Iterator[dict[str, Any]]:
    def nanoseconds(moment: float) -> int:
        return round((moment - recording.start) * 1e9)

    threads: dict[tuple[int, int, str], int] = {}
    open_until: defaultdict[int, list[int]] = defaultdict(list)  # each thread's stack of slices
    # Perfetto takes a thread whose number is a process's for that process's main thread.
    first_tid = 1 + max((span.process for span in recording.spans), default=0)
    for number, span in enumerate(recording.spans):
        start, end = nanoseconds(span.start), nanoseconds(span.end)
        entry = {"cat": span.category, "name": span.name, "pid": span.process, "ts": start / 1e3}
        if holds_its_thread(span):
            thread = span.process, span.thread_id, span.thread
            tid = threads.setdefault(thread, first_tid + len(threads))
            stack = open_until[tid]
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or end <= stack[-1]:
                stack.append(end)
                if span.category == "load":
                    entry["name"] = _PREFIXES["load"] + span.name
                slice_ = {"ph": "X", "tid": tid, "dur": (end - start) / 1e3}
                yield entry | slice_ | {"args": details_of(span)}
                continue
        name = _PREFIXES.get(span.category, "") + span.name
        entry |= {"name": name, "tid": span.process, "id2": {"local": hex(number)}}
        yield entry | {"ph": "b", "args": details_of(span)}
        yield entry | {"ph": "e", "ts": end / 1e3}
    for process in {span.process for span in recording.spans}:
        yield _label("process_name", process, process, process_name(process))
    for (process, _, name), tid in threads.items():
        yield _label("thread_name", process, tid, name)


def _label(what: str, process: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": process, "tid": tid, "args": {"name": name}}
