"""`parallel_for`: one loop, cut into blocks that run on every core."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Generic, Literal, TypeVar

from aiorun import tracing
from aiorun.arguments import check_choice, check_count, check_positive
from aiorun.cancellation import CancelToken, check_cancelled, current_token
from aiorun.config import POOLS
from aiorun.errors import FailedPreconditionError, add_note, name_of, user_line
from aiorun.parallel import blocks
from aiorun.parallel.blocks import Block, TimedBlocks
from aiorun.parallel.moving import History, Mover
from aiorun.parallel.process_blocks import ProcessCaller
from aiorun.runtime import current_runtime
from aiorun.workers import role
from aiorun.workers.crew_owner import internal
from aiorun.workers.jobs import check_plain_function
from aiorun.workers.team import inside_block
from aiorun.workers.thread_pool import ThreadPool

T = TypeVar("T")
Where = Literal["auto", "thread", "process", "cluster"]


def parallel_for(
    total: int,
    fn: Callable[..., T],
    *,
    cost_per_unit: float | None = None,
    block_size: int | None = None,
    on: Where = "auto",
    with_worker_id: bool = False,
    seed: int | None = None,
) -> Coroutine[Any, Any, list[T]]:
    """Await `fn(start, stop)` on blocks that cover `range(total)`; return the results in order.

    An error or a cancellation stops the blocks that have not started, and no block is running
    when the call ends. If several blocks fail, the earliest block's error is raised.

    Args:
        total: The number of units of work.
        fn: Called as `fn(start, stop[, worker_id][, rng])`.
        cost_per_unit: About how many nanoseconds one unit takes. Without it or `block_size`, the
            first block is timed.
        block_size: Units in each block but the last, whatever the cost or the number of workers.
        on: "thread" suits code that releases the GIL, as NumPy does. "process" suits plain Python,
            which can write its output to a `shared_array`. "auto" starts on threads, and moves a
            long loop to processes if `fn` holds the GIL and is proven pure. "cluster" uses the
            runtime's Dask cluster.
        with_worker_id: Pass a number below the number of workers, which no other running block of
            this call has: an index into scratch space.
        seed: Pass each block a `numpy.random.Generator` of its own. The blocks then depend on
            `total` and `block_size` alone, so the result is the same on any machine.
    """
    line = user_line()  # now: in a task of its own, the caller is no longer on the stack

    async def run() -> list[T]:
        loop = _Loop(total, fn, cost_per_unit, block_size, on, with_worker_id, seed, line)
        # The compute pool's workers may all be waiting for this call, so it cannot queue there.
        nested = inside_block() or loop.runtime.compute.current_thread_id() >= 0
        if not (nested or loop.on in POOLS):
            return await _run_to_its_end(loop.runtime.compute, loop.run)
        with _waiting_threads(1) as leader:  # idle by the time it is joined
            return await _run_to_its_end(leader, loop.run)

    return run()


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
    return _Loop(total, fn, cost_per_unit, block_size, on, with_worker_id, seed, user_line()).run()


def _waiting_threads(count: int) -> ThreadPool:
    """Return threads that only wait for others, and so are no part of the CPU budget."""
    return internal(ThreadPool(count, "aiorun-parallel-for"))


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

    def is_pure(self, *, to_move: bool = False) -> bool:
        """Whether it is proven pure and, if it is `to_move` unasked, the same in any process."""
        from aiorun.graph.purity import prove

        seeded = self.seed is not None
        proof = prove(self.fn, rng=seeded, arguments=2 + self.with_worker_id + seeded)
        return proof.pure and (not to_move or (proof.process_safe and not proof.reads_mutable))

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
        line: str,
    ) -> None:
        if callable(total):
            raise TypeError("the count comes first: write parallel_for(total, fn)")
        total = check_count("total", total, 0)
        check_plain_function(fn)
        check_choice("on", on, ("auto", "thread", *POOLS))
        if cost is not None and cost != 0:
            cost = check_positive("cost_per_unit", cost)
        if block_size is not None:
            block_size = check_count("block_size", block_size, 0)
        if seed is not None:
            seed = check_count("seed", seed, 0)
        self._body = _Body(fn, with_worker_id, seed)
        self._line = line

        self._total, self._cost, self._size = total, cost, block_size
        self.runtime = current_runtime()
        self.on = "thread" if on in POOLS and role.is_already(on) else on
        self._workers = self.runtime.intra_op_threads
        self._mover: Mover[tuple[T, int]] | None = None

    def run(self) -> list[T]:
        if self.on in POOLS:
            return self._run_in_pool()
        runtime, body = self.runtime, self._body
        if self.on == "thread" or min(self._workers, runtime.process_count) == 1:
            return self._run_on(runtime.compute, body, self._cut(blocks.THREADS))
        # Closures and lambdas are made anew for each call, so they are known by their code.
        code = getattr(getattr(body.fn, "func", body.fn), "__code__", History)
        history = runtime.state_of(code, lambda _: History())
        if history.may_be_long(self._total, self._cost) and body.is_pure(to_move=True):
            self._mover = Mover(runtime, body, self._total)
        began = time.perf_counter()
        results = self._run_on(runtime.compute, self._mover or body, self._cut(blocks.THREADS))
        history.total, history.seconds = self._total, time.perf_counter() - began
        return results

    def _run_in_pool(self) -> list[T]:
        pure = False
        if self.on == "cluster":
            self.runtime.cluster.connect().exception()  # waits to learn its size
            pure = self._body.is_pure()
        self._workers = self.runtime.pool(self.on).size
        cut = self._cut(blocks.CLUSTER if self.on == "cluster" else blocks.PROCESSES)
        call = ProcessCaller(self.runtime, self._body, self.on, pure)
        with _waiting_threads(self._workers) as waiters:
            return self._run_on(waiters, call, cut)

    def _cut(self, overheads: blocks.Overheads) -> Iterable[Block]:
        """Choose the blocks, and leave out the workers that they have no use for."""
        total, cost, size = self._total, self._cost, self._size
        if cost is not None and blocks.useful_workers(total, cost, self._workers, overheads) == 1:
            self._workers = 1
        if size is None:
            if total == 0:
                self._workers = 1
                return ()
            if self._body.seed is not None:
                size = blocks.seeded_size(total)
            elif cost is not None:
                size = blocks.adaptive_size(total, cost, self._workers, overheads)
            else:
                self._workers = min(self._workers, total)
                return TimedBlocks(total, self._workers, overheads, self._mover is not None)
        self._workers = min(self._workers, blocks.num_shards(total, size))
        return blocks.fixed_blocks(total, size)

    def _run_on(
        self, pool: ThreadPool, call: Callable[[Block, int], tuple[T, int]], cut: Iterable[Block]
    ) -> list[T]:
        name = self._body.__name__

        def run_block(block: Block, member: int) -> T:
            began = time.monotonic() if tracing.listeners else None
            try:
                result, nanoseconds = call(block, member)
            except Exception as error:
                where = f"block [{block.start}, {block.stop})"
                add_note(error, f"in {where} of parallel_for({name}), called at {self._line}")
                raise
            if isinstance(cut, TimedBlocks) and (self._mover is None or self._mover.decided):
                cut.record(block, nanoseconds)
            if began is not None:
                tracing.emit("parallel_for", name, began, block=(block.start, block.stop))
            return result

        return pool.run_blocks(run_block, cut, self._workers)
