"""Stages that work ahead of their consumer, into a buffer that the memory budget bounds."""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from aiorun.config import AUTO, Auto
from aiorun.data.budget import Allowance
from aiorun.data.chunk import CHUNK_BYTES, MAX_CHUNK, Chunk, State, join
from aiorun.data.elements import size_of
from aiorun.data.places import ANYWHERE, LOOP, TIME_SLICE, Journey, drive, move_to
from aiorun.data.run import Context
from aiorun.data.signal import Signal
from aiorun.data.stages.base import Cardinality, Node, Stage
from aiorun.data.stages.iterated import Iterated, IteratedStage
from aiorun.errors import FailedPreconditionError

_AUTO_BYTES = 16 << 20  # an automatic buffer stops growing at this size


class Slot:
    """A place in the buffer, for what comes of one chunk of input."""

    __slots__ = ("chunks", "count", "nbytes")

    def __init__(self, count: int) -> None:
        self.count = count
        self.chunks: list[Chunk] | None = None
        self.nbytes = 0


class ReadAhead(Stage):
    """The buffer between a stage's own tasks and its consumer.

    The two sides may be on different threads. Each counter has one writer, so there is no lock.
    """

    def __init__(self, node: Node, context: Context, state: State, allowed: bool) -> None:
        super().__init__(node, context, state)
        self.started = False
        self.slots: deque[Slot] = deque()
        self.room = Signal()
        self.exhausted = False  # no more slots will be added
        self.waiting = False  # the consumer is waiting for the first slot
        self.ahead = False  # its tasks do the work, and not its consumer's pull
        # If the user has `allowed` reading ahead, effects above need not wait for the consumer.
        self._guesses = () if allowed else (*context.guesses, weakref.ref(self))
        self._filled = Signal()
        self._broken: Exception | None = None
        self._added = self._removed = 0
        self._bytes_added = self._bytes_removed = 0

    def upstream(self) -> Context:
        """Return the context for an input that this stage may read ahead."""
        return replace(self.context, keeps=True, ahead=True, guesses=self._guesses)

    def begin(self) -> None:
        """Start the first task. This runs on the loop."""
        raise NotImplementedError

    def handful(self, need: int) -> int:
        """Return how many elements to hand over at once, at most."""
        return MAX_CHUNK

    def starved(self) -> None:
        """Take note that the consumer has found the buffer empty."""

    def emptied(self) -> None:
        """React to the buffer being both exhausted and empty."""
        self.end()

    async def start(self) -> None:
        await move_to(LOOP)
        if not self.started:
            self.started = True
            self._allowance = Allowance(self.context.run)
            self.context.scope.on_close(self._release)
        self.ahead = True
        self.begin()

    async def _release(self) -> None:
        self._allowance.release()
        self.slots.clear()
        self.meter.buffered_bytes = 0

    def spawn(self, work: Callable[[], Journey[None]]) -> None:
        self.context.scope.spawn(self._supervise, work)

    async def _supervise(self, work: Callable[[], Journey[None]]) -> None:
        self.context.run.guesses.set(self._guesses)
        try:
            await drive(work)
        except Exception as error:
            self._broken = error
        except asyncio.CancelledError:
            self._broken = FailedPreconditionError("the iterator's tasks were cancelled")
            raise
        finally:
            if self._broken is not None:
                self._filled.notify()

    def is_wanted(self) -> bool:
        """Whether whatever it pulls now has been asked for by its own consumer."""
        return not self.ahead or (self.waiting and not self.slots)

    @property
    def buffered(self) -> int:
        return self._added - self._removed

    @property
    def buffered_bytes(self) -> int:
        return self._bytes_added - self._bytes_removed

    def within_budget(self, coming: float = 0) -> bool:
        """Whether `coming` more bytes fit this buffer's share. An empty one always has room."""
        return not self.slots or self.fits(coming)

    def fits(self, coming: float) -> bool:
        return self._allowance.covers(self.buffered_bytes, coming)

    def publish(self, slot: Slot, chunks: list[Chunk], nbytes: int) -> None:
        """Fill `slot`, which the caller has put in `slots`, or is about to."""
        slot.nbytes = nbytes
        self._added += slot.count
        self._bytes_added += nbytes
        self._declare()
        slot.chunks = chunks

    def _declare(self) -> None:
        self.meter.buffered_bytes = nbytes = self._bytes_added - self._bytes_removed
        self._allowance.declare(nbytes)

    def announce(self) -> None:
        if self.waiting and self._has_news():
            self._filled.notify()

    def _has_news(self) -> bool:
        exhausted = self.exhausted  # read first: the last slot is added before this is set
        if self.slots and self.slots[0].chunks is not None:
            return True
        return self._broken is not None or (exhausted and not self.slots)

    async def produce(self, need: int) -> None:
        if not self.started:
            await self.start()
        if not self._has_news():
            await move_to(LOOP)
            self.starved()
            self.waiting = True
            self.context.run.demand.notify()
            try:
                await self._filled.until(self._has_news)
            finally:
                self.waiting = False
        if self.slots and self.slots[0].chunks is not None:
            self._hand_over(self.handful(need))
        elif self._broken is not None:
            raise self._broken
        else:
            self.emptied()

    def _hand_over(self, limit: int) -> None:
        slots, values = self.slots, list[Chunk]()
        count = nbytes = 0
        while slots and (chunks := slots[0].chunks) is not None:
            if count and (count + slots[0].count > limit or nbytes + slots[0].nbytes > CHUNK_BYTES):
                break
            slot = slots.popleft()
            count += slot.count
            nbytes += slot.nbytes
            for chunk in chunks:
                if not chunk.failed:
                    values.append(chunk)
                    continue
                if values:
                    self.emit(join(values))
                    values = []
                self.emit(chunk)
        if values:
            self.emit(join(values))
        self._removed += count
        self._bytes_removed += nbytes
        self._declare()
        self.room.notify()


