"""After each test, close the default runtime and fail if anything outlived it.

A module whose tests should share warm pools says so once, and is checked after its last test:

    pytestmark = pytest.mark.usefixtures("shared_runtime")

`--uvloop` and `--asyncio-debug` apply to every loop in this process, aiorun's own included.
"""

import asyncio
import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import pytest_asyncio

from aiorun.runtime import close_default_runtime, current_runtime

SECONDS_TO_SETTLE = 3


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run every event loop on uvloop")


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, which the tests' programs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    on_uvloop, debug = config.getoption("uvloop"), config.getoption("asyncio_debug")
    if not (on_uvloop or debug):
        return
    if on_uvloop and debug and sys.version_info >= (3, 12):
        raise pytest.UsageError(
            "uvloop's debug mode crashes on an async generator that is dropped: run each on its own"
        )
    if on_uvloop:  # it logs what a signal handler raises and goes on, so an alarm ends no test
        config.option.timeout_method = "thread"
    new_loop = importlib.import_module("uvloop" if on_uvloop else "asyncio").new_event_loop

    def new_event_loop():
        loop = new_loop()
        loop.set_debug(bool(debug))
        loop.slow_callback_duration = 60  # on a busy machine, any step may be slow
        return loop

    # Loop policies, which did this, are deprecated.
    asyncio.new_event_loop = asyncio.events.new_event_loop = new_event_loop


def threads():
    # anyio keeps idle threads for the whole process. Closing a runtime waits for its busy ones.
    return {
        f"thread {thread.name} ({thread.ident})"
        for thread in threading.enumerate()
        if not thread.name.startswith(("AnyIO worker", "pytest_timeout", "Dummy-"))
    }


def child_ids():
    listings = list(Path("/proc/self/task").glob("*/children"))
    if not listings:  # psutil finds the same by reading every process, which is far slower
        return [child.pid for child in psutil.Process().children()]
    ids = []
    for listing in listings:
        with contextlib.suppress(OSError):  # the thread has ended
            ids += map(int, listing.read_text().split())
    return ids


def processes():
    found = set()
    for pid in child_ids():
        with contextlib.suppress(psutil.Error):
            # A resource tracker serves the whole interpreter, and ends with it.
            if "resource_tracker" not in " ".join(psutil.Process(pid).cmdline()):
                found.add(f"process {pid}")
    return found


def segments():
    """Shared memory that this process holds open, or that bears its id."""
    found = {str(path) for path in Path("/dev/shm").glob(f"aiorun*{os.getpid()}*")}
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            target = os.readlink(descriptor)
            if target.startswith(("/dev/shm/", "/memfd:")):
                found.add(f"{target} (descriptor {descriptor.name})")
    return {f"segment {name}" for name in found}


def resources():
    return threads() | processes() | segments()


@contextlib.contextmanager
def no_leaks():
    before = resources()
    yield
    close_default_runtime()
    give_up = time.monotonic() + SECONDS_TO_SETTLE
    while leaked := resources() - before:
        if time.monotonic() > give_up:
            pytest.fail(f"leaked: {', '.join(sorted(leaked))}", pytrace=False)
        time.sleep(0.002)
        if resources() - before:
            gc.collect()


@pytest.fixture(scope="module")
def shared_runtime():
    """The default runtime, kept open until the module's last test."""
    with no_leaks():
        yield current_runtime()


@pytest.fixture
async def no_leaked_tasks(request):
    yield
    if "shared_runtime" not in request.fixturenames:
        await current_runtime().aclose()
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, leaked = await asyncio.wait(others, timeout=SECONDS_TO_SETTLE)
        if leaked:
            pytest.fail(f"leaked: {leaked}", pytrace=False)


@pytest.fixture(autouse=True)
def check_for_leaks(request):
    with contextlib.nullcontext() if "shared_runtime" in request.fixturenames else no_leaks():
        yield


@pytest.fixture(autouse=True)
def check_for_leaked_tasks(request, check_for_leaks):
    if pytest_asyncio.is_async_test(request.node):
        request.getfixturevalue("no_leaked_tasks")
