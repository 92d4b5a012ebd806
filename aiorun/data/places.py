"""Lets one coroutine move between the event loop and threads.

A pull through a pipeline is a single coroutine. Before a stage calls the user's code it says
`await move_to(place)`, and the driver carries the whole coroutine there, unless it is there
already. So each stage is written once, neighbouring blocking stages share one hop, and a plain
`for` loop runs them on its own thread with no hop at all.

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


@dataclass
class Finished(Generic[T]):
    value: T


class Place:
    """Somewhere on the loop."""

    async def host(self, journey: Journey[T]) -> "Place | Finished[T]":
        """Run `journey` here until it finishes or asks for another place."""
        return await _advance_on_loop(journey, (self, LOOP, ANYWHERE))


class Thread(Place):
    """Any of the runtime's blocking threads."""

    pinned = False  # whether a blocking caller's own thread will not do

    def call(self, fn: Callable[[Any], T], argument: Any) -> Awaitable[T]:
        hops = current_hops.get()
        return hops.call(fn, argument) if hops else current_runtime().run_blocking(fn, argument)

    async def host(self, journey: Journey[T]) -> Place | Finished[T]:
        try:
            return await self.call(self._advance, journey)
        except BaseException:
            with contextlib.suppress(ValueError):  # it is running, so its thread will close it
                journey.close()
            raise

    def _advance(self, journey: Journey[T]) -> Place | Finished[T]:
        until = time.perf_counter() + TIME_SLICE
        try:
            while True:
                place: Place = journey.send(None)
                check_cancelled()
                if place not in (self, THREAD, ANYWHERE) or time.perf_counter() > until:
                    return place
        except StopIteration as stop:
            return Finished(stop.value)
        except asyncio.CancelledError:
            journey.close()
            raise


class OwnThread(Thread):
    """One particular thread, for objects that are bound to the thread that made them."""

    def __init__(self) -> None:
        self.worker = internal(BackgroundWorker("aiorun-generator"))
        self.used = False
        self.abandoned = False  # a cancelled journey may still be running here

    async def call(self, fn: Callable[[Any], T], argument: Any) -> T:
        self.used = True
        try:
            return await self.worker.run(fn, argument)
        except asyncio.CancelledError:
            self.abandoned = True
            raise


class OwnTask(Place):
    """One particular task, for async generators: a cancel scope must end where it began.

    Whoever makes one must run `serve` as a task.
    """

    def __init__(self) -> None:
        self._visits: asyncio.Queue[tuple[Journey[Any], asyncio.Future[Any]]] = asyncio.Queue()
        self.serving = True

    async def serve(self) -> None:
        """Host journeys until cancelled."""
        try:
            while True:
                journey, outcome = await self._visits.get()
                try:
                    step = await super().host(journey)
                except BaseException as error:
                    _settle(outcome.set_exception, outcome, error)
                    raise
                _settle(outcome.set_result, outcome, step)
                del journey, outcome, step
        finally:
            self.serving = False
            while not self._visits.empty():
                _, outcome = self._visits.get_nowait()
                _settle(outcome.set_result, outcome, LOOP)

    async def host(self, journey: Journey[T]) -> Place | Finished[T]:
        if not self.serving:
            return LOOP
        outcome: asyncio.Future[Place | Finished[T]] = asyncio.get_running_loop().create_future()
        self._visits.put_nowait((journey, outcome))
        return await outcome


ANYWHERE = Place()  # only gives the driver a chance to cancel, or to let the loop run
LOOP = Place()
DRIVER = Place()  # on the loop, but not in an OwnTask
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
    return await carry(start(*args), DRIVER)


def set_off(journey: Journey[T]) -> Place | Finished[T]:
    """Run `journey` up to its first move. That involves no waiting, and none of the user's code."""
    try:
        return journey.send(None)  # type: ignore[no-any-return]
    except StopIteration as stop:
        return Finished(stop.value)


async def carry(journey: Journey[T], step: Place | Finished[T]) -> T:
    """Run the rest of `journey`, whose last step was `step`, from the loop."""
    while isinstance(step, Place):
        step = await step.host(journey)
    return step.value


def drive_blocking(journey: Journey[T], wait_for: Callable[..., Any]) -> T:
    """Run `journey` on this thread. `wait_for(fn, *args)` blocks while the loop awaits a call."""
    step: Place | Finished[T] = ANYWHERE
    while isinstance(step, Place):
        here = step is ANYWHERE or (isinstance(step, Thread) and not step.pinned)
        step = set_off(journey) if here else wait_for(step.host, journey)
    return step.value


@types.coroutine
def _advance_on_loop(
    journey: Journey[T], here: tuple[Place, ...]
) -> Generator[Any, None, Place | Finished[T]]:
    until = time.perf_counter() + TIME_SLICE
    thrown: BaseException | None = None
    while True:
        try:
            request = journey.send(None) if thrown is None else journey.throw(thrown)
        except StopIteration as stop:
            return Finished(stop.value)
        finally:
            thrown = None
        if isinstance(request, Place):
            if request not in here:
                return request
            if time.perf_counter() < until:
                continue
            request = None  # to a task, this means "let the others run"
        try:
            yield request
        except BaseException as error:
            thrown = error
        until = time.perf_counter() + TIME_SLICE


def _settle(setter: Callable[[Any], None], future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        setter(value)
