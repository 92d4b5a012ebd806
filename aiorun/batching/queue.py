"""Items that wait for a batch, on one loop, and the tasks that run the batches.

Each batch is a task of the runtime, in an empty context, so that no caller's context variables or
cancellation reach another's work. A task picks its items when it starts, not when it is made, and
so takes along everything that arrived in the same turn of the loop.
"""

import asyncio
import contextvars
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiorun import tracing
from aiorun.batching.model import BoundModel
from aiorun.errors import FailedPreconditionError, ResourceExhaustedError, contain
from aiorun.runtime import Runtime
from aiorun.workers.remote_errors import duplicate

_HEAD_START_TURNS = 3  # of the loop: what a new task needs to hand a call to a thread


class Limits(NamedTuple):
    max_size: int
    max_wait: float
    max_queue: int
    concurrency: int


@dataclass(slots=True, eq=False)
class _Request:
    item: Any
    size: int
    arrived: float
    number: int  # in order of arrival: uvloop's clock counts whole milliseconds
    answer: asyncio.Future[Any]
    batch: "_Batch | None" = None


class _Group:
    """The waiting requests with one key, oldest first."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.requests: OrderedDict[_Request, None] = OrderedDict()
        self.size = 0

    @property
    def oldest(self) -> _Request:
        return next(iter(self.requests))


class _Batch:
    def __init__(self) -> None:
        self.requests: list[_Request] = []
        self.task: asyncio.Task[None] | None = None
        self.abandoned = False

    def abandon_if_unwanted(self) -> None:
        if self.task and not self.abandoned and not _wanted(self.requests):
            self.abandoned = True
            self.task.cancel()


_enclosing_batch: contextvars.ContextVar[_Batch | None] = contextvars.ContextVar(
    "aiorun.batch", default=None
)


class Queue:
    """Forms batches for `model`, oldest first, and calls `on_idle` when nothing is left to do."""

    def __init__(
        self, model: BoundModel, limits: Limits, runtime: Runtime, on_idle: Callable[[], object]
    ) -> None:
        self._model = model
        self._limits = limits
        self._runtime = runtime
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._groups: dict[Hashable, _Group] = {}
        self.depth = 0  # items that wait
        self._numbers = itertools.count()
        self._batches: set[_Batch] = set()
        self._next: _Batch | None = None  # the one that has yet to pick its items
        self._alarm: asyncio.Future[None] | None = None  # what that one sleeps on, for `max_wait`

    @property
    def running(self) -> int:
        return sum(bool(batch.requests) for batch in self._batches.copy())

    async def submit(self, item: Any, key: Hashable, size: int) -> Any:
        if _enclosing_batch.get() in self._batches:
            raise FailedPreconditionError(
                f"{self._model.op.name} was called from its own batch, which it would wait for: "
                "call the function without @batched there"
            )
        if self.depth >= self._limits.max_queue:
            raise ResourceExhaustedError(
                f"{self._model.op.name} has {self.depth} items waiting, which is its max_queue"
            )
        loop = self._loop
        request = _Request(item, size, loop.time(), next(self._numbers), loop.create_future())
        group = self._groups.get(key) or self._groups.setdefault(key, _Group(key))
        group.requests[request] = None
        group.size += size
        self.depth += 1
        try:
            if group.size >= self._limits.max_size:
                self._wake()
            self._advance()
            result = await request.answer
        except BaseException:
            request.answer.cancel()
            if request.batch is not None:
                request.batch.abandon_if_unwanted()
            elif request in group.requests:
                self._remove(group, request)
                self._advance()
            raise
        if isinstance(result, BaseException):
            raise contain(duplicate(result))  # other callers may have the same one
        return result

    def _remove(self, group: _Group, request: _Request) -> None:
        del group.requests[request]
        group.size -= request.size
        self.depth -= 1
        if not group.requests:
            del self._groups[group.key]

    def _wake(self) -> None:
        if self._alarm is not None and not self._alarm.done():
            self._alarm.set_result(None)

    def _advance(self) -> None:
        """Start the next batch, if there is work and room for it."""
        if not self.depth:
            self._wake()
            if not self._batches:
                self._on_idle()
        elif self._next is None and len(self._batches) < self._limits.concurrency:
            batch = self._next = _Batch()
            self._batches.add(batch)
            try:
                task = contextvars.Context().run(self._runtime.spawn, self._run(batch))
            except FailedPreconditionError:
                self._end(batch, interrupted=True)
            else:
                task.add_done_callback(
                    lambda _: self._end(batch, interrupted=not batch.abandoned),
                    context=contextvars.Context(),
                )

    def _end(self, batch: _Batch, interrupted: bool = False) -> None:
        if batch not in self._batches:
            return
        self._batches.remove(batch)
        if self._next is batch:
            self._next = None
        if interrupted:
            for group in list(self._groups.values()):
                batch.requests += group.requests
                for request in list(group.requests):
                    self._remove(group, request)
            for request in _wanted(batch.requests):
                message = f"the runtime closed before {self._model.op.name} finished"
                request.answer.set_result(FailedPreconditionError(message))
        batch.requests, batch.task = [], None  # cycles, which would keep items and results
        self._advance()

    async def _run(self, batch: _Batch) -> None:
        batch.task = asyncio.current_task()
        _enclosing_batch.set(batch)
        if group := await self._ready_group():
            self._fill(batch, group)
        self._next = None
        self._advance()
        if requests := batch.requests:
            start, depth = time.monotonic(), self.depth
            wait = self._loop.time() - requests[0].arrived
            try:
                await self._compute(requests)
            finally:
                if tracing.listeners:
                    details = {"size": len(requests), "queue_depth": depth, "wait": wait}
                    tracing.emit("batch", self._model.op.name, start, **details)
        self._end(batch)

    async def _ready_group(self) -> _Group | None:
        """Return the oldest group that is full or has waited long enough, once there is one."""
        max_size, max_wait = self._limits.max_size, self._limits.max_wait
        while groups := self._groups.values():
            first = min(groups, key=_arrival)
            patience = first.oldest.arrived + max_wait - self._loop.time()
            if patience <= 0:
                return first
            if full := [group for group in groups if group.size >= max_size]:
                return min(full, key=_arrival)
            self._alarm = self._loop.create_future()
            await asyncio.wait([self._alarm], timeout=patience)
        return None

    def _fill(self, batch: _Batch, group: _Group) -> None:
        room = self._limits.max_size
        while group.requests and (request := group.oldest).size <= room:
            self._remove(group, request)
            if not request.answer.cancelled():
                request.batch = batch
                batch.requests.append(request)
                room -= request.size

    async def _compute(self, requests: list[_Request]) -> None:
        """Answer `requests`. An error is a result like any other, until its caller raises it."""
        model, items = self._model, [request.item for request in requests]
        results: list[Any] | None
        try:
            returned = await model.op.run(items.copy())
        except Exception as error:
            results = None if await self._may_split(items) else [error] * len(items)
        else:
            try:
                results = await model.results_of(returned, len(items))
            except Exception as error:
                results = [error] * len(items)
        if results is None:
            middle = len(requests) // 2
            for half in (requests[:middle], requests[middle:]):
                if wanted := _wanted(half):
                    await self._compute(wanted)
            return
        # Callers keep the loop busy once they are answered, so the next batch sets off first.
        self._answer(requests, results, _HEAD_START_TURNS if self.depth else 0)

    def _answer(self, requests: list[_Request], results: list[Any], turns_to_wait: int) -> None:
        if turns_to_wait:
            self._loop.call_soon(self._answer, requests, results, turns_to_wait - 1)
            return
        for request, result in zip(requests, results, strict=True):
            if not request.answer.done():
                request.answer.set_result(result)

    async def _may_split(self, items: list[Any]) -> bool:
        if len(items) == 1:
            return False
        return self._model.pure or await self._runtime.run_blocking(
            self._model.is_proven_for, items
        )


def _arrival(group: _Group) -> int:
    return group.oldest.number


def _wanted(requests: list[_Request]) -> list[_Request]:
    return [request for request in requests if not request.answer.done()]
