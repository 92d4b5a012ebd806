"""What a pipeline with no settings does: placement, budgets, and results that depend on neither."""

import asyncio
import gc
import os
import sys
import threading
import time

import numpy as np
import pytest

import aiorun
from aiorun import AUTO, Dataset, Runtime, tracing
from aiorun.data.tuning import MOST_COROUTINES
from tests.data.helpers import outcomes, read
from tests.waiting import Crowd, burn, needs_gil, until

MB = 1 << 20
TWO_CORES = {"inter_op_threads": 2, "intra_op_threads": 2, "processes": 2}


def where(x):
    burn(0.0005)
    return x, os.getpid()


def maps(iterator):
    return [stage for stage in iterator.stats().stages if stage.placement]


async def come_to_rest(count):
    """Wait until `count()` stops growing."""
    last = None
    while last != (last := count()):
        for _ in range(20):
            await aiorun.current_runtime().run_blocking(int)


@needs_gil
async def test_work_that_holds_the_gil_moves_with_no_stall_and_the_next_pass_starts_there(capsys):
    dataset = Dataset.counter().map(where, pure=True)
    async with Runtime(**TWO_CORES, log_placement=True) as runtime:
        seen, pool_was_starting = [], 0
        async with dataset.iterator() as it:
            while not seen or seen[-1][1] == os.getpid():
                seen.append(await anext(it))
                if runtime._processes is not None and not runtime.processes_are_warm:
                    pool_was_starting += 1
            assert maps(it)[0].placement == "process"
        assert [x for x, _ in seen] == list(range(len(seen)))
        assert pool_was_starting > 0  # elements kept coming
        async with dataset.iterator() as it:
            assert (await anext(it))[1] != os.getpid()
    assert "map(where) runs on='process': it is CPU-bound and holds" in capsys.readouterr().err


@pytest.mark.parametrize("source", [Dataset.range(400), Dataset.range(10**9)])
async def test_a_short_pipeline_starts_no_process(source):
    async with Runtime(**TWO_CORES) as runtime:
        assert len(await source.map(where, pure=True).take(400).to_list()) == 400
        assert runtime._processes is None


@needs_gil
async def test_work_that_cannot_be_pickled_stays_on_threads_and_stats_says_why():
    lock = threading.Lock()
    dataset = Dataset.range(10**6).map(lambda x: lock and where(x), pure=True)
    async with Runtime(**TWO_CORES) as runtime, dataset.iterator() as it:
        while "cannot go to a process" not in it.stats().advice:
            assert {pid for _, pid in await read(it, 20)} == {os.getpid()}
        assert "map(<lambda>)" in it.stats().advice and "holds the GIL" in it.stats().advice
        assert runtime._processes is None


async def test_the_first_calls_of_a_pure_function_already_overlap():
    both = threading.Barrier(2)
    async with Runtime(**TWO_CORES):
        assert sorted(await Dataset.range(2).map(lambda _: both.wait(30), pure=True).to_list()) == [
            0,
            1,
        ]


async def test_a_cheap_function_ends_up_in_large_chunks_on_one_thread():
    async with Dataset.counter().map(lambda x: x + 1).batch(1000).iterator() as it:
        await anext(it)
        while (maps(it)[0].concurrency, maps(it)[0].chunk_size > 500) != (1, True):
            await anext(it)


async def test_a_function_that_was_cheap_starts_on_one_thread_in_a_new_dataset_until_it_is_not():
    both = threading.Barrier(2)

    def work(x):
        return x if x >= 0 else burn(0.002) if x == -1 else both.wait(30)

    async with Runtime(**TWO_CORES):
        async with Dataset.counter().map(work, pure=True).batch(1000).iterator() as it:
            await anext(it)
            while maps(it)[0].concurrency > 1:
                await anext(it)
        async with Dataset.from_iterable([-1, -2, -2]).map(work, pure=True).iterator() as it:
            assert sorted((await read(it))[1:]) == [0, 1]


async def test_the_added_prefetch_works_ahead_once_the_consumer_has_had_to_wait():
    slow = Dataset.range(100).map(lambda x: burn(0.003) or x, pure=True, on="thread").batch(1)
    async with slow.iterator() as it:
        await anext(it)
        await until(lambda: it.stats().stages[-2].elements > 1)


async def test_a_slow_numpy_function_gets_a_chunk_long_enough_to_vectorise():
    def smooth(x):
        for _ in range(150):
            x = x * 0.5 + 1
        return x

    rows = np.random.default_rng(0).random((200, 4))
    async with Dataset.from_arrays(rows).map(smooth).iterator() as it:
        assert await read(it) == smooth(rows).tolist()
        assert maps(it)[0].vectorized > 0


