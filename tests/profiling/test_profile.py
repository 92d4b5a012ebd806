import asyncio
import gc
import os
import threading
import time
import weakref

import numpy as np
import pytest

import aiorun
from aiorun import Dataset, op, profile, tracing
from tests.waiting import burn

pytestmark = pytest.mark.usefixtures("shared_runtime")


def names(p, category):
    return [event.name for event in p.events if event.category == category]


@op(concurrent=True)
async def fetch(x):
    await asyncio.sleep(0)
    return x


async def test_it_records_each_kind_of_work():
    @aiorun.function
    def score(x):
        return np.tanh(fetch(x))

    @aiorun.batched
    def predict(items):
        return items

    with profile() as p:
        async with aiorun.ThreadPool(1) as pool:
            await pool.run(abs, -1)
        await score(np.ones(2))
        await asyncio.gather(predict(1), predict(2))
        await Dataset.range(3).map(fetch).batch(2).to_list()
        await aiorun.parallel_for(2, max, block_size=1)
        await Dataset.from_generator(lambda: "ab").to_list()
    assert set(names(p, "pool")) - {"schedule"} == {"abs", "aiorun-compute", "aiorun-generator"}
    assert "fetch" in names(p, "op")
    assert names(p, "function") == ["score"]
    assert len(names(p, "node")) == 2
    assert names(p, "batch") == ["predict"]
    assert set(names(p, "stage")) == {"map(fetch)"}
    assert "batch(2)" in names(p, "pull")
    assert names(p, "parallel_for") == ["max", "max"]


async def test_nothing_is_recorded_outside_the_block_even_after_an_error():
    await fetch(0)
    with pytest.raises(KeyError), profile() as p:
        await fetch(1)
        raise KeyError
    await fetch(2)
    assert names(p, "op") == ["fetch"]
    assert tracing.listeners == tracing.detailed == []


async def test_profiles_may_overlap():
    with profile() as outer:
        await fetch(0)
        with profile() as inner:
            await fetch(1)
        await fetch(2)
    assert (len(names(outer, "op")), len(names(inner, "op"))) == (3, 1)


@op(on="process")
def in_a_worker(fail=False):
    from aiorun import tracing

    with aiorun.ThreadPool(1) as pool:
        pool.submit(abs, -1)
    if fail:
        raise KeyError(os.getpid())
    return os.getpid(), len(tracing.listeners)


async def test_a_workers_events_come_back_on_the_same_clock():
    with profile() as p:
        worker, _ = await in_a_worker()
    there = {e.category: e for e in p.events if e.process == worker != os.getpid()}
    assert there.keys() == {"load", "process", "pool"}
    (trip,) = [event for event in p.events if event.category == "op"]
    call, task = there["process"], there["pool"]
    assert (call.name, task.name) == ("in_a_worker", "abs")
    assert trip.start <= call.start <= task.start <= task.end <= call.end <= trip.end


async def test_a_failed_call_in_a_worker_is_recorded_once_and_keeps_its_error():
    with profile() as p:
        for _ in range(3):
            with pytest.raises(KeyError):
                await in_a_worker(fail=True)
    assert names(p, "process") == ["in_a_worker"] * 3


async def test_a_worker_records_only_while_a_profile_is_open():
    with profile():
        assert (await in_a_worker())[1] == 1
    with tracing.listen(lambda event: None, in_detail=False):
        assert (await in_a_worker())[1] == 0
    assert (await in_a_worker())[1] == 0


def test_a_long_run_keeps_its_latest_events():
    with profile(max_events=10) as p:
        for number in range(1000):
            tracing.emit("op", str(number), device="loop")
    assert names(p, "op") == [str(number) for number in range(990, 1000)]
    assert p.dropped == 990


async def test_a_profile_keeps_no_data_alive():
    class Payload:
        pass

    payload = Payload()
    alive = weakref.ref(payload)
    with profile() as p:
        await Dataset.from_iterable([payload]).map(fetch).to_list()
        await aiorun.function(lambda x: fetch(x))(payload)
    del payload
    await asyncio.sleep(0)
    gc.collect()
    assert names(p, "node") and names(p, "stage")
    assert alive() is None


async def test_a_blocked_loop_is_the_bottleneck_even_if_it_gets_no_further_turn():
    with profile() as p:
        time.sleep(0.1)
    assert p.bottleneck().startswith("The event loop is the limit")


@pytest.fixture
def warm():
    """On a loaded machine, the imports of a first pass could outlast the work under test."""
    list(Dataset.from_generator(lambda: "ab").map(str, concurrency=2).batch(2))


def slowly(x):
    time.sleep(0.03)
    return x


def slow_source():
    yield from map(slowly, range(4))


@pytest.mark.parametrize(
    ("dataset", "consume", "culprit"),
    [
        (Dataset.range(4).map(slowly).map(str).prefetch(2), str, "map(slowly)"),
        (Dataset.from_generator(slow_source).map(str, concurrency=2), str, "from_generator"),
        (Dataset.range(8).batch(2, collate=slowly), str, "collate(slowly)"),
        (Dataset.range(4), slowly, "the consumer"),
    ],
)
def test_it_names_a_pipelines_slow_step_as_its_stats_do(warm, dataset, consume, culprit):
    with profile() as p, dataset.iterator() as iterator:
        for element in iterator:
            consume(element)
    assert culprit in p.bottleneck().partition(" is limited by ")[2]
    stage = iterator.stats().bottleneck
    assert culprit in (stage.name if stage else "the consumer")


def test_a_consumer_that_leaves_early_is_timed_until_it_does(warm):
    with profile() as p, Dataset.range(100).iterator() as iterator:
        next(iterator)
        time.sleep(0.1)
    assert "limited by the consumer" in p.bottleneck()


def test_it_can_be_saved_while_other_threads_emit(tmp_path):
    stop = threading.Event()

    def emit():
        while not stop.is_set():
            tracing.emit("op", "busy", device="thread")
            burn(1e-5)

    emitter = threading.Thread(target=emit)
    with profile(max_events=200) as p:
        tracing.emit("op", "busy", device="thread")
        emitter.start()
        try:
            for _ in range(5):
                p.save(tmp_path / "p.html")
        finally:
            stop.set()
            emitter.join()
    assert "busy" in (tmp_path / "p.html").read_text(encoding="utf-8")


def test_misuse_is_refused_with_the_cure(tmp_path):
    with pytest.raises(aiorun.InvalidArgumentError, match="max_events"):
        profile(max_events=0)
    p = profile()
    with pytest.raises(aiorun.FailedPreconditionError, match="with aiorun"):
        p.save(tmp_path / "p.html")
    with p:
        pass
    with pytest.raises(aiorun.FailedPreconditionError, match="again"), p:
        pass
    with pytest.raises(aiorun.InvalidArgumentError, match=r"\.html"):
        p.save(tmp_path / "p.txt")
    assert list(tmp_path.iterdir()) == []
