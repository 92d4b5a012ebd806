import asyncio
import contextvars
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import threadpoolctl
import uvloop

import aiorun
from aiorun import Runtime, current_runtime
from tests.waiting import Crowd, poll_until_cancelled, until


@pytest.mark.parametrize(
    "name",
    ["inter_op_threads", "intra_op_threads", "blocking_threads", "processes", "memory_budget"],
)
def test_bad_counts_are_refused(name):
    with pytest.raises(aiorun.InvalidArgumentError, match=f"{name} must be at least 1"):
        Runtime(**{name: 0})
    with pytest.raises(TypeError, match=name):
        Runtime(**{name: "2"})


def test_the_optimizer_is_kept_and_checked():
    config = aiorun.OptimizerConfig(passes=())
    assert Runtime(optimizer=config).optimizer is config
    with pytest.raises(TypeError, match=r"passes=\(\)"):
        Runtime(optimizer=None)


async def test_one_compute_pool_serves_both_kinds_of_thread():
    async with Runtime(inter_op_threads=1, intra_op_threads=3) as runtime:
        assert (runtime.inter_op_threads, runtime.intra_op_threads) == (1, 3)
        assert runtime.compute.num_threads == runtime.cpus == 3
        assert await runtime.compute.run(abs, -1) == 1


async def test_runtimes_nest_and_reach_threads():
    default = current_runtime()
    async with Runtime() as outer:
        async with Runtime() as inner:
            assert await inner.run_blocking(current_runtime) is inner
        assert current_runtime() is outer
        with default.activate():
            assert current_runtime() is default
    assert current_runtime() is default


async def test_it_may_be_left_in_another_task_than_entered_it():
    runtime = await asyncio.create_task(Runtime().__aenter__())
    await asyncio.create_task(runtime.__aexit__(None, None, None))
    assert runtime.closed


async def test_a_closed_runtime_refuses_work():
    async with Runtime() as runtime:
        with pytest.raises(aiorun.FailedPreconditionError, match="activate"):
            await runtime.__aenter__()
    for use in (
        lambda: runtime.compute,
        lambda: runtime.processes,
        runtime.background_loop,
        lambda: runtime.spawn(asyncio.sleep(0)),
    ):
        with pytest.raises(aiorun.FailedPreconditionError, match="closed"):
            use()
    with pytest.raises(aiorun.FailedPreconditionError, match="closed"):
        await runtime.run_blocking(pytest.fail)


async def test_blas_is_limited_for_the_lifetime_of_overlapping_runtimes(monkeypatch):
    import numpy  # noqa: F401

    def counts():
        found = threadpoolctl.threadpool_info()
        return {library["num_threads"] for library in found if library["user_api"] == "blas"}

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    original = counts()
    first = await asyncio.create_task(Runtime(intra_op_threads=1).__aenter__())
    async with Runtime(intra_op_threads=2):
        assert counts() == {1}
        await first.aclose()
        assert counts() == {min(2, count) for count in original}
    assert counts() == original
    with threadpoolctl.threadpool_limits(1, "blas"):
        assert counts() == {1}


async def test_blocking_calls_carry_context_and_leave_anyios_limiter_alone():
    name = contextvars.ContextVar("name")
    name.set("caller")
    limiter = anyio.to_thread.current_default_thread_limiter()
    seen = await current_runtime().run_blocking(lambda: (name.get(), limiter.borrowed_tokens))
    assert seen == ("caller", 0)


@pytest.mark.parametrize("kind", [SystemExit, StopIteration, asyncio.CancelledError])
async def test_a_blocking_call_cannot_stop_the_loop_or_look_cancelled(kind):
    def fail():
        raise kind

    with pytest.raises(RuntimeError) as caught:
        await current_runtime().run_blocking(fail)
    assert type(caught.value.__cause__) is kind


async def test_a_cancelled_call_keeps_its_slot_and_a_queued_one_never_starts():
    release, crowd, ran = threading.Event(), Crowd(), []

    def hold():
        with crowd:
            release.wait()

    async with Runtime(blocking_threads=1) as runtime:
        running = asyncio.create_task(runtime.run_blocking(hold))
        await until(lambda: crowd.now)
        queued = asyncio.create_task(runtime.run_blocking(ran.append, "queued"))
        later = asyncio.create_task(runtime.run_blocking(lambda: crowd.now))
        await asyncio.sleep(0)
        running.cancel()
        queued.cancel()
        await asyncio.wait([running, queued])
        assert not (await asyncio.wait([later], timeout=0.02))[0]
        release.set()
        assert await later == 0
    assert ran == []


