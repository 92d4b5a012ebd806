"""Each source and transformation beside the plain way, at one size and at ten times that.

Name words as arguments to time only the rows that contain one.
"""

import asyncio
import collections
import functools
import itertools as it
import json
import random
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

from aiorun import Dataset, OutOfRangeError
from benchmarks import bench_files as files
from benchmarks.harness import peer, timed

FOLDER = tempfile.TemporaryDirectory()
ROWS = np.random.default_rng(0).random((50_000, 16), np.float32)
RAGGED = [np.arange(1 + i * 7 % 60) for i in range(len(ROWS))]
RECORDS = [{"x": row, "id": i, "name": f"n{i}"} for i, row in enumerate(ROWS)]
numbers = Dataset.range


def stream(count):
    """Numbers with no random access, so that slices and shuffles cannot be computed."""
    return Dataset.counter().take(count)


def chunks(items, size):
    items = iter(items)
    return iter(lambda: list(it.islice(items, size)), [])


def padded(rows):
    batch = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for index, row in enumerate(rows):
        batch[index, : len(row)] = row
    return batch


def collated(records):
    x, ids, names = ([record[key] for record in records] for key in ("x", "id", "name"))
    return {"x": np.array(x), "id": np.array(ids), "name": names}


def groups(items, key, size):
    found = collections.defaultdict(list)
    for item in items:
        found[name := key(item)].append(item)
        if len(found[name]) == size:
            yield name, found.pop(name)
    yield from found.items()


def sliding(items, size):
    window = collections.deque(maxlen=size)
    return (list(window) for item in items if window.append(item) or len(window) == size)


def buffered(items, size):
    buffer = list(it.islice(items := iter(items), size))
    for item in items:
        yield buffer[index := random.randrange(size)]
        buffer[index] = item
    yield from random.sample(buffer, len(buffer))


def mixed(parts):
    sources = list(map(iter, parts))
    while sources:
        try:
            yield next(source := random.choice(sources))
        except StopIteration:
            sources.remove(source)


def unique(items):
    seen = set()
    return (item for item in items if not (item in seen or seen.add(item)))


def tens(x):
    return range(x, x + 10)


def twice(x):
    yield x
    yield x


def small_files(path, rows):
    path.mkdir()
    for index, some in enumerate(chunks(rows, 10)):
        files.write_csv(path / f"{index}.csv", some)


def each_file(path):
    return it.chain.from_iterable(map(files.dict_loop, sorted(path.iterdir())))


def jitter(x, rng):
    return x + rng.random()


@functools.cache
def written(write, count):
    write(path := Path(FOLDER.name, f"{write.__name__}{count}"), files.rows(count))
    return path


def folder(path, rows):
    path.mkdir()
    for row in rows:
        (path / f"{row['id']}.txt").touch()


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def tfrecord(path, rows):
    def checked(data):
        return data + struct.pack("<I", files.masked(crc32c.value(data)))

    texts = [row["text"].encode() for row in rows]
    path.write_bytes(b"".join(checked(struct.pack("<Q", len(t))) + checked(t) for t in texts))


def parquet(path, rows):
    arrow.write_table(peer("pyarrow").Table.from_pylist(rows), path)


def reader(count, write, ours, plain):
    return count, lambda n: ours(written(write, n)), lambda n: plain(written(write, n))


