"""Fuses runs of element-wise nodes, with the slices, reductions and updates among them.

Only neighbours fuse, so nothing moves past anything else, and errors keep their order.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from aiorun.graph import costs
from aiorun.graph.analysis import catchable, reduction_options
from aiorun.graph.kernel import ITEM, Constant, Form, Input, Kernel
from aiorun.graph.numpy_kernels import GETITEM
from aiorun.graph.program import DROPPED, Builder, Node, Program, checked
from aiorun.optimizer.fused import fused_kernel

_LONGEST = 128  # steps; a longer run would be slow to plan, and could not pause for other tasks
_MOST_OPS_TRACKED = 16


def fuse(program: Program) -> Program:
    nodes = program.nodes
    last_use = {source: index for index, node in checked(nodes) for source in node.inputs}
    last_use[program.output] = len(nodes)
    groups = {group[-1]: group for run in _runs(program, last_use) for group in _groups(run, nodes)}
    if not groups:
        return program
    fused = {member for group in groups.values() for member in group}
    make = functools.cache(fused_kernel)  # a loop in the body repeats its groups
    builder, numbers = Builder(), [DROPPED] * len(nodes)
    constant = functools.cache(builder.constant)
    for index, node in checked(nodes):
        if index not in fused:
            numbers[index] = builder.add(node.renumber(numbers))
        elif group := groups.get(index):
            results = [member for member in group if last_use.get(member, 0) > index] or [index]
            whole = builder.add(_fuse(nodes, group, results, make).renumber(numbers))
            for position, member in enumerate(results):
                numbers[member] = whole
                if len(results) > 1:
                    numbers[member] = builder.add(Node(ITEM, (whole, constant(position))))
    output = numbers[program.output]
    return dataclasses.replace(program, nodes=tuple(builder.nodes), output=output, after=None)


def _fuse(
    nodes: Sequence[Node], group: list[int], results: list[int], make: Callable[..., Kernel]
) -> Node:
    members = set(group)
    operands = [*dict.fromkeys(i for m in group for i in nodes[m].inputs if i not in members)]
    local = {index: position for position, index in enumerate(operands + group)}
    kernel = make(
        tuple(_is_scalar(nodes[index].kernel) for index in operands),
        tuple(nodes[member].renumber(local) for member in group),
        tuple(local[member] for member in results),
    )
    return Node(kernel, tuple(operands))


def _runs(program: Program, last_use: dict[int, int]) -> Iterator[list[int]]:
    """Yield stretches of neighbours that wait for the same ops, under the same `np.errstate`."""
    nodes, caught = program.nodes, catchable(program)
    ops: list[tuple[int, ...]] = []
    run: dict[int, Kernel] = {}

    def can_join(index: int, node: Node) -> bool:
        first = next(iter(run))
        if node.kernel is GETITEM and run.get(node.inputs[0], GETITEM) is not GETITEM:
            return False  # the run takes its slices before it computes anything
        return (
            len(run) < _LONGEST
            and ops[index] == ops[first]
            and node.site.errstate == nodes[first].site.errstate
            and not any(_drops_an_axis(run[i]) for i in node.inputs if i in run)
        )

    for index, node in checked(nodes):
        upstream = {op for i in node.inputs for op in ops[i]}
        stands_for_them = node.kernel.is_async or len(upstream) > _MOST_OPS_TRACKED
        ops.append((index,) if stands_for_them else tuple(sorted(upstream)))
        if node.kernel.form is Form.SOURCE:
            continue
        if run and not can_join(index, node):
            yield [*run]
            run = {}
        if node.kernel.form is Form.UPDATE:  # of an array that nothing else will see
            target = node.inputs[0]
            is_own = run.get(target, GETITEM) is not GETITEM and last_use[target] == index
            fits = is_own and node.kernel.ufunc is not None
        else:
            fits = _can_fuse(node, nodes)
        if fits and index not in caught:
            run[index] = node.kernel
        elif run:
            yield [*run]
            run = {}
    yield [*run]


def _can_fuse(node: Node, nodes: Sequence[Node]) -> bool:
    if node.kernel is GETITEM:
        return _class_of(nodes[node.inputs[1]].kernel) in (int, slice, tuple)
    if node.kernel.form is Form.REDUCTION:
        options = reduction_options(node).values()
        return all(_class_of(nodes[index].kernel) in (int, bool) for index in options)
    return node.kernel.form is Form.ELEMENTWISE


def _drops_an_axis(kernel: Kernel) -> bool:
    return kernel.form is Form.REDUCTION and "keepdims" not in kernel.keywords


def _groups(run: list[int], nodes: Sequence[Node]) -> Iterator[list[int]]:
    """Cut `run` wherever no value crosses, so that independent chains stay independent."""
    last_use = {source: member for member in run for source in nodes[member].inputs}
    group, reach = [], -1
    for member in run:
        group.append(member)
        reach = max(reach, last_use.get(member, -1))
        if reach <= member:
            if any(nodes[index].kernel is not GETITEM for index in group):
                yield group
            group, reach = [], -1


def _is_scalar(kernel: Kernel) -> bool:
    if isinstance(kernel, Constant) and type(kernel.value) is np.ndarray:
        return kernel.value.ndim == 0 and kernel.value.dtype in costs.NUMERIC_DTYPES
    return _class_of(kernel) in costs.SCALARS


def _class_of(kernel: Kernel) -> type | None:
    """Return the class of a source's value. None if it is unknown, or an array's."""
    if isinstance(kernel, Input) and isinstance(kernel.type, type):
        return kernel.type
    return type(kernel.value) if isinstance(kernel, Constant) else None
