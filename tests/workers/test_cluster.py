"""Against a real scheduler and real worker processes, on the loopback interface."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
import time
import traceback

import dask
import numpy as np
import pytest
from distributed import Client, Worker
from distributed.utils import offload

import aiorun
from aiorun import (
    Dataset,
    FailedPreconditionError,
    InvalidArgumentError,
    Runtime,
    WorkerCrashedError,
)
from tests.waiting import poll_until_cancelled, until
from tests.workers.machines import Machines, is_alive

# Dask keeps a thread for the life of the process, so it must start before the first leak check.
asyncio.run(offload(int))

TIMEOUT = "distributed.comm.timeouts.connect"


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    machines = Machines(tmp_path_factory.mktemp("dask"))
    yield machines
    machines.stop()


@pytest.fixture
async def runtime(machines):
    machines.scale(2)
    async with Runtime(cluster=machines.address) as runtime:
        yield runtime


class Log:
    """Lines that any process can add to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, line):
        with self.path.open("a") as file:
            print(line, file=file)

    @property
    def lines(self):
        return self.path.read_text().split()


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def remote(fn, **options):
    return aiorun.op(fn, on="cluster", **options)


async def test_an_op_runs_there_on_its_captures_as_they_are_now(runtime, machines):
    weights = np.ones(3)
    scale = remote(lambda x, *, by: (x * weights * by, os.getpid()))
    result, pid = await scale(np.arange(3), by=2)
    assert result.tolist() == [0, 2, 4] and pid in machines.workers
    weights += 1
    assert (await scale(1, by=1))[0].tolist() == [2, 2, 2]
    large = np.arange(2_000_000)
    assert np.array_equal(await remote(np.negative)(large), -large)


async def test_a_client_of_either_kind_will_do_and_is_left_open(machines):
    machines.scale(2)
    async with Client(machines.address, asynchronous=True, set_as_default=False) as client:
        async with Runtime(cluster=client):
            assert await remote(os.getpid)() in machines.workers
        assert await client.submit(abs, -1) == 1
    with pytest.raises(FailedPreconditionError, match="closed"):
        Runtime(cluster=client)


async def test_the_users_own_error_arrives_with_its_frames(runtime):
    class Refusal(Exception):
        def __init__(self, *, code):
            self.code = code

    def refuse():
        raise Refusal(code=7)

    with pytest.raises(Refusal, match="in op refuse") as caught:
        await remote(refuse)()
    assert caught.value.code == 7
    assert traceback.extract_tb(caught.tb)[-1].line == "raise Refusal(code=7)"
    with pytest.raises(RuntimeError, match="SystemExit"):
        await remote(sys.exit)()
    with pytest.raises(ConnectionError, match="mine"):
        await remote(exec)("raise ConnectionError('mine')")


async def test_writes_that_would_vanish_are_refused(runtime):
    plain, shared = np.zeros(3), aiorun.shared_array(3)
    with pytest.raises(ValueError, match="read-only"):
        await aiorun.parallel_for(3, lambda start, stop: plain.fill(1), on="cluster")
    with pytest.raises(InvalidArgumentError, match="another machine"):
        await Dataset.range(3).map(shared.fill, on="cluster").ignore_errors().to_list()


async def test_a_function_that_cannot_be_loaded_there_is_no_elements_error(runtime):
    class Library:
        def __reduce__(self):
            return __import__, ("missing_on_the_worker",)

    library = Library()
    with pytest.raises(ModuleNotFoundError, match="missing_on_the_worker"):
        await Dataset.range(3).map(lambda n: library, on="cluster").ignore_errors().to_list()


async def test_functions_and_setup_load_once_in_each_worker_and_go_with_the_runtime(runtime, log):
    class Resident:
        def __init__(self, kind):
            self.kind, self.copy = kind, False

        def __setstate__(self, state):
            vars(self).update(state, copy=True)
            log.add(f"{self.kind}:{os.getpid()}")

        def __del__(self):
            if self.copy:
                log.add("freed")

    def load():
        model = Resident.__new__(Resident)
        model.__setstate__({"kind": "setup"})
        return model

    captured = Resident("capture")
    where = remote(lambda model: captured and (time.sleep(0.01) or os.getpid()), setup=load)
    pids = set(await asyncio.gather(*(where() for _ in range(30))))
    assert sorted(log.lines) == sorted(f"{k}:{pid}" for k in ("capture", "setup") for pid in pids)
    await runtime.aclose()
    async with Client(runtime.cluster.address, asynchronous=True, set_as_default=False) as client:
        while log.lines.count("freed") < 2 * len(pids):
            await client.run(gc.collect)


