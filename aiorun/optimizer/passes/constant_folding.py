"""Computes, once, the NumPy calls that depend on constants alone."""

from typing import Any

import numpy as np

from aiorun.config import Effect
from aiorun.graph import costs
from aiorun.graph.analysis import sharing_memory, written
from aiorun.graph.kernel import Constant, Form
from aiorun.graph.program import Builder, Node, Program
from aiorun.graph.site import apply

_MOST_GROWTH = 100 * 1024  # bytes by which a result may outgrow its operands


def fold_constants(program: Program) -> Program:
    if not any(isinstance(node.kernel, Constant) for node in program.nodes):
        return program
    # The caller and ops may change an array that they get, so each call must make its own.
    given = [i for node in program.nodes if node.kernel.is_async for i in node.inputs]
    given_away = sharing_memory(program, [program.output, *given]) | written(program)

    def rule(builder: Builder, index: int, node: Node) -> int | None:
        kernel = node.kernel
        if kernel.form is Form.SOURCE or kernel.is_async or kernel.effect is not Effect.PURE:
            return None
        sources = [builder.nodes[i].kernel for i in node.inputs]
        args = tuple(source.value for source in sources if isinstance(source, Constant))
        if len(args) < len(sources) or (arrays := _arrays_in(args)) is None:
            return None
        allowed = _MOST_GROWTH + sum(array.nbytes for array in arrays)
        if kernel.form is Form.ELEMENTWISE and costs.broadcast_size(args) > allowed:
            return None
        try:
            with np.errstate(all="raise"):
                result = apply(kernel, args)
        except Exception:
            return None  # each call should meet this error or warning for itself
        made = _arrays_in(result)
        if made is None or (made and index in given_away) or sum(a.nbytes for a in made) > allowed:
            return None
        for array in made:
            array.flags.writeable = False
        return builder.constant(result)

    return program.rewrite(rule)


def _arrays_in(value: Any) -> list[Any] | None:
    """Return the arrays in `value`, or None unless it is plain data that is safe to fold.

    Empty and complex arrays are not: they draw warnings that `np.errstate` cannot trap.
    """
    if type(value) is np.ndarray:
        return [value] if value.size and value.dtype.kind in "biuf" else None
    if isinstance(value, tuple):
        parts = [_arrays_in(part) for part in value]
        return None if None in parts else [array for part in parts for array in part or ()]
    is_plain = type(value) in costs.SCALARS or costs.is_basic_index(value)
    return [] if is_plain and not isinstance(value, complex | np.complexfloating) else None
