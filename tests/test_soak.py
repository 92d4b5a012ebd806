"""Functions, datasets and batched calls at once, under cancels, timeouts, errors and kills.

The suite runs a few rounds. For a long run, which prints its counts and its use of resources:

    SOAK_SECONDS=900 SOAK_SEED=7 pytest -s tests/test_soak.py

The seed fixes the work and the faults that are dealt to it. Their timing is left to chance.
"""

import asyncio
import contextlib
import ctypes
import gc
import os
import random
import sys
import time
from collections import Counter

import anyio
import numpy as np
import psutil
import pytest

import aiorun
from aiorun import AUTO, Dataset, WorkerCrashedError
from tests.conftest import child_ids, segments
from tests.waiting import poll_until_cancelled, until

SECONDS = float(os.environ.get("SOAK_SECONDS", 0))
SEED = os.environ.get("SOAK_SEED", "0")
LEAST_ROUNDS = 6
HANG_SECONDS = 50
LARGE = 200_000  # an array this long goes through shared memory, and is computed in blocks
INTERRUPTED = object()


class Planned(Exception):
    """The failure of the item in `args[0]`."""


def is_bad(number):
    return number % 17 == 5


async def harass(rng, awaitable, chance=0.3):
    """Await it, but now and then give up at a random moment, in any of the usual ways."""
    if rng.random() >= chance:
        return await awaitable
    patience = rng.choice([0, 1e-4, 1e-3, 1e-2, 1e-1]) * rng.random()
    way = rng.choice(["anyio", "timeout", "cancel"])
    if way == "anyio":
        with anyio.move_on_after(patience):
            return await awaitable
    elif way == "timeout":
        try:
            async with asyncio.timeout(patience) as scope:
                return await awaitable
        except TimeoutError:
            if not scope.expired():
                raise
    else:
        task = asyncio.ensure_future(awaitable)
        await asyncio.wait([task], timeout=patience)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result()
    return INTERRUPTED


def inspect(element):
    number, array = element
    if is_bad(number):
        raise Planned(number)
    return number, array


async def inspect_later(element):
    await asyncio.sleep(element[0] % 3 / 1000)
    return inspect(element)


@aiorun.batched(max_size=8, pure=True)
def inspect_together(elements):
    return [inspect(element) for element in elements]


STEPS = [
    lambda ds: ds.map(inspect),
    lambda ds: ds.map(inspect, on="loop"),
    lambda ds: ds.map(inspect, on="thread", concurrency=3),
    lambda ds: ds.map(inspect, on="process", pure=True),
    lambda ds: ds.map(inspect, on="process", concurrency=2),
    lambda ds: ds.map(inspect_later),
    lambda ds: ds.map(inspect_later, concurrency=AUTO),
    lambda ds: ds.map(inspect_together),
    lambda ds: ds.prefetch(4),
    lambda ds: ds.batch(3, collate=list).flat_map(list),
    lambda ds: ds.interleave(lambda element: [element], cycle_length=1),
]
REORDERING_STEPS = [
    lambda ds: ds.shuffle(5, seed=1),
    lambda ds: ds.map(inspect_later, concurrency=4, ordered=False),
    lambda ds: ds.map(inspect, on="thread", concurrency=4, ordered=False),
]


async def read_a_dataset(rng, counts):
    """Every element arrives once, whole and in order, or an error does in its place."""
    total, width = rng.choice([(1, 1), (40, 1), (40, 100), (150, 1), (8, LARGE)])
    open_sources = []

    def generate():
        open_sources.append(None)
        try:
            yield from range(total)
        finally:
            open_sources.pop()

    async def generate_later():
        with contextlib.closing(generate()) as numbers:
            for number in numbers:
                await asyncio.sleep(0)
                yield number

    source = rng.choice([None, generate, generate_later])
    ds = Dataset.from_generator(source, replay=True) if source else Dataset.range(total)
    ds = ds.map(lambda number: (number, np.full(width, number)))
    steps = [rng.choice(STEPS[:8]), *rng.choices(STEPS + REORDERING_STEPS, k=rng.randrange(3))]
    for step in steps:
        ds = step(ds)

    arrived, failed, crashed = [], [], 0
    wanted = rng.choice([total + 1, total + 1, rng.randrange(total)])
    it = ds.iterator()
    while len(arrived) < wanted:
        if rng.random() < 0.02 and not crashed:  # a crash need not happen again in a replay
            state = await it.save()
            await it.aclose()
            it = ds.iterator(state=state)
            counts["restores"] += 1
        try:
            element = await harass(rng, it.get_next(), 0.1)
        except Planned as error:
            failed.append(error.args[0])
        except WorkerCrashedError:
            crashed += 1
        except aiorun.OutOfRangeError:
            assert len(arrived) + len(failed) + crashed == total
            break
        else:
            if element is INTERRUPTED:
                counts["cancelled reads"] += 1
                continue
            number, array = element
            assert array.shape == (width,) and (array == number).all()
            arrived.append(number)

    assert len({*arrived, *failed}) == len(arrived) + len(failed)
    assert all(map(is_bad, failed)) and not any(map(is_bad, arrived))
    assert arrived == sorted(arrived) or set(steps) & set(REORDERING_STEPS)
    counts.update({"elements": len(arrived), "errors": len(failed), "crashed calls": crashed})
    if rng.random() < 0.5:
        await it.aclose()
    del it  # dropping an iterator closes it too
    await until(lambda: not open_sources)


