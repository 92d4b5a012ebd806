"""An iterator's saved state: what it holds, and whether it belongs to a pipeline."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from aiorun.data.chunk import Failure, State
from aiorun.data.stages.base import Node, is_count, is_list
from aiorun.data.stages.map import Map
from aiorun.errors import DataLossError, InvalidArgumentError, add_note


@dataclass(frozen=True)
class Checkpoint:
    """docs/state-format.md gives the stored layout, which later releases must go on reading."""

    epoch: int
    seeds: list[int]  # those that the user left to chance
    objects: list[Any]  # the states of the user's objects when the pass began
    state: State = field(default_factory=dict)
    pending: list[Any] = field(default_factory=list)  # made by ordered steps, but not delivered

    @staticmethod
    def begin(node: Node, epoch: int | None, saved: "Checkpoint | None") -> "Checkpoint":
        """Return where a pass starts, and count it, unless the user named its epoch."""
        counters = [each.seed.epochs for each in node.walk() if each.seed]
        if saved is None:
            upcoming = max([counter.next for counter in counters], default=0)
            first = upcoming if epoch is None else int(epoch)
            saved = Checkpoint(first, unseeded_values(node), node.save_objects())
        if epoch is None:
            for counter in counters:
                counter.next = saved.epoch + 1
        return saved

    def encode(self, node: Node) -> bytes:
        from aiorun.data import codec

        try:
            return codec.encode({"steps": identity(node), **vars(self)})
        except TypeError as error:
            add_note(
                error,
                "Saving stores the buffered elements that cannot be computed again. Make them "
                "plain data, or declare the functions that make them pure=True.",
            )
            raise

    @staticmethod
    def decode(data: bytes, node: Node) -> "Checkpoint":
        from aiorun.data import codec

        fields = codec.decode(data)
        kinds = {"steps": list, "epoch": int, "seeds": list, "objects": list}
        kinds |= {"state": dict, "pending": list}
        if type(fields) is not dict or {key: type(part) for key, part in fields.items()} != kinds:
            raise DataLossError("this data is not an iterator's saved state")
        as_of_now = node.rewritten(lambda each: each.for_one_pass())
        _check_steps(fields.pop("steps"), identity(as_of_now))
        checkpoint = Checkpoint(**fields)
        if not checkpoint._fits(as_of_now):
            raise DataLossError("the saved state is not a position that this pipeline can be in")
        return checkpoint

    def _fits(self, node: Node) -> bool:
        return (
            is_count(self.epoch)
            and are_seeds_of(node, self.seeds)
            and len(self.objects) == len(node.stateful_objects)
            and Failure not in map(type, self.pending)
            and node.fits(self.state)
        )


def identity(node: Node) -> list[str]:
    """Return a line for each step as written, with the depth that its state is kept under."""
    lines = []
    for each in node.walk():
        depths = [step.depth for step in each.steps] if isinstance(each, Map) else [each.depth]
        texts = [] if each.is_noop else each.identify().split("\n", len(depths) - 1)
        lines += [f"{depth}: {text}" for depth, text in zip(depths, texts, strict=False) if text]
    return lines


def _check_steps(saved: list[Any], here: list[str]) -> None:
    if not all(type(step) is str for step in saved):
        raise DataLossError("this data is not an iterator's saved state")
    for theirs, ours in itertools.zip_longest(saved, here, fillvalue="nothing"):
        if theirs != ours:
            raise InvalidArgumentError(
                f"this state was saved from a different pipeline: it has {theirs[:500]!r} "
                f"where this one has {ours!r}"
            )


def check_saveable(node: Node) -> None:
    for each in node.walk():
        if each.unsaveable:
            raise each.cannot_save(each.unsaveable)


def unseeded_values(node: Node) -> list[int]:
    return [each.seed.value for each in node.walk() if each.seed and not each.seed.given]


def are_seeds_of(node: Node, values: Any) -> bool:
    expected = is_list(values, len(unseeded_values(node)))
    return expected and all(type(each) is int and 0 <= each < 1 << 64 for each in values)


def reseeded(node: Node, values: list[int]) -> Node:
    """Return `node` with the seeds that another copy of it drew."""
    remaining = iter(values)

    def reseed(each: Node) -> Node:
        if each.seed is None or each.seed.given:
            return each
        return replace(each, seed=replace(each.seed, value=next(remaining)))

    return node.rewritten(reseed)
