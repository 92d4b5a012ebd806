"""`ThreadPool` beside asyncio's executors, and `parallel_for` beside plain code and joblib."""

import asyncio
import ctypes
import math
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np

import aiorun
from benchmarks.harness import compare, loop_lag, peer

BURST = 5000
BURSTS = 8  # in a turn, so that each contestant meets its share of full garbage collections


def small_task():
    return 1


async def small_tasks(cpus):
    loop = asyncio.get_running_loop()

    def in_bursts(start):
        async def run():
            for _ in range(BURSTS):
                await asyncio.gather(*[start(small_task) for _ in range(BURST)])

        return run

    def one_by_one(start):
        async def run():
            for _ in range(500):
                await start(small_task)

        return run

    with aiorun.ThreadPool(cpus) as pool, ThreadPoolExecutor(cpus) as executor:
        starters = {
            "ThreadPool.run": pool.run,
            "run_in_executor": lambda fn: loop.run_in_executor(executor, fn),
            "anyio.to_thread": anyio.to_thread.run_sync,
        }
        bursts = {name: in_bursts(start) for name, start in starters.items()}
        await compare(f"Bursts of {BURST:,} small tasks", bursts, items=BURSTS * BURST, rounds=3)
        singles = {name: one_by_one(start) for name, start in starters.items()}
        await compare("Small tasks, one at a time", singles, items=500)


async def spinning():
    """Time a bare hand-over to a thread and back, with and without a spin before it sleeps."""
    loop = asyncio.get_running_loop()

    def serve(inbox, spin, pause):
        while True:
            give_up = time.perf_counter() + spin
            while inbox.empty() and time.perf_counter() < give_up:
                pause()
            if (future := inbox.get()) is None:
                return
            loop.call_soon_threadsafe(future.set_result, None)

    def round_trips(spin, pause=None):
        async def run():
            inbox = queue.SimpleQueue()
            thread = threading.Thread(target=serve, args=(inbox, spin, pause))
            thread.start()
            for _ in range(500):
                inbox.put(future := loop.create_future())
                await future
            inbox.put(None)
            thread.join()

        return run

    contestants = {"sleep at once": round_trips(0), "spin 100 µs": round_trips(1e-4, small_task)}
    if hasattr(os, "sched_yield"):
        contestants["spin 100 µs, yielding the CPU"] = round_trips(1e-4, os.sched_yield)
    # Unlike the two above, a foreign call is sure to let go of the GIL.
    contestants["spin 100 µs, without the GIL"] = round_trips(1e-4, ctypes.CDLL(None).sched_yield)
    await compare("Should an idle thread spin?", contestants, items=500)


def off_loop(work, repeats):
    return lambda: asyncio.to_thread(lambda: [work() for _ in range(repeats)])


def slices(total, count):
    size = math.ceil(total / count)
    return [(start, min(total, start + size)) for start in range(0, total, size)]


async def numpy_loop(total, repeats, cpus, joblib):
    x, out = np.random.default_rng(0).random(total), np.empty(total)

    def block(start, stop):
        np.sin(x[start:stop], out=out[start:stop])

    parts = slices(total, cpus)
    with ThreadPoolExecutor(cpus) as executor:
        works = {
            "parallel_for_sync": lambda: aiorun.parallel_for_sync(total, block),
            "  with cost_per_unit": lambda: aiorun.parallel_for_sync(total, block, cost_per_unit=8),
            "plain NumPy": lambda: block(0, total),
            "ThreadPoolExecutor.map": lambda: list(executor.map(lambda p: block(*p), parts)),
        }
        counts = dict.fromkeys(works, repeats)
        if joblib:
            parallel = joblib.Parallel(cpus, backend="threading")
            works["joblib"] = lambda: parallel(joblib.delayed(block)(*part) for part in parts)
            counts["joblib"] = min(repeats, 3)
        contestants = {name: off_loop(work, counts[name]) for name, work in works.items()}
        await compare(f"Loops of np.sin over {total:,} floats", contestants, items=counts)


def count_bits(start, stop):
    return sum(bin(number).count("1") for number in range(start, stop))


async def python_loop(total, repeats, cpus, joblib):
    works = {
        "parallel_for_sync": lambda: aiorun.parallel_for_sync(total, count_bits, on="process"),
        "plain Python": lambda: count_bits(0, total),
    }
    if joblib:
        parallel, parts = joblib.Parallel(cpus), slices(total, cpus)
        works["joblib"] = lambda: parallel(joblib.delayed(count_bits)(*part) for part in parts)
    contestants = {name: off_loop(work, repeats) for name, work in works.items()}
    await compare(f"Pure-Python loops over {total:,} numbers", contestants, items=repeats)


async def main():
    cpus, joblib = aiorun.current_runtime().cpus, peer("joblib")
    await small_tasks(cpus)
    await spinning()
    for total, repeats in [(1000, 200), (100_000, 50), (8_000_000, 2)]:
        await numpy_loop(total, repeats, cpus, joblib)
    for total, repeats in [(1_000_000, 1), (20_000, 10)]:
        await python_loop(total, repeats, cpus, joblib)
    async with loop_lag("parallel_for in processes"):
        await aiorun.parallel_for(3_000_000, count_bits, on="process")


if __name__ == "__main__":
    asyncio.run(main())