@aiorun.op(concurrent=True, limit=4)
async def fetch(number):
    await asyncio.sleep(number % 3 / 1000)
    return number


def scale(array, number):
    return array * inspect((number, array))[0]


SCALERS = [aiorun.op(on=on, pure=True)(scale) for on in ("auto", "loop", "thread", "process")]


@aiorun.op
def write(journal, word):
    journal(word)


@aiorun.function
def compute(scaler, journal, array, numbers):
    write(journal, "begun")
    total = sum(scaler(array, fetch(number)) for number in numbers)
    write(journal, "scaled")
    return np.sqrt(total + 1) * 2 - array


async def call_a_function(rng, counts):
    """The result, the error and the effects are those of plain code, as far as it got."""
    array = np.arange(float(rng.choice([3, 3, 1000, LARGE])))
    numbers = [rng.randrange(100) for _ in range(rng.randint(1, 4))]
    bad = list(filter(is_bad, numbers))
    journal = []
    try:
        result = await harass(rng, compute(rng.choice(SCALERS), journal.append, array, numbers))
    except Planned as error:
        assert error.args[0] == bad[0] and journal == ["begun"]
        counts["errors"] += 1
    except WorkerCrashedError:
        assert journal == ["begun"]
        counts["crashed calls"] += 1
    else:
        if result is INTERRUPTED:
            assert journal in ([], ["begun"], ["begun", "scaled"])
            counts["cancelled calls"] += 1
        else:
            assert not bad and journal == ["begun", "scaled"]
            np.testing.assert_array_equal(result, np.sqrt(array * sum(numbers) + 1) * 2 - array)
            counts["function results"] += 1
    await until(lambda: array.flags.writeable)  # the call has given it back


def negate(numbers):
    return [Planned(number) if is_bad(number) else -number for number in numbers]


negate_elsewhere = aiorun.batched(max_size=8, concurrency=2)(aiorun.op(on="process")(negate))


async def call_in_batches(rng, counts):
    """Each caller gets its own answer, and no item is computed twice."""
    seen = []

    def on_a_thread(numbers):
        seen.extend(numbers)
        return negate(numbers)

    async def on_the_loop(numbers):
        await asyncio.sleep(0.001)
        return on_a_thread(numbers)

    batch = aiorun.batched(max_size=rng.choice([1, 8]), max_wait=rng.choice([0, 0.002]))
    model = rng.choice([batch(on_a_thread), batch(on_the_loop), negate_elsewhere])

    async def ask(number, rng):
        await asyncio.sleep(rng.random() / 100)
        try:
            answer = await harass(rng, model(number))
        except Planned as error:
            assert error.args == (number,) and is_bad(number)
            counts["errors"] += 1
        except WorkerCrashedError:
            assert model is negate_elsewhere
            counts["crashed calls"] += 1
        else:
            assert answer is INTERRUPTED or answer == -number
            counts["cancelled calls" if answer is INTERRUPTED else "batched answers"] += 1

    await asyncio.gather(*(ask(number, random.Random(rng.random())) for number in range(24)))
    assert len(seen) == len(set(seen))


STUCK = [
    aiorun.op(on=on, timeout=0.01, limit=2)(poll_until_cancelled) for on in ("thread", "process")
]


@aiorun.op(on="process", timeout=0.01)
def ignore_cancellation():
    time.sleep(600)


