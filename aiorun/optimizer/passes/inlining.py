"""Replaces calls of library functions with their bodies, so that other passes see through them."""

from aiorun.graph.analysis import catchable
from aiorun.graph.program import Builder, Call, Node, Program, checked

_LARGEST = 1000  # nodes; a larger function is optimised once rather than at each call


def inline(program: Program) -> Program:
    if not any(isinstance(node.kernel, Call) for node in program.nodes):
        return program
    # A `catch` covers the whole of a call, but would miss inlined ops that feed no result.
    caught = catchable(program)

    def rule(builder: Builder, index: int, node: Node) -> int | None:
        call = node.kernel
        if not isinstance(call, Call) or index in caught or len(call.callee.nodes) > _LARGEST:
            return None
        numbers = list(node.inputs)
        for _, inner in checked(call.callee.nodes[len(numbers) :]):
            numbers.append(builder.add(inner.renumber(numbers)))
        return numbers[call.callee.output]

    return program.rewrite(rule)
