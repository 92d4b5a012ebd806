"""Sources that can only be stepped through: iterators and generators, blocking or async."""

import asyncio
import contextvars
import inspect
import operator
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiorun.cancellation import current_token
from aiorun.data.chunk import Chunk, Mark, State, failed
from aiorun.data.elements import detach
from aiorun.data.own_task import OwnTask
from aiorun.data.places import LOOP, TIME_SLICE, OwnThread, move_to, on_loop
from aiorun.data.run import Context
from aiorun.data.stages.base import (
    Node,
    Source,
    Stage,
    check_own,
    if_stateful,
    is_count,
    load_object,
)
from aiorun.errors import DataLossError, name_of

_END: Any = object()
_GRACE = 0.5  # seconds that closing waits for a blocking generator that is in mid-step


@dataclass(frozen=True, eq=False, kw_only=True)
class Iterated(Node):
    """An iterable or, if `is_factory`, a function that returns one."""

    source: Any
    is_factory: bool = False
    replay: bool = False
    owned: bool = False  # an iterator that was made for us, and so is ours to close

    def describe(self) -> str:
        return f"{'from_generator' if self.is_factory else 'from_iterable'}({name_of(self.source)})"

    def contents(self) -> Any:
        return self.source if self.is_factory else getattr(self.source, "gi_code", None)

    def accepts(self, saved: Any) -> bool:
        return self.stateful_object is not None or (self.replay and is_count(saved))

    def open(self, context: Context, state: State) -> Stage:
        return IteratedStage(self, context, state)

    @property
    def one_shot(self) -> bool:
        return not self.is_factory and isinstance(self.source, Iterator | AsyncIterator)

    @property
    def lazy(self) -> bool:
        return True

    @property
    def stateful_object(self) -> Any:
        return if_stateful(self.source)

    @property
    def unsaveable(self) -> str | None:
        if self.replay or self.stateful_object is not None:
            return None
        if self.owned:
            return (
                "flat_map or interleave is in the middle of it. Have their function return a list, "
                "or Dataset.from_generator(fn, replay=True)"
            )
        return (
            "it cannot be replayed. If running it again gives the same elements, write "
            "from_generator(fn, replay=True); otherwise give the source state_dict() and "
            "load_state_dict() methods"
        )


