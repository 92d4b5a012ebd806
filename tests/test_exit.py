"""What becomes of a runtime when its interpreter exits or forks."""

import os
import subprocess
import sys
import textwrap

import pytest


def run_script(source):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=50)


def test_exit_cleans_up_and_does_not_wait_for_a_stuck_thread():
    done = run_script("""
        import asyncio, threading, time, aiorun

        started = threading.Barrier(3)

        @aiorun.op
        def polite():
            started.wait()
            try:
                while True:
                    aiorun.check_cancelled()
                    time.sleep(0.001)
            finally:
                print("polite ended")

        @aiorun.op
        def stuck():
            started.wait()
            time.sleep(600)

        async def main():
            tasks = [asyncio.create_task(polite()), asyncio.create_task(stuck())]
            await asyncio.to_thread(started.wait)

        asyncio.run(main())
        aiorun.current_runtime().background_loop()
    """)
    assert (done.returncode, done.stdout) == (0, "polite ended\n")
    assert "still running as the runtime closes: stuck" in done.stderr


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="it starts no thread at exit")
def test_exit_runs_the_users_queues_and_then_closes_iterators_and_loops():
    done = run_script("""
        import atexit, threading, time, aiorun

        def rows():
            try:
                yield from range(100)
            finally:
                print("generator closed")

        def poll(start, stop):
            started.set()
            while True:
                aiorun.check_cancelled()
                time.sleep(0.001)

        def endless():
            with aiorun.Runtime(1, 1):
                try:
                    aiorun.parallel_for_sync(1, poll)
                except aiorun.FailedPreconditionError:
                    pass

        started, exiting = threading.Event(), threading.Event()
        threading.Thread(target=endless, daemon=True).start()
        started.wait()
        iterator = iter(aiorun.Dataset.from_generator(rows))
        next(iterator)
        worker = aiorun.BackgroundWorker()
        worker.submit(exiting.wait)
        worker.submit(lambda: print(next(iterator), aiorun.parallel_for_sync(2, max, block_size=1)))
        atexit.register(exiting.set)
    """)
    assert (done.stdout, done.stderr) == ("1 [1, 2]\ngenerator closed\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_a_runtime_of_its_own():
    done = run_script("""
        import asyncio, os, sys, warnings, aiorun

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        pid = aiorun.op(os.getpid)
        parents = aiorun.current_runtime()
        parents.background_loop()
        asyncio.run(pid())
        if os.fork() == 0:
            print(asyncio.run(pid()) == os.getpid(), aiorun.current_runtime() is parents)
            sys.exit()
        os.wait()
    """)
    assert (done.stdout, done.stderr) == ("True False\n", "")
