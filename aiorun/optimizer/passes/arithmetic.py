"""Rewrites that give the same bits for every input of a known dtype.

So `x * 0`, `x - x`, `1 / (1 / x)` and a float's `x + 0` stay, and nothing is regrouped: NaN,
infinity, -0.0 or rounding would tell the difference.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from aiorun.graph import costs
from aiorun.graph.analysis import result_type, written
from aiorun.graph.kernel import Constant, Form
from aiorun.graph.program import Builder, Node, Program

# These round correctly. Others may pick an algorithm, and so a last bit, by an operand's strides.
_EXACT = {np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute, np.sqrt}


def simplify_arithmetic(program: Program) -> Program:
    uses = Counter([program.output, *(i for node in program.nodes for i in node.inputs)])
    needs_own_array = {program.output}.union(
        *(
            node.inputs
            for node in program.nodes
            if node.kernel.ufunc not in _EXACT or node.kernel.writes
        )
    )
    changed_later = written(program)
    # These three go by the new numbers.
    types: dict[int, Any] = {}
    used_once: set[int] = set()  # new arrays, which their one user may as well have made
    steady: set[int] = set()  # never changed in place

    def rule(builder: Builder, index: int, node: Node) -> int | None:
        kind = result_type(node, types)
        # An unused step is left to pruning, which knows whether a `catch` could tell.
        replaceable = uses[index] and isinstance(kind, np.dtype)
        chain = replaceable and _undone(node, kind, builder.nodes, types)
        if chain and (
            used_once.issuperset(chain) or (index not in needs_own_array and chain[-1] in steady)
        ):
            if uses[index] > 1 or not used_once.issuperset(chain):
                used_once.discard(chain[-1])
            if index in changed_later:
                steady.discard(chain[-1])
            return chain[-1]
        own = len(builder.nodes)
        types[own] = kind
        if index not in changed_later:
            steady.add(own)
        if uses[index] == 1 and node.kernel.form is Form.ELEMENTWISE:
            used_once.add(own)
        return None

    return program.rewrite(rule)


def cast_scalars(program: Program) -> Program:
    """Convert the 0.5 of `x * 0.5` to `x`'s dtype once. On a small array, that is half the work."""
    types: dict[int, Any] = {}
    cast: dict[tuple[int, Any], int] = {}

    def rule(builder: Builder, index: int, node: Node) -> int | None:
        dtype, inputs = result_type(node, types), list(node.inputs)
        if node.kernel.ufunc in _EXACT and isinstance(dtype, np.dtype) and dtype.char in "fd":
            for position, source in enumerate(inputs):
                constant = builder.nodes[source].kernel
                if isinstance(constant, Constant) and _casts_quietly(constant.value):
                    if (source, dtype) not in cast:
                        scalar = np.array(constant.value, dtype)
                        scalar.flags.writeable = False
                        cast[source, dtype] = builder.constant(scalar)
                    inputs[position] = cast[source, dtype]
        types[len(builder.nodes)] = dtype
        if tuple(inputs) == node.inputs:
            return None
        return builder.add(Node(node.kernel, tuple(inputs), node.site))

    has_constants = any(isinstance(node.kernel, Constant) for node in program.nodes)
    return program.rewrite(rule) if has_constants else program


def _casts_quietly(value: Any) -> bool:
    if type(value) is float:
        return value == 0 or 1e-30 < abs(value) < 1e30
    return type(value) is int and abs(value) < 1 << 24


def _undone(node: Node, dtype: Any, nodes: list[Node], types: dict[int, Any]) -> list[int] | None:
    """If `node` merely copies an earlier array, return the nodes back to that one."""
    ufunc = node.kernel.ufunc
    if ufunc is None or dtype.kind not in "iuf":
        return None
    inner = nodes[node.inputs[0]]
    if ufunc is np.negative and inner.kernel.ufunc is np.negative:
        return [node.inputs[0], inner.inputs[0]]
    if ufunc is np.positive or (ufunc is np.absolute and inner.kernel.ufunc is np.absolute):
        return [node.inputs[0]]
    orders = [node.inputs, node.inputs[::-1]] if ufunc in (np.add, np.multiply) else [node.inputs]
    for array, other in orders if len(node.inputs) == 2 else ():
        constant = nodes[other].kernel
        same_type = isinstance(types[array], np.dtype) and types[array] == dtype
        if same_type and isinstance(constant, Constant) and _is_neutral(ufunc, constant, dtype):
            return [array]
    return None


def _is_neutral(ufunc: np.ufunc, constant: Constant, dtype: Any) -> bool:
    value = constant.value
    if type(value) not in costs.NUMBERS:
        return False
    if ufunc in (np.multiply, np.divide):
        return bool(value == 1)
    if ufunc not in (np.add, np.subtract) or value != 0:
        return False
    # -0.0 + 0.0 is 0.0, so the zero that changes no float is -0.0.
    return dtype.kind != "f" or (math.copysign(1, value) < 0) == (ufunc is np.add)
