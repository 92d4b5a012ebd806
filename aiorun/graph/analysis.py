"""Facts about a graph's nodes that several passes, or a pass and the executor, must agree on."""

from collections.abc import Iterable, Sequence

from aiorun.config import Effect
from aiorun.graph.kernel import CATCH, Form, Input
from aiorun.graph.program import Node, Program, checked


def operands(node: Node, positions: Sequence[int] | None) -> Sequence[int]:
    """Return the inputs of `node` at `positions`, or all of them for None."""
    return node.inputs if positions is None else [node.inputs[at] for at in positions]


def needed(program: Program) -> list[bool]:
    """Mark the nodes that must run: all but NumPy calls whose results nothing uses."""
    from_op: set[int] = set()  # `reply["id"]` may be there to raise
    keep = []
    for index, (kernel, inputs, site) in checked(program.nodes):
        if kernel.is_async or (kernel.form is Form.ACCESS and inputs[0] in from_op):
            from_op.add(index)
        keep.append(
            index in from_op
            or kernel.checks
            or kernel.effect is not Effect.PURE
            or isinstance(kernel, Input)
            or bool(site.errstate)
        )
    keep[program.output] = True
    for index in reversed(range(len(keep))):
        if keep[index]:
            for source in program.nodes[index].inputs:
                keep[source] = True
    return keep


def catchable(program: Program) -> set[int]:
    """Return the nodes whose failure a `catch` might handle."""
    found = {node.inputs[0] for node in program.nodes if node.kernel is CATCH}
    for index in range(max(found, default=-1), -1, -1):
        if index in found:
            found.update(program.nodes[index].inputs)
    return found


def sharing_memory(program: Program, roots: Iterable[int]) -> set[int]:
    """Return `roots`, and the nodes that they may be views of or contain."""
    found = set(roots)
    for index in range(max(found, default=-1), -1, -1):
        if index in found:
            node = program.nodes[index]
            found.update(operands(node, node.kernel.aliases))
    return found


def written(program: Program) -> set[int]:
    """Return the nodes whose results something may change in place."""
    roots: list[int] = []
    for _, node in checked(program.nodes):
        if node.kernel.effect is not Effect.PURE:
            roots += operands(node, node.kernel.writes or None)
    return sharing_memory(program, roots)
