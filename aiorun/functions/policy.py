"""An op's `timeout`, `retries`, `limit` and `rate`, the same on every device."""

import asyncio
import contextlib
import inspect
import math
import numbers
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from aiorun.arguments import check_count, check_positive
from aiorun.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    add_note,
)
from aiorun.runtime import current_runtime
from aiorun.workers.slots import Slots, wake

T = TypeVar("T")

RetryOn: TypeAlias = (
    type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool | float | None]
)

_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 10.0
_TIMER_SLACK = 0.005  # how late a timer may fire without costing a rate any calls

_jitter = random.SystemRandom()  # leaves the user's seeded sequence alone


class Attempt:
    """One try at a call. The device that runs it says when the work starts and ends."""

    def __init__(self, timeout: float | None, slots: Slots | None) -> None:
        self.timeout = timeout
        self.deadline = math.inf  # by `time.monotonic()`, for threads to poll
        self.expiry = None if timeout is None else asyncio.timeout(None)
        self.on_worker = False  # if so, the work may outlive its caller, and the device ends it
        self.on_start: Callable[[], None] | None = None  # called on the loop, by `leave` at latest
        self._slots = slots
        self._loop = asyncio.get_running_loop()
        self._ended = self._loop.create_future()
        self._ended_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._awaited = True

    def start(self) -> None:
        """Say, from any thread, that the work starts. That starts the clock."""
        if self.timeout is not None:
            self.deadline = time.monotonic() + self.timeout
        elif self.on_start is None:
            return
        if asyncio._get_running_loop() is self._loop:
            self._started(self.timeout or 0)
        else:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                self._loop.call_soon_threadsafe(
                    lambda: self._started(self.deadline - time.monotonic())
                )

    def stop_clock(self) -> None:
        """Take `start` back, for work that will start afresh."""
        self.deadline = math.inf
        if self._timer is not None:
            self._timer.cancel()

    def end(self) -> None:
        """Say once, from any thread, that the work is over or will never start."""
        self._ended_at = time.monotonic()
        if self._slots is not None:
            self._slots.release()
        if not self._awaited:
            wake(self._ended)

    @property
    def late(self) -> bool:
        return (self._ended_at or time.monotonic()) >= self.deadline

    def leave(self) -> None:
        """Say that the caller has its outcome."""
        self._awaited = False
        self._announce_start()
        if self._timer is not None:
            self._timer.cancel()
        if not self.on_worker:
            self.end()

    async def wait_until_ended(self) -> None:
        if self._ended_at is None:
            await self._ended

    def _started(self, seconds_left: float) -> None:
        self._announce_start()
        if self._awaited and self.timeout is not None:
            self._timer = self._loop.call_later(seconds_left, self._expire)

    def _announce_start(self) -> None:
        on_start, self.on_start = self.on_start, None
        if on_start is not None:
            on_start()

    def _expire(self) -> None:
        # Work that ended in time keeps its result, even if the loop was too busy to collect it.
        if self._ended_at is None or self.late:
            assert self.expiry is not None
            self.expiry.reschedule(self._loop.time())


