"""The kernel that a run of element-wise nodes and reductions becomes.

Step by step, it is the code as written. Large arrays are walked in blocks instead, but only while
nothing goes wrong: at the first floating-point flag or error the steps start again on whole arrays,
so that every warning and error is NumPy's own.
"""

import contextlib
import copy
import dataclasses
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from aiorun.graph import costs
from aiorun.graph.analysis import reduction_options
from aiorun.graph.kernel import Form, Kernel
from aiorun.graph.numpy_kernels import GETITEM, element_cost
from aiorun.graph.program import Node
from aiorun.graph.site import Step, apply, gatherer
from aiorun.optimizer.blocks import SMALLEST_BLOCKED, run_in_blocks
from aiorun.optimizer.stages import stages

_WORTH_BLOCKS = 24e6  # by its bound; less work does not repay setting up blocks and a second thread


def fused_kernel(
    is_scalar: Sequence[bool], nodes: Sequence[Node], results: Sequence[int]
) -> Kernel:
    """Return a kernel that runs `nodes`, and gives one result or a tuple of them.

    Values are numbered with the operands first (`is_scalar` has an entry for each), then `nodes`.
    """
    fused = _Fused(is_scalar, nodes, results)
    names = [node.kernel.name for node in nodes]
    shown = names if len(names) <= 12 else [*names[:10], f"{len(names) - 10} more"]
    has_views = any(result in fused.views for result in results)
    return Kernel(
        name=f"fused[{' '.join(shown)}]",
        fn=fused.run,
        when_heavy=fused.run_heavy,
        cost=fused.cost,
        cheap=min(costs.CHEAP / fused.largest_share, costs.LONGEST_TURN),
        aliases=None if has_views else (),
    )


def _out_of_place(node: Node) -> Node:
    """Stages reorder the steps, so there `a += b` must leave `a` for those that came before it."""
    if node.kernel.form is not Form.UPDATE:
        return node
    update: Any = node.kernel.fn
    kernel = dataclasses.replace(node.kernel, fn=lambda a, b: update(copy.copy(a), b))
    return node._replace(kernel=kernel)


class _Temporaries(list[Any]):
    """Values that are let go of as they are read for the last time.

    An operator then holds the only reference, and NumPy computes into that array, as it does for
    the temporaries of `a * b + c`.
    """

    last_reads: set[int]

    def pace(self, steps: Iterable[Any], last_reads: Iterable[set[int]]) -> Iterator[Any]:
        for step, self.last_reads in zip(steps, last_reads, strict=True):
            yield step
        self.last_reads = set()

    def __getitem__(self, slot: Any) -> Any:
        value = super().__getitem__(slot)
        if type(slot) is int and slot in self.last_reads:
            self[slot] = None
        return value


