"""An error that is not an element's own ends the pass, whatever would skip it."""

import os
import signal
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest

import aiorun
from aiorun import Dataset, FailedPreconditionError, InvalidArgumentError, Runtime

pytestmark = pytest.mark.usefixtures("shared_runtime")

each_way_to_map = pytest.mark.parametrize(
    ("op_options", "map_options"),
    [
        ({}, {}),
        ({"pure": True}, {}),
        ({}, {"concurrency": 2, "ordered": False}),
        ({"timeout": 30}, {}),  # a map awaits an op that has a policy, like any coroutine
        ({"timeout": 30}, {"concurrency": 2}),
    ],
    ids=["ordered", "pure", "unordered", "policy", "overlapping policy"],
)


class Unloadable:
    """Loading it makes this call."""

    def __init__(self, fn=__import__, argument="missing_on_the_worker"):
        self.call = fn, (argument,)

    def __reduce__(self):
        return self.call


def skipping(fn, **options):
    mapped = Dataset.range(50).map(fn, on_error=lambda *_: None, **options)
    return mapped.batch(4).ignore_errors().to_list()


@each_way_to_map
async def test_a_function_that_cannot_be_sent(op_options, map_options):
    with closing(sqlite3.connect(":memory:")) as database:
        fn = aiorun.op(lambda n: database and n, on="process", **op_options)
        with pytest.raises(InvalidArgumentError, match=r"(?s)cannot send.*built at"):
            await skipping(fn, **map_options)


@each_way_to_map
async def test_a_function_that_cannot_be_loaded(op_options, map_options):
    captured = Unloadable()
    with pytest.raises(ModuleNotFoundError, match="missing_on_the_worker"):
        await skipping(aiorun.op(lambda n: captured, on="process", **op_options), **map_options)


@pytest.mark.parametrize(
    ("leave", "error", "message"),
    [
        (os._exit, aiorun.WorkerCrashedError, "code 9 while it loaded"),
        (sys.exit, RuntimeError, r"SystemExit\(9\)"),
    ],
)
async def test_a_function_whose_loading_ends_the_worker(leave, error, message):
    captured = Unloadable(leave, 9)
    with pytest.raises(error, match=message):
        await skipping(lambda n: captured, on="process")


async def test_one_stray_kill_during_a_load_costs_nothing(tmp_path):
    def die_once(mark):
        if not os.path.exists(mark):
            os.mkdir(mark)
            os.kill(os.getpid(), signal.SIGKILL)

    captured = Unloadable(die_once, str(tmp_path / "died"))
    large = Dataset.from_iterable([np.ones(1 << 21)])  # the first worker has used up its stream
    assert await large.map(lambda x: captured or x.sum(), on="process").to_list() == [1 << 21]
    assert (tmp_path / "died").exists()


@each_way_to_map
@pytest.mark.parametrize("on", ["thread", "process"])
async def test_a_setup_that_fails(on, op_options, map_options):
    fn = aiorun.op(lambda model, n: n, setup=lambda: {}["model"], on=on, **op_options)
    with pytest.raises(KeyError, match="model"):
        await skipping(fn, **map_options)


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_a_setup_that_exits(on):
    with pytest.raises(RuntimeError, match="SystemExit"):
        await skipping(aiorun.op(lambda model, n: n, setup=sys.exit, on=on))


@pytest.mark.parametrize("options", [{}, {"timeout": 30}])
async def test_a_setup_that_kills_its_worker(options):
    fn = aiorun.op(lambda model, n: n, setup=lambda: os._exit(9), on="process", **options)
    with pytest.raises(aiorun.WorkerCrashedError, match="during its setup"):
        await skipping(fn)


async def test_a_pool_that_is_closed_or_missing():
    async with Runtime() as runtime:
        runtime.processes.close()
        with pytest.raises(FailedPreconditionError, match="pool is closed"):
            await skipping(abs, on="process")
    with pytest.raises(FailedPreconditionError, match=r"Runtime\(cluster="):
        await skipping(aiorun.op(abs, on="cluster", timeout=30))


async def test_an_element_that_cannot_be_sent_is_still_skipped():
    elements = Dataset.from_iterable([1, Unloadable(), (n for n in ()), 4])
    assert await elements.map(str, pure=True, on="process").ignore_errors().to_list() == ["1", "4"]


async def test_an_element_whose_loading_kills_the_worker_is_still_skipped():
    elements = Dataset.from_iterable([1, Unloadable(os._exit, 9), 3])
    assert await elements.map(str, on="process").ignore_errors().to_list() == ["1", "3"]


async def test_a_restore_goes_on_from_the_element_that_met_it():
    models = {}
    look_up = aiorun.op(lambda model, n: n, setup=lambda: models["late"])

    async def label(n):
        return n if n < 3 else await look_up(n)

    ds = Dataset.range(6).map(label).ignore_errors()
    async with ds.iterator() as it:
        assert [await anext(it) for _ in range(3)] == [0, 1, 2]
        for _ in range(2):
            with pytest.raises(KeyError, match="at element 3"):
                await anext(it)
        models["late"] = "ready"
        await it.restore(await it.save())
        assert [n async for n in it] == [3, 4, 5]
