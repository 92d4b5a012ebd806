"""A loop over blocks that its caller shares with a pool's workers.

Members of the team claim blocks in order until none is left. The caller is a member whenever it
can be without adding to the threads that compute: it is a worker already, it stands in for an idle
one, or the block that started it lends its place. A member waits only for blocks that are running,
never for queued work, so loops nest to any depth.
"""

import asyncio
import math
import operator
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from aiorun.cancellation import CancelToken, check_cancelled, current_token
from aiorun.errors import FailedPreconditionError, contain
from aiorun.workers.crew import Crew
from aiorun.workers.jobs import Job

B = TypeVar("B")
T = TypeVar("T")

_END: Any = object()
_POLL = 0.02  # seconds between the tries of a caller that found every worker busy
_STALL = 2.0  # seconds of an idle process after which that caller goes ahead regardless
_IDLE_SHARE = 0.05  # of one CPU

# A block may start threads of its own and wait for them. They take turns in its place.
_lent_place: ContextVar["threading.Lock | None"] = ContextVar("aiorun.lent_place", default=None)


def inside_block() -> bool:
    """Whether this code runs in a block, or on behalf of one."""
    return _lent_place.get() is not None


class Outcomes(Generic[T]):
    """What the blocks of one loop returned or raised.

    A failure cancels only the blocks after it. Those before it have started and run on, so the
    error that wins is the one that a plain loop would raise, whatever the timing.
    """

    def __init__(self) -> None:
        self.results: dict[int, T] = {}
        self.failed_at = math.inf
        self._error: BaseException | None = None

    def fail(self, index: int, error: BaseException) -> None:
        if index < self.failed_at:
            self.failed_at, self._error = index, error

    def unwrap(self) -> list[T]:
        """Return the results in order, or raise the error. Keeps neither."""
        results, self.results = self.results, {}
        if self._error is None:
            return [results[index] for index in range(len(results))]
        del results
        try:
            raise self._error
        finally:
            self._error = None


class _BlockToken(CancelToken):
    __slots__ = ("crew", "index", "outcomes")
    crew: Crew
    index: int
    outcomes: Outcomes[Any]

    @property
    def cancelled(self) -> bool:
        return self.index > self.outcomes.failed_at or self.crew.cancelled or super().cancelled


class Team(Generic[B, T]):
    def __init__(
        self, crew: Crew, fn: Callable[[B, int], T], blocks: Iterable[B], limit: int
    ) -> None:
        self._crew = crew
        self._fn = fn
        self._size = max(1, min(limit, len(crew.workers), operator.length_hint(blocks, limit)))
        self._blocks = iter(blocks)
        self._claimed = 0
        self._outcomes: Outcomes[T] = Outcomes()
        self._helpers: list[Job] = []
        self._lock = threading.Lock()
        self._free_ids = list(reversed(range(self._size)))
        self._open = True  # blocks may still be claimed
        self._over = False  # and none is running either
        self._bell = threading.Lock()  # released when it is over; far cheaper than an Event
        self._bell.acquire()

    def run(self) -> list[T]:
        try:
            self._take_part()
        except BaseException as error:  # Ctrl-C, a cancellation, or the pool has shut down
            with self._lock:
                self._outcomes.fail(-1, error)
                self._close()
            self._dismiss_helpers()
            while not self._over:
                self._bell.acquire(timeout=_POLL)
        return self._outcomes.unwrap()

    def _take_part(self) -> None:
        stalled = _stall_detector()
        recruited = False
        while self._open:
            check_cancelled()
            with self._place() as placed:
                if not recruited:
                    recruited = True
                    self._recruit(self._size - placed)
                if placed or next(stalled):
                    self._work()
                if not self._open:
                    self._dismiss_helpers()  # before our place goes back and finds them queued
            if not self._over:
                self._bell.acquire(timeout=_POLL)
        self._dismiss_helpers()
        while not self._over:
            self._bell.acquire()

    @contextmanager
    def _place(self) -> Iterator[bool]:
        with self._crew.stand_in() as placed:
            lent = _lent_place.get()
            if placed or lent is None or not lent.acquire(blocking=False):
                yield placed
                return
            try:
                yield True
            finally:
                lent.release()

    def _recruit(self, count: int) -> None:
        with suppress(RuntimeError):  # the pool is closing or out of threads: go on with fewer
            for _ in range(count):
                self._helpers.append(Job(self._work, ()))
                self._crew.push(self._helpers[-1])

    def _dismiss_helpers(self) -> None:
        while self._helpers:
            self._crew.withdraw(self._helpers.pop())

    def _work(self) -> None:
        with self._lock:
            if not (self._open and self._free_ids):
                return
            member = self._free_ids.pop()
        outcomes = self._outcomes
        token = _BlockToken(current_token.get())
        token.crew, token.index, token.outcomes = self._crew, -1, outcomes
        outer_token, outer_place = current_token.set(token), _lent_place.set(threading.Lock())
        try:
            while True:
                with self._lock:
                    token.index = self._claimed  # an error from `_blocks` takes this place too
                    block = next(self._blocks, _END) if self._open else _END
                    self._claimed += 1
                if block is _END:
                    break
                if token.cancelled:
                    raise asyncio.CancelledError
                outcomes.results[token.index] = _checked(self._fn(block, member))
        except BaseException as error:
            with self._lock:
                self._open = False
                if isinstance(error, KeyboardInterrupt):
                    outcomes.fail(-1, error)
                else:
                    outcomes.fail(token.index, self._for_caller(error, token))
        finally:
            current_token.reset(outer_token)
            _lent_place.reset(outer_place)
            with self._lock:
                self._free_ids.append(member)
                self._close()

    def _for_caller(self, error: BaseException, token: CancelToken) -> BaseException:
        if not (isinstance(error, asyncio.CancelledError) and token.cancelled):
            return contain(error)
        if self._crew.cancelled and not (token.parent and token.parent.cancelled):
            return FailedPreconditionError(f"{self._crew.name!r} shut down under a running loop")
        return error

    def _close(self) -> None:
        self._open = False
        if len(self._free_ids) == self._size and not self._over:
            self._over = True
            self._bell.release()


def _checked(result: T) -> T:
    if isinstance(result, types.CoroutineType):
        result.close()
        raise TypeError(
            f"a block returned the coroutine {result.__qualname__}, which nothing would await: "
            "call only plain functions in a block, or use asyncio.gather"
        )
    return result


def _stall_detector() -> Iterator[bool]:
    """Yield whether the process has been idle for long.

    Then the workers are not computing but waiting, perhaps for us through a thread that carried
    no context, and one more thread oversubscribes nothing.
    """
    while True:
        since, used = time.monotonic(), time.process_time()
        while time.monotonic() - since < _STALL:
            yield False
        yield time.process_time() - used < _STALL * _IDLE_SHARE
