"""What a call of an allowed library function or method does to the heap, given its rule."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from aiorun.graph.purity.heap import (
    ARGUMENT,
    ATOM,
    NOTHING,
    Box,
    Form,
    Heap,
    Library,
    NotProven,
    Special,
    Text,
    Value,
    boxes,
    union,
    unknown,
    usable,
)
from aiorun.graph.purity.library import GETTER, NUMERIC_DTYPES
from aiorun.graph.purity.operators import only_atoms
from aiorun.graph.purity.rules import Gives, Order, Rule, Stores

DTYPE_NAMES = frozenset(NUMERIC_DTYPES.split())


@dataclass(frozen=True)
class Arguments:
    positional: tuple[Value, ...] = ()
    keywords: dict[str, Value] = field(default_factory=dict)
    unpacked: Value = NOTHING  # from `*` and `**`: any number of these, in any place
    optional: Value = NOTHING  # what the runtime may pass to a Python function's other parameters

    def after(self, *first: Value) -> "Arguments":
        return replace(self, positional=(*first, *self.positional))

    def at(self, place: int | str) -> Value:
        """What may be passed at a position, or under a keyword."""
        if isinstance(place, str):
            return self.keywords.get(place, self.unpacked)
        return self.positional[place] if place < len(self.positional) else self.unpacked

    def starting_at(self, position: int) -> Value:
        return union([*self.positional[position:], *self.keywords.values(), self.unpacked])

    def may_exceed(self, count: int | None) -> bool:
        return count is not None and (bool(self.unpacked) or len(self.positional) > count)

    def without(self, places: tuple[int | str, ...]) -> "Arguments":
        positional = (value for at, value in enumerate(self.positional) if at not in places)
        keywords = {name: value for name, value in self.keywords.items() if name not in places}
        return Arguments(tuple(positional), keywords, self.unpacked)


def call_library(
    heap: Heap,
    site: Hashable,
    name: str,
    rule: Rule,
    arguments: Arguments,
    call_back: Callable[[Value, Arguments], Value],
) -> Value:
    """Record a call's effects, and return its result."""
    callbacks = union(map(arguments.at, rule.calls))
    operands = arguments.without(rule.calls)
    everything = usable(operands.starting_at(0))
    if rule.gives is Gives.NOTHING or arguments.may_exceed(rule.most):
        raise unknown(name)

    if rule.local:
        heap.process_safe = False
    if rule.order is Order.NESTED:
        heap.observe_order(heap.parts(everything))
    elif rule.stores is Stores.PARTS and len(boxes(operands.at(0), Form.SET)) == len(
        operands.at(0)
    ):
        pass  # one set poured into another
    elif rule.order is Order.ARGUMENTS or callbacks:  # a sort by key leaves ties in their order
        heap.observe_order(everything)

    returned = NOTHING
    if callbacks:
        returned = _run_callbacks(heap, site, rule, callbacks, operands, call_back)
    if rule.stores is not None:
        _store(heap, rule, operands)
    result = _result(heap, site, rule, operands, returned)

    # NumPy's ways to write into an argument, or to return it uncopied.
    written = NOTHING if rule.limit is None else arguments.at("out")
    if arguments.may_exceed(rule.limit) or any(map(arguments.at, rule.overwrites)):
        written = everything
    if written:
        written = heap.parts(written)
        heap.change(written, heap.shared(everything))
    if rule.dtype_at is not None and arguments.at("copy"):
        result |= heap.parts(everything)
    return result | written


def _run_callbacks(
    heap: Heap,
    site: Hashable,
    rule: Rule,
    callbacks: Value,
    operands: Arguments,
    call_back: Callable[[Value, Arguments], Value],
) -> Value:
    # A callback is given parts of the operands, things made from them, or its own last result.
    first = heap.items(operands.at(0)) if rule.gives is Gives.FOLD else operands.at(0)
    given = heap.parts(first | operands.starting_at(1))
    if rule.passes == 2 or rule.gives is Gives.NEW:
        given |= heap[site, "returned"]
    if rule.gives in (Gives.NEW, Gives.COPY, Gives.ARRAY):
        given |= heap.make(site, Form.ANY)
    count = len(operands.positional) if rule.passes is None else rule.passes
    unpacked = given if operands.unpacked else NOTHING
    returned = usable(call_back(callbacks, Arguments((given,) * count, unpacked=unpacked)))
    heap.add((site, "returned"), returned)
    return returned