async def time_out(rng, counts):
    """Work that never ends gives back its slot, its thread or its worker."""
    stuck = ignore_cancellation if SECONDS and rng.random() < 0.01 else rng.choice(STUCK)
    try:
        assert await harass(rng, stuck()) is INTERRUPTED
    except aiorun.DeadlineExceededError:
        counts["timeouts"] += 1
    except WorkerCrashedError:
        counts["crashed calls"] += 1


async def fill_in_parallel(rng, counts):
    """No block runs twice, and a loop that returns has run them all."""
    cells = aiorun.shared_array(1000, np.int64)

    def add_one(start, stop):
        cells[start:stop] += 1

    loop = aiorun.parallel_for(1000, add_one, block_size=200, on=rng.choice(["thread", "process"]))
    with contextlib.suppress(WorkerCrashedError):
        if await harass(rng, loop) is not INTERRUPTED:
            assert cells.min() == 1
            counts["parallel loops"] += 1
    assert cells.max() <= 1


JOBS = [read_a_dataset, call_a_function, call_in_batches, time_out, fill_in_parallel]


async def kill_a_worker(rng, counts, strangers):
    """Kill one of this runtime's workers: a busy one if that comes about, or any other."""
    pool = aiorun.current_runtime().processes
    await asyncio.sleep(rng.random() / 20)
    with anyio.move_on_after(0.2):
        await until(lambda: pool.load.busy == pool.size)
    if workers := sorted(set(child_ids()) - strangers):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(rng.choice(workers)).kill()
            counts["killed workers"] += 1


def bytes_allocated():
    """What malloc has handed out, without the freed memory that it keeps for each thread."""

    class Totals(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):  # only glibc has it
        return 0
    libc.mallinfo2.restype = Totals
    *_, mapped, _, _, in_heaps, _, _ = libc.mallinfo2().values
    return mapped + in_heaps


def use_of_resources():
    gc.collect()
    process = psutil.Process()
    worker_bytes = 0
    for pid in child_ids():
        with contextlib.suppress(psutil.NoSuchProcess):
            worker_bytes = max(worker_bytes, psutil.Process(pid).memory_info().rss)
    return {
        "MiB allocated": bytes_allocated() >> 20,
        "MiB resident": process.memory_info().rss >> 20,
        "MiB in a worker": worker_bytes >> 20,
        "Python blocks": sys.getallocatedblocks(),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "segments": len(segments()),
        "tasks": len(asyncio.all_tasks()),
    }


# Room for pools and caches that are still filling. A leak in each round passes it in a long run.
ALLOWED_GROWTH = {
    "MiB allocated": 20,
    "MiB resident": 300,
    "MiB in a worker": 50,
    "Python blocks": 50_000,
    "threads": 10,
    "descriptors": 10,
    "segments": 6,
    "tasks": 3,
}


@pytest.mark.timeout(SECONDS + 2 * HANG_SECONDS)
async def test_nothing_is_lost_repeated_stuck_or_leaked():
    counts, samples = Counter(), []
    strangers = set(child_ids())
    end = time.monotonic() + SECONDS
    async with aiorun.Runtime(blocking_threads=8, processes=2, memory_budget=8 << 20):
        while (number := counts["rounds"]) < LEAST_ROUNDS or time.monotonic() < end:
            async with asyncio.timeout(HANG_SECONDS), asyncio.TaskGroup() as group:
                for index, job in enumerate(JOBS * 2 + JOBS[:2] * 3):
                    name = f"{SEED}/{number}/{index}"
                    task = group.create_task(job(random.Random(name), counts), name=name)
                    task.add_done_callback(name_the_failure)
                if number % 4 == 2:
                    await kill_a_worker(random.Random(f"{SEED}/{number}"), counts, strangers)
            counts["rounds"] += 1
            if number < LEAST_ROUNDS or number % 10 == 0:
                samples.append(use_of_resources())

    print(f"\n{dict(sorted(counts.items()))}")
    third = len(samples) // 3
    for name, allowed in ALLOWED_GROWTH.items():
        levels = [sample[name] for sample in samples]
        print(f"{name}: {levels[:: max(1, len(levels) // 12)]}, at most {max(levels)}")
        assert min(levels[-third:]) <= max(levels[:third]) + allowed, name
    for kind in ("elements", "function results", "batched answers", "errors", "killed workers"):
        assert counts[kind], f"the run had no {kind}"


def name_the_failure(task):
    if not task.cancelled() and (error := task.exception()):
        error.add_note(f"in the job with the seed {task.get_name()!r}")
