"""Taking turns among the pipelines that a function makes of each element."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from aiorun.data.chunk import MAX_CHUNK, Chunk, Mark, Position, State, failed
from aiorun.data.run import Context, Meter
from aiorun.data.stages.base import Node, Stage, is_count, is_tuple
from aiorun.data.stages.flatten import FlatMap
from aiorun.data.stages.holding import Holder, saved_holding
from aiorun.data.stages.read_ahead import Prefetch, PrefetchStage

# By the ordinal of a seated element: its slot, and how far its pipeline has been read.
Positions = dict[int, tuple[int, Position]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Interleave(Node):
    each: FlatMap  # what to run on an element
    cycle_length: int
    block_length: int
    concurrency: int | None

    def describe(self) -> str:
        return f"{self.each.input.describe()[:-1]}, {self.cycle_length}, {self.block_length})"

    def contents(self) -> Any:
        return self.each.input.contents()

    def accepts(self, saved: Any) -> bool:
        held = saved_holding(saved)
        if held is None or not is_tuple(held.extra, 2) or len(held.tags) > 2 * self.cycle_length:
            return False
        (turn, given), strand = held.extra, self.each.alone
        seated = [tag for tag in held.tags if tag is not None]
        if not all(is_tuple(tag, 2) and is_count(tag[0]) and strand.fits(tag[1]) for tag in seated):
            return False
        slots = {slot for slot, _ in seated}
        in_range = is_count(turn) and max([turn, *slots]) < self.cycle_length
        return (
            in_range and len(slots) == len(seated) and is_count(given) and given < self.block_length
        )

    def open(self, context: Context, state: State) -> Stage:
        return InterleaveStage(self, context, state)

    @property
    def lazy(self) -> bool:
        return self.input.lazy or (self.concurrency is None and self.each.input.lazy)

    def bound(self) -> Node:
        return replace(self, each=self.each.with_input(self.each.input.bound()))  # type: ignore[arg-type]


class Strand(NamedTuple):
    """An input element, and its running pipeline."""

    ordinal: int
    stage: Stage
    context: Context


class InterleaveStage(Stage):
    node: Interleave

    def __init__(self, node: Interleave, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._holder = Holder(node.input, node.depth, context, state)
        self._slots: list[Strand | None] = [None] * node.cycle_length
        self._upcoming: deque[Strand] = deque()  # started early, for the next empty slots
        self._turn, self._given = self._holder.saved_extra((0, 0))
        self._positions: Positions = {}
        self._input_ended = False
        self._meters: dict[object, Meter] = {}  # shared, so a process is sent the function once
        self._each: Node = node.each.alone
        if node.concurrency:
            self._each = Prefetch(inputs=(self._each,), depth=self._each.depth, line=node.line)
            self._turns = asyncio.Semaphore(node.concurrency)

    async def produce(self, need: int) -> None:
        if self._holder.must_restore:
            await self._restore()
        strand = self._slots[self._turn]
        if strand is None:
            await self._fill_slot()
        elif await strand.stage.fill():
            if strand.stage.failing:
                return self._pass_failure(strand)
            self._pass_values()
        else:
            self._slots[self._turn] = None
            del self._positions[strand.ordinal]
            self._holder.let_go([strand.ordinal])
            self._next_turn()
            await strand.context.scope.close()

    async def _restore(self) -> None:
        for ordinal, tag in (await self._holder.restore()).items():
            slot, state = tag or (None, {})
            strand = await self._start(ordinal, state)
            if slot is None:
                self._upcoming.append(strand)
            else:
                self._seat(strand, slot)

    async def _start(self, ordinal: int, state: State) -> Strand:
        given = max(0, ordinal), *self._holder.lend([ordinal])  # stored ones count up to zero
        context = self.context.child(inner=True, meters=self._meters, given=given)
        stage = self._each.start(context, state)
        if isinstance(stage, PrefetchStage):
            stage.turns = self._turns
            await stage.start()
        return Strand(ordinal, stage, context)

    def _seat(self, strand: Strand, slot: int) -> None:
        self._slots[slot] = strand
        self._positions[strand.ordinal] = (slot, strand.stage.position)

    async def _fill_slot(self) -> None:
        holder, source = self._holder, self._holder.input
        if not self._upcoming:
            if self._input_ended or not await source.fill():
                self._input_ended = True
                holder.input_ended()
                return self._next_turn() if any(self._slots) else self.end()
            if source.failing:
                holder.skip(failure := source.take())
                return self._emit_failure(failure)
            await self._start_next()
        self._seat(self._upcoming.popleft(), self._turn)
        while len(self._upcoming) < (self.node.concurrency or 0) and await self._more_is_ready():
            await self._start_next()

    async def _start_next(self) -> None:
        (ordinal,) = self._holder.hold(self._holder.input.take(1))
        self._upcoming.append(await self._start(ordinal, {}))

    async def _more_is_ready(self) -> bool:
        source = self._holder.input
        # Waiting on any other kind of input could hold up elements that are ready.
        ready = source.available or (self.node.input.replayable and await source.fill())
        return bool(ready) and not source.failing

    def _pass_failure(self, strand: Strand) -> None:
        failure = strand.stage.take()
        self._seat(strand, self._turn)
        self._emit_failure(failure)

    def _emit_failure(self, failure: Chunk) -> None:
        holder, positions = self._holder, self._positions.copy()
        moment = holder.moment((self._turn, self._given))
        self.emit(failed(failure.items[0], lambda: holder.state(moment, _tags(positions))))

    def _pass_values(self) -> None:
        """Take from each strand in one go, and then deal out what was taken."""
        holder, before = self._holder, self._positions.copy()
        order, turns = self._take_turns()
        taken: dict[int, tuple[int, Mark, int]] = {}
        rest: dict[int, Iterator[Any]] = {}
        for slot, count in Counter(order).items():
            strand = self._slots[slot]
            assert strand is not None
            chunk = strand.stage.take(count)
            taken[slot], rest[slot] = (strand.ordinal, chunk.mark, chunk.offset), iter(chunk.items)
            self._seat(strand, slot)
        cursor, released, _ = holder.moment()

        def mark(count: int) -> State:
            positions = before.copy()
            for slot, given in Counter(order[:count]).items():
                ordinal, inner, offset = taken[slot]
                positions[ordinal] = (slot, partial(inner, offset + given))
            return holder.state((cursor, released, turns[count - 1]), _tags(positions))

        self.emit(Chunk(list(map(next, map(rest.__getitem__, order))), mark))

    def _take_turns(self) -> tuple[list[int], list[tuple[int, int]]]:
        """Go on while values are ready. Return each one's slot, and whose turn it is after each."""
        block, first = self.node.block_length, (self._turn, self._given)
        ready = [
            each.stage.available if each and each.stage.available and not each.stage.failing else 0
            for each in self._slots
        ]
        order, turns = list[int](), list[tuple[int, int]]()
        while ready[self._turn] and len(order) < MAX_CHUNK:
            ready[self._turn] -= 1
            order.append(self._turn)
            self._given += 1
            if self._given == block:
                self._next_turn()
                self._skip_empty_slots()
            turns.append((self._turn, self._given))
            if turns[-1] == first:  # a whole round, which repeats until a strand runs short
                slots = set(order)
                more = min(MAX_CHUNK // len(order) - 1, *[ready[slot] // block for slot in slots])
                return order * (1 + more), turns * (1 + more)
        return order, turns

    def _next_turn(self) -> None:
        self._turn, self._given = (self._turn + 1) % self.node.cycle_length, 0

    def _skip_empty_slots(self) -> None:
        while self._input_ended and self._slots[self._turn] is None:
            self._next_turn()


def _tags(positions: Positions) -> dict[int, tuple[int, State]]:
    return {ordinal: (slot, position()) for ordinal, (slot, position) in positions.items()}
