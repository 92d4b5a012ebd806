"""Takes each eager call of an op to its device."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Self

from aiorun import tracing
from aiorun.cancellation import CancelToken, current_token
from aiorun.config import POOLS, Device
from aiorun.errors import contain
from aiorun.functions.kernel import Setup, plain_result
from aiorun.functions.moving import is_proven_for, obstacle_to_moving
from aiorun.functions.policy import Attempt, Overdue, Policy
from aiorun.functions.usage import Usage
from aiorun.parallel.placement import Workload
from aiorun.runtime import Runtime, current_runtime
from aiorun.workers import role
from aiorun.workers.cpu_gate import Ticket


class _Call(NamedTuple):
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Dispatcher:
    """Runs the calls of one op, under its policy, on whichever runtime is current."""

    def __init__(
        self,
        name: str,
        on: Device,
        is_async: bool,
        pure: bool,
        setup: Setup | None,
        policy: Policy | None,
    ) -> None:
        self._name = name
        self._on = on
        self._is_async = is_async
        self._pure = pure
        self._setup = setup
        self._policy = policy

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._on, self._is_async, self._pure, self._setup, self._policy
        return Dispatcher, (self._name, *options)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of an op must not double its limits

    def call(
        self, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        call = _Call(kernel, args, kwargs)
        if self._is_async or self._on == "loop":
            device = self._on_loop
        elif self._on in POOLS and not role.is_already(self._on):
            device = self._on_process
        else:
            device = self._on_thread
        if self._policy is None:
            return device(call, None)
        return self._policy.call(functools.partial(device, call))

    async def _on_loop(self, call: _Call, attempt: Attempt | None) -> Any:
        runtime = current_runtime()
        if runtime.log_placement:
            self._report(runtime, "loop", "is a coroutine" if self._is_async else "asks for it")
        if self._setup is not None:
            await self._setup.prepare()
        start = time.monotonic() if tracing.listeners else None
        try:
            if not self._is_async:
                return self._call_here(call, attempt)
            if attempt is not None:
                attempt.start()
            return await call.kernel(*call.args, **call.kwargs)
        except (SystemExit, StopIteration, StopAsyncIteration) as error:
            raise contain(error) from error
        except asyncio.CancelledError as error:
            task, token = asyncio.current_task(), current_token.get()
            if task is None or task.cancelling() or (token is not None and token.cancelled):
                raise
            raise contain(error) from error  # nobody cancelled the caller
        finally:
            self._trace(start, "loop")

    async def _on_thread(self, call: _Call, attempt: Attempt | None) -> Any:
        runtime = current_runtime()
        usage = runtime.state_of(self, Usage)
        if self._setup is not None:
            await self._setup.prepare()
        usage.callers += 1
        try:
            if not self._may_move(runtime, usage, call):
                ticket, offered = await usage.admit()
                if not self._may_move(runtime, usage, call):  # the wait may have been long
                    return await self._hop(runtime, usage, call, attempt, ticket, offered)
                if ticket is not None:
                    ticket.end()
            try:
                return await self._on_process(call, attempt)
            except Exception as error:
                failure = f"in a process it raised {error!r}"
            # The work is pure, so run it again here. That gives the error that it would give
            # without the move, or else shows that the move was at fault.
            if attempt is not None:
                attempt.stop_clock()
            result = await self._hop(runtime, usage, call, attempt, *await usage.admit())
            usage.placement.keep_on_threads(failure)
            return result
        finally:
            usage.callers -= 1

    async def _hop(
        self,
        runtime: Runtime,
        usage: Usage,
        call: _Call,
        attempt: Attempt | None,
        ticket: Ticket | None,
        offered: int,
    ) -> Any:
        arrivals = itertools.count(1)

        def work() -> Any:
            if ticket is not None:
                ticket.begin()
            start = time.monotonic() if tracing.listeners else None
            try:
                return usage.placement.meter.run(self._call_here, (call, attempt), offered)
            finally:
                self._trace(start, "thread")

        def leave_gate() -> None:
            # The thread and the caller both come here, and the later one frees the ticket. That
            # is usually the caller, which spares the loop a second wake-up for the next in line.
            if ticket is not None and next(arrivals) == 2:
                ticket.end()

        def end() -> None:
            leave_gate()
            if attempt is not None:
                attempt.end()

        if runtime.log_placement and usage.placement.workload is not Workload.UNKNOWN:
            self._report(runtime, "thread", usage.placement.reason)
        if attempt is not None:
            attempt.on_worker = True
        work.__name__ = self._name
        try:
            return await runtime.blocking.run(work, (), end)
        finally:
            leave_gate()

    async def _on_process(self, call: _Call, attempt: Attempt | None) -> Any:
        runtime = current_runtime()
        usage = runtime.state_of(self, Usage)
        moved = self._on == "auto"
        device = "process" if moved else self._on
        pool = runtime.pool(device, self._pure)
        if runtime.log_placement:
            self._report(runtime, device, usage.placement.reason if moved else "asks for it")
        shipper = usage.shipper(call.kernel, self._setup)
        arrivals = itertools.count(1)

        def end() -> None:
            # The pool comes here, and so does a cancelled caller. The later one ends the attempt.
            if attempt is not None and next(arrivals) == 2:
                attempt.end()

        hooks = {} if attempt is None else {"on_start": attempt.start, "on_end": end}
        usage.in_processes += 1
        turns = max(1, usage.in_processes / pool.size)  # its own, and those it awaits
        start = time.monotonic()
        try:
            result = await pool.run(shipper, call.args, call.kwargs, **hooks)
        except asyncio.CancelledError:
            if attempt is not None:
                attempt.on_worker = True
                end()
            raise
        finally:
            usage.in_processes -= 1
            self._trace(start if tracing.listeners else None, device)
        usage.placement.record_trip((time.monotonic() - start) / turns)
        return result

    def _may_move(self, runtime: Runtime, usage: Usage, call: _Call) -> bool:
        """Whether `call`, which would run on a thread, should go to a process instead."""
        if self._on != "auto" or usage.placement.workload is not Workload.HOLDS_GIL:
            return False
        if not usage.move_begun and usage.wants_processes() and not runtime.closed:
            usage.move_begun = True
            move = runtime.spawn(runtime.run_blocking(self._prepare_move, runtime, usage, call))
            # If this loop ends first, the next one tries again.
            move.add_done_callback(lambda _: setattr(usage, "move_begun", not move.cancelled()))
        return (
            usage.move_ready
            and usage.placement.device == "process"
            and runtime.processes_are_warm
            and (self._pure or is_proven_for(*call))
        )

    def _prepare_move(self, runtime: Runtime, usage: Usage, call: _Call) -> None:
        """Start the workers if the op can go to them. Its calls stay on threads meanwhile."""
        if role.device is not None:
            obstacle: str | None = "it is in a worker process already"
        elif self._pure:
            obstacle = None
        elif self._setup is not None:
            obstacle = "it is not declared pure=True"
        else:
            obstacle = obstacle_to_moving(call.kernel, len(call.args))
        if obstacle is None:
            try:
                usage.shipper(call.kernel, self._setup).current()
                runtime.processes.warm()
            except Exception as error:
                obstacle = str(error)
        if obstacle is None:
            usage.move_ready = True
        else:
            usage.placement.keep_on_threads(obstacle)

    def _call_here(self, call: _Call, attempt: Attempt | None) -> Any:
        """Call a `def` on this thread, whether a worker's or the loop's."""
        if attempt is not None:
            attempt.start()
        if attempt is None or attempt.timeout is None:
            result = call.kernel(*call.args, **call.kwargs)
        else:
            token = CancelToken(current_token.get(), attempt.deadline)
            try:
                result = token.run(functools.partial(call.kernel, *call.args, **call.kwargs))
            except asyncio.CancelledError as error:
                if not attempt.late:
                    raise
                raise Overdue from error
            if attempt.late:
                raise Overdue
        return plain_result(self._name, result)

    def _trace(self, start: float | None, device: str) -> None:
        if start is not None:
            tracing.emit("op", self._name, start, device=device)

    def _report(self, runtime: Runtime, device: str, reason: str) -> None:
        usage = runtime.state_of(self, Usage)
        if usage.reported != (device, reason):
            usage.reported = (device, reason)
            runtime.report_placement(f"op {self._name}", device, reason)
