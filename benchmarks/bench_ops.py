"""What an op call costs on each device, and what measuring its calls gains."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import anyio.to_process
import anyio.to_thread
import numpy as np

import aiorun
from aiorun.runtime import close_default_runtime
from benchmarks.harness import compare, loop_lag


def add_one(x):
    return x + 1


async def add_one_async(x):
    return x + 1


async def with_timeout(x):
    async with asyncio.timeout(30):
        return await add_one_async(x)


def count_primes(limit):
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


async def clients(count, calls, fn, argument=1):
    """Make `calls` calls in all, from `count` clients that each wait for their last."""
    turns = iter(range(calls))

    async def client():
        for _ in turns:
            await fn(argument)

    await asyncio.gather(*(client() for _ in range(count)))


async def race(title, fns, count, calls, argument=1, rounds=5):
    runs = {name: partial(clients, count, calls, fn, argument) for name, fn in fns.items()}
    await compare(title, runs, items=calls, rounds=rounds)


async def overhead():
    on_loop = {
        "op": aiorun.op(add_one_async),
        "plain await": add_one_async,
        "op, timeout": aiorun.op(add_one_async, timeout=30),
        "op, timeout + retries + limit": aiorun.op(add_one_async, timeout=30, retries=3, limit=8),
        "asyncio.timeout": with_timeout,
    }
    await race("A coroutine", on_loop, 1, 2000)
    on_thread = {
        "op": aiorun.op(add_one),
        "op, timeout": aiorun.op(add_one, timeout=30),
        "run_blocking": partial(aiorun.current_runtime().run_blocking, add_one),
        "anyio.to_thread": partial(anyio.to_thread.run_sync, add_one),
        "asyncio.to_thread": partial(asyncio.to_thread, add_one),
    }
    for count in (1, 128):
        await race(f"A trivial def on a thread, {count} at once", on_thread, count, 600)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        in_process = {
            "op": aiorun.op(abs, on="process"),
            "ProcessPoolExecutor": partial(asyncio.get_running_loop().run_in_executor, pool, abs),
            "anyio.to_process": partial(anyio.to_process.run_sync, abs),
        }
        for count in (1, 128):
            await race(f"A trivial def in a process, {count} at once", in_process, count, 300)


async def waiting():
    fns = {
        "op": aiorun.op(time.sleep),
        "anyio.to_thread": partial(anyio.to_thread.run_sync, time.sleep),
    }
    await race("A def that waits 20 ms, 128 at once", fns, 128, 400, 0.02, rounds=3)


async def model(runtime="the default runtime"):
    rng = np.random.default_rng(0)
    layers = [rng.random(shape, np.float32) for shape in [(768, 2048), (2048, 1536), (1536, 256)]]

    def predict(x):
        for weights in layers:
            x = np.tanh(x @ weights)
        return x

    x, as_op = np.ones(768, np.float32), aiorun.op(predict)
    plain = partial(anyio.to_thread.run_sync, predict)
    runs = {
        "op, 128 clients": partial(clients, 128, 400, as_op, x),
        "op, 1 client": partial(clients, 1, 400, as_op, x),
        "anyio.to_thread, 1 client": partial(clients, 1, 400, plain, x),
    }
    await compare(f"A NumPy model of 5 M weights, {runtime}", runs, items=400)
    # Apart and short, since it can be a hundred times slower.
    await race(
        "The same without a CPU budget, 40 clients", {"anyio.to_thread": plain}, 40, 40, x, rounds=1
    )


async def model_on_one_blas_thread():
    async with aiorun.Runtime(intra_op_threads=1):
        await model("intra_op_threads=1")


async def pure_python():
    auto = aiorun.op(count_primes)
    fns = {
        "op, no settings": auto,
        "op, on='process'": aiorun.op(count_primes, on="process"),
        "asyncio.to_thread": partial(asyncio.to_thread, count_primes),
    }
    await race("Pure Python that holds the GIL, 32 at once", fns, 32, 150, 6000, rounds=3)
    async with loop_lag("op, no settings"):
        await clients(32, 150, auto, 6000)


if __name__ == "__main__":
    for benchmark in (overhead, waiting, model, model_on_one_blas_thread, pure_python):
        asyncio.run(benchmark())
        close_default_runtime()
