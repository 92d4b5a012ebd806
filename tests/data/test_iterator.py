"""Iterators as resources: sharing, binding and handles."""

import asyncio
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import aiorun
from aiorun import (
    DataLossError,
    Dataset,
    FailedPreconditionError,
    InvalidArgumentError,
    Iterator,
    NotFoundError,
    OutOfRangeError,
    Runtime,
)
from aiorun.data import codec
from tests.data.gated import Gated, endless
from tests.data.helpers import outcomes, read
from tests.waiting import until

SHARED = {
    "range": lambda: Dataset.range(600),
    "pure": lambda: Dataset.range(-1, 599).map(lambda x: x + 1),
    "generator": lambda: Dataset.from_generator(lambda: (x for x in range(600))),
    "async": lambda: Dataset.range(600).map(lambda x: asyncio.sleep(0, x), 4),
}


@pytest.mark.parametrize("kind", SHARED)
async def test_tasks_and_threads_each_get_their_own_elements(kind):
    async with SHARED[kind]().iterator() as it:
        threads = [asyncio.to_thread(list, it) for _ in range(3)]
        other_loop = asyncio.to_thread(lambda: asyncio.run(read(it)))
        parts = [await read(it, 1)]
        parts += await asyncio.gather(*threads, other_loop, read(it), read(it))
    assert sorted(itertools.chain(*parts)) == list(range(600))
    assert all(part == sorted(part) for part in parts)


@pytest.mark.parametrize("kind", SHARED)
def test_threads_share_an_iterator_with_no_loop_in_sight(kind):
    with SHARED[kind]().iterator() as it, ThreadPoolExecutor(4) as pool:
        assert sorted(itertools.chain(*pool.map(list, [it] * 4))) == list(range(600))


async def test_the_end_is_reported_again_and_again():
    it = Dataset.range(1).iterator()
    assert await it.get_next() == 0
    for _ in range(2):
        with pytest.raises(OutOfRangeError):
            await it.get_next()
    assert next(it, "end") == "end"


async def test_next_on_a_loop_gives_what_is_ready_and_refuses_to_wait():
    async with Dataset.range(5).iterator() as it:
        assert [await it.get_next(), next(it)] == [0, 1]
    source = Gated()
    async with source.dataset.iterator() as it:
        for expected in range(2):
            with pytest.raises(FailedPreconditionError, match="block the event loop"):
                next(it)
            source.allow(1)
            assert await it.get_next() == expected


async def test_a_call_that_is_cancelled_or_times_out_loses_nothing():
    source = Gated()
    async with source.dataset.iterator() as it:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.get_next(), 0.001)
        with anyio.move_on_after(0.001):
            await it.get_next()
        seen = []
        for turns in range(40):  # cancel at each step of an element's way to its caller
            call = asyncio.create_task(it.get_next())
            source.allow(1)
            for _ in range(turns % 10):
                await asyncio.sleep(0)
            seen.append(await it.get_next() if call.cancel() else call.result())
        assert seen == list(range(40))


async def test_ten_thousand_waiting_calls_leave_the_pools_free():
    release = asyncio.Event()

    async def late(_):
        await release.wait()
        return range(10_000)

    async with Runtime(blocking_threads=1), Dataset.range(1).flat_map(late).iterator() as it:
        calls = [asyncio.create_task(it.get_next()) for _ in range(10_000)]
        assert await aiorun.op(on="thread")(lambda: "free")() == "free"
        release.set()
        assert sorted(await asyncio.gather(*calls)) == list(range(10_000))


@pytest.mark.parametrize("first", ["blocking", "awaiting"])
async def test_a_generator_keeps_its_thread_however_it_is_read(first):
    threads = []

    def numbers():
        try:
            while True:
                yield threads.append(threading.get_ident())
        finally:
            threads.append(threading.get_ident())

    it = Dataset.from_generator(numbers).iterator()
    calls = [lambda: asyncio.to_thread(next, it), it.get_next]
    for call in (calls if first == "blocking" else calls[::-1]) * 2:
        await call()
    await asyncio.to_thread(it.close)
    assert threads == threads[:1] * 5


