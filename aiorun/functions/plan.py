"""A graph with its kernels bound and its dependencies counted, ready to run any number of times."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from aiorun import tracing
from aiorun.graph.analysis import catchable, needed
from aiorun.graph.kernel import Constant, Form
from aiorun.graph.ordering import control_dependencies
from aiorun.graph.program import Call, Node, Program, checked
from aiorun.graph.site import gatherer

Execute = Callable[["Plan", list[Any]], Any]


class Step:
    """A node that computes. `run` and `gather` take the values of all nodes."""

    __slots__ = (
        "cost",
        "frees",
        "gather",
        "index",
        "is_async",
        "next",
        "node",
        "number",
        "reads",
        "run",
    )

    def __init__(
        self, index: int, number: int, node: Node, run: Callable[[Sequence[Any]], Any]
    ) -> None:
        self.index = index  # among the nodes
        self.number = number  # among the steps
        self.node = node
        self.run = run
        self.gather = gatherer(node.inputs)
        self.cost = node.kernel.cost
        self.is_async = node.kernel.is_async
        self.reads: list[int] = []  # the steps whose results it takes
        self.frees: list[int] = []  # those of which it is the last reader, in program order
        self.next: list[Step] = []  # the steps that wait for it


class Plan:
    """
    Attributes:
        blank: The values of a new run, after its inputs: constants, and None for each step.
        line: The first steps, for as long as running them one after another loses nothing.
        roots: The steps that wait for none.
        waits: For each node, how many steps it waits for.
        readers: For each node, how many steps take its result, and the caller for the output.
    """

    def __init__(
        self, program: Program, execute: Execute, library: "dict[Program, Plan] | None" = None
    ) -> None:
        nodes, after = program.nodes, control_dependencies(program)
        library = {} if library is None else library
        self.name = program.name
        self.output = program.output
        self.blank = [
            node.kernel.value if isinstance(node.kernel, Constant) else None
            for node in nodes[len(program.inputs) :]
        ]
        self.waits = [0] * len(nodes)
        self.readers = [0] * len(nodes)
        self.readers[program.output] = 1
        self.catchable = catchable(program)
        self.needed = needed(program) if self.catchable else []

        steps: dict[int, Step] = {}
        last_reader: dict[int, Step] = {}
        latest_wait = []
        for index, node in checked(nodes):
            if node.kernel.form is Form.SOURCE:
                continue
            step = steps[index] = Step(index, len(steps), node, _bind(node, execute, library))
            step.reads = [source for source in set(node.inputs) if source in steps]
            for source in step.reads:
                self.readers[source] += 1
                last_reader[source] = step
            last_reader[index] = step
            awaited = {*step.reads, *after[index]} if after[index] else step.reads
            self.waits[index] = len(awaited)
            for source in awaited:
                steps[source].next.append(step)
            latest_wait.append(max(awaited, default=-1))
        for source, step in last_reader.items():
            if source != program.output:
                step.frees.append(source)
        self.steps = list(steps.values())
        self.roots = [step for step in self.steps if not self.waits[step.index]]

        # An op can be awaited in line if every later step waits for it, or for one that does.
        length, earliest = len(self.steps), len(nodes)
        for position in reversed(range(length)):
            step = self.steps[position]
            if step.index in self.catchable or (step.is_async and earliest < step.index):
                length = position
            earliest = min(earliest, latest_wait[position])
        self.line = self.steps[:length]

    @cached_property
    def outline(self) -> tracing.Outline:
        awaited: list[list[int]] = [[] for _ in self.steps]
        for step in self.steps:
            for follower in step.next:
                awaited[follower.number].append(step.number)
        labels = [step.node.kernel.name for step in self.steps]
        return tracing.outline(self.name, tuple(zip(labels, map(tuple, awaited), strict=True)))


def _bind(
    node: Node, execute: Execute, library: dict[Program, Plan]
) -> Callable[[Sequence[Any]], Any]:
    if not isinstance(node.kernel, Call):
        return node.site.bind(node.kernel, node.inputs)
    callee = node.kernel.callee
    if callee not in library:
        library[callee] = Plan(callee, execute, library)
    plan, gather = library[callee], gatherer(node.inputs)
    return lambda values: execute(plan, list(gather(values)))
