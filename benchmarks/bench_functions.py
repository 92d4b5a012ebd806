"""Graph functions beside NumPy, numexpr and TensorFlow, on small and large inputs."""

import asyncio
import logging
import sys
import time
import tracemalloc

import numpy as np

import aiorun
from benchmarks import programs
from benchmarks.harness import compare, loop_lag, peer, timed


def twelve_ops(x, y, xp=np):
    return ((x * y + x) * 0.5 - y) * (x - 1.5) / (xp.sqrt(xp.abs(y)) + 1.0) + x * x


def with_tanh(x, y, xp=np):
    return xp.tanh((x * y + x) * 0.5 - y) * (x - 1.5) + xp.sqrt(xp.abs(y)) * 2.0


def long_chain(x, xp=np):
    for _ in range(1250):
        x = xp.tanh(x * 0.99 + 0.01) * 1.01 - 0.001
    return x


def floats(size):
    return np.random.default_rng(0).standard_normal((2, size), np.float32)


def repeated(count, call):
    def run():
        for _ in range(count):
            call()

    return run


def awaited(count, call):
    async def run():
        for _ in range(count):
            await call()

    return run


async def fusion():
    await fuse(twelve_ops, "((x * y + x) * a - y) * (x - b) / (sqrt(abs(y)) + one) + x * x")
    await fuse(with_tanh, "tanh((x * y + x) * a - y) * (x - b) + sqrt(abs(y)) * two")


async def fuse(program, text):
    x, y = floats(8_000_000)
    fused = aiorun.function(program)
    contestants = {"aiorun": lambda: fused(x, y), "NumPy": lambda: program(x, y)}
    if numexpr := peer("numexpr"):
        # Python's floats would make it compute in double precision.
        names = dict(zip(("a", "b", "one", "two"), np.float32([0.5, 1.5, 1, 2]), strict=True))
        contestants["numexpr"] = lambda: numexpr.evaluate(text, names | {"x": x, "y": y})
    if tf := peer("tensorflow"):
        tensors = tf.constant(x), tf.constant(y)
        plain = tf.function(lambda x, y: program(x, y, tf))
        compiled = tf.function(lambda x, y: program(x, y, tf), jit_compile=True)
        contestants["tf.function, on its own tensors"] = lambda: plain(*tensors)
        contestants["XLA, on its own tensors"] = lambda: compiled(*tensors)
        contestants["XLA, from and to NumPy"] = lambda: compiled(x, y).numpy()
    await compare(f"{program.__name__}: 12 ops on 8 M float32", contestants, rounds=11)

    tracemalloc.start()
    result = await fused(x, y)
    print(f"  peak memory: {tracemalloc.get_traced_memory()[1] / result.nbytes:.2f}x the output")
    tracemalloc.stop()
    assert np.array_equal(result, program(x, y))
    async with loop_lag("fused calls"):
        await awaited(50, lambda: fused(x, y))()


async def overhead(calls=2000):
    x, y = floats(16)
    function = aiorun.function(twelve_ops)
    graph = function.trace(x, y)
    contestants = {
        "aiorun": awaited(calls, lambda: function(x, y)),
        "aiorun, as a Graph": awaited(calls, lambda: graph(x, y)),
        "NumPy": repeated(calls, lambda: twelve_ops(x, y)),
    }
    if tf := peer("tensorflow"):
        theirs = tf.function(lambda x, y: twelve_ops(x, y, tf))
        tensors = tf.constant(x), tf.constant(y)
        contestants["tf.function"] = repeated(calls, lambda: theirs(x, y).numpy())
        contestants["tf.function, on its own tensors"] = repeated(calls, lambda: theirs(*tensors))
    await compare("The same on 16 floats, calls", contestants, items=calls)


async def long_graph():
    x = floats(16)[0]
    logging.getLogger("aiorun.functions").setLevel(logging.ERROR)  # its body is slow, of course

    async def first_call():
        async with aiorun.Runtime():  # leaving stops the optimizer, which would slow the next turn
            return await timed(lambda: aiorun.function(long_chain)(x))

    times = sorted([await first_call() for _ in range(5)])
    print(f"\nFirst call of 6,250 ops\n  aiorun, median of 5: {times[2] * 1e3:,.0f} ms")
    if tf := peer("tensorflow"):
        theirs = await timed(lambda: tf.function(lambda x: long_chain(x, tf))(x))
        print(f"  tf.function: {theirs * 1e3:,.0f} ms, {theirs / times[2]:.0f}x")

    function = aiorun.function(long_chain)
    graph = function.trace(x)
    await asyncio.gather(function(x), graph(x))
    start = time.perf_counter()
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    print(
        f"  two such graphs are optimized in the background in {time.perf_counter() - start:.2f} s"
    )
    contestants = {
        "aiorun, as a Graph": lambda: graph(x),
        "aiorun, recording each time": lambda: function(x),
        "NumPy": lambda: long_chain(x),
    }
    await compare("Later calls", contestants, rounds=25)


async def real_programs():
    for size, calls in (256, 100), (250_000, 3), (4_000_000, 1):
        for program, args in programs.with_inputs(size):
            function = aiorun.function(program)
            contestants = {
                "aiorun": awaited(calls, lambda: function(*args)),  # noqa: B023 (used at once)
                "NumPy": repeated(calls, lambda: program(*args)),  # noqa: B023
            }
            title = f"{program.__name__} on about {size:,} numbers, calls"
            await compare(title, contestants, items=calls, rounds=7)


async def main():
    for part in fusion, overhead, long_graph, real_programs:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            await part()


if __name__ == "__main__":
    asyncio.run(main())
