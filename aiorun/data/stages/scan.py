"""A map that carries a state from each element to the next."""

import copy
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aiorun.cancellation import check_cancelled
from aiorun.data.chunk import Chunk, State, failed
from aiorun.data.elements import ATOMS, detach
from aiorun.data.places import LOOP, THREAD, TIME_SLICE, move_to, on_loop
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, check_own
from aiorun.data.steps import Step
from aiorun.graph.purity import all_immutable

_STEP = 1024  # elements that a pure function may run ahead by


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Node):
    step: Step
    initial: Any

    def describe(self) -> str:
        return self.step.label

    def contents(self) -> Any:
        return self.step.written or self.step.fn, self.initial

    def bound(self) -> Node:
        return replace(self, step=self.step.bound())

    def open(self, context: Context, state: State) -> Stage:
        return ScanStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    @property
    def lazy(self) -> bool:
        return True


class ScanStage(Stage):
    """A pure function runs past what is asked for while its state is immutable.

    Nothing can tell that it has, and the state after each element is there to be saved.
    """

    node: Scan

    def __init__(self, node: Scan, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._input = node.input.start(context, state)
        # A copy, so that a function which changes its state in place starts afresh on each pass.
        self._carried = copy.deepcopy(state.get(node.depth, node.initial))
        self._pure = node.step.pure and node.step.may_run_ahead and not node.step.is_async

    async def produce(self, need: int) -> None:
        free = self._pure and _is_immutable(self._carried)
        if (chunk := await self._input.pull(max(need, _STEP) if free else need)) is None:
            return self.end()
        chunks, states = ([chunk], []) if chunk.failed else await self._advance(chunk, need, free)
        last = self._snapshot()
        for each in chunks:
            known = [] if each.failed else states
            self.emit(each.with_state(self.node.depth, partial(_state_after, known, last)))

    def _snapshot(self) -> Callable[[], Any]:
        if _is_immutable(carried := self._carried):
            return lambda: carried
        return self.context.snapshot(lambda: carried)

    async def _advance(self, chunk: Chunk, need: int, free: bool) -> tuple[list[Chunk], list[Any]]:
        """Return what comes of the first part of `chunk`, and each state while it ran `free`."""
        step, outputs, states, failures = self.node.step, list[Any](), [], []
        await self.context.run.asked()
        await move_to(home := LOOP if step.is_async else THREAD)
        free = free and step.suits(chunk.items)
        until = time.perf_counter() + TIME_SLICE
        for element in chunk.items:
            try:
                result = step.fn(self._carried, element)
                if type(result) is not tuple and inspect.isawaitable(result):
                    result = await on_loop(result)
                    await move_to(home)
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
            if free := free and _is_immutable(self._carried):
                states.append(self._carried)
            if (not free and len(outputs) >= need) or time.perf_counter() > until:
                break
            check_cancelled()
        self._input.put_back(chunk, len(outputs) + len(failures))
        return [chunk.replaced(outputs), *failures], states


def _state_after(known: list[Any], last: Callable[[], Any], count: int) -> Any:
    return known[count - 1] if count <= len(known) else last()


def _is_immutable(state: Any) -> bool:
    flat = type(state) in ATOMS or (type(state) is tuple and ATOMS.issuperset(map(type, state)))
    return flat or all_immutable([state])
