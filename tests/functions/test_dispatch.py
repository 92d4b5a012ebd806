"""The CPU budget and `on="auto"`, with real threads and processes."""

import asyncio
import logging
import os
import threading

import pytest

import aiorun
from aiorun import op, tracing
from aiorun.functions.usage import Usage
from aiorun.parallel.meter import Sample
from aiorun.parallel.placement import Placement, Workload
from tests.waiting import Crowd, burn, until

GIL_BOUND = Sample(wall=1.0, cpu=0.5, process_cores=1.0, overlap=2, offered=2)
USES_BLAS = Sample(wall=1.0, cpu=1.0, process_cores=2.0, helper_cores=1.0)


@pytest.fixture(scope="module")
def two_cores(shared_runtime):
    runtime = aiorun.Runtime(inter_op_threads=2, intra_op_threads=2, processes=2)
    yield runtime
    asyncio.run(runtime.aclose())


@pytest.fixture
def measured(two_cores, monkeypatch):
    """Give ops chosen measurements, since real ones depend on what else the machine is doing."""
    record = Placement.record
    monkeypatch.setattr(Placement, "record", lambda self, sample: None)

    def measured(an_op, sample):
        usage = two_cores.state_of(an_op._dispatcher, Usage)
        for _ in range(5):
            record(usage.placement, sample)
        return usage

    with two_cores.activate():
        yield measured


async def device_of(an_op, *args):
    events = []
    with tracing.listen(events.append):
        await an_op(*args)
    return [event.details["device"] for event in events if event.category == "op"][-1]


async def settle(usage, an_op, *args):
    """Call the op, and wait until the move that this begins has been made or given up."""
    await an_op(*args)
    runtime = aiorun.current_runtime()
    await until(
        lambda: (
            usage.placement.device == "thread" or (usage.move_ready and runtime.processes_are_warm)
        )
    )


def squares(n):
    return sum(i * i for i in range(n))


async def test_ops_that_compute_share_the_cpu_budget(measured):
    crowd = Crowd()

    def work():
        with crowd:
            burn(0.008)

    ops = [op(work, on="thread"), op(work, on="thread")]
    for each in ops:
        measured(each, GIL_BOUND)
    await asyncio.gather(*(each() for each in ops * 8))
    assert crowd.peak <= 2


async def test_a_call_that_uses_every_core_runs_alone(measured):
    crowd = Crowd()

    @op
    def work():
        with crowd:
            burn(0.008)

    measured(work, USES_BLAS)
    await asyncio.gather(*(work() for _ in range(8)))
    assert crowd.peak == 1


@pytest.mark.parametrize("sample", [None, GIL_BOUND])
async def test_calls_that_wait_for_each_other_all_get_threads(measured, sample):
    meet = op(threading.Barrier(4, timeout=30).wait, on="thread")
    if sample:
        measured(meet, sample)
    assert sorted(await asyncio.gather(*(meet() for _ in range(4)))) == [0, 1, 2, 3]


async def test_a_new_op_does_not_queue_behind_ops_that_compute(measured):
    stop, crowd = threading.Event(), Crowd()

    @op(on="thread")
    def spin():
        with crowd:
            while not stop.is_set():
                pass

    measured(spin, GIL_BOUND)
    spinning = asyncio.gather(spin(), spin(), spin())
    await until(lambda: crowd.now >= 2)
    await op(stop.set)()
    await spinning


async def test_real_measurements_tell_computing_from_waiting(two_cores):
    computes, waits = op(burn), op(threading.Event().wait)
    with two_cores.activate():
        for _ in range(5):
            await computes(0.005)
            await waits(0.01)
    verdicts = [two_cores.state_of(each._dispatcher, Usage) for each in (computes, waits)]
    assert [usage.placement.workload for usage in verdicts] == [Workload.COMPUTES, Workload.WAITS]


async def test_declared_pure_work_moves(measured):
    @op(pure=True)
    def where():
        return os.getpid()

    await settle(measured(where, GIL_BOUND), where)
    assert await where() != os.getpid()


async def test_calls_that_queue_for_a_thread_move_too(measured, two_cores):
    stop, crowd = threading.Event(), Crowd()

    @op(on="thread")
    def spin():
        with crowd:
            while not stop.is_set():
                pass

    where = op(os.getpid, pure=True)
    measured(spin, GIL_BOUND)
    usage = measured(where, GIL_BOUND)
    spinning = asyncio.gather(spin(), spin())
    await until(lambda: crowd.now == 2)
    queued = asyncio.gather(*(where() for _ in range(5)))
    await until(lambda: usage.move_ready and two_cores.processes_are_warm)
    stop.set()
    await spinning
    assert os.getpid() not in await queued


async def test_proven_work_moves_only_with_plain_arguments(measured):
    class Count(int):
        pass

    total = op(squares)
    await settle(measured(total, GIL_BOUND), total, 3)
    assert await device_of(total, 3) == "process"
    assert await total(n=3) == 5
    assert await device_of(total, Count(3)) == "thread"


async def test_a_proof_does_not_outlast_its_captures(measured):
    step, seen = abs, []

    @op
    def apply(x):
        return step(x)

    await settle(measured(apply, GIL_BOUND), apply, 1)
    assert await device_of(apply, 1) == "process"
    step = seen.append
    await apply(2)
    assert seen == [2]


async def test_a_change_to_an_argument_is_never_lost(measured):
    @op
    def grow(items):
        items += type(items)([1])

    await settle(measured(grow, GIL_BOUND), grow, ())
    await grow(items := [])
    assert items == [1]


async def test_work_that_may_not_move_stays_and_says_why(measured):
    table, lock = {"k": 1}, threading.Lock()
    for an_op, reason in [
        (op(lambda: os.getpid()), "not declared pure"),
        (op(lambda: table["k"]), "table"),
        (op(lambda: lock.locked(), pure=True), "lock"),
    ]:
        usage = measured(an_op, GIL_BOUND)
        await settle(usage, an_op)
        assert await device_of(an_op) == "thread"
        assert reason in usage.placement.reason


async def test_a_move_changes_no_result_and_no_error(measured):
    @op(pure=True, timeout=30, limit=1)
    def apply(fn):
        return fn()

    usage = measured(apply, GIL_BOUND)
    await settle(usage, apply, int)
    with pytest.raises(ZeroDivisionError):
        await apply(lambda: 1 / 0)
    assert await device_of(apply, int) == "process"
    assert not (await apply(lambda: threading.Lock())).locked()
    assert await device_of(apply, int) == "thread"


async def test_placement_is_logged_once(caplog, capsys):
    negate = op(lambda x: -x, on="loop")
    message = "op <lambda> runs on='loop': it asks for it"
    async with aiorun.Runtime(log_placement=True):
        await negate(await negate(1))
    assert capsys.readouterr().err == f"aiorun: {message}\n"
    with caplog.at_level(logging.INFO, "aiorun"):
        async with aiorun.Runtime(log_placement=True):
            await negate(1)
    assert caplog.messages == [message]
