"""Sources that can only be stepped through: iterators and generators, blocking or async."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import Chunk, Mark, State, failed
from aiorun.data.elements import detach
from aiorun.data.places import LOOP, TIME_SLICE, OwnTask, OwnThread, Place, move_to, on_loop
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
        self._home: Place | None = None
        self._iterator: Any = None
        self._stepping = False
        self._interrupted = False
        self._close_error: Exception | None = None

    async def produce(self, need: int) -> None:
        await self.context.run.asked()
        items: list[Any] = []
        error = None
        if self.hurry is not None:
            self.in_hand = Chunk(items, self._marker(), self._steps)
        try:
            if self._iterator is None:
                await self._open()
            await self._step(items, need)
        except BaseException as raised:
            if self._interrupted:
                asyncio.current_task().uncancel()  # type: ignore[union-attr]
            else:
                check_own(raised)
                error = raised
            if self._interrupted or self._iterator is None:
                self.end()
        mark = self._marker()
        self.emit(Chunk(items, mark, self._steps))
        self._steps += len(items)
        if error is not None:
            self.meter.errors += 1
            failure = self.node.failure(error, self._steps)
            self._steps = steps = self._steps + 1
            self.emit(failed(failure, lambda: mark(steps)))

    async def _step(self, items: list[Any], need: int) -> None:
        home, iterator, context = self._home, self._iterator, self.context
        assert home is not None
        await move_to(home)
        is_async = isinstance(home, OwnTask)
        if isinstance(home, OwnTask) and not home.serving:
            # Something inside the generator cancelled its task between two elements.
            self.end()
            error, self._close_error = self._close_error, None
            raise error or RuntimeError("the generator's task was cancelled")
        until, hurry = time.perf_counter() + TIME_SLICE, self.hurry
        while len(items) < need and not context.draining:
            self._stepping = True
            try:
                item = await anext(iterator, _END) if is_async else next(iterator, _END)
            except Exception:
                if not self._to_skip:
                    raise
                item = None  # this error was delivered before the save
            finally:
                self._stepping = False
            if item is _END:
                self.end()
                break
            if self._to_skip:
                self._to_skip -= 1
            else:
                items.append(detach(item) if context.keeps else item)
            if time.perf_counter() > until or context.scope.closed or (hurry and hurry()):
                break
        if context.draining:
            self.end()
        elif self.ended and self._to_skip:
            raise DataLossError("the generator ended before the saved position: it has changed")

    def _marker(self) -> Mark:
        node = self.node
        if self._object is not None:
            saved = self.context.snapshot(self._object.state_dict, now=True)
            return lambda _: {0: saved()}
        return self._mark_by_count if node.replay else self._refuse

    @staticmethod
    def _mark_by_count(count: int) -> State:
        return {0: count}

    def _refuse(self, count: int) -> State:
        raise self.node.cannot_save(str(self.node.unsaveable))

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
            self._home = home = OwnTask()
            iterator: Any = aiter(source)
            task = self.context.scope.spawn(self._serve, home)
            self.context.scope.on_close(self._raise_close_error)
            if not self.context.inner:
                self.context.run.on_drain.add(lambda: self._interrupt(task))
        else:
            await move_to(self._home or self._take_thread())
            iterator = iter(source)
        self._iterator = iterator

    def _is_ours(self) -> bool:
        return self.node.owned or self._iterator is not self.node.source

    async def _serve(self, home: OwnTask) -> None:
        try:
            await home.serve()
        finally:
            if self._is_ours() and hasattr(self._iterator, "aclose"):
                try:
                    await self._iterator.aclose()
                except Exception as error:
                    self._close_error = error

    async def _raise_close_error(self) -> None:
        if self._close_error is not None:
            raise self._close_error

    def _interrupt(self, task: asyncio.Task[None]) -> None:
        """Stop waiting for an element that may never come."""
        if self._stepping and not self._interrupted:
            self._interrupted = True
            task.cancel()

    def _take_thread(self) -> OwnThread:
        self._home = thread = self.context.run.lend_thread()
        borrowed = self.node.one_shot and not self.node.owned  # it began on the caller's thread
        thread.pinned = self.context.ahead or not (self.context.run.one_thread or borrowed)

        async def give_back() -> None:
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
            self._iterator.close()
