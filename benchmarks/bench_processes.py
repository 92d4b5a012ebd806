"""Worker processes: large arrays both ways, the cost of a small call, and how busy workers stay."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import aiorun
from aiorun.workers.processes import ProcessPool, ship
from benchmarks.harness import compare, loop_lag, peer

WORKERS = 2


def spin(seconds):
    """Use this much CPU time."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


async def large_arrays(executor):
    negative = aiorun.op(np.negative, on="process")
    for megabytes in (64, 1):
        array = np.random.default_rng(0).random(megabytes * 2**20 // 8)
        contestants = {
            "aiorun": lambda a=array: negative(a),
            "ProcessPoolExecutor": lambda a=array: executor.submit(np.negative, a).result(),
        }
        if joblib := peer("joblib"):
            parallel = joblib.Parallel(WORKERS)
            contestants["joblib"] = lambda a=array, run=parallel, task=joblib.delayed: run(
                [task(np.negative)(a)]
            )
        await compare(f"A {megabytes} MB array to a process and one back", contestants)
        async with loop_lag("aiorun"):
            for _ in range(5):
                assert (await negative(array))[-1] == -array[-1]


async def small_calls(pool, executor, calls=1000):
    loop = asyncio.get_running_loop()
    shipped, op = ship(abs), aiorun.op(abs, on="process")
    ways = {
        "aiorun op": op,
        "aiorun pool": lambda x: pool.run(shipped, x),
        "run_in_executor": lambda x: loop.run_in_executor(executor, abs, x),
    }

    async def one_by_one(call):
        for x in range(calls):
            await call(x)

    async def at_once(call):
        await asyncio.gather(*map(call, range(calls)))

    for title, drive in (("one after another", one_by_one), ("all at once", at_once)):
        contestants = {name: lambda c=call, d=drive: d(c) for name, call in ways.items()}
        await compare(f"Small calls, {title}", contestants, items=calls, rounds=3)


async def short_tasks(pool, executor, seconds=0.002, calls=400):
    loop = asyncio.get_running_loop()
    shipped = ship(spin)

    async def drive(call):
        async def lane():
            for _ in range(calls // (2 * WORKERS)):
                await call(seconds)

        await asyncio.gather(*(lane() for _ in range(2 * WORKERS)))

    warm = await compare(
        f"{seconds * 1e3:g} ms tasks, {2 * WORKERS} in flight",
        {
            "aiorun pool": lambda: drive(lambda x: pool.run(shipped, x)),
            "run_in_executor": lambda: drive(lambda x: loop.run_in_executor(executor, spin, x)),
        },
        items=calls,
        rounds=3,
    )
    for name, each in warm.items():
        print(f"  workers busy, {name}: {seconds / WORKERS / each:.0%}")


async def main():
    pool = ProcessPool(WORKERS)
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as executor:
        async with aiorun.Runtime(processes=WORKERS):
            await large_arrays(executor)
            await small_calls(pool, executor)
            await short_tasks(pool, executor)
    pool.close()


if __name__ == "__main__":
    asyncio.run(main())
