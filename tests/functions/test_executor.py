"""Overlap, the order of effects, failures, cancellation, memory and scale."""

import asyncio
import gc
import itertools
import logging
import os
import threading
import tracemalloc

import anyio
import numpy as np
import pytest

import aiorun
from aiorun import tracing
from tests.waiting import Crowd, poll_until_cancelled, until


class Hook:
    """An operand that calls back from inside a NumPy kernel, on whichever thread runs that."""

    def __init__(self, callback):
        self.callback = callback

    def __array__(self, dtype=None, copy=None):
        self.callback()
        return np.ones(2)


@aiorun.op(concurrent=True)
async def fail(error, after=None):
    if after is not None:
        await after.wait()
    raise error


@aiorun.op(concurrent=True)
async def echo(value):
    return value


class Sleeper:
    """An op that never ends."""

    def __init__(self):
        self.started, self.cleaned_up = asyncio.Event(), False

    @aiorun.op(concurrent=True)
    async def sleep(self):
        self.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cleaned_up = True


async def test_coroutines_threads_kernels_and_processes_overlap(tmp_path):
    barrier = threading.Barrier(4, timeout=30)

    @aiorun.op(concurrent=True)
    async def on_loop():
        await until((tmp_path / "started").exists)
        await asyncio.to_thread(barrier.wait)
        (tmp_path / "met").touch()

    @aiorun.op(on="process", concurrent=True)
    def in_process(folder):
        (folder / "started").touch()
        while not (folder / "met").exists():
            aiorun.check_cancelled()
        return os.getpid()

    @aiorun.function
    def body(x):
        kernels = [np.append(x, Hook(barrier.wait)) for _ in range(2)]
        return in_process(tmp_path), aiorun.op(barrier.wait, concurrent=True)(), on_loop(), kernels

    async with aiorun.Runtime(inter_op_threads=2, processes=1):
        pid, *_, kernels = await body(np.ones(2))
    assert pid != os.getpid() and np.sum(kernels) == 8


async def test_effects_keep_their_order():
    events, pure_ran = [], asyncio.Event()

    async def step(name, wait_for=None):
        events.append(f"{name}(")
        await (wait_for.wait() if wait_for else asyncio.sleep(0))
        events.append(f"){name}")

    ordered, concurrent = aiorun.op(step), aiorun.op(step, concurrent=True)

    @aiorun.function
    def body():
        concurrent("a"), concurrent("b")
        ordered("c", pure_ran)
        concurrent("d")
        aiorun.op(pure_ran.set, pure=True, on="loop")()
        ordered("e")

    await body()
    assert " ".join(events) == "a( b( )a )b c( )c d( )d e( )e"


@pytest.mark.parametrize(
    "check",
    [
        lambda x: fail(ValueError()),
        lambda x: aiorun.op(int, pure=True)("x"),
        lambda x: np.linalg.cholesky(-x),
        lambda x: echo({})["missing"],
        lambda x: np.exp(x + np.ones(3)),
        lambda x: x[5],
        lambda x: x.reshape(3),
        lambda x: -(x > 0),
    ],
)
async def test_nothing_is_charged_after_a_check_whose_result_is_unused(check):
    charged = []
    charge = aiorun.op(charged.append)

    @aiorun.function
    def body(x):
        charge("before")
        check(x)
        charge("after")

    for run in body, body.trace(np.eye(2)):
        with pytest.raises((ValueError, LookupError, TypeError)):
            await run(np.eye(2))
    assert charged == ["before", "before"]


async def test_reads_and_writes_of_one_object_keep_their_order():
    @aiorun.op(concurrent=True)
    async def read_slowly(array):
        for _ in range(5):
            await asyncio.sleep(0)
        return array.tolist()

    @aiorun.function
    def body(x):
        y, record = x + 1, echo({"n": 0})
        before = read_slowly(y[:1])
        y *= 5
        aiorun.op(dict.update)(record, n=1)
        lines = echo(iter("abc"))
        return before, y.sum(), record["n"], [aiorun.op(next)(lines) for _ in range(3)]

    assert await body(np.zeros(2)) == ([1], 10, 1, ["a", "b", "c"])


async def test_methods_of_results_do_not_serialise_a_fan_out():
    barrier = asyncio.Barrier(3)

    @aiorun.op(concurrent=True)
    async def get(session, name):
        await barrier.wait()
        return name

    @aiorun.function
    def body():
        session, total = echo(object()), ""
        for name in "abc":
            total += get(session, name).upper()
        return total

    assert await body() == "ABC"


