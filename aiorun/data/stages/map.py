"""The step that applies the user's functions to each element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from aiorun.config import Auto, Device, Effect
from aiorun.data.chunk import State
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, if_stateful, is_tuple
from aiorun.data.stages.holding import saved_holding
from aiorun.data.stages.map_coroutines import CoroutineMapStage
from aiorun.data.stages.map_ordered import MapStage
from aiorun.data.stages.map_unordered import UnorderedMapStage
from aiorun.data.steps import Step


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Node):
    """One step as written, or several that the optimizer has fused."""

    steps: tuple[Step, ...]
    concurrency: int | Auto | None = None
    on: Device = "auto"
    ordered: bool = True
    vectorize: bool = False
    packs: bool = False  # a worker process sends its results back stacked
    is_lookup: bool = False  # it turns a random-access source's indices into its elements

    def describe(self) -> str:
        return " + ".join(step.label for step in self.steps)

    def contents(self) -> Any:
        return [step.written or step.fn for step in self.steps]

    def identify(self) -> str:
        suffix = "" if self.ordered else ", unordered"
        return "\n".join(step.label + suffix for step in self.steps)

    def accepts(self, saved: Any) -> bool:
        if self.ordered:
            return True
        held, random = saved_holding(saved), self.steps[0].kind == "random"
        return held is not None and all(is_tuple(each, 2) for each in held.values if random)

    def open(self, context: Context, state: State) -> Stage:
        if not self.ordered:
            return UnorderedMapStage(self, context, state)
        awaits = self.steps[0].is_async and self.overlaps
        return (CoroutineMapStage if awaits else MapStage)(self, context, state)

    @property
    def is_noop(self) -> bool:
        return (
            self.concurrency is None
            and self.on == "auto"
            and all(step.is_identity and step.declared is Effect.ORDERED for step in self.steps)
        )

    @property
    def one_to_one(self) -> bool:
        return all(step.kind != "filter" for step in self.steps)

    @property
    def pure(self) -> bool:
        return all(step.pure for step in self.steps)

    @property
    def may_run_ahead(self) -> bool:
        return all(step.may_run_ahead for step in self.steps)

    @property
    def declared(self) -> bool:
        """Whether the user has allowed its calls to overlap, and so its input to be read ahead."""
        return all(step.declared is not Effect.ORDERED for step in self.steps)

    @property
    def overlaps(self) -> bool:
        if self.concurrency is None:
            return False
        return self.declared or (self.may_run_ahead and not self.input.lazy)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality() if self.one_to_one else None

    @property
    def lazy(self) -> bool:
        return not self.overlaps and (not self.may_run_ahead or self.input.lazy)

    @property
    def replayable(self) -> bool:
        return self.ordered and self.pure and self.may_run_ahead and self.input.replayable

    @property
    def stateful_object(self) -> Any:
        step = self.steps[0]
        return None if step.declared is Effect.PURE else if_stateful(step.written or step.fn)

    def bound(self) -> Node:
        return replace(self, steps=tuple([step.bound() for step in self.steps]))

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node | None:
        return self.with_input(self.input.reindexed(reorder)) if self.one_to_one else None
