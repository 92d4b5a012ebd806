"""How a loop over `range(total)` is cut into blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from aiorun.arguments import check_count


class Overheads(NamedTuple):
    """The constants of Eigen's cost model, in nanoseconds."""

    startup: float  # to share a loop at all
    per_worker: float  # the work that makes one more worker worth waking
    task: float  # the work that makes a block's own overhead negligible


EIGEN = Overheads(100_000, 100_000, 40_000)
# Fitted: a second thread pays off from about 0.1 ms of work, and a second process from about 3 ms.
# One more block costs a thread some 5 µs, and a process some 250 µs.
THREADS = Overheads(40_000, 40_000, 200_000)
PROCESSES = Overheads(1_500_000, 1_500_000, 10_000_000)
# Not fitted: a trip through Dask takes 10 ms or more.
CLUSTER = Overheads(20_000_000, 10_000_000, 400_000_000)

_OVERSHARDING = 4  # blocks for each worker at most, to even out blocks of unequal cost
_SEEDED_BLOCKS = 64
_PROBES_PER_BLOCK = 16


class Block(NamedTuple):
    number: int
    start: int
    stop: int


def num_shards(total: int, block_size: int) -> int:
    """Return how many blocks `parallel_for(total, fn, block_size=block_size)` makes.

    The number of workers plays no part. A `block_size` of 0 means one block.
    """
    total, block_size = check_count("total", total, 0), check_count("block_size", block_size, 0)
    return _divide_up(total, block_size) if total and block_size else 1


def fixed_blocks(total: int, size: int) -> Iterator[Block]:
    """Yield the `num_shards(total, size)` blocks."""
    size = size or total or 1
    for number, start in enumerate(range(0, total or 1, size)):
        yield Block(number, start, min(total, start + size))


def seeded_size(total: int) -> int:
    """Return a block size that depends on nothing else, so that a seed fixes the result."""
    return _divide_up(total, _SEEDED_BLOCKS)


def useful_workers(total: int, cost: float, workers: int, overheads: Overheads) -> int:
    """Return how many of `workers` are repaid by `total` units of `cost` nanoseconds."""
    repaid = (total * cost - overheads.startup) / overheads.per_worker + 0.9
    return max(1, int(min(workers, total, repaid)))


def adaptive_size(total: int, cost: float, workers: int, overheads: Overheads) -> int:
    """Return the block size that Eigen's algorithm picks for `total` units of `cost` nanoseconds.

    It starts from the smallest worthwhile block, and tries coarser ones, up to twice that size,
    for a count that leaves fewer workers idle in the last round.
    """
    useful = useful_workers(total, cost, workers, overheads)
    if useful == 1:
        return total

    def efficiency(count: int) -> float:
        return count / (workers * _divide_up(count, workers))

    # Eigen's own task is so short that it never needs this cap, which leaves a block per worker.
    worthwhile = min(math.floor(overheads.task / cost), _divide_up(total, useful))
    size = max(_smallest_size(total, workers), worthwhile)
    largest = min(total, 2 * size)
    count = _divide_up(total, size)
    best = efficiency(count)
    while best < 1 and count > 1:
        coarser = _divide_up(total, count - 1)
        if coarser > largest:
            break
        count = _divide_up(total, coarser)
        if efficiency(count) + 0.01 >= best:
            size, best = coarser, max(best, efficiency(count))
    return size


class TimedBlocks:
    """Adaptive blocks for a cost that is known only once the first of them has finished.

    Until then it hands out the smallest blocks that any cost could call for, so the other workers
    need not wait for the measurement. With `probing` they are smaller still, so that little of the
    loop is spent before it is known where the rest should run.
    """

    def __init__(
        self, total: int, workers: int, overheads: Overheads, probing: bool = False
    ) -> None:
        self._total = total
        self._workers = workers
        self._overheads = overheads
        self._size = total if workers == 1 else _smallest_size(total, workers)
        if probing:
            self._size = _divide_up(self._size, _PROBES_PER_BLOCK)
        self._left = total
        self._timed = False

    def record(self, block: Block, nanoseconds: float) -> None:
        """Size the blocks that are left from the time that `block` took, if it is the first."""
        left = self._left
        if left and not self._timed:
            self._timed = True
            cost = nanoseconds / (block.stop - block.start)
            self._size = max(self._size, adaptive_size(left, cost, self._workers, self._overheads))

    def __iter__(self) -> Iterator[Block]:
        block = Block(-1, 0, 0)
        while block.stop < self._total:
            block = Block(block.number + 1, block.stop, min(self._total, block.stop + self._size))
            self._left = self._total - block.stop
            yield block


def _smallest_size(total: int, workers: int) -> int:
    return _divide_up(total, _OVERSHARDING * workers)


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
