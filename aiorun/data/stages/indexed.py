"""Random-access sources, and the shuffles and slices of them that are computed, not buffered."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from aiorun.data.chunk import MAX_CHUNK, Chunk, State
from aiorun.data.columns import concatenate, pick
from aiorun.data.elements import fitting, repeated_objects
from aiorun.data.formats.listing import Listing
from aiorun.data.places import THREAD, move_to
from aiorun.data.randomness import Seed, permute
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Source, Stage, is_count

Indices = range | np.ndarray

_SAMPLE = 8
_MOST_UNASKED = 512  # elements that are looked through for the next one that comes twice
_LONGEST_FIRST_RUN = 128  # so that the first element comes soon, and a short input in one piece


class RandomAccess(Node):
    """A step that can give any of its elements. In a chain of these, only the last is opened."""

    inputs: tuple["RandomAccess", ...]

    @property
    def length(self) -> int:
        raise NotImplementedError

    def read(self, indices: Indices, epoch: int) -> Sequence[Any]:
        raise NotImplementedError

    @cached_property
    def first_run(self) -> int:
        """How many elements to read before their size is known."""
        return min((part.first_run for part in self.inputs), default=_SAMPLE)

    @cached_property
    def repeats(self) -> set[int]:
        """The ids of the objects that it may give twice, which the consumer may change between."""
        return self.inputs[0].repeats if self.inputs else set()

    @property
    def lazy(self) -> bool:
        return bool(self.repeats)

    def accepts(self, saved: Any) -> bool:
        return is_count(saved)

    def open(self, context: Context, state: State) -> Stage:
        read_ahead = context.ahead and not context.guesses  # as the user has allowed
        return (OnDemand if self.lazy and not read_ahead else Reader)(self, context, state)

    def cardinality(self) -> Cardinality:
        return self.length

    @property
    def replayable(self) -> bool:
        return True

    def reindexed(self, reorder: Callable[[Node], Node]) -> Node:
        return reorder(self)


class Reader(Source):
    node: RandomAccess

    def __init__(self, node: RandomAccess, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._next: int = state.get(node.depth, 0)
        self._size = node.first_run

    async def produce(self, need: int) -> None:
        node, start = self.node, self._next
        if not node.instant:
            await move_to(THREAD)
        if start >= node.length:
            return self.end()
        items = node.read(range(start, min(start + self._size, node.length)), self.context.epoch)
        self._next += len(items)
        self.emit(Chunk(items, lambda count: {node.depth: count}, start))
        if self._next == node.length:
            return self.end()
        self._size = fitting(items)


class OnDemand(Source):
    """Gives an object again only when it is asked for, if the consumer may yet change it."""

    node: RandomAccess

    def __init__(self, node: RandomAccess, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._reader = Reader(node, replace(context, meters={}), state)
        self._given: set[int] = set()  # ids of repeats that may not have reached the consumer

    async def produce(self, need: int) -> None:
        await self.context.run.asked()
        if not await self._reader.fill():
            return self.end()
        count, repeats, given = 0, self.node.repeats, self._given
        if not self.context.keeps:
            given.clear()
        for key in map(id, self._reader.upcoming(need + _MOST_UNASKED)):
            if key in given and count >= need:
                break
            if key in repeats:
                given.add(key)
            count += 1
        self.emit(self._reader.take(count))


@dataclass(frozen=True, eq=False, kw_only=True)
class Items(RandomAccess):
    """A list, a range or columns of arrays."""

    data: Sequence[Any]
    name: str = "from_iterable"

    def describe(self) -> str:
        return repr(self.data) if self.name == "range" else f"{self.name}({self.length} elements)"

    def contents(self) -> Any:
        return self.data

    @property
    def length(self) -> int:
        return len(self.data)

    @property
    def instant(self) -> bool:
        return True

    @cached_property
    def repeats(self) -> set[int]:
        return repeated_objects([self.data])

    @cached_property
    def first_run(self) -> int:
        return min(fitting(self.data[:_SAMPLE]), _LONGEST_FIRST_RUN)

    def read(self, indices: Indices, epoch: int) -> Sequence[Any]:
        return _pick(self.data, indices)


class Positions(Items):
    """More numbers than any input has elements, to be zipped with one."""

    def describe(self) -> str:
        return f"enumerate({self.data[0]})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Counter(Node):
    first: int
    step: int

    def describe(self) -> str:
        return f"counter({self.first}, {self.step})"

    def accepts(self, saved: Any) -> bool:
        return is_count(saved)

    def open(self, context: Context, state: State) -> Stage:
        return CounterStage(self, context, state)

    def cardinality(self) -> Cardinality:
        return math.inf

    @property
    def replayable(self) -> bool:
        return True


class CounterStage(Source):
    node: Counter

    def __init__(self, node: Counter, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._next: int = state.get(0, 0)

    async def produce(self, need: int) -> None:
        first, step = self.node.first + self._next * self.node.step, self.node.step
        items = range(first, first + MAX_CHUNK * step, step)
        self.emit(Chunk(items, lambda count: {0: count}, self._next))
        self._next += MAX_CHUNK


@dataclass(frozen=True, eq=False, kw_only=True)
class Files(RandomAccess):
    listing: Listing

    def describe(self) -> str:
        return f"list_files({self.listing})"

    def contents(self) -> Any:
        if any("://" in pattern for pattern in self.listing.patterns):
            return [(file.name, file.size, file.version) for file in self.listing.anew().files]
        return [Path(path) for path in self.listing.paths]

    def identify(self) -> str:
        # Names alone, so that a job can resume after its folder has moved.
        names = b"/".join(os.fsencode(os.path.basename(path)) for path in self.listing.paths)
        return f"list_files({self.length} files, names {hashlib.sha256(names).hexdigest()[:8]})"

    @property
    def length(self) -> int:
        return len(self.listing.paths)

    def read(self, indices: Indices, epoch: int) -> Sequence[Any]:
        return _pick(self.listing.paths, indices)


@dataclass(frozen=True, eq=False, kw_only=True)
class Permuted(RandomAccess):
    inputs: tuple[RandomAccess]
    seed: Seed
    purpose: str = "shuffle"

    def describe(self) -> str:
        return f"{self.purpose}({self.seed})"

    @property
    def length(self) -> int:
        return self.inputs[0].length

    def read(self, indices: Indices, epoch: int) -> Sequence[Any]:
        key = self.seed.key(self.purpose, epoch)
        return self.inputs[0].read(permute(key, self.length, _as_array(indices)), epoch)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sliced(RandomAccess):
    """The elements that `choose` keeps of the range of its input's indices."""

    inputs: tuple[RandomAccess]
    choose: Callable[[range], range]
    label: str

    def describe(self) -> str:
        return self.label

    @cached_property
    def _chosen(self) -> range:
        return self.choose(range(self.inputs[0].length))

    @property
    def length(self) -> int:
        return len(self._chosen)

    @property
    def instant(self) -> bool:
        return self.inputs[0].instant

    def read(self, indices: Indices, epoch: int) -> Sequence[Any]:
        chosen = self._chosen
        if isinstance(indices, range):
            return self.inputs[0].read(chosen[indices.start : indices.stop : indices.step], epoch)
        return self.inputs[0].read(chosen.start + indices * chosen.step, epoch)


