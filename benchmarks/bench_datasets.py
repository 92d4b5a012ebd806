"""Datasets with no settings and with the best ones by hand, beside their peers.

Name some of the workloads in `WORKLOADS` as arguments to run only those.
"""

import asyncio
import gc
import sys
from collections import deque

from aiorun import AUTO, Dataset, current_runtime
from benchmarks import dataset_peers as peers
from benchmarks.dataset_work import (
    decode,
    double,
    featurize,
    fetch,
    keep,
    make_jpegs,
    make_rows,
    make_texts,
    standardize,
)
from benchmarks.harness import compare, loop_lag

CALLS = 512


def reader(dataset):
    async def read():
        async for _ in dataset:
            pass

    return read


def serial(fn, items):
    return lambda: deque(map(fn, items), 0)


async def race(title, count, datasets, rivals):
    """Time `{name: dataset}` beside `{name: (run, count)}`, then the first one's loop lag."""
    runs = {name: reader(dataset) for name, dataset in datasets.items()}
    counts = dict.fromkeys(runs, count) | {name: own for name, (_, own) in rivals.items()}
    await compare(
        title, runs | {name: run for name, (run, _) in rivals.items()}, items=counts, rounds=3
    )
    gc.freeze()  # or one full collection of the peers' modules holds the loop for 250 ms
    async with loop_lag("with no settings"):
        for _ in range(3):
            await next(iter(runs.values()))()
    gc.unfreeze()


async def trivial():
    count = 1_000_000
    numbers = Dataset.range(count)
    by_hand = {"pure": True, "on": "thread"}
    await race(
        "range.map.filter.batch(256), trivial functions",
        count,
        {
            "aiorun": numbers.map(double).filter(keep).batch(256),
            "aiorun, by hand": numbers.map(double, **by_hand).filter(keep, **by_hand).batch(256),
        },
        peers.trivial(),
    )


async def rows():
    data = make_rows(400_000)

    def standardize_batch(rows):
        return (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)

    await race(
        "Standardise rows of 64 floats, then batch(256)",
        len(data),
        {
            "aiorun": Dataset.from_arrays(data).map(standardize).batch(256),
            "aiorun, vectorised by hand": Dataset.from_arrays(data)
            .batch(256)
            .map(standardize_batch),
        },
        {"plain loop": (serial(standardize, data[:10_000]), 10_000)} | peers.rows(data[:10_000]),
    )


async def text():
    texts = make_texts(16_000)
    source = Dataset.from_iterable(texts)
    await race(
        "Text features in plain Python, then batch(64)",
        len(texts),
        {
            "aiorun": source.map(featurize).batch(64),
            "aiorun, by hand": source.map(featurize, pure=True, on="process").batch(64),
        },
        {"plain loop": (serial(featurize, texts[:8000]), 8000)} | peers.text(texts),
    )


async def images():
    jpegs = make_jpegs(640)
    source, cpus = Dataset.from_iterable(jpegs), current_runtime().cpus
    await race(
        "Decode and resize JPEGs with Pillow, then batch(32)",
        len(jpegs),
        {
            "aiorun, concurrency=AUTO": source.map(decode, AUTO).batch(32),
            "aiorun, by hand": source.map(decode, cpus).batch(32),
        },
        {"plain loop": (serial(decode, jpegs[:320]), 320)} | peers.images(jpegs),
    )


async def calls():
    count = 32 * CALLS
    numbers = Dataset.range(count)
    await race(
        "Async calls of 20 ms",
        count,
        {
            "aiorun, concurrency=AUTO": numbers.map(fetch, AUTO),
            f"aiorun, concurrency={CALLS}": numbers.map(fetch, CALLS),
        },
        peers.calls(count, CALLS),
    )


async def mixed():
    texts = make_texts(32 * CALLS)
    source = Dataset.from_iterable(texts)
    by_hand = source.map(fetch, CALLS).map(featurize, pure=True, on="process")
    with peers.process_pool() as pool:
        await race(
            "Async calls of 20 ms, then text features, then batch(64)",
            len(texts),
            {
                "aiorun, concurrency=AUTO": source.map(fetch, AUTO).map(featurize).batch(64),
                "aiorun, by hand": by_hand.batch(64),
            },
            peers.mixed(texts, CALLS, pool),
        )


WORKLOADS = {each.__name__: each for each in (trivial, rows, text, images, calls, mixed)}


async def main():
    for name in sys.argv[1:] or WORKLOADS:
        await WORKLOADS[name]()


if __name__ == "__main__":
    asyncio.run(main())
