"""`explain()`, `stats()`, and each of the optimizer's passes as they show it."""

import asyncio
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import aiorun
from aiorun import AUTO, Dataset, OptimizerConfig, Runtime
from aiorun.optimizer import registry
from tests.data.helpers import outcomes, read
from tests.waiting import burn, until

LOG = []
WEIGHTS = np.ones(3)


def double(x):
    return 2 * x


def odd(x):
    return x % 2


def logged(x):
    LOG.append(x)
    return x


def weighted(x):
    return x * WEIGHTS


async def fetch(x):
    return x


def numbers():
    yield from range(10)


def one_line(dataset):
    return " ".join(dataset.explain().split())


def test_explain_shows_the_optimised_plan():
    plan = Dataset.range(9).map(double).filter(odd).batch(4).explain()
    assert plan.splitlines() == [
        "range(0, 9)",
        "map(double) + filter(odd): in parallel, on threads or in processes, "
        "vectorised where the data allow, stacked for the batch",
        "batch(4)",
        "prefetch (added)",
    ]
    assert repr(plan) == plan


def test_explain_shows_each_input_of_a_step_that_has_several():
    plan = Dataset.zip(Dataset.range(2).map(fetch, 3), Dataset.range(4)).explain()
    assert plan.splitlines()[:3] == [
        "- range(0, 2)",
        "  map(fetch): up to 3 at once, on the loop",
        "- range(0, 4)",
    ]


TEN, LAZY = Dataset.range(10), Dataset.from_generator(numbers)


@pytest.mark.parametrize(
    ("held", "why", "cure", "cured"),
    [
        (TEN.map(logged), "`LOG`", "concurrency=AUTO", TEN.map(logged, AUTO)),
        (TEN.map(logged), "not proven pure", "pure=True", TEN.map(logged, pure=True)),
        (TEN.map(fetch), "coroutine", "concurrency=AUTO", TEN.map(fetch, AUTO)),
        (TEN.map(weighted), "reads `WEIGHTS`", "pure=True", TEN.map(weighted, pure=True)),
        (TEN.map(double, on="loop"), "on the loop", 'Drop on="loop"', TEN.map(double)),
        (LAZY.map(double), "only on demand", ".prefetch() above", LAZY.prefetch().map(double)),
        (LAZY, "only on demand", ".prefetch() below", LAZY.batch(2).prefetch()),
        (TEN.interleave(range), "in turn", "AUTO", TEN.interleave(range, concurrency=AUTO)),
        (TEN.unique(logged), "`LOG`", "into a map", TEN.map(logged, AUTO).unique()),
    ],
)
def test_explain_says_what_holds_a_step_back_and_its_cure_works(held, why, cure, cured):
    assert why in one_line(held) and cure in one_line(held)
    assert "\n    " not in cured.explain()


def test_explain_runs_none_of_the_users_code_and_takes_no_epoch():
    calls = []
    dataset = Dataset.range(50).shuffle(seed=1).map(lambda x: calls.append(x) or x)
    dataset.explain()
    assert not calls
    assert list(dataset) == list(Dataset.range(50).shuffle(seed=1))


@pytest.mark.parametrize(
    ("name", "dataset", "effect"),
    [
        ("noop_elimination", TEN.map(lambda x: x).repeat(1).prefetch(0), None),
        ("map_parallelization", TEN.map(double), "in parallel"),
        ("map_and_filter_fusion", TEN.map(double).filter(odd), "map(double) + filter(odd)"),
        ("map_vectorization", Dataset.from_arrays(np.arange(99)).map(odd), "vectorised"),
        ("map_and_batch_fusion", TEN.map(double).batch(3), "stacked for the batch"),
        ("inject_prefetch", TEN.batch(3), "prefetch (added)"),
    ],
)
async def test_each_pass_is_reported_changes_no_result_and_can_be_disabled(name, dataset, effect):
    alone = await aiorun.optimize(dataset, OptimizerConfig(passes=[name]))
    assert (alone.report[0].name, alone.report[0].changed) == (name, True)
    with_it, expected = dataset.explain(), await outcomes(dataset)
    async with Runtime(optimizer=OptimizerConfig(disable=[name])):
        without = dataset.explain()
        assert await outcomes(dataset) == expected == await outcomes(alone.graph)
    if effect is None:
        assert with_it == "range(0, 10)" != without
    else:
        assert effect in with_it and effect not in without


async def test_no_pass_touches_an_ordered_function():
    optimized = (await aiorun.optimize(TEN.map(logged).map(logged))).graph
    steps = [line for line in optimized.explain().splitlines() if not line.startswith(" ")]
    assert steps == ["range(0, 10)", *["map(logged): one call at a time, on threads"] * 2]


@pytest.fixture
def own_passes(monkeypatch):
    monkeypatch.setitem(registry._passes, "dataset", dict(registry._passes["dataset"]))


