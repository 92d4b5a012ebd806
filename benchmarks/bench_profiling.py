"""What metrics and a profile add to the cheapest work, and what a full profile costs."""

import asyncio
import contextlib
import tempfile
import tracemalloc
from functools import partial

import numpy as np

import aiorun
from aiorun.runtime import close_default_runtime
from benchmarks.harness import compare, peer


@aiorun.op
async def add_one(x):
    return x + 1


@aiorun.function
def chain(x):
    return np.tanh(x @ x + 1).sum(axis=0) * 2


async def calls(fn, argument, count):
    for _ in range(count):
        await fn(argument)


async def pipeline(count):
    await aiorun.Dataset.range(count).map(lambda x: x + 1).batch(64).to_list()


async def within(watcher, work):
    with watcher():
        await work()


async def main():
    watchers = {"off": contextlib.nullcontext, "profile": aiorun.profile}
    if peer("prometheus_client"):
        from aiorun.metrics import Metrics

        watchers["metrics"] = Metrics
    for title, work, count in (
        ("An empty async op", partial(calls, add_one, 1), 20_000),
        ("A function of five tiny kernels", partial(calls, chain, np.ones((4, 4))), 1_000),
        ("range, map and batch", pipeline, 200_000),
    ):
        runs = {name: partial(within, it, partial(work, count)) for name, it in watchers.items()}
        await compare(title, runs, items=count)

    tracemalloc.start()
    with aiorun.profile() as p:
        await calls(add_one, 1, 150_000)
    print(f"\nA full profile holds {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")
    tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        saves = {kind: partial(p.save, f"{folder}/profile.{kind}") for kind in ("html", "json")}
        await compare("Saving it", saves, rounds=1)


if __name__ == "__main__":
    asyncio.run(main())
    close_default_runtime()
