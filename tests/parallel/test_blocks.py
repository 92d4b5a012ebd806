import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiorun import InvalidArgumentError, num_shards
from aiorun.parallel.blocks import EIGEN, THREADS, TimedBlocks, adaptive_size, fixed_blocks


def assert_covers(blocks, total):
    assert [block.number for block in blocks] == list(range(len(blocks)))
    assert [block.start for block in blocks] + [total] == [0] + [block.stop for block in blocks]
    assert all(block.start < block.stop for block in blocks)


@pytest.mark.parametrize(
    ("total", "cost", "threads", "size", "count"),
    [
        (10**6, 1000, 1, 10**6, 1),
        (209999, 1, 4, 209999, 1),
        (210000, 1, 4, 52500, 4),
        (1000, 1000, 4, 63, 16),
        (1000, 1000, 8, 42, 24),
        (10**6, 1, 16, 62500, 16),
        (100, 10**4, 4, 9, 12),
        (100, 10**6, 8, 7, 15),
        (15, 2**30, 4, 2, 8),
        (17, 10**6, 4, 3, 6),
        (1000, 300, 16, 133, 8),
        (10**4, 100, 64, 400, 25),
    ],
)
def test_eigens_constants_give_tensorflows_blocks(total, cost, threads, size, count):
    assert adaptive_size(total, cost, threads, EIGEN) == size
    assert num_shards(total, size) == count


@pytest.mark.parametrize(
    ("total", "size", "count"),
    [(3, 3, 1), (4, 3, 2), (5, 3, 2), (6, 3, 2), (7, 3, 3), (7, 1, 7), (7, 0, 1), (0, 3, 1)],
)
def test_num_shards(total, size, count):
    assert num_shards(total, size) == len(list(fixed_blocks(total, size))) == count


def test_num_shards_refuses_negative_numbers():
    with pytest.raises(InvalidArgumentError, match="block_size"):
        num_shards(7, -1)


@pytest.mark.parametrize("size", [1, 7, 10, 64, 100, 256, 1000, 9999])
def test_fixed_blocks_cover_each_index_once(size):
    for extra in (0, 1, 11, 102, 1003, 10005, *[1000007] * (size > 100)):
        assert_covers(list(fixed_blocks(size + extra, size)), size + extra)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(1, 10**12), st.floats(0, 1e13), st.integers(1, 64), st.integers(1, 8))
def test_timed_blocks_cover_the_range_whenever_the_timing_comes(total, took, workers, late_by):
    timed, blocks = TimedBlocks(total, workers, THREADS), []
    for block in timed:
        blocks.append(block)
        if len(blocks) == late_by:
            timed.record(blocks[0], took)
    assert_covers(blocks, total)
    assert len(blocks) <= 4 * workers


@pytest.mark.parametrize(("took", "sizes"), [(1e3, [100, 700]), (1e9, [100] * 8)])
def test_the_first_blocks_time_sizes_the_rest(took, sizes):
    timed, seen = TimedBlocks(800, 2, THREADS), []
    for block in timed:
        seen.append(block.stop - block.start)
        timed.record(block, took)
    assert seen == sizes
