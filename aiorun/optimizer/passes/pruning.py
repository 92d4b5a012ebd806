"""Drops NumPy calls whose results nothing uses. Ops always stay."""

from aiorun.graph.analysis import needed
from aiorun.graph.program import DROPPED, Program


def prune(program: Program) -> Program:
    keep = needed(program)
    if all(keep):
        return program
    return program.rewrite(lambda builder, index, node: None if keep[index] else DROPPED)
