"""Worker processes in whole programs: however those are started, and however they end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import httpx
import psutil
import pytest

import aiorun

PRELUDE = """
import asyncio, os, sys, time
import aiorun
process = aiorun.op(on="process")
"""

GREETING = """
print("top level")
NAME = "unset"

@process
def greet():
    print("from the worker", end=" ")
    return NAME

def main():
    global NAME
    NAME = "world"
    print(asyncio.run(greet()))
"""


@contextlib.contextmanager
def python(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "error", *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(aiorun.__file__).parents[1])}
    with subprocess.Popen(command, env=environment, text=True, **pipes, **options) as program:
        try:
            yield program
        finally:
            program.kill()


def script(body, **options):
    return python("-c", PRELUDE + textwrap.dedent(body), **options)


def wait_until_gone(*pids):
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)


@pytest.mark.parametrize("how", ["file", "stdin", "console script"])
def test_needs_no_main_guard_and_loses_no_output(how, tmp_path):
    source = PRELUDE + GREETING
    (tmp_path / "tool.py").write_text(source)
    (tmp_path / "launcher").write_text("import sys\nfrom tool import main\nsys.exit(main())")
    (tmp_path / "unguarded.py").write_text(source + "main()")
    argument = {"file": "unguarded.py", "stdin": "-", "console script": "launcher"}[how]
    with python("-u", argument, cwd=tmp_path) as program:
        assert program.communicate(source + "main()") == ("top level\nfrom the worker world\n", "")
    assert program.returncode == 0


def test_works_in_a_notebook_kernel(tmp_path):
    notebook = f"""
        import os
        from jupyter_client.manager import KernelManager
        os.environ["IPYTHONDIR"] = os.getcwd()
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.blocking_client()
        try:
            client.start_channels()
            client.wait_for_ready()
            for cell in ({PRELUDE + GREETING!r}, "NAME = 'cell'", "print(await greet())"):
                client.execute_interactive(cell)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    """
    with python("-W", "ignore", "-c", textwrap.dedent(notebook), cwd=tmp_path) as program:
        output, errors = program.communicate()
    assert "cell\n" in output, errors


def test_no_worker_survives_a_killed_parent():
    with script("""
        @process
        def work(busy):
            print(os.getpid(), flush=True)
            if busy:
                sum(range(10**15))  # never lets go of the GIL

        async def main():
            async with aiorun.Runtime(processes=2):
                await asyncio.gather(work(True), work(False))

        asyncio.run(main())
    """) as parent:
        parent.stdout.readline(), parent.stdout.readline()
        workers = [child.pid for child in psutil.Process(parent.pid).children()]
        parent.kill()
        assert len(workers) == 2
        wait_until_gone(*workers)


def test_ctrl_c_prints_only_the_parents_traceback():
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @process
        def work():
            print(os.getpid())
            while True:
                aiorun.check_cancelled()
                time.sleep(0.001)

        try:
            asyncio.run(work())
        except KeyboardInterrupt:
            print("interrupted")
    """
    with script(body, process_group=0) as parent:
        worker = int(parent.stdout.readline())
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate() == ("interrupted\n", "")
    assert not psutil.pid_exists(worker)


def test_an_error_beside_busy_workers_and_shared_arrays_ends_cleanly():
    with script("""
        shared = aiorun.shared_array(1, int)

        @process
        def work():
            shared[0] = os.getpid()
            time.sleep(600)

        async def main():
            task = asyncio.ensure_future(work())
            while not shared[0]:
                await asyncio.sleep(0.005)
            print(shared[0])
            raise KeyError("mine")

        asyncio.run(main())
    """) as parent:
        output, errors = parent.communicate()
    assert parent.returncode == 1 and not psutil.pid_exists(int(output))
    assert errors.count("Traceback") == 1 and errors.endswith("KeyError: 'mine'\n")


def test_an_error_beside_a_prefetching_iterator_ends_cleanly():
    with script("""
        pids = aiorun.Dataset.range(10**9).map(lambda _: os.getpid(), on="process", concurrency=2)

        async def main():
            global kept
            kept = aiter(pids.prefetch(8))
            print(await anext(kept))
            raise KeyError("mine")

        asyncio.run(main())
    """) as parent:
        output, errors = parent.communicate()
    assert parent.returncode == 1 and not psutil.pid_exists(int(output))
    assert errors.count("Traceback") == 1 and errors.endswith("KeyError: 'mine'\n")


def test_exit_does_not_wait_for_calls_that_a_stopped_loop_left_behind():
    with script("""
        import numpy as np
        shared = aiorun.shared_array(1, int)

        @process
        def work(array):
            shared[0] = os.getpid()
            time.sleep(600)

        async def main():
            tasks = [asyncio.ensure_future(work(np.ones(1 << 18))) for _ in range(4)]
            while not shared[0]:
                await asyncio.sleep(0.005)
            print(shared[0])

        runtime = aiorun.Runtime(processes=1)
        async def in_runtime():
            await runtime.__aenter__()
            await main()

        asyncio.new_event_loop().run_until_complete(in_runtime())
    """) as parent:
        output, _ = parent.communicate()
    assert parent.returncode == 0 and not psutil.pid_exists(int(output))


def test_a_forked_child_leaves_its_parents_workers_alone():
    with script("""
        import warnings
        from aiorun.workers.processes import ProcessPool, ship
        warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads
        pool = ProcessPool(1)
        ask = lambda: asyncio.run(pool.run(ship(lambda: (os.getppid(), os.getpid()))))
        before = ask()
        if not os.fork():
            sys.exit(ask()[0] != os.getpid())
        print(os.wait()[1], ask() == before)
    """) as parent:
        assert parent.communicate() == ("0 True\n", "")


def test_a_server_outlives_a_worker_that_is_stopped():
    body = """
        import fastapi, socket, uvicorn
        app = fastapi.FastAPI()
        shared = aiorun.shared_array(1, int)

        @aiorun.op(on="process", timeout=0.2)
        def stuck():
            shared[0] = os.getpid()
            time.sleep(600)

        @app.get("/stuck")
        async def time_out():
            try:
                await stuck()
            except TimeoutError:
                return int(shared[0])

        @app.get("/next")
        async def answer():
            return await process(abs)(-1)

        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        server.run([socket.socket(fileno=%d)])
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        script(body % listener.fileno(), pass_fds=[listener.fileno()]),
        httpx.Client(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=50, trust_env=False
        ) as client,
    ):
        wait_until_gone(client.get("/stuck").json())
        assert client.get("/next").json() == 1


def test_a_shared_array_outlives_a_replaced_worker_and_leaves_no_warning():
    with script("""
        shared = aiorun.shared_array(1, int)
        @process
        def add_one(die):
            shared[0] += 1
            return os._exit(1) if die else int(shared[0])
        async def main():
            async with aiorun.Runtime(processes=1):
                await asyncio.gather(add_one(True), return_exceptions=True)
                print(await add_one(False))
        asyncio.run(main())
    """) as parent:
        assert parent.communicate() == ("2\n", "")
    assert not list(Path("/dev/shm").glob(f"aiorun*{parent.pid}*"))
