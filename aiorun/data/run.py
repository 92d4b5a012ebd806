"""What the stages of one running iterator share."""

import contextlib
import copy
import math
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from aiorun.data.elements import backup, stored_if_small
from aiorun.data.places import LOOP, OwnThread, move_to
from aiorun.data.scope import Scope
from aiorun.data.signal import Signal
from aiorun.data.tracer import Tracer
from aiorun.runtime import Runtime

if TYPE_CHECKING:
    from aiorun.data.runner import Runner
    from aiorun.data.stages.read_ahead import ReadAhead

# The stages between some point and the consumer that may read ahead without having been told to.
Guesses = tuple["weakref.ref[ReadAhead]", ...]


@dataclass
class Meter:
    """One step's measurements. They carry over when `repeat` opens the step again."""

    elements: int = 0
    errors: int = 0
    pull_seconds: float = 0.0  # spent in this step's pulls, those of its inputs included
    pulling_since: float | None = None
    pulled_until: float = 0.0
    opened: float = field(default_factory=time.perf_counter)
    buffered_bytes: int = 0
    runner: "Runner | None" = None  # a map's


class Run:
    tracer: Tracer  # set before the first stage opens

    def __init__(self, runtime: Runtime, scope: Scope) -> None:
        self.runtime = runtime
        self.scope = scope
        scope.keep_threads()
        self.opened = False  # the first stages have been, so any others come on a later turn
        self.draining = False
        self.on_drain: set[Callable[[], object]] = set()  # called on the loop
        self.guesses = ContextVar[Guesses]("guesses", default=())  # those below the current task
        self.demand = Signal()
        self.spare_threads: list[OwnThread] = []
        self.distrusted = weakref.WeakSet[Any]()  # maps whose proof does not cover their elements
        self.has_lazy_parts = False  # a function has returned a source that runs on demand
        self.one_thread = False  # the consumer is a plain `for` loop
        self.saveable = True  # if not, nothing need be copied for a state
        self.uncopied = 0  # snapshots so far that are read only when saving

    def can_replay(self, node: Any) -> bool:
        """Whether a replayable pipeline still is."""
        return not any(
            each in self.distrusted or (self.draining and each.changed_by_drain)
            for each in node.walk()
        )

    def keeper(self, node: Any) -> Callable[[Any], Any]:
        """Return what keeps `node`'s elements for a state, while later stages change them."""
        if not self.saveable:
            return lambda item: item
        if node.replayable and not any(each.changed_by_drain for each in node.walk()):
            return lambda item: backup(item) if self.distrusted else item
        return backup

    def lend_thread(self) -> OwnThread:
        """Return a thread for one generator. Put it in `spare_threads` once it is idle again."""
        with contextlib.suppress(IndexError):
            return self.spare_threads.pop()
        thread = OwnThread()

        async def end() -> None:
            if thread.used and thread in self.spare_threads:
                await move_to(LOOP)
                await thread.worker.aclose()
            thread.worker.close(wait=False)

        self.scope.on_close(end)
        return thread

    async def asked(self) -> None:
        """Wait until the consumer wants the next element. Every ordered effect comes after this.

        Some effects show only at run time, when a stage below may already be reading ahead.
        """
        if (guesses := self.guesses.get()) and not _all_wanted(guesses):
            await move_to(LOOP)
            await self.demand.until(lambda: _all_wanted(guesses))


def _all_wanted(guesses: Guesses) -> bool:
    return all((stage := ref()) is not None and stage.is_wanted() for ref in guesses)


@dataclass(frozen=True)
class Context:
    """Where in a run a stage is opened."""

    run: Run
    scope: Scope
    epoch: int
    keeps: bool = False  # a stage below holds on to elements while it pulls more
    ahead: bool = False  # a stage below may pull past what has been delivered
    guesses: Guesses = ()
    inner: bool = False  # this pipeline is what `flat_map` or `interleave` made of an element
    given: tuple[int, Any] = (0, None)  # the position and the element, for a `Given` step
    wanted: float = math.inf  # a guess at the most elements that the stages below will take
    meters: dict[object, Meter] = field(default_factory=dict)

    @property
    def draining(self) -> bool:
        return self.run.draining and not self.inner

    def meter(self, node: object) -> Meter:
        return self.meters.get(node) or self.meters.setdefault(node, Meter())

    def keeping(self) -> "Context":
        return self if self.keeps else replace(self, keeps=True)

    def reading_ahead(self) -> "Context":
        return replace(self, keeps=True, ahead=True)

    def snapshot(self, read: Callable[[], Any], now: bool = False) -> Callable[[], Any]:
        """Return a way to get, when saving, what `read` gives now.

        A large state is not copied for each element, unless reading ahead forces that. It is read
        when saving, and is then right only if no element has been cut short.
        """
        if not self.run.saveable:
            return read
        if not (now or self.ahead or self.inner):
            if not self.run.uncopied and (stored := stored_if_small(read)):
                return stored
            self.run.uncopied += 1
            return lambda: copy.deepcopy(read())
        value = copy.deepcopy(read())
        return lambda: value

    def child(self, **changes: Any) -> "Context":
        """Return a context whose scope can be closed before this one's."""
        changes["scope"] = self.scope.child()
        return Context(**vars(self) | changes)  # in half the time of `replace`
