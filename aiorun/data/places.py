"""Lets one coroutine move between the event loop and threads.

A pull through a pipeline is a single coroutine, here called a journey. Before a stage calls the
user's code it says `await move_to(place)`, and the driver carries the whole journey there, unless
it is there already. So each stage is written once, neighbouring blocking stages share one hop, and
a plain `for` loop runs them on its own thread with no hop at all.

Away from the loop, a coroutine may await only `move_to` and coroutines that obey this rule.
"""

import asyncio
import contextlib
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aiorun.cancellation import check_cancelled
from aiorun.data.hops import current_hops
from aiorun.runtime import current_runtime
from aiorun.workers.background import BackgroundWorker
from aiorun.workers.crew_owner import internal

T = TypeVar("T")
Journey = Coroutine[Any, Any, T]

# How long a journey keeps the loop, or a thread (and so the GIL), before the loop gets a turn.
TIME_SLICE = 0.002


@dataclass(slots=True)
class Finished(Generic[T]):
    value: T


class Place:
    """Where a journey may ask to be."""


class Thread(Place):
    """Any of the runtime's blocking threads."""

    pinned = False  # whether a blocking caller's own thread will not do

    def call(self, journey: Journey[T]) -> Awaitable["Place | Finished[T]"]:
        if hops := current_hops.get():
            return hops.call(_advance, self, journey)
        return current_runtime().run_blocking(_advance, self, journey)


class OwnThread(Thread):
    """One particular thread, for objects that are bound to the thread that made them."""

    def __init__(self) -> None:
        self.worker = internal(BackgroundWorker("aiorun-generator"))
        self.used = False
        self.abandoned = False  # a cancelled journey may still be running here

    async def call(self, journey: Journey[T]) -> Place | Finished[T]:
        self.used = True
        try:
            return await self.worker.run(_advance, self, journey)
        except asyncio.CancelledError:
            self.abandoned = True
            raise


ANYWHERE = Place()  # only gives the driver a chance to cancel, or to let the loop run
LOOP = Place()
THREAD = Thread()


@types.coroutine
def move_to(place: Place) -> Generator[Place, None, None]:
    yield place


async def on_loop(awaitable: Awaitable[T]) -> T:
    """Await what the user's code has returned, wherever that ran."""
    try:
        await move_to(LOOP)
    except BaseException:
        if isinstance(awaitable, types.CoroutineType):
            awaitable.close()
        raise
    return await awaitable


def check_own(error: BaseException) -> None:
    """Raise `error` if it is meant to stop the pipeline, not the user's code failing."""
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        raise error
    if isinstance(error, asyncio.CancelledError):
        check_cancelled()
        task = asyncio._get_running_loop() and asyncio.current_task()
        if task and task.cancelling():
            raise error


async def drive(start: Callable[..., Journey[T]], *args: Any) -> T:
    """Run `start(*args)` from the loop."""
    return await carry(start(*args), LOOP)


def set_off(journey: Journey[T]) -> Place | Finished[T]:
    """Run `journey` up to its first move. That never waits, and the caller may be any task."""
    try:
        return journey.send(None)  # type: ignore[no-any-return]
    except StopIteration as stop:
        return Finished(stop.value)


async def carry(journey: Journey[T], step: Place | Finished[T]) -> T:
    """Run the rest of `journey`, whose last step was `step`, from a task."""
    while isinstance(step, Place):
        step = await _visit(journey, step)
    return step.value


@types.coroutine
def _visit(journey: Journey[T], place: Place) -> Generator[Any, None, Place | Finished[T]]:
    """From a task, run `journey` at `place` until it finishes or asks for another."""
    if isinstance(place, Thread):
        try:
            return (yield from place.call(journey).__await__())
        except BaseException:
            with contextlib.suppress(ValueError):  # it is running, so its thread will close it
                journey.close()
            raise
    until = time.perf_counter() + TIME_SLICE
    thrown: BaseException | None = None
    while True:
        try:
            request = journey.send(None) if thrown is None else journey.throw(thrown)
        except StopIteration as stop:
            return Finished(stop.value)
        finally:
            thrown = None
        if request is LOOP or request is ANYWHERE:
            if time.perf_counter() < until:
                continue
            request = None  # to a task, this means "let the others run"
        elif isinstance(request, Place):
            return request
        try:
            yield request
        except BaseException as error:
            thrown = error
        until = time.perf_counter() + TIME_SLICE


def _advance(thread: Thread, journey: Journey[T]) -> Place | Finished[T]:
    until = time.perf_counter() + TIME_SLICE
    try:
        while True:
            place: Place = journey.send(None)
            check_cancelled()
            if place not in (THREAD, thread, ANYWHERE) or time.perf_counter() > until:
                return place
    except StopIteration as stop:
        return Finished(stop.value)
    except asyncio.CancelledError:
        journey.close()
        raise


def drive_blocking(journey: Journey[None], wait_for: Callable[..., Any]) -> None:
    """Run `journey` on this thread. `wait_for(fn, *args)` blocks while the loop awaits a call."""
    for step in journey.__await__():
        while step is not THREAD and step is not ANYWHERE:
            if isinstance(step, Thread) and not step.pinned:
                break
            if isinstance(step := wait_for(_visit_as_task, journey, step), Finished):
                return


async def _visit_as_task(journey: Journey[T], place: Place) -> Place | Finished[T]:
    return await _visit(journey, place)
