"""The peers' side of `bench_datasets`. Each function returns `{name: (run, elements)}`.

A peer is given the same functions as aiorun, in each of its settings that might be the best.
Workers that it can keep between passes are kept. Slow peers get fewer elements.
"""

import asyncio
import multiprocessing
import os
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import numpy as np

from aiorun import current_runtime
from benchmarks.dataset_work import (
    decode,
    double,
    featurize,
    featurize_all,
    fetch,
    keep,
    standardize,
)
from benchmarks.harness import peer

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
CPUS = current_runtime().cpus


def drain(iterable):
    return lambda: deque(iterable, 0)


def drain_async(iterable):
    async def run():
        async for _ in iterable:
            pass

    return run


def drain_aiostream(stream):
    async def run():
        async with stream.stream() as elements:
            async for _ in elements:
                pass

    return run


class Mapped:
    def __init__(self, fn, items):
        self.fn, self.items = fn, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.fn(self.items[index])


def data_loader(fn, items, size):
    if not (torch := peer("torch")):
        return {}
    loader = torch.utils.data.DataLoader(
        Mapped(fn, items), size, num_workers=CPUS, persistent_workers=True
    )
    return {f"DataLoader, {CPUS} workers": (drain(loader), len(items))}


def grain_readers(build, items, size, threads=(0,), processes=False):
    """`build` adds the steps before the batch."""
    if not (grain := peer("grain")):
        return {}
    peer("absl.flags").FLAGS.mark_as_parsed()
    dataset = build(grain.MapDataset.source(items))
    found = {}
    for count in threads:
        reader = dataset.to_iter_dataset(grain.ReadOptions(count, 64 * count)).batch(size)
        found[f"Grain, {count} threads"] = drain(reader), len(items)
    if processes:  # its workers end with a pass, so this reads an endless one in parts
        endless = dataset.repeat().to_iter_dataset(grain.ReadOptions(0, 0)).batch(size)
        batches = iter(endless.mp_prefetch(grain.MultiprocessingOptions(num_workers=CPUS)))
        count = len(items) // size
        found[f"Grain, {CPUS} workers"] = lambda: deque(islice(batches, count), 0), count * size
    return found


def tf_data(name, count, build):
    if not (tf := peer("tensorflow")):
        return {}
    return {name: (drain(build(tf).prefetch(tf.data.AUTOTUNE)), count)}


def trivial():
    def build(tf):
        return tf.data.Dataset.range(20_000).map(double).filter(keep).batch(256)

    def plain_loop():
        batch = []
        for x in range(1_000_000):
            if keep(y := double(x)):
                batch.append(y)
                if len(batch) == 256:
                    np.array(batch)
                    batch = []

    found = {"plain loop": (plain_loop, 1_000_000)}
    if streamable := peer("streamable"):
        batches = streamable.stream(range(300_000)).map(double).filter(keep).group(256)
        found["streamable"] = drain_async(batches.map(np.array)), 300_000
    if aiostream := peer("aiostream"):
        ops = aiostream.stream
        kept = ops.filter(ops.map(ops.iterate(range(20_000)), double), keep)
        found["aiostream"] = drain_aiostream(ops.map(ops.chunks(kept, 256), np.array)), 20_000
    found |= grain_readers(lambda source: source.map(double).filter(keep), range(50_000), 256)
    return found | tf_data("tf.data", 20_000, build)


def rows(data):
    def build(tf):
        def in_tensorflow(row):
            return (row - tf.reduce_mean(row)) / tf.math.reduce_std(row)

        return tf.data.Dataset.from_tensor_slices(data).map(in_tensorflow).batch(256)

    return (
        data_loader(standardize, data, 256)
        | grain_readers(lambda source: source.map(standardize), data, 256, processes=True)
        | tf_data("tf.data, its own kernels", len(data), build)
    )


def text(texts):
    def build(tf):
        def call(text):
            return tf.numpy_function(lambda raw: featurize(raw.decode()), [text], tf.float32)

        return tf.data.Dataset.from_tensor_slices(texts[:2000]).map(call).batch(64)

    return (
        data_loader(featurize, texts, 64)
        | grain_readers(lambda source: source.map(featurize), texts, 64, (), processes=True)
        | tf_data("tf.data", 2000, build)
    )


def images(jpegs):
    def build(tf):
        def in_tensorflow(jpeg):
            image = tf.image.resize(tf.io.decode_jpeg(jpeg), (224, 224), antialias=True)
            return tf.cast(image, tf.uint8)

        source = tf.data.Dataset.from_tensor_slices(jpegs)
        return source.map(in_tensorflow, tf.data.AUTOTUNE).batch(32)

    return (
        data_loader(decode, jpegs, 32)
        | grain_readers(lambda source: source.map(decode), jpegs, 32, (CPUS, 2 * CPUS))
        | tf_data("tf.data, its own kernels", len(jpegs), build)
    )


def calls(count, at_once):
    found = {}
    if streamable := peer("streamable"):
        results = streamable.stream(range(count)).map(fetch, concurrency=at_once)
        found["streamable"] = drain_async(results), count
    if aiostream := peer("aiostream"):
        ops = aiostream.stream
        results = ops.map(ops.iterate(range(count // 4)), fetch, task_limit=at_once)
        found["aiostream"] = drain_aiostream(results), count // 4
    return found


def process_pool():
    return ProcessPoolExecutor(CPUS, multiprocessing.get_context("spawn"))


def mixed(texts, at_once, pool):
    async def in_process(batch):
        return await asyncio.wrap_future(pool.submit(featurize_all, batch))

    found = {}
    if streamable := peer("streamable"):
        fetched = streamable.stream(texts).map(fetch, concurrency=at_once)
        on_loop = fetched.map(featurize).group(64).map(np.array)
        found["streamable, on the loop"] = drain_async(on_loop), len(texts)
        # Batching first makes each trip worth its cost, but needs a function of a whole batch.
        by_batch = fetched.group(64).map(in_process, concurrency=2 * CPUS)
        found["streamable, batches to a pool"] = drain_async(by_batch), len(texts)
    if spdl := peer("spdl.pipeline"):

        def run_spdl():
            builder = spdl.PipelineBuilder().add_source(texts[:2048])
            builder = builder.pipe(fetch, concurrency=at_once).aggregate(64)
            builder = builder.pipe(featurize_all, concurrency=2 * CPUS, executor=pool)
            pipeline = builder.add_sink(4).build(num_threads=CPUS)
            with pipeline.auto_stop():
                deque(pipeline, 0)

        found["SPDL, batches to a pool"] = run_spdl, 2048
    return found
