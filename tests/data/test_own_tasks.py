"""Async sources and functions start at once, and yet in a task that is not the consumer's."""

import asyncio
import contextvars
import functools
import gc
import itertools
import threading
import weakref

import anyio
import pytest

from aiorun import Dataset
from tests.data.helpers import read
from tests.waiting import needs_gil, until


async def count():
    for x in itertools.count():
        yield x


async def same(x):
    return x


@pytest.fixture(params=["lazy", "eager"])
async def any_tasks(request):
    if request.param == "eager":
        if not hasattr(asyncio, "eager_task_factory"):
            pytest.skip("eager tasks came with Python 3.12")
        if not isinstance(loop := asyncio.get_running_loop(), asyncio.BaseEventLoop):
            pytest.skip("uvloop has its own way to make tasks")
        loop.set_task_factory(asyncio.eager_task_factory)


pytestmark = pytest.mark.usefixtures("any_tasks")


async def test_elements_that_are_ready_need_no_turn_of_the_loop():
    async with Dataset.from_generator(count).map(same).iterator() as it:
        await read(it, 2)
        loop, turns = asyncio.get_running_loop(), []
        for _ in range(20):
            mark = loop.call_soon(turns.append, None)  # it runs only if the call has to wait
            await anext(it)
            mark.cancel()
    assert len(turns) < 20


async def wait_with_asyncio():
    async with asyncio.timeout(0):
        await asyncio.Event().wait()


async def wait_with_anyio():
    with anyio.fail_after(0):
        await asyncio.Event().wait()


@pytest.mark.parametrize("wait", [wait_with_asyncio, wait_with_anyio])
async def test_a_timeout_in_the_users_code_cancels_only_that_code(wait):
    async def late(x):
        with pytest.raises(TimeoutError):
            await wait()
        return x

    async def source():
        for x in range(5):
            yield await late(x)

    assert [x async for x in Dataset.from_generator(source).map(late)] == [0, 1, 2, 3, 4]
    assert not asyncio.current_task().cancelling()


async def test_a_generator_whose_timeout_passes_between_elements_fails_and_is_closed():
    closed = asyncio.Event()

    async def source():
        try:
            async with asyncio.timeout(0):
                yield 0
        finally:
            closed.set()

    async with Dataset.from_generator(source).iterator() as it:
        assert await it.get_next() == 0
        await closed.wait()
        with pytest.raises(RuntimeError, match="cancelled"):
            await it.get_next()
        assert await read(it) == []


async def test_a_task_group_that_fails_between_elements_gives_its_own_error():
    closed = asyncio.Event()

    async def fail():
        await asyncio.sleep(0)
        raise KeyError("mine")

    async def source():
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(fail)
                yield 0
        finally:
            closed.set()

    async with Dataset.from_generator(source).iterator() as it:
        assert await it.get_next() == 0
        await closed.wait()
        with pytest.RaisesGroup(KeyError):
            await it.get_next()


@pytest.mark.parametrize("kind", ["async", "blocking"])
async def test_a_function_sees_the_context_of_the_call_that_asked(kind):
    caller = contextvars.ContextVar("caller")

    async def awaiting(_):
        return caller.get()

    dataset = Dataset.range(9).map(awaiting if kind == "async" else lambda _: caller.get())
    async with dataset.iterator() as it:
        for _ in range(3):
            caller.set(mine := [])
            assert [each is mine for each in (await anext(it), await anext(it))] == [True, True]


@pytest.mark.parametrize("waits", [False, True])
async def test_what_a_coroutine_sets_goes_to_the_caller_that_asked_and_to_no_other(waits):
    last = contextvars.ContextVar("last", default=None)

    async def swap(x):
        before = last.get()
        last.set(x)
        if waits:
            await asyncio.sleep(0)
        return before

    async def plain():
        for x in range(9):
            yield await swap(x)

    async def share(it):
        async def request():
            return await anext(it), await anext(it), last.get()

        seen = [await asyncio.create_task(request()) for _ in range(2)]
        seen += [await request(), await asyncio.create_task(anext(it)), await anext(it)]
        await it.aclose()
        return seen

    expected = await asyncio.create_task(share(plain()))
    assert expected == [(None, 0, 1), (None, 2, 3), (None, 4, 5), 5, 5]
    assert await asyncio.create_task(share(Dataset.range(9).map(swap).iterator())) == expected


async def test_a_coroutine_can_reset_what_its_last_call_set():
    current, tokens = contextvars.ContextVar("current"), []

    async def enter(x):
        if tokens:
            current.reset(tokens.pop())
        tokens.append(current.set(x))

    assert [current.get() async for _ in Dataset.range(3).map(enter)] == [0, 1, 2]


@pytest.mark.parametrize("count", [2, 9])
async def test_a_blocking_generator_keeps_what_it_sets_until_it_ends_or_is_closed(count):
    current, after = contextvars.ContextVar("current", default=None), []

    def source():
        token = current.set("mine")
        try:
            yield from (current.get() for _ in range(3))
        finally:
            current.reset(token)  # as `np.errstate` does
            after.append(current.get())

    seen = [x async for x in Dataset.from_generator(source).take(count)]
    assert (seen, after, current.get()) == (["mine"] * min(count, 3), [None], None)


async def test_generators_may_read_one_another_to_any_depth():
    async def plus_one(dataset):
        async for x in dataset:
            yield x + 1

    dataset = Dataset.range(20)
    for _ in range(80):
        dataset = Dataset.from_generator(functools.partial(plus_one, dataset))
    assert [x async for x in dataset] == list(range(80, 100))


async def test_a_pass_leaves_no_task_once_it_has_ended_even_if_it_is_not_closed():
    async def three():
        for x in range(3):
            yield x

    it = Dataset.from_generator(three).map(same).iterator()
    assert await read(it) == [0, 1, 2]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@needs_gil  # without it, an object is freed only when the thread that made it next wakes
@pytest.mark.parametrize(
    "step",
    [
        lambda dataset: dataset.map(same),
        lambda dataset: dataset.map(same, concurrency=2),
        lambda dataset: dataset.flat_map(lambda _: count()),
    ],
)
async def test_a_closed_pass_lets_go_of_its_source_with_no_garbage_collection(step):
    class Source:
        def __aiter__(self):
            return count()

    alive = weakref.ref(source := Source())
    gc.disable()  # a server collects seldom
    try:
        async with step(Dataset.from_iterable(source)).iterator() as it:
            assert await read(it, 2) == [0, 1]
        del source, it
        await until(lambda: alive() is None)
    finally:
        gc.enable()


async def test_a_pass_goes_on_after_its_idle_task_is_cancelled():
    async with Dataset.range(4).map(same).iterator() as it:
        assert await read(it, 2) == [0, 1]
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        assert await read(it) == [2, 3]


async def test_an_async_generator_keeps_no_thread_although_a_def_returned_it():
    callers = []
    dataset = Dataset.from_generator(lambda: callers.append(threading.current_thread()) or count())
    async with dataset.iterator() as it:
        assert await read(it, 2) == [0, 1]
        await until(lambda: not callers[0].is_alive())
        assert await read(it, 1) == [2]