class IteratedStage(Source):
    node: Iterated

    def __init__(self, node: Iterated, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._object = node.stateful_object
        self._steps: int = 0 if self._object is not None else state.get(0, 0)
        self._to_skip = self._steps
        if self._object is not None and 0 in state:
            load_object(self._object, state[0])
        self.hurry: Callable[[], bool] | None = None  # says to hand over what there is, at once
        self.in_hand: Chunk | None = None  # if it can be hurried: the chunk that is growing
        self._task: OwnTask | None = None  # an async iterator's: a cancel scope must end in it
        self._thread: OwnThread | None = None  # a blocking one's
        self._variables: contextvars.Context | None = None  # kept from hop to hop
        self._is_first = not context.run.opened  # later ones reuse the same spare thread
        self._iterator: Any = None
        self._stepping = False
        self._interrupted = False
        self._error: BaseException | None = None  # from the step that has just been taken
        self._close_error: Exception | None = None
        self._mark_at: Mark = _mark_by_count if node.replay else partial(_refuse, node)

    async def produce(self, need: int) -> None:
        await self.context.run.asked()
        items: list[Any] = []
        if self.hurry is not None:
            self.in_hand = Chunk(items, self._mark_at, self._steps)
        if self._iterator is None:
            await self._try_to_open()
        if (task := self._task) is not None:
            await task.run(partial(self._step, items, need))
            if task.task.done():
                self._lose_task()
            elif self.ended and getattr(self._iterator, "ag_frame", True) is None:
                task.retire()  # nothing is left to close, so closing need not wait for the task
        elif self._thread is not None and not self.ended:
            await move_to(self._thread)
            await self._step(items, need)
        mark = self._mark_at if self._object is None else self._mark_object()
        self.emit(Chunk(items, mark, self._steps))
        self._steps += len(items)
        if self._error is not None:
            self.meter.errors += 1
            failure, self._error = self.node.failure(self._error, self._steps), None
            self._steps = steps = self._steps + 1
            self.emit(failed(failure, lambda: mark(steps)))

    async def _step(self, items: list[Any], need: int) -> None:
        iterator, context, is_async = self._iterator, self.context, self._task is not None
        until, hurry = time.perf_counter() + TIME_SLICE, self.hurry
        call = self._caller()
        while not context.draining:
            self._stepping = True
            try:
                item = await anext(iterator, _END) if is_async else call(next, iterator, _END)
            except BaseException as error:
                check_own(error)
                if not (self._to_skip and isinstance(error, Exception)):
                    self._error = None if self._interrupted else error
                    return
                item = None  # this error was delivered before the save
            finally:
                self._stepping = False
            if item is _END:
                if self._to_skip and not context.draining:
                    problem = "the generator ended before the saved position: it has changed"
                    self._error = DataLossError(problem)
                break
            if self._to_skip:
                self._to_skip -= 1
            else:
                items.append(detach(item) if context.keeps else item)
                if len(items) >= need:
                    return
            if time.perf_counter() > until or context.scope.closed or (hurry and hurry()):
                return
        self.end()

    def _caller(self) -> Callable[..., Any]:
        """Return what makes a call in the blocking iterator's context, as part of this hop."""
        if self._variables is None:
            return operator.call
        self._variables.run(current_token.set, current_token.get())
        return self._variables.run

    def _lose_task(self) -> None:
        """End the source: `drain`, or something inside the generator, has cancelled its task."""
        self.end()
        if not self._interrupted:
            error, self._close_error = self._close_error, None
            self._error = error or RuntimeError("the generator's task was cancelled")

    def _mark_object(self) -> Mark:
        saved = self.context.snapshot(self._object.state_dict, now=True)
        return lambda _: {0: saved()}

    async def _try_to_open(self) -> None:
        try:
            await self._open()
        except BaseException as error:
            check_own(error)
            self._error = error
            self.end()

    async def _open(self) -> None:
        node, source = self.node, self.node.source
        if not (inspect.isasyncgenfunction(source) or hasattr(source, "__aiter__")):
            await move_to(self._take_thread())
        if node.is_factory:
            source = source()
        if inspect.isawaitable(source):
            source = await on_loop(source)
        if hasattr(source, "__aiter__"):
            await move_to(LOOP)
            if self._thread is not None and self._is_first:
                self._thread.worker.close(wait=False)  # it was needed only to call the factory
                self._thread = None
            self._iterator = aiter(source)
            self._task = OwnTask(self.context.scope.spawn, self._close_async_iterator)
            self.context.scope.on_close(self._raise_close_error)
            if not self.context.inner:
                self.context.run.on_drain.add(self._interrupt)
        else:
            await move_to(thread := self._thread or self._take_thread())
            if thread.used:  # if not, it runs on the caller's own thread, as in a plain loop
                self._variables = contextvars.copy_context()
            self._iterator = iter(source)

    def _is_ours(self) -> bool:
        return self.node.owned or self._iterator is not self.node.source

    async def _close_async_iterator(self) -> None:
        self.context.run.on_drain.discard(self._interrupt)
        if self._is_ours() and hasattr(self._iterator, "aclose"):
            try:
                try:
                    await self._iterator.aclose()
                except* GeneratorExit:  # a task group in the generator wraps it
                    pass
            except Exception as error:
                self._close_error = error

    async def _raise_close_error(self) -> None:
        if self._close_error is not None:
            raise self._close_error

    def _interrupt(self) -> None:
        """Stop waiting for an element that may never come."""
        if self._task is not None and self._stepping and not self._interrupted:
            self._interrupted = True
            self._task.task.cancel()

    def _take_thread(self) -> OwnThread:
        self._thread = thread = self.context.run.lend_thread()
        borrowed = self.node.one_shot and not self.node.owned  # it began on the caller's thread
        thread.pinned = self.context.ahead or not (self.context.run.one_thread or borrowed)

        async def give_back() -> None:
            if self._thread is None:
                return None
            if not thread.abandoned:
                await move_to(thread)
                self.context.run.spare_threads.append(thread)
                return self._close_iterator()
            await move_to(LOOP)
            closed = asyncio.wrap_future(thread.worker.submit(self._close_iterator))
            await asyncio.wait([closed], timeout=_GRACE)
            if closed.done():
                thread.abandoned = False
                self.context.run.spare_threads.append(thread)
                closed.result()

        self.context.scope.on_close(give_back)
        return thread

    def _close_iterator(self) -> None:
        if self._is_ours() and not self._stepping and inspect.isgenerator(self._iterator):
            self._caller()(self._iterator.close)


def _mark_by_count(count: int) -> State:
    return {0: count}


def _refuse(node: Iterated, count: int) -> State:
    raise node.cannot_save(str(node.unsaveable))
