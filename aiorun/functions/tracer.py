"""`fn.trace`: records one run of a body, for a `Graph` to repeat."""

import inspect
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from aiorun import borrowing
from aiorun.functions.graph import INPUT, Graph
from aiorun.functions.nests import Nest, restore, scan
from aiorun.functions.recorder import Recorder
from aiorun.functions.shapes import UNKNOWN
from aiorun.functions.tape import KnownChecks, to_program
from aiorun.functions.value import Lazy, new_value
from aiorun.graph.kernel import Constant, Input, type_of
from aiorun.graph.site import NOWHERE


class _Tracer(Recorder):
    """Records for later calls, which share nothing with this one but constants."""

    def __init__(self, name: str) -> None:
        Recorder.__init__(self, name, KnownChecks())
        self.parameters: dict[int, str] = {}  # by reference
        self.has_returned = False

    def declare(self, scanned: Any, name: str) -> tuple[Any, Any]:
        """Return what the body gets for an argument, and what later arguments must match."""
        if isinstance(scanned, ndarray | Lazy):
            given = scanned._given if isinstance(scanned, Lazy) else scanned
            reference = self.add_input(given)
            self.parameters[reference] = name
            if not isinstance(given, ndarray):
                self.stand_ins[reference] = UNKNOWN
            return new_value(self, reference), INPUT
        if type(scanned) is not Nest:
            return scanned, scanned
        if not scanned.holds((ndarray, Lazy)):
            return scanned.container, scan(restore(scanned))
        keys = scanned.keys or range(len(scanned.children))
        parts = [self.declare(c, f"{name}[{k!r}]") for k, c in zip(keys, scanned.children)]  # noqa: B905
        layout = scanned.layout()
        rebuilt, pattern = (layout.build(*column) for column in zip(*parts, strict=True))
        self.rebuilt[id(rebuilt)] = scan(rebuilt), None
        return rebuilt, Nest(pattern, scanned.keys, [part[1] for part in parts], set())

    def refer_to_result(self, result: Any) -> int:
        self.has_returned = True
        return Recorder.refer_to_result(self, result)

    def container_input(self, nest: Nest) -> int:
        """Each call returns containers of its own."""
        if self.has_returned:
            return self.pack(nest, NOWHERE)
        return Recorder.container_input(self, nest)

    def sources(self) -> dict[int, Input | Constant]:
        relied_on = set(self.shapes_used)
        for reference in reversed(range(len(self.entries))):
            if reference in relied_on:
                relied_on.update(self.entries[reference][2:])
        sources: dict[int, Input | Constant] = {}
        for reference, name in self.parameters.items():
            given = self.inputs[~reference]
            if isinstance(given, ndarray):
                shape = given.shape if reference in relied_on else None
                sources[reference] = Input(name=name, type=type_of(given), shape=shape)
            else:
                sources[reference] = Input(name=name, type=object)
        for number, given in enumerate(self.inputs):
            if ~number not in sources:
                sources[~number] = Constant(value=_frozen(given))
        return sources


def trace(name: str, body: Callable[..., Any], args: Any, kwargs: Any) -> Graph:
    signature = inspect.signature(body)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tape, traced = _Tracer(name), {}
    try:
        for parameter, argument in bound.arguments.items():
            bound.arguments[parameter], traced[parameter] = tape.declare(scan(argument), parameter)
        output = tape.run(body, bound.args, bound.kwargs)
        if tape.error is not None:
            raise tape.error
        program = to_program(name, tape.sources(), tape.entries, output)
    finally:
        borrowing.give_back(tape.borrowed)
    return Graph(name, program.nodes, program.output, None, signature, traced)


def _frozen(value: Any) -> Any:
    """Return `value` with a read-only copy of each array in it."""
    if isinstance(value, ndarray):
        value = value.copy(order="K")
        value.flags.writeable = False
        return value
    nest = scan(value)
    if type(nest) is not Nest:
        return value
    return nest.rebuild(_frozen) if nest.holds(ndarray) else nest.container
