"""Makes the steps behind `Dataset`'s methods, and refuses bad arguments."""

import bisect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from aiorun.arguments import check_callable, check_choice, check_count, check_positive
from aiorun.config import AUTO, DEVICES, Auto, Device, Effect
from aiorun.data import sources
from aiorun.data.pipeline import Pipeline
from aiorun.data.randomness import Seed
from aiorun.data.stages.base import Node
from aiorun.data.stages.batch import Batch
from aiorun.data.stages.cache import Cache
from aiorun.data.stages.combine import Mix
from aiorun.data.stages.counting import Enumerate, TakeWhile
from aiorun.data.stages.flatten import FlatMap
from aiorun.data.stages.groups import Group, Unique, Window, checked_key, content_key
from aiorun.data.stages.indexed import Items
from aiorun.data.stages.interleave import Interleave
from aiorun.data.stages.map import Map
from aiorun.data.stages.recover import IgnoreErrors, OnError
from aiorun.data.stages.scan import Scan
from aiorun.data.stages.sequence import Concatenate, Repeat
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
    if isinstance(fn, Op) and on != "auto" and on != fn.on and fn.policy:
        fn_on = f"@op(on={on!r})"
        raise InvalidArgumentError(
            f"{fn.name} has limits or retries, so write {fn_on} on it instead"
        )
    watched = on_error is not None
    step = Step.of(fn, kind, verb, node.depth + 1, declared, check=check, watched=watched)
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
    return then(node, OnError, handler=on_error, origin=step.origin)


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
    given = batch_sizes if isinstance(batch_sizes, Iterable) else [batch_sizes] * (len(limits) + 1)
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


def windowed(node: Node, size: int, shift: int | None, stride: int, drop_remainder: bool) -> Node:
    size, stride = check_count("size", size), check_count("stride", stride)
    shift = size if shift is None else check_count("shift", shift)
    return then(node, Window, size=size, shift=shift, stride=stride, drop_remainder=drop_remainder)


def scanned(node: Node, fn: Any, initial: Any) -> Node:
    step = Step.of(fn, "fold", "scan", node.depth + 1, Effect.ORDERED)
    return then(node, Scan, step=step, initial=initial)


def taken_while(node: Node, fn: Any) -> Node:
    return then(mapped(node, fn, "pair", "test", check=bool), TakeWhile)


def deduplicated(node: Node, key: Callable[[Any], Any] | None) -> Node:
    if key is None:
        return then(own_map(node, content_key, "key", "pair"), Unique)
    return then(mapped(node, key, "pair", "key", check=content_key), Unique)


def repeated(node: Node, count: int | None) -> Node:
    count = None if count is None or count == -1 else check_count("count", count, 0)
    if node.one_shot and count not in (0, 1):
        raise InvalidArgumentError(
            "an iterator is used up after one pass, so it cannot be repeated: "
            "use Dataset.from_generator(fn), or cache() first"
        )
    return then(node, Repeat, count=count)


def concatenated(datasets: Iterable[Any]) -> Node:
    parts = [n.inputs if isinstance(n, Concatenate) else (n,) for n in nodes_of(datasets)]
    return Concatenate(inputs=tuple(itertools.chain(*parts)))


def mixed(
    datasets: Iterable[Any], weights: Sequence[float] | None, seed: int | None, stop_on_empty: bool
) -> Node:
    inputs = nodes_of(datasets)
    given = [1] * len(inputs) if weights is None else weights
    shares = tuple(float(each and check_positive("a weight", each)) for each in given)
    if len(shares) != len(inputs) or not 0 < sum(shares) < math.inf:
        raise InvalidArgumentError(
            f"mix needs a finite weight for each of {len(inputs)} datasets, not all 0: {shares}"
        )
    return Mix(inputs=inputs, weights=shares, seed=Seed.of(seed), stop_on_empty=stop_on_empty)


def nodes_of(datasets: Iterable[Any]) -> tuple[Node, ...]:
    if isinstance(datasets, Pipeline):
        raise TypeError("pass the datasets in a list: [first, second]")
    for each in (datasets := list(datasets)):
        if not isinstance(each, Pipeline):
            raise TypeError(
                f"expected a Dataset, not {type(each).__name__}: Dataset.from_iterable makes one"
            )
    return tuple(each.node for each in datasets)


def cached(node: Node, path: str | os.PathLike[str] | None, key: str | None) -> Node:
    if path is None:
        if key is not None:
            raise InvalidArgumentError("key= is for a cache on disk: give a path too")
        return then(node, Cache)
    from aiorun.data.cache_file import CacheFile

    return then(node, Cache, store=CacheFile(path, key))


def ignoring(node: Node, given: tuple[Any, ...], limit: int | None) -> Node:
    types = sum([each if isinstance(each, tuple) else (each,) for each in given], ())
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
        raise TypeError(f"ignore_errors takes exception classes, such as ValueError: {types}")
    limit = None if limit is None else check_count("limit", limit, 0)
    return then(node, IgnoreErrors, types=types or (Exception,), limit=limit)
