import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "batch_job.py"

# Each run is a fork, which spares it the imports. It is sent SIGKILL after a random number of the
# example's lines, so that kills land between any two steps of a checkpoint on any machine.
KILLER = """
import itertools, json, os, random, runpy, signal, sys, threading
import anyio._backends._asyncio, anyio.to_thread, argparse, pkgutil, aiorun.data.codec
aiorun.Dataset.read_jsonl(sys.argv[2])

def run(lines):
    counter = itertools.count()
    def trace(frame, event, arg):
        if frame.f_code.co_name in ("load", "commit") and frame.f_code.co_filename == sys.argv[0]:
            if next(counter) == lines:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
    if not (child := os.fork()):
        sys.settrace(trace), threading.settrace(trace)
        runpy.run_path(sys.argv[0], run_name="__main__")
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

del sys.argv[0]
print(json.dumps([run(lines) for lines in [*random.Random(0).choices(range(40), k=20), -1, -1]]))
"""


def test_twenty_kills_leave_every_result_exactly_once(tmp_path):
    source, target = tmp_path / "records.jsonl", tmp_path / "results.jsonl"
    source.write_text("".join(f"{number}\n" for number in range(300)))
    command = [sys.executable, "-c", KILLER, EXAMPLE, source, target, "--every", "5"]
    assert json.loads(subprocess.check_output(command)) == [-9] * 20 + [0, 0]
    records = [json.loads(line)["record"] for line in target.read_text().splitlines()]
    assert sorted(records) == list(range(300))