async def test_a_failure_cancels_what_follows_it():
    sleeper, error, on_thread, stopped = Sleeper(), KeyError("x"), Crowd(), []
    both_started = asyncio.Event()

    def spin():
        with on_thread:
            poll_until_cancelled()

    @aiorun.function
    def body(x):
        return (
            fail(error, both_started),
            sleeper.sleep(),
            np.append(x, Hook(spin)),
            aiorun.op(stopped.append)(1),
        )

    call = asyncio.create_task(body(np.ones(2)))
    await until(lambda: on_thread.now and sleeper.started.is_set())
    both_started.set()
    with pytest.raises(KeyError) as caught:
        await call
    assert caught.value is error and "in fail, recorded at" in error.__notes__[-1]
    assert sleeper.cleaned_up and not stopped
    await until(lambda: not on_thread.now)


async def test_the_error_is_the_first_in_the_code_whichever_is_first_in_time():
    later_failed = asyncio.Event()

    @aiorun.op(concurrent=True)
    async def fail_at_once():
        asyncio.get_running_loop().call_later(0.01, later_failed.set)
        raise ValueError

    with pytest.raises(KeyError):
        await aiorun.function(lambda: (fail(KeyError(), later_failed), fail_at_once()))()


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, StopIteration])
async def test_odd_errors_neither_stop_the_loop_nor_pass_for_cancellation(error):
    def throw():
        raise error

    for body in lambda x: np.append(x, Hook(throw)), lambda x: (fail(error()), echo(1)):
        with pytest.raises(RuntimeError):
            await aiorun.function(body)(np.ones(2))


@pytest.mark.parametrize("native", [True, False])
async def test_cancellation_reaches_the_work(native):
    first, second, on_thread, x = Sleeper(), Sleeper(), Crowd(), np.ones(2)

    def spin():
        with on_thread:
            poll_until_cancelled()

    body = aiorun.function(lambda x: (first.sleep(), second.sleep(), np.append(x, Hook(spin))))
    scope = anyio.CancelScope()

    async def call():
        with scope:
            await body(x)

    task = asyncio.create_task(call())
    await until(lambda: on_thread.now and second.started.is_set())
    (task if native else scope).cancel()
    await asyncio.wait([task])
    assert task.cancelled() == native and scope.cancelled_caught != native
    assert first.cleaned_up and second.cleaned_up and x.flags.writeable
    await until(lambda: not on_thread.now)


async def test_catch_covers_the_steps_that_lead_to_it():
    ran = []
    note = aiorun.op(ran.append)

    @aiorun.function
    def body(x, error):
        fetched = note(fail(error) * 2).catch((KeyError, OSError), "missing")
        inverse = (np.linalg.inv(x) + 1).catch(np.linalg.LinAlgError, x - 1)
        nested = fail(error).catch(IndexError, 1).catch(Exception, 2)
        note("end")
        return fetched, inverse.sum(), nested, echo(5).catch(Exception, 0)

    assert await body(np.zeros((2, 2)), KeyError()) == ("missing", -4, 2, 5)
    with pytest.raises(ValueError):
        await body(np.zeros((2, 2)), ValueError())
    assert ran == ["end"]


async def test_a_failure_that_something_uncaught_needs_is_not_caught():
    @aiorun.function
    def body():
        reply = fail(KeyError())
        return reply.catch(KeyError, 0), echo(reply)

    @aiorun.function
    def first_row(x, unused):
        row, _ = total = x + np.ones((2, 2))
        unused(total)
        return row.catch(ValueError, 0)

    with pytest.raises(KeyError):
        await body()
    assert await first_row(np.ones(3), id) == 0
    for unused in np.negative, np.positive, np.sort:
        with pytest.raises(ValueError, match="broadcast"):
            await first_row(np.ones(3), unused)
    with pytest.raises(TypeError, match="exception classes"):
        await aiorun.function(lambda: echo(1).catch(0, KeyError))()


