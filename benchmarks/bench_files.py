"""Each file reader beside a plain loop, pyarrow and tf.data. Every contestant yields every record.

Name parts as arguments to time only those: lines, jsonl, csv, small, awkward, parquet, tfrecord,
example.
"""

import asyncio
import csv
import gzip
import json
import struct
import sys
import tempfile
from pathlib import Path

from aiorun import Dataset, parse_example
from benchmarks.harness import compare, loop_lag, peer

ROWS = 200_000
TF_ROWS = 3_000  # tf.data hands over one element at a time, so it gets a shorter run


def rows(count):
    return [
        {"id": i, "score": i / 7, "label": f"c{i % 9}", "text": f"word{i} " * 8}
        for i in range(count)
    ]


def drain(records):
    for _ in records:
        pass


async def race(title, dataset, plain, tf_dataset=None, count=ROWS):
    async def ours():
        async for _ in dataset:
            pass

    async def in_batches():
        async for batch in dataset.batch(256, collate=list):
            drain(batch)

    contestants = {
        "aiorun, async for": ours,
        "aiorun, for": lambda: asyncio.to_thread(drain, dataset),
    }
    contestants["aiorun, lists of 256"] = in_batches
    contestants |= {name: lambda read=read: drain(read()) for name, read in plain.items()}
    counts = dict.fromkeys(contestants, count)
    if tf_dataset is not None:
        contestants["tf.data"] = lambda: drain(tf_dataset.take(TF_ROWS))
        counts["tf.data"] = TF_ROWS
    await compare(title, contestants, items=counts, rounds=3)
    async with loop_lag(title):
        await ours()


def line_loop(path, open=open):
    with open(path, "rt", encoding="utf-8") as file:
        for line in file:
            yield line.rstrip("\n")


def dict_loop(*paths):
    for path in paths:
        with open(path, encoding="utf-8", newline="") as file:
            yield from csv.DictReader(file)


def write_csv(path, records):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


async def lines(path, tf):
    path.write_text("".join(row["text"] + "\n" for row in rows(ROWS)) * 5)
    theirs = tf and tf.data.TextLineDataset(str(path))
    plain = {"plain loop": lambda: line_loop(path)}
    await race("Lines", Dataset.read_lines(path), plain, theirs, 5 * ROWS)


async def jsonl(path, tf):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows(ROWS)))

    def loop():
        with open(path, encoding="utf-8") as file:
            yield from map(json.loads, file)

    plain = {"plain loop": loop}
    if arrow := peer("pyarrow.json"):
        plain["pyarrow"] = lambda: arrow_rows(arrow.open_json(path))
    await race("JSON Lines", Dataset.read_jsonl(path), plain)


