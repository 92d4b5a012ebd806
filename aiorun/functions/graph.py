"""`Graph`: a snapshot of one run of a function's body, which can be called, shown and optimized."""

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy import ndarray

from aiorun import borrowing
from aiorun.config import Effect
from aiorun.functions.executor import execute
from aiorun.functions.nests import Nest, leaves, scan
from aiorun.functions.object_kernels import CHECK_ARGUMENT, check_argument
from aiorun.functions.op import mark_as_coroutine_function
from aiorun.functions.plan import Views
from aiorun.functions.plan_cache import Planner
from aiorun.functions.recorder import Recorder
from aiorun.functions.recording_state import recorder
from aiorun.functions.value import Lazy
from aiorun.graph import printing
from aiorun.graph.analysis import operands, sharing_memory
from aiorun.graph.costs import SCALARS
from aiorun.graph.kernel import Input
from aiorun.graph.program import Call, Program, size_with_callees
from aiorun.runtime import current_runtime

INPUT: Any = object()  # marks where the traced arguments had an input


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Program):
    """What `fn.trace(*args)` recorded. It is immutable.

    `await graph(*args)` runs it without running the body again, and a function's body may call it.
    Array arguments need the traced dtypes, and the traced shapes only if the body read them.
    `print(graph)` lists it, and a notebook draws it.
    """

    signature: inspect.Signature = field(default_factory=inspect.Signature)
    traced: dict[str, Any] = field(default_factory=dict)  # each argument, scanned

    def __post_init__(self) -> None:
        # It is frozen, so what it adds goes straight into its dict.
        marked = types.SimpleNamespace(__name__=self.name, _planner=None)
        mark_as_coroutine_function(marked)
        vars(self).update(vars(marked))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        inputs = list(args)
        if kwargs or len(args) != self._plain_arity:
            bound, inputs = self.signature.bind(*args, **kwargs), []
            bound.apply_defaults()
            for name, argument in bound.arguments.items():
                inputs += _match(self.traced[name], argument, f"{self.name}'s argument {name}")
        outer: Recorder | None = recorder.get()
        if outer is not None and outer.root is not None:
            return self._record_call(outer, inputs)  # type: ignore[no-any-return]
        inputs = [arg._given if isinstance(arg, Lazy) else arg for arg in inputs]
        for source, argument in zip(self._inputs, inputs, strict=True):
            check_argument(argument, source.name, source.type, source.shape)
        return self._run(inputs)

    async def _run(self, inputs: list[Any]) -> Any:
        borrowed: list[Any] = []
        handed: Views = []
        runtime = current_runtime()
        planner: Planner | None = vars(self)["_planner"]
        if planner is None or not planner.suits(runtime.optimizer):
            build = functools.partial(Program, self.name, self.nodes, self.output, self.after)
            size = size_with_callees([node.kernel for node in self.nodes])
            planner = vars(self)["_planner"] = Planner(build, size, runtime.optimizer)
        try:
            for position, argument in enumerate(inputs):
                if isinstance(argument, ndarray):
                    inputs[position] = borrowing.borrow(argument, borrowed)
            if planner.plan is not None:
                result = await execute(planner.plan, inputs, handed)
            else:
                result = await planner.run_early(inputs, handed, runtime)
            if borrowed:
                borrowing.unlock_views(leaves(result), borrowed, leaves(inputs))
            return result
        except ValueError as raised:
            borrowing.explain(raised)
            raise
        finally:
            if handed:
                borrowing.unlock_views([view() for view in handed], borrowed, leaves(inputs))
            borrowing.give_back(borrowed)

    def _record_call(self, tape: Recorder, inputs: list[Any]) -> Any:
        site = tape.locate(sys._getframe(2), self.name)
        references = [tape.refer(argument, site) for argument in inputs]
        for position, source in enumerate(self._inputs):
            given, expected = references[position], (source.name, source.type, source.shape)
            if source.type is object or (
                source.shape is None and tape.has_dtype(given, source.type)
            ):
                continue
            checked = tape.append(CHECK_ARGUMENT, site, given, *map(tape.add_input, expected))
            references[position] = checked._reference
        return tape.check(tape.append(self._call, site, *references))

    @functools.cached_property
    def _inputs(self) -> list[Input]:
        return self.inputs

    @functools.cached_property
    def _plain_arity(self) -> int | None:
        """The number of inputs, if they are the first parameters and the rest were left out."""
        count = len(self._inputs)
        plain = all(
            self.traced[p.name] is (INPUT if at < count else p.default)
            and p.kind < p.VAR_POSITIONAL
            for at, p in enumerate(self.signature.parameters.values())
        )
        return count if plain else None

    @functools.cached_property
    def _call(self) -> Call:
        targets = [i for node in self.nodes for i in operands(node, node.kernel.writes)]
        writes = sharing_memory(self, targets).intersection(range(len(self._inputs)))
        effect = min((node.kernel.effect for node in self.nodes), default=Effect.PURE)
        return Call(name=self.name, callee=self, effect=effect, writes=tuple(sorted(writes)))

    def __str__(self) -> str:
        return printing.to_text(self)

    def __repr__(self) -> str:
        return f"<graph {self.name} of {self.node_count} nodes>"

    def mermaid(self) -> str:
        """Return a Mermaid flowchart. Dotted arrows carry no data, and only keep order."""
        return printing.to_mermaid(self)

    def _repr_svg_(self) -> str | None:
        return printing.to_svg(self)


mark_as_coroutine_function(Graph.__call__)


def _match(traced: Any, given: Any, where: str) -> Iterator[Any]:
    """Yield the inputs in `given`, and refuse it if the rest is not what was traced."""
    if traced is INPUT:
        yield given.container if type(given) is Nest else given
        return
    if type(traced) is Nest:
        given = scan(given)
        if type(given) is Nest and type(given.container) is type(traced.container):
            theirs = dict(zip(given.keys or itertools.count(), given.children))  # noqa: B905
            ours = dict(zip(traced.keys or itertools.count(), traced.children))  # noqa: B905
            if theirs.keys() == ours.keys():
                for key, child in ours.items():
                    yield from _match(child, theirs[key], f"{where}[{key!r}]")
                return
        raise TypeError(f"{where} does not have the structure that was traced: trace again")
    # Comparing the text as well tells 0.0 from -0.0, and lets NaN match itself.
    same = type(given) is type(traced) and (
        repr(given) == repr(traced)
        if type(given) in SCALARS
        else given is traced or given == traced
    )
    if not same:
        raise TypeError(
            f"{where} was fixed as {traced!r} when it was traced. To make it an input, trace with "
            f"aiorun.lazy({traced!r})"
        )
