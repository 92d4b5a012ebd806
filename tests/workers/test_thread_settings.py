import concurrent.futures
import ctypes
import os
import platform
import sys
import threading

import numpy as np
import pytest
import threadpoolctl

from aiorun import FailedPreconditionError, InvalidArgumentError, ThreadPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="binds threads to CPUs")


def own_cpus():
    return os.sched_getaffinity(0)


def flushes():
    return sys.float_info.min / 2 == 0


def test_each_thread_is_bound_to_one_cpu():
    cpus = sorted(own_cpus())[::-1]
    together = threading.Barrier(3, timeout=20)

    def report(_):
        together.wait()
        return pool.current_thread_id(), own_cpus()

    with ThreadPool(3, affinity=cpus) as pool:
        assert dict(pool.map(report, range(3))) == {n: {cpus[n % len(cpus)]} for n in range(3)}
    assert own_cpus() == set(cpus)


def test_threads_are_bound_to_a_numa_node(tmp_path, monkeypatch):
    last = max(own_cpus())
    for entry in (f"node1/cpu{last}", "node1/cpulist", "node0/cpu99999"):
        (tmp_path / entry).mkdir(parents=True)
    monkeypatch.setattr("aiorun.workers.affinity._NODES", tmp_path)
    with ThreadPool(1, numa_node=1) as pool:
        assert pool.submit(own_cpus).result() == {last}
    with pytest.raises(InvalidArgumentError, match="none of the CPUs"):
        ThreadPool(1, numa_node=0)
    with pytest.raises(InvalidArgumentError, match=r"one of \[0, 1\]"):
        ThreadPool(1, numa_node=2)


def test_denormals_are_flushed_in_the_whole_of_a_product():
    tiny = np.full((256, 256), 1e-22, "float32")
    before = threadpoolctl.threadpool_info()
    with ThreadPool(1, flush_denormals=True) as pool, np.errstate(under="ignore"):
        ThreadPool(1, flush_denormals=True).shutdown()
        assert not pool.submit(np.matmul, tiny, tiny).result().view("int32").any()
        assert (tiny @ tiny).all()
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses that platform's FE_UPWARD")
def test_a_flushing_pool_rounds_to_nearest():
    libm, one = ctypes.CDLL(None), float("1")
    libm.fesetround(0x800)
    try:
        with ThreadPool(1, flush_denormals=True) as pool:
            assert pool.submit(lambda: one + 1e-30).result() == 1 < one + 1e-30
    finally:
        libm.fesetround(0)


def test_settings_stay_with_the_pool():
    def state(*_):
        return own_cpus(), flushes()

    cpu, plain = min(own_cpus()), state()
    with (
        concurrent.futures.ThreadPoolExecutor(1) as lender,
        ThreadPool(1, executor=lender, affinity=[cpu], flush_denormals=True) as pool,
        ThreadPool(1) as started_by_a_task,
    ):
        assert pool.run_blocks(state, [0]) == [({cpu}, True)]  # on this thread
        assert pool.submit(state).result() == ({cpu}, True)
        assert pool.submit(started_by_a_task.submit, state).result().result() == plain
        assert lender.submit(state).result() == state() == plain


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"affinity": []}, InvalidArgumentError, "may use"),
        ({"affinity": [99999]}, InvalidArgumentError, "may use"),
        ({"affinity": 0}, TypeError, "list of CPU numbers"),
        ({"affinity": [0], "numa_node": 0}, InvalidArgumentError, "not both"),
    ],
)
def test_bad_bindings_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        ThreadPool(1, **options)


def test_a_platform_without_support_says_so(monkeypatch):
    monkeypatch.delattr(os, "sched_setaffinity")
    monkeypatch.setattr(platform, "machine", lambda: "vax")
    with pytest.raises(FailedPreconditionError, match="leave out affinity"):
        ThreadPool(1, affinity=[0])
    with pytest.raises(FailedPreconditionError, match="leave out flush_denormals"):
        ThreadPool(1, flush_denormals=True)
