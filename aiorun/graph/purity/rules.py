"""The terms in which the allow-lists describe a library function or method."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Gives(Enum):
    """How a call's result is related to its arguments (a method's first is its object)."""

    ATOM = auto()  # cannot refer to anything mutable: a number, a string, a new numeric array
    NEW = auto()  # shares nothing with them
    COPY = auto()  # is new, but may hold them or their parts
    ARRAY = auto()  # as COPY, except that it copies the numbers out of a numeric array
    CLONE = auto()  # is a shallow copy of the first
    ANY = auto()  # may be one of them, a part of one, or a view
    PICK = auto()  # as ANY, except that a numeric array gives a new value
    GREATER = auto()  # as PICK, by comparing the two
    ITEM = auto()  # is one of them, or an item of one
    NEXT = auto()  # is an item of the first, or the default that comes second
    FOLD = auto()  # is computed from the items of the first, or is the start that comes second
    LOOKUP = auto()  # is an item of the first, or the default that comes third
    ITEMS = auto()  # is a new sequence of their items
    TUPLES = auto()  # is a new sequence of tuples of their items
    SET = auto()  # is a new set of their items
    DICT = auto()  # is a new mapping, filled as `dict` fills one
    RESULTS = auto()  # is a new sequence of what the function that it calls returns
    ATTRIBUTE = auto()  # is the attribute of the first that the second names
    CLASS = auto()  # is the class of the first
    GETTER = auto()  # is a function that gives parts of its argument
    NOTHING = auto()  # the name may be mentioned, as in `isinstance`, but not called


class Stores(Enum):
    """What a call that changes its first argument puts there."""

    NOTHING = auto()
    LAST = auto()  # its last argument, under a key if there is one before it
    ITEMS = auto()  # the items of its other arguments
    PARTS = auto()  # anything that its other arguments hold


class Order(Enum):
    """Which sets' order can show in a call's result."""

    NONE = auto()
    ARGUMENTS = auto()  # of sets that are its arguments
    NESTED = auto()  # and of those within them


@dataclass(frozen=True, eq=False)
class Rule:
    """Everything that a function can do, besides computing its result and raising."""

    gives: Gives
    order: Order = Order.NESTED
    stores: Stores | None = None  # None: it leaves its first argument alone
    changes: int = 0  # the position of the argument that `stores` is about, if not the first
    most: int | None = None  # with more arguments than this, it is another function altogether
    # With a `limit` it takes `out=`, which an argument past the limit may be.
    limit: int | None = None
    overwrites: tuple[str, ...] = ()  # keywords that let it overwrite its input
    # The positions and keywords of arguments that it calls, and with how many values.
    calls: tuple[int | str, ...] = ()
    passes: int | None = 1  # None: one for each of its other arguments
    dtype_at: int | None = None  # a numeric dtype here, or by keyword, makes the result an ATOM
    numeric: bool = False  # it is such a dtype
    lazy: bool = False  # its result is an iterator or a view, which does not survive pickling
    local: bool = False  # its result differs between processes


def rules(names: str, gives: Gives, **details: Any) -> dict[str, Rule]:
    """The same rule for each of the space-separated `names`."""
    return dict.fromkeys(names.split(), Rule(gives, **details))
