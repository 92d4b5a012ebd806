"""Drops what nothing uses, if running it could neither raise nor warn.

That leaves little but what other passes have bypassed. An unused `a + b` stays: plain code would
raise if the shapes differed, and what comes after it would not run.
"""

from typing import Any

import numpy as np

from aiorun.graph.analysis import catchable, result_type
from aiorun.graph.kernel import Constant
from aiorun.graph.program import DROPPED, Program, checked

_INFALLIBLE = {np.negative, np.positive, np.absolute}  # on arrays of real numbers


def prune(program: Program) -> Program:
    caught = catchable(program)  # a use outside the `catch` lets the error through
    types: dict[int, Any] = {}
    keep = []
    for index, node in checked(program.nodes):
        types[index] = result_type(node, types)
        harmless = (
            node.kernel.ufunc in _INFALLIBLE
            and types[index] is not None
            and types[node.inputs[0]].kind != "c"
            and node.inputs[0] not in caught
        )
        keep.append(index == program.output or not (harmless or isinstance(node.kernel, Constant)))
    for index in reversed(range(len(keep))):
        if keep[index]:
            for source in program.nodes[index].inputs:
                keep[source] = True
    if all(keep):
        return program
    return program.rewrite(lambda builder, index, node: None if keep[index] else DROPPED)
