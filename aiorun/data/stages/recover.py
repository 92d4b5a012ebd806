"""Stages that take errors out of the stream."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import Chunk, State, failed
from aiorun.data.places import LOOP, THREAD, move_to, on_loop
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage, check_own, is_count
from aiorun.data.stages.map import Map
from aiorun.data.steps import Origin
from aiorun.errors import add_note


@dataclass(frozen=True, eq=False, kw_only=True)
class OnError(Node):
    """Tells `handler` of each element that failed in the map just above, and skips it."""

    handler: Callable[[Any, Exception], Any]
    origin: Origin  # of that map's step

    def describe(self) -> str:
        return "on_error"

    def open(self, context: Context, state: State) -> Stage:
        return OnErrorStage(self, context, state)


class OnErrorStage(Stage):
    node: OnError

    def __init__(self, node: OnError, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._input = node.input.start(context, state)
        # Such a map goes on past an error, and the handler may change what it reads.
        above = node.input
        self._alternates = isinstance(above, Map) and above.pure and not above.may_run_ahead

    async def produce(self, need: int) -> None:
        if (chunk := await self._input.pull(need=1 if self._alternates else need)) is None:
            return self.end()
        failure, handler = chunk.items[0] if chunk.failed else None, self.node.handler
        if failure is None or failure.origin is not self.node.origin:
            return self.emit(chunk)
        self.meter.errors += 1
        await self.context.run.asked()
        try:
            await move_to(LOOP if inspect.iscoroutinefunction(handler) else THREAD)
            if inspect.isawaitable(told := handler(failure.element, failure.error)):
                await on_loop(told)
        except BaseException as error:
            check_own(error)
            if error is not failure.error:
                error.__context__ = error.__context__ or failure.error
                failure = self.node.failure(error, self._input.taken - 1)
            self.emit(failed(failure, chunk.position()))


@dataclass(frozen=True, eq=False, kw_only=True)
class IgnoreErrors(Node):
    types: tuple[type[Exception], ...]
    limit: int | None

    def describe(self) -> str:
        return f"ignore_errors({', '.join(kind.__name__ for kind in self.types)})"

    def contents(self) -> Any:
        return self.limit

    def accepts(self, saved: Any) -> bool:
        return is_count(saved) and (self.limit is None or saved <= self.limit)

    def open(self, context: Context, state: State) -> Stage:
        return IgnoreErrorsStage(self, context, state)

    @property
    def replayable(self) -> bool:
        return self.input.replayable


class IgnoreErrorsStage(Stage):
    node: IgnoreErrors

    def __init__(self, node: IgnoreErrors, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._input = node.input.start(context, state)
        self._ignored: int = state.get(node.depth, 0)

    async def produce(self, need: int) -> None:
        if (chunk := await self._input.pull(need=need)) is None:
            return self.end()
        if not self._ignores(chunk):
            ignored = self._ignored
            self.emit(chunk.with_state(self.node.depth, lambda _: ignored))

    def _ignores(self, chunk: Chunk) -> bool:
        if not chunk.failed or not isinstance(error := chunk.items[0].error, self.node.types):
            return False
        if self._ignored == self.node.limit:
            add_note(error, f"ignore_errors has reached its limit of {self.node.limit}")
            return False
        self._ignored += 1
        self.meter.errors += 1
        return True
