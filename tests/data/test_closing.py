"""However an iterator is left, its sources close and nothing stays behind."""

import asyncio
import gc
import subprocess
import sys
import threading

import anyio
import psutil
import pytest

from aiorun import (
    Dataset,
    FailedPreconditionError,
    Runtime,
)
from tests.data.gated import Gated, endless
from tests.data.helpers import read
from tests.waiting import until


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


async def test_closing_wakes_those_who_wait_and_keeps_the_position():
    source = Gated()
    source.allow(1)
    it = source.dataset.iterator()
    await it.get_next()
    source.asked.clear()
    calls = asyncio.gather(it.get_next(), asyncio.to_thread(next, it), return_exceptions=True)
    await source.asked.wait()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await it.aclose()
    assert source.closed.is_set()
    assert [str(error) for error in await calls] == ["this iterator is closed"] * 2
    await it.aclose()
    source.allow(2)
    async with source.dataset.iterator(state=await it.save()) as resumed:
        assert await resumed.get_next() == 1


async def test_closing_the_runtime_closes_its_iterators():
    closed = threading.Event()
    async with Runtime():
        it = endless(closed).prefetch(2).iterator()
        await it.get_next()
    assert closed.is_set()
    with pytest.raises(FailedPreconditionError, match="closed"):
        await it.get_next()


async def test_an_error_in_closing_is_raised_or_else_logged(caplog):
    def numbers():
        try:
            yield 0
        finally:
            raise KeyError("in closing")

    with pytest.raises(KeyError):
        async with Dataset.from_generator(numbers).iterator() as it:
            await it.get_next()
    async with Dataset.from_generator(numbers).iterator() as it:
        await it.get_next()
        await it.initialize(Dataset.range(1))
        assert await read(it) == [0]
    assert "in closing" in caplog.text


@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.parametrize("leave", ["break", "error", "cancel"])
async def test_leaving_async_for_closes_the_source_with_no_collection(no_gc, leave, ahead):
    closed = threading.Event()

    async def consume():
        async for x in endless(closed).map(lambda x: 1 // (3 - x)).prefetch(ahead):
            if x and leave == "break":
                break
            if x and leave == "cancel":
                asyncio.current_task().cancel()
                await asyncio.sleep(0)

    kept = await asyncio.gather(consume(), return_exceptions=True)
    await until(closed.is_set)
    expected = {"break": type(None), "error": ZeroDivisionError, "cancel": asyncio.CancelledError}
    assert type(kept[0]) is expected[leave]


def test_an_error_that_leaves_a_for_loop_closes_the_source(no_gc):
    closed = threading.Event()
    with pytest.raises(ZeroDivisionError):
        for _ in endless(closed).map(lambda x: 1 // (3 - x)):
            pass
    assert closed.is_set()


async def test_an_iterator_may_start_in_one_task_go_on_in_another_and_be_dropped_in_a_third(no_gc):
    source, holder = Gated(), []
    source.allow(9)

    async def start():
        holder.append(source.dataset.prefetch(2).iterator())
        return await holder[0].get_next()

    async def drop():
        holder.clear()

    assert await asyncio.create_task(start()) == 0
    assert await asyncio.create_task(holder[0].get_next()) == 1
    await asyncio.create_task(drop())
    await until(lambda: source.closed.is_set() and len(asyncio.all_tasks()) == 1)
    assert not asyncio.current_task().cancelling()


def test_a_script_that_fails_with_a_live_iterator_exits_with_one_traceback():
    script = """if True:
        import asyncio, os, aiorun
        pids = aiorun.Dataset.counter().map(lambda _: os.getpid(), 2, on="process").prefetch(8)
        async def main():
            global kept
            kept = pids.iterator()
            print(await kept.get_next())
            raise KeyError("mine")
        asyncio.run(main())"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("Traceback")) == (1, 1)
    assert ended.stderr.endswith("KeyError: 'mine'\n")
    assert not psutil.pid_exists(int(ended.stdout))
