"""Timing that is fair on a noisy machine: contestants take turns, and the median counts."""

import asyncio
import gc
import importlib
import inspect
import statistics
import time
from contextlib import asynccontextmanager


def peer(name):
    """Return the module `name`, or None with a message if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"skipping {name}: not installed (`make peers` installs it)")
        return None


async def timed(run):
    """Return the seconds that `run()` takes, awaiting it if need be."""
    start = time.perf_counter()
    result = run()
    if inspect.isawaitable(result):
        await result
    return time.perf_counter() - start


async def compare(title, contestants, *, items=None, rounds=5):
    """Time each of `{name: run}`, print a table and return `{name: median seconds}`.

    The first run of each is reported apart, as cold. The last column says how many times
    faster the first contestant is. With `items` (a count, or one per name), times are per item.
    """
    counts = items if isinstance(items, dict) else dict.fromkeys(contestants, items or 1)
    times = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name, run in contestants.items():
            gc.collect()  # or it would pay for the garbage of the one before
            times[name].append(await timed(run) / counts[name])
    warm = {name: statistics.median(runs[1:]) for name, runs in times.items()}

    def show(seconds):
        return f"{1 / seconds:,.0f}/s" if items else f"{seconds * 1e3:,.3f} ms"

    first = next(iter(warm.values()))
    print(f"\n{title}\n  {'':<36}{'warm':>16}{'cold':>16}{'lead':>9}")
    for name, seconds in warm.items():
        print(f"  {name:<36}{show(seconds):>16}{show(times[name][0]):>16}{seconds / first:>8.2f}x")
    return warm


@asynccontextmanager
async def loop_lag(title):
    """Print how late a 1 ms ticker runs during the block."""
    lags = []

    async def tick():
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - due)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield
        await asyncio.sleep(0.002)  # lets a tick that was held up until now be counted
    finally:
        ticker.cancel()
    lags.sort()
    p99 = lags[int(len(lags) * 0.99)]
    print(f"  loop lag, {title}: p99 {p99 * 1e3:.1f} ms, worst {lags[-1] * 1e3:.1f} ms")