async def test_a_result_keeps_its_layout_whatever_the_chunk_size():
    dataset = Dataset.from_arrays(np.ones((500, 3, 4))).map(lambda x: (x + 1).T)
    assert {x.strides for x in await dataset.to_list()} == {(8, 32)}


@pytest.mark.parametrize("kind", ["coroutine", "returns a coroutine", "blocking"])
async def test_auto_raises_the_concurrency_of_calls_that_wait_and_remembers_it(kind):
    crowd = Crowd()

    async def coroutine(x):
        with crowd:
            return await asyncio.sleep(0.05, x)  # long enough to gain on a busy machine

    def blocking(x):
        with crowd:
            return time.sleep(0.05) or x

    fn = {"coroutine": coroutine, "blocking": blocking}.get(kind, lambda x: coroutine(x))
    dataset = Dataset.counter().map(fn, AUTO)
    async with dataset.iterator() as it:
        expected = 0
        while crowd.peak < 32:
            assert await anext(it) == expected
            expected += 1
    await until(lambda: not crowd.now)
    assert crowd.peak <= (32 if kind == "blocking" else MOST_COROUTINES)
    if kind == "coroutine":
        async with dataset.iterator() as it:
            await anext(it)
            assert maps(it)[0].concurrency >= 16


async def test_coroutines_that_never_wait_let_other_tasks_run():
    async def busy(x):
        return x

    other = asyncio.create_task(asyncio.sleep(0.001))
    async for _ in Dataset.counter().map(busy, AUTO).filter(lambda _: other.done(), on="loop"):
        break


async def test_failed_inputs_do_not_pile_up_behind_an_idle_consumer():
    dataset = Dataset.counter().map(lambda x: {}[x]).map(asyncio.sleep, 4)
    async with dataset.iterator() as it:
        await read(it, 1)
        await come_to_rest(lambda: maps(it)[0].elements)
        assert maps(it)[0].elements < 50


@needs_gil
async def test_iterators_share_one_cpu_budget():
    crowd, measured = Crowd(), threading.Event()

    def compute(x):
        if not measured.is_set():
            return burn(0.002)
        with crowd:
            burn(0.002)

    async with Runtime(**TWO_CORES):
        datasets = [Dataset.counter().map(compute, AUTO) for _ in range(3)]
        for dataset in datasets:
            async with dataset.iterator() as it:
                while "GIL" not in it.stats().advice:
                    await anext(it)
        measured.set()
        await asyncio.gather(*[dataset.take(20).to_list() for dataset in datasets])
    assert crowd.entered >= 60 and crowd.peak <= 2


async def test_parallel_for_inside_a_parallel_map_stays_within_the_cpu_budget():
    crowd = Crowd()

    def body(start, stop):
        with crowd:
            burn(0.001)
        return stop - start

    def nested(x):
        return sum(aiorun.parallel_for_sync(8, body, block_size=1, on="thread"))

    async with Runtime(**TWO_CORES):
        assert await Dataset.range(12).map(nested, 4).to_list() == [8] * 12
    assert crowd.peak <= 2


class Blobs:
    """Makes large elements, and counts the bytes of those that are alive."""

    def __init__(self):
        self.made = 0
        self.alive = {}

    def make(self, x):
        blob = Blob()
        blob.owner, blob.nbytes = self, MB if x < 64 else 4 * MB
        self.alive[id(blob)] = blob.nbytes
        self.made += 1
        return blob

    async def make_later(self, x):
        return await asyncio.sleep(0, self.make(x))

    @property
    def nbytes(self):
        return sum(self.alive.values())


