"""One pass over a dataset, shared by every task and thread that reads it."""

import asyncio
import contextlib
import copy
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

from aiorun import tracing
from aiorun.data.checkpoint import Checkpoint, check_saveable, reseeded, unseeded_values
from aiorun.data.chunk import Chunk, Mark, Position
from aiorun.data.home import Home
from aiorun.data.pipeline import Pipeline, plan
from aiorun.data.places import (
    DRIVER,
    THREAD,
    Journey,
    Place,
    carry,
    drive_blocking,
    move_to,
    set_off,
)
from aiorun.data.run import Context, Run
from aiorun.data.scope import Scope
from aiorun.data.signal import Signal
from aiorun.data.stages.base import Node, Stage
from aiorun.data.tracer import Tracer
from aiorun.errors import FailedPreconditionError
from aiorun.runtime import current_runtime

NOTHING: Any = object()


class Delivery(NamedTuple):
    """The chunk that is being handed out, and what gives the state at any point in it."""

    cursor: Iterator[Any]
    length: int
    failed: bool
    mark: Mark
    offset: int
    before: Position


class Stream:
    """Consumers take elements from `cursor`. When it is empty, one of them starts a pull.

    The pull belongs to the stream, so a consumer that gives up waiting loses nothing.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        epoch: int | None = None,
        saved: Checkpoint | None = None,
        replaces: "Stream | None" = None,
    ) -> None:
        runtime = current_runtime()
        self.pipeline = pipeline
        self.start = _begin(pipeline.node, epoch, saved)
        self.cursor = self._pending = iter(self.start.pending)
        self.need = 1  # how many elements the consumer is sure to take, with nothing in between
        self.planned: Node | None = None
        self.closed = False
        self._scope = Scope(runtime)  # holds the pull, which closes the stages' scope at the end
        self.run = Run(runtime, self._scope.child())
        self.context = Context(self.run, self.run.scope, self.start.epoch)
        self._restored = saved is not None
        self._replaces = replaces
        self._home = Home(runtime)
        self._root: Stage | None = None
        self._delivery: Delivery | None = None
        self._ended = False
        self._broken: Exception | None = None
        self._pulling = threading.Lock()
        self._changed = Signal()
        self._turns = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
        self._unregister: Callable[[], None] = lambda: None
        self._closing = threading.Lock()
        self._all_closed = False
        self._close_error: Exception | None = None

    async def next(self) -> Any:
        """Return the next item, which may be a `Failure`, or NOTHING at the end."""
        self._home.settle()
        loop = asyncio.get_running_loop()
        # One waiter for each loop watches the stream. The rest queue, and are woken one by one.
        async with self._turns.get(loop) or self._turns.setdefault(loop, asyncio.Lock()):
            while (item := next(self.cursor, NOTHING)) is NOTHING and not self._is_over():
                if self._claim_pull():
                    self._launch(self._pull(), self._scope.spawn)
                await self._changed.until(self._has_news)
        return item

    def next_blocking(self) -> Any:
        while (item := next(self.cursor, NOTHING)) is NOTHING and not self._is_over():
            if asyncio._get_running_loop() is not None:
                self._home.settle()
                if self._root is not None and self._claim_pull():
                    self._launch(self._pull(), self._scope.spawn)
                if self._root is None or not self._has_news():
                    raise FailedPreconditionError(
                        "waiting for an element here would block the event loop: "
                        "write `async for`, or `await it.get_next()`"
                    )
            elif self._claim_pull():
                with self.run.runtime.activate():
                    drive_blocking(self._pull(), partial(self._home.wait_for, self._scope.spawn))
            else:
                self._changed.block_until(self._has_news)
        return item

    def _is_over(self) -> bool:
        if self.closed or (self.run.runtime.closed and not self._ended):
            raise FailedPreconditionError("this iterator is closed")
        if self._broken is not None:
            raise self._broken
        # The end is recorded after the last chunk is in place, so look at the cursor again.
        return self._ended and not length_hint(self.cursor)

    def _has_news(self) -> bool:
        return not self._pulling.locked() or self.closed or length_hint(self.cursor) > 0

    def _claim_pull(self) -> bool:
        self._home.check()
        if not self._pulling.acquire(blocking=False):
            return False
        if length_hint(self.cursor) or self._ended:  # another thread has just pulled
            self._end_pull()
            return False
        return True

    def _end_pull(self) -> None:
        self._pulling.release()
        self._changed.notify()

    def _launch(self, journey: Journey[None], spawn: Callable[..., object]) -> None:
        """Run `journey` as a task, unless it finishes without having to move."""
        if isinstance(step := set_off(journey), Place):
            self._home.call(spawn, carry, journey, step)

    async def _pull(self) -> None:
        try:
            root = self._root or await self._open()
            before = root.position
            start = time.monotonic() if tracing.detailed else None
            chunk = await root.pull(need=self.need)
            if start is not None:
                self.run.tracer.waited(start)
            if chunk is not None:
                return self._deliver(chunk, before)
            after = root.position
            await self.run.scope.close()
            self._deliver(Chunk([], lambda _: after()), after)
            self._ended = True
            self._unregister()
        except Exception as error:
            self._broken = error
        except BaseException:
            self._broken = FailedPreconditionError(
                "this iterator was interrupted while it made an element: "
                "go on with ds.iterator(state=await it.save())"
            )
            raise
        finally:
            self._end_pull()

    def _deliver(self, chunk: Chunk, before: Position) -> None:
        items = list(chunk.items)
        if not self.closed:
            cursor = iter(items)
            self._delivery = Delivery(
                cursor, len(items), chunk.failed, chunk.mark, chunk.offset, before
            )
            self.cursor = cursor

    async def _open(self) -> Stage:
        if self._replaces is not None:  # the two may share the user's objects
            await move_to(DRIVER)
            await self._replaces.wait_closed()
            self._replaces = None
        await move_to(THREAD)
        node = reseeded(self.pipeline.node, self.start.seeds)
        pipeline = type(self.pipeline)(node).bound()
        if self._restored:
            node.load_objects(self.start.objects)
        await move_to(DRIVER)
        self._unregister = self.run.runtime.on_close(self.aclose)
        self.planned = await plan(pipeline, self.run.runtime.optimizer)
        self.run.tracer = Tracer(self.planned, self.pipeline.node.line)
        self._root = self.planned.start(self.context, self.start.state)
        return self._root

    def checkpoint(self) -> Checkpoint:
        """Return the position of what has been delivered."""
        check_saveable(self.pipeline.node)
        if (delivery := self._delivery) is None:
            return replace(self.start, pending=list(copy.copy(self._pending)))
        cursor, length, failed, mark, offset, before = delivery
        if delivered := length - length_hint(cursor):
            return replace(self.start, state=mark(offset + delivered), pending=[])
        if length and not failed and self.planned is not None and self.planned.lazy:
            # Its caller gave up waiting. Keep the elements, or their effects would happen again.
            return replace(self.start, state=mark(offset + length), pending=list(copy.copy(cursor)))
        return replace(self.start, state=before(), pending=[])

    @property
    def in_flux(self) -> bool:
        """Whether a pull is changing something that a checkpoint would read as it is now."""
        node = self.planned
        if node is None or self.closed or not self._pulling.locked() or not node.lazy:
            return False
        return bool(node.stateful_objects) or any(n.reads_state_when_saving for n in node.walk())

    async def settled(self) -> None:
        await self._changed.until(lambda: not self.in_flux)

    def drain(self) -> None:
        self.run.draining = True
        if self.run.on_drain and not self._home.is_gone:
            self._home.call(lambda: [interrupt() for interrupt in list(self.run.on_drain)])

    def _claim_close(self) -> bool:
        if not self._closing.acquire(blocking=False):
            return False
        self.closed, self.cursor = True, iter(())
        if tracing.detailed and self._root is not None and not self._ended:
            self.run.tracer.waited(None)
        self._changed.notify()
        if self._home.is_gone or self.run.runtime.closed:  # and so are the tasks
            self._finish_close()
            return False
        return True

    async def _close(self) -> None:
        try:
            await self._scope.close()
        except Exception as error:
            self._close_error = error
        finally:
            self._finish_close()

    def _finish_close(self) -> None:
        self._unregister()
        self._root = self._replaces = None
        self._all_closed = True
        self._changed.notify()

    def _spawn_unscoped(self, start: Callable[..., Journey[Any]], *args: Any) -> asyncio.Task[Any]:
        return self.run.runtime.spawn(start(*args))

    def close_soon(self) -> None:
        """Begin to close, from anywhere."""
        if self._claim_close():
            self._home.settle()
            self._launch(self._close(), self._spawn_unscoped)

    def abandon(self) -> None:
        """Close, from a finalizer: that may have interrupted anything, so it only leaves word."""
        loop = self._home.loop
        if loop is not None and not self.closed:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.close_soon)

    async def wait_closed(self) -> None:
        await self._changed.until(lambda: self._all_closed)

    async def aclose(self) -> None:
        self.close_soon()
        if not self._all_closed:
            import anyio

            with anyio.CancelScope(shield=True):
                await self.wait_closed()
        self._raise_close_error()

    def close(self) -> None:
        """Close and wait. On a loop's thread, where waiting is out of the question, only begin."""
        if asyncio._get_running_loop() is not None:
            return self.close_soon()
        if self._claim_close():
            drive_blocking(self._close(), partial(self._home.wait_for, self._spawn_unscoped))
        self._raise_close_error()

    def _raise_close_error(self) -> None:
        error, self._close_error = self._close_error, None
        if error is not None:
            raise error


def _begin(node: Node, epoch: int | None, saved: Checkpoint | None) -> Checkpoint:
    """Return where a pass starts, and count it, unless the user named its epoch."""
    counters = [each.seed.epochs for each in node.walk() if each.seed]
    if saved is None:
        upcoming = max([counter.next for counter in counters], default=0)
        first = upcoming if epoch is None else epoch
        saved = Checkpoint(first, unseeded_values(node), node.save_objects())
    if epoch is None:
        for counter in counters:
            counter.next = saved.epoch + 1
    return saved
