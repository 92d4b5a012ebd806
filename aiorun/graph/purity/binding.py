"""`bind`: a copy of a proven function that later assignments to its names cannot change."""

import builtins
import functools
from collections import defaultdict
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

from aiorun.graph.purity.captures import Captures, Kind, Via, defaults_of
from aiorun.graph.purity.library import is_library
from aiorun.graph.purity.proof import examine

F = TypeVar("F")


def bind(fn: F) -> F:
    """An equivalent of `fn` whose globals and closure, and its helpers', are as they are now.

    Names are fixed and objects are not copied. A function that is not proven pure is returned as
    it is, since it may assign to those names.
    """
    proof, captures = examine(fn, rng=True, arguments=1)
    return cast(F, _Snapshot(captures).copy(0)) if proof.pure else fn


class _Snapshot:
    """Rebuilds the functions, and whatever holds them, along the trail that the proof took."""

    def __init__(self, captures: Captures) -> None:
        self._captures = captures
        self._copies: dict[int, Any] = {}
        self._links: defaultdict[tuple[int, Via], dict[Any, int]] = defaultdict(dict)
        for (source, via, name), position in captures.trail.items():
            if captures.shapes[position].kind is not Kind.MISSING:
                self._links[source, via][name] = position

    def copy(self, position: int) -> Any:
        if position not in self._copies:
            self._copies[position] = self._rebuild(position)
        return self._copies[position]

    def _linked(self, position: int, via: Via) -> dict[Any, Any]:
        return {name: self.copy(target) for name, target in self._links[position, via].items()}

    def _rebuild(self, position: int) -> Any:
        original = self._captures.objects[position]
        kind = self._captures.shapes[position].kind
        slots = self._links[position, Via.SLOT]
        if kind is Kind.FUNCTION:
            return self._function(position, original)
        if kind is Kind.METHOD and slots:
            return MethodType(self.copy(slots["__func__"]), original.__self__)
        if kind is Kind.PARTIAL and slots:
            positional = self._linked(slots.get("args", -1), Via.ITEM)
            keywords = self._linked(slots.get("keywords", -1), Via.ITEM)
            ordered = [positional[at] for at in range(len(positional))]
            return functools.partial(self.copy(slots["func"]), *ordered, **keywords)
        if kind is Kind.COLLECTION and type(original) is tuple:
            items = self._linked(position, Via.ITEM)
            return tuple(items.get(at, item) for at, item in enumerate(original))
        if kind is Kind.MODULE and not is_library(name := vars(original).get("__name__")):
            # Under a name that cannot be imported, it reaches worker processes by value.
            module = self._copies[position] = ModuleType(f"{name} (bound)")
            vars(module).update(self._linked(position, Via.ATTRIBUTE))
            return module
        return original

    def _function(self, position: int, original: FunctionType) -> FunctionType:
        code = original.__code__
        names: dict[str, Any] = {"__name__": original.__globals__.get("__name__")}
        names["__builtins__"] = vars(builtins)
        cells = {name: CellType() for name in code.co_freevars}
        # It is registered while still empty, since its captures may lead back to it.
        copy = FunctionType(code, names, original.__name__, None, tuple(cells.values()))
        self._copies[position] = copy
        copy.__qualname__, copy.__module__ = original.__qualname__, original.__module__
        names.update(self._linked(position, Via.GLOBAL))
        for name, value in self._linked(position, Via.CELL).items():
            cells[name].cell_contents = value
        defaults = defaults_of(original) | self._linked(position, Via.DEFAULT)
        positional = code.co_varnames[: code.co_argcount]
        copy.__defaults__ = tuple(defaults.pop(name) for name in positional if name in defaults)
        copy.__kwdefaults__ = defaults
        return copy
