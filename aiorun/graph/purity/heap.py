"""What a proof knows about the values in a running function, and about who owns them.

A `Value` is the set of things that an expression might be. Each piece of data that could refer to
another is a `Box`, named for the instruction that made it, or for the argument or capture that it
came from. The `Heap` records what each box may hold, at any time in the call.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

from aiorun.graph.purity.rules import Rule

Value = frozenset[Any]


class NotProven(Exception):
    """Stops a proof. Its message is the reason, as a phrase."""


def unknown(name: str) -> NotProven:
    return NotProven(f"it uses `{name}`, which is not known to be pure")


class Form(Enum):
    SEQUENCE = auto()
    DICT = auto()
    SET = auto()
    LAZY = auto()  # an iterator or a dict's view
    ARRAY = auto()  # a captured numeric array: its items are views of it
    ANY = auto()  # it also stands for its own parts and views


class Box(NamedTuple):
    origin: Hashable
    form: Form
    owner: str | None = None  # the capture that it belongs to; None if the call made it


class Special(Enum):
    ATOM = auto()  # data that refers to nothing mutable, so that changing it harms nobody
    NULL = auto()  # the interpreter's empty stack slot
    CLASS = auto()  # what `type` returned
    CAUGHT = auto()  # a caught exception, or any of the objects that one can carry


@dataclass(frozen=True)
class Text:
    """A string constant that may name an attribute or a dtype."""

    text: str


@dataclass(frozen=True)
class Library:
    name: str
    rule: Rule
    unbound: bool = False  # a method whose object is still to come


@dataclass(frozen=True)
class Method:
    name: str
    rule: Rule
    receiver: Hashable


@dataclass(frozen=True, eq=False)
class Function:
    """A function of the user's: the captured one at `home`, or one defined within it."""

    code: CodeType
    home: int
    parent: "Function | None" = None


@dataclass(frozen=True)
class Partial:
    """A captured callable with some arguments supplied: a partial or a bound method."""

    callee: Value
    positional: tuple[Value, ...]
    keywords: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True)
class Foreign:
    """A module or an object, whose every use but reading an attribute may run unknown code."""

    position: int
    name: str


ARGUMENT = Box("argument", Form.ANY, "")
NOTHING: Value = frozenset()
ATOM: Value = frozenset({Special.ATOM})
NULL: Value = frozenset({Special.NULL})
CAUGHT: Value = frozenset({Special.CAUGHT})


def union(values: Iterable[Value]) -> Value:
    return NOTHING.union(*values)


def usable(value: Value) -> Value:
    """`value`, once it is sure that operators and library functions run no unknown code on it."""
    for thing in value:
        if type(thing) is Foreign:
            raise unknown(thing.name)
    return value


def boxes(value: Value, *forms: Form) -> list[Box]:
    return [thing for thing in value if type(thing) is Box and (not forms or thing.form in forms)]


class Heap:
    """Facts that only grow. A proof walks the code again until they stop."""

    def __init__(self) -> None:
        self._facts: defaultdict[Hashable, Value] = defaultdict(frozenset)
        self._consulted: set[Hashable] = set()
        self.stale = False
        self.mutates_arguments = False
        self.process_safe = True

    def __getitem__(self, place: Hashable) -> Value:
        self._consulted.add(place)
        return self._facts[place]

    def add(self, place: Hashable, value: Value) -> bool:
        """Record that a box or variable may hold `value`, and return whether that is news."""
        if value <= self._facts[place]:
            return False
        self._facts[place] |= value
        self.stale |= place in self._consulted
        return True

    def begin_pass(self) -> None:
        self._consulted.clear()
        self.stale = False

    def make(self, origin: Hashable, form: Form, holding: Value = NOTHING) -> Value:
        """A box of the call's own."""
        box = Box(origin, form)
        self.add(box, usable(holding))
        return frozenset({box})

    def items(self, value: Value) -> Value:
        """What indexing or iterating `value` may give."""
        found = set(ATOM)
        for thing in usable(value):
            if type(thing) is Box:
                found |= self[thing]
                if thing.form in (Form.ANY, Form.ARRAY):
                    found.add(thing)
            elif thing is Special.CAUGHT or thing is Special.CLASS or type(thing) is Library:
                found.add(thing)  # `list[int]` is as good as `list`
        return frozenset(found)

    def parts(self, value: Value) -> Value:
        """`value` and everything within it."""
        found, fresh = usable(value), value
        while fresh := self.items(fresh) - found:
            found |= fresh
        return found

    def shared(self, value: Value) -> Value:
        """What a result computed from `value` may hold. Numbers are copied out of an array."""
        return self.parts(value.difference(boxes(value, Form.ARRAY)))

    def hashable(self, value: Value) -> Value:
        """What keeping `value` as a key may hold on to. Plain data that hashes cannot change."""
        parts = self.parts(value)
        return parts.difference(
            box for box in boxes(parts) if box.owner is not None and box.form is not Form.SET
        )

    def change(self, target: Value, storing: Value = NOTHING) -> None:
        """Record that `target` is changed in place, which only the call's own data may be."""
        if Special.CAUGHT in usable(target):
            raise NotProven("it changes something that a caught exception holds")
        for box in boxes(target):
            if box.owner:
                raise NotProven(f"it may change `{box.owner}`, which outlives the call")
            self.mutates_arguments |= box == ARGUMENT
            self.add(box, usable(storing))

    def observe_order(self, value: Value) -> None:
        """Record that the order of `value` can show in the result."""
        if boxes(value, Form.SET):
            self.process_safe = False
