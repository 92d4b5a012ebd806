"""An iterator's saved state: what it holds, and whether it belongs to a pipeline."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from aiorun.data.chunk import State
from aiorun.data.stages.base import Node
from aiorun.errors import DataLossError, InvalidArgumentError, add_note


@dataclass(frozen=True)
class Checkpoint:
    epoch: int
    seeds: list[int]  # those that the user left to chance
    objects: list[Any]  # the states of the user's objects when the pass began
    state: State = field(default_factory=dict)
    pending: list[Any] = field(default_factory=list)  # made by ordered steps, but not delivered

    def encode(self, node: Node) -> bytes:
        from aiorun.data import codec

        try:
            return codec.encode({"steps": _identity(node), **vars(self)})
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
        for saved, here in itertools.zip_longest(fields.pop("steps"), _identity(node)):
            if saved != here:
                raise InvalidArgumentError(
                    f"this state was saved from a different pipeline: it has {saved or 'nothing'} "
                    f"where this one has {here or 'nothing'}"
                )
        checkpoint = Checkpoint(**fields)
        counts = (len(checkpoint.seeds), len(checkpoint.objects))
        if counts != (len(unseeded_values(node)), len(node.stateful_objects)):
            raise DataLossError("the saved state does not fit the pipeline's seeds and objects")
        return checkpoint


def _identity(node: Node) -> list[str]:
    return [
        line for each in node.walk() if not each.is_noop for line in each.identify().splitlines()
    ]


def check_saveable(node: Node) -> None:
    for each in node.walk():
        if each.unsaveable:
            raise each.cannot_save(each.unsaveable)


def unseeded_values(node: Node) -> list[int]:
    return [each.seed.value for each in node.walk() if each.seed and not each.seed.given]


def reseeded(node: Node, values: list[int]) -> Node:
    """Return `node` with the seeds that another copy of it drew."""
    remaining = iter(values)

    def reseed(each: Node) -> Node:
        if each.seed is None or each.seed.given:
            return each
        return replace(each, seed=replace(each.seed, value=next(remaining)))

    return node.rewritten(reseed)
