"""Control dependencies: what each node waits for, besides its inputs, to keep the code's order."""

from collections.abc import Callable, Sequence

from aiorun.config import Effect
from aiorun.graph.analysis import operands
from aiorun.graph.kernel import Constant, Form, Input, Kernel
from aiorun.graph.program import Node, Program, checked

Selector = Callable[[Node], Sequence[int]]


def control_dependencies(program: Program) -> Sequence[Sequence[int]]:
    """Return, for each node, the earlier ones that must end before it starts."""
    if program.after is not None:
        return program.after
    if all(node.kernel.effect is Effect.PURE for node in program.nodes):
        return [()] * len(program.nodes)
    after = _order_effects(program.nodes)
    _order_writes(program.nodes, after, _aliased, _overwritten)
    # A method of an op's result may change that result, but is trusted to leave the op's arguments
    # alone. Otherwise each `get(session, url).json()` would hold back the next.
    _order_writes(program.nodes, after, _part_of, _receiver)
    return after


def _order_effects(nodes: Sequence[Node]) -> list[list[int]]:
    """An ordered node waits for every earlier node, and holds back every later impure one."""
    after: list[list[int]] = []
    barrier: list[int] = []
    since: list[int] = []
    for index, (kernel, _, _) in checked(nodes):
        if kernel.effect is Effect.ORDERED:
            after.append(barrier + since)
            barrier, since = [index], []
        else:
            after.append([] if kernel.effect is Effect.PURE else list(barrier))
            if kernel.form is not Form.SOURCE:
                since.append(index)
    return after


def _aliased(node: Node) -> Sequence[int]:
    return operands(node, node.kernel.aliases)


def _overwritten(node: Node) -> Sequence[int]:
    if node.kernel.effect is Effect.ORDERED:
        return node.inputs
    return () if node.kernel.form is Form.METHOD else operands(node, node.kernel.writes)


def _part_of(node: Node) -> Sequence[int]:
    return node.inputs[:1] if node.kernel.form in (Form.ACCESS, Form.METHOD) else ()


def _receiver(node: Node) -> Sequence[int]:
    return node.inputs[:1] if node.kernel.form is Form.METHOD else ()


class _Memory:
    """Results that may share memory, as a set in a union-find forest."""

    __slots__ = ("merged_into", "readers", "writer")

    def __init__(self) -> None:
        self.merged_into: _Memory | None = None
        self.readers: list[int] = []  # since the last write
        self.writer: int | None = None

    def root(self) -> "_Memory":
        root = self
        while root.merged_into is not None:
            root = root.merged_into
        if root is not self:
            self.merged_into = root
        return root


def _order_writes(
    nodes: Sequence[Node], after: list[list[int]], aliased: Selector, overwritten: Selector
) -> None:
    """A read waits for the last write to its memory; a write, also for the reads since."""
    if not any(map(overwritten, nodes)):
        return
    memory_of: dict[int, _Memory] = {}

    def memories(indices: Sequence[int]) -> set[_Memory]:
        return {memory_of[i].root() for i in indices if i in memory_of}

    for index, node in checked(nodes):
        if node.kernel.form is Form.SOURCE and not _is_mutable(node.kernel):
            continue
        changed = memories(overwritten(node))
        for memory in memories(node.inputs):
            if memory.writer is not None:
                after[index].append(memory.writer)
            if memory in changed:
                after[index] += memory.readers
                memory.readers, memory.writer = [], index
            else:
                memory.readers.append(index)
        shared = memories(aliased(node))
        own = memory_of[index] = max(shared, key=lambda m: len(m.readers), default=_Memory())
        writers = {memory.writer for memory in shared} - {None}
        if writers:
            own.writer = writers.pop() if len(writers) == 1 else index  # it waits for them all
        for memory in shared - {own}:
            memory.merged_into = own
            own.readers += memory.readers


def _is_mutable(source: Kernel) -> bool:
    """Arrays from outside are borrowed, so only containers count."""
    assert isinstance(source, Input | Constant)
    kind = source.type if isinstance(source, Input) else type(source.value)
    return isinstance(kind, type) and issubclass(kind, list | dict | set | bytearray)