# name: (elements read at the smaller size, the dataset of n of them, the plain way)
CASES = {
    "range": (5000, numbers, range),
    "counter, take": (5000, stream, lambda n: it.islice(it.count(), n)),
    "from_iterable": (5000, lambda n: Dataset.from_iterable(RECORDS[:n]), lambda n: RECORDS[:n]),
    "from_generator": (100, lambda n: Dataset.from_generator(lambda: iter(range(n))), range),
    "from_generator, prefetch": (
        2000,
        lambda n: Dataset.from_generator(lambda: iter(range(n))).prefetch(),
        range,
    ),
    "from_arrays": (5000, lambda n: Dataset.from_arrays(ROWS[:n]), lambda n: ROWS[:n]),
    "from_arrays, dict": (
        5000,
        lambda n: Dataset.from_arrays({"x": ROWS[:n], "y": ROWS[:n]}),
        lambda n: ({"x": x, "y": y} for x, y in zip(ROWS[:n], ROWS[:n], strict=True)),
    ),
    "list_files": reader(200, folder, Dataset.list_files, lambda p: sorted(map(str, p.iterdir()))),
    "read_lines": reader(5000, jsonl, Dataset.read_lines, files.line_loop),
    "read_jsonl": reader(
        2000, jsonl, Dataset.read_jsonl, lambda p: map(json.loads, files.line_loop(p))
    ),
    "read_csv": reader(2000, files.write_csv, Dataset.read_csv, files.dict_loop),
    "zip": (
        5000,
        lambda n: Dataset.zip(numbers(n), numbers(n)),
        lambda n: zip(range(n), range(n), strict=True),
    ),
    "zip, named": (
        5000,
        lambda n: Dataset.zip(a=numbers(n), b=numbers(n)),
        lambda n: ({"a": a, "b": b} for a, b in zip(range(n), range(n), strict=True)),
    ),
    "mix": (
        5000,
        lambda n: Dataset.mix([numbers(n // 4)] * 4),
        lambda n: mixed([range(n // 4)] * 4),
    ),
    "mix, many": (
        5000,
        lambda n: Dataset.mix([numbers(50)] * (n // 50)),
        lambda n: mixed([range(50)] * (n // 50)),
    ),
    "concatenate": (
        5000,
        lambda n: numbers(0).concatenate(*[numbers(100)] * (n // 100)),
        lambda n: it.chain(*[range(100)] * (n // 100)),
    ),
    "repeat": (
        5000,
        lambda n: numbers(100).repeat(n // 100),
        lambda n: it.chain(*[range(100)] * (n // 100)),
    ),
    "map": (5000, lambda n: numbers(n).map(lambda x: x + 1), lambda n: (x + 1 for x in range(n))),
    "map, ordered": (100, lambda n: numbers(n).map([].append), lambda n: map([].append, range(n))),
    "filter": (
        5000,
        lambda n: numbers(n).filter(lambda x: x % 2),
        lambda n: (x for x in range(n) if x % 2),
    ),
    "random_map": (
        500,
        lambda n: numbers(n).random_map(jitter),
        lambda n: map(jitter, range(n), it.repeat(np.random.default_rng())),
    ),
    "flat_map": (
        5000,
        lambda n: numbers(n // 10).flat_map(tens),
        lambda n: it.chain.from_iterable(map(tens, range(n // 10))),
    ),
    "interleave": (
        400,
        lambda n: numbers(n // 10).interleave(tens),
        lambda n: (
            x for c in chunks(map(tens, range(n // 10)), 4) for x in it.chain(*zip(*c, strict=True))
        ),
    ),
    "flat_map, generators": (
        100,
        lambda n: numbers(n // 2).flat_map(twice),
        lambda n: it.chain.from_iterable(map(twice, range(n // 2))),
    ),
    "flat_map, small files": reader(
        500, small_files, lambda p: Dataset.list_files(p).flat_map(Dataset.read_csv), each_file
    ),
    "interleave, small files": reader(
        500, small_files, lambda p: Dataset.list_files(p).interleave(Dataset.read_csv), each_file
    ),
    "scan": (
        5000,
        lambda n: numbers(n).scan(lambda total, x: (total + x, total + x), 0),
        lambda n: it.accumulate(range(n), lambda total, x: total + x),
    ),
    "take_while": (
        5000,
        lambda n: Dataset.counter().take_while(lambda x: x < n),
        lambda n: it.takewhile(lambda x: x < n, it.count()),
    ),
    "unique": (5000, lambda n: numbers(n).unique(), lambda n: unique(range(n))),
    "batch": (5000, lambda n: numbers(n).batch(32), lambda n: map(np.array, chunks(range(n), 32))),
    "batch, rows": (
        5000,
        lambda n: Dataset.from_arrays(ROWS[:n]).batch(32),
        lambda n: (ROWS[i : i + 32].copy() for i in range(0, n, 32)),
    ),
    "batch, dicts": (
        5000,
        lambda n: Dataset.from_iterable(RECORDS[:n]).batch(32),
        lambda n: map(collated, chunks(RECORDS[:n], 32)),
    ),
    "batch, timeout": (
        5000,
        lambda n: numbers(n).batch(32, timeout=1),
        lambda n: map(np.array, chunks(range(n), 32)),
    ),
    "padded_batch": (
        5000,
        lambda n: Dataset.from_iterable(RAGGED[:n]).padded_batch(32),
        lambda n: map(padded, chunks(RAGGED[:n], 32)),
    ),
    "bucket_by_sequence_length": (
        2000,
        lambda n: Dataset.from_iterable(RAGGED[:n]).bucket_by_sequence_length(len, [20, 40], 32),
        lambda n: (padded(rows) for _, rows in groups(RAGGED[:n], lambda x: len(x) // 20, 32)),
    ),
    "unbatch": (
        5000,
        lambda n: Dataset.from_arrays(ROWS[:n].reshape(-1, 50, 16)).unbatch(),
        lambda n: it.chain.from_iterable(ROWS[:n].reshape(-1, 50, 16)),
    ),
    "window": (5000, lambda n: numbers(n).window(8), lambda n: chunks(range(n), 8)),
    "window, sliding": (
        2000,
        lambda n: numbers(n).window(64, 1, drop_remainder=True),
        lambda n: sliding(range(n), 64),
    ),
    "group_by_window": (
        5000,
        lambda n: numbers(n).group_by_window(lambda x: x % 100, 16),
        lambda n: groups(range(n), lambda x: x % 100, 16),
    ),
    "shuffle": (5000, lambda n: numbers(n).shuffle(), lambda n: random.sample(range(n), n)),
    "shuffle, rows, batch": (
        5000,
        lambda n: Dataset.from_arrays(ROWS[:n]).shuffle().batch(50),
        lambda n: map(ROWS.__getitem__, np.random.permutation(n).reshape(-1, 50)),
    ),
    "shuffle, buffer": (
        5000,
        lambda n: stream(n).shuffle(n // 10),
        lambda n: buffered(range(n), n // 10),
    ),
    "split": (
        5000,
        lambda n: stream(n).split([0.8, 0.2])[0],
        lambda n: (x for x in range(n) if random.random() < 0.8),
    ),
    "shard": (5000, lambda n: stream(n).shard(4, 1), lambda n: it.islice(it.count(), 1, n, 4)),
    "shard, even": (
        5000,
        lambda n: stream(n).shard(4, 1, even=True),
        lambda n: it.islice(it.count(), 1, n, 4),
    ),
    "skip": (5000, lambda n: stream(n).skip(n // 2), lambda n: it.islice(it.count(), n // 2, n)),
    "enumerate": (5000, lambda n: stream(n).enumerate(), lambda n: enumerate(range(n))),
    "prefetch": (5000, lambda n: numbers(n).prefetch(), range),
    "ignore_errors": (
        2000,
        lambda n: numbers(n).map(lambda x: 1 / (x % 100)).ignore_errors(),
        lambda n: (1 / (x % 100) for x in range(n) if x % 100),
    ),
    "cache": (
        5000,
        lambda n: Dataset.from_arrays(ROWS[:n]).cache(),
        lambda n: map(np.copy, ROWS[:n]),
    ),
    "cache, on disk": (
        5000,
        lambda n: Dataset.from_arrays(ROWS[:n]).cache(Path(FOLDER.name, f"c{n}"), key=""),
        lambda n: map(np.copy, ROWS[:n]),
    ),
}
if crc32c := peer("google_crc32c"):
    CASES["read_tfrecord"] = reader(2000, tfrecord, Dataset.read_tfrecord, files.record_loop)
if arrow := peer("pyarrow.parquet"):
    CASES["read_parquet"] = reader(
        2000, parquet, Dataset.read_parquet, lambda p: arrow.read_table(p).to_pylist()
    )
if torch := peer("torch"):
    CASES["prefetch_to_device"] = (
        100,
        lambda n: Dataset.from_arrays(ROWS[:n]).prefetch_to_device("cpu"),
        lambda n: map(torch.tensor, ROWS[:n]),
    )


def plain_for(items):
    for _ in items:
        pass


async def async_for(dataset):
    async for _ in dataset:
        pass


async def get_next(dataset):
    async with dataset.iterator() as iterator:
        try:
            while True:
                await iterator.get_next()
        except OutOfRangeError:
            pass


async def times(count, make, plain, rounds=5):
    """Return the best nanoseconds for each element read: plain, then in each of the three ways."""
    dataset = make(count)  # a cache is written in the first round, and read in the best
    runs = [
        lambda: plain_for(plain(count)),
        lambda: async_for(dataset),
        lambda: asyncio.to_thread(plain_for, dataset),
        lambda: get_next(dataset),
    ]
    seconds = [[await timed(run) for run in runs] for _ in range(rounds)]
    return np.min(seconds, axis=0) * 1e9 / count


async def main():
    print("Nanoseconds for each element read, at the larger size. Ratio: `async for` over plain.")
    print("Growth: the most that ten times the elements multiplied a time by. 10 is linear.\n")
    titles = "elements", "plain", "async for", "for", "get_next", "ratio", "growth"
    print(f"{'':<26}" + "".join(f"{title:>10}" for title in titles))
    for name, (count, make, plain) in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            small, large = await times(count, make, plain), await times(10 * count, make, plain)
            figures = "".join(f"{each:>10,.0f}" for each in (10 * count, *large))
            growth = 10 * max(large[1:] / small[1:])
            print(f"{name:<26}{figures}{large[1] / large[0]:>10.1f}{growth:>10.1f}", flush=True)


if __name__ == "__main__":
    with FOLDER:
        asyncio.run(main())
