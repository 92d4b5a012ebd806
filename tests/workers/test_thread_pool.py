import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import weakref
from functools import partial

import anyio
import pytest

from aiorun import (
    FailedPreconditionError,
    InvalidArgumentError,
    ThreadPool,
    check_cancelled,
    tracing,
)

HANG = 20  # seconds


def thread_names(prefix):
    return sorted(t.name for t in threading.enumerate() if t.name.startswith(prefix))


@contextlib.contextmanager
def occupied(pool):
    """Hold every thread of `pool` until the block ends. Yields the events that free each."""
    arrived = threading.Barrier(pool.num_threads + 1, timeout=HANG)
    gates = [threading.Event() for _ in range(pool.num_threads)]

    def hold():
        arrived.wait()
        gates[pool.current_thread_id()].wait(HANG)

    for _ in gates:
        pool.submit(hold)
    arrived.wait()
    try:
        yield gates
    finally:
        for gate in gates:
            gate.set()


def throw(error):
    raise error


async def test_it_is_an_executor_and_awaitable():
    async with ThreadPool(2) as pool:
        assert await pool.run(divmod, 7, 2) == (3, 1)
        assert await asyncio.get_running_loop().run_in_executor(pool, abs, -1) == 1
        assert pool.submit(int, "11", base=2).result() == 3
        assert list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]


def test_threads_are_named_numbered_and_started_on_demand():
    with ThreadPool(3, name="named") as pool, ThreadPool(1) as other:
        assert (pool.num_threads, pool.current_thread_id(), thread_names("named")) == (3, -1, [])
        assert pool.submit(pool.current_thread_id).result() == 0
        assert other.submit(pool.current_thread_id).result() == -1
        assert thread_names("named") == ["named-0"]
        with occupied(pool):
            queued = [pool.submit(abs, -n) for n in range(3000)]  # and submitting never blocks
            assert thread_names("named") == ["named-0", "named-1", "named-2"]
            assert not any(future.done() for future in queued)
    assert [future.result() for future in queued] == list(range(3000))
    assert thread_names("named") == []


async def test_context_goes_in_and_not_back():
    name = contextvars.ContextVar("name")
    name.set("caller")
    async with ThreadPool(1) as pool:
        await pool.run(name.set, "task")
        assert await pool.run(name.get) == pool.submit(name.get).result() == name.get() == "caller"


async def test_the_users_own_exception_arrives_with_its_frame():
    error = KeyError("mine")
    async with ThreadPool(1) as pool:
        with pytest.raises(KeyError) as caught:
            await pool.run(throw, error)
    assert caught.value is error
    assert "throw" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize("kind", [SystemExit, StopIteration, asyncio.CancelledError])
async def test_exits_of_user_code_are_contained(kind):
    async with ThreadPool(1) as pool:
        with pytest.raises(RuntimeError) as caught:
            await pool.run(throw, kind())
        assert isinstance(caught.value.__cause__, kind)
        assert isinstance(pool.submit(throw, kind()).exception().__cause__, kind)
        assert await pool.run(abs, -1) == 1


async def test_cancelled_queued_work_never_starts():
    started = []
    async with ThreadPool(1) as pool:
        with occupied(pool):
            pool.run(started.append, "run").cancel()
            pool.submit(started.append, "submit").cancel()
            kept = pool.run(started.append, "kept")
        await kept
    assert started == ["kept"]


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_a_cancelled_caller_returns_at_once_and_the_task_is_told(library):
    started, caller_left, told = threading.Event(), threading.Event(), []

    def work():
        started.set()
        caller_left.wait(HANG)
        try:
            check_cancelled()
        except asyncio.CancelledError:
            told.append(caller_left.is_set())
            raise

    async with ThreadPool(1) as pool:
        future = pool.run(work)
        assert started.wait(HANG)
        if library == "anyio":
            with anyio.move_on_after(0):
                await future
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0)
        caller_left.set()
    assert told == [True]


async def test_a_burst_wakes_the_loop_a_few_times(monkeypatch):
    loop, wakeups = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    monkeypatch.setattr(
        loop, "call_soon_threadsafe", lambda *a, **k: wakeups.append(wake(*a, **k)), raising=True
    )
    with ThreadPool(2) as pool:  # leaving waits for every task, with the loop held still
        futures = [pool.run(abs, -n) for n in range(1000)]
    assert await asyncio.gather(*futures) == list(range(1000))
    assert len(wakeups) < 10