async def test_a_map_keeps_order_errors_and_checkpoints_in_growing_chunks(runtime):
    ds = Dataset.range(3000).map(lambda n: n // (n != 1500), on="cluster")
    events = []
    with aiorun.tracing.listen(events.append):
        async with ds.iterator() as it:
            assert [await anext(it) for _ in range(1500)] == list(range(1500))
            with pytest.raises(ZeroDivisionError, match="at element 1500"):
                await anext(it)
            state = await it.save()
        assert "cluster" in str(it.stats())
    assert 0 < sum(event.category == "stage" for event in events) < 300
    async with ds.iterator(state=state) as it:
        assert [n async for n in it] == list(range(1501, 3000))


async def test_an_ordered_map_runs_only_what_is_asked_for(runtime, log):
    assert await Dataset.range(9).map(log.add, on="cluster").take(3).to_list() == [None] * 3
    assert log.lines == ["0", "1", "2"]


async def test_parallel_for_gives_what_threads_give_and_keeps_to_one_core_there(runtime):
    def draw(start, stop, rng):
        return rng.random(stop - start).sum()

    def nested(start, stop):
        inner = aiorun.parallel_for_sync(100, lambda *_: os.getpid(), on="cluster")
        return inner == [os.getpid()] and aiorun.current_runtime().cpus == 1

    options = {"seed": 1, "block_size": 10}
    there = await aiorun.parallel_for(100, draw, on="cluster", **options)
    assert there == await aiorun.parallel_for(100, draw, on="thread", **options)
    assert all(await aiorun.parallel_for(4, nested, on="cluster"))


async def test_cancelling_stops_running_calls_and_queued_ones_never_start(runtime, log):
    def work():
        log.add("began")
        try:
            poll_until_cancelled()
        finally:
            time.sleep(0.3)  # every cancellation has arrived before a thread is free again
            log.add("ended")

    op = remote(work)
    calls = asyncio.gather(*(op() for _ in range(12)))
    await until(lambda: len(log.lines) == 4)
    calls.cancel()
    await asyncio.wait([calls])
    calls.exception()
    await until(lambda: log.lines.count("ended") == 4)
    await asyncio.gather(*(remote(int)() for _ in range(8)))
    assert log.lines.count("began") == 4


async def test_no_block_runs_on_after_its_loop_has_failed(runtime, log):
    def block(start, stop):
        if start == 0:
            while not log.lines:
                time.sleep(0.001)
            raise KeyError
        log.add("began")
        try:
            poll_until_cancelled()
        finally:
            time.sleep(0.1)
            log.add("ended")

    with pytest.raises(KeyError):
        await aiorun.parallel_for(2, block, block_size=1, on="cluster")
    assert log.lines == ["began", "ended"]


async def test_a_timeout_counts_from_the_start_of_the_call_itself(runtime):
    assert await remote(lambda _: 1, setup=lambda: time.sleep(0.7), timeout=0.6)() == 1
    with pytest.raises(TimeoutError):
        await remote(poll_until_cancelled, timeout=0.05)()


async def test_closing_the_runtime_stops_its_calls(runtime, log):
    def work():
        log.add("began")
        try:
            poll_until_cancelled()
        finally:
            log.add("ended")

    call = asyncio.create_task(remote(work)())
    await until(lambda: log.lines)
    await runtime.aclose()
    with pytest.raises(FailedPreconditionError, match="closed"):
        await call
    await until(lambda: "ended" in log.lines)


async def test_a_lost_workers_pure_work_is_rerun(runtime, log):
    def double(n):
        if n == 200 and not log.lines:
            log.add("died")
            die()
        return 2 * n

    doubled = await Dataset.range(400).map(double, pure=True, on="cluster").to_list()
    assert doubled == list(range(0, 800, 2)) and log.lines == ["died"]


@pytest.mark.parametrize("workers", [2, 1])
async def test_other_work_fails_and_never_runs_twice(runtime, machines, log, workers):
    machines.scale(workers)
    with pytest.raises(WorkerCrashedError, match="not run again"):
        await remote(lambda: log.add("charged") or die())()
    await until(lambda: sum(map(is_alive, machines.workers)) < workers)
    machines.scale(1)
    assert await remote(abs)(-1) == 1
    assert log.lines == ["charged"]


async def test_pure_work_that_kills_every_worker_is_given_up(runtime, machines):
    with pytest.raises(WorkerCrashedError, match="2 Dask workers died"):
        await remote(die, pure=True)()
    await until(lambda: not any(map(is_alive, machines.workers)))


async def test_a_setup_that_kills_every_worker_is_no_elements_error(runtime, machines):
    machines.scale(4)
    with pytest.raises(WorkerCrashedError, match="before it started"):
        await Dataset.range(1).map(remote(lambda _, n: n, setup=die)).ignore_errors().to_list()
    await until(lambda: not any(map(is_alive, machines.workers)))


class Loads:
    """Loading it calls `fn`."""

    def __init__(self, fn):
        self.fn = fn

    def __reduce__(self):
        return self.fn, ()


async def test_an_exit_while_the_function_loads_is_no_elements_error(runtime):
    captured = Loads(sys.exit)
    with pytest.raises(RuntimeError, match="SystemExit"):
        await Dataset.range(1).map(lambda n: captured, on="cluster").ignore_errors().to_list()


async def test_an_element_whose_loading_kills_a_worker_fails_alone(runtime, machines):
    elements = Dataset.from_iterable([Loads(die), 2]).map(str, on="cluster").ignore_errors()
    assert await asyncio.wait_for(elements.to_list(), 20) == ["2"]
    await until(lambda: sum(map(is_alive, machines.workers)) == 1)


async def test_a_silent_scheduler_is_an_error_and_does_not_hold_up_closing(runtime, machines):
    os.kill(machines.scheduler, signal.SIGSTOP)
    try:
        with dask.config.set({TIMEOUT: "0.1s"}):
            with pytest.raises(FailedPreconditionError, match="does not answer"):
                await remote(abs)(-1)
            await runtime.aclose()
    finally:
        os.kill(machines.scheduler, signal.SIGCONT)


async def test_functions_are_sent_again_after_a_dropped_connection(runtime, machines):
    def drop(dask_scheduler):
        for name, stream in dask_scheduler.client_comms.items():
            if "aiorun" in name:
                stream.comm.abort()

    magnitude = remote(abs)
    assert await magnitude(-1) == 1
    async with Client(machines.address, asynchronous=True, set_as_default=False) as client:
        await client.run_on_scheduler(drop)
    machines.scale(0)
    machines.scale(1)  # a new worker, which must fetch the function
    result = None
    while result is None:
        with contextlib.suppress(FailedPreconditionError):  # until it has reconnected
            result = await magnitude(-2)
    assert result == 2


async def test_a_lost_scheduler_is_an_error_until_it_is_back(runtime, machines, log, caplog):
    ds = Dataset.range(9).map(lambda n: log and n, on="cluster", on_error=print).ignore_errors()
    it = ds.iterator()
    assert await anext(it) == 0
    call = asyncio.create_task(remote(lambda: log.add("began") or poll_until_cancelled())())
    await until(lambda: log.lines)
    os.kill(machines.scheduler, signal.SIGKILL)
    for attempt in (call, anext(it)):
        with pytest.raises(FailedPreconditionError, match=f"scheduler at {machines.address}"):
            await attempt
    await until(lambda: not any(map(is_alive, machines.workers)))  # they end with it
    machines.start_scheduler(machines.address.rpartition(":")[2])
    machines.scale(1)
    await until(lambda: runtime.cluster.threads)
    await it.restore(await it.save())
    assert [n async for n in it] == list(range(1, 9))
    assert not caplog.records


def test_a_script_with_no_loop_can_use_it(machines):
    machines.scale(2)
    with Runtime(cluster=machines.address):
        assert set(Dataset.range(9).map(lambda _: os.getpid(), on="cluster")) <= {*machines.workers}
        assert aiorun.parallel_for_sync(4, max, block_size=2, on="cluster") == [2, 4]


async def test_entering_fails_if_no_scheduler_listens():
    with socket.socket() as unused, dask.config.set({TIMEOUT: "0.1s"}):
        unused.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*unused.getsockname())
        with pytest.raises(FailedPreconditionError, match=f"no connection .* at {address}"):
            async with Runtime(cluster=address):
                pass


async def test_workers_that_are_threads_of_the_caller_are_refused(runtime, machines, tmp_path):
    machines.scale(0)
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with Worker(machines.address, local_directory=tmp_path, **local):
        with pytest.raises(FailedPreconditionError, match="threads of your own process"):
            await remote(abs)(-1)


async def test_mistakes_are_refused_with_the_cure():
    with pytest.raises(TypeError, match="Dask client"):
        Runtime(cluster=4)
    with pytest.raises(InvalidArgumentError, match="runs on the loop"):
        remote(asyncio.sleep)
    uses = [
        remote(abs)(1),
        aiorun.parallel_for(1, max, on="cluster"),
        Dataset.range(1).map(abs, on="cluster").to_list(),
    ]
    for use in uses:
        with pytest.raises(FailedPreconditionError, match=r"Runtime\(cluster="):
            await use
