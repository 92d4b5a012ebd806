"""Facts about a graph's nodes that several passes, or a pass and the executor, must agree on."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from aiorun.config import Effect
from aiorun.graph import costs
from aiorun.graph.kernel import CATCH, Constant, Input, type_of
from aiorun.graph.program import Node, Program, checked


def operands(node: Node, positions: Sequence[int] | None) -> Sequence[int]:
    """Return the inputs of `node` at `positions`, or all of them for None."""
    return node.inputs if positions is None else [node.inputs[at] for at in positions]


def reduction_options(node: Node) -> dict[str, int]:
    """Return the inputs that are a reduction's `axis` and, if it is given, its `keepdims`."""
    names = ("axis", *node.kernel.keywords)
    return dict(zip(reversed(names), reversed(node.inputs[1:]), strict=False))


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


def result_type(node: Node, types: dict[int, Any]) -> Any:
    """Return what `type_of` will give for the node's result, or None if that is unknown."""
    kernel = node.kernel
    if isinstance(kernel, Input):
        return kernel.type
    if isinstance(kernel, Constant):
        return type_of(kernel.value)
    if kernel.ufunc is None or kernel.writes:
        return None
    return _resolve(kernel.ufunc, *[types[i] for i in node.inputs])


@functools.lru_cache(maxsize=1024, typed=True)
def _resolve(ufunc: np.ufunc, *types: Any) -> Any:
    arrays = [kind for kind in types if isinstance(kind, np.dtype)]
    scalars = [kind for kind in types if not isinstance(kind, np.dtype)]
    if not (arrays and set(arrays) <= costs.NUMERIC_DTYPES and set(scalars) <= costs.NUMBERS):
        return None
    weak = [k if k is int or k is float or k is complex else np.dtype(k) for k in types]
    try:
        return ufunc.resolve_dtypes((*weak, None))[-1]
    except TypeError:
        return None
