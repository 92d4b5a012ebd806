"""One pass over a dataset, shared by every task and thread that reads it."""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from typing import Any

from aiorun import tracing
from aiorun.data.checkpoint import Checkpoint, check_saveable, reseeded
from aiorun.data.chunk import Chunk, Position
from aiorun.data.home import Home
from aiorun.data.ledger import Ledger
from aiorun.data.own_task import Assignments, OwnTask
from aiorun.data.pipeline import Pipeline, plan
from aiorun.data.places import (
    LOOP,
    THREAD,
    TIME_SLICE,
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
from aiorun.data.stages.indexed import RandomAccess
from aiorun.data.teardown import Teardown
from aiorun.data.tracer import Tracer
from aiorun.errors import FailedPreconditionError
from aiorun.runtime import current_runtime

NOTHING: Any = object()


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
        self.pipeline = pipeline.rewritten(lambda node: node.for_one_pass())
        self.start = Checkpoint.begin(pipeline.node, epoch, saved)
        self._ledger = Ledger(self.start)
        self.cursor = self._ledger.restored_elements
        self.need = 1  # how many elements the consumer is sure to take, with nothing in between
        self.planned: Node | None = None
        self.closed = False
        self._scope = Scope(runtime)  # holds the pull, which closes the stages' scope at the end
        self.run = Run(runtime, self._scope.child())
        self.run.saveable = not any(each.unsaveable for each in pipeline.node.walk())
        self.context = Context(self.run, self.run.scope, self.start.epoch)
        self._restored = saved is not None
        self._home = Home(runtime)
        self._wait_for = partial(self._home.wait_for, self._scope.spawn)
        earlier = replaces.teardown if replaces else None
        self.teardown: Teardown = Teardown(runtime, self._home, self._scope, self._stop, earlier)
        self._root: Stage | None = None
        self._has_effects = False
        self._ended = False
        self._broken: Exception | None = None
        self._interrupted = False
        self._pulling = threading.Lock()
        self._puller: OwnTask | None = None  # where pulls go on once they need a task
        self._savers: set[object] = set()  # no pull starts while there are any
        self._changed = Signal()
        self._turns = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()

    def poll(self, assigned: Assignments) -> Any:
        """From a task, return the next item if it can be made without waiting, or else NOTHING.

        If it starts a pull, `assigned` gets the context variables that the user's code sets there.
        """
        if self._home.loop is not asyncio._get_running_loop():
            self._home.settle()
        elif not self.run.runtime.closed:
            self._start_pull(assigned)
        return next(self.cursor, NOTHING)

    async def next(self, assigned: Assignments) -> Any:
        """Return the next item, which may be a `Failure`, or NOTHING at the end."""
        if not self._changed.is_watched:
            await self._changed.until(self._has_news)
            if (item := next(self.cursor, NOTHING)) is not NOTHING:
                return item
        loop = asyncio.get_running_loop()
        # One waiter for each loop watches the stream. The rest queue, and are woken one by one.
        async with self._turns.get(loop) or self._turns.setdefault(loop, asyncio.Lock()):
            while (item := next(self.cursor, NOTHING)) is NOTHING and not self._is_over():
                self._home.check()
                self._start_pull(assigned)
                await self._changed.until(self._has_news)
        return item

    def _start_pull(self, assigned: Assignments) -> None:
        if self._claim_pull() and isinstance(step := set_off(pull := self._pull(LOOP)), Place):
            self._home.call(self._carry, pull, step, assigned)

    def _carry(self, pull: Journey[None], step: Place, assigned: Assignments) -> None:
        """Go on with `pull` in a task that has the caller's context variables."""
        if (puller := self._puller) is None or not puller.can_stand_in():
            self._retire_puller()
            try:
                self._puller = puller = OwnTask(self._scope.spawn)
            except (asyncio.CancelledError, FailedPreconditionError):  # closed meanwhile
                return pull.close()
        puller.start(partial(puller.on_behalf, assigned, partial(carry, pull, step)))

    def _retire_puller(self) -> None:
        if self._puller is not None:
            self._home.call(self._puller.retire)

    def next_blocking(self) -> Any:
        while (item := next(self.cursor, NOTHING)) is NOTHING and not self._is_over():
            self._home.check()
            if asyncio._get_running_loop() is not None:
                self._pull_without_waiting()
            elif self._claim_pull():
                self._pull_here()
            else:
                self._changed.block_until(self._has_news)
        return item

    def _pull_without_waiting(self) -> None:
        if self._root is not None:
            self._start_pull([])
        if self._root is None or not self._has_news():
            raise FailedPreconditionError(
                "waiting for an element here would block the event loop: "
                "write `async for`, or `await it.get_next()`"
            )

    def _pull_here(self) -> None:
        try:
            if current_runtime() is self.run.runtime:  # activating costs as much as a quick pull
                return drive_blocking(self._pull(None), self._wait_for)
            with self.run.runtime.activate():
                drive_blocking(self._pull(None), self._wait_for)
        except BaseException:  # such as Ctrl-C, which may leave the pull in another thread's hands
            self._interrupt()
            raise

    def _is_over(self) -> bool:
        if self.closed or (self.run.runtime.closed and not self._ended):
            raise FailedPreconditionError("this iterator is closed")
        if self._broken is not None:
            raise self._broken
        # The end is recorded after the last chunk is in place, so look at the cursor again.
        return self._ended and not length_hint(self.cursor)

    def _has_news(self) -> bool:
        busy = self._pulling.locked() or self._savers
        return not busy or self.closed or self._interrupted or length_hint(self.cursor) > 0

    def _claim_pull(self) -> bool:
        if not self._pulling.acquire(False):
            return False
        # Another thread may just have pulled, or begun to save.
        over = self._ended or self.closed or self._broken is not None
        if over or self._savers or length_hint(self.cursor):
            self._end_pull()
            return False
        return True

    def _end_pull(self) -> None:
        self._pulling.release()
        self._changed.notify()

    async def _pull(self, caller: Place | None) -> None:
        """Make the next chunk, with the claim already held. `caller` is where to end up."""
        try:
            root = self._root or await self._open()
            start = time.monotonic() if tracing.detailed else None
            chunk = await root.pull(need=self.need)
            if chunk is not None and len(chunk.items) < self.need and not chunk.failed:
                chunk = await self._gather(root, chunk)
            if start is not None:
                self.run.tracer.waited(start)
            if chunk is not None:
                self._deliver(chunk)
            else:
                await self._finish(root.position)
        except Exception as error:
            with contextlib.suppress(Exception):  # the first error is the one to report
                await self.run.scope.close()
            self._broken = error
            self._let_go()
        except BaseException:
            self._interrupt()
            raise
        else:
            if caller is not None and asyncio._get_running_loop() is None:
                await move_to(caller)  # so that a thread wakes the loop once, and not twice
        finally:
            self._end_pull()

    async def _gather(self, root: Stage, first: Chunk) -> Chunk:
        """Add more of what the consumer is sure to take, since each chunk may cost a hop."""
        items, until = list(first.items), time.perf_counter() + TIME_SLICE
        while (need := self.need - len(items)) and time.perf_counter() < until:
            if not await root.fill(need) or root.failing:
                break
            items += root.take(need).items
        return first.replaced(items)  # its marks are wrong, but such a consumer never saves

    async def _finish(self, end: Position) -> None:
        await self.run.scope.close()
        if not self.run.draining:  # a drained pass stands where its last element left it
            self._deliver(Chunk([], lambda _: end()))
        self._ended = True
        self._let_go()

    def _let_go(self) -> None:
        self.teardown.unregister()
        self._retire_puller()

    def _interrupt(self) -> None:
        self._broken = FailedPreconditionError(
            "this iterator was interrupted while it made an element: "
            "go on with ds.iterator(state=await it.save())"
        )
        self._interrupted = True
        self._changed.notify()

    def _deliver(self, chunk: Chunk) -> None:
        if not self.closed:
            self.cursor = self._ledger.hand_out(chunk, self._has_effects, self.run.uncopied)

    async def _open(self) -> Stage:
        await self.teardown.wait_for_earlier()  # the two passes may share the user's objects
        await move_to(LOOP)
        self.teardown.register()
        await move_to(THREAD)
        node = reseeded(self.pipeline.node, self.start.seeds)
        pipeline = type(self.pipeline)(node).bound()
        for each in node.walk():
            if isinstance(each, RandomAccess):
                # Files are listed and lists searched now, since a later stage may open on the loop.
                _ = each.length, each.repeats
        if self._restored:
            node.load_objects(self.start.objects)
        self.planned = await plan(pipeline, self.run.runtime.optimizer)
        self._has_effects = self.planned.lazy
        self.run.tracer = Tracer(self.planned)
        root = self.planned.start(self.context, self.start.state)
        self.run.opened = True
        self._root = None if self.closed else root
        return root

    def _stop(self) -> None:
        if tracing.detailed and self._root is not None and not self._ended:
            self.run.tracer.waited(None)
        self.closed, self.cursor, self._root = True, iter(()), None
        self._changed.notify()

    def drain(self) -> None:
        self.run.draining = True
        if self.run.on_drain and not self._home.is_gone:
            self._home.call(lambda: [interrupt() for interrupt in list(self.run.on_drain)])

    async def checkpoint(self) -> Callable[[], Checkpoint]:
        """Note the position of what has been delivered, and return a way to work it out."""
        if noted := self._note_position():
            return noted
        with self._paused():
            await self._changed.until(self._is_still)
            return self._read_position()

    def checkpoint_blocking(self) -> Callable[[], Checkpoint]:
        if noted := self._note_position():
            return noted
        with self._paused():
            if asyncio._get_running_loop() is None:
                self._changed.block_until(self._is_still)
            elif not self._is_still():
                raise FailedPreconditionError(
                    "an element is under way, and waiting here would block the event loop: "
                    "write `await it.save()`"
                )
            return self._read_position()

    def _note_position(self) -> Callable[[], Checkpoint] | None:
        """Return None if the position includes a state that pulls change in place."""
        check_saveable(self.pipeline.node)
        noted = self._ledger.now()
        return None if noted.uncopied else noted.work_out

    def _read_position(self) -> Callable[[], Checkpoint]:
        noted = self._ledger.now()
        if self._interrupted or noted.uncopied != self.run.uncopied or self._is_left_running():
            raise FailedPreconditionError(
                "cannot save: the state of a scan or a mapped object has moved past the last "
                "element delivered. With prefetch(1) below it, a copy is kept for each element"
            )
        checkpoint = noted.work_out()
        return lambda: checkpoint

    def _is_still(self) -> bool:
        return not self._pulling.locked() or self.closed or self._interrupted

    def _is_left_running(self) -> bool:
        return self.closed and self._pulling.locked()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._savers.add(saver := object())
        try:
            yield
        finally:
            self._savers.remove(saver)
            self._changed.notify()
