import asyncio
import contextvars
import gc
import inspect
import os
import random
import threading
import traceback
import weakref

import cloudpickle
import numpy as np
import pytest

import aiorun
from aiorun import Dataset, tracing
from tests.waiting import Crowd, poll_until_cancelled, run_in_virtual_time, until


def all_of(predict, items):
    return asyncio.gather(*map(predict, items), return_exceptions=True)


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


class Doubler:
    """A model that keeps its batches, and holds each one until `go` is set."""

    def __init__(self, held=False):
        self.batches = []
        self.go = asyncio.Event()
        if not held:
            self.go.set()

    async def __call__(self, items):
        self.batches.append(items)
        await self.go.wait()
        return [2 * item for item in items]


def double(items):
    return [2 * item for item in items]


async def double_async(items):
    return double(items)


KINDS = {
    "def": double,
    "async def": double_async,
    "op": aiorun.op(double, retries=1),
    "function": aiorun.function(lambda items: aiorun.lazy(np.array(items)) * 2),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_caller_gets_its_own_result(kind):
    predict = aiorun.batched(KINDS[kind], max_size=8)
    assert await all_of(predict, range(50)) == list(range(0, 100, 2))


async def test_a_batch_runs_in_a_process():
    @aiorun.batched
    @aiorun.op(on="process", setup=os.getpid)
    def where(pid, items):
        return [(pid, len(items))] * len(items)

    [(pid, size)] = set(await all_of(where, range(5)))
    assert (pid != os.getpid(), size) == (True, 5)


@pytest.mark.parametrize(
    "decorate", [lambda fn: fn, aiorun.op, aiorun.function], ids=["def", "op", "function"]
)
async def test_instances_do_not_share_batches_and_are_not_kept_alive(decorate):
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @aiorun.batched
        @decorate
        def scale(self, items):
            return [(item * self.factor, len(items)) for item in items]

    two, three = Scaler(2), Scaler(3)
    results = await asyncio.gather(two.scale(1), three.scale(1), two.scale(2))
    assert results == [(2, 2), (3, 1), (4, 2)]
    alive = weakref.ref(two)
    del two
    await turns()
    gc.collect()
    assert alive() is None


def test_a_lone_call_does_not_wait():
    async def main():
        assert await aiorun.batched(Doubler())(4) == 8
        return asyncio.get_running_loop().time()

    assert run_in_virtual_time(main()) == 0


async def test_a_busy_batcher_gathers_what_arrives():
    model = Doubler(held=True)
    predict = aiorun.batched(model, max_size=3)
    calls = []
    for item in range(6):
        calls.append(asyncio.create_task(predict(item)))
        await turns()
    model.go.set()
    assert await asyncio.gather(*calls) == [0, 2, 4, 6, 8, 10]
    assert model.batches == [[0], [1, 2, 3], [4, 5]]


def test_max_wait_counts_from_the_oldest_item_and_a_full_batch_leaves_at_once():
    async def main():
        now = asyncio.get_running_loop().time

        @aiorun.batched(max_size=3, max_wait=10, key=lambda item: item[0])
        async def when(items):
            return [(now(), len(items))] * len(items)

        async def call(key, delay):
            await asyncio.sleep(delay)
            return await when((key, delay))

        return await asyncio.gather(*map(call, "aabbb", [0, 6, 1, 2, 3]))

    assert run_in_virtual_time(main()) == [(10, 2)] * 2 + [(3, 3)] * 3


def test_keys_never_mix_and_take_turns_by_age():
    model = Doubler()

    async def main():
        await all_of(aiorun.batched(model, max_size=2, key=lambda n: n % 2), [0, 2, 1, 4, 6, 8])

    run_in_virtual_time(main())  # so the clock cannot tell the items apart
    assert model.batches == [[0, 2], [1], [4, 6], [8]]


async def test_size_bounds_the_batch_and_refuses_what_cannot_fit():
    model = Doubler()
    predict = aiorun.batched(model, max_size=16, size=len)
    *results, refused = await all_of(predict, [np.ones(rows) for rows in (10, 10, 5, 40)])
    assert [result.sum() for result in results] == [20, 20, 10]
    assert [sum(map(len, batch)) for batch in model.batches] == [10, 15]
    assert isinstance(refused, aiorun.InvalidArgumentError)
    assert "size 40" in str(refused)


@pytest.mark.parametrize(
    "options", [{"size": len}, {"key": len}, {"key": lambda item: item or []}], ids=str
)
async def test_an_item_that_breaks_a_callback_fails_alone(options):
    first, bad, last = await all_of(aiorun.batched(double, **options), ["a", 0, "b"])
    assert (first, type(bad), last) == ("aa", TypeError, "bb")


async def test_a_full_queue_refuses_at_once_and_a_cancelled_call_makes_room():
    model = Doubler(held=True)
    predict = aiorun.batched(model, max_size=1, max_queue=2)
    calls = []
    for item in range(3):
        calls.append(asyncio.create_task(predict(item)))
        await turns()
    with pytest.raises(aiorun.ResourceExhaustedError, match="max_queue"):
        await predict(3)
    calls.pop().cancel()
    await turns()
    calls.append(asyncio.create_task(predict(4)))
    await turns()
    model.go.set()
    assert await asyncio.gather(*calls) == [0, 2, 8]


async def test_concurrency_bounds_the_batches_at_once():
    model = Doubler(held=True)
    calls = all_of(aiorun.batched(model, max_size=2, concurrency=3), range(10))
    await turns()
    assert model.batches == [[0, 1], [2, 3], [4, 5]]
    model.go.set()
    assert await calls == list(range(0, 20, 2))


@pytest.mark.parametrize(
    ("returned", "raised"),
    [(KeyError(), KeyError), (StopIteration(), RuntimeError), (SystemExit(), RuntimeError)],
)
async def test_an_exception_in_a_results_place_goes_to_that_caller(returned, raised):
    predict = aiorun.batched(lambda items: [item or returned for item in items])
    first, bad, last = await all_of(predict, [1, 0, 2])
    assert (first, type(bad), last) == (1, raised, 2)


def invert(items):
    return [1 / item for item in items]


async def invert_async(items):
    return invert(items)


@pytest.mark.parametrize(
    "make",
    [
        lambda: aiorun.batched(invert),
        lambda: aiorun.batched(aiorun.op(invert_async, pure=True)),
        lambda: aiorun.batched(invert_async, pure=True),
    ],
    ids=["proven", "pure op", "declared"],
)
async def test_a_pure_batch_is_split_to_find_the_culprits(make):
    results = await all_of(make(), [1, 0, 2, 4, 5, 0, 8])
    errors = [results.pop(5), results.pop(1)]
    assert results == [1, 0.5, 0.25, 0.2, 0.125]
    assert [type(error) for error in errors] == [ZeroDivisionError] * 2
    assert errors[0] is not errors[1]
    assert errors[0].__context__ is None


@pytest.mark.parametrize("width", [1, 100_000])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda rows: rows, lambda row: row),
        (lambda rows: [{"pair": (row, 0)} for row in rows], lambda result: result["pair"][0]),
    ],
)
async def test_a_reused_output_buffer_gives_nobody_anothers_result(width, pack, unpack):
    buffer = np.empty((2, width))

    @aiorun.batched(max_size=2)
    def predict(items):
        buffer[: len(items)] = np.array(items)[:, None]
        return pack(buffer[: len(items)])

    results = await all_of(predict, range(5))
    assert [unpack(result).mean() for result in results] == [0, 1, 2, 3, 4]


