"""Drops the control dependencies that a node's other dependencies already imply."""

import dataclasses

from aiorun.graph.ordering import control_dependencies
from aiorun.graph.program import Program, checked


def reduce_dependencies(program: Program) -> Program:
    before = control_dependencies(program)
    if not any(before):
        return program
    waits: list[set[int]] = []
    after = []
    for index, node in checked(program.nodes):
        waits.append({*node.inputs, *before[index]})
        candidates = set(before[index]).difference(node.inputs)
        # One step back finds nearly all of them, in linear time.
        implied = set().union(*(candidates & waits[other] for other in waits[index]))
        after.append(tuple(sorted(candidates - implied)))
    if sum(map(len, after)) == sum(map(len, before)):
        return program
    return dataclasses.replace(program, after=tuple(after))
