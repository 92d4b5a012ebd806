"""A graph with its kernels bound and its dependencies counted, ready to run any number of times."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from aiorun import tracing
from aiorun.graph.analysis import catchable, sharing_memory
from aiorun.graph.kernel import Constant, Form, Kernel
from aiorun.graph.ordering import control_dependencies
from aiorun.graph.program import Call, Program, checked
from aiorun.graph.site import Site, Step

Execute = Callable[["Plan", list[Any]], Any]
Views = list[weakref.ref[Any]]


def note_view(result: Any, views: Views | None) -> None:
    """Add `result` if it may be read-only for being a view of a borrowed array."""
    if views is not None and isinstance(result, ndarray) and not result.flags.writeable:
        views.append(weakref.ref(result))


class Plan:
    """Tables with an entry for each node. A step is the number of a node that computes.

    The entries are numbers, tuples of numbers and shared functions, which the garbage collector
    passes over. With objects for each step, collecting beside a huge plan would stall the loop.

    Attributes:
        calls: The node's kernel, as a function of the list of its operands.
        reads: The steps whose results it takes.
        frees: Those of which it is the last reader, in program order.
        followers: The steps that wait for it.
        waits: How many steps it waits for.
        readers: How many steps take its result, and the caller for the output.
        blank: The values of a new run, after its inputs: constants, and None for each step.
        line: The first steps, for as long as running them one after another loses nothing.
        roots: The steps that wait for none.
        handed: The NumPy steps whose results may get to an op, which could keep them.
    """

    def __init__(
        self, program: Program, execute: Execute, library: "dict[Program, Plan] | None" = None
    ) -> None:
        nodes, after = program.nodes, control_dependencies(program)
        callees = {} if library is None else library
        self.name = program.name
        self.nodes = nodes
        self.output = program.output
        self.catchable = catchable(program)
        given = [source for node in nodes if node.kernel.is_async for source in node.inputs]
        self.handed = {
            step
            for step in sharing_memory(program, given)
            if not nodes[step].kernel.is_async and nodes[step].kernel.aliases != ()
        }
        self.blank = [
            node.kernel.value if isinstance(node.kernel, Constant) else None
            for node in nodes[len(program.inputs) :]
        ]

        @functools.cache
        def bind(kernel: Kernel, site: Site, operands: int) -> Step:
            if not isinstance(kernel, Call):
                return site.bind(kernel, range(operands))
            if kernel.callee not in callees:
                callees[kernel.callee] = Plan(kernel.callee, execute, callees)
            return functools.partial(execute, callees[kernel.callee])

        self.calls: dict[int, Step] = {}
        self.reads: list[tuple[int, ...]] = [()] * len(nodes)
        self.waits = [0] * len(nodes)
        self.readers = [0] * len(nodes)
        self.readers[program.output] = 1
        followers: dict[int, list[int]] = {}
        last_reader: dict[int, int] = {}
        latest_wait: dict[int, int] = {}
        for step, (kernel, inputs, site) in checked(nodes):
            if kernel.form is Form.SOURCE:
                continue
            self.calls[step] = bind(kernel, site, len(inputs))
            reads = self.reads[step] = tuple(self.calls.keys() & inputs)
            for source in reads:
                self.readers[source] += 1
                last_reader[source] = step
            awaited = {*reads, *after[step]} if after[step] else reads
            self.waits[step] = len(awaited)
            for source in awaited:
                followers.setdefault(source, []).append(step)
            latest_wait[step] = max(awaited, default=-1)
        self.steps = list(self.calls)
        self.roots = [step for step in self.steps if not self.waits[step]]
        self.followers = [tuple(followers.pop(index, ())) for index in range(len(nodes))]
        self.frees = self.reads.copy()
        last_reader[program.output] = len(nodes)
        for step in self.steps:
            unread = () if self.readers[step] else (step,)
            self.frees[step] = (*[i for i in self.reads[step] if last_reader[i] == step], *unread)

        # An op can be awaited in line if every later step waits for it, or for one that does.
        length, earliest = len(self.steps), len(nodes)
        for position in reversed(range(length)):
            step = self.steps[position]
            if step in self.catchable or (nodes[step].kernel.is_async and earliest < step):
                length = position
            earliest = min(earliest, latest_wait[step])
        self.line = self.steps[:length]

    @functools.cached_property
    def users(self) -> dict[int, list[int]]:
        """For each step whose result is taken, the steps that take it."""
        users: dict[int, list[int]] = {}
        for step in self.steps:
            for source in self.reads[step]:
                users.setdefault(source, []).append(step)
        return users

    @functools.cached_property
    def outline(self) -> tracing.Outline:
        """The steps and their dependencies for a profile, which numbers them from 0."""
        awaited: dict[int, list[int]] = {step: [] for step in self.steps}
        for position, step in enumerate(self.steps):
            for follower in self.followers[step]:
                awaited[follower].append(position)
        rows = [(self.nodes[step].kernel.name, tuple(awaited[step])) for step in self.steps]
        return tracing.outline(self.name, tuple(rows))