@dataclass(frozen=True, eq=False, kw_only=True)
class Prefetch(Node):
    """Reads up to `size` elements ahead. One that the optimizer `injected` never runs an effect."""

    size: int | Auto = AUTO
    injected: bool = False
    gathers: bool = False  # it feeds a parallel map, which takes all that is ready

    def describe(self) -> str:
        return "prefetch (added)" if self.injected else f"prefetch({self.size})"

    def identify(self) -> str:
        return ""

    def open(self, context: Context, state: State) -> Stage:
        if not self.size:
            return self.input.start(context, state)
        if self.injected:
            return InjectedPrefetchStage(self, context, state)
        plain = isinstance(self.input, Iterated) and self.input.stateful_object is None
        plain &= not self.input.has_ended(state)
        return (SourcePrefetchStage if plain else PrefetchStage)(self, context, state)

    @property
    def is_noop(self) -> bool:
        return not self.size

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    @property
    def lazy(self) -> bool:
        return not self.size and self.input.lazy

    @property
    def replayable(self) -> bool:
        return self.input.replayable

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        return self.with_input(self.input.reindexed(reorder))


class PrefetchStage(ReadAhead):
    node: Prefetch

    def __init__(self, node: Prefetch, context: Context, state: State) -> None:
        super().__init__(node, context, state, allowed=not node.injected)
        self.size = node.size
        self.turns: asyncio.Semaphore | None = None  # shared by buffers that limit their pulls
        self._input = node.input.start(self.upstream(), state)
        self._depth = 2  # in chunks, if the size is automatic
        self._was_full = False
        self._pull_seconds = TIME_SLICE  # a running mean

    def begin(self) -> None:
        self.spawn(self._feed)

    def handful(self, need: int) -> int:
        # What is handed over makes room, so a large handful would stretch the user's limit.
        return MAX_CHUNK if self.size is AUTO or self.node.gathers else max(need, self.size // 8)

    def starved(self) -> None:
        # Full and then empty: the pace is uneven, and a deeper buffer would smooth it.
        if self._was_full and not self.node.injected:
            self._depth = min(2 * self._depth, MAX_CHUNK)
        self._was_full = False

    def _has_room(self) -> bool:
        if self.size is AUTO:
            deep = len(self.slots) >= 2 and self.buffered_bytes >= _AUTO_BYTES
            # Quick, short chunks may pile up to one full one, or each would cost a hop.
            quick = len(self.slots) * self._pull_seconds < 2 * TIME_SLICE
            slight = quick and self.buffered < MAX_CHUNK and self.buffered_bytes < CHUNK_BYTES
            return (slight or (len(self.slots) < self._depth and not deep)) and self.within_budget()
        return self.buffered < self.size and self.within_budget()

    async def _feed(self) -> None:
        while not self.exhausted:
            if not self._has_room():
                self._was_full = True
                await move_to(LOOP)
                await self.room.until(self._has_room)
            limit = MAX_CHUNK if self.size is AUTO else max(1, self.size - self.buffered)
            start = time.perf_counter()
            if (chunk := await self._pull(limit)) is None:
                self.exhausted = True
            else:
                self._pull_seconds += (time.perf_counter() - start - self._pull_seconds) / 4
                self._store(chunk)
            self.announce()
            await move_to(ANYWHERE)

    def _store(self, chunk: Chunk) -> None:
        slot = Slot(len(chunk.items))
        self.publish(slot, [chunk], size_of(chunk.items))
        self.slots.append(slot)

    async def _pull(self, limit: int) -> Chunk | None:
        if self.turns is None:
            return await self._input.pull(limit)
        await move_to(LOOP)
        async with self.turns:
            chunk = await self._input.pull(limit)
            await move_to(LOOP)
        return chunk


class InjectedPrefetchStage(PrefetchStage):
    """Only passes pulls on, until they have taken long enough for a task to be worth starting."""

    async def produce(self, need: int) -> None:
        if self.started:
            return await super().produce(need)
        start = time.perf_counter()
        if (chunk := await self._input.pull(need=need)) is None:
            return self.end()
        self.emit(chunk)
        waited = self.meter.pull_seconds + time.perf_counter() - start
        if waited > TIME_SLICE and not self.context.run.has_lazy_parts:
            await self.start()


class SourcePrefetchStage(PrefetchStage):
    """Reads an iterator in runs, although any step may wait for ever.

    That delays no element: a consumer that finds the buffer empty takes the run as it stands.
    """

    def __init__(self, node: Prefetch, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        assert isinstance(self._input, IteratedStage)
        self._source = source = self._input
        self._run_length = 1
        self._stored = 0  # of the run in hand
        self._storing = threading.Lock()
        source.hurry = self.is_wanted

    async def _release(self) -> None:
        await super()._release()
        self._source.hurry = None  # a cycle would keep the source's data until a collection

    async def _pull(self, limit: int) -> Chunk | None:
        return await self._source.pull(limit, min(limit, self._run_length))

    def starved(self) -> None:
        super().starved()
        self.waiting = True  # first, so that the source sees it after any element that this misses
        with self._storing:
            if (run := self._source.in_hand) is not None:
                self._store_rest(run)

    def _store(self, chunk: Chunk) -> None:
        with self._storing:
            self._store_rest(chunk)
            self._source.in_hand, self._stored = None, 0
        fitting = CHUNK_BYTES * len(chunk.items) // (size_of(chunk.items) or 1)
        self._run_length = max(1, min(2 * self._run_length, fitting, MAX_CHUNK))

    def _store_rest(self, run: Chunk) -> None:
        if (rest := run.part(self._stored, len(run.items))).items:
            self._stored += len(rest.items)
            super()._store(rest)
