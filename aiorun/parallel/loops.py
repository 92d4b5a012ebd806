"""`parallel_for`: one loop, cut into blocks that run on every core."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

from aiorun import tracing
from aiorun.arguments import check_choice, check_count, check_positive
from aiorun.cancellation import CancelToken, check_cancelled, current_token
from aiorun.errors import FailedPreconditionError, add_note, name_of, user_line
from aiorun.parallel import blocks
from aiorun.parallel.blocks import Block, TimedBlocks
from aiorun.parallel.process_blocks import ProcessCaller, in_process_block
from aiorun.runtime import current_runtime
from aiorun.workers.jobs import check_plain_function
from aiorun.workers.team import inside_block
from aiorun.workers.thread_pool import ThreadPool

T = TypeVar("T")
Where = Literal["auto", "thread", "process"]


async def parallel_for(
    total: int,
    fn: Callable[..., T],
    *,
    cost_per_unit: float | None = None,
    block_size: int | None = None,
    on: Where = "auto",
    with_worker_id: bool = False,
    seed: int | None = None,
) -> list[T]:
    """Call `fn(start, stop)` on blocks that cover `range(total)`; return the results in order.

    An error or a cancellation stops the blocks that have not started, and no block is running
    when the call ends. If several blocks fail, the earliest block's error is raised.

    Args:
        total: The number of units of work.
        fn: Called as `fn(start, stop[, worker_id][, rng])`.
        cost_per_unit: About how many nanoseconds one unit takes. Without it or `block_size`, the
            first block is timed.
        block_size: Units in each block but the last, whatever the cost or the number of workers.
        on: "thread" suits code that releases the GIL, as NumPy does. "process" suits plain Python,
            which can write its output to a `shared_array`.
        with_worker_id: Pass a number below the number of workers, which no other running block of
            this call has: an index into scratch space.
        seed: Pass each block a `numpy.random.Generator` of its own. The blocks then depend on
            `total` and `block_size` alone, so the result is the same on any machine.
    """
    loop = _Loop(total, fn, cost_per_unit, block_size, on, with_worker_id, seed)
    # The compute pool's workers may all be waiting for this very call, so it cannot queue there.
    nested = inside_block() or loop.runtime.compute.current_thread_id() >= 0
    if not (nested or loop.in_processes):
        return await _run_to_its_end(loop.runtime.compute, loop.run)
    with ThreadPool(1, "aiorun-parallel-for") as leader:  # idle by the time it is joined
        return await _run_to_its_end(leader, loop.run)


def parallel_for_sync(
    total: int,
    fn: Callable[..., T],
    *,
    cost_per_unit: float | None = None,
    block_size: int | None = None,
    on: Where = "auto",
    with_worker_id: bool = False,
    seed: int | None = None,
) -> list[T]:
    """`parallel_for` for code that may block: a script, an op, a mapped function, another block.

    The calling thread runs blocks too. On an event loop's thread, await `parallel_for` instead.
    """
    if asyncio._get_running_loop() is not None:
        raise FailedPreconditionError(
            "parallel_for_sync would block the running event loop: write `await parallel_for(...)`"
            ", or call this function through an op or `asyncio.to_thread`"
        )
    return _Loop(total, fn, cost_per_unit, block_size, on, with_worker_id, seed).run()


async def _run_to_its_end(pool: ThreadPool, work: Callable[[], T]) -> T:
    """Await `work()`. If cancelled, tell the work so, and wait for it all the same."""
    token = CancelToken(current_token.get())
    submitted = pool.submit(token.run, work)
    outcome = asyncio.wrap_future(submitted)
    try:
        await asyncio.wait([outcome])
    except asyncio.CancelledError:
        token.cancel()
        if not submitted.cancel():
            import anyio

            with anyio.CancelScope(shield=True):
                while not outcome.done():
                    with contextlib.suppress(asyncio.CancelledError):  # which no shield stops
                        await asyncio.wait([outcome])
            outcome.exception()  # nobody wants it now
        raise
    if outcome.cancelled():
        raise FailedPreconditionError("the Runtime closed before this parallel_for started")
    if outcome.exception() is not None:
        check_cancelled()
    try:
        return outcome.result()
    finally:
        del outcome, submitted  # an error's traceback holds this frame


class _Body(Generic[T]):
    """Calls the user's function for one block, in whichever process, and times it."""

    def __init__(self, fn: Callable[..., T], with_worker_id: bool, seed: int | None) -> None:
        self.fn = fn
        self.with_worker_id = with_worker_id
        self.seed = seed
        self.__name__ = name_of(fn)

    def __call__(self, block: Block, worker_id: int) -> tuple[T, int]:
        extras: list[Any] = [worker_id] if self.with_worker_id else []
        if self.seed is not None:
            from numpy.random import SeedSequence, default_rng

            extras.append(default_rng(SeedSequence(self.seed, spawn_key=(block.number,))))
        began = time.perf_counter_ns()
        return self.fn(block.start, block.stop, *extras), time.perf_counter_ns() - began


