"""The process pool: scheduling, cancellation, crashes and closing."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from socket import SOCK_STREAM

import anyio
import numpy as np
import psutil
import pytest
import uvloop

import aiorun
from aiorun.workers.parcels import Stream
from aiorun.workers.processes import ProcessPool, ship
from tests.waiting import until

pytestmark = pytest.mark.usefixtures("shared_runtime")


@pytest.fixture(scope="module")
def pool(shared_runtime):
    pool = ProcessPool(2, grace=0.5)
    pool.warm()
    yield pool
    pool.close()


@pytest.fixture
def flags():
    return aiorun.shared_array(8, np.int64)


def call(pool, fn, *args, **hooks):
    return asyncio.ensure_future(pool.run(ship(fn), *args, **hooks))


def hold(flags, index):
    """Show this worker's id at `index`, and keep the worker until the last flag is set."""
    flags[index] = os.getpid()
    while not flags[-1]:
        time.sleep(0.001)
    return os.getpid()


async def occupy(pool, flags):
    holders = [call(pool, hold, flags, index) for index in range(pool.size)]
    await until(lambda: flags[: pool.size].all())
    return asyncio.gather(*holders)


async def test_a_burst_of_calls_each_get_their_own_answer(pool):
    double = ship(lambda x: 2 * x)
    assert await asyncio.gather(*(pool.run(double, x) for x in range(300))) == [*range(0, 600, 2)]


async def test_a_burst_that_overfills_the_queue(pool, flags):
    holders = await occupy(pool, flags)
    length, sizes = ship(len), range(60_000, 60_040)
    loops = [
        asyncio.create_task(asyncio.to_thread(asyncio.run, gather(pool, length, sizes)))
        for _ in range(2)
    ]
    here = asyncio.create_task(gather(pool, length, sizes))
    await asyncio.sleep(0.05)
    flags[-1] = 1
    assert await asyncio.gather(here, *loops) == [list(sizes)] * 3
    await holders


async def gather(pool, shipped, sizes):
    return await asyncio.gather(*(pool.run(shipped, bytes(size)) for size in sizes))


async def test_no_call_waits_behind_a_slow_one_while_a_worker_is_free(pool, flags):
    slow = call(pool, hold, flags, 0)
    await until(lambda: flags[0])
    quick = await asyncio.gather(*(call(pool, os.getpid) for _ in range(20)))
    flags[-1] = 1
    assert await slow not in quick


def test_serves_one_loop_after_another(pool):
    for run in (asyncio.run, uvloop.run, asyncio.run):
        assert run(pool.run(ship(abs), -1)) == 1


async def test_a_blocked_loop_does_not_hold_up_another(pool, flags):
    def large(flags, index):
        hold(flags, index)
        return np.ones(1 << 20)

    calls = [call(pool, large, flags, index % 2) for index in range(12)]
    await until(lambda: flags[:2].all())
    flags[-1] = 1
    answers = []
    other = threading.Thread(target=lambda: answers.append(asyncio.run(pool.run(ship(abs), -1))))
    other.start()
    other.join()
    assert answers == [1]
    assert all(result.all() for result in await asyncio.gather(*calls))


async def test_on_start_waits_for_the_queue_and_for_setup(pool, flags):
    events = []
    shipped = ship(lambda pid: pid, setup=lambda: hold(flags, 0))
    hooks = {"on_start": lambda: events.append("start"), "on_end": lambda: events.append("end")}
    result = asyncio.create_task(pool.run(shipped, **hooks))
    await until(lambda: flags[0])
    await call(pool, abs, 0)  # whatever the first worker had sent has been read by now
    assert events == []
    flags[-1] = 1
    assert await result == flags[0]
    assert events == ["start", "end"]


async def test_setup_is_not_killed_for_a_caller_that_left(pool, flags):
    shipped = ship(lambda pid: flags.fill(0), setup=lambda: hold(flags, 0))
    ended = threading.Event()
    caller = asyncio.create_task(pool.run(shipped, on_end=ended.set))
    await until(lambda: flags[0])
    caller.cancel()
    await asyncio.sleep(0.6)  # past the grace period
    flags[-1] = 1
    await until(ended.is_set)
    assert psutil.pid_exists(flags[0]) and flags[-1]


