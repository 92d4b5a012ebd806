"""The placement rules, fed by a model of a machine on a simulated clock."""

import random
import threading

import pytest

from aiorun.parallel.meter import Meter, Sample
from aiorun.parallel.placement import Placement, Workload
from tests.waiting import burn


class Machine:
    """Cores of which other programs take a varying part, up to `load`."""

    def __init__(self, cpus=2, load=0.0, seed=0):
        self.now = 0.0
        self.cpus = cpus
        self.load = load
        self.random = random.Random(seed)
        self.placement = Placement(cpus, cpus, clock=lambda: self.now)

    def run(self, calls, *, gil=0.0, free=0.0, wait=0.0, threads=2, loop_share=0.0, items=1):
        """Make calls that each hold the GIL, compute without it and wait, for so many seconds."""
        for _ in range(calls):
            cpu = (gil + free) * self.random.uniform(0.8, 1.2)
            slowdown = 1 / (1 - self.random.uniform(0, self.load))
            ready = cpu * slowdown
            queue_for_gil = threads * ready * gil / (gil + free) / (1 - loop_share)
            wall = max(ready + wait, queue_for_gil, ready * threads / self.cpus)
            cores = cpu * threads / wall + loop_share / slowdown
            self.now += wall / threads
            # It sleeps whenever it hands the GIL over, which it is made to do every 5 ms.
            sleeps = 1 + int(gil / 0.005) * 2
            sample = Sample(wall, cpu, ready - cpu, cores, 0, threads, threads - 1, sleeps)
            self.placement.record(sample._replace(offered=threads, items=items))
        return self.placement.workload


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("load", [0.0, 0.75])
@pytest.mark.parametrize("cpus", [2, 32])
@pytest.mark.parametrize(
    ("work", "verdict"),
    [
        ({"gil": 0.02}, Workload.HOLDS_GIL),
        ({"gil": 0.02, "loop_share": 0.4}, Workload.HOLDS_GIL),
        ({"gil": 0.02, "threads": 1}, Workload.COMPUTES),
        ({"gil": 0.001, "free": 0.02}, Workload.SCALES),
        ({"gil": 0.0002, "wait": 0.02}, Workload.WAITS),
        ({"gil": 0.0002, "wait": 0.02, "loop_share": 0.9}, Workload.WAITS),
        ({"gil": 0.0001, "wait": 0.05, "threads": 40}, Workload.WAITS),
        ({"gil": 0.002, "wait": 0.02}, Workload.WAITS),
    ],
)
def test_workloads_are_told_apart(work, verdict, cpus, load, seed):
    assert Machine(cpus, load, seed).run(20, **work) is verdict


def test_with_no_gil_a_busy_machine_is_not_taken_for_one():
    sample = Sample(wall=0.04, cpu=0.02, process_cores=1, overlap=2, passed=1, sleeps=9, offered=2)
    for gil, verdict in (True, Workload.HOLDS_GIL), (False, Workload.SCALES):
        placement = Placement(2, 2)
        placement.record(sample._replace(gil=gil))
        assert placement.workload is verdict


def test_short_calls_that_keep_each_other_from_starting_hold_the_gil():
    placement = Placement(2, 2)
    placement.record(Sample(0.002, 0.002, process_cores=1, overlap=1, offered=2))
    assert placement.workload is Workload.HOLDS_GIL


def test_a_call_that_never_slept_computes_however_starved_it_was():
    placement = Placement(2, 2)
    placement.record(Sample(wall=0.1, cpu=0.002, delay=0.098, sleeps=0))
    assert placement.workload is Workload.COMPUTES


def test_a_call_that_fills_the_cores_through_blas_is_not_mistaken_for_the_gil():
    placement = Placement(2, 2)
    placement.record(
        Sample(0.001, 0.00058, process_cores=2, helper_cores=0.7, overlap=2, offered=2)
    )
    assert placement.workload is Workload.SCALES
    assert placement.cores_per_call == pytest.approx(1.7, abs=0.1)


