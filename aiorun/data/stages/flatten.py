"""Stages that turn each element into many."""

import bisect
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from aiorun.config import Effect
from aiorun.data import columns
from aiorun.data.checkpoint import are_seeds_of, reseeded, unseeded_values
from aiorun.data.chunk import CHUNK_BYTES, MAX_CHUNK, Chunk, Position, State
from aiorun.data.collate import unstack
from aiorun.data.elements import backup, size_of
from aiorun.data.places import THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Ended, Node, Stage, is_count, is_list
from aiorun.data.stages.iterated import Iterated
from aiorun.data.stages.map import Map
from aiorun.data.stages.recover import OnError
from aiorun.errors import DataLossError

_STEP = 1024  # inputs looked at in one go
_SEQUENCES = frozenset({list, tuple, range})


@dataclass(frozen=True, eq=False, kw_only=True)
class Unbatch(Node):
    def describe(self) -> str:
        return "unbatch()"

    def accepts(self, saved: Any) -> bool:
        return _is_place_in_run(saved)

    def open(self, context: Context, state: State) -> Stage:
        return UnbatchStage(self, context, state)


class UnbatchStage(Stage):
    """In mid-batch, the state points at the batch if that can be replayed, or holds its rest."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self.input = node.input.start(context, state)
        self._replayable = node.input.replayable
        self._keep = context.run.keeper(node.input)
        saved = state.get(node.depth, {})
        self._skip: int = saved.get("skip", 0)
        if "rest" in saved:
            after = {key: value for key, value in state.items() if key != node.depth}
            self._emit_runs([backup(saved["rest"])], lambda _: after, replay=False)

    def runs_of(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        """Return what the first few `items` turn into: none, if the first is to be a pipeline."""
        runs, total = list[Sequence[Any]](), 0
        for item in items:
            try:
                runs.append(unstack(item))
            except Exception:
                if runs:  # it is met again when it comes first
                    break
                raise
            if (total := total + len(runs[-1])) >= MAX_CHUNK:
                break
        return runs

    async def produce(self, need: int) -> None:
        source = self.input
        if not await source.fill():
            return self.end()
        if source.failing:
            return self.emit(source.take())
        if source.available > 16 or (
            self._keep is backup and size_of([source.peek()]) > CHUNK_BYTES
        ):
            await move_to(THREAD)
        before, chunk = source.position, source.take(self.reach(source.peek()))
        try:
            runs = self.runs_of(chunk.items)
        except Exception as error:
            source.put_back(chunk, 1)
            return self.fail(error, source.position)
        source.put_back(chunk, len(runs) or 1)
        if not runs:
            return await self.open_inner(chunk.items[0], before)
        mark, offset = chunk.mark, chunk.offset
        self._emit_runs(runs, lambda done: mark(offset + done) if done else before(), True)

    def reach(self, first: Any) -> int:
        """Return how many inputs to look at in one go."""
        return _STEP

    async def open_inner(self, item: Any, before: Position) -> None:
        raise NotImplementedError

    def _emit_runs(
        self, runs: list[Sequence[Any]], after: Callable[[int], State], replay: bool
    ) -> None:
        """Emit the elements of `runs`. `after(k)` is the input's state once k have been read."""
        ends, depth = list(itertools.accumulate(map(len, runs))), self.node.depth
        replay, run, source = replay and self._replayable, self.context.run, self.node.input
        kept = self._keep(runs)

        def mark(count: int) -> State:
            index = bisect.bisect_left(ends, count)
            left = ends[index] - count
            if left and replay and run.can_replay(source):
                return {**after(index), depth: {"skip": len(runs[index]) - left}}
            return {**after(index + 1), depth: {"rest": list(kept[index][-left:])} if left else {}}

        skip, self._skip = self._skip, 0
        self.emit(Chunk(columns.concatenate(runs), mark).part(skip, ends[-1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Node):
    """The one element in its context, so that the same steps serve for element after element."""

    def describe(self) -> str:
        return "an element"

    def accepts(self, saved: Any) -> bool:
        return is_count(saved)

    def open(self, context: Context, state: State) -> Stage:
        stage = Ended(self, context, state)
        stage.taken, element = context.given  # so that an error's note has the position
        if not state.get(0):
            stage.emit(Chunk([element], lambda count: {0: count}))
        return stage

    @property
    def replayable(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class FlatMap(Node):
    """Turns (element, result) pairs from the map above into the elements of each result."""

    as_node: Callable[[Any], Node]

    def describe(self) -> str:
        return "flatten"

    def accepts(self, saved: Any) -> bool:
        if type(saved) is not dict or "inner" not in saved:
            return _is_place_in_run(saved)
        # The inner state is checked once the function has made its pipeline again.
        return saved.keys() - {"element"} == {"inner", "seeds"}

    def open(self, context: Context, state: State) -> Stage:
        return FlatMapStage(self, context, state)

    @property
    def lazy(self) -> bool:
        step = self.pairs.steps[0]
        yields = inspect.isgeneratorfunction(step.fn) or inspect.isasyncgenfunction(step.fn)
        return yields or self.input.lazy

    @cached_property
    def pairs(self) -> Map:
        pairs = self.input.input if isinstance(self.input, OnError) else self.input
        assert isinstance(pairs, Map)
        return pairs

    @cached_property
    def alone(self) -> "FlatMap":
        """This step, with its map, applied to the element that it is `Given`."""
        pairs = replace(self.pairs, inputs=(Given(line=self.line),), concurrency=None)
        return replace(self, inputs=(pairs,))


class FlatMapStage(UnbatchStage):
    """A result other than a list or array runs as a pipeline, which a restore makes again."""

    node: FlatMap

    def __init__(self, node: FlatMap, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._saved: dict[str, Any] = state.get(node.depth, {})
        self._inner: Stage | None = None
        self._can_reread = node.input.input.replayable
        # A restore may call the function again, and it must not see what the first call did.
        runner, declared = context.meter(node.pairs).runner, node.pairs.steps[0].declared
        if runner is not None and context.run.saveable and declared is not Effect.PURE:
            runner.keep_argument = context.run.keeper(node.input.input)

    def reach(self, first: Any) -> int:
        return min(_STEP, MAX_CHUNK // (len(first[1]) or 1) + 1) if _is_run(first[1]) else 1

    def runs_of(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        runs = [result for _, result in items]
        if not _SEQUENCES.issuperset(map(type, runs)):
            runs = list(map(_as_run, itertools.takewhile(_is_run, runs)))
        return runs[: bisect.bisect_left(list(itertools.accumulate(map(len, runs))), MAX_CHUNK) + 1]

    async def produce(self, need: int) -> None:
        if "element" in self._saved:
            return await self._reopen(self._saved["element"])
        if self._inner is None:
            return await super().produce(need)
        if (chunk := await self._inner.pull(need=need)) is None:
            self._inner = None
            return await self._inside.scope.close()
        mark, outer = chunk.mark, self._outer
        self.emit(Chunk(chunk.items, lambda count: outer(mark(count)), chunk.offset, chunk.failed))

    async def _reopen(self, element: Any) -> None:
        context = replace(self.context, inner=True, meters={}, given=(0, backup(element)))
        chunk = await self.node.alone.input.start(context, {}).pull()
        assert chunk is not None
        if chunk.failed:
            self._saved = {}
            return self.fail(chunk.items[0].error, self.input.position)
        await self.open_inner((element, chunk.items[0][1]), None)

    async def open_inner(self, item: Any, before: Position | None) -> None:
        (element, result), saved, self._saved = item, self._saved, {}
        after, depth, run = self.input.position, self.node.depth, self.context.run
        if not (inspect.isgenerator(result) or inspect.isasyncgen(result)):
            await move_to(THREAD)  # to copy it, or to examine its functions
        try:
            inner = self.node.as_node(result).rewritten(lambda node: node.for_one_pass().bound())
        except Exception as error:
            return self.fail(error, after)
        if isinstance(inner, Iterated) and inner.owned:
            # It was made here, far from the user's code.
            inner = replace(inner, line=self.node.line)
        run.has_lazy_parts |= inner.lazy
        if "seeds" in saved:
            if not (are_seeds_of(inner, saved["seeds"]) and inner.fits(saved["inner"])):
                raise DataLossError("the saved state does not fit the dataset made of an element")
            inner = reseeded(inner, saved["seeds"])
        seeds, source = unseeded_values(inner), self.node.input.input
        element = run.keeper(source)(element)
        can_reread = self._can_reread  # through `self`, it would make a cycle that keeps the pass

        def outer(state: State) -> State:
            own = {"inner": state, "seeds": seeds}
            if before is not None and can_reread and run.can_replay(source):
                return {**before(), depth: own}
            return {**after(), depth: {**own, "element": element}}

        self._outer = outer
        self._inside = self.context.child(inner=True, meters={})
        self._inner = inner.start(self._inside, saved.get("inner", {}))


def _is_run(result: Any) -> bool:
    return type(result) in _SEQUENCES or (type(result) is np.ndarray and result.ndim > 0)


def _as_run(result: Any) -> Any:
    is_array = type(result) is np.ndarray
    return columns.Columns(result, len(result), borrowed=True) if is_array else result


def _is_place_in_run(saved: Any) -> bool:
    if type(saved) is not dict or len(saved) > 1:
        return False
    return not saved or is_count(saved.get("skip")) or is_list(saved.get("rest"))
