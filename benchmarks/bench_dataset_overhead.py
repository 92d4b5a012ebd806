"""What a dataset costs when its functions cost nothing, beside the plain code that it replaces.

Plain code that calls a blocking function from a coroutine must leave the loop to do so, as a
dataset does. Name some of the cases in `CASES` as arguments to run only those.
"""

import asyncio
import sys
from collections import deque

import numpy as np

from aiorun import Dataset
from benchmarks.dataset_work import double, keep
from benchmarks.harness import compare

FEW, MANY = 2000, 10_000
LAST = [None]


def remember(x):
    """It has an effect, so it runs in order and only on demand."""
    LAST[0] = x
    return x


async def same(x):
    return x


def twice(x):
    return [x, x]


def numbers(count):
    yield from range(count)


async def async_numbers(count):
    for x in range(count):
        yield x


async def read(elements):
    async for _ in elements:
        pass


async def get_each(dataset, count):
    async with dataset.iterator() as iterator:
        for _ in range(count):
            await iterator.get_next()


def blocking(iterable):
    return asyncio.to_thread(deque, iterable, 0)


async def in_every_way(title, make, plain):
    """Time `make(count)` under each way to read it. `plain` is `{name: run(count)}`."""
    short, long = make(FEW), make(MANY)
    batched, ahead = long.batch(256), long.prefetch()
    runs = {
        "async for": (lambda: read(short), FEW),
        "get_next": (lambda: get_each(short, FEW), FEW),
        "for": (lambda: blocking(short), FEW),
        "to_list": (long.to_list, MANY),
        "batch(256), async for": (lambda: read(batched), MANY),
        "prefetch(), async for": (lambda: read(ahead), MANY),
    } | {name: (lambda run=run: run(FEW), FEW) for name, run in plain.items()}
    counts = {name: count for name, (_, count) in runs.items()}
    await compare(title, {name: run for name, (run, _) in runs.items()}, items=counts, rounds=3)


async def hop_for_each(fn, elements):
    async for x in elements:
        await asyncio.to_thread(fn, x)


async def ordered():
    await in_every_way(
        "An ordered function",
        lambda count: Dataset.range(count).map(remember),
        {
            "plain: to_thread for each": lambda n: hop_for_each(remember, async_numbers(n)),
            "plain: for": lambda n: deque(map(remember, range(n)), 0),
        },
    )


async def coroutine():
    async def plain(count):
        for x in range(count):
            await same(x)

    await in_every_way(
        "An ordered coroutine", lambda n: Dataset.range(n).map(same), {"plain: await": plain}
    )


async def generator():
    async def hops(count):
        source = numbers(count)
        while await asyncio.to_thread(next, source, None) is not None:
            pass

    plain = {"plain: to_thread for each": hops, "plain: for": lambda n: deque(numbers(n), 0)}
    await in_every_way("A generator", lambda n: Dataset.from_generator(lambda: numbers(n)), plain)
    await in_every_way(
        "A generator, then a pure function",
        lambda n: Dataset.from_generator(lambda: numbers(n)).map(double),
        {"plain: for": lambda n: deque(map(double, numbers(n)), 0)},
    )


async def async_generator():
    await in_every_way(
        "An async generator",
        lambda n: Dataset.from_generator(lambda: async_numbers(n)),
        {"plain: async for": lambda n: read(async_numbers(n))},
    )


async def messages():
    async def received(count):
        queue = asyncio.Queue(16)

        async def send():
            for x in range(count):
                await queue.put(x)

        sender = asyncio.create_task(send())
        for _ in range(count):
            yield await queue.get()
        await sender

    await in_every_way(
        "An asyncio.Queue of 16 that another task fills",
        lambda n: Dataset.from_generator(lambda: received(n)),
        {"plain: async for": lambda n: read(received(n))},
    )


async def flat_map():
    async def plain():
        for x in range(200_000):
            for y in twice(double(x)):
                yield y

    dataset = Dataset.range(200_000).map(double).flat_map(twice)
    await compare(
        "A trivial map and flat_map",
        {"aiorun": lambda: read(dataset), "plain async generator": lambda: read(plain())},
        items=200_000,
        rounds=3,
    )


async def nested():
    count = 200
    threes = Dataset.from_iterable([3] * count)
    generators = threes.flat_map(numbers)
    await compare(
        "Short inner pipelines: inputs a second, of three elements each",
        {
            "flat_map of generators": lambda: read(generators),
            "the same under for": lambda: blocking(generators),
            "flat_map of async generators": lambda: read(threes.flat_map(async_numbers)),
            "flat_map of datasets": lambda: read(threes.flat_map(Dataset.range)),
            "interleave of ranges": lambda: read(threes.interleave(range, 4)),
            "plain: to_thread for each": lambda: hop_for_each(int, async_numbers(3 * count)),
        },
        items=count,
        rounds=3,
    )


async def interleave():
    async def plain():
        for group in zip(*[range(50_000)] * 4, strict=True):
            for x in group:
                yield x

    dataset = Dataset.from_iterable([50_000] * 4).interleave(range, 4)
    await compare(
        "Interleaving four long ranges",
        {"aiorun": lambda: read(dataset), "plain async generator": lambda: read(plain())},
        items=200_000,
        rounds=3,
    )


async def start_up():
    async def plain():
        return await asyncio.to_thread(lambda: np.array(list(filter(keep, map(double, range(10))))))

    def make():
        return Dataset.range(10).map(double).filter(keep).batch(4)

    dataset = make()
    await compare(
        "A pipeline of 10 elements, from start to end",
        {
            "built anew": lambda: read(make()),
            "run again": lambda: read(dataset),
            "plain: one to_thread": plain,
        },
        rounds=51,
    )


SOURCES = (ordered, coroutine, generator, async_generator, messages)
CASES = {each.__name__: each for each in (*SOURCES, flat_map, nested, interleave, start_up)}


async def main():
    for name in sys.argv[1:] or CASES:
        await CASES[name]()


if __name__ == "__main__":
    asyncio.run(main())
