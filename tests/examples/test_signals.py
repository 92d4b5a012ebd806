"""Ctrl-C and SIGTERM in the middle of an example. test_services.py does this for the servers."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

# The signal comes with the first call of a given function, so it is on time on any machine.
SIGNALLER = """
import os, runpy, sys, threading
_, number, function, *sys.argv = sys.argv
unsent = [int(number)]

def trace(frame, event, arg):
    if frame.f_code.co_name == function and frame.f_code.co_filename == sys.argv[0] and unsent:
        os.kill(os.getpid(), unsent.pop())

sys.settrace(trace), threading.settrace(trace)
runpy.run_path(sys.argv[0], run_name="__main__")
"""

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")


@pytest.mark.parametrize(
    ("command", "function", "number", "exit_code"),
    [
        ("batch_job.py records results --every 5", "commit", SIGINT, 130),
        ("code_search.py .", "search", SIGTERM, -SIGTERM),
        ("fan_out.py", "handle", SIGINT, 130),
        pytest.param("train.py", "draw_shapes", SIGTERM, 143, marks=needs_torch),
    ],
)
def test_it_ends_quietly_and_leaves_nothing(command, function, number, exit_code, tmp_path):
    (tmp_path / "records").write_text("1\n" * 1000)
    (tmp_path / "source.py").write_text("def f(): pass")
    (scratch := tmp_path / "scratch").mkdir()
    name, *arguments = command.split()
    # Workers share the program's output, so this returns only once they have gone too.
    result = subprocess.run(
        [sys.executable, "-c", SIGNALLER, str(int(number)), function, EXAMPLES / name, *arguments],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (exit_code, "")
    assert list(scratch.iterdir()) == []
