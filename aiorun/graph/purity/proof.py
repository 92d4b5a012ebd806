"""`prove`: runs the walker to a fixed point, and remembers the outcome."""

from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

from aiorun.graph.purity.analysis import Analysis
from aiorun.graph.purity.captures import Captures, Shape, Step
from aiorun.graph.purity.heap import (
    ARGUMENT,
    Form,
    Function,
    Method,
    NotProven,
    Partial,
    Value,
    boxes,
)
from aiorun.graph.purity.library_calls import Arguments
from aiorun.graph.purity.walker import walk


@dataclass(frozen=True)
class Proof:
    """What is sure about calls of a function with plain data (see `all_plain`)."""

    pure: bool
    """A call has no effect, and its result depends on its arguments and captures alone."""
    reason: str = ""
    """If it is not proven pure, a phrase that says what stopped the proof."""
    reads_mutable: str | None = None
    """A capture that it reads and that others can change: it must not run ahead or be moved."""
    mutates: bool = False
    """It may change its arguments, so it is pure only for immutable ones."""
    process_safe: bool = False
    """It gives the same result in another process."""


@dataclass
class _Fork:
    """A node in the tree of past proofs: what they looked at next, and what they found there."""

    step: Step
    branches: dict[Shape, "_Fork | Proof"] = field(default_factory=dict)


_FUNCTION_CLASSES = frozenset(
    {"function", "builtin_function_or_method", "method_descriptor", "cython_function_or_method"}
    | {"ufunc", "_ArrayFunctionDispatcher"}
)
_MAX_REMEMBERED = 2048
_remembered: dict[Any, Any] = {}
_remembered_count = 0


def prove(fn: Any, *, rng: bool = False, arguments: int = 1) -> Proof:
    """Decide whether calling `fn` is pure, without calling it or needing its source.

    With `rng`, an argument may be a `numpy.random.Generator` made for the call. A Python function
    is proven for all the arguments that it accepts, and a library function, whose later parameters
    may be outputs, for `arguments` positional ones.
    """
    return examine(fn, rng=rng, arguments=arguments)[0]


def examine(fn: Any, *, rng: bool, arguments: int) -> tuple[Proof, Captures]:
    """The proof, with the captures that it rests on."""
    global _remembered_count
    if _remembered_count > _MAX_REMEMBERED:
        _remembered.clear()
        _remembered_count = 0

    captures = Captures(fn)
    name = _name_of(fn)
    branches: dict[Any, Any] = _remembered
    key: Any = (captures.shapes[0], name, rng, arguments)
    while type(node := branches.get(key)) is _Fork:
        captures.follow(node.step)
        branches, key = node.branches, captures.shapes[-1]
    if node is not None:
        return node, captures

    known = len(captures.trail)
    proof = node = _analyse(Analysis(captures, walk, rng=rng), name, arguments)
    for step, shape in list(zip(captures.trail, captures.shapes[1:], strict=True))[known:][::-1]:
        node = _Fork(step, {shape: node})
    branches[key] = node
    _remembered_count += 1
    return proof, captures


def _name_of(fn: Any) -> str:
    if type(fn) is MethodType:
        return _name_of(fn.__func__)
    if type(fn) is partial:
        return _name_of(fn.func)
    cls = fn if issubclass(type(fn), type) else type(fn)
    class_name: str = vars(type)["__name__"].__get__(cls)
    return str(fn.__name__) if cls is not fn and class_name in _FUNCTION_CLASSES else class_name


def _analyse(analysis: Analysis, name: str, count: int) -> Proof:
    heap = analysis.heap
    argument: Value = frozenset({ARGUMENT})
    try:
        while True:
            analysis.begin_pass()
            arguments = Arguments((argument,) * count, optional=argument)
            result = analysis.call("root", analysis.value_at(0, name), arguments)
            parts = heap.parts(result)
            if not heap.stale:
                break
        if any(type(part) in (Function, Partial, Method) for part in parts):
            raise NotProven("it may return a function")
    except NotProven as stop:
        helpers = [each.code.co_name for each in analysis.stack[1:] if each.parent is None]
        return Proof(False, f"{stop} (in `{helpers[-1]}`)" if helpers else str(stop))
    except RecursionError:
        return Proof(False, "its calls nest too deeply to follow")
    return Proof(
        pure=True,
        reads_mutable=analysis.reads_mutable,
        mutates=heap.mutates_arguments,
        # An iterator cannot come back from a process, and a set comes back in another order.
        process_safe=heap.process_safe and not (boxes(result, Form.LAZY) or boxes(parts, Form.SET)),
    )
