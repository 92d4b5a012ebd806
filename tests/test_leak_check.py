import subprocess
import sys
from pathlib import Path

LEAKY_TESTS = """
import asyncio, subprocess, sys, threading
import aiorun, conftest

conftest.SECONDS_TO_SETTLE = 0.01
kept = []

async def test_task():
    kept.append(asyncio.create_task(asyncio.Event().wait()))

def test_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()

def test_process():
    kept.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE))

def test_segment():
    kept.append(aiorun.shared_array(1))
"""


def test_each_kind_of_leak_fails_its_test(tmp_path):
    tests = Path(__file__).parent
    (tmp_path / "conftest.py").write_text((tests / "conftest.py").read_text())
    (tmp_path / "test_leaky.py").write_text(LEAKY_TESTS)
    command = [sys.executable, "-m", "pytest", "--asyncio-mode=auto", "--assert=plain", tmp_path]
    report = subprocess.run(command, cwd=tests.parent, capture_output=True, text=True).stdout
    leaks = ["{<Task", "thread", "process"] + ["segment"] * (sys.platform == "linux")
    assert [leak for leak in leaks if f"leaked: {leak}" not in report] == []