def test_a_crowd_proves_nothing_and_is_thinned_out_now_and_then():
    machine = Machine()
    crowd = {"gil": 0.002, "wait": 0.02, "threads": 40}
    assert machine.run(10, **crowd) is Workload.UNKNOWN
    assert machine.run(3, gil=0.002, wait=0.02) is Workload.WAITS
    assert machine.run(100, **crowd) is Workload.WAITS
    assert machine.run(2000, **crowd) is Workload.UNKNOWN


def test_one_stall_changes_nothing_but_a_new_phase_does():
    machine = Machine()
    machine.run(10, free=0.001)
    assert machine.run(1, free=0.001, wait=5) is Workload.SCALES
    assert machine.run(30, free=0.0001, wait=0.05) is Workload.WAITS
    assert machine.run(30, gil=0.01) is Workload.HOLDS_GIL


def test_quick_cache_hits_do_not_outvote_slow_fetches():
    machine = Machine()
    for _ in range(5):
        machine.run(9, gil=0.001)
        machine.run(1, gil=0.001, wait=0.5)
    assert machine.placement.workload is Workload.WAITS


def test_work_moves_when_what_remains_repays_the_start():
    machine = Machine()
    machine.run(5, gil=0.002, items=20)
    assert machine.placement.choose(remaining=1000) == "thread"
    assert machine.placement.choose(remaining=100_000) == "process"
    assert machine.placement.choose(remaining=1) == "process"  # the start is paid for


def test_with_no_estimate_work_moves_once_it_has_gone_on_long_enough():
    machine = Machine()
    while machine.placement.choose() == "thread":
        machine.run(1, gil=0.01)
    assert 0.3 < machine.now < 1


def test_warm_workers_cost_nothing_to_start():
    machine = Machine()
    machine.run(5, gil=0.01)
    assert machine.placement.choose(remaining=2, warm=True) == "process"


@pytest.mark.parametrize(
    ("cpus", "work"),
    [
        (1, {"gil": 0.02}),
        (2, {"gil": 0.0001}),
        (2, {"free": 0.02}),
        (2, {"gil": 0.02, "threads": 1}),
        (2, {"gil": 0.001, "wait": 0.1}),
    ],
)
def test_work_that_would_gain_nothing_stays(cpus, work):
    machine = Machine(cpus)
    machine.run(50, **work)
    assert machine.placement.choose(remaining=10**9, warm=True) == "thread"


@pytest.mark.parametrize(("trip", "device"), [(0.012, "process"), (0.05, "thread")])
def test_work_returns_for_good_if_processes_are_no_faster(trip, device):
    machine = Machine()
    machine.run(10, gil=0.01)
    assert machine.placement.choose(warm=True) == "process"
    for seconds in [1.0] * 2 + [trip] * 20:
        machine.placement.record_trip(seconds)
    machine.run(10, gil=0.01)
    assert machine.placement.choose(warm=True) == device
    assert machine.placement.reason.endswith("no faster") == (device == "thread")


def test_processes_are_not_blamed_for_a_busy_machine():
    machine = Machine(load=0.9)
    machine.run(30, gil=0.01)
    assert machine.placement.choose(warm=True) == "process"
    for _ in range(20):
        machine.placement.record_trip(0.025)
    assert machine.placement.choose(warm=True) == "process"


def test_the_meter_sees_cpu_overlap_and_failed_calls():
    samples = []
    meter, inside, release = Meter(samples.append), threading.Event(), threading.Event()
    other = threading.Thread(target=meter.run, args=(lambda: (inside.set(), release.wait()), ()))
    other.start()
    inside.wait()
    meter.run(burn, (0.005,), offered=2, items=7)
    release.set()
    other.join()
    with pytest.raises(ZeroDivisionError):
        meter.run(divmod, (1, 0))
    busy, idle, _ = samples
    assert busy.overlap == pytest.approx(2) and (busy.offered, busy.items) == (2, 7)
    assert idle.cpu < 0.005 <= busy.cpu
    assert idle.wall > busy.wall
