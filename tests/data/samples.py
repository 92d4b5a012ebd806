"""Pipelines whose saved states are kept in fixtures/, for every later release to open.

`python -m tests.data.samples` adds the files of a new sample. It never replaces one.
"""

import asyncio
import json
from pathlib import Path

import numpy as np

from aiorun import Dataset
from tests.data.helpers import read

FOLDER = Path(__file__).parent / "fixtures"
calls = []


def impure(x):
    calls.append(x)
    return x


def fails_at_four(x):
    return {}[x] if x == 4 else x


def draw(x, rng):
    return int(x) + int(rng.bit_generator.random_raw() % 100)


class Pages:
    def __init__(self):
        self.page = 0

    def __iter__(self):
        while self.page < 6:
            self.page += 1
            yield self.page

    def state_dict(self):
        return {"page": self.page}

    def load_state_dict(self, state):
        self.page = state["page"]


def numbers():
    return Dataset.range(12)


SAMPLES = {
    "computed_shuffle": lambda: Dataset.range(5000).shuffle().take(9).repeat(2).batch(2),
    "small_shuffle": lambda: numbers().split([0.75, 0.25], seed=1)[0].shuffle().random_map(draw),
    "replayed_buffer": lambda: numbers().shuffle(4).enumerate(),
    "stored_buffer": lambda: Dataset.from_arrays(np.eye(8)).map(impure).shuffle(4, seed=1),
    "unbatch": lambda: numbers().map(impure).map(fails_at_four).batch(2).unbatch(),
    "mid_batch": lambda: Dataset.range(-1, 12).map(fails_at_four).batch(2),
    "ended": lambda: Dataset.from_iterable(Pages()).take(5).batch(2).repeat(2),
    "windows": lambda: numbers().map(fails_at_four).ignore_errors(limit=1).window(3, 2),
    "groups": lambda: numbers().map(impure).group_by_window(lambda x: x % 3, 2),
    "buckets": lambda: numbers().map(str).map(list).bucket_by_sequence_length(len, [2], 3, ""),
    "unique_scan": lambda: numbers().unique(lambda x: x % 7).scan(lambda s, x: (s + x, s), 0),
    "flat_map": lambda: numbers().take(3).map(impure).flat_map(lambda x: numbers().take(2)),
    "interleave": lambda: numbers().take(4).interleave(lambda x: [x, -x], 2),
    "zip": lambda: Dataset.zip(Dataset.counter(), numbers().batch(2).unbatch()).skip(1),
    "mix": lambda: Dataset.mix([numbers(), numbers().map(abs).split([0.5, 0.5])[1]], [1, 2]),
    "concatenate": lambda: numbers().take(2).concatenate(Dataset.from_iterable(Pages())),
    "generator": lambda: Dataset.from_generator(lambda: iter(range(6)), replay=True),
    "unordered": lambda: numbers().map(impure, 1, ordered=False),
    "cache": lambda: numbers().take(2).shuffle().cache().repeat(3),
}


def cached(path):
    rows = [{"x": np.arange(2) + i} for i in range(5)]
    return Dataset.from_iterable([*rows, "text", None]).enumerate().cache(path, key="sample")


async def save_sample(name):
    """Return the sample's state after three outcomes, and the rest as text."""
    async with SAMPLES[name]().iterator() as it:
        await read(it, 3)
        return await it.save(), repr(await read(it))


async def add_missing():
    listing = FOLDER / "rests.json"
    rests = json.loads(listing.read_text()) if listing.exists() else {}
    for name in SAMPLES.keys() - rests.keys():
        state, rests[name] = await save_sample(name)
        (FOLDER / f"{name}.state").write_bytes(state)
    listing.write_text(json.dumps(rests, indent=1, sort_keys=True) + "\n")
    if not (FOLDER / "sample.cache").exists():
        await cached(FOLDER / "sample.cache").to_list()


if __name__ == "__main__":
    asyncio.run(add_missing())
