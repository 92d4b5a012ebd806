import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
import traceback

import anyio
import numpy as np
import pytest

from aiorun import (
    FailedPreconditionError,
    InvalidArgumentError,
    Runtime,
    WorkerCrashedError,
    check_cancelled,
    parallel_for,
    parallel_for_sync,
    shared_array,
    tracing,
)

pytestmark = pytest.mark.usefixtures("shared_runtime")
everywhere = pytest.mark.parametrize("on", ["thread", "process"])

HANG = 20  # seconds


def budget(cpus, processes=None):
    return Runtime(inter_op_threads=cpus, intra_op_threads=cpus, processes=processes)


@pytest.fixture(scope="module")
def two_workers(shared_runtime):
    runtime = budget(2, processes=2)
    yield runtime
    asyncio.run(runtime.aclose())


@pytest.fixture(autouse=True)
def on_two_workers(two_workers):
    with two_workers.activate():
        yield


def bounds(start, stop):
    return start, stop


def wait_until(condition):
    give_up = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.001)


class Crowd:
    """Counts how many threads are inside at once."""

    def __init__(self):
        self.inside = []
        self.peak = 0

    def visit(self, start, stop):
        self.inside.append(None)
        time.sleep(0.001)  # so that whoever could overlap does
        self.peak = max(self.peak, len(self.inside))
        self.inside.pop()
        return stop - start


@everywhere
@pytest.mark.parametrize("options", [{}, {"block_size": 64}, {"cost_per_unit": 1e5}])
async def test_each_index_is_visited_once(on, options):
    visits = shared_array(1003, int)

    def visit(start, stop):
        visits[start:stop] += 1
        return list(range(start, stop)), os.getpid()

    results = await parallel_for(1003, visit, on=on, **options)
    assert [index for indices, _ in results for index in indices] == list(range(1003))
    assert {pid == os.getpid() for _, pid in results} == {on == "thread"}
    assert (visits == 1).all()


@everywhere
def test_the_sync_form_gives_the_same(on):
    assert parallel_for_sync(7, bounds, block_size=3, on=on) == [(0, 3), (3, 6), (6, 7)]


@everywhere
def test_an_empty_loop(on):
    assert parallel_for_sync(0, bounds, on=on) == []
    assert parallel_for_sync(0, bounds, block_size=4, on=on) == [(0, 0)]


def test_the_cost_decides_whether_a_loop_is_shared():
    def where(start, stop):
        return threading.current_thread()

    for cost in (0, 1):
        assert parallel_for_sync(1000, where, cost_per_unit=cost) == [threading.current_thread()]
    assert len(parallel_for_sync(1000, where, cost_per_unit=1e6)) == 8


async def test_even_a_cheap_loop_stays_off_the_event_loop():
    [thread] = await parallel_for(1, lambda *_: threading.current_thread(), cost_per_unit=1)
    assert thread is not threading.current_thread()


@everywhere
async def test_blocks_overlap_while_the_first_is_timed_and_have_their_own_ids(on):
    arrived = shared_array(2, bool)

    def meet(start, stop, worker_id):
        arrived[worker_id] = True
        wait_until(arrived.all)
        return worker_id

    assert sorted(await parallel_for(2, meet, on=on, with_worker_id=True)) == [0, 1]


@pytest.mark.parametrize("block_size", [None, 30])
async def test_a_seed_fixes_the_result_whatever_the_workers(block_size):
    def draw(start, stop, worker_id, rng):
        return rng.random(stop - start).tolist()

    def run(seed=1, **options):
        options.update(block_size=block_size, with_worker_id=True, seed=seed)
        return parallel_for(100, draw, **options)

    expected = await run(on="process")
    assert len({number for block in expected for number in block}) == 100
    for cpus, cost in [(1, None), (4, None), (3, 1), (3, 1e9)]:
        async with budget(cpus):
            assert await run(cost_per_unit=cost) == expected
    assert await run(seed=2) != expected


async def test_intra_op_threads_caps_a_loop():
    crowd = Crowd()
    async with Runtime(inter_op_threads=4, intra_op_threads=1):
        await parallel_for(10, crowd.visit, block_size=1)
    assert crowd.peak == 1