class Blob:
    def __del__(self):
        del self.owner.alive[id(self)]


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("how", ["make", "make_later"])
async def test_a_slow_consumer_holds_memory_to_the_budget_as_elements_grow(how, batch):
    blobs = Blobs()
    dataset = Dataset.range(192).map(getattr(blobs, how), AUTO).prefetch(1000).batch(batch)
    async with Runtime(memory_budget=32 * MB), dataset.iterator() as it:
        for _ in range(6):
            await read(it, 32 // batch)
            await come_to_rest(lambda: blobs.made)
            # Besides the budget: the batches in hand and in the making, and the calls under way.
            assert blobs.nbytes <= 32 * MB + 4 * MB * (3 * batch + 8)
            assert sum(stage.buffered_bytes for stage in it.stats().stages[:3]) <= (32 + 32) * MB


async def test_iterators_share_the_memory_budget_equally_and_give_it_back():
    def held(iterator):
        return sum(stage.buffered_bytes for stage in iterator.stats().stages)

    dataset = Dataset.counter().map(lambda x: Blobs().make(0)).prefetch(1000)
    async with Runtime(memory_budget=32 * MB), dataset.iterator() as first:
        async with dataset.iterator() as second:
            for _ in range(3):
                for it in (first, second):
                    await read(it, 40)
                    await come_to_rest(lambda: held(first) + held(second))
                    assert held(first) + held(second) <= 35 * MB
            await until(lambda: min(held(first), held(second)) >= 15 * MB)
        await read(first, 40)
        await until(lambda: held(first) >= 31 * MB)


async def test_memory_is_flat_over_ten_million_elements():
    blocks = []
    async with Dataset.range(10**7).map(abs).batch(250).iterator() as it:
        async for batch in it:
            if batch[0] % 10**6 == 500_000:
                blocks.append(sys.getallocatedblocks())
    # A chunk in flight is 4,096 blocks. A leak of one object for each batch would be 20,000.
    assert len(blocks) == 10 and min(blocks[-3:]) - max(blocks[:3]) < 10_000


async def test_memory_is_flat_when_each_element_has_a_call_of_its_own():
    async def same(x):
        return x

    blocks = []
    async for x in Dataset.range(10_000).map(same, 8):
        if x in (1000, 9000):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 3000


async def test_trivial_functions_cost_one_dispatch_for_thousands_of_elements():
    events = []
    dataset = Dataset.range(200_000).map(lambda x: x + 1).flat_map(lambda x: [x, -x])
    with tracing.listen(events.append):
        assert sum(map(abs, await dataset.to_list())) == 200_000 * 200_001
    assert 0 < sum(event.category == "stage" for event in events) < 4000


def jittered(x, rng):
    time.sleep(x % 3 * 0.0005)
    return x + rng.random()


async def test_random_results_depend_on_neither_workers_nor_device_nor_a_restore():
    def make(**options):
        return Dataset.range(30).random_map(jittered, seed=7, **options)

    expected = await outcomes(make())
    for on in ("thread", "process"):
        for concurrency in (1, 4, AUTO):
            async with make(on=on, concurrency=concurrency).iterator() as it:
                head, state = await read(it, 11), await it.save()
            assert head + await outcomes(make(on=on, concurrency=4), state=state) == expected


@pytest.mark.parametrize("workers", [1, 2, 5])
async def test_each_id_is_in_one_shard_however_many_workers_read_the_files(tmp_path, workers):
    for part in range(3):
        (tmp_path / f"{part}.txt").write_text(" ".join(map(str, range(part, 101, 3))))

    def ids_in(path):
        with open(path) as file:
            return list(map(int, file.read().split()))

    ids = Dataset.list_files(tmp_path).interleave(ids_in, 5, concurrency=workers)
    shards = [await ids.shard(4, index).to_list() for index in range(4)]
    assert shards == [list(range(index, 101, 4)) for index in range(4)]


async def test_quick_hops_keep_a_thread_that_still_sees_cancellation_and_is_given_back():
    started, stopped = threading.Event(), threading.Event()

    def last_is_endless(x):
        try:
            while x == 200:
                started.set()
                aiorun.check_cancelled()
        except asyncio.CancelledError:
            stopped.set()
            raise

    async def consume():
        async with Dataset.counter().map(last_is_endless).iterator() as it:
            await read(it)

    async with Runtime(blocking_threads=1) as runtime:
        consumer = asyncio.create_task(consume())
        await until(started.is_set)
        consumer.cancel()
        await until(stopped.is_set)
        assert await runtime.run_blocking(int) == 0
        await asyncio.wait([consumer])


async def test_a_busy_iterator_lets_others_have_the_only_blocking_thread():
    log = []
    async with Runtime(blocking_threads=1) as runtime:
        async for _ in Dataset.counter().map(log.append):
            if len(log) == 100:
                other = asyncio.create_task(runtime.run_blocking(int))
            if len(log) > 100 and other.done():
                break


@pytest.mark.parametrize("kind", ["blocking", "async"])
async def test_a_prefetched_source_that_stops_in_mid_run_holds_no_element_back(kind):
    go_on = threading.Semaphore(0)
    bursts = [range(start, start + 300) for start in range(0, 1500, 300)]

    def blocking():
        for burst in bursts:
            yield from burst
            go_on.acquire(timeout=30)

    async def awaiting():
        for burst in bursts:
            for x in burst:
                yield x
            await until(lambda: go_on.acquire(blocking=False))

    source = blocking if kind == "blocking" else awaiting
    dataset = Dataset.from_generator(source, replay=True).prefetch()
    async with dataset.iterator() as it, asyncio.timeout(20):
        for burst in bursts:
            assert await read(it, 299) == list(burst)[:-1]
            state = await it.save()
            assert await read(it, 1) == [burst[-1]]
            go_on.release()
        assert await read(it) == []
    go_on.release(len(bursts))
    assert await outcomes(dataset, state=state) == [1499]
