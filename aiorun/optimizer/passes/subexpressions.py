"""Merges pure nodes that apply the same kernel to the same operands."""

import struct
from collections.abc import Hashable

from aiorun.config import Effect
from aiorun.graph.analysis import catchable, sharing_memory, written
from aiorun.graph.kernel import Constant, Input
from aiorun.graph.program import Builder, Node, Program


def merge_subexpressions(program: Program) -> Program:
    # A shared result must not be changed, caught for one user only, or returned twice.
    apart = written(program) | catchable(program)
    escapes = sharing_memory(program, [program.output])
    escaped: set[int] = set()  # in the new numbers
    constants: dict[Hashable, int] = {}
    computed: dict[Hashable, int] = {}

    def rule(builder: Builder, index: int, node: Node) -> int | None:
        kernel, own = node.kernel, len(builder.nodes)
        if isinstance(kernel, Constant):
            first = constants.setdefault(_identity(kernel.value), own)
            return None if first == own else first
        if kernel.writes or kernel.effect is Effect.ORDERED:
            computed.clear()  # what was read before may read differently now
        if isinstance(kernel, Input) or kernel.effect is not Effect.PURE or index in apart:
            return None
        first = computed.setdefault((kernel, node.inputs, node.site.errstate), own)
        if index in escapes and not kernel.is_async:
            first = own if first in escaped else first
            escaped.add(first)
        return None if first == own else first

    return program.rewrite(rule)


def _identity(value: object) -> Hashable:
    """Return a key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(value) is float:
        return float, struct.pack("d", value)
    if type(value) is tuple:
        return tuple, *map(_identity, value)
    if type(value) is slice:
        return slice, *map(_identity, (value.start, value.stop, value.step))
    return (type(value), value) if type(value) in (int, str, bytes) else id(value)