async def test_nested_loops_neither_deadlock_nor_oversubscribe():
    crowd = Crowd()

    def nest(depth):
        inner = (lambda *_: nest(depth - 1)) if depth else crowd.visit
        return sum(parallel_for_sync(3, inner, block_size=1))

    assert await parallel_for(4, lambda *_: nest(2), block_size=1) == [27] * 4
    assert crowd.peak <= 2


async def test_callers_on_many_threads_share_one_budget(two_workers):
    crowd = Crowd()

    def call():
        return parallel_for_sync(8, crowd.visit, block_size=1)

    calls = [two_workers.run_blocking(call) for _ in range(8)]
    calls += [parallel_for(8, crowd.visit, block_size=1), two_workers.compute.run(call)]
    assert await asyncio.gather(*calls) == [[1] * 8] * 10
    assert crowd.peak <= 2


async def test_every_block_may_run_an_event_loop_with_a_loop_inside():
    crowd, together = Crowd(), threading.Barrier(2, timeout=HANG)

    def outer(start, stop):
        together.wait()
        return asyncio.run(parallel_for(4, crowd.visit, block_size=1))

    assert await parallel_for(2, outer, block_size=1) == [[1] * 4] * 2
    assert crowd.peak <= 2


@everywhere
async def test_a_loop_nested_in_a_process_stays_on_its_thread(on):
    def place(*_):
        return os.getpid(), threading.get_ident()

    def outer(start, stop):
        return set(parallel_for_sync(4, place, block_size=1, on=on)) == {place()}

    assert await parallel_for(2, outer, block_size=1, on="process") == [True, True]


def slow_to_stop(state):
    """Return a block that marks `state` 1 as it starts, and 2 a while after it is cancelled."""

    def block(start, stop):
        state[start] = 1
        try:
            wait_until(check_cancelled)
        except asyncio.CancelledError:
            time.sleep(0.03)
            state[start] = 2
            raise

    return block


@everywhere
async def test_an_error_stops_the_loop_and_waits_for_running_blocks(on):
    state = shared_array(10, int)
    other = slow_to_stop(state)

    def faulty(start, stop):
        if start:
            other(start, stop)
        wait_until(state.any)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        await parallel_for(10, faulty, block_size=1, on=on)
    assert state.tolist() == [0, 2] + [0] * 8
    assert (
        f"block [0, 1) of parallel_for(faulty), called at {__file__}" in caught.value.__notes__[-1]
    )
    assert 'raise KeyError("mine")' in "".join(traceback.format_exception(caught.value))


@everywhere
@pytest.mark.parametrize("how", ["asyncio", "repeatedly", "anyio"])
async def test_a_cancel_stops_the_loop_and_waits_for_running_blocks(on, how):
    state, scope = shared_array(10, int), anyio.CancelScope()

    async def call():
        with scope:
            await parallel_for(10, slow_to_stop(state), block_size=1, on=on)

    task = asyncio.create_task(call())
    await asyncio.to_thread(wait_until, state[:2].all)
    (scope if how == "anyio" else task).cancel()
    while not task.done():
        await asyncio.wait([task], timeout=0.005)
        if how == "repeatedly":
            task.cancel()
    assert scope.cancelled_caught if how == "anyio" else task.cancelled()
    assert state.tolist() == [2, 2] + [0] * 8


async def test_a_cancel_reaches_a_sync_loop_through_its_thread(two_workers):
    state = shared_array(10, int)
    call = two_workers.compute.run(lambda: parallel_for_sync(10, slow_to_stop(state), block_size=1))
    await asyncio.to_thread(wait_until, state[:2].all)
    call.cancel()
    await asyncio.to_thread(wait_until, lambda: state.sum() == 4)
    assert state.tolist() == [2, 2] + [0] * 8


async def test_a_loop_that_is_cancelled_in_the_queue_never_starts(two_workers):
    gate, started = threading.Event(), []
    busy = [two_workers.compute.run(gate.wait, HANG) for _ in range(2)]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(parallel_for(4, lambda *_: started.append(1)), 0.001)
    gate.set()
    await asyncio.gather(*busy, two_workers.compute.run(int))
    assert not started


