"""How large an element is, and how to keep one whose producer may reuse it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from aiorun.data import codec_classes
from aiorun.data.chunk import CHUNK_BYTES, MAX_CHUNK
from aiorun.data.columns import Columns, leaves, rebuild
from aiorun.graph.purity import all_immutable

_DEPTH = 4  # containers nested deeper than this are not looked into
_SAMPLE = 3
_FIXED = (PurePath, Enum)  # not plain data, but nobody changes them
_FIELDS = 64
_SMALL_STATE = 128 << 10  # bytes: copying it costs about as much as a hop to a thread
ATOMS = frozenset({int, float, str, bytes, bool, type(None)})


def size_of(items: Sequence[Any], depth: int = _DEPTH) -> int:
    """Estimate the bytes that `items` hold, from a few of them."""
    if type(items) is Columns:
        return sum(leaf.nbytes for leaf in leaves(items.tree))
    if len(items) == 1:
        return _size_of_one(items[0], depth)
    sample = items[:: len(items) // _SAMPLE + 1]
    return sum([_size_of_one(item, depth) for item in sample]) * len(items) // (len(sample) or 1)


def fitting(items: Sequence[Any]) -> int:
    """Return how many elements like `items` make a chunk."""
    return max(1, min(MAX_CHUNK, CHUNK_BYTES * len(items) // (size_of(items) or 1)))


def _size_of_one(item: Any, depth: int) -> int:
    if type(item) in ATOMS:
        return sys.getsizeof(item)
    if isinstance(nbytes := getattr(item, "nbytes", None), int):
        return nbytes + 128
    if not depth:
        return 64
    if isinstance(item, (list, tuple)):
        parts = item
    elif isinstance(item, dict):
        parts = list(item.values())
    elif hasattr(type(item), "getbands"):  # a Pillow image keeps its pixels out of Python's sight
        return int(4 * item.width * item.height)
    elif slots := getattr(type(item), "__slots__", None):
        parts = [getattr(item, name, None) for name in slots]
    else:
        parts = list(getattr(item, "__dict__", {}).values())
    if isinstance(item, list) or len(parts) > _FIELDS:
        return sys.getsizeof(item) + size_of(parts, depth - 1)
    # A record's fields differ too much in size for a sample to do.
    return sys.getsizeof(item) + sum([_size_of_one(part, depth - 1) for part in parts])


def repeated_objects(sources: list[Sequence[Any]]) -> set[int]:
    """Return the ids of what the lists among `sources` hold twice, unless none of it can change."""
    runs = [  # short, since the loop waits for the GIL during each
        run
        for items in sources
        if type(items) is list
        for start in range(0, len(items), MAX_CHUNK)
        if not ATOMS.issuperset(map(type, run := items[start : start + MAX_CHUNK]))
    ]
    if not runs:
        return set()
    ids = [np.fromiter(map(id, run), np.uintp, len(run)) for run in runs]
    ordered = np.sort(np.concatenate(ids))
    repeated = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    found = (
        [item for item in run if id(item) in repeated and not isinstance(item, _FIXED)]
        for run in runs
    )
    return repeated if repeated and not all(map(all_immutable, found)) else set()


def detach(item: Any, depth: int = _DEPTH, objects: bool = False) -> Any:
    """Return a copy of `item` that no later write to its arrays or containers can change.

    With `objects`, columns and dataclasses are copied too.
    """
    kind: type = type(item)
    if kind in ATOMS or not depth:
        return item
    if kind is np.ndarray:
        return item.copy(order="K") if item.flags.writeable else item
    if kind is dict:
        if ATOMS.issuperset(map(type, item.values())):
            return item.copy()
        return {
            key: value if type(value) in ATOMS else detach(value, depth - 1, objects)
            for key, value in item.items()
        }
    if kind is list or kind is tuple or (isinstance(item, tuple) and hasattr(item, "_make")):
        if ATOMS.issuperset(map(type, item)):
            return item.copy() if kind is list else item
        parts = [detach(part, depth - 1, objects) for part in item]
        return parts if kind is list else rebuild(item, parts)
    if kind is bytearray or kind is set:
        return item.copy()
    if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
        return item.clone()
    if objects and kind is Columns:
        return Columns(detach(item.tree, depth), len(item), item.borrowed)
    if objects and codec_classes.signature_of(kind):
        fields = detach(codec_classes.attributes_of(item), depth, objects)
        return codec_classes.rebuild(kind, list(fields), list(fields.values()))
    return item


def backup(item: Any) -> Any:
    """Return a copy of `item` for a saved state, which is all that will ever see it."""
    return detach(item, _DEPTH + 2, objects=True)  # stages wrap elements in lists and pairs


def stored_if_small(read: Callable[[], Any]) -> Callable[[], Any] | None:
    """Return a way to get what `read` gives now, if that is small and can be saved."""
    from aiorun.data import codec

    with contextlib.suppress(Exception):  # it is for a save to report, should there be one
        if size_of([state := read()]) <= _SMALL_STATE:
            return partial(codec.decode, codec.encode(state))
    return None