def test_a_for_loop_closes_a_prefetched_generator_on_its_own_thread():
    threads = set()

    def numbers():
        try:
            while True:
                yield threads.add(threading.get_ident())
        finally:
            threads.add(threading.get_ident())

    next(iter(Dataset.from_generator(numbers).prefetch(1)))
    assert len(threads) == 1


def test_an_iterator_whose_loop_has_stopped_says_so():
    with asyncio.Runner() as runner:
        it = Dataset.from_generator(itertools.count, replay=True).iterator()
        assert runner.run(it.get_next()) == 0
        with pytest.raises(FailedPreconditionError, match="loop is not running"):
            next(it)
        assert runner.run(it.get_next()) == 1
        runner.run(it.aclose())


def test_ctrl_c_leaves_a_position_to_go_on_from():
    interrupts = [KeyboardInterrupt()]

    def work(x):
        if x == 2 and interrupts:
            raise interrupts.pop()
        return x

    with Dataset.range(4).map(work).iterator() as it:
        with pytest.raises(KeyboardInterrupt):
            list(it)
        with pytest.raises(FailedPreconditionError, match="interrupted"):
            next(it)
        it.load_state_dict(it.state_dict())
        assert list(it) == [2, 3]


async def test_an_iterator_starts_uninitialised_and_can_be_bound_again():
    it, closed = Iterator(), threading.Event()
    for call in it.get_next, it.save, lambda: it.restore(b""), lambda: next(it):
        with pytest.raises(FailedPreconditionError, match="initialize"):
            await call()
    await it.initialize(endless(closed))
    assert await read(it, 2) == [0, 1]
    with pytest.raises(TypeError, match="needs a Dataset"):
        await it.initialize([1])
    with pytest.raises(DataLossError):
        await it.initialize(Dataset.range(3), state=b"junk")
    with pytest.raises(InvalidArgumentError, match="not both"):
        await it.initialize(Dataset.range(3), state=b"junk", epoch=1)
    assert await read(it, 1) == [2]
    await it.initialize(Dataset.range(7, 9))
    assert closed.is_set()
    assert await read(it) == [7, 8]
    await it.aclose()
    with pytest.raises(FailedPreconditionError, match="closed"):
        await it.initialize(Dataset.range(3))


async def test_waiting_calls_move_to_the_new_dataset():
    source = Gated()
    async with source.dataset.iterator() as it:
        calls = [asyncio.create_task(it.get_next()), asyncio.create_task(it.get_next())]
        await source.asked.wait()
        calls.append(asyncio.create_task(asyncio.to_thread(next, it)))
        await it.initialize(Dataset.range(7, 10))
        assert sorted(await asyncio.gather(*calls)) == [7, 8, 9]


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("error", [None, KeyError("no data")])
async def test_a_factory_runs_once_for_all_its_callers(kind, error):
    threads, release = [], threading.Event()

    def blocking():
        threads.append(threading.get_ident())
        release.wait(30)
        if error:
            raise error
        return Dataset.range(6)

    async def awaiting():
        return await asyncio.to_thread(blocking)

    async with Iterator.one_shot(blocking if kind == "sync" else awaiting) as it:
        first, *calls = [asyncio.create_task(it.get_next()) for _ in range(5)]
        await until(lambda: threads)
        first.cancel()
        with pytest.raises(FailedPreconditionError, match="block the event loop"):
            next(it)
        calls.append(asyncio.to_thread(next, it))
        release.set()
        results = await asyncio.gather(*calls, return_exceptions=True)
        results += await asyncio.gather(it.get_next(), return_exceptions=True)
    assert results == [error] * 6 if error else sorted(results) == list(range(6))
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_a_factory_serves_blocking_callers_and_must_give_a_dataset():
    with Iterator.one_shot(lambda: Dataset.range(3)) as it:
        assert list(it) == [0, 1, 2]
    with pytest.raises(TypeError, match="needs a Dataset, not list"):
        next(Iterator.one_shot(list))
    with pytest.raises(RuntimeError, match="SystemExit"):
        next(Iterator.one_shot(sys.exit))
    with pytest.raises(TypeError, match="must be a function"):
        Iterator.one_shot(Dataset.range(3))


