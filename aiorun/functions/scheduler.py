"""Overlaps the steps of one run of a plan.

Ops are tasks. Cheap kernels run on the loop, and the others on the compute pool, where a worker
goes on with whatever its result made ready, so a chain of kernels costs one hop. Steps that have
just become ready run first, which frees their operands early.

A failure stops every step that comes later in the code. Earlier ones still run, as they would have
step by step, and the earliest failure is the one raised: so it does not depend on timing.
"""

import asyncio
import bisect
import contextlib
import functools
import math
import threading
import time
from typing import Any

from aiorun import tracing
from aiorun.cancellation import CancelToken, current_token
from aiorun.errors import FailedPreconditionError
from aiorun.functions.checks import CHECK
from aiorun.functions.plan import Plan, Views, note_view
from aiorun.graph.costs import LONGEST_TURN, WORTH_SHARING
from aiorun.graph.kernel import CATCH, ITEM, SKIPPED
from aiorun.runtime import Runtime
from aiorun.workers.slots import Slots

OP_OVERHEAD = 10_000.0  # nanoseconds
_BOOKKEEPING = 2_000.0  # nanoseconds for each step
_LONGEST_SHIFT = 0.02  # seconds on a pool thread, before other callers get their turn


class Scheduler:
    """Pool threads share the counts and stacks with the loop, under `lock`, but not the tasks."""

    def __init__(
        self, plan: Plan, values: list[Any], runtime: Runtime, handed: Views | None
    ) -> None:
        self.plan = plan
        self.handed = handed
        self.values = values
        self.runtime = runtime
        self.loop = asyncio.get_running_loop()
        self.lock = threading.Lock()
        self.waits = plan.waits.copy()
        self.readers = plan.readers.copy()

        # Stacks of ready steps.
        self.cheap: list[int] = []
        self.heavy: list[int] = []
        self.coroutines: list[int] = []
        self.blocking: list[int] = []
        self.costs: dict[int, int] = {}  # of the kernels that are ready or running
        self.load = 0  # their sum

        self.ops: dict[int, asyncio.Task[Any]] = {}
        self.blocking_ops = 0
        self.workers: set[asyncio.Future[None]] = set()
        self.tokens: dict[int, CancelToken] = {}  # of the kernels that workers are running
        self.alarm: asyncio.Future[None] = self.loop.create_future()

        self.error: Exception | None = None
        self.failed_at = self.stopped_after = len(values)
        self.skipped: dict[int, set[type]] = {}  # with the errors that `catch` is known to take

    async def run(self, done: int) -> None:
        """Run all but the first `done` steps."""
        try:
            await self.catch_up(done)
            while True:
                if self.take_turn():
                    await asyncio.sleep(0)
                elif self.is_busy():
                    self.alarm = self.loop.create_future()
                    await self.alarm
                elif self.error is None:
                    return
                else:
                    raise self.error
        finally:
            await self.close()

    async def catch_up(self, done: int) -> None:
        """Account for the steps that ran in line, and stack those that are ready."""
        ready, first = self.plan.roots.copy(), self.plan.steps[done]
        for count, step in enumerate(self.plan.steps[:done], 1):
            ready += self.release(step)
            if count % 256 == 0:
                await asyncio.sleep(0)
        for count, step in enumerate(sorted(ready, reverse=True), 1):
            if step >= first:
                self.stack(step)
            if count % 256 == 0:
                await asyncio.sleep(0)

    def is_busy(self) -> bool:
        with self.lock:
            waiting = self.cheap or self.heavy or self.coroutines or self.blocking
            return bool(waiting or self.ops) or min(self.tokens, default=math.inf) < self.failed_at

    async def close(self) -> None:
        """Cancel what is left. Coroutines get to clean up; a kernel on a thread is not awaited."""
        self.fail(-1, None)
        self.stop_later_steps()
        for worker in self.workers:
            worker.cancel()
        if tasks := [*self.ops.values(), *self.workers]:
            import anyio

            with anyio.CancelScope(shield=True):
                await asyncio.wait(tasks)

    # On the loop

    def wake(self) -> None:
        if not self.alarm.done():
            self.alarm.set_result(None)

    def take_turn(self) -> bool:
        """Start or run what is ready. Return True if the time ran out first."""
        spent = 0.0
        while spent < LONGEST_TURN:
            with self.lock:
                may_block = self.blocking_ops < self.runtime.blocking_threads
                stack = self.coroutines or (may_block and self.blocking) or self.cheap
                if not stack:
                    break
                step = stack.pop()
            if stack is not self.cheap:
                self.start_op(step)
                spent += OP_OVERHEAD
            else:
                spent += self.costs[step] + _BOOKKEEPING
                self.run_kernel(step, "loop")
        self.stop_later_steps()
        with self.lock:
            missing = self.missing_workers()
        for _ in range(missing):
            worker = self.employ_thread()
            self.workers.add(worker)
            worker.add_done_callback(self.on_worker_done)
        return spent >= LONGEST_TURN

    def start_op(self, step: int) -> None:
        self.blocking_ops += self.plan.nodes[step].kernel.blocks
        task = self.ops[step] = self.loop.create_task(self.plan.calls[step](self.operands(step)))
        task.add_done_callback(functools.partial(self.on_op_done, step, time.monotonic()))

    def on_op_done(self, step: int, start: float, task: asyncio.Task[Any]) -> None:
        del self.ops[step]
        self.blocking_ops -= self.plan.nodes[step].kernel.blocks
        self.trace(step, start, "task")
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is None:
            self.finish(step, task.result())
        else:
            self.handle(step, error)
            self.stop_later_steps()
        self.wake()

    def employ_thread(self) -> asyncio.Future[None]:
        if self.runtime.inter_op_threads < self.runtime.cpus:  # the pool's size is not the limit
            return self.loop.create_task(self.employ_thread_in_turn())
        return self.runtime.compute.run(self.work)

    async def employ_thread_in_turn(self) -> None:
        slots = self.runtime.state_of(Scheduler, lambda runtime: Slots(runtime.inter_op_threads))
        await slots.acquire()
        try:
            await self.runtime.compute.run(self.work)
        finally:
            slots.release()

    def on_worker_done(self, worker: asyncio.Future[None]) -> None:
        self.workers.remove(worker)
        if (worker.cancelled() or worker.exception()) and self.failed_at >= 0:
            error = FailedPreconditionError(f"the Runtime closed while {self.plan.name} ran")
            error.__cause__ = None if worker.cancelled() else worker.exception()
            self.fail(-1, error)
        self.wake()

    def stop_later_steps(self) -> None:
        if self.failed_at < self.stopped_after:
            previous, self.stopped_after = self.stopped_after, self.failed_at
            for step, task in self.ops.items():
                if self.stopped_after < step <= previous:  # a second cancel would cut its clean-up
                    task.cancel()

    # On a pool thread

    def work(self) -> None:
        parent, end_of_shift = current_token.get(), time.monotonic() + _LONGEST_SHIFT
        while time.monotonic() < end_of_shift:
            with self.lock:
                stack = self.cheap or self.heavy
                if not stack:
                    return
                step = stack.pop()
                token = self.tokens[step] = CancelToken(parent)
                loop_has_work = self.coroutines or self.blocking or self.missing_workers() > 0
            if loop_has_work or self.failed_at < self.stopped_after:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self.loop.call_soon_threadsafe(self.wake)
            token.run(self.run_kernel, step, "thread")

    # On either

    def missing_workers(self) -> int:
        """One for each heavy step, as far as there is enough work to share."""
        steps, shares = len(self.tokens) + len(self.heavy), math.ceil(self.load / WORTH_SHARING)
        return min(steps, shares, self.runtime.inter_op_threads) - len(self.workers)

    def operands(self, step: int) -> list[Any]:
        return [self.values[source] for source in self.plan.nodes[step].inputs]

    def run_kernel(self, step: int, device: str) -> None:
        if step in self.skipped:
            return self.finish(step, SKIPPED)
        start, kernel = time.monotonic(), self.plan.nodes[step].kernel
        try:
            if kernel.when_heavy is not None and self.costs[step] > kernel.cheap:
                result = kernel.when_heavy(*self.operands(step))
            else:
                result = self.plan.calls[step](self.operands(step))
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            return self.handle(step, error)
        finally:
            self.trace(step, start, device)
        self.finish(step, result)

    def trace(self, step: int, start: float, device: str) -> None:
        plan = self.plan
        kernel = plan.nodes[step].kernel
        if tracing.detailed:
            place = {"outline": plan.outline, "step": bisect.bisect_left(plan.steps, step)}
            tracing.emit("node", kernel.name, start, function=plan.name, device=device, **place)
        if self.runtime.log_placement and not kernel.is_async:  # an op says where it runs itself
            reason = "is cheap" if device == "loop" else "is not cheap, or follows one that is not"
            self.runtime.report_placement(f"{kernel.name} in {plan.name}", device, reason)

    def finish(self, step: int, result: Any) -> None:
        if step in self.plan.handed:
            note_view(result, self.handed)
        with self.lock:
            self.tokens.pop(step, None)
            self.load -= self.costs.pop(step, 0)
            if self.readers[step]:
                self.values[step] = result
            for follower in reversed(self.release(step)):
                self.stack(follower)

    def release(self, step: int) -> list[int]:
        """Free the values that `step` was the last to read, and return the steps now ready."""
        for source in self.plan.reads[step]:
            self.readers[source] -= 1
            if not self.readers[source]:
                self.values[source] = None
        ready = []
        for follower in self.plan.followers[step]:
            self.waits[follower] -= 1
            if not self.waits[follower]:
                ready.append(follower)
        return ready

    def stack(self, step: int) -> None:
        if step > self.failed_at:
            return
        kernel, skipped = self.plan.nodes[step].kernel, step in self.skipped
        if kernel.is_async and not skipped:
            (self.blocking if kernel.blocks else self.coroutines).append(step)
        else:
            bound = 0 if skipped else kernel.cost(self.operands(step))
            cost = self.costs[step] = int(min(WORTH_SHARING, bound))
            self.load += cost
            (self.cheap if cost <= kernel.cheap else self.heavy).append(step)

    def handle(self, step: int, raised: BaseException) -> None:
        """Skip ahead to each `catch` that takes the error, or else fail."""
        error = self.plan.nodes[step].blame(raised)
        with self.lock:
            region = self.caught_region(step, error) if step in self.plan.catchable else None
            for spoilt in region or ():
                self.skipped.setdefault(spoilt, set()).add(type(error))
        if region:
            self.finish(step, SKIPPED)
        else:
            self.fail(step, error)

    def caught_region(self, failed: int, error: Exception) -> set[int] | None:
        """Return the steps that `error` spoils, if every use of them ends in a matching `catch`."""
        nodes = self.plan.nodes
        region, pending = {failed}, [failed]
        while pending:
            step = pending.pop()
            users = self.plan.users.get(step, ())
            # A step that nothing reads is a use in itself, unlike a check or the `_` of `a, _ = b`.
            if step == self.plan.output or not (users or nodes[step].kernel in (ITEM, CHECK)):
                return None
            for user in users:
                kernel, inputs, _ = nodes[user]
                catches = kernel is CATCH and inputs[2] != step
                if catches and isinstance(error, self.values[inputs[1]]):
                    continue
                if user not in region and type(error) not in self.skipped.get(user, ()):
                    region.add(user)
                    pending.append(user)
        return region

    def fail(self, step: int, error: Exception | None) -> None:
        """Make `error` the outcome, unless an earlier step has failed."""
        with self.lock:
            self.tokens.pop(step, None)
            if step > self.failed_at:
                return
            self.failed_at, self.error = step, error
            for stack in self.cheap, self.heavy, self.coroutines, self.blocking:
                stack[:] = [earlier for earlier in stack if earlier < step]
            for running, token in self.tokens.items():
                if running > step:
                    token.cancel()
