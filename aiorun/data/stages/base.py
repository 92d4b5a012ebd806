"""What every stage shares. docs/architecture.md shows how to add one."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, TypeGuard

from aiorun import tracing
from aiorun.data.chunk import MAX_CHUNK, Chunk, Failure, Position, State, failed
from aiorun.data.columns import Columns, is_model
from aiorun.data.places import ANYWHERE, move_to
from aiorun.data.places import check_own as check_own
from aiorun.data.randomness import Seed
from aiorun.data.run import Context
from aiorun.errors import (
    DataLossError,
    FailedPreconditionError,
    add_note,
    contain,
    is_fatal,
    user_line,
)
from aiorun.graph.purity import all_immutable

_MOST_NOTES = 16  # one exception object may be raised for element after element

Cardinality = int | float | None  # a count, `math.inf`, or unknown


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """One step of a pipeline's description.

    `depth` counts the steps, as written, since the source or the last step with several inputs.
    It names the step's entry in a saved state, so rewrites must keep it.
    """

    inputs: tuple["Node", ...] = ()
    depth: int = 0
    line: str = field(default_factory=user_line)
    seed: Seed | None = None

    # Whether its entry in a state holds its inputs' states, which otherwise lie beside it.
    nests_states: ClassVar[bool] = False
    # Whether a drained pass gives other elements, and not just fewer.
    changed_by_drain: ClassVar[bool] = False

    @property
    def input(self) -> "Node":
        return self.inputs[0]

    def describe(self) -> str:
        """Return the step as a user would write it, with the arguments that affect results."""
        raise NotImplementedError

    def identify(self) -> str:
        """Return what a saved state must match. Unlike `describe`, this may be slow."""
        return self.describe()

    def contents(self) -> Any:
        """Return the data, functions and paths that decide its elements, beyond `identify`.

        A cache on disk goes stale when they change. This may be slow.
        """

    def open(self, context: Context, state: State) -> "Stage":
        raise NotImplementedError

    def start(self, context: Context, state: State) -> "Stage":
        """Return a stage that goes on from `state`. It does no work until it is pulled."""
        if self.has_ended(state):
            self.load_objects(state["objects"])
            return Ended(self, context, state)
        return self.open(context, state)

    def has_ended(self, state: State) -> bool:
        return bool(state.get("ended", -1) >= self.depth)

    def accepts(self, saved: Any) -> bool:
        """Whether this step can go on from `saved`, its entry in a state that may be forged."""
        return True

    def fits(self, state: Any) -> bool:
        """Whether the pipeline that ends here can start from `state`."""
        if type(state) is not dict or not is_count(state.get("ended", 0)):
            return False
        if self.has_ended(state):
            return is_list(state.get("objects"), len(self.stateful_objects))
        if self.depth in state and not self.accepts(state[self.depth]):
            return False
        return self.nests_states or all(node.fits(state) for node in self.inputs)

    def cardinality(self) -> Cardinality:
        return None

    @property
    def lazy(self) -> bool:
        """Whether a pull must wait until it is asked for: it has effects, or may see later ones."""
        return any(node.lazy for node in self.inputs)

    @property
    def replayable(self) -> bool:
        """Whether going back to an earlier state gives the same elements, and costs only time."""
        return False

    @property
    def instant(self) -> bool:
        """Whether it only picks elements out of memory, which is quick enough for the loop."""
        return False

    @property
    def is_noop(self) -> bool:
        return False

    @property
    def one_shot(self) -> bool:
        """Whether a second pass would find a source used up."""
        return any(node.one_shot for node in self.inputs)

    @property
    def unsaveable(self) -> str | None:
        """Why this step's position can never be saved, and the cure."""
        return None

    @property
    def stateful_object(self) -> Any:
        """The user's object here, if it has `state_dict` and `load_state_dict`."""
        return None

    @cached_property
    def stateful_objects(self) -> tuple[Any, ...]:
        own = () if self.stateful_object is None else (self.stateful_object,)
        return sum([node.stateful_objects for node in self.inputs], ()) + own

    def save_objects(self) -> list[Any]:
        return [copy.deepcopy(each.state_dict()) for each in self.stateful_objects]

    def load_objects(self, saved: list[Any]) -> None:
        for each, state in zip(self.stateful_objects, saved, strict=True):
            load_object(each, state)

    def bound(self) -> "Node":
        """Return this step with its functions examined, and their captures fixed, as of now."""
        return self

    def for_one_pass(self) -> "Node":
        """Return this step with its own view of the files, to be taken when first needed."""
        return self

    def share(self, count: int, index: int) -> "Node | None":
        """Return one of `count` shares of this source, if it can avoid reading the others."""
        return None

    @property
    def is_share(self) -> bool:
        """Whether `share` made it, so that its elements are not every `count`-th."""
        return False

    def reindexed(self, reorder: Callable[["Node"], "Node"]) -> "Node | None":
        """Return this pipeline with `reorder` applied to its source, if that has random access."""
        return None

    def with_input(self, node: "Node | None") -> "Node | None":
        return node and replace(self, inputs=(node,))

    def walk(self) -> list["Node"]:
        """Return the pipeline's steps, sources first."""
        found, waiting = [], [self]
        while waiting:
            found.append(node := waiting.pop())
            waiting += node.inputs
        return found[::-1]

    def rewritten(self, rewrite: Callable[["Node"], "Node"]) -> "Node":
        """Apply `rewrite` to each step, sources first. Unchanged parts keep their identity."""
        if not self.inputs:
            return rewrite(self)
        inputs = tuple([node.rewritten(rewrite) for node in self.inputs])
        return rewrite(self if inputs == self.inputs else replace(self, inputs=inputs))

    def failure(self, error: BaseException, position: int) -> Failure:
        """Return `error`, noted as this step's at that element."""
        return Failure(noted(error, self.describe(), position, self.line))

    def cannot_save(self, why: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"cannot save {self.describe()}, built at {self.line}: {why}"
        )