class _Loop(Generic[T]):
    """One call of `parallel_for`: its checked arguments, its blocks and where they run."""

    def __init__(
        self,
        total: int,
        fn: Callable[..., T],
        cost: float | None,
        block_size: int | None,
        on: Where,
        with_worker_id: bool,
        seed: int | None,
    ) -> None:
        if callable(total):
            raise TypeError("the count comes first: write parallel_for(total, fn)")
        total = check_count("total", total, 0)
        check_plain_function(fn)
        check_choice("on", on, ("auto", "thread", "process"))
        if cost is not None and cost != 0:
            cost = check_positive("cost_per_unit", cost)
        if block_size is not None:
            block_size = check_count("block_size", block_size, 0)
        if seed is not None:
            seed = check_count("seed", seed, 0)
        self._body = _Body(fn, with_worker_id, seed)
        self._line = user_line()

        self.runtime = current_runtime()
        self.in_processes = on == "process"
        self._workers = self.runtime.intra_op_threads
        if in_process_block.get():
            self.in_processes, self._workers = False, 1
        elif self.in_processes:
            self._workers = self.runtime.process_count
        self._blocks = self._cut(total, cost, block_size, seeded=seed is not None)

    def _cut(
        self, total: int, cost: float | None, size: int | None, seeded: bool
    ) -> Iterable[Block]:
        """Choose the blocks, and leave out the workers that they have no use for."""
        overheads = blocks.PROCESSES if self.in_processes else blocks.THREADS
        if cost is not None and blocks.useful_workers(total, cost, self._workers, overheads) == 1:
            self._workers = 1
        if size is None:
            if total == 0:
                self._workers = 1
                return ()
            if seeded:
                size = blocks.seeded_size(total)
            elif cost is not None:
                size = blocks.adaptive_size(total, cost, self._workers, overheads)
            else:
                self._workers = min(self._workers, total)
                return TimedBlocks(total, self._workers, overheads)
        self._workers = min(self._workers, blocks.num_shards(total, size))
        return blocks.fixed_blocks(total, size)

    def run(self) -> list[T]:
        if not self.in_processes:
            return self._run_on(self.runtime.compute, self._body)
        call = ProcessCaller(self.runtime, self._body)
        # These threads only wait, each for one process, so they are no part of the CPU budget.
        with ThreadPool(self._workers, "aiorun-parallel-for") as waiters:
            return self._run_on(waiters, call)

    def _run_on(self, pool: ThreadPool, call: Callable[[Block, int], tuple[T, int]]) -> list[T]:
        name = self._body.__name__

        def run_block(block: Block, member: int) -> T:
            began = time.monotonic() if tracing.listeners else None
            try:
                result, nanoseconds = call(block, member)
            except Exception as error:
                where = f"block [{block.start}, {block.stop})"
                add_note(error, f"in {where} of parallel_for({name}), called at {self._line}")
                raise
            if isinstance(self._blocks, TimedBlocks):
                self._blocks.record(block, nanoseconds)
            if began is not None:
                tracing.emit("parallel_for", name, began, block=(block.start, block.stop))
            return result

        return pool.run_blocks(run_block, self._blocks, self._workers)
