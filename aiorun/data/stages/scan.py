"""A map that carries a state from each element to the next."""

import copy
import inspect
import time
from dataclasses import dataclass
from typing import Any

from aiorun.data.chunk import Chunk, State, failed
from aiorun.data.elements import detach
from aiorun.data.places import LOOP, THREAD, TIME_SLICE, move_to, on_loop
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, check_own
from aiorun.data.steps import Step


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Node):
    step: Step
    initial: Any

    def describe(self) -> str:
        return self.step.label

    def contents(self) -> Any:
        return self.step.fn, self.initial

    def open(self, context: Context, state: State) -> Stage:
        return ScanStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    @property
    def lazy(self) -> bool:
        return True


class ScanStage(Stage):
    node: Scan

    def __init__(self, node: Scan, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._input = node.input.start(context, state)
        # A copy, so that a function which changes its state in place starts afresh on each pass.
        self._carried = copy.deepcopy(state.get(node.depth, node.initial))

    async def produce(self, need: int) -> None:
        if (chunk := await self._input.pull(need)) is None:
            return self.end()
        chunks = [chunk] if chunk.failed else await self._advance(chunk)
        saved = self.context.snapshot(lambda: self._carried)
        for each in chunks:
            self.emit(each.with_state(self.node.depth, lambda _: saved()))

    async def _advance(self, chunk: Chunk) -> list[Chunk]:
        step, outputs, failures = self.node.step, list[Any](), []
        await self.context.run.asked()
        until = time.perf_counter() + TIME_SLICE
        for element in chunk.items:
            await move_to(LOOP if step.is_async else THREAD)
            try:
                result = step.fn(self._carried, element)
                if inspect.isawaitable(result):
                    result = await on_loop(result)
                if not isinstance(result, tuple) or len(result) != 2:
                    raise TypeError("scan's function must return a pair: (new state, output)")
            except BaseException as error:
                check_own(error)
                self.meter.errors += 1
                position = self._input.taken - len(chunk.items) + len(outputs)
                failure = self.node.failure(error, position)
                failures.append(failed(failure, chunk.position(len(outputs) + 1)))
                break
            self._carried, output = result
            outputs.append(detach(output) if self.context.keeps else output)
            if time.perf_counter() > until:
                break
        self._input.put_back(chunk, len(outputs) + len(failures))
        return [chunk.replaced(outputs), *failures]