class Stage:
    """A running step. A subclass writes `produce`; the stage below calls `pull`, or its parts."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        self.node = node
        self.context = context
        self.meter = context.meter(node)
        self.ended = False
        self.taken = 0  # items handed out, failures included
        self._ready: deque[Chunk] = deque()
        self._used = 0  # how much of the first ready chunk has been taken
        self._mark: Callable[[int], State] = lambda _: state
        self._count = 0

    async def produce(self, need: int) -> None:
        """Do a few milliseconds of work at most, and `emit` what comes of it or call `end`.

        The caller is sure to want `need` elements before any other user code runs.
        """
        raise NotImplementedError

    def emit(self, chunk: Chunk) -> None:
        if chunk.items:
            self._ready.append(chunk)

    def fail(self, error: BaseException, position: Position) -> None:
        """Emit an error of this stage's own."""
        self.meter.errors += 1
        self.emit(failed(self.node.failure(error, self.taken + self.queued()), position))

    def end(self) -> None:
        self.ended = True

    @property
    def available(self) -> int:
        """How many items `take` can give now."""
        return len(self._ready[0].items) - self._used if self._ready else 0

    def queued(self) -> int:
        return sum([len(chunk.items) for chunk in self._ready]) - self._used

    @property
    def failing(self) -> bool:
        """Whether the next available item is a failure."""
        return self._ready[0].failed

    def peek(self) -> Any:
        return self._ready[0].items[self._used]

    def upcoming(self, limit: int) -> Sequence[Any]:
        """Return the items that `take(limit)` would."""
        return self._ready[0].items[self._used : self._used + limit]

    async def fill(self, need: int = 1) -> bool:
        """Make something available, or return False at the end."""
        if self.context.run.draining and self.stops_at_drain():
            return False
        while not self._ready:
            if self.ended:
                if not self.context.draining:  # a drained pipeline can be resumed
                    self._mark_end()
                self.meter.pulled_until = time.perf_counter()  # the last chunk has been used now
                return False
            meter = self.meter
            meter.pulling_since = start = time.perf_counter()
            try:
                await self.produce(need)
            finally:
                meter.pulling_since, meter.pulled_until = None, time.perf_counter()
                meter.pull_seconds += (seconds := meter.pulled_until - start)
            if tracing.detailed:
                self.context.run.tracer.pulled(self.node, time.monotonic() - seconds, self.queued())
            if not self._ready:
                await move_to(ANYWHERE)
        return True

    def stops_at_drain(self) -> bool:
        """Whether what it has ready can be left unread, since a restore would make it again."""
        return self.context.draining and self.context.run.can_replay(self.node)

    def _mark_end(self) -> None:
        state: State = {"ended": self.node.depth, "objects": self.node.save_objects()}
        self._mark = lambda _: state

    def take(self, limit: int = MAX_CHUNK) -> Chunk:
        """Return up to `limit` available items."""
        chunk, start = self._ready[0], self._used
        if chunk.failed and is_fatal(error := chunk.items[0].error):
            raise error  # which ends the pass, with this element still to come after a restore
        length = len(chunk.items)
        if start + limit < length:
            self._used += limit
        else:
            self._ready.popleft()
            self._used = 0
        if start or limit < length:
            chunk = chunk.part(start, start + limit)
            length = len(chunk.items)
        self.taken += length
        self.meter.elements += length
        self._mark, self._count = chunk.mark, chunk.offset + length
        return chunk

    async def pull(self, limit: int = MAX_CHUNK, need: int = 1) -> Chunk | None:
        """Return up to `limit` items, without waiting for more than the first, or None."""
        at_hand = self._ready and not self.context.run.draining
        return self.take(limit) if at_hand or await self.fill(need) else None

    def put_back(self, chunk: Chunk, used: int) -> None:
        """Return all but the first `used` (at least 1) items of the chunk that was just taken."""
        if spare := len(chunk.items) - used:
            if self._used:
                self._used -= spare
            else:
                self._ready.appendleft(chunk)
                self._used = used
            self.taken -= spare
            self.meter.elements -= spare
            self._count -= spare

    @property
    def position(self) -> Position:
        """Where the pipeline stands after what has been taken."""
        return partial(self._mark, self._count)