async def test_a_reused_tensor_gives_nobody_anothers_result():
    torch = pytest.importorskip("torch")
    buffer = torch.empty(2, 3)

    @aiorun.batched(max_size=2)
    def predict(items):
        buffer[: len(items)] = torch.tensor(items)[:, None]
        return buffer[: len(items)]

    assert [row.mean() for row in await all_of(predict, range(5))] == [0, 1, 2, 3, 4]


class RefusalError(Exception):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


@pytest.mark.parametrize(
    "error",
    [
        RefusalError(status=422),
        FileNotFoundError(2, "missing", "weights"),
        np.exceptions.AxisError(3, 2),
        ExceptionGroup("both", [KeyError(1)]),
    ],
)
async def test_a_batchs_error_carries_nothing_from_one_caller_to_another(error):
    @aiorun.batched
    async def predict(items):
        raise error

    async def call(name):
        try:
            raise LookupError(f"{name}'s secret")
        except LookupError:
            try:
                await predict(name)
            except Exception as raised:
                raised.add_note(f"{name}'s note")
                return raised

    first, second = await asyncio.gather(call("Ann"), call("Bob"))
    assert (type(first), str(first)) == (type(error), str(error))
    assert getattr(first, "status", None) == getattr(error, "status", None)
    report = "".join(traceback.format_exception(first))
    assert "raise error" in report
    assert "Bob" not in report
    assert "Ann" not in "".join(traceback.format_exception(second))