async def csv_(path, tf):
    write_csv(path, rows(ROWS))

    def loop():
        with open(path, encoding="utf-8", newline="") as file:
            reader = csv.reader(file)
            next(reader)
            for id, score, label, text in reader:
                yield {"id": int(id), "score": float(score), "label": label, "text": text}

    def dict_reader():
        with open(path, encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                row["id"], row["score"] = int(row["id"]), float(row["score"])
                yield row

    plain = {"plain loop, csv.reader": loop, "plain loop, csv.DictReader": dict_reader}
    if arrow := peer("pyarrow.csv"):
        plain["pyarrow"] = lambda: arrow_rows(arrow.open_csv(path))
    columns = tf and [tf.int64, tf.float64, tf.string, tf.string]
    theirs = tf and tf.data.experimental.CsvDataset(str(path), columns, header=True)
    await race("CSV", Dataset.read_csv(path, types={"id": int, "score": float}), plain, theirs)


async def small(path, tf, files=1000):
    path.mkdir()
    for number in range(files):
        (path / f"{number}.csv").write_text("id,label\n" + f"{number},word\n" * 10)

    plain = {"plain loop, csv.DictReader": lambda: dict_loop(*sorted(path.iterdir()))}
    await race("CSV files of ten rows", Dataset.read_csv(path), plain, count=10 * files)
    shuffled = Dataset.list_files(path).shuffle(seed=0).flat_map(Dataset.read_csv)
    await race("The same files, shuffled", shuffled, plain, count=10 * files)


async def awkward(path, tf):
    for title, records in {
        "CSV of 300 columns": [{f"c{j}": i * j for j in range(300)} for i in range(2000)],
        "CSV with quotes and line ends in its cells": [
            row | {"text": 'é "a",\nb ' * 8} for row in rows(ROWS // 4)
        ],
    }.items():
        write_csv(path, records)
        plain = {"plain loop, csv.DictReader": lambda: dict_loop(path)}
        await race(title, Dataset.read_csv(path), plain, count=len(records))

    path.write_text(("word " * 6000 + "\n") * 2000)
    plain = {"plain loop": lambda: line_loop(path)}
    await race("Lines of 30 kB", Dataset.read_lines(path), plain, count=2000)

    path.write_bytes(gzip.compress("".join(f"слово {i} 語\n" for i in range(ROWS)).encode()))
    plain = {"plain loop": lambda: line_loop(path, gzip.open)}
    await race("Lines, not ASCII, in gzip", Dataset.read_lines(path, compression="gzip"), plain)


async def parquet(path, tf):
    if pq := peer("pyarrow.parquet"):
        pq.write_table(peer("pyarrow").Table.from_pylist(rows(ROWS)), path, row_group_size=50_000)
        plain = {"plain loop, pyarrow": lambda: arrow_rows(pq.ParquetFile(path).iter_batches(2048))}
        await race("Parquet", Dataset.read_parquet(path), plain)


def arrow_rows(batches):
    for batch in batches:
        yield from batch.to_pylist()


def masked(crc):
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def record_loop(path):
    crc = peer("google_crc32c").value
    with open(path, "rb") as file:
        while header := file.read(12):
            length, checksum = struct.unpack("<QI", header)
            assert masked(crc(header[:8])) == checksum
            record = file.read(length)
            assert masked(crc(record)) == int.from_bytes(file.read(4), "little")
            yield record


def write_examples(path, tf, count):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for i in range(count):
            example = tf.train.Example()
            features = example.features.feature
            features["id"].int64_list.value.append(i)
            features["x"].float_list.value.extend([i / 7] * 64)
            features["text"].bytes_list.value.append(b"word " * (i % 50))
            writer.write(example.SerializeToString())


async def tfrecord(path, tf, count=50_000):
    if tf:
        write_examples(path, tf, count)
        plain = {"plain loop": lambda: record_loop(path)}
        theirs = tf.data.TFRecordDataset(str(path))
        await race("TFRecord", Dataset.read_tfrecord(path), plain, theirs, count)


async def example(path, tf, count=10_000):
    if not tf:
        return
    write_examples(path, tf, count)
    fixed = tf.io.FixedLenFeature
    spec = {"id": fixed([1], tf.int64), "x": fixed([64], tf.float32), "text": fixed([1], tf.string)}
    ours = Dataset.read_tfrecord(path).map(parse_example)
    theirs = tf.data.TFRecordDataset(str(path)).map(
        lambda record: tf.io.parse_single_example(record, spec), tf.data.AUTOTUNE
    )
    plain = {"plain loop": lambda: map(parse_example, record_loop(path))}
    await race("TFRecord, parsed", ours, plain, theirs, count)

    batched = tf.data.TFRecordDataset(str(path)).batch(256)
    batched = batched.map(lambda records: tf.io.parse_example(records, spec), tf.data.AUTOTUNE)
    contestants = {
        "aiorun": lambda: asyncio.to_thread(drain, ours.batch(256)),
        "tf.data, parse then batch": lambda: drain(theirs.batch(256)),
        "tf.data, batch then parse": lambda: drain(batched),
    }
    await compare("TFRecord, parsed, in batches of 256", contestants, items=count, rounds=3)


async def main():
    tf = peer("tensorflow")
    with tempfile.TemporaryDirectory() as folder:
        for bench in lines, jsonl, csv_, small, awkward, parquet, tfrecord, example:
            if (name := bench.__name__.rstrip("_")) in (sys.argv[1:] or [name]):
                await bench(Path(folder, name), tf)


if __name__ == "__main__":
    asyncio.run(main())