@pytest.mark.parametrize("size", [1, 1 << 18])
async def test_cancelled_calls_in_the_queue_never_start(pool, flags, size):
    holders = await occupy(pool, flags)
    ended = []
    mark = ship(lambda ballast: flags.__setitem__(2, 1))
    queued = [
        asyncio.create_task(pool.run(mark, np.ones(size), on_end=lambda: ended.append(1)))
        for _ in range(20)
    ]
    await asyncio.sleep(0.02)
    for task in queued:
        task.cancel()
    await asyncio.wait(queued)
    flags[-1] = 1
    await holders
    await until(lambda: len(ended) == 20)
    assert all(task.cancelled() for task in queued) and not flags[2]


@pytest.mark.parametrize("how", ["native", "anyio"])
async def test_a_running_call_sees_its_cancellation(pool, flags, how):
    def poll():
        flags[0] = 1
        try:
            while True:
                aiorun.check_cancelled()
                time.sleep(0.001)
        except asyncio.CancelledError:
            flags[1] = 1
            raise

    async def in_scope():
        with scope:
            await pool.run(ship(poll))

    scope = anyio.CancelScope()
    caller = asyncio.create_task(in_scope())
    await until(lambda: flags[0])
    (caller if how == "native" else scope).cancel()
    await until(lambda: flags[1])
    await asyncio.wait([caller])
    assert await call(pool, aiorun.check_cancelled) is None


async def test_a_call_that_ignores_cancellation_is_killed_alone(pool, flags):
    ended = threading.Event()
    stubborn = call(pool, hold, flags, 0, on_end=ended.set)
    bystander = call(pool, hold, flags, 1)
    await until(lambda: flags[:2].all())
    stubborn.cancel()
    await until(ended.is_set)
    assert not psutil.pid_exists(flags[0])
    flags[-1] = 1
    assert await bystander == flags[1]
    await until(lambda: pool.ready == 2)


async def test_cancelling_at_any_moment_leaves_the_others_right(pool):
    def slow_double(x):
        time.sleep(0.001)
        return 2 * x

    shipped, loop = ship(slow_double), asyncio.get_running_loop()
    inputs = [np.full(1 << 17 if x % 5 == 0 else 1, x) for x in range(80)]
    calls = [asyncio.create_task(pool.run(shipped, x)) for x in inputs]
    for task, delay in zip(calls[::2], np.random.default_rng(0).random(40), strict=True):
        loop.call_later(0.08 * delay, task.cancel)
    await asyncio.wait(calls)
    assert not any(task.cancelled() for task in calls[1::2])
    for x, task in zip(inputs, calls, strict=True):
        assert task.cancelled() or np.array_equal(task.result(), 2 * x)


async def test_a_crash_fails_only_its_own_call(pool):
    shipped = ship(lambda x: os._exit(7) if x == 4 else x)
    results = await asyncio.gather(
        *(pool.run(shipped, x) for x in range(10)), return_exceptions=True
    )
    crash = results.pop(4)
    assert isinstance(crash, aiorun.WorkerCrashedError)
    assert crash.exit_code == 7 and "exited with code 7" in str(crash)
    assert results == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert await pool.run(shipped, 11) == 11


@pytest.mark.parametrize("fate", ["raised", "crashed", "cancelled", "closed"])
async def test_errors_that_are_kept_hold_no_sockets(flags, fate):
    def fail(_):
        hold(flags, 0)
        os._exit(1) if fate == "crashed" else 1 / 0

    def streams():
        return {c.fd for c in psutil.Process().net_connections("unix") if c.type == SOCK_STREAM}

    async def error_of_a_large_call():
        try:
            await pool.run(ship(fail), np.ones(1 << 18))
        except BaseException as error:
            return error

    pool, before = ProcessPool(1, grace=0.01), streams()
    callers = [asyncio.create_task(error_of_a_large_call()) for _ in range(2)]
    await until(lambda: flags[0] and len(streams() - before) >= 2)
    if fate == "closed":
        pool.close()
    for caller in callers if fate == "cancelled" else ():
        caller.cancel()
    flags[-1] = 1
    errors = await asyncio.gather(*callers)
    await until(lambda: streams() <= before)
    assert all(errors)
    pool.close()


def test_a_stream_in_a_cycle_closes_quietly_whatever_is_finalized_first():
    cycle = Stream.__new__(Stream)
    gc.collect(0)  # now it is older than its socket, which the collector will come to first
    cycle.__init__([])
    cycle.itself = cycle
    del cycle
    with warnings.catch_warnings(record=True, action="always") as caught:
        gc.collect()
    assert not caught


