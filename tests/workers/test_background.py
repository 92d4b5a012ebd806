import asyncio
import sqlite3
import threading

import pytest

from aiorun import BackgroundWorker, FailedPreconditionError

HANG = 20  # seconds


def hold(worker):
    """Keep the worker busy until the returned event is set."""
    started, gate = threading.Event(), threading.Event()
    worker.submit(lambda: (started.set(), gate.wait(HANG)))
    assert started.wait(HANG)
    return gate


def is_running(name):
    return name in [thread.name for thread in threading.enumerate()]


async def test_one_thread_from_first_use_to_close():
    async with BackgroundWorker("database") as worker:
        assert not is_running("database")
        connection = await worker.run(sqlite3.connect, ":memory:")
        assert is_running("database")
        assert await worker.run(lambda: connection.execute("select 1").fetchall()) == [(1,)]
        with pytest.raises(sqlite3.OperationalError):
            await worker.run(connection.execute, "nonsense")
        worker.submit(connection.close).result()
    assert not is_running("database")


async def test_calls_run_in_order_whoever_submits_them():
    order = []
    async with BackgroundWorker() as worker:
        gate = hold(worker)
        inner = worker.run(lambda: [worker.submit(order.append, letter) for letter in "ab"])
        for n in range(2000):
            (worker.run if n % 2 else worker.submit)(order.append, n)
        gate.set()
        await inner
    assert order == [*range(2000), "a", "b"]


@pytest.mark.parametrize("cancel", [False, True])
async def test_closing_runs_or_cancels_every_queued_call(cancel):
    worker, ran = BackgroundWorker(), []
    gate = hold(worker)
    futures = [worker.run(ran.append, 1), worker.submit(ran.append, 2)]
    closing = asyncio.create_task(worker.aclose(cancel_futures=cancel))
    await asyncio.sleep(0)  # the loop goes on while it waits
    assert not closing.done()
    with pytest.raises(FailedPreconditionError):
        worker.submit(ran.append, 3)
    gate.set()
    await closing
    assert [(future.done(), future.cancelled()) for future in futures] == [(True, cancel)] * 2
    assert ran == ([] if cancel else [1, 2])


async def test_a_cancelled_close_can_be_awaited_again():
    worker = BackgroundWorker("slow")
    gate = hold(worker)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(worker.aclose(), 0.001)
    gate.set()
    await worker.aclose()
    assert not is_running("slow")


@pytest.mark.parametrize("dropped", [False, True])
def test_closing_without_waiting_still_runs_the_queue(dropped):
    worker = BackgroundWorker()
    gate = hold(worker)
    last = worker.submit(threading.current_thread)
    if not dropped:
        worker.close(wait=False)
    else:
        del worker
    assert not last.done()
    gate.set()
    last.result(HANG).join(HANG)
    assert not last.result().is_alive()


def test_it_can_be_closed_unused_twice_or_from_its_own_thread():
    with BackgroundWorker() as unused:
        unused.close()
    with BackgroundWorker() as worker:
        assert worker.submit(worker.close).result(HANG) is None


async def test_it_is_an_executor():
    async with BackgroundWorker() as worker:
        assert worker.submit(int, "11", base=2).result() == 3
        assert await asyncio.get_running_loop().run_in_executor(worker, abs, -1) == 1
