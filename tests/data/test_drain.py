"""A drained pass can be saved, and the rest read later."""

import asyncio
import threading

import pytest

from aiorun import Dataset
from tests.data.helpers import outcomes, read
from tests.waiting import until

DRAINED = {
    "prefetch": lambda d: d.map(abs, 3).prefetch(4),
    "buffer": lambda d: d.shuffle(5),
    "short batch in a buffer": lambda d: d.batch(3).shuffle(4).unbatch(),
    "whole batches": lambda d: d.batch(3, drop_remainder=True).unbatch(),
    "mix": lambda d: Dataset.mix([d.shard(2, 0).shuffle(3), d.shard(2, 1)]).shuffle(3),
    "interleave": lambda d: d.batch(3, collate=list).interleave(lambda x: x, 2),
    "cache": lambda d: d.cache().repeat(1),
}


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("after", [1, None])
@pytest.mark.parametrize("name", DRAINED)
async def test_drain_then_save_loses_and_repeats_nothing(name, after, replayed):
    numbers = Dataset.range(30)
    source = Dataset.from_generator(lambda: iter(range(30)), replay=True) if replayed else numbers
    dataset, seen, state = DRAINED[name](source), [], None
    for count in 2, 0, 5:
        async with dataset.iterator(state=state) as it:
            seen += await read(it, count)
            it.drain()
            seen += await read(it, after)
            state = await it.save()
    assert sorted(seen + await outcomes(dataset, state=state)) == list(range(30))


@pytest.mark.parametrize("step", ["map", "flat_map", "interleave"])
async def test_drain_starts_no_effect_for_elements_that_can_be_read_again(step):
    calls = []

    def effect(x):
        calls.append(x)
        return x

    numbers = Dataset.range(100_000).map(lambda x: x + 1)
    if step == "map":
        dataset = numbers.map(effect)
    else:
        dataset = getattr(numbers, step)(lambda x: Dataset.range(x, x + 1).map(effect))
    async with dataset.iterator() as it:
        await read(it, 20)
        it.drain()
        assert await read(it) == calls[20:] and len(calls) < 40


async def test_a_draining_buffer_is_still_saved_as_positions():
    dataset = Dataset.range(30).map(lambda x: range(x), pure=True).shuffle(9).map(len)
    async with dataset.iterator() as it:
        seen = await read(it, 1)
        it.drain()
        seen += await read(it, 1)
        state = await it.save()  # a range cannot be stored
    assert sorted(seen + await outcomes(dataset, state=state)) == list(range(30))


@pytest.mark.parametrize("kind", ["blocking", "async", "buffer"])
async def test_drain_stops_a_replay_and_keeps_the_position(kind):
    stepped, replaying, resume = [], threading.Event(), threading.Event()

    def step(x):
        stepped.append(x)
        if x == 2:
            replaying.set()
            resume.wait(30)
        return x

    async def numbers():
        for x in range(300):
            yield await asyncio.to_thread(step, x)

    dataset = {
        "blocking": Dataset.from_generator(lambda: map(step, range(300)), replay=True),
        "async": Dataset.from_generator(numbers, replay=True),
        "buffer": Dataset.range(3000).map(step, 1, pure=True, on="thread").shuffle(2000),
    }[kind]
    resume.set()
    async with dataset.iterator() as it:
        await read(it, 1 if kind == "buffer" else 200)
        state = await it.save()
    for each in stepped, replaying, resume:
        each.clear()
    async with dataset.iterator(state=state) as it:
        rest = asyncio.create_task(read(it))
        await until(replaying.is_set)
        it.drain()
        resume.set()
        assert (await rest, await it.save()) == ([], state)
    assert len(stepped) < 200