async def test_any_other_batch_is_never_run_again():
    seen = []

    @aiorun.batched
    def charge(items):
        seen.append(items)
        return invert(items)

    results = await all_of(charge, [1, 0, 2])
    assert [type(result) for result in results] == [ZeroDivisionError] * 3
    assert seen == [[1, 0, 2]]
    assert "in op charge" in results[0].__notes__[0]
    assert await charge(4) == 0.25


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, StopIteration])
async def test_a_model_cannot_stop_the_loop_or_pass_for_a_cancellation(error):
    @aiorun.batched
    async def predict(items):
        raise error

    assert [type(result) for result in await all_of(predict, [1, 2])] == [RuntimeError] * 2


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1], "1 results for a batch of 2"),
        (None, "not NoneType"),
        ({1: 1, 2: 2}, "not dict"),
        ((["cat", "dog"], [0.9, 0.8]), "not tuple"),
        (type("Table", (list,), {"columns": ()})(["label", "score"]), "not Table"),
    ],
)
async def test_wrong_results_are_a_clear_error(returned, message):
    results = await all_of(aiorun.batched(lambda items: returned, pure=True), [1, 2])
    assert all(message in str(result) for result in results)


async def test_cancelling_half_of_the_calls_harms_none_of_the_rest():
    rng, seen, too_late = random.Random(0), set(), set()

    @aiorun.batched(max_size=4)
    async def predict(items):
        seen.update(items)
        await turns(6)
        return double(items)

    calls = [asyncio.create_task(predict(item)) for item in range(200)]
    doomed = rng.sample(range(200), 100)
    for item in sorted(doomed, key=lambda item: item + rng.uniform(-15, 15)):
        await turns(rng.randrange(6))
        too_late |= {item} & seen
        calls[item].cancel()
    await asyncio.wait(calls)
    assert all(calls[item].result() == 2 * item for item in set(range(200)) - set(doomed))
    assert seen & set(doomed) == too_late
    assert 0 < len(too_late) < 100
    assert await all_of(predict, range(200)) == list(range(0, 400, 2))


async def test_a_batch_that_nobody_wants_is_cancelled_and_the_next_waits_for_its_thread():
    inside, cancelled, leave = Crowd(), threading.Event(), threading.Event()

    @aiorun.batched
    def predict(items):
        with inside:
            if items != ["next"]:
                try:
                    poll_until_cancelled()
                finally:
                    cancelled.set()
                    leave.wait()
            return items

    first, second = (asyncio.create_task(predict(item)) for item in "ab")
    await until(lambda: inside.now)
    first.cancel()
    assert not await asyncio.to_thread(cancelled.wait, 0.02)
    second.cancel()
    await until(cancelled.is_set)
    later = asyncio.create_task(predict("next"))
    await asyncio.wait([later], timeout=0.05)
    leave.set()
    assert (await later, inside.peak) == ("next", 1)


async def test_a_model_that_calls_itself_gets_an_error_and_does_not_hang():
    @aiorun.batched
    async def predict(items):
        return [await predict(item) for item in items]

    with pytest.raises(aiorun.FailedPreconditionError, match="its own batch"):
        await predict(1)


