"""Saving and restoring beside Grain and tf.data, and what keeping positions costs a pipeline."""

import asyncio
import collections
import contextlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from aiorun import Dataset
from aiorun.data.chunk import Chunk
from aiorun.data.stages.holding import Holder
from benchmarks.harness import compare, peer

# Each contestant is (save, restore). A restore is timed up to the first element after it.


async def ours(dataset, taken):
    iterator = dataset.iterator()
    for _ in range(taken):
        await anext(iterator)
    state = await iterator.save()

    async def restore():
        await iterator.restore(state)
        await anext(iterator)

    return iterator.save, restore, len(state)


def grains(dataset, taken):
    iterator = iter(dataset)
    collections.deque(itertools.islice(iterator, taken), 0)
    state = json.dumps(iterator.get_state())

    def restore():
        iterator.set_state(json.loads(state))
        next(iterator)

    return lambda: json.dumps(iterator.get_state()), restore, len(state)


def tensorflows(tf, dataset, taken):
    """Use the ops beneath tf.train.Checkpoint, which spares it the files."""
    iterator = iter(dataset)
    collections.deque(itertools.islice(iterator, taken), 0)
    resource = iterator._iterator_resource

    def save():
        return tf.io.serialize_tensor(tf.raw_ops.SerializeIterator(resource_handle=resource))

    def restore():
        parsed = tf.io.parse_tensor(state, tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=parsed)
        next(iterator)

    state = save()
    return save, restore, len(state.numpy())


async def report(title, contestants):
    await compare(f"{title}: save", {name: each[0] for name, each in contestants.items()})
    await compare(f"{title}: restore", {name: each[1] for name, each in contestants.items()})
    print("  bytes:", ", ".join(f"{name} {each[2]:,}" for name, each in contestants.items()))


async def peers():
    grain, tf = peer("grain"), peer("tensorflow")
    count, size, taken = 1_000_000, 10_000, 500
    full = {"aiorun": await ours(Dataset.range(count).shuffle(seed=1).batch(32), taken)}
    buffered = {"aiorun": await ours(Dataset.range(count).shuffle(size, 1).batch(32), taken)}
    if grain:
        numbers, direct = grain.MapDataset.range(count), grain.ReadOptions(0, 0)
        full["Grain"] = grains(numbers.shuffle(1).batch(32).to_iter_dataset(direct), taken)
        windows = grain.experimental.WindowShuffleIterDataset(
            numbers.to_iter_dataset(direct), window_size=size, seed=1
        )
        buffered["Grain, by windows"] = grains(windows.batch(32), taken)
    if tf:
        numbers = tf.data.Dataset.range(count)
        shuffled = numbers.apply(lambda d: d.map(lambda i: _index_shuffle(tf, i, count)))
        full["tf.data, index_shuffle"] = tensorflows(tf, shuffled.batch(32), taken)
        buffered["tf.data"] = tensorflows(tf, numbers.shuffle(size, 1).batch(32), taken)
    await report("A full shuffle of a million", full)
    await report("A buffer of 10,000", buffered)


def _index_shuffle(tf, index, count):
    return tf.random.experimental.index_shuffle(index, [1, 2], count - 1)


async def distance():
    dataset = Dataset.range(20_000_000).shuffle(seed=1)
    near, far = await ours(dataset, 10), await ours(dataset, 10_000_000)
    await report("A full shuffle", {"at element 10": near, "at element 10 million": far})


@contextlib.contextmanager
def untracked():
    """Take the keeping of positions out of maps and batches. The result cannot be saved."""
    with (
        mock.patch.object(Chunk, "selected", lambda self, items, _: Chunk(items, self.mark)),
        mock.patch.multiple(Holder, skip=lambda *_: None, moment=lambda *_: None),
    ):
        yield


async def tracking():
    rows = np.random.default_rng(0).standard_normal((200_000, 64), np.float32)
    numbers = Dataset.range(500_000).map(lambda x: 2 * x).filter(lambda x: x % 3 != 0)
    standardized = Dataset.from_arrays(rows).map(lambda row: (row - row.mean()) / row.std())

    async def run(dataset, save_every=0, patches=contextlib.nullcontext):
        with patches():
            async with dataset.batch(256).iterator() as iterator:
                count = 0
                async for _ in iterator:
                    if save_every and (count := count + 1) % save_every == 0:
                        await iterator.save()

    for title, dataset, items in ("map, filter", numbers, 500_000), ("rows", standardized, 200_000):
        contestants = {
            "positions taken out": lambda d=dataset: run(d, patches=untracked),
            "as it is": lambda d=dataset: run(d),
            "saving every 100 batches": lambda d=dataset: run(d, 100),
        }
        await compare(f"{title}, batch(256)", contestants, items=items, rounds=9)


async def cache():
    rows = np.random.default_rng(0).standard_normal((100_000, 64), np.float32)
    keys = map(str, itertools.count())
    with tempfile.TemporaryDirectory() as folder:

        def through(name, key):
            return Dataset.from_arrays(rows).cache(Path(folder, name), key=key).batch(256).to_list()

        await through("kept", "kept")
        contestants = {
            "reading": lambda: through("kept", "kept"),
            "writing": lambda: through("new", next(keys)),
        }
        await compare("A cache on disk, rows of 64 floats", contestants, items=len(rows), rounds=3)


async def main():
    for bench in peers, distance, tracking, cache:
        if bench.__name__ in (sys.argv[1:] or [bench.__name__]):
            await bench()


if __name__ == "__main__":
    asyncio.run(main())