class Ended(Stage):
    async def produce(self, need: int) -> None:
        self.end()


class Source(Stage):
    """A stage with no input. Draining the iterator ends it."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        late = self.meter.elements > 0 if context.inner else context.run.opened
        # As under `repeat`: the consumer may yet change these elements, which it has had before.
        self._may_be_lent = late and any(each.instant for each in node.walk())

    def stops_at_drain(self) -> bool:
        return self.context.draining

    async def fill(self, need: int = 1) -> bool:
        if not await Stage.fill(self, need):
            return False
        if self._may_be_lent and _can_change(self._ready[0].items):
            self._may_be_lent = False
            await self.context.run.asked()
        return True


def _can_change(items: Sequence[Any]) -> bool:
    if type(items) is Columns:
        return items.borrowed
    return type(items) is not range and not all_immutable(items)


def noted(error: BaseException, label: str, position: int, line: str) -> Exception:
    """Return what the consumer should see for `error`, with a note of where it arose."""
    contained = contain(error)
    if len(getattr(contained, "__notes__", ())) < _MOST_NOTES:
        add_note(contained, f"in {label}, at element {position}; built at {line}")
    return contained


def if_stateful(candidate: Any) -> Any:
    """Return `candidate` if it follows PyTorch's protocol for saving state, and otherwise None."""
    follows = hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")
    if not follows or isinstance(candidate, type) or getattr(candidate, "_refuses_to_save", False):
        return None
    return None if is_model(candidate) else candidate  # weights are not a position in the data


def load_object(target: Any, saved: Any) -> None:
    try:
        target.load_state_dict(copy.deepcopy(saved))
    except Exception as error:
        raise DataLossError(
            f"{type(target).__name__} refused its saved state: {error!r}"
        ) from error


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def is_list(value: Any, length: int | None = None) -> TypeGuard[list[Any]]:
    return type(value) is list and length in (None, len(value))


def is_tuple(value: Any, length: int) -> bool:
    return type(value) is tuple and len(value) == length


def count_of(size: Cardinality, transform: Callable[[int], int]) -> Cardinality:
    """Apply `transform` to a finite size. An endless or unknown one stays so."""
    return size if size is None or size == math.inf else transform(int(size))