async def test_a_process_that_ignores_a_cancel_is_gone_on_return():
    pid = shared_array(1, int)

    def stubborn(start, stop):
        pid[0] = os.getpid()
        time.sleep(HANG * 10)

    task = asyncio.create_task(parallel_for(1, stubborn, on="process"))
    await asyncio.to_thread(wait_until, pid.any)
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid[0]), 0)


@everywhere
async def test_closing_the_runtime_under_a_loop_does_not_hang(on):
    started = shared_array(1, bool)

    def block(start, stop):
        started[0] = True
        time.sleep(0.05)

    async with budget(1, processes=1):
        task = asyncio.create_task(parallel_for(3, block, block_size=1, on=on))
        await asyncio.to_thread(wait_until, started.any)
    with contextlib.suppress(FailedPreconditionError):
        assert await asyncio.wait_for(task, HANG) == [None] * 3


async def test_a_crash_fails_only_its_own_loop():
    with pytest.raises(WorkerCrashedError) as caught:
        await parallel_for(1, lambda *_: os._exit(3), on="process")
    assert caught.value.exit_code == 3
    assert await parallel_for(1, bounds, on="process") == [(0, 1)]


async def test_a_write_to_an_unshared_array_fails_in_a_process():
    private = np.zeros(4)
    with pytest.raises(ValueError, match="read-only"):
        await parallel_for(4, lambda start, stop: private[start:stop].fill(1), on="process")


@everywhere
@pytest.mark.parametrize("kind", [SystemExit, StopIteration, asyncio.CancelledError])
async def test_exits_of_user_code_are_contained(on, kind):
    def leave(start, stop):
        raise kind

    with pytest.raises(RuntimeError, match=kind.__name__):
        await parallel_for(4, leave, on=on)


@everywhere
async def test_numpys_error_state_reaches_the_blocks(on):
    with np.errstate(divide="raise"):
        modes = await parallel_for(4, lambda *_: np.geterr()["divide"], block_size=1, on=on)
    assert modes == ["raise"] * 4


def test_blocks_are_traced():
    events = []
    with tracing.listen(events.append):
        parallel_for_sync(4, bounds, block_size=2)
    spans = [(e.name, e.details["block"]) for e in events if e.category == "parallel_for"]
    assert sorted(spans) == [("bounds", (0, 2)), ("bounds", (2, 4))]


async def test_the_sync_form_refuses_to_block_an_event_loop():
    with pytest.raises(FailedPreconditionError, match="await parallel_for"):
        parallel_for_sync(4, bounds)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((-1, bounds), {}, InvalidArgumentError, "total"),
        ((1e6, bounds), {}, TypeError, "whole number"),
        ((bounds, 4), {}, TypeError, "comes first"),
        ((4, asyncio.sleep), {}, TypeError, "async def"),
        ((4, bounds), {"block_size": -1}, InvalidArgumentError, "block_size"),
        ((4, bounds), {"cost_per_unit": -1}, InvalidArgumentError, "cost_per_unit"),
        ((4, bounds), {"cost_per_unit": float("nan")}, InvalidArgumentError, "cost_per_unit"),
        ((4, bounds), {"on": "loop"}, InvalidArgumentError, "'thread', 'process'"),
        ((4, bounds), {"seed": -1}, InvalidArgumentError, "seed"),
    ],
)
async def test_bad_arguments_are_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        await parallel_for(*arguments, **options)


async def test_an_error_names_the_callers_line_from_a_task_of_its_own():
    with pytest.raises(ZeroDivisionError, match=f"called at {__file__}"):
        await asyncio.gather(parallel_for(1, lambda start, stop: 1 / 0))


def test_exit_does_not_wait_for_an_abandoned_loop():
    script = """
import asyncio, threading, time, aiorun
began = aiorun.shared_array(1)
def block(start, stop):
    began[0] = 1
    while True:
        aiorun.check_cancelled()
        time.sleep(0.001)
main = aiorun.parallel_for(2, block, block_size=1, on="process")
threading.Thread(target=asyncio.run, args=(main,), daemon=True).start()
while not began[0]:
    time.sleep(0.001)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=HANG)