class Policy:
    """Applies one op's options to all its callers in this process, on whichever loops.

    Attributes:
        retried: How many failed attempts have been tried again.
    """

    def __init__(
        self,
        name: str,
        timeout: float | None,
        retries: int,
        retry_on: RetryOn,
        limit: int | None,
        rate: float | None,
    ) -> None:
        self._name = name
        self._timeout = None if timeout is None else check_positive("timeout", timeout)
        self._retries = check_count("retries", retries, minimum=0)
        self._retry_on = _check_retry_on(retry_on, retries)
        self.limit = None if limit is None else check_count("limit", limit)
        self.rate = None if rate is None else check_positive("rate", rate)
        self._slots = None if self.limit is None else Slots(self.limit)
        self.retried = 0
        self._turnstile = Slots(1)
        self._next_start = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._timeout, self._retries, self._retry_on, self.limit, self.rate
        return Policy, (self._name, *options)

    @property
    def is_empty(self) -> bool:
        return not (self._timeout or self._retries or self.limit or self.rate)

    async def call(self, work: Callable[[Attempt], Awaitable[T]]) -> T:
        """Await `work(attempt)` until an attempt succeeds or no more are allowed."""
        failures = 0
        while True:
            attempt = Attempt(self._timeout, self._slots)
            if self._slots is not None:
                await self._slots.acquire()
            try:
                return await self._try(work, attempt)
            except Exception as error:
                failures += 1
                pause = self._pause(error, failures) if failures <= self._retries else None
                if pause is None:
                    if failures > 1:
                        add_note(error, f"raised by attempt {failures} of {self._retries + 1}")
                    raise
            self.retried += 1
            await asyncio.sleep(pause)
            await attempt.wait_until_ended()

    async def _try(self, work: Callable[[Attempt], Awaitable[T]], attempt: Attempt) -> T:
        try:
            if self.rate is not None:
                await self._wait_for_turn(attempt, 1 / self.rate)
            if attempt.expiry is None:
                return await work(attempt)
            try:
                async with attempt.expiry:
                    result = await work(attempt)
            except TimeoutError as error:
                if not attempt.expiry.expired():
                    raise  # the op's own
                raise self._timed_out() from error.__cause__  # which shows where it was waiting
            except Overdue as error:
                raise self._timed_out() from error.__cause__
            return result
        finally:
            attempt.leave()

    async def _wait_for_turn(self, attempt: Attempt, interval: float) -> None:
        # Only the first in line holds a place in time, so a cancelled waiter wastes none. It keeps
        # the turn until its work starts: calls would bunch up behind a setup or a busy worker.
        now = asyncio.get_running_loop().time
        arrived = now()

        def pass_turn() -> None:
            self._next_start = max(self._next_start, arrived, now() - _TIMER_SLACK) + interval
            self._turnstile.release()

        await self._turnstile.acquire()
        try:
            if self._next_start > now():
                await asyncio.sleep(self._next_start - now())
        except BaseException:
            self._turnstile.release()
            raise
        attempt.on_start = pass_turn

    def _pause(self, error: Exception, failures: int) -> float | None:
        """Return the seconds to wait before the next attempt, or None to give up."""
        if isinstance(error, FailedPreconditionError) and current_runtime().closed:
            return None
        if isinstance(self._retry_on, type | tuple):
            answer: object = isinstance(error, self._retry_on)
        else:
            answer = self._retry_on(error)
        if isinstance(answer, numbers.Real) and not isinstance(answer, bool):
            return max(0.0, float(answer)) if math.isfinite(answer) else None
        if isinstance(answer, str):
            raise TypeError(f"retry_on returned the string {answer!r}: return float(...) seconds")
        if not answer:
            return None
        backoff = min(_FIRST_BACKOFF * 2.0 ** min(failures - 1, 32), _LONGEST_BACKOFF)
        return _jitter.uniform(backoff / 2, backoff)

    def _timed_out(self) -> DeadlineExceededError:
        return DeadlineExceededError(f"{self._name} ran past its timeout of {self._timeout:g} s")


class Overdue(Exception):
    """Raised by a device whose work noticed the deadline before the loop's timer did."""


def _check_retry_on(retry_on: RetryOn, retries: int) -> RetryOn:
    if isinstance(retry_on, type | tuple):
        kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
        usable = all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds)
    else:
        usable = callable(retry_on) and not inspect.iscoroutinefunction(retry_on)
    if not usable:
        raise TypeError(
            "retry_on must be an Exception class, a tuple of them, or a plain function of the "
            f"error, not {retry_on!r}"
        )
    if retry_on is not Exception and not retries:
        raise InvalidArgumentError("retry_on does nothing without retries: add retries=3, say")
    return retry_on
