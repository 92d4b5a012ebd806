import errno
import os
import resource

import numpy as np
import pytest

import aiorun
from aiorun.workers.processes import ProcessPool, ship

pytestmark = pytest.mark.usefixtures("shared_runtime")


@pytest.fixture(scope="module")
def run(shared_runtime):
    pool = ProcessPool(1)
    yield lambda fn, *args: pool.run(ship(fn), *args)
    pool.close()


@pytest.mark.parametrize("shape", [3, np.int8(3), (2, 3), (), (0, 4)])
def test_it_is_a_plain_array_of_zeros(shape):
    array = aiorun.shared_array(shape, "i2")
    assert type(array) is np.ndarray
    np.testing.assert_array_equal(array, np.zeros(shape, "i2"), strict=True)


def test_bad_arguments_are_refused():
    with pytest.raises(aiorun.InvalidArgumentError, match="at least 0"):
        aiorun.shared_array((2, -1))
    with pytest.raises(TypeError, match="whole number"):
        aiorun.shared_array(2.5)
    with pytest.raises(aiorun.InvalidArgumentError, match="fixed-width"):
        aiorun.shared_array(2, object)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a[1:, ::-2].T,
        lambda a: a[2:2],
        lambda a: a.view("u1")[3],
        lambda a: np.frombuffer(a.data, "i4")[5:],
        lambda a: np.lib.stride_tricks.as_strided(a, (3,), (40,)),
        lambda a: a.view(np.recarray),
    ],
)
async def test_views_are_written_in_place_whether_passed_or_captured(run, view):
    array, expected = aiorun.shared_array((4, 4)), np.zeros((4, 4))
    part = view(array)
    await run(lambda x: np.add(x, 1, out=x), part)
    await run(lambda: np.add(part, 1, out=part))
    view(expected)[...] += 2
    np.testing.assert_array_equal(array, expected)


async def test_a_view_comes_back_as_a_view_and_a_copy_as_a_copy(run):
    array = aiorun.shared_array(4)
    view, copy = await run(lambda: (array[1:], array + 1))
    assert np.shares_memory(view, array) and not np.shares_memory(copy, array)


async def test_a_read_only_view_stays_so(run):
    view = np.broadcast_to(aiorun.shared_array(2), (3, 2))
    with pytest.raises(ValueError, match="read-only"):
        await run(lambda: view.fill(1))


async def test_a_worker_can_make_one(run):
    array = await run(aiorun.shared_array, 2)
    await run(lambda: array.fill(3))
    assert array.tolist() == [3, 3]


async def test_too_many_in_one_call_are_refused(run):
    with pytest.raises(aiorun.ResourceExhaustedError, match="views of one larger"):
        await run(len, [aiorun.shared_array(1) for _ in range(249)])


def test_a_view_keeps_the_memory_and_its_end_frees_it():
    before = set(os.listdir("/dev/fd"))
    view = aiorun.shared_array(1000)[10:]
    view[:] = 1
    assert view.sum() == 990 and len(os.listdir("/dev/fd")) > len(before)
    del view
    assert len(os.listdir("/dev/fd")) <= len(before)


async def test_without_memfd_a_full_directory_is_passed_over(run, monkeypatch):
    reserve, tries = os.posix_fallocate, []

    def full_at_first(*args):
        tries.append(args)
        if len(tries) == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(*args)

    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(os, "posix_fallocate", full_at_first)
    array = aiorun.shared_array(1 << 16)
    await run(np.copyto, array, 1)
    assert len(tries) > 1 and array.all()


async def test_when_shared_memory_runs_out_a_result_arrives_or_says_what_it_needs(run):
    limits = await run(resource.getrlimit, resource.RLIMIT_FSIZE)
    await run(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert (await run(np.ones, 2 << 20)).sum() == 2 << 20
        with pytest.raises(aiorun.ResourceExhaustedError, match=r"16,777,\d+ bytes.*send less"):
            await run(bytes, 16 << 20)
    finally:
        await run(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
