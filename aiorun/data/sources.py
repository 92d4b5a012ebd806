"""Makes the first step of a pipeline from what the user has."""

import asyncio
import contextlib
import queue
from collections import deque
from collections.abc import (
    AsyncIterable,
    ItemsView,
    Iterable,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from typing import Any

import numpy as np

from aiorun.config import Effect
from aiorun.data.collate import unstack
from aiorun.data.columns import leaves, map_leaves
from aiorun.data.formats.listing import Listing, Paths
from aiorun.data.pipeline import Pipeline
from aiorun.data.stages.base import Node, if_stateful
from aiorun.data.stages.indexed import Files, Items
from aiorun.data.stages.iterated import Iterated
from aiorun.data.stages.map import Map
from aiorun.data.steps import Step
from aiorun.errors import InvalidArgumentError


def from_iterable(items: Any, owned: bool = False) -> Node:
    if isinstance(items, Pipeline):
        return items.node
    if if_stateful(items) is not None and isinstance(items, Iterable | AsyncIterable):
        return Iterated(source=items, owned=owned)
    if isinstance(items, range):
        return Items(data=items)
    if isinstance(
        items, list | tuple | str | bytes | deque | dict | KeysView | ValuesView | ItemsView
    ):
        return Items(data=list(items))
    if isinstance(items, np.ndarray) or hasattr(items, "__dlpack__"):
        return from_arrays(items)
    if _has_random_access(items):
        step = Step.of(items.__getitem__, "map", "map", 1, Effect.ORDERED)
        return Map(inputs=(Items(data=range(len(items))),), depth=1, steps=(step,), is_lookup=True)
    if isinstance(items, Iterable | AsyncIterable):
        return Iterated(source=items, owned=owned)
    raise TypeError(f"a {type(items).__name__} is not iterable{_hint(items)}")


def _has_random_access(items: Any) -> bool:
    """Whether `items[i]` is its i-th element, as in a PyTorch or Hugging Face dataset."""
    if isinstance(items, Mapping) or not (
        hasattr(items, "__getitem__") and hasattr(items, "__len__")
    ):
        return False
    iterates_otherwise = isinstance(items, Iterable | AsyncIterable)
    return isinstance(items, Sequence) or hasattr(items, "__getitems__") or not iterates_otherwise


def _hint(items: Any) -> str:
    if isinstance(items, queue.Queue | queue.SimpleQueue):
        return ": write iter(queue.get, None), and put None to end it"
    if isinstance(items, asyncio.Queue):
        return ": pass an async generator that yields `await queue.get()`"
    return ": Dataset.from_generator takes a function" if callable(items) else ""


def from_arrays(arrays: Any) -> Node:
    def as_column(leaf: Any) -> Any:
        if isinstance(leaf, np.memmap):
            return np.asarray(leaf)
        if isinstance(leaf, list):
            return _as_numbers(leaf)
        if not getattr(leaf, "ndim", 0):
            raise InvalidArgumentError(
                f"from_arrays takes arrays of one axis or more, or tuples and dicts of them, "
                f"not {type(leaf).__name__}"
            )
        return leaf

    columns = map_leaves(as_column, arrays)
    lengths = [len(leaf) for leaf in leaves(columns)]
    if len(set(lengths)) != 1:
        raise InvalidArgumentError(f"from_arrays needs arrays of one length, not {lengths}")
    return Items(data=unstack(columns), name="from_arrays")


def _as_numbers(items: list[Any]) -> Any:
    """Return a list of numbers, or of equal lists of them, as an array. Others stay as they are."""
    if all(isinstance(first, int | float | list) for first in items[:1]):
        with contextlib.suppress(ValueError):  # it is ragged
            if (array := np.asarray(items)).dtype.kind in "biufc":
                return array
    return items


def list_files(patterns: Paths, storage_options: Mapping[str, Any] | None) -> Node:
    listing = Listing.of(patterns, storage_options)
    listing.check_local()
    return Files(listing=listing)
