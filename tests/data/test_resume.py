"""Save and restore give exactly what was not yet delivered. test_model.py has the plain steps."""

import asyncio
import dataclasses
import itertools
import json
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from aiorun import AUTO, Dataset, FailedPreconditionError, OptimizerConfig, Runtime
from tests.data.helpers import assert_resumes, outcomes, read
from tests.waiting import until

calls = []


def impure(x):
    calls.append(x)
    return x


def failing(x):
    return x + 0 // (x % 5)


def add(total, x):
    total += x
    return total, int(total[0])


def draw(x, rng):
    return x, int(rng.integers(1000))


def ragged(x):
    return np.arange(x % 4 + 1) + x


@dataclasses.dataclass
class Record:
    value: object


class Opaque:
    def __init__(self, value):
        self.value = value


class Tally:
    """A source, or a function to map, whose state is how often it has been advanced."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        while self.count < 9:
            yield self(0)

    def __call__(self, x):
        self.count += 1
        return 100 * x + self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


STEPS = {
    "buffer": lambda d: d.shuffle(4, seed=1),
    "unseeded buffer": lambda d: d.shuffle(4),
    "two buffers": lambda d: d.shuffle(3).batch(2).shuffle(2).unbatch(),
    "epochs": lambda d: d.shuffle(3).repeat(2).batch(4),
    "batches of an epoch": lambda d: d.shuffle(3).batch(4).repeat(2),
    "buffer across epochs": lambda d: d.repeat(2).shuffle(5),
    "split": lambda d: d.filter(lambda x: x != 3).split([0.6, 0.4], seed=1)[0],
    "mix": lambda d: Dataset.mix([d, Dataset.range(50, 53).shuffle()], [2, 1]),
    "mix until empty": lambda d: Dataset.mix([d, Dataset.counter(50)], stop_on_empty=True),
    "random_map": lambda d: d.random_map(draw).repeat(2),
    "padded": lambda d: d.map(ragged).padded_batch(3),
    "buckets": lambda d: d.map(ragged).bucket_by_sequence_length(len, [3], [2, 3]),
    "timed": lambda d: d.batch(4, timeout=60),
    "even shard": lambda d: d.shard(2, 1, even=True),
    "inner shuffles": lambda d: d.take(3).interleave(lambda x: Dataset.range(3).shuffle(seed=x), 2),
    "mapped object": lambda d: d.map(Tally()).batch(2),
    "mapped object, ahead": lambda d: d.map(Tally()).prefetch(3).repeat(2),
}


@pytest.mark.parametrize("source", [failing, lambda x: failing(impure(x))], ids=["pure", "impure"])
@pytest.mark.parametrize("name", STEPS)
async def test_each_step_resumes_at_every_position(name, source):
    assert await assert_resumes(lambda: STEPS[name](Dataset.range(1, 10).map(source)))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    "build",
    [
        lambda d, seed: d.shuffle(seed=seed).repeat(2).batch(4),
        lambda d, seed: d.split([0.7, 0.3], seed=seed)[0].shuffle(seed=seed).repeat(2),
        lambda d, seed: Dataset.zip(d, d.map(impure)).shuffle(seed=seed).random_map(draw, seed),
        lambda d, seed: d.cache().shuffle(seed=seed),
    ],
)
async def test_a_computed_shuffle_resumes_at_every_position(build, seed):
    assert await assert_resumes(lambda: build(Dataset.range(9), seed))


async def test_a_buffer_resumes_while_it_drains_and_in_a_used_iterator():
    dataset, states = Dataset.range(60).shuffle(16, seed=3), []
    async with dataset.iterator() as it:
        whole = []
        for _ in range(61):
            states.append(await it.save())
            whole += await read(it, 1)
        assert sorted(whole) == list(range(60)) != whole
        for position, state in enumerate(states):
            await it.restore(state)
            assert await it.save() == state
            assert await read(it, 20) == whole[position : position + 20]


async def test_the_pass_after_a_restored_one_is_the_next_epoch():
    first, second = (Dataset.range(20).shuffle(seed=1) for _ in range(2))
    await first.to_list()
    await outcomes(second, state=await first.iterator().save())
    assert await second.to_list() == await first.to_list() == await outcomes(first, epoch=2)


@pytest.mark.parametrize("source", [failing, impure])
async def test_an_unordered_map_gives_each_element_once_across_restores(source):
    async def jitter(x):
        for _ in range(x * 7 % 11):
            await asyncio.sleep(0)
        return x

    seen, state, numbers = [], None, Dataset.range(40).map(source)
    for count, workers in zip([1, 0, 3, 7, 2, 9, None], itertools.cycle([8, 2, AUTO])):
        async with numbers.map(jitter, workers, ordered=False).iterator(state=state) as it:
            seen += await read(it, count)
            state = await it.save()
    assert sorted(map(repr, seen)) == sorted(map(repr, await outcomes(numbers)))


async def test_a_random_map_is_the_same_on_any_workers_and_across_a_restore():
    numbers, seen, state = Dataset.range(40), [], None
    for options in {}, {"concurrency": 4}, {"concurrency": AUTO}, {"on": "process", "pure": True}:
        async with numbers.random_map(draw, 5, **options).iterator(state=state) as it:
            seen += await read(it, 10)
            state = await it.save()
    assert seen == await numbers.random_map(draw, 5).to_list()


async def test_another_process_goes_on_from_what_was_delivered_not_what_was_read():
    pipelines = [
        "Dataset.range(3000).map(lambda x: x * 3).prefetch(1000)",
        "Dataset.range(300).shuffle().map(str).unique().shuffle(16).random_map("
        "lambda x, rng: [x, rng.random()]).repeat(2)",
    ]
    states, rests = [], []
    for text in pipelines:
        async with eval(text).iterator() as it:
            await read(it, 137)
            states.append((await it.save()).hex())
            rests.append(await read(it))
    script = f"""if True:
        import json; from aiorun import Dataset
        pairs = zip([{", ".join(pipelines)}], {states})
        print(json.dumps([list(each.iterator(state=bytes.fromhex(s))) for each, s in pairs]))"""
    printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", script])
    assert json.loads(printed) == rests
    assert rests[0][0] == 137 * 3


async def test_prefetch_may_be_added_or_removed_between_save_and_restore():
    async with Dataset.range(9).prefetch(2).enumerate().iterator() as it:
        await read(it, 7)
        state = await it.save()
    async with Runtime(optimizer=OptimizerConfig(passes=())):
        assert await outcomes(Dataset.range(9).enumerate(), state=state) == [(7, 7), (8, 8)]


async def test_a_computed_shuffle_has_a_small_state_and_restores_without_reading():
    class Huge:
        reads = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.reads += 1
            return index

    source = Huge()
    dataset = Dataset.from_iterable(source).shuffle().repeat().batch(500)
    async with dataset.iterator() as it:
        await read(it, 3)
        state, expected, source.reads = await it.save(), await read(it, 1), 0
        await it.restore(state)
        assert (await read(it, 1), source.reads) == (expected, 500)
    assert len(state) < 1024


async def test_buffered_objects_are_made_again_or_stored_or_else_named():
    def through(make, **options):
        return Dataset.range(9).map(make, **options).shuffle(4).map(lambda each: each.value)

    await assert_resumes(lambda: through(Opaque, pure=True))
    await assert_resumes(lambda: through(lambda x: Record({"x": np.arange(impure(x))})))
    async with through(Opaque).iterator() as it:
        await read(it, 1)
        with pytest.raises(TypeError, match="Opaque") as caught:
            await it.save()
        assert "pure=True" in caught.value.__notes__[0]
        assert len(await read(it)) == 8


@pytest.mark.parametrize(
    "build",
    [
        lambda d: d,
        lambda d: d.batch(2).prefetch(2),
        lambda d: d.shuffle(3).map(Tally()),
        lambda d: d.take(2).concatenate(Dataset.from_iterable(Tally())),
        lambda d: Dataset.zip(d, Dataset.range(4)),
    ],
)
async def test_a_source_with_a_state_dict_has_it_saved(build):
    assert await assert_resumes(lambda: build(Dataset.from_iterable(Tally())))


def test_state_dict_works_with_no_loop_and_is_a_copy():
    with Dataset.from_iterable(Tally()).map(Tally()).iterator() as it:
        head, state, rest = [next(it), next(it)], it.state_dict(), list(it)
        for _ in range(2):
            it.load_state_dict(state)
            assert list(it) == rest
    assert head + rest == [101 * x for x in range(1, 10)]


async def test_an_ordered_effect_is_not_repeated_when_its_caller_gave_up():
    log, started, release = [], asyncio.Event(), asyncio.Event()

    async def send(x):
        started.set()
        await release.wait()
        log.append(x)
        return x

    dataset = Dataset.range(3).map(send)
    async with dataset.iterator() as it:
        call = asyncio.create_task(it.get_next())
        await started.wait()
        call.cancel()
        before = await it.save()  # saving does not wait for the element
        release.set()
        while (state := await it.save()) == before:
            pass
    state = await dataset.iterator(state=state).save()
    assert await outcomes(dataset, state=state) == log == [0, 1, 2]


async def test_saving_beside_a_busy_consumer_gives_true_positions():
    dataset = Dataset.counter().scan(lambda total, x: (total + x, (x, total)), 0)
    async with dataset.iterator() as it:
        await it.get_next()
        consumer = asyncio.create_task(read(it))
        states = [await it.save() for _ in range(5)]
        states += [(await asyncio.to_thread(it.state_dict))["state"] for _ in range(5)]
        consumer.cancel()
    for state in states:
        async with dataset.iterator(state=state) as it:
            for x, total in await read(it, 2):
                assert total == sum(range(x))


@pytest.mark.parametrize(
    ("ahead", "kind", "size"), [(0, list, 0), (0, list, 9999), (1, list, 9999), (0, tuple, 9999)]
)
async def test_a_scan_that_was_cut_short_is_saved_only_if_it_kept_copies(ahead, kind, size):
    stuck = asyncio.Event()

    async def stall(x):
        if x == 3 and not stuck.is_set():
            stuck.set()
            await asyncio.Event().wait()
        return x

    sums = Dataset.range(1, 4).scan(
        lambda seen, x: (kind([*seen, x]), sum(seen) + x), kind([0] * size)
    )
    dataset = sums.prefetch(ahead).map(stall)
    async with dataset.iterator() as it:
        await it.get_next()
        call = asyncio.create_task(it.get_next())
        await stuck.wait()
        call.cancel()
    if ahead or not size or kind is tuple:  # an immutable state needs no copy
        assert await outcomes(dataset, state=await it.save()) == [3, 6]
    else:
        with pytest.raises(FailedPreconditionError, match=r"prefetch\(1\)"):
            await it.save()


@pytest.mark.parametrize("cut", ["Ctrl-C", "close", "drain"])
@pytest.mark.parametrize("kind", ["scan", "object"])
async def test_a_state_changed_by_an_element_that_was_cut_short_is_saved_as_it_was(kind, cut):
    reached, go_on = threading.Event(), threading.Event()

    class Stopping(Tally):
        def __call__(self, x):
            result = super().__call__(x)
            if x == 5 and not reached.is_set():
                reached.set()
                if cut == "Ctrl-C":
                    raise KeyboardInterrupt
                go_on.wait(30)
            return result

    def fold(state, x):
        (step := Stopping()).count = state["count"]
        state["count"] += 1
        return state, step(x)

    def make():
        one_by_one = Dataset.from_generator(lambda: iter(range(9)), replay=True)
        numbers = one_by_one if cut == "drain" else Dataset.range(9)
        counted = numbers.map(Stopping()) if kind == "object" else numbers.scan(fold, {"count": 0})
        return counted.batch(4, drop_remainder=True)

    async with make().iterator() as it:
        await it.get_next()
        if cut == "Ctrl-C":
            await asyncio.to_thread(pytest.raises, KeyboardInterrupt, next, it)
        else:
            call = asyncio.create_task(read(it))
            await until(reached.is_set)
            if cut == "drain":
                it.drain()
            else:
                call.cancel()
                it.close()
            go_on.set()
            await asyncio.wait([call])
    assert await outcomes(make(), state=await it.save()) == [[405, 506, 607, 708]]


async def test_a_large_scan_is_not_saved_past_an_error_that_nobody_has_had():
    release, failed = asyncio.Event(), []

    async def fail_at_three(x):
        if x == 3:
            await release.wait()
            failed.append(x)
            raise KeyError(x)
        return x

    dataset = Dataset.range(1, 4).scan(add, np.zeros(99_999, int)).map(fail_at_three)
    async with dataset.iterator() as it:
        await it.get_next()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.get_next(), 0.01)
        release.set()
        await until(lambda: failed)
        with pytest.raises(FailedPreconditionError, match="moved past"):
            await it.save()
        await read(it, 1)
        assert await outcomes(dataset, state=await it.save()) == [6]


async def test_a_timed_batch_that_left_short_resumes_after_it():
    release = asyncio.Event()

    async def slow_second(x):
        if x == 1:
            await release.wait()
        return x

    def make():
        return Dataset.range(5).map(slow_second).map(tally).batch(5, timeout=0.01).unbatch()

    tally = Tally()
    async with make().iterator() as it:
        head = await read(it, 1)
        release.set()
        await until(lambda: tally.count == 2)  # the pull that was too late has gone on
        state = await it.save()
    tally = Tally()
    assert head + await outcomes(make(), state=state) == [101 * x + 1 for x in range(5)]


async def test_a_filter_that_drops_everything_does_not_keep_a_buffers_elements_alive():
    alive, peak = weakref.WeakSet(), []

    def make(x):
        alive.add(made := Opaque(x))
        peak.append(len(alive))
        return made

    kept = [True]
    dataset = Dataset.range(1500).map(make).shuffle(8).filter(lambda _: kept and kept.pop())
    assert len(await dataset.to_list()) == 1
    assert max(peak) < 300


async def test_an_old_position_stays_true_while_its_buffer_turns_over():
    def make():
        return Dataset.range(900).shuffle(8, seed=1).map(impure).prefetch(500)

    calls.clear()
    async with make().iterator() as it:
        await read(it, 3)
        await until(lambda: len(calls) > 400)
        assert await outcomes(make(), state=await it.save()) == await read(it)


async def test_a_mix_of_many_inputs_resumes_anywhere():
    def make():
        parts = [Dataset.range(100 * i, 100 * i + i % 5) for i in range(12)]
        return Dataset.mix([*parts, Dataset.range(-140, 0)], [1] * 12 + [9], seed=0)

    assert len(set(await assert_resumes(make))) == 161
