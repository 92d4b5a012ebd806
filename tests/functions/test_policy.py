import asyncio
import itertools
import os
import random
import threading
import time

import anyio
import psutil
import pytest

import aiorun
from aiorun import op
from tests.waiting import Crowd, poll_until_cancelled, run_in_virtual_time, until

pytestmark = pytest.mark.usefixtures("shared_runtime")


def now():
    return asyncio.get_running_loop().time()


def attempt_times(error, **options):
    """Return when each attempt began at an op that always raises `error`."""
    times = []

    @op(**options)
    async def fail():
        times.append(now())
        raise error

    with pytest.raises(type(error)):
        run_in_virtual_time(fail())
    return times


def test_backoff_doubles_with_jitter_up_to_a_cap():
    state, error = random.getstate(), OSError()
    times = attempt_times(error, retries=12)
    parts = [
        (later - earlier) / min(0.1 * 2**n, 10)
        for n, (earlier, later) in enumerate(itertools.pairwise(times))
    ]
    assert len(parts) == 12 and all(0.499 < part < 1.001 for part in parts)
    assert max(parts) - min(parts) > 0.01
    assert "raised by attempt 13 of 13" in error.__notes__
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("retry_on", "attempts"),
    [
        (OSError, 3),
        ((KeyError, OSError), 3),
        (KeyError, 1),
        (lambda error: True, 3),
        (lambda error: False, 1),
        (lambda error: None, 1),
        (lambda error: 0, 3),
        (lambda error: float("inf"), 1),
    ],
)
def test_retry_on_chooses_the_errors(retry_on, attempts):
    assert len(attempt_times(ConnectionError(), retries=2, retry_on=retry_on)) == attempts


def test_retry_on_chooses_the_pause():
    times = attempt_times(OSError(30), retries=2, retry_on=lambda error: error.args[0])
    assert times == pytest.approx([0, 30, 60])


def test_a_header_passed_on_as_a_string_is_refused():
    with pytest.raises(TypeError, match="float") as caught:
        run_in_virtual_time(op(int, on="loop", retries=1, retry_on=lambda error: "30")("x"))
    assert isinstance(caught.value.__context__, ValueError)


def test_backoff_frees_the_slot_and_can_be_cancelled():
    calls = []

    @op(limit=1, retries=5, retry_on=lambda error: 100)
    async def work(x):
        calls.append(x)
        return 1 / x

    async def main():
        failing = asyncio.create_task(work(0))
        await asyncio.sleep(1)
        assert (await work(1), now()) == (1, 1)
        failing.cancel()
        await asyncio.sleep(1000)

    run_in_virtual_time(main())
    assert calls == [0, 1]


def test_the_timeout_is_for_each_attempt_and_leaves_out_the_queue():
    durations = iter([9, 2, 2, 2, 2])

    @op(timeout=3, limit=1, rate=0.1, retries=1)
    async def work():
        await asyncio.sleep(next(durations))
        return "done"

    async def main():
        return await asyncio.gather(*(work() for _ in range(4)))

    assert run_in_virtual_time(main()) == ["done"] * 4


def test_a_timeout_names_the_op_and_an_ops_own_is_left_alone():
    @op(timeout=3)
    async def slow():
        await asyncio.sleep(4)

    with pytest.raises(aiorun.DeadlineExceededError, match="slow ran past its timeout of 3 s"):
        run_in_virtual_time(slow())
    assert attempt_times(error := TimeoutError("mine"), timeout=3) == [0]
    assert error.__cause__ is None


def test_rate_spaces_calls_and_saves_up_no_burst():
    @op(rate=10)
    async def stamp():
        return now()

    async def main():
        first = await asyncio.gather(*(stamp() for _ in range(3)))
        await asyncio.sleep(9.8)
        return first + await asyncio.gather(*(stamp() for _ in range(3)))

    assert run_in_virtual_time(main()) == pytest.approx([0, 0.1, 0.2, 10, 10.1, 10.2])


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_calls_that_waited_for_the_setup_are_still_spaced(on):
    stamp = op(lambda _: time.monotonic(), on=on, rate=20, setup=lambda: time.sleep(0.2))
    stamps = await asyncio.gather(*(stamp() for _ in range(5)))
    assert max(stamps) - min(stamps) > 0.1  # 0.2, unless the first is held up as it starts


async def test_a_closed_runtime_is_not_retried():
    async with aiorun.Runtime():
        call = asyncio.create_task(op(poll_until_cancelled, retries=1000)())
        await asyncio.sleep(0)
    with pytest.raises(aiorun.FailedPreconditionError):
        await asyncio.wait_for(call, 30)


def test_cancelled_callers_use_up_none_of_the_rate():
    @op(rate=1)
    async def stamp():
        return now()

    async def main():
        tasks = [asyncio.create_task(stamp()) for _ in range(50)]
        await asyncio.sleep(0.5)
        for task in tasks[1:-1]:
            task.cancel()
        return await tasks[-1]

    assert run_in_virtual_time(main()) == pytest.approx(1)