class _Fused:
    def __init__(
        self, is_scalar: Sequence[bool], nodes: Sequence[Node], results: Sequence[int]
    ) -> None:
        numbered = dict(enumerate(nodes, len(is_scalar)))
        # Slices of the operands ride along, or each one in a stencil would end a run.
        self.views = {i: node for i, node in numbered.items() if node.kernel is GETITEM}
        self.arithmetic = {i: _out_of_place(n) for i, n in numbered.items() if i not in self.views}
        self.results = results
        self.errstate = nodes[0].site.errstate
        read = {i for node in self.arithmetic.values() for i in node.inputs}
        sized = [i for i in read if i in self.views or (i < len(is_scalar) and not is_scalar[i])]
        self.get_arrays = gatherer(sized)
        reductions = {i: n for i, n in numbered.items() if n.kernel.form is Form.REDUCTION}
        self.reduces = bool(reductions)
        self.keepdims = [reduction_options(reductions[i])["keepdims"] for i in read & {*reductions}]
        self.fixed_cost = costs.CALL * len(nodes)
        element_costs = [element_cost(node.kernel.name) for node in self.arithmetic.values()]
        self.element_cost = sum(element_costs)
        self.largest_share = max(element_costs) / self.element_cost  # of any one call of NumPy

        # A result takes the slot of a value that is no longer needed, which frees that value.
        last_use = {source: index for index, node in numbered.items() for source in node.inputs}
        slots, spare, count = list(range(len(is_scalar))), list[int](), len(is_scalar)
        self.steps = []
        self.last_reads: list[set[int]] = []  # the slots that each step is the last to need
        for index, node in numbered.items():
            step = node.site.bind(node.kernel, [slots[i] for i in node.inputs])
            dead = {i for i in node.inputs if i in numbered and last_use[i] == index}
            spare += [slots[i] for i in dead.difference(results)]
            spent = {slots[i] for i in dead.difference(results) if node.inputs.count(i) == 1}
            self.last_reads.append(spent)
            slots.append(spare.pop() if spare else (count := count + 1) - 1)
            if index not in last_use and index not in results:
                spare.append(slots[index])
            self.steps.append((slots[index], step))
        self.blame = {step: node for (_, step), node in zip(self.steps, nodes, strict=True)}
        self.empty_slots = [None] * (count - len(is_scalar))
        self.get_results = operator.itemgetter(*[slots[result] for result in results])

    def cost(self, args: Sequence[Any]) -> float:
        return self.fixed_cost + self.element_cost * self.size(args)

    def size(self, args: Sequence[Any]) -> float:
        """Bound the size of each step's result."""
        try:
            size = costs.broadcast_size(
                self.get_arrays(self.with_views(args) if self.views else args)
            )
        except Exception:
            return costs.UNKNOWN
        # Reducing (0, n) gives n elements, and reducing (n, 1) gives what broadcasts to (n, n).
        if self.reduces and not (size and all(args[i] for i in self.keepdims)):
            return costs.UNKNOWN
        return size

    def with_views(self, args: Sequence[Any]) -> list[Any]:
        values: list[Any] = [*args, *[None] * len(self.steps)]
        for index, node in self.views.items():
            owner, key = values[node.inputs[0]], values[node.inputs[1]]
            if costs.subscript((owner, key)) != costs.CALL:
                raise NotImplementedError("this index does more than take a view")
            values[index] = owner[key]
        return values

    def run(self, *args: Any, frugally: bool = False) -> Any:
        values = [*args, *self.empty_slots]
        steps: Iterable[tuple[int, Step]] = self.steps
        if frugally:
            values = _Temporaries(values)
            steps = values.pace(steps, self.last_reads)
        try:
            for slot, step in steps:
                values[slot] = step(values)
        except Exception as error:
            self.blame[step].blame(error)
            raise
        return self.get_results(values)

    def run_heavy(self, *args: Any) -> Any:
        size = self.size(args)
        if size >= SMALLEST_BLOCKED and _WORTH_BLOCKS <= size * self.element_cost < costs.UNKNOWN:
            with contextlib.suppress(Exception):
                return self.run_in_stages(args)
        return self.run(*args, frugally=True)

    def run_in_stages(self, args: Sequence[Any]) -> Any:
        values, left = self.with_views(args), dict(self.arithmetic)
        modes = np.geterr() | dict(self.errstate)
        traps: Any = {
            flag: "ignore" if modes[flag] == "ignore" else "raise" for flag in np.geterr()
        }
        with np.errstate(**traps):
            for stage in stages(self.arithmetic, values):
                left = {index: node for index, node in left.items() if index not in stage.steps}
                kept = {*self.results, *(i for node in left.values() for i in node.inputs)}
                if math.prod(stage.shape) >= SMALLEST_BLOCKED:
                    run_in_blocks(stage, values, kept)
                else:
                    for index, node in stage.steps.items():
                        values[index] = apply(node.kernel, [values[i] for i in node.inputs])
                for index in self.arithmetic.keys() - kept:
                    values[index] = None
        return operator.itemgetter(*self.results)(values)
