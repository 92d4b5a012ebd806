"""Calls a kernel from a frame that passes for the user's own line.

NumPy pins a warning on the frame that called it, and filters and tracebacks go by that frame too.
So each node calls its kernel through one of the stubs below, relabelled with the file, line and
function that recorded it.
"""

import ast
import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from aiorun.graph.kernel import Kernel

Step = Callable[[Sequence[Any]], Any]
"""Takes the values of all nodes, and computes that of one."""

_STUBS = {
    "unary": "lambda v, fn, a: fn(v[a])",
    "binary": "lambda v, fn, a, b: fn(v[a], v[b])",
    "positional": "lambda v, fn, args: fn(*args(v))",
    "function": "lambda v, fn, args, kwargs: fn(*args(v), **kwargs(v))",
    "method": "lambda v, name, a, args, kwargs: getattr(v[a], name)(*args(v), **kwargs(v))",
}


@functools.cache
def _compile(stub: str) -> CodeType:
    tree = ast.parse(_STUBS[stub], mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.expr | ast.arg | ast.keyword):
            node.col_offset = node.end_col_offset = -1  # or tracebacks would underline at random
    code: CodeType = eval(compile(tree, stub, "eval")).__code__
    return code


def gatherer(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that picks `indices` from a list."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def make_namespace(names: dict[str, Any]) -> dict[str, Any]:
    """Return as much of a module's globals as warnings and imports read from a frame."""
    return {
        "__name__": names.get("__name__", "<string>"),
        "__warningregistry__": names.setdefault("__warningregistry__", {}),
        "__builtins__": vars(builtins),
    }


class Site:
    """A line of the user's code, with the `np.errstate` that the function's body set there."""

    __slots__ = ("_codes", "errstate", "file", "function", "line", "namespace")

    def __init__(
        self,
        file: str = "<graph>",
        line: int = 1,
        function: str = "<graph>",
        namespace: dict[str, Any] | None = None,
        errstate: tuple[tuple[str, Any], ...] = (),
    ) -> None:
        self.file = file
        self.line = line
        self.function = function
        self.namespace = namespace or make_namespace({"__name__": "aiorun"})
        self.errstate = errstate
        self._codes: dict[str, CodeType] = {}

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def bind(self, kernel: Kernel, inputs: Sequence[int]) -> Step:
        """Return the step that calls `kernel` on the values numbered `inputs`."""
        fn, count = kernel.fn, len(inputs) - len(kernel.keywords)
        named = tuple(zip(kernel.keywords, inputs[count:], strict=True))
        kwargs = functools.partial(_gather_keywords, named)
        if isinstance(fn, str):
            step = self._stub("method", fn, inputs[0], gatherer(inputs[1:count]), kwargs)
        elif named:
            step = self._stub("function", fn, gatherer(inputs[:count]), kwargs)
        elif count in (1, 2):
            step = self._stub("unary" if count == 1 else "binary", fn, *inputs)
        else:
            step = self._stub("positional", fn, gatherer(inputs))
        return np.errstate(**dict(self.errstate))(step) if self.errstate else step

    def _stub(self, stub: str, *defaults: Any) -> Step:
        if stub not in self._codes:
            self._codes[stub] = _compile(stub).replace(
                co_filename=self.file, co_firstlineno=self.line, co_name=self.function
            )
        return FunctionType(self._codes[stub], self.namespace, None, defaults)


def _gather_keywords(named: Sequence[tuple[str, int]], values: Sequence[Any]) -> dict[str, Any]:
    return {name: values[index] for name, index in named} if named else {}


NOWHERE = Site()


def apply(kernel: Kernel, args: Sequence[Any]) -> Any:
    """Call `kernel` on `args`."""
    return _bound(kernel, len(args))(args)


@functools.lru_cache(maxsize=256)
def _bound(kernel: Kernel, operands: int) -> Step:
    return NOWHERE.bind(kernel, range(operands))