def test_limit_serves_in_order_across_instances():
    crowd, order = Crowd(), []

    class Client:
        @op(limit=3)
        async def get(self, x):
            with crowd:
                order.append(x)
                await asyncio.sleep(1)

    async def main():
        await asyncio.gather(*(Client().get(x) for x in range(12)))
        return now()

    assert run_in_virtual_time(main()) == pytest.approx(4)
    assert (crowd.peak, order) == (3, list(range(12)))


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_waiter_cancelled_as_it_is_served_passes_the_slot_on(cancel_first):
    release = asyncio.Event()

    @op(limit=1)
    async def work():
        await release.wait()
        if cancel_first:
            tasks[1].cancel()
        return "ran"

    async def holder():
        await work()
        tasks[1].cancel()

    tasks = [asyncio.create_task(call) for call in (holder(), work(), work())]
    await asyncio.sleep(0)
    release.set()
    assert await tasks[2] == "ran"
    assert tasks[1].cancelled()


def test_a_slot_comes_back_after_its_loop_has_closed():
    release, crowd = threading.Event(), Crowd()

    @op(limit=1)
    def work():
        with crowd:
            return release.wait()

    async def abandon():
        tasks = [asyncio.create_task(work()) for _ in range(2)]
        await until(lambda: crowd.now)
        return tasks

    asyncio.run(abandon())
    release.set()
    assert asyncio.run(work())
    assert (crowd.entered, crowd.peak) == (2, 1)


def test_a_slot_comes_back_from_a_process_after_its_loop_has_closed():
    work = op(poll_until_cancelled, on="process", limit=1, timeout=0.05)
    for _ in range(2):
        with pytest.raises(aiorun.DeadlineExceededError):
            asyncio.run(work())


def test_a_slot_comes_back_from_a_process_call_that_the_loops_end_cancelled():
    started = aiorun.shared_array(1, bool)

    @op(on="process", limit=1)
    def work(endless):
        started[0] = True
        return poll_until_cancelled() if endless else "done"

    async def leave_one_running():
        task = asyncio.create_task(work(True))
        await until(started.any)
        return task

    assert asyncio.run(leave_one_running()).cancelled()
    assert asyncio.run(asyncio.wait_for(work(False), 10)) == "done"


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_a_timeout_reaches_polling_work(on):
    with pytest.raises(aiorun.DeadlineExceededError):
        await op(poll_until_cancelled, on=on, timeout=0.01)()


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_a_late_result_is_a_timeout(on):
    with pytest.raises(aiorun.DeadlineExceededError):
        await op(time.sleep, on=on, timeout=0.001)(0.1 if on != "process" else 30)


async def test_a_timely_result_survives_a_stalled_loop():
    crowd, release = Crowd(), threading.Event()

    @op(timeout=0.5)
    def work():
        with crowd:
            return release.wait()

    task = asyncio.create_task(work())
    await until(lambda: crowd.now)
    await asyncio.sleep(0)
    release.set()
    time.sleep(0.5)
    assert await task


async def test_an_outer_anyio_cancellation_is_no_timeout_and_is_not_retried():
    crowd = Crowd()

    @op(timeout=30, retries=3)
    def work():
        with crowd:
            poll_until_cancelled()

    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await until(lambda: crowd.now)
        group.cancel_scope.cancel()
    await until(lambda: not crowd.now)
    assert crowd.entered == 1


async def test_the_wait_for_a_thread_is_outside_the_timeout():
    release = threading.Event()
    async with aiorun.Runtime(blocking_threads=1) as runtime:
        blocker = asyncio.create_task(runtime.run_blocking(release.wait))
        await asyncio.sleep(0)
        queued = asyncio.create_task(op(abs, timeout=0.01)(-1))
        done, _ = await asyncio.wait([queued], timeout=0.05)
        release.set()
        await asyncio.gather(blocker, queued, return_exceptions=True)
    assert not done


async def test_a_retry_never_overlaps_the_thread_that_it_abandoned():
    release, crowd, errors = threading.Event(), Crowd(), []

    @op(timeout=0.01, retries=1000, retry_on=lambda error: errors.append(error) or 0)
    def work():
        with crowd:
            return release.wait()

    task = asyncio.create_task(work())
    await until(lambda: errors)
    await asyncio.wait([task], timeout=0.03)
    assert crowd.entered == 1
    release.set()
    assert await task
    assert crowd.peak == 1


async def test_a_retry_never_overlaps_the_process_that_it_abandoned():
    pids = aiorun.shared_array(1, int)

    @op(on="process", timeout=0.3, retries=5, retry_on=lambda error: 0)
    def work():
        if pids[0]:
            return psutil.pid_exists(int(pids[0]))
        pids[0] = os.getpid()
        time.sleep(600)

    assert await work() is False
