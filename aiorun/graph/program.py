"""The immutable graph that passes rewrite and the executor runs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from aiorun.cancellation import check_cancelled
from aiorun.errors import InvalidArgumentError, add_note, contain
from aiorun.graph.kernel import Constant, Form, Input, Kernel
from aiorun.graph.site import NOWHERE, Site

T = TypeVar("T")

DROPPED = -1
"""What a rewrite's rule returns for a node that nothing needs."""


class Node(NamedTuple):
    """A kernel, applied to the results of the earlier nodes that `inputs` numbers."""

    kernel: Kernel
    inputs: tuple[int, ...] = ()
    site: Site = NOWHERE

    def renumber(self, numbers: Sequence[int] | Mapping[int, int]) -> "Node":
        """Return this node with each input `i` made `numbers[i]`."""
        inputs = tuple([numbers[i] for i in self.inputs])
        return self if inputs == self.inputs else Node(self.kernel, inputs, self.site)

    def blame(self, error: BaseException) -> Exception:
        """Return what the caller should see for `error`, which this node raised."""
        error = contain(error)
        if self.site is not NOWHERE:
            add_note(error, f"in {self.kernel.name}, recorded at {self.site}")
        return error


def checked(items: Sequence[T]) -> Iterator[tuple[int, T]]:
    """Like `enumerate`, but a long walk stops when it is cancelled."""
    for start in range(0, len(items), 512):
        check_cancelled()
        yield from enumerate(items[start : start + 512], start)


class Builder:
    """The new nodes during a rewrite."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> int:
        """Append `node`, and return its number."""
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, value: object) -> int:
        return self.add(Node(Constant(value=value)))


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Nodes in the order that the code ran them, inputs first. That order defines its meaning.

    `after` lists, for each node, those that it waits for without reading them. Unless a pass has
    set it, it is None, and follows from the nodes' order and effects.
    """

    kind: ClassVar[str] = "graph"

    name: str
    nodes: tuple[Node, ...]
    output: int
    after: tuple[tuple[int, ...], ...] | None = None

    @property
    def node_count(self) -> int:
        """How many nodes compute something: inputs and constants do not count."""
        return sum(node.kernel.form is not Form.SOURCE for node in self.nodes)

    @property
    def inputs(self) -> list[Input]:
        return [node.kernel for node in self.nodes if isinstance(node.kernel, Input)]

    def validate(self) -> None:
        """Raise `InvalidArgumentError` unless this is a legal graph."""
        if not isinstance(self.nodes, tuple) or not 0 <= self.output < len(self.nodes):
            raise InvalidArgumentError("a graph needs a tuple of nodes, and one of them as output")
        if self.after is not None and len(self.after) != len(self.nodes):
            raise InvalidArgumentError("`after` must be None, or have an entry for each node")
        if not all(isinstance(node.kernel, Input) for node in self.nodes[: len(self.inputs)]):
            raise InvalidArgumentError("a graph's inputs must come first")
        for index, (kernel, inputs, _) in checked(self.nodes):
            for needed in inputs + self.after[index] if self.after else inputs:
                if not 0 <= needed < index:
                    raise InvalidArgumentError(
                        f"node {index} ({kernel.name}) needs node {needed}, which is not before it"
                    )

    def rewrite(self, rule: Callable[[Builder, int, Node], int | None]) -> Self:
        """Return a graph built by calling `rule(builder, index, node)` for each node in turn.

        `node.inputs` are already numbers in `builder.nodes`; `index` is the node's old number.
        The rule returns the number of the node that replaces it, or None to keep it. If it keeps
        them all, the result is this graph.
        """
        builder, renumbered, changed = Builder(), list[int](), False
        for index, node in checked(self.nodes):
            if len(builder.nodes) != index or changed:
                node = node.renumber(renumbered)
            replacement = rule(builder, index, node)
            changed = changed or replacement is not None
            renumbered.append(builder.add(node) if replacement is None else replacement)
        if not changed:
            return self
        nodes, output = tuple(builder.nodes), renumbered[self.output]
        return dataclasses.replace(self, nodes=nodes, output=output, after=None)

    def map_functions(self, rewrite: Callable[[Any], Any]) -> Self:
        """Return this graph with each library function `f` that it calls made `rewrite(f)`."""

        def rule(builder: Builder, index: int, node: Node) -> int | None:
            call = node.kernel
            if not isinstance(call, Call) or (callee := rewrite(call.callee)) is call.callee:
                return None
            return builder.add(node._replace(kernel=dataclasses.replace(call, callee=callee)))

        rewritten = self.rewrite(rule)
        return self if rewritten is self else dataclasses.replace(rewritten, after=self.after)


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Kernel):
    """A call of a library function."""

    callee: Program
    is_async: bool = True


def size_with_callees(kernels: Sequence[Kernel]) -> int:
    """Count `kernels`, and the nodes of each library function that they can reach."""
    size, pending, seen = 0, [kernels], set[Program]()
    while pending:
        kernels = pending.pop()
        size += len(kernels)
        for callee in {kernel.callee for kernel in kernels if type(kernel) is Call} - seen:
            seen.add(callee)
            pending.append([node.kernel for node in callee.nodes])
    return size
