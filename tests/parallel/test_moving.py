import hashlib
import os
import threading
import time

import numpy as np
import pytest

import aiorun
from aiorun import Dataset, Runtime, parallel_for
from aiorun.parallel import moving
from aiorun.parallel.placement import Placement, Workload


@pytest.fixture
async def runtime(monkeypatch):
    """Every loop seems long and GIL-bound after its first block, however loaded the machine."""

    def choose(self, remaining, warm):
        self.workload = Workload.HOLDS_GIL
        if self._kept_because is None:
            self.device = "process"
        return self.device

    monkeypatch.setattr(Placement, "choose", choose)
    monkeypatch.setattr(moving, "_LONG", 0)
    async with Runtime(2, 2, processes=2, log_placement=True) as runtime:
        yield runtime


def squares(start, stop):
    return sum(n * n for n in range(start, stop))


async def test_a_pure_loop_moves_and_gives_the_same_results(runtime, capsys):
    def draw(start, stop, worker_id, rng):
        return rng.random(stop - start).sum()

    assert sum(await parallel_for(10_000, squares)) == squares(0, 10_000)
    assert runtime.processes_are_warm
    options = {"seed": 3, "with_worker_id": True}
    moved = await parallel_for(1000, draw, **options)
    assert moved == await parallel_for(1000, draw, on="thread", **options)
    report = capsys.readouterr().err
    assert all(f"parallel_for({name}) runs on='process'" in report for name in ("squares", "draw"))


async def test_a_moved_loop_raises_the_error_of_a_plain_one(runtime):
    with pytest.raises(ZeroDivisionError, match=r"block \[70, 71\)"):
        await parallel_for(100, lambda start, stop: 1 // (start < 70), block_size=1)
    assert runtime.processes_are_warm


async def test_a_result_that_cannot_come_back_keeps_the_loop_here(runtime, capsys):
    def digest(start, stop):
        return hashlib.sha256(bytes(start))

    found = await parallel_for(50, digest, block_size=1)
    assert [each.digest() for each in found] == [digest(n, n).digest() for n in range(50)]
    assert "runs on='thread'" in capsys.readouterr().err


async def test_what_is_not_proven_pure_never_moves(runtime):
    out, shared, seen, table = np.zeros(100), aiorun.shared_array(100), [], {"scale": 2}

    def assign(start, stop):
        out[start:stop] = 1

    def assign_shared(start, stop):
        shared[start:stop] = 1

    bodies = [
        assign,
        assign_shared,
        lambda start, stop: np.add(out[start:stop], 1, out[start:stop]),
        lambda start, stop: seen.extend(range(start, stop)),
        lambda start, stop: table["scale"] * start,
        lambda start, stop: hash(str(start)),
        lambda start, stop: time.time(),
    ]
    for body in bodies:
        await parallel_for(100, body)
    assert runtime.processes.ready == 0
    assert (out.sum(), shared.sum(), len(seen)) == (200, 100, 100)


async def test_a_short_loop_starts_no_process():
    async with Runtime(2, 2, processes=2) as runtime:
        for _ in range(20):
            assert sum(await parallel_for(1000, squares)) == squares(0, 1000)
        assert not runtime.processes_are_warm


async def test_a_worker_process_keeps_to_one_core():
    def look(_=None):
        def block(start, stop):
            return os.getpid(), threading.get_ident()

        places = aiorun.parallel_for_sync(8, block, block_size=1)
        places += aiorun.parallel_for_sync(8, block, block_size=1, on="process")
        return set(places) == {block(0, 0)}, aiorun.current_runtime().cpus

    assert await aiorun.op(look, on="process")() == (True, 1)
    assert await Dataset.range(1).map(look, on="process").single() == (True, 1)
