import asyncio
import concurrent.futures
import contextvars
import signal
import threading
import time

import pytest

from aiorun import FailedPreconditionError, ThreadPool, check_cancelled

HANG = 20  # seconds


def until_cancelled():
    give_up = time.monotonic() + HANG
    while time.monotonic() < give_up:
        check_cancelled()
        time.sleep(0.001)


@pytest.mark.parametrize(("threads", "limit", "width"), [(4, None, 4), (4, 2, 2), (2, 9, 2)])
def test_the_caller_and_the_pool_share_the_blocks(threads, limit, width):
    together = threading.Barrier(width, timeout=HANG)

    def block(number, worker_id):
        together.wait()
        return number, worker_id, threading.current_thread()

    with ThreadPool(threads) as pool:
        numbers, ids, ran_on = zip(*pool.run_blocks(block, range(12), limit), strict=True)
    assert numbers == tuple(range(12))
    assert set(ids) == set(range(width))
    assert len(set(ran_on)) == width
    assert threading.current_thread() in ran_on


def test_a_caller_that_takes_blocks_counts_against_the_pool():
    def block(*_):
        task = contextvars.Context().run(pool.submit, abs, -1)
        assert not concurrent.futures.wait([task], 0.02).done
        return task

    with ThreadPool(1) as pool:
        assert pool.run_blocks(block, [0])[0].result(HANG) == 1


def test_the_earliest_blocks_error_wins_and_later_blocks_are_cancelled():
    together, later_told = threading.Barrier(3, timeout=HANG), threading.Event()
    started = []

    def block(number, _):
        started.append(number)
        together.wait()
        if number == 2:
            with pytest.raises(asyncio.CancelledError):
                until_cancelled()
            later_told.set()
        elif number == 0:
            assert later_told.wait(HANG)
            check_cancelled()
        raise KeyError(number)

    with ThreadPool(3) as pool, pytest.raises(KeyError, match="0"):
        pool.run_blocks(block, range(100))
    assert sorted(started) == [0, 1, 2]


def test_an_error_in_the_blocks_themselves_comes_after_the_earlier_blocks():
    def blocks():
        yield 1
        yield 0
        raise KeyError

    with ThreadPool(2) as pool:
        with pytest.raises(KeyError):
            pool.run_blocks(max, blocks())
        with pytest.raises(ZeroDivisionError):
            pool.run_blocks(lambda number, _: 1 / number, blocks())


@pytest.mark.parametrize("caller_is", ["in a block", "waiting"])
def test_ctrl_c_stops_the_loop_and_waits_for_it(caller_is):
    together, main, ended = threading.Barrier(2, timeout=HANG), threading.current_thread(), []

    def block(*_):
        together.wait()
        if threading.current_thread() is main:
            return until_cancelled() if caller_is == "in a block" else None
        try:
            time.sleep(0.02)
            signal.pthread_kill(main.ident, signal.SIGINT)
            until_cancelled()
        except asyncio.CancelledError:
            time.sleep(0.02)
            ended.append(True)

    with ThreadPool(2) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.run_blocks(block, range(2))
        assert ended == [True]


@pytest.mark.parametrize("carries_context", [True, False])
def test_a_block_may_wait_for_a_loop_on_a_thread_of_its_own(carries_context, monkeypatch):
    # Only a thread that carries no context has to sit out the stall.
    monkeypatch.setattr("aiorun.workers.team._STALL", 1e6 if carries_context else 0.05)

    def block(*_):
        context = contextvars.copy_context() if carries_context else contextvars.Context()
        return other.submit(context.run, pool.run_blocks, max, [1, 2]).result(HANG)

    with concurrent.futures.ThreadPoolExecutor(1) as other, ThreadPool(1) as pool:
        assert pool.run_blocks(block, [0]) == [[1, 2]]


def test_a_loop_under_way_outlasts_the_pools_shutdown():
    def block(number, _):
        pool.shutdown()
        return pool.run_blocks(lambda *_: number, range(2))

    with ThreadPool(2) as pool:
        assert pool.run_blocks(block, range(3)) == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(FailedPreconditionError):
        pool.run_blocks(block, range(3))


def test_a_shutdown_that_cancels_stops_a_loop_under_way():
    ran = []

    def block(number, _):
        ran.append(number)
        pool.shutdown(cancel_futures=True)

    with ThreadPool(1) as pool, pytest.raises(FailedPreconditionError, match="shut down under"):
        pool.run_blocks(block, range(3))
    assert ran == [0]