@pytest.mark.parametrize("action", ["close", "initialize"])
async def test_a_factory_that_is_no_longer_wanted_is_cancelled(action):
    source = Gated()
    it = Iterator.one_shot(lambda: anext(source.numbers()))
    call = asyncio.create_task(it.get_next())
    await source.asked.wait()
    if action == "close":
        await it.aclose()
        with pytest.raises(FailedPreconditionError, match="closed"):
            await call
    else:
        await it.initialize(Dataset.range(7, 8))
        assert await call == 7
    assert source.closed.is_set()


async def test_a_handle_names_one_stream_in_one_runtime_until_it_closes():
    handle = Dataset.range(5).iterator().handle()
    gc.collect()
    assert [await Iterator.from_handle(handle).get_next() for _ in range(2)] == [0, 1]
    assert Iterator.from_handle(handle).handle() == handle != Iterator().handle()
    async with Runtime():
        with pytest.raises(NotFoundError, match="another runtime"):
            Iterator.from_handle(handle)
    for malformed in "", handle + "\n", handle.encode(), None:
        with pytest.raises(InvalidArgumentError, match="not a handle"):
            Iterator.from_handle(malformed)
    it = Iterator.from_handle(handle)
    await it.aclose()
    with pytest.raises(NotFoundError, match="closed"):
        Iterator.from_handle(handle)
    with pytest.raises(FailedPreconditionError, match="closed"):
        it.handle()


async def test_get_next_and_single_are_ordered_ops_in_a_function():
    @aiorun.function
    def step(it, dataset):
        it.get_next()  # unused, and still taken
        return it.get_next() * 10 + it.get_next() + dataset.single()

    async with Dataset.range(7).iterator() as it:
        assert [await step(it, Dataset.range(100, 101)) for _ in range(2)] == [112, 145]
        with pytest.raises(OutOfRangeError):
            await step(it, Dataset.range(1))


async def test_an_iterator_is_a_source_that_can_be_saved():
    def make():
        return Dataset.from_iterable(Dataset.range(6).iterator()).batch(2)

    async with make().iterator() as it:
        await it.get_next()
        assert await outcomes(make(), state=await it.save()) == [[2, 3], [4, 5]]


async def test_a_large_state_is_decoded_off_the_loop(monkeypatch):
    dataset = Dataset.from_generator(lambda: iter(range(3000)), replay=True).shuffle(2000, seed=0)
    async with dataset.iterator() as it:
        await it.get_next()
        state, second = await it.save(), await it.get_next()
    threads, decode = [], codec.decode
    monkeypatch.setattr(
        codec, "decode", lambda data: threads.append(threading.get_ident()) or decode(data)
    )
    it = dataset.iterator(state=state)
    assert await it.get_next() == second
    await it.aclose()
    await (unused := dataset.iterator(state=state)).aclose()
    assert await unused.save() == state
    with pytest.raises(FailedPreconditionError, match="closed"):
        await unused.get_next()
    with pytest.raises(DataLossError):
        async with dataset.iterator(state=state[:-1]):
            pass
    assert len(threads) == 3 and threading.get_ident() not in threads


async def test_async_for_copies_no_state_since_nobody_can_save_it():
    copies = []

    class Seen(list):
        def __deepcopy__(self, memo):
            copies.append(len(self))
            return Seen(self)

    def note(seen, x):
        seen.append(x)
        return seen, len(seen)

    assert [x async for x in Dataset.range(5).scan(note, Seen()).prefetch()] == [1, 2, 3, 4, 5]
    assert copies == [0]  # of the initial state, which the function changes
    assert await Dataset.from_iterable(aiter(Dataset.range(2))).to_list() == [0, 1]


async def test_an_iterator_that_cannot_be_saved_is_still_a_source():
    inner = Dataset.from_iterable(iter(range(5))).iterator()
    async with inner, Dataset.from_iterable(inner).batch(2).map(sum).iterator() as outer:
        assert await anext(outer) == 1
        with pytest.raises(FailedPreconditionError, match="cannot be replayed"):
            await outer.save()
        assert [x async for x in outer] == [5, 4]