@pytest.mark.parametrize("style", ["native", "anyio"])
async def test_cancellation_reaches_the_thread(style):
    crowd = Crowd()

    def work():
        with crowd:
            poll_until_cancelled()

    if style == "native":
        task = asyncio.create_task(current_runtime().run_blocking(work))
        await until(lambda: crowd.now)
        task.cancel()
    else:
        async with anyio.create_task_group() as group:
            group.start_soon(current_runtime().run_blocking, work)
            await until(lambda: crowd.now)
            group.cancel_scope.cancel()
    await until(lambda: not crowd.now)


async def test_nested_blocking_calls_do_not_deadlock():
    async def descend(depth):
        return await current_runtime().run_blocking(block, depth)

    def block(depth):
        if depth == 0:
            return "bottom"
        if depth == 3:
            return anyio.from_thread.run(descend, depth - 1)
        loop = current_runtime().background_loop()
        return asyncio.run_coroutine_threadsafe(descend(depth - 1), loop).result()

    async with Runtime(blocking_threads=1):
        assert await asyncio.gather(descend(3), descend(3)) == ["bottom"] * 2


async def test_closing_runs_callbacks_then_cancels_tasks_then_drains_threads():
    events = []

    def thread():
        events.append("started")
        try:
            poll_until_cancelled()
        finally:
            events.append("thread")

    async def task():
        try:
            await asyncio.Event().wait()
        finally:
            events.append("task")

    async def callback():
        await current_runtime().run_blocking(events.append, "callback")

    async with Runtime() as runtime:
        stray = asyncio.create_task(runtime.run_blocking(thread))
        runtime.spawn(task())
        runtime.on_close(callback)
        runtime.on_close(callback)()
        await until(lambda: events)
    assert events == ["started", "callback", "task", "thread"]
    with pytest.raises(aiorun.FailedPreconditionError, match="closed before thread finished"):
        await stray


async def test_a_failing_callback_is_logged_and_the_rest_still_close(caplog):
    async def fail():
        raise KeyError("bad callback")

    async def cancelled():
        raise asyncio.CancelledError

    async with Runtime() as runtime:
        task = runtime.spawn(asyncio.Event().wait())
        runtime.on_close(fail)
        runtime.on_close(cancelled)
    assert task.cancelled()
    assert "bad callback" in caplog.text


async def test_closing_finishes_although_its_task_is_cancelled():
    closing, release = asyncio.Event(), asyncio.Event()
    runtime = Runtime()

    async def callback():
        closing.set()
        await release.wait()

    runtime.on_close(callback)
    task = asyncio.create_task(runtime.aclose())
    await closing.wait()
    task.cancel()
    assert not (await asyncio.wait([task], timeout=0.01))[0]
    release.set()
    await asyncio.wait([task])
    assert task.cancelled() and runtime.closed


async def test_closing_finishes_in_a_cancelled_anyio_scope():
    with anyio.CancelScope() as scope:
        async with Runtime() as runtime:
            loop = runtime.background_loop()
            scope.cancel()
    assert loop.is_closed()


async def test_callbacks_run_on_the_loop_that_registered_them():
    loops = []

    async def callback():
        loops.append(asyncio.get_running_loop())

    async def register():
        current_runtime().on_close(callback)

    async with Runtime() as runtime:
        loop = runtime.background_loop()
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(register(), loop))
    assert loops == [loop]


async def test_a_spawned_task_sees_its_own_runtime():
    async def which():
        return current_runtime()

    async with Runtime() as outer, Runtime():
        assert await outer.spawn(which()) is outer


def test_the_default_serves_repeated_and_simultaneous_loops():
    crowd = Crowd()

    @aiorun.op(limit=2)
    def double(x):
        with crowd:
            threading.Event().wait(0.001)
        return 2 * x

    async def main():
        assert await asyncio.gather(*map(double, range(10))) == list(range(0, 20, 2))
        return current_runtime()

    with ThreadPoolExecutor(3) as threads:
        runtimes = set(threads.map(lambda run: run(main()), [asyncio.run, uvloop.run] * 3))
    assert runtimes == {current_runtime()}
    assert crowd.peak <= 2


def test_code_with_no_loop_enters_it_with_a_plain_with():
    with Runtime(intra_op_threads=1, processes=1) as runtime:
        assert current_runtime() is runtime
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        assert {lib["num_threads"] for lib in blas} <= {1}
        [worker] = aiorun.parallel_for_sync(1, lambda *_: os.getpid(), on="process")
    assert current_runtime() is not runtime
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


async def test_a_plain_with_is_refused_on_a_loop():
    with pytest.raises(aiorun.FailedPreconditionError, match="async with"), Runtime():
        pass


@pytest.mark.parametrize("on", ["thread", "process"])
async def test_closing_cancels_a_parallel_for(on):
    started = aiorun.shared_array(1, bool)

    def block(start, stop):
        started[0] = True
        poll_until_cancelled()

    async with Runtime(processes=1):
        loop = asyncio.create_task(aiorun.parallel_for(9, block, block_size=1, on=on))
        await until(started.any)
    with pytest.raises(aiorun.FailedPreconditionError):
        await loop
