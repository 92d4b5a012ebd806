"""Stages that gather elements by position or by key."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiorun.data.chunk import CHUNK_BYTES, State
from aiorun.data.columns import is_tensor
from aiorun.data.elements import ATOMS
from aiorun.data.run import Context
from aiorun.data.stages.base import Cardinality, Node, Stage, count_of, is_count, is_tuple
from aiorun.data.stages.holding import saved_holding
from aiorun.data.stages.regrouping import STEP, Progress, Regrouping


@dataclass(frozen=True, eq=False, kw_only=True)
class Window(Node):
    size: int
    shift: int
    stride: int
    drop_remainder: bool

    def describe(self) -> str:
        return f"window({self.size}, {self.shift}, {self.stride}, {self.drop_remainder})"

    def accepts(self, saved: Any) -> bool:
        held = saved_holding(saved)
        return held is not None and len(held.tags) < self.span and is_count(held.extra)

    def open(self, context: Context, state: State) -> Stage:
        return WindowStage(self, context, state)

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def cardinality(self) -> Cardinality:
        least = self.span if self.drop_remainder else 1
        return count_of(self.input.cardinality(), lambda n: max(0, (n - least) // self.shift + 1))


class WindowStage(Regrouping):
    node: Window

    def __init__(self, node: Window, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._held: list[int] = []
        self._gap = self.holder.saved_extra(0)  # elements to drop before the next window
        self._most = max(1, CHUNK_BYTES // (8 * node.size))  # windows made in one go
        self.intake = min(STEP, self._most * node.shift)

    def accept(self, ordinals: list[int]) -> None:
        self._held += ordinals
        self._slide(range(self._gap, len(self._held) - self.node.span + 1, self.node.shift))

    def flush(self) -> None:
        if not self._held or self.node.drop_remainder:
            return self.end()
        self._slide(range(0, len(self._held), self.node.shift)[: self._most])

    def _slide(self, starts: range) -> None:
        """Give the windows that begin at `starts`, and let go of all before the next."""
        span, shift, stride, count = self.node.span, starts.step, self.node.stride, len(self._held)

        def after(index: int) -> Progress:
            read, upcoming = min(starts[index] + span, count), starts[index] + shift
            return Progress(count - read, min(upcoming, read), max(0, upcoming - read))

        done = starts.start + len(starts) * shift
        if done:
            values = self.holder.elements(self._held)
            windows = [values[start : start + span : stride] for start in starts]
            self.give(windows, self._held[:done], after)
            del self._held[:done]
            self._gap = max(0, done - count)

    def extra(self) -> Any:
        return self._gap


@dataclass(frozen=True, eq=False, kw_only=True)
class Group(Node):
    """Turns (element, key) pairs into (key, elements) pairs of `size_for(key)` elements."""

    size_for: Callable[[Any], int]
    drop_remainder: bool
    label: str

    def describe(self) -> str:
        return self.label

    def accepts(self, saved: Any) -> bool:
        if (held := saved_holding(saved)) is None:
            return False
        try:
            return all(
                is_tuple(pair, 2) and self.size_for(checked_key(pair[1])) for pair in held.values
            )
        except (TypeError, IndexError):  # not a key, or not one of the buckets
            return False

    def open(self, context: Context, state: State) -> Stage:
        return GroupStage(self, context, state)


class GroupStage(Regrouping):
    node: Group

    def __init__(self, node: Group, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._groups: dict[Hashable, list[int]] = {}
        self._leftovers: list[Hashable] | None = None

    def accept(self, ordinals: list[int]) -> None:
        groups, size_for, full = self._groups, self.node.size_for, []
        for ordinal, (_, key) in zip(ordinals, self.holder.elements(ordinals), strict=True):
            if (group := groups.get(key)) is None:
                group = groups[key] = []
            group.append(ordinal)
            if len(group) >= size_for(key):
                full.append((key, groups.pop(key), ordinals[-1] - ordinal))
        if full:
            self._give(full)

    def flush(self) -> None:
        if self._leftovers is None:
            self._leftovers = list(reversed(self._groups))
            with contextlib.suppress(TypeError):  # keys with no order leave as they came
                self._leftovers = sorted(self._leftovers, reverse=True)  # type: ignore[type-var]
        if not self._leftovers or self.node.drop_remainder:
            return self.end()
        some, count = [], 0
        while self._leftovers and count < STEP:
            group = self._groups.pop(key := self._leftovers.pop())
            some.append((key, group, 0))
            count += len(group)
        self._give(some)

    def _give(self, groups: list[tuple[Hashable, list[int], int]]) -> None:
        """Each is a key, its elements, and how many came in after the last of them."""

        def after(index: int) -> Progress:
            return Progress(groups[index][2], sum(len(each[1]) for each in groups[: index + 1]))

        elements = self.holder.elements
        items = [(key, [pair[0] for pair in elements(group)]) for key, group, _ in groups]
        self.give(items, [ordinal for _, group, _ in groups for ordinal in group], after)


@dataclass(frozen=True, eq=False, kw_only=True)
class Unique(Node):
    """Turns (element, key) pairs into the first element with each key."""

    def describe(self) -> str:
        return "unique()"

    def accepts(self, saved: Any) -> bool:
        return type(saved) is dict

    def open(self, context: Context, state: State) -> Stage:
        return UniqueStage(self, context, state)


class UniqueStage(Stage):
    def __init__(self, node: Unique, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._input = node.input.start(context, state)
        # Keys are only added, so the state at any earlier time is a prefix of these.
        self._seen = dict(state.get(node.depth, {}))

    async def produce(self, need: int) -> None:
        if (chunk := await self._input.pull()) is None:
            return self.end()
        seen, known = self._seen, len(self._seen)
        if chunk.failed:
            return self.emit(chunk.with_state(self.node.depth, lambda _: _first(seen, known)))
        items, indices = [], []
        for index, (element, key) in enumerate(chunk.items):
            if key not in seen:
                seen[key] = None
                items.append(element)
                indices.append(index)
        fresh = chunk.selected(items, indices)
        self.emit(fresh.with_state(self.node.depth, lambda count: _first(seen, known + count)))


def _first(keys: dict[Any, None], count: int) -> dict[Any, None]:
    # A dict, since loading one is guarded against keys that were forged to collide.
    return dict.fromkeys(list(keys)[:count])


def content_key(value: Any) -> Hashable:
    """Return a key that is equal for equal arrays, lists and dicts, which Python cannot hash."""
    if type(value) in ATOMS:
        return value  # type: ignore[no-any-return]
    if is_tensor(value):
        return ("tensor", str(value.dtype), tuple(value.shape), *value.flatten().tolist())
    if isinstance(value, np.ndarray):
        content = content_key(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return ("array", value.dtype.str, value.shape, content)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, list | tuple):
        return ("list" if isinstance(value, list) else "tuple", *map(content_key, value))
    if isinstance(value, dict):
        return ("dict", frozenset((key, content_key(part)) for key, part in value.items()))
    return checked_key(value)


def checked_key(key: Any) -> Hashable:
    # A tensor hashes by identity, so equal ones would never meet.
    if type(key) not in ATOMS and is_tensor(key):
        raise TypeError("a tensor cannot be a key: return its item()")
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f"a {type(key).__name__} cannot be a key: return a number, a string or a tuple of them"
        ) from None
    return key  # type: ignore[no-any-return]