async def test_a_users_pass_rewrites_what_runs(own_passes):
    @aiorun.register_pass("be_polite", kind="dataset")
    def be_polite(dataset):
        def rewrite(step):
            too_many = getattr(step, "concurrency", None) == 100
            return replace(step, concurrency=2) if too_many else step

        return dataset.rewritten(rewrite)

    dataset = TEN.map(fetch, 100)
    assert "up to 2 at once" in dataset.explain()
    assert "be_polite: 2 -> 2 nodes" in str((await aiorun.optimize(dataset)).report)
    async with dataset.iterator() as it:
        assert await read(it) == list(range(10))
        assert it.stats().stages[1].concurrency == 2


async def test_a_pass_that_runs_out_of_time_leaves_the_pipeline_as_written(own_passes, caplog):
    @aiorun.register_pass("endless", kind="dataset")
    def endless(dataset):
        while True:
            aiorun.check_cancelled()

    dataset = TEN.map(double)
    async with Runtime(optimizer=OptimizerConfig(timeout=0.02)):
        assert dataset.explain().startswith("(as written, since")
        assert await dataset.to_list() == list(range(0, 20, 2))
    assert "running a dataset as written" in caplog.text


async def test_stats_count_each_stage_and_outlast_the_iterator():
    dataset = Dataset.range(100).map(lambda x: 1 // (x % 10), on="thread").ignore_errors().batch(9)
    async with dataset.iterator() as it:
        assert it.stats().stages == () and "yet" in str(it.stats())
        await read(it)
    stats = it.stats()
    assert [(each.name, each.elements, each.errors, each.placement) for each in stats.stages] == [
        ("range(0, 100)", 100, 0, None),
        ("map(<lambda>)", 100, 10, "thread"),
        ("ignore_errors(Exception)", 90, 10, None),
        ("batch(9)", 10, 0, None),
        ("prefetch (added)", 10, 0, None),
    ]
    heading, *rows, advice = str(stats).splitlines()
    assert heading.split()[:4] == ["stage", "elements", "busy", "waiting"]
    assert len(rows) == 5 and advice == stats.advice


@pytest.mark.parametrize(
    ("build", "name", "cure"),
    [
        (lambda stuck: TEN.map(stuck).map(double), "map(stuck)", "concurrency=AUTO"),
        (lambda stuck: TEN.map(stuck).map(fetch, 4).batch(2), "map(stuck)", "concurrency=AUTO"),
        (lambda stuck: TEN.map(double).map(stuck, 1).prefetch(), "map(stuck)", "raise concurrency"),
        (lambda stuck: Dataset.from_iterable(map(stuck, "a")).batch(2), "from_iter", "prefetch"),
    ],
)
async def test_stats_name_the_stage_that_a_waiting_consumer_waits_for(build, name, cure):
    entered, release = threading.Event(), threading.Event()

    def stuck(x):
        entered.set()
        release.wait(30)
        return 1

    async with build(stuck).iterator() as it:
        reading = asyncio.create_task(read(it))
        await until(entered.is_set)
        try:
            await until(lambda: (found := it.stats().bottleneck) and found.name.startswith(name))
            assert cure in it.stats().advice
        finally:
            release.set()
        await reading


async def wait(x):
    return await asyncio.sleep(0.03, x)  # long enough to leave a slow loop mostly idle


async def compute(x):
    burn(0.002)


async def refuse_once(refused):
    if refused.pop():
        raise ConnectionError


@pytest.mark.parametrize(
    ("dataset", "cure"),
    [
        (Dataset.counter().map(aiorun.op(wait, rate=100), AUTO), "rate=100"),
        (Dataset.counter().map(aiorun.op(wait, limit=3), AUTO), "limit=3"),
        (Dataset.counter().map(aiorun.batched(wait, max_size=2)), "batched(max_size="),
        (Dataset.counter().map(compute, AUTO), "from `async def` to a `def`"),
        (Dataset.counter().flat_map(lambda _: TEN.map(wait)), "interleave(concurrency=AUTO)"),
    ],
)
async def test_stats_name_what_limits_a_coroutine(dataset, cure):
    async with dataset.iterator() as it:
        for _ in range(200):
            await read(it, 6)
            if cure in (advice := it.stats().advice):
                break
    assert cure in advice


async def test_stats_count_an_ops_retries():
    flaky = aiorun.op(refuse_once, retries=1, retry_on=lambda error: 0.01)
    async with TEN.map(lambda _: [False, True]).map(flaky, 2).iterator() as it:
        await read(it)
    assert [each.retries for each in it.stats().stages if "refuse" in each.name] == [10]
    assert "(10 retries)" in str(it.stats()) and "retried 10 times" in it.stats().advice


async def test_stats_say_so_when_the_consumer_is_the_bottleneck():
    async with Dataset.counter().map(logged).iterator() as it:
        await anext(it)
        pause = 0.005
        while it.stats().bottleneck is not None:
            time.sleep(pause := 2 * pause)  # on a busy machine, each read is slow too
            await anext(it)
        assert "the code that reads it" in it.stats().advice