async def test_no_context_reaches_the_model_or_another_batch():
    user = contextvars.ContextVar("user", default=None)

    @aiorun.batched(max_size=2)
    async def predict(items):
        seen = user.get()
        user.set("the model")
        return [seen] * len(items)

    async def call(name):
        user.set(name)
        return await predict(name), user.get()

    assert await all_of(call, "abc") == [(None, "a"), (None, "b"), (None, "c")]


async def test_closing_the_runtime_fails_running_and_queued_calls():
    model = Doubler(held=True)
    predict = aiorun.batched(model, max_size=1)
    async with aiorun.Runtime() as runtime:
        calls = all_of(predict, range(3))
        await turns()
    assert [type(result) for result in await calls] == [aiorun.FailedPreconditionError] * 3
    model.go.set()
    assert await predict(1) == 2
    with pytest.raises(aiorun.FailedPreconditionError):
        await runtime.run_blocking(int)


def test_one_batcher_serves_one_loop_after_another_and_can_be_pickled():
    predict = aiorun.batched(lambda items: [len(items)] * len(items))

    async def main(fn):
        return await all_of(fn, range(3))

    for fn in (predict, predict, cloudpickle.loads(cloudpickle.dumps(predict))):
        assert asyncio.run(main(fn)) == [3, 3, 3]


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
def test_eager_tasks():
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        for model in (double, double_async):
            assert await all_of(aiorun.batched(model, max_size=2), range(5)) == [0, 2, 4, 6, 8]

    asyncio.run(main(), loop_factory=asyncio.SelectorEventLoop)  # uvloop's fail on early 3.13


async def test_calls_in_a_function_are_recorded_and_share_a_batch():
    model = Doubler()
    predict = aiorun.batched(model)

    @aiorun.function
    def total(a, b, c):
        return predict(a) + predict(b) + predict(predict(c))

    assert await total(1, 2, 3) == 18
    assert [sorted(batch) for batch in model.batches] == [[1, 2, 3], [6]]


@pytest.mark.parametrize("source", [Dataset.range(640), Dataset.from_generator(lambda: range(640))])
async def test_mapping_over_a_dataset_fills_batches(source):
    sizes = []

    @aiorun.batched(max_size=64, max_wait=30)  # so a batch that is not filled hangs the test
    def predict(items):
        sizes.append(len(items))
        return double(items)

    async with asyncio.timeout(20):
        assert await source.map(predict).to_list() == list(range(0, 1280, 2))
    assert sizes == [64] * 10


async def test_a_dataset_stays_within_a_small_queue():
    predict = aiorun.batched(double, max_queue=4)
    assert await Dataset.range(50).map(predict).to_list() == list(range(0, 100, 2))


def test_each_batch_is_a_trace_event():
    @aiorun.batched(max_size=4)
    async def slow(items):
        return await asyncio.sleep(5, items)

    async def main():
        await all_of(slow, range(6))

    events = []
    with tracing.listen(events.append):
        run_in_virtual_time(main())
    first, second = (event for event in events if event.category == "batch")
    assert (first.name, first.details["size"], first.details["queue_depth"]) == ("slow", 4, 2)
    assert (second.details["size"], second.details["queue_depth"]) == (2, 0)
    assert (first.details["wait"], second.details["wait"]) == (0, 5)


def test_it_looks_like_a_function_of_one_item():
    predict = aiorun.batched(double)
    assert (predict.__name__, list(inspect.signature(predict).parameters)) == ("double", ["item"])


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (64, {}, "max_size=64"),
        (double, {"batch_size": 2}, "no option 'batch_size'"),
        (double, {"max_size": 0}, "at least 1"),
        (double, {"max_wait": -1}, "above 0"),
        (double, {"max_wait": float("inf")}, "finite"),
        (double, {"max_queue": 0}, "at least 1"),
        (double, {"key": "language"}, "must be a function"),
        (double, {"size": double_async}, "plain"),
        (lambda items, language: items, {}, "must take one list"),
    ],
)
def test_bad_arguments_are_refused(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aiorun.batched(fn, **options)
