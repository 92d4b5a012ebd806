"""What Python's operators and subscripts do to the heap."""

from collections.abc import Hashable

from aiorun.graph.purity.heap import (
    ATOM,
    Form,
    Heap,
    Special,
    Text,
    Value,
    boxes,
    union,
    usable,
)

# These can put their operands' items into the result, as `list + list` does. The others give
# numbers, or sets, whose items are hashable.
_SHARING = frozenset({"+", "*", "@", "|", "&"})
_SET_OPERATORS = frozenset({"|", "&", "-", "^"})


def only_atoms(value: Value) -> bool:
    return all(thing is Special.ATOM or type(thing) is Text for thing in value)


def operate(heap: Heap, site: Hashable, symbol: str, operands: Value) -> Value:
    """The result of a unary or binary operator."""
    if only_atoms(usable(operands).difference(boxes(operands, Form.ARRAY))):
        return ATOM
    if symbol == "%":
        heap.observe_order(heap.parts(operands))
    items = heap.items(operands.difference(boxes(operands, Form.ARRAY)))
    held = heap.parts(items) if symbol in _SHARING else heap.hashable(items)
    result = heap.make(site, Form.ANY, held)
    if symbol in _SET_OPERATORS and boxes(operands, Form.SET, Form.LAZY):
        result |= heap.make(site, Form.SET, held)
    return result


def operate_in_place(heap: Heap, site: Hashable, symbol: str, left: Value, right: Value) -> Value:
    """The result of an augmented assignment, which changes `left` if that is mutable."""
    if symbol in _SHARING:
        heap.change(left, heap.parts(right))
    else:
        heap.change(left, heap.hashable(right))
    if symbol == "+" or boxes(left, Form.DICT):
        heap.observe_order(right)
    return left | operate(heap, site, symbol, left | right)


def subscript(heap: Heap, site: Hashable, container: Value) -> Value:
    """The result of `container[index]`, where the index may be a slice."""
    sequences = boxes(container, Form.SEQUENCE)
    found = heap.items(container)
    if sequences:
        found |= heap.make(site, Form.SEQUENCE, union(heap[box] for box in sequences))
    return found


def assign_item(heap: Heap, container: Value, index: Value, item: Value) -> None:
    """Record `container[index] = item`."""
    dicts = frozenset(boxes(container, Form.DICT))
    heap.change(container, item | heap.hashable(index))
    if container - dicts - ATOM:
        # Assigning to a slice, or to an array, takes `item` apart.
        heap.change(container - dicts, heap.parts(item))
        heap.observe_order(item)