async def test_a_death_by_signal_is_named_and_shared_data_outlives_it(pool, flags):
    def die():
        flags[0] = 5
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(aiorun.WorkerCrashedError, match="ran die was killed by SIGKILL") as crash:
        await call(pool, die)
    assert crash.value.exit_code == -signal.SIGKILL
    assert await call(pool, lambda: flags[0]) == 5


async def test_the_death_of_idle_workers_fails_no_call(pool, flags):
    holders = await occupy(pool, flags)
    flags[-1] = 1
    for pid in await holders:
        os.kill(pid, signal.SIGKILL)
    assert await asyncio.gather(call(pool, abs, -1), call(pool, abs, -2)) == [1, 2]


async def test_a_death_while_sending_a_result_gives_the_exit_code(pool):
    def die_sending():
        import socket

        def send_a_little(self, data, flags):
            self.send(data[:100])
            os._exit(7)

        socket.socket.sendall = send_a_little
        return np.ones(1 << 20)

    with pytest.raises(aiorun.WorkerCrashedError, match=r"die_sending .* its result") as caught:
        await call(pool, die_sending)
    assert caught.value.exit_code == 7


async def test_the_loop_handles_few_objects_however_small_they_are(pool):
    class Spy:
        """Arrives as the id of the thread that unpacks it."""

        def __reduce__(self):
            if threading.current_thread() is threading.main_thread():
                packed_on_loop.append(None)
            return threading.get_ident, ()

    packed_on_loop = []
    assert await call(pool, len, [Spy() for _ in range(20_000)]) == 20_000
    assert 0 < len(packed_on_loop) <= 2_000
    unpacked_on = await call(pool, lambda: [Spy() for _ in range(20_000)])
    assert threading.get_ident() not in unpacked_on


async def test_an_interrupt_does_not_disturb_a_worker(pool):
    assert await call(pool, lambda: signal.raise_signal(signal.SIGINT) or "fine") == "fine"


async def test_workers_use_one_blas_thread(pool):
    def blas_threads():
        import threadpoolctl

        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    assert await call(pool, blas_threads) <= {1}


async def test_errstate_and_the_working_directory_follow_the_call(pool, tmp_path, monkeypatch):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        await call(pool, np.divide, 1.0, 0.0)
    with np.errstate(divide="ignore"):
        assert await call(pool, np.divide, 1.0, 0.0) == np.inf
    monkeypatch.chdir(tmp_path)
    assert await call(pool, os.getcwd) == os.getcwd()


async def test_a_worker_drops_a_function_that_nobody_holds(pool, flags):
    def watch():
        kept = np.ones(1)
        weakref.finalize(kept, flags.fill, 1)
        return kept

    shipped = ship(len, setup=watch)
    assert await pool.run(shipped) == 1 and not flags.any()
    del shipped
    await until(flags.all)


async def test_workers_start_on_demand_and_close_fails_what_is_left(flags):
    pool = ProcessPool(2, grace=0.1)
    assert pool.ready == 0
    assert await call(pool, os.getpid) == await call(pool, os.getpid)
    assert pool.ready == 1
    running = call(pool, hold, flags, 0)
    await until(lambda: flags[0])
    large = np.ones(1 << 18)
    waiting = [call(pool, lambda _: hold(flags, 1), large) for _ in range(12)]
    await until(lambda: flags[1])
    pool.close()
    assert not psutil.pid_exists(flags[0]) and pool.ready == 0
    for task in (running, *waiting, call(pool, abs, 1)):
        with pytest.raises(aiorun.FailedPreconditionError, match="closed"):
            await task
    pool.close()


async def test_a_pool_that_is_dropped_takes_its_workers_along():
    pid = await ProcessPool(1).run(ship(os.getpid))
    gc.collect()
    await until(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize(
    ("executable", "message"),
    [("false", "exited with code 1 while it started"), ("/no/python", "could not be started")],
)
async def test_workers_that_cannot_start_fail_their_calls(monkeypatch, executable, message):
    monkeypatch.setattr(sys, "executable", executable)
    pool = ProcessPool(2)
    for task in [call(pool, abs, x) for x in range(20)]:
        with pytest.raises(aiorun.WorkerCrashedError, match=message):
            await task
    pool.close()


async def test_bad_arguments_are_refused(pool):
    with pytest.raises(aiorun.InvalidArgumentError, match="size must be at least 1"):
        ProcessPool(0)
    with pytest.raises(TypeError, match=r"pass ship\(abs\)"):
        await pool.run(abs, 1)
    with pytest.raises(TypeError, match="must be a function"):
        ship(3)