@pytest.mark.parametrize("interleaved", [True, False])
async def test_only_a_handful_of_branches_are_alive_at_once(interleaved):
    @aiorun.function
    def body(x):
        arrays = (x + i for i in range(500))
        return sum(array.sum() for array in (arrays if interleaved else list(arrays)))

    x = np.zeros(2**17)
    async with aiorun.Runtime(inter_op_threads=2):
        await body(x[:1])
        tracemalloc.start()
        try:
            assert await body(x) == x.size * sum(range(500))
            assert tracemalloc.get_traced_memory()[1] < 10 * x.nbytes
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("threads", [1, 2])
async def test_inter_op_threads_bounds_all_calls_together(threads):
    crowd, release = Crowd(), threading.Event()

    def hold():
        with crowd:
            release.wait(30)

    body = aiorun.function(lambda x: [np.append(x, Hook(hold)) for _ in range(3)])
    async with aiorun.Runtime(inter_op_threads=threads, intra_op_threads=4):
        calls = asyncio.gather(body(np.ones(2)), body(np.ones(2)))
        await until(lambda: crowd.now >= threads)
        await asyncio.sleep(0.02)  # time for one too many to start
        release.set()
        await calls
    assert (crowd.peak, crowd.entered) == (threads, 6)


async def test_only_bounded_kernels_run_on_the_loop(caplog):
    async def device(body, *args):
        events = []
        with tracing.listen(events.append):
            await aiorun.function(body)(*args)
        return [event for event in events if event.category == "node"][-1].details["device"]

    small = np.ones(1000)
    assert await device(lambda x: np.tanh(x + 1).sum(), small) == "loop"
    assert await device(lambda x: x.T[1:], np.ones((1000, 1000))) == "loop"
    assert await device(lambda x: x[:, None] * x, small) == "thread"
    assert await device(lambda x: x.reshape(-1, 1) @ x.reshape(1, -1), small) == "thread"
    assert await device(lambda x: np.tile(x, 1000), small) == "thread"
    assert await device(lambda x: x + 1, small.astype(object)) == "thread"
    async with aiorun.Runtime(log_placement=True):
        with caplog.at_level(logging.INFO):
            await aiorun.function(lambda x: np.tile(x.sum(), 2))(small)
    assert "sum in <lambda> runs on='loop'" in caplog.text
    assert "tile in <lambda> runs on='thread'" in caplog.text


def deep(x, count):
    for _ in range(count):
        x = x + 1
    return x


def wide(x, count):
    return np.stack([x + i for i in range(count)]).max(0) + 1


@pytest.mark.parametrize(("shape", "count"), [(deep, 100_000), (wide, 10_000)])
async def test_a_huge_graph_runs_at_once_and_is_optimized_meanwhile(shape, count):
    ticks, function = itertools.count(), aiorun.function(shape)

    async def heartbeat():
        while True:
            next(ticks)
            await asyncio.sleep(0)

    ticker = asyncio.create_task(heartbeat())
    assert await function(np.zeros(1), count) == count
    assert next(ticks) > 10
    ticker.cancel()
    [optimizer] = [task for task in asyncio.all_tasks() if task.get_name() == "aiorun-optimizer"]
    if shape is wide:
        await optimizer
        assert await function(np.ones(1), count) == count + 1


async def test_a_plan_gives_the_garbage_collector_few_objects_to_stall_the_loop_on():
    def body(x):
        for _ in range(500):
            x = np.tanh(x * 0.99) - x.mean()
        return x

    function = aiorun.function(body)
    await aiorun.function(lambda x: x + 1)(np.zeros(1))  # imports what a first call needs
    gc.collect()
    before = len(gc.get_objects())
    await function(np.zeros(1))
    await asyncio.gather(*[t for t in asyncio.all_tasks() if t.get_name() == "aiorun-optimizer"])
    gc.collect()
    assert len(gc.get_objects()) - before < 4 * 2000  # it records 2,000 steps


async def test_thousands_of_ops_wait_together():
    barrier = asyncio.Barrier(2000)
    wait = aiorun.op(barrier.wait, concurrent=True)
    assert sorted(await aiorun.function(lambda: [wait() for _ in range(2000)])()) == [*range(2000)]


def test_a_function_serves_one_loop_after_another():
    function = aiorun.function(lambda x: np.tile(echo(x), 2).sum())
    assert [asyncio.run(function(np.ones(2))) for _ in range(2)] == [4, 4]


async def test_a_little_work_is_not_spread_over_threads():
    body, events = aiorun.function(lambda x: [x[x > k].sum() for k in range(4)]), []
    async with aiorun.Runtime(inter_op_threads=4):
        with tracing.listen(events.append):
            await body(np.arange(50_000))
    pooled = [e for e in events if e.category == "node" and e.details["device"] == "thread"]
    spans = sorted((event.start, event.end) for event in pooled)
    assert len(spans) >= 4
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
