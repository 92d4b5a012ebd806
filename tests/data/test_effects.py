"""No effect runs unasked, out of order or after a failure."""

import asyncio
import itertools
import os
import sqlite3
import threading

import anyio
import numpy as np
import pytest

import aiorun
from aiorun import Dataset
from tests.data.helpers import Failed, assert_resumes, outcomes, read


async def settle():
    """Give whatever would run unasked every chance to."""
    for _ in range(20):
        await aiorun.current_runtime().run_blocking(int)


def logged(log, name):
    def step(x):
        log.append((name, x))
        return x

    return step


async def test_ordered_functions_alternate_and_run_only_when_asked():
    log = []
    dataset = Dataset.range(100).map(logged(log, "a")).map(lambda x: x * 1).map(logged(log, "b"))
    async with dataset.batch(2).iterator() as it:
        assert await read(it, 1) == [[0, 1]]
        await settle()
    assert log == [("a", 0), ("b", 0), ("a", 1), ("b", 1)]


@pytest.mark.parametrize("finish", [lambda d: d.batch(50), lambda d: d])
async def test_nothing_runs_past_an_error(finish):
    log = []
    dataset = Dataset.range(100).map(logged(log, "a")).map(lambda x: 1 // (x - 30))
    with pytest.raises(ZeroDivisionError):
        await finish(dataset).to_list()
    assert log[-1] == ("a", 30)


async def test_a_borrowed_iterator_is_left_where_a_plain_loop_would_leave_it():
    numbers = (x for x in range(1000))
    assert await Dataset.from_iterable(numbers).take(3).to_list() == [0, 1, 2]
    assert await Dataset.from_iterable(numbers).take_while(lambda x: x < 5).to_list() == [3, 4]
    assert await Dataset.from_iterable(numbers).batch(2, collate=list).take(1).single() == [6, 7]
    assert next(numbers) == 8


async def test_a_proof_does_not_cover_objects_with_code_of_their_own():
    added = []

    class Sly(int):
        def __add__(self, other):
            added.append(int(self))
            return int(self) + other

    items = [*range(50), *map(Sly, range(50, 5000))]
    async with Dataset.from_iterable(items).map(lambda x: x + 1).iterator() as it:
        assert await read(it, 53) == list(range(1, 54))
        await settle()
    assert added == [50, 51, 52]


async def test_a_generator_inside_flat_map_runs_only_when_asked():
    log = []
    dataset = Dataset.range(9).flat_map(lambda x: (log.append(y) or y for y in range(3)), pure=True)
    async with dataset.iterator() as it:
        assert await read(it, 4) == [0, 1, 2, 0]
        await settle()
    assert log == [0, 1, 2, 0]


async def test_a_function_sees_changes_to_an_array_that_it_reads():
    weights = np.zeros(2)
    firsts = []
    async for batch in Dataset.from_arrays(np.ones((96, 2))).map(lambda x: x * weights).batch(32):
        firsts.append(set(batch.ravel().tolist()))
        weights[:] += 1
    assert firsts == [{0}, {1}, {2}]


@pytest.mark.parametrize("size", [1, 3])
async def test_prefetch_reads_as_far_ahead_as_it_is_told(size):
    log = []
    async with Dataset.range(100).map(logged(log, "a")).prefetch(size).iterator() as it:
        await read(it, 2)
        while len(log) < 2 + size:
            await settle()
        await settle()
        assert len(log) == 2 + size


@pytest.mark.parametrize("kind", ["thread", "task"])
async def test_concurrency_is_reached_and_never_passed(kind):
    running, peak = set(), []
    threads, tasks = threading.Barrier(4), asyncio.Barrier(4)

    def blocking(x):
        running.add(x)
        threads.wait(30)
        peak.append(len(running))
        running.remove(x)
        return x

    async def awaiting(x):
        running.add(x)
        await tasks.wait()
        peak.append(len(running))
        running.remove(x)
        return x

    dataset = Dataset.range(24).map(blocking if kind == "thread" else awaiting, concurrency=4)
    assert await dataset.to_list() == list(range(24))
    assert max(peak) == 4


async def test_unordered_results_pass_a_slow_element():
    release = asyncio.Event()

    async def first_is_slow(x):
        if x == 0:
            await release.wait()
        return x

    async with Dataset.range(30).map(first_is_slow, 2, ordered=False).iterator() as it:
        assert await read(it, 29) == list(range(1, 30))
        release.set()
        assert await read(it) == [0]


@pytest.mark.parametrize(
    "hold",
    [
        lambda d: d.batch(4).unbatch(),
        lambda d: d.prefetch(4),
        lambda d: d.window(4).flat_map(list),
        lambda d: d.map(lambda x: x, 4),
        lambda d: d.cache(),
    ],
)
async def test_each_element_keeps_its_values_when_one_array_is_refilled(hold):
    array = np.zeros(2)

    def refill(value):
        array[:] = value
        return {"x": array}

    expected = [{"x": [i, i]} for i in range(8)]
    assert await outcomes(hold(Dataset.from_generator(lambda: map(refill, range(8))))) == expected
    assert await outcomes(hold(Dataset.range(8).map(refill))) == expected


def rows(closed):
    connection = sqlite3.connect(":memory:")
    try:
        for x in itertools.count():
            yield connection.execute("select ?", (x,)).fetchone()[0]
    finally:
        connection.close()
        closed.append(True)


@pytest.mark.parametrize("ahead", [0, 2])
async def test_a_blocking_generator_stays_on_one_thread_until_it_is_closed(ahead):
    closed = []
    dataset = Dataset.from_generator(lambda: rows(closed)).prefetch(ahead)
    async with dataset.map(lambda x: asyncio.sleep(0, x)).iterator() as it:
        assert await read(it, 20) == list(range(20))
    assert closed


def test_breaking_out_of_a_for_loop_closes_the_generator():
    closed = []
    for x in Dataset.from_generator(lambda: rows(closed)):
        if x == 3:
            break
    assert closed


async def test_an_async_generator_may_hold_a_cancel_scope_across_tasks():
    closed = asyncio.Event()

    async def numbers():
        try:
            async with anyio.create_task_group():
                for x in itertools.count():
                    with anyio.fail_after(30):
                        yield x
        except* GeneratorExit:
            closed.set()

    holder = [await asyncio.create_task(asyncio.sleep(0, aiter(Dataset.from_generator(numbers))))]
    assert [await asyncio.create_task(anext(holder[0])) for _ in range(3)] == [0, 1, 2]
    holder.clear()
    await closed.wait()


@pytest.mark.parametrize("error", [SystemExit(), asyncio.CancelledError(), StopIteration()])
@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"on": "loop"}])
async def test_errors_that_would_look_like_an_end_are_contained(error, options):
    def blocking(x):
        raise error

    async def awaiting(x):
        raise error

    def source():
        yield blocking(0)

    datasets = [Dataset.range(1).map(fn, **options) for fn in (blocking, awaiting)]
    for dataset in (*datasets, Dataset.from_generator(source)):
        with pytest.raises(RuntimeError) as caught:
            await dataset.to_list()
        assert caught.value.__cause__ is error