def _store(heap: Heap, rule: Rule, operands: Arguments) -> None:
    others = operands.starting_at(1)
    stored = NOTHING
    if rule.stores is Stores.LAST and not operands.unpacked and not operands.keywords:
        stored = union(operands.positional[1:][-1:]) | heap.hashable(
            union(operands.positional[1:-1])
        )
    elif rule.stores is Stores.ITEMS:
        stored = heap.items(others)
    elif rule.stores is not Stores.NOTHING:
        stored = heap.parts(others)
    # An argument that is not in its usual position may be under any keyword.
    in_place = rule.changes < len(operands.positional)
    heap.change(operands.at(rule.changes) if in_place else operands.starting_at(0), stored)


def _is_numeric_dtype(thing: object) -> bool:
    if type(thing) is Text:
        return thing.text in DTYPE_NAMES
    return type(thing) is Library and thing.rule.numeric


def _result(heap: Heap, site: Hashable, rule: Rule, operands: Arguments, returned: Value) -> Value:
    gives = rule.gives
    everything = operands.starting_at(0)
    first = operands.at(0) if operands.positional else everything
    sequence = Form.LAZY if rule.lazy else Form.SEQUENCE
    if rule.dtype_at is not None and (dtype := operands.at(rule.dtype_at) | operands.at("dtype")):
        if all(map(_is_numeric_dtype, dtype)):
            return ATOM
        gives = Gives.NEW if gives is Gives.ATOM else gives

    if gives is Gives.GREATER:
        # Only a mapping among plain data could come back itself, and none compares with an atom.
        pair = {operands.at(0), operands.at(1)}
        gives = Gives.ARRAY if pair == {frozenset({ARGUMENT}), ATOM} else Gives.PICK
    if gives in (Gives.ARRAY, Gives.ANY, Gives.PICK):
        everything = frozenset(thing for thing in everything if not _is_numeric_dtype(thing))

    match gives:
        case Gives.ATOM:
            return ATOM
        case Gives.ARRAY:
            return heap.make(site, Form.ANY, returned | heap.shared(everything))
        case Gives.NEW | Gives.COPY:
            held = returned if gives is Gives.NEW else returned | heap.parts(everything)
            made = heap.make(site, Form.ANY, held)
            if rule.lazy:
                return heap.make(site, Form.LAZY, made | held)
            return made | returned if gives is Gives.NEW else made
        case Gives.ANY | Gives.PICK:
            reach = heap.parts if gives is Gives.ANY else heap.shared
            held = reach(everything | returned)
            return heap.make(site, Form.ANY, held) | held
        case Gives.CLONE:
            return union(_clone(heap, site, thing) for thing in first)
        case Gives.ITEM:
            alone = len(operands.positional) == 1 and not operands.unpacked
            return heap.items(everything) | (operands.starting_at(1) if alone else everything)
        case Gives.NEXT:
            return heap.items(first) | operands.starting_at(1)
        case Gives.FOLD:
            held = heap.parts(heap.items(first) | operands.starting_at(1) | returned)
            return heap.make(site, Form.ANY, held) | held
        case Gives.LOOKUP:
            return heap.items(first) | operands.starting_at(2)
        case Gives.ITEMS:
            return heap.make(site, sequence, heap.items(everything))
        case Gives.TUPLES:
            row = heap.make((site, "row"), Form.SEQUENCE, heap.items(everything))
            return heap.make(site, sequence, row)
        case Gives.SET:
            return heap.make(site, Form.SET, heap.hashable(heap.items(everything)))
        case Gives.DICT:
            entries = heap.items(union(operands.positional) | operands.unpacked)
            named = operands.starting_at(len(operands.positional))
            return heap.make(site, Form.DICT, entries | heap.items(entries) | named | returned)
        case Gives.RESULTS:
            return heap.make(site, sequence, returned)
        case Gives.CLASS:
            return frozenset({Special.CLASS})
        case Gives.GETTER if only_atoms(everything):
            return frozenset({Library("itemgetter", GETTER)})
    raise NotProven("it calls `itemgetter` with keys that are only known at run time")


def _clone(heap: Heap, site: Hashable, thing: object) -> Value:
    original = frozenset({thing})
    if type(thing) is not Box:
        return original
    return ATOM if thing.form is Form.ARRAY else heap.make(site, thing.form, heap.items(original))
