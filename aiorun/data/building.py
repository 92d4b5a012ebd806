"""Makes the steps behind `Dataset`'s methods, and refuses bad arguments."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from aiorun.arguments import check_callable, check_choice, check_count, check_positive
from aiorun.config import AUTO, DEVICES, Auto, Device, Effect
from aiorun.data import sources
from aiorun.data.randomness import Seed
from aiorun.data.stages.base import Node
from aiorun.data.stages.batch import Batch
from aiorun.data.stages.cache import Cache
from aiorun.data.stages.counting import Enumerate, Sample, Slice, sliced
from aiorun.data.stages.flatten import FlatMap
from aiorun.data.stages.groups import Group, checked_key
from aiorun.data.stages.indexed import Items, Permuted, RandomAccess
from aiorun.data.stages.interleave import Interleave
from aiorun.data.stages.map import Map
from aiorun.data.stages.recover import OnError
from aiorun.data.stages.shuffle import Shuffle
from aiorun.data.steps import Kind, Step
from aiorun.errors import InvalidArgumentError, name_of, user_line
from aiorun.functions.op import Op


def then(node: Node, kind: type[Node], **fields: Any) -> Node:
    """Return a step of that `kind` below `node`."""
    return kind(inputs=(node,), depth=node.depth + 1, **fields)


def mapped(
    node: Node,
    fn: Any,
    kind: Kind,
    verb: str,
    concurrency: int | Auto | None = None,
    pure: bool = False,
    on: Device = "auto",
    ordered: bool = True,
    on_error: Callable[[Any, Exception], Any] | None = None,
    check: Callable[[Any], Any] | None = None,
) -> Node:
    check_choice("on", on, DEVICES)
    if concurrency is not None and concurrency is not AUTO:
        concurrency = check_count("concurrency", concurrency)
    declared = Effect.PURE if pure else Effect.CONCURRENT if concurrency else Effect.ORDERED
    if isinstance(fn, Op) and on != "auto" and on != fn.on and fn.has_policy:
        fn_on = f"@op(on={on!r})"
        raise InvalidArgumentError(
            f"{fn.name} has limits or retries, so write {fn_on} on it instead"
        )
    step = Step.of(fn, kind, verb, node.depth + 1, declared, check=check)
    if isinstance(fn, Op) and on == "auto":
        on = fn.on
    if step.is_async and on not in ("auto", "loop") and not isinstance(fn, Op):
        raise InvalidArgumentError(
            f"{name_of(fn)} is async, so it runs on the loop: drop on={on!r}, or make it a `def`"
        )
    unordered = not ordered and step.declared is not Effect.ORDERED
    if unordered:
        concurrency = concurrency or AUTO
    node = then(node, Map, steps=(step,), concurrency=concurrency, on=on, ordered=not unordered)
    if on_error is None:
        return node
    check_callable("on_error", on_error)
    return then(node, OnError, handler=on_error)


def own_map(node: Node, fn: Callable[[Any], Any], label: str, kind: Kind = "map") -> Node:
    """Map one of our own functions, which is pure whatever the elements are."""
    step = Step(fn, kind, label, user_line(), node.depth + 1, ours=True)
    return then(node, Map, steps=(step,), on="thread")


def random_mapped(node: Node, fn: Any, seed: int | None, **options: Any) -> Node:
    return mapped(then(node, Enumerate, seed=Seed.of(seed)), fn, "random", "random_map", **options)


def flat_mapped(node: Node, fn: Any, verb: str = "flat_map", **options: Any) -> FlatMap:
    pairs = mapped(node, fn, "pair", verb, **options)
    as_node = partial(sources.from_iterable, owned=True)
    return FlatMap(inputs=(pairs,), depth=pairs.depth + 1, as_node=as_node)


def interleaved(
    node: Node, fn: Any, cycle_length: int, block_length: int, concurrency: int | Auto | None
) -> Node:
    cycle_length = check_count("cycle_length", cycle_length)
    if concurrency is AUTO:
        concurrency = cycle_length
    if concurrency is not None and check_count("concurrency", concurrency) > cycle_length:
        raise InvalidArgumentError(
            f"concurrency={concurrency} is more than the {cycle_length} pipelines that are open at "
            "once: raise cycle_length too"
        )
    return then(
        node,
        Interleave,
        each=flat_mapped(Items(data=()), fn, "interleave"),
        cycle_length=cycle_length,
        block_length=check_count("block_length", block_length),
        concurrency=concurrency,
    )


def batched(
    node: Node,
    size: int,
    collate: Callable[[Sequence[Any]], Any],
    drop_remainder: bool,
    timeout: float | None = None,
    verb: str = "batch",
) -> Node:
    size = check_count("size", size)
    if timeout is not None:
        timeout = check_positive("timeout", timeout)
        if drop_remainder:
            raise InvalidArgumentError("timeout= makes short batches: drop drop_remainder=True")
    label = f"{verb}({size}{', drop_remainder=True' if drop_remainder else ''})"
    fields = {"drop_remainder": drop_remainder, "timeout": timeout, "label": label}
    return then(node, Batch, size=size, collate=collate, **fields)


def bucketed(
    node: Node,
    length: Callable[[Any], int],
    boundaries: Sequence[int],
    batch_sizes: int | Sequence[int],
    collate: Callable[[Sequence[Any]], Any],
    drop_remainder: bool,
) -> Node:
    limits = [check_count("a boundary", each) for each in boundaries]
    if limits != sorted(set(limits)):
        raise InvalidArgumentError(f"boundaries must rise, not {limits}")
    given = batch_sizes if isinstance(batch_sizes, Sequence) else [batch_sizes] * (len(limits) + 1)
    sizes = [check_count("a batch size", each) for each in given]
    if len(sizes) != len(limits) + 1:
        raise InvalidArgumentError(
            f"{len(limits)} boundaries make {len(limits) + 1} buckets, so give that many batch "
            f"sizes, not {len(sizes)}"
        )
    pairs = mapped(node, length, "pair", "length", check=partial(bisect.bisect_right, limits))
    label = f"bucket_by_sequence_length({limits}, {sizes}, {drop_remainder})"
    groups = then(
        pairs, Group, size_for=sizes.__getitem__, drop_remainder=drop_remainder, label=label
    )
    return own_map(groups, lambda group: collate(group[1]), "pad")


def grouped(node: Node, key: Callable[[Any], Any], size: int, drop_remainder: bool) -> Node:
    size = check_count("size", size)
    pairs = mapped(node, key, "pair", "key", check=checked_key)
    label = f"group_by_window({size}, {drop_remainder})"
    return then(pairs, Group, size_for=lambda _: size, drop_remainder=drop_remainder, label=label)


def shuffled(node: Node, buffer_size: int | None, seed: Seed) -> Node:
    if buffer_size is not None:
        return then(node, Shuffle, size=check_count("buffer_size", buffer_size), seed=seed)
    if permuted := _permuted(node, seed, "shuffle"):
        return permuted
    if isinstance(node, Cache) and node.in_memory:
        return then(node, Shuffle, size=math.inf, seed=seed)
    raise InvalidArgumentError(
        f"shuffle() with no buffer needs random access, which {node.describe()} does not give: "
        "shuffle right after the source, or write shuffle(buffer_size)"
    )


def _permuted(node: Node, seed: Seed, purpose: str) -> Node | None:
    def permute(source: Node) -> Node:
        assert isinstance(source, RandomAccess)
        return Permuted(inputs=(source,), seed=seed, purpose=purpose)

    return node.reindexed(permute)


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


def aligned(inputs: tuple[Node, ...]) -> tuple[Node, ...]:
    """Return the inputs of a zip, unless their shards would pair elements that do not belong."""
    shards = {
        _find(node, lambda each: each.is_share or each.describe().startswith("shard("))
        for node in inputs
    } - {None}
    if len(shards) > 1 and (culprit := next((s for s in shards if s and s.is_share), None)):
        raise InvalidArgumentError(
            f"{culprit.describe()} is dealt out by files and bytes, so it would not line up with "
            "another shard: zip first, and then shard"
        )
    return inputs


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