def fails_at_five(x):
    return {}[x] if x == 5 else x


async def fails_at_five_later(x):
    return fails_at_five(x)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (fails_at_five_later, {"concurrency": 4}),
        (fails_at_five, {"concurrency": 4}),
        (fails_at_five, {"on": "process", "pure": True}),
    ],
)
async def test_the_users_own_error_arrives_in_its_place(fn, options):
    async with Dataset.range(20).map(fn, **options).iterator() as it:
        assert await read(it, 5) == [0, 1, 2, 3, 4]
        with pytest.raises(KeyError) as caught:
            await anext(it)
        assert await read(it) == list(range(6, 20))
    note = f"in map({fn.__name__}), at element 5; built at {__file__}:"
    assert any(each.startswith(note) for each in caught.value.__notes__)
    assert "fails_at_five" in [entry.name for entry in caught.traceback]


async def test_a_batch_goes_on_around_an_error():
    dataset = Dataset.range(8).map(lambda x: {}[x] if x == 4 else x).batch(3)
    assert await outcomes(dataset) == [[0, 1, 2], Failed(KeyError(4)), [3, 5, 6], [7]]


async def test_on_error_hears_of_its_own_functions_failures_only():
    told = []

    async def tell(element, error):
        told.append((element, type(error)))

    dataset = Dataset.range(20).map(fails_at_five).map(lambda x: 1 // (x % 9), on_error=tell)
    seen = await outcomes(dataset)
    assert len(seen) == 17 and Failed(KeyError(5)) in seen
    assert told == [(x, ZeroDivisionError) for x in (0, 9, 18)]


@pytest.mark.parametrize("pure", [True, False])
async def test_a_crash_in_a_process_fails_only_its_own_element(pure):
    def crash(x):
        import os

        return os._exit(3) if x == 40 else x

    told = []
    options = {"on": "process", "pure": pure, "on_error": lambda *failure: told.append(failure)}
    assert await Dataset.range(60).map(crash, 2, **options).to_list() == [
        x for x in range(60) if x != 40
    ]
    assert [(x, error.exit_code) for x, error in told] == [(40, 3)]


async def test_closing_cancels_coroutines_and_threads():
    started, stopped = threading.Barrier(2), threading.Event()

    def busy(x):
        started.wait(30)
        try:
            while True:
                aiorun.check_cancelled()
        finally:
            stopped.set()

    reading = asyncio.create_task(Dataset.range(3).map(busy).to_list())
    await asyncio.to_thread(started.wait, 30)
    reading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reading
    assert await asyncio.to_thread(stopped.wait, 30)


async def test_draining_delivers_what_is_in_flight_and_leaves_the_rest():
    queue = asyncio.Queue()
    asking = asyncio.Event()

    async def messages():
        while True:
            if queue.empty():
                asking.set()
            yield await queue.get()

    for x in range(5):
        queue.put_nowait(x)
    async with Dataset.from_iterable(messages()).batch(3).prefetch(1).iterator() as it:
        assert await read(it, 1) == [[0, 1, 2]]
        await asking.wait()
        it.drain()
        queue.put_nowait(5)
        assert await read(it) == [[3, 4]]
    assert queue.qsize() == 1


async def test_a_timed_batch_leaves_short_and_loses_nothing():
    queue = asyncio.Queue()

    async def messages():
        while (message := await queue.get()) is not None:
            yield message

    async with Dataset.from_generator(messages).batch(100, timeout=0.01).iterator() as it:
        for x in range(3):
            queue.put_nowait(x)
            assert await read(it, 1) == [[x]]
        queue.put_nowait(None)
        assert await read(it) == []


async def test_an_endless_dataset_that_is_always_ready_lets_other_tasks_run():
    other = asyncio.create_task(asyncio.sleep(0.001))
    async for _ in Dataset.counter():
        if other.done():
            break


def reciprocal(x):
    return 1 // x


@pytest.mark.parametrize(
    "above",
    [
        Dataset.range(1).map(reciprocal).concatenate(Dataset.range(1)),
        Dataset.zip(Dataset.range(1).map(reciprocal), Dataset.range(1)),
        Dataset.range(1).flat_map(lambda _: Dataset.range(1).map(int).map(int).map(reciprocal)),
    ],
    ids=repr,
)
async def test_on_error_leaves_the_failures_of_other_branches_alone(above):
    with pytest.raises(ZeroDivisionError):
        await above.map(str, on_error=lambda element, error: None).to_list()


async def test_on_error_is_given_the_element_that_its_own_function_was():
    told = []
    shifted = Dataset.range(3).map(lambda x: x - 2)
    assert await shifted.map(reciprocal, on_error=lambda x, _: told.append(x)).to_list() == [-1, -1]
    assert told == [0]


async def test_a_function_sees_what_its_error_handler_changed():
    known = {}
    found = Dataset.range(500).map(
        lambda x: known[x // 100], on_error=lambda x, error: known.update({x // 100: x})
    )
    assert await found.to_list() == [x // 100 * 100 for x in range(500) if x % 100]


async def test_a_pure_scan_runs_many_elements_in_a_hop_and_can_be_saved_after_each():
    def totals():
        return Dataset.range(40).scan(lambda total, x: (total + x, total + 0 // (x - 9)), 0)

    async with totals().iterator() as iterator:
        loop, turns = asyncio.get_running_loop(), []
        for _ in range(9):
            mark = loop.call_soon(turns.append, None)  # it runs only if the call has to wait
            await anext(iterator)
            mark.cancel()
        assert len(turns) < 9
    assert (await assert_resumes(totals))[-1] == sum(range(39)) - 9


async def test_a_scan_runs_only_when_asked_if_anyone_could_tell():
    log = []
    step = logged(log, "step")
    async with Dataset.range(9).scan(lambda n, x: (n, step(x)), 0).iterator() as iterator:
        await iterator.get_next()
        await settle()
        assert log == [("step", 0)]
    rows = [[], []]
    filled = Dataset.from_iterable(rows).scan(lambda n, row: (n, row.append(n)), 0)
    await filled.take(1).to_list()
    assert rows == [[0], []]
    async for shared in Dataset.range(3).scan(lambda old, x: (new := [*old, x], new), ()):
        shared.append("seen")
    assert shared == [0, "seen", 1, "seen", 2, "seen"]


async def test_scan_and_reduce_run_an_op_where_it_asks():
    @aiorun.op(on="loop")
    def where(state, x):
        return threading.get_ident(), threading.get_ident()

    here = threading.get_ident()
    assert await Dataset.range(1).scan(where, None).to_list() == [here]
    assert await Dataset.range(1).reduce(where, None) == (here, here)


async def test_files_are_listed_off_the_loop(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    names = Dataset.list_files(tmp_path).map(str).repeat(2)
    threads, scandir = set(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda at: threads.add(threading.get_ident()) or scandir(at))
    assert len([name async for name in names]) == 2
    assert threads
    assert threading.get_ident() not in threads


class CountsItsJourneys:
    def __init__(self):
        self.pickled = 0

    def __reduce__(self):
        self.pickled += 1
        return int, ()


async def test_interleave_sends_its_function_to_the_processes_once():
    captured = CountsItsJourneys()
    pair = aiorun.op(on="process")(lambda x: [x, captured])
    async with aiorun.Runtime(processes=1):
        assert len(await Dataset.range(6).interleave(pair).to_list()) == 12
    assert captured.pickled == 1


async def test_a_flat_map_with_an_error_handler_resumes_inside_a_dataset():
    def make():
        numbers = Dataset.range(3).map(logged([], "ordered"))
        return numbers.flat_map(lambda x: Dataset.range(2 // x), on_error=lambda x, error: None)

    assert await assert_resumes(make) == [0, 1, 0]


async def test_an_error_below_a_filter_is_numbered_among_the_elements_that_passed():
    with pytest.raises(ZeroDivisionError) as caught:
        await (
            Dataset.range(100).filter(lambda x: x % 10 == 0).map(lambda x: 1 // (x - 70)).to_list()
        )
    assert "in map(<lambda>), at element 7;" in caught.value.__notes__[0]


async def test_a_generator_waits_for_every_buffer_below_it_whichever_began_first():
    log = []
    parts = Dataset.from_iterable([[3] * 16, map(logged(log, "a"), [1] * 50)])
    # It is slow at first, so the map's tasks start within the first pull, and the buffer's after.
    slow = parts.flat_map(lambda part: part, pure=True).map(lambda x: x**60_000 % 2)
    async with slow.iterator() as it:
        assert await read(it, 18) == [1] * 18
        await settle()
    assert len(log) == 2