def test_one_pool_serves_many_loops_and_outlives_them():
    uvloop = pytest.importorskip("uvloop")

    async def use():
        for n in range(200):
            assert await pool.run(abs, -n) == n
        return sum(await asyncio.gather(*(pool.run(abs, n) for n in range(200))))

    async def abandon():
        pool.run(abs, 1)
        return weakref.ref(asyncio.get_running_loop())

    with ThreadPool(2) as pool, concurrent.futures.ThreadPoolExecutor(3) as callers:
        with occupied(pool):
            closed_loop = asyncio.run(abandon())
        runs = [callers.submit(run, use()) for run in (asyncio.run, asyncio.run, uvloop.run)]
        assert [run.result() for run in runs] == [19900] * 3
    gc.collect()
    assert closed_loop() is None


def test_no_task_is_lost_between_many_submitters():
    def relay(depth):
        return depth and pool.submit(relay, depth - 1)

    def submitter(_):
        for _ in range(150):
            step = pool.submit(relay, 2)
            while step:
                step = step.result(HANG)
        return step

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPool(3) as pool, concurrent.futures.ThreadPoolExecutor(4) as submitters:
            assert list(submitters.map(submitter, range(4))) == [0] * 4
    finally:
        sys.setswitchinterval(interval)


def test_own_tasks_run_newest_first_and_outside_ones_in_order():
    order = []
    with ThreadPool(1) as pool:
        with occupied(pool):
            pool.submit(lambda: [pool.submit(order.append, n) for n in range(3)])
            last = [pool.submit(order.append, letter) for letter in "abc"][-1]
        last.result()
    assert order == [2, 1, 0, "a", "b", "c"]


def test_a_task_that_resubmits_itself_starves_nobody():
    stop = threading.Event()

    def again():
        if not stop.is_set():
            pool.submit(again)

    with ThreadPool(1) as pool:
        pool.submit(again)
        assert pool.submit(stop.set).result(HANG) is None
        pool.submit(abs, 0).result()


def test_an_idle_thread_steals_from_a_busy_one():
    def wait_for_child():
        return pool.current_thread_id(), pool.submit(pool.current_thread_id).result(HANG)

    with ThreadPool(2) as pool:
        assert pool.submit(wait_for_child).result() == (0, 1)


@pytest.mark.parametrize("target", range(4))
def test_a_hint_picks_the_thread(target):
    with ThreadPool(4) as pool:
        hinted = pool.schedule_with_hint(pool.current_thread_id, target, target + 1)
        assert hinted.result() == target


@pytest.mark.parametrize(("partition", "expected"), [((2, 3), [2, 1]), ((0, 2), [1, 2])])
def test_a_thread_steals_from_its_partition_first(partition, expected):
    robbed = []
    with ThreadPool(3) as pool, occupied(pool) as gates:
        pool.set_steal_partitions([partition, (0, 3), (0, 3)])
        tasks = [pool.schedule_with_hint(partial(robbed.append, n), n, n + 1) for n in (1, 2)]
        gates[0].set()
        concurrent.futures.wait(tasks, HANG)
    assert robbed == expected


async def test_a_users_executor_lends_its_threads():
    with concurrent.futures.ThreadPoolExecutor(4, "theirs") as theirs:
        async with ThreadPool(2, "ours", executor=theirs) as pool:
            assert (await pool.run(threading.current_thread)).name.startswith("theirs")
            with occupied(pool):
                third = pool.submit(pool.current_thread_id)
                assert theirs.submit(pool.current_thread_id).result() == -1
                assert not third.done()
            assert third.result() in (0, 1)
            assert thread_names("ours") == []
        assert theirs.submit(abs, -1).result() == 1


def test_a_users_executor_that_shuts_down_strands_nothing():
    theirs, gate = concurrent.futures.ThreadPoolExecutor(1), threading.Event()
    with ThreadPool(1, executor=theirs) as pool, ThreadPool(1, executor=theirs) as late:
        theirs.submit(gate.wait, HANG)
        queued = pool.submit(abs, 1)
        theirs.shutdown(wait=False, cancel_futures=True)
        gate.set()
        assert queued.cancelled()
        with pytest.raises(RuntimeError, match="after shutdown"):
            late.submit(abs, 1)


