"""Makes the steps that reorder a dataset or keep part of it, and refuses parts that overlap."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from aiorun.arguments import check_count, check_positive
from aiorun.data.building import nodes_of, then
from aiorun.data.randomness import Seed
from aiorun.data.stages.base import Node
from aiorun.data.stages.batch import Batch
from aiorun.data.stages.cache import Cache
from aiorun.data.stages.combine import Zip
from aiorun.data.stages.counting import Enumerate, Sample, Slice
from aiorun.data.stages.indexed import Permuted, RandomAccess, sliced
from aiorun.data.stages.map import Map
from aiorun.data.stages.recover import IgnoreErrors, OnError
from aiorun.data.stages.shuffle import Shuffle
from aiorun.errors import InvalidArgumentError


def shuffled(node: Node, buffer_size: int | None, seed: Seed) -> Node:
    if buffer_size is not None:
        return then(node, Shuffle, size=check_count("buffer_size", buffer_size), seed=seed)
    if permuted := _permuted(node, seed, "shuffle"):
        return permuted
    if isinstance(node, Cache) and node.in_memory:
        return then(node, Shuffle, size=math.inf, seed=seed)
    raise InvalidArgumentError(
        f"shuffle() with no buffer needs random access, which {node.describe()} does not give: "
        "shuffle right after the source, or write shuffle(buffer_size) or cache().shuffle()"
    )


def _permuted(node: Node, seed: Seed, purpose: str) -> Node | None:
    def permute(source: Node) -> Node:
        assert isinstance(source, RandomAccess)
        return Permuted(inputs=(source,), seed=seed, purpose=purpose)

    if permuted := node.reindexed(permute):
        return permuted
    # Leaving out failed elements ends random access, but the rest can still be put in any order.
    if isinstance(node, OnError | IgnoreErrors) or (isinstance(node, Map) and node.one_to_one):
        return node.with_input(_permuted(node.input, seed, purpose))
    return None


def cut(node: Node, label: str, start: int = 0, stop: int | None = None, step: int = 1) -> Node:
    """Return the elements `[start:stop:step]`."""
    part = Slice(
        inputs=(node,), depth=node.depth + 1, start_at=start, stop=stop, step=step, label=label
    )
    return part if part.is_noop else _cut_at_source(node, part.choose, label) or part


def _cut_at_source(node: Node, choose: Callable[[range], range], label: str) -> Node | None:
    """Choose among indices, so that what is dropped is never read."""
    if isinstance(node, RandomAccess) or (isinstance(node, Map) and node.is_lookup):
        return node.reindexed(lambda source: sliced(source, choose, label))
    return None


def skipped(node: Node, count: int) -> Node:
    if count and _find(node, _reshuffles):
        raise InvalidArgumentError(
            "after a shuffle, skip() drops other elements on each pass, so parts made with take() "
            "and skip() would overlap: use split(), or shuffle afterwards"
        )
    return cut(node, f"skip({count})", start=count)


def sharded(node: Node, count: int, index: int, even: bool) -> Node:
    count, index = check_count("count", count), check_count("index", index, 0)
    if index >= count:
        raise InvalidArgumentError(f"index must be from 0 to {count - 1}, not {index}")
    if count > 1 and (culprit := _find(node, _differs_between_processes)):
        raise InvalidArgumentError(
            f"{culprit.describe()} gives each process its own order, so shards would overlap: "
            "shard before it, or give it a seed and keep its order"
        )
    label = f"shard({count}, {index}{', even=True' if even else ''})"
    if not even:
        return node.share(count, index) or cut(node, label, start=index, step=count)
    chosen = _cut_at_source(node, lambda all: all[index : len(all) // count * count : count], label)
    return chosen or then(
        node, Batch, size=count, collate=itemgetter(index), drop_remainder=True, label=label
    )


def zipped(datasets: tuple[Any, ...], named: dict[str, Any]) -> Node:
    only = datasets[0] if len(datasets) == 1 else None
    if isinstance(only, dict):
        datasets, named = (), only | named
    elif isinstance(only, tuple | list):
        datasets = tuple(only)
    if bool(datasets) == bool(named):
        raise InvalidArgumentError("zip takes datasets either by position or by name")
    inputs = nodes_of(datasets or named.values())
    _check_aligned(inputs)
    return Zip(inputs=inputs, shape=dict.fromkeys(named) or (None,) * len(datasets))


def _check_aligned(inputs: tuple[Node, ...]) -> None:
    """Refuse shards that would pair elements that do not belong together."""
    shards = {
        _find(node, lambda each: each.is_share or each.describe().startswith("shard("))
        for node in inputs
    } - {None}
    if len(shards) > 1 and (culprit := next((s for s in shards if s and s.is_share), None)):
        raise InvalidArgumentError(
            f"{culprit.describe()} is dealt out by files and bytes, so it would not line up with "
            "another shard: zip first, and then shard"
        )


def split(node: Node, fractions: Sequence[float], seed: int | None) -> list[Node]:
    shares = [check_positive("a fraction", each) for each in fractions]
    if not math.isclose(sum(shares), 1):
        raise InvalidArgumentError(f"fractions must add up to 1, not {sum(shares):g}")
    if culprit := _find(node, _reshuffles) or _find(node, _differs_between_processes):
        raise InvalidArgumentError(
            f"{culprit.describe()} changes the order from pass to pass, so the parts would "
            "overlap: split first"
        )
    if node.one_shot:
        raise InvalidArgumentError(
            "each part reads the whole input, but an iterator is used up once"
        )
    edges = list(itertools.pairwise([0.0, *itertools.accumulate(shares[:-1]), 1.0]))
    fixed = Seed.of(seed or 0, reshuffle=False)
    ordered = node if seed is None else _permuted(node, fixed, "split")

    def part(low: float, high: float) -> Node:
        def choose(all: range) -> range:
            return all[round(low * len(all)) : round(high * len(all))]

        label = f"split({low:g} to {high:g})"
        exact = ordered and ordered.reindexed(lambda source: sliced(source, choose, label))
        return exact or then(node, Sample, low=low, high=high, seed=replace(fixed))

    return [part(low, high) for low, high in edges]


def _find(node: Node, test: Callable[[Node], bool]) -> Node | None:
    return next(filter(test, node.walk()), None)


def _is_random_order(node: Node) -> bool:
    return node.seed is not None and not isinstance(node, Enumerate)


def _reshuffles(node: Node) -> bool:
    return _is_random_order(node) and node.seed is not None and node.seed.reshuffle


def _differs_between_processes(node: Node) -> bool:
    if isinstance(node, Map):
        return not node.ordered
    return _is_random_order(node) and node.seed is not None and not node.seed.given