def sliced(source: Node, choose: Callable[[range], range], label: str) -> Node:
    assert isinstance(source, RandomAccess)
    return Sliced(inputs=(source,), choose=choose, label=label)


@dataclass(frozen=True, eq=False, kw_only=True)
class Joined(RandomAccess):
    """The elements of each input, one input after another."""

    inputs: tuple[RandomAccess, ...]

    def describe(self) -> str:
        return f"concatenate({len(self.inputs)} datasets)"

    @cached_property
    def repeats(self) -> set[int]:
        lists = [part.data for part in self.inputs if isinstance(part, Items)]
        return repeated_objects(lists).union(*[part.repeats for part in self.inputs])

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.length for part in self.inputs)])

    @property
    def length(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: Indices, epoch: int) -> Sequence[Any]:
        order = np.argsort(wanted := _as_array(indices))
        wanted, starts = wanted[order], self._starts
        cuts = np.searchsorted(wanted, starts)  # where each input's indices begin
        runs = [
            self.inputs[at].read(wanted[cuts[at] : cuts[at + 1]] - starts[at], epoch)
            for at in np.flatnonzero(np.diff(cuts)).tolist()
        ]
        return pick(concatenate(runs), np.argsort(order))


def _as_array(indices: Indices) -> np.ndarray:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices


def _pick(data: Sequence[Any], indices: Indices) -> Sequence[Any]:
    if isinstance(indices, range):
        return data[indices.start : indices.stop : indices.step]
    return pick(data, indices)