def test_schedule_and_run_are_traced():
    events = []
    with tracing.listen(events.append), ThreadPool(1, "traced") as pool:
        pool.submit(abs, 1)
    scheduled, ran = (event for event in events if event.details.get("pool") == "traced")
    assert (scheduled.name, scheduled.thread) == ("schedule", threading.current_thread().name)
    assert (ran.name, ran.thread) == ("abs", "traced-0")
    assert scheduled.details["task"] == ran.details["task"]
    assert scheduled.end <= ran.start <= ran.end


async def test_shutdown_can_cancel_what_is_queued():
    pool = ThreadPool(1, "closing")
    with occupied(pool):
        awaited, submitted = pool.run(abs, 1), pool.submit(abs, 1)
        pool.shutdown(wait=False, cancel_futures=True)
        await asyncio.wait([awaited])
        assert awaited.cancelled()
        assert concurrent.futures.wait([submitted], 0).done
        with pytest.raises(FailedPreconditionError, match="shut down"):
            pool.run(abs, 1)
    await pool.aclose()
    assert thread_names("closing") == []


def test_a_task_may_shut_its_own_pool_down():
    with ThreadPool(2) as pool:
        assert pool.submit(pool.shutdown).result(HANG) is None


def test_a_dropped_pool_ends_its_threads():
    thread = ThreadPool(1).submit(threading.current_thread).result()
    thread.join(HANG)
    assert not thread.is_alive()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("how", ["run", "submit", "run_blocks"])
async def test_an_idle_pool_keeps_nothing_alive(how, fails):
    class Argument:
        pass

    def work(argument, *_):
        return 1 / 0 if fails else argument

    argument = Argument()
    freed = threading.Event()
    weakref.finalize(argument, freed.set)
    gc.disable()
    try:
        async with ThreadPool(2) as pool:
            if how == "run_blocks":
                with contextlib.suppress(ZeroDivisionError):
                    pool.run_blocks(work, [argument] * 4)
            elif how == "run":
                with contextlib.suppress(ZeroDivisionError):
                    await pool.run(work, argument)
            else:
                pool.submit(work, argument).exception()
            del argument
            give_up = time.monotonic() + 5
            while not freed.is_set() and time.monotonic() < give_up:
                await asyncio.sleep(0.001)
            assert freed.is_set()
    finally:
        gc.enable()


def test_exit_runs_queued_work_and_leaves_abandoned_work():
    script = """
        import asyncio, os, threading, time, aiorun

        pool, stuck = aiorun.ThreadPool(1), aiorun.BackgroundWorker()
        pool.submit(abs, 1).result()
        if hasattr(os, "fork") and os.fork() == 0:
            os._exit(pool.submit(abs, 7).result(20))
        print(os.waitstatus_to_exitcode(os.wait()[1]))

        async def abandon():
            started = threading.Event()
            future = stuck.run(lambda: (started.set(), threading.Event().wait()))
            started.wait()
            future.cancel()

        asyncio.run(abandon())
        pool.submit(time.sleep, 0.05)
        pool.submit(print, "queued")
    """
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG, env=env)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["7", "queued"], "")


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda _: ThreadPool(0), InvalidArgumentError, "at least 1"),
        (lambda _: ThreadPool(1.5), TypeError, "whole number"),
        (lambda _: ThreadPool(1, 2), TypeError, "name"),
        (lambda _: ThreadPool(1, executor=4), TypeError, "Executor"),
        (lambda pool: pool.submit(3), TypeError, "function"),
        (lambda pool: pool.submit(asyncio.sleep, 0), TypeError, "await it"),
        (lambda pool: pool.schedule_with_hint(int, 1, 1), InvalidArgumentError, "start < limit"),
        (lambda pool: pool.schedule_with_hint(int, 0, 3), InvalidArgumentError, "<= 2"),
        (lambda pool: pool.set_steal_partitions([(0, 1)]), InvalidArgumentError, "each of the 2"),
        (lambda pool: pool.run_blocks(max, [1], 0), InvalidArgumentError, "limit"),
    ],
)
def test_bad_arguments_are_refused(misuse, error, message):
    with ThreadPool(2) as pool, pytest.raises(error, match=message):
        misuse(pool)
