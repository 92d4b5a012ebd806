"""Follows names, attributes and calls through a function and all that it calls."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import CodeType
from typing import Any

from aiorun.graph.purity.attributes import DRAWS, FIELDS, MEASURES, METHODS, STATIC, WITH_TEXT
from aiorun.graph.purity.captures import Captures, Kind, Layout, Step, Via
from aiorun.graph.purity.heap import (
    ARGUMENT,
    ATOM,
    NOTHING,
    Box,
    Foreign,
    Form,
    Function,
    Heap,
    Library,
    Method,
    NotProven,
    Partial,
    Special,
    Text,
    Value,
    union,
    unknown,
    usable,
)
from aiorun.graph.purity.library_calls import Arguments, call_library
from aiorun.graph.purity.rules import Gives

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_DATA_CLASSES = frozenset({"str", "bytes", "int", "float", "list", "tuple", "dict", "set"})
_SELF_CONTAINED = (Kind.DATA, Kind.LIBRARY, Kind.OBJECT, Kind.BUILTIN_METHOD)
_MAX_CALL_DEPTH = 40


def parameters(code: CodeType) -> tuple[str, ...]:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
        code.co_flags & inspect.CO_VARKEYWORDS
    )
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


class Analysis:
    """One proof in progress. Each function is summarised once, for all its callers together."""

    def __init__(
        self, captures: Captures, walk: Callable[["Analysis", Function], None], *, rng: bool
    ) -> None:
        self.heap = Heap()
        self.reads_mutable: str | None = None
        self.instructions_walked = 0
        self.stack: list[Function] = []
        self._captures = captures
        self._walk = walk
        self._methods = METHODS | DRAWS if rng else METHODS
        self._values: dict[int, Value] = {}
        self._nested: dict[tuple[Function, int], Function] = {}
        self._walked: set[Function] = set()
        self._in_callback = False

    def begin_pass(self) -> None:
        self.heap.begin_pass()
        self._walked.clear()

    # Captured values.

    def capture(self, step: Step, name: str) -> Value:
        return self.value_at(self._captures.follow(step), name)

    def value_at(self, position: int, name: str) -> Value:
        if position not in self._values:
            # Until it is known, an object that contains itself is unknown.
            self._values[position] = frozenset({Foreign(position, name)})
            self._values[position] = self._interpret(position, name)
        return self._values[position]

    def _interpret(self, position: int, name: str) -> Value:
        def slot(slot_name: str, label: str = name) -> Value:
            return self.capture(Step(position, Via.SLOT, slot_name), label)

        def item(slot_name: str, key: int | str, label: str) -> Value:
            holder = self._captures.follow(Step(position, Via.SLOT, slot_name))
            return self.capture(Step(holder, Via.ITEM, key), label)

        kind, detail = self._captures.shapes[position]
        thing: Hashable
        match kind:
            case Kind.MISSING:
                raise unknown(name)
            case Kind.TOO_LARGE:
                raise NotProven(f"it reads `{name}`, which can change and is too large to check")
            case Kind.DATA:
                return self._data(position, name, detail)
            case Kind.COLLECTION:
                cls, keys = detail
                if cls is not tuple:
                    self._reads(name)
                thing = Box(position, Form.DICT if cls is dict else Form.SEQUENCE, name)
                for key in keys:
                    entry = self.capture(Step(position, Via.ITEM, key), f"{name}[{key!r}]")
                    self.heap.add(thing, usable(entry))
            case Kind.LIBRARY:
                thing = Library(*detail)
            case Kind.FUNCTION:
                thing = Function(detail, position)
            case Kind.METHOD:
                thing = Partial(slot("__func__"), (slot("__self__", "self"),))
            case Kind.BUILTIN_METHOD:
                owner = slot("__self__", name.removesuffix(f".{detail}"))
                if any(type(each) is Foreign for each in owner):
                    raise unknown(name)
                return self.attribute(owner, detail, called=True)
            case Kind.UNBOUND if detail in METHODS:
                thing = Library(detail, METHODS[detail], unbound=True)
            case Kind.PARTIAL:
                count, keywords = detail
                thing = Partial(
                    slot("func"),
                    tuple(item("args", at, f"{name}.args[{at}]") for at in range(count)),
                    tuple((key, item("keywords", key, key)) for key in keywords),
                )
            case _:
                thing = Foreign(position, name)
        return frozenset({thing})

    def _data(self, position: int, name: str, layout: Layout) -> Value:
        if layout == Layout():
            return ATOM
        if layout.mutable:
            self._reads(name)
        form = Form.ARRAY if layout.array else Form.SET if layout.is_set else Form.SEQUENCE
        box = Box(position, form, name)
        if layout.nested:
            inner = Box(position, Form.ANY, name)
            sets = {Box((position, "sets"), Form.SET, name)} if layout.holds_sets else set()
            for holder in (box, inner, *sets):
                self.heap.add(holder, frozenset({inner, *sets}))
        return frozenset({box})

    def _reads(self, name: str) -> None:
        self.reads_mutable = self.reads_mutable or name

    # Attributes.

    def attribute(self, owner: Value, name: str, *, called: bool = False) -> Value:
        return union(self._attribute(thing, name, called) for thing in owner)

    def _attribute(self, owner: Any, name: str, called: bool) -> Value:
        match owner:
            case Foreign():
                return self._foreign_attribute(owner, Step(owner.position, Via.ATTRIBUTE, name))
            case Library() if f"{owner.name}.{name}" in STATIC:
                return frozenset({Library(name, STATIC[f"{owner.name}.{name}"])})
            case Library() if owner.name in _DATA_CLASSES and name in METHODS:
                return frozenset({Library(name, METHODS[name], unbound=True)})
            case Library() | Special.CLASS if name == "__name__":
                return ATOM
            case Library() | Special.CLASS | Function() | Partial() | Method():
                raise unknown(f".{name}")

        found = NOTHING
        if name in self._methods:
            found = frozenset({Method(name, self._methods[name], owner)})
        if name in FIELDS and not (called and found):
            found |= self.heap.items(frozenset({owner})) | {owner}
        if name in MEASURES:
            found |= ATOM
        if not found:
            raise unknown(f".{name}")
        return found

    def _foreign_attribute(self, owner: Foreign, step: Step) -> Value:
        name = owner.name if step.via is Via.CALL else f"{owner.name}.{step.name}"
        kind, frozen = self._captures.shapes[owner.position]
        position = self._captures.follow(step)
        found = self._captures.shapes[position].kind
        # Binding cannot reach the globals of a function that is looked up on an object.
        if kind is not Kind.MODULE and not (frozen and found in _SELF_CONTAINED):
            self._reads(owner.name)
        if found is Kind.PROPERTY:
            getter = self.capture(Step(position, Via.SLOT, "getter"), name)
            return self.call(position, getter, Arguments())
        return self.value_at(position, name)

    # Calls.

    def define(self, parent: Function, code: CodeType) -> Function:
        """The function that `parent` makes from one of its constants."""
        return self._nested.setdefault((parent, id(code)), Function(code, parent.home, parent))

    def call(self, site: Hashable, callee: Value, arguments: Arguments) -> Value:
        if callee == {ARGUMENT}:
            raise NotProven("it calls its argument")
        return union(self._call(site, thing, arguments) for thing in callee)

    def _call(self, site: Hashable, callee: Any, arguments: Arguments) -> Value:
        match callee:
            case Function():
                return self._call_function(callee, arguments)
            case Partial():
                keywords = {key: value | arguments.unpacked for key, value in callee.keywords}
                arguments = replace(arguments, keywords=keywords | arguments.keywords)
                return self.call(site, callee.callee, arguments.after(*callee.positional))
            case Foreign():
                method = self._foreign_attribute(callee, Step(callee.position, Via.CALL, None))
                return self.call(site, method, arguments)
            case Method():
                if callee.name in WITH_TEXT and {type(each) for each in arguments.at(0)} == {Text}:
                    callee = replace(callee, rule=WITH_TEXT[callee.name])
                receiver = frozenset({callee.receiver})
                if callee.receiver == ARGUMENT and callee.rule.gives is Gives.PICK:
                    receiver = ATOM  # a numeric array: no other plain data has these methods
                return self._call_library(site, callee, arguments.after(receiver))
            case Library():
                return self._call_library(site, callee, arguments)
            case Special.CLASS | Special.CAUGHT:
                raise NotProven("it calls something that is only known at run time")
        # Data cannot be called, but a few harmless classes, such as `dtype.type`, pass for atoms.
        given = self.heap.parts(arguments.starting_at(0))
        return self.heap.make(site, Form.ANY, given) | given

    def _call_library(
        self, site: Hashable, callee: Library | Method, arguments: Arguments
    ) -> Value:
        def call_back(callbacks: Value, given: Arguments) -> Value:
            direct = [each for each in callbacks if type(each) not in (Box, Text)]
            # `map(map, ...)` could go on for ever.
            if self._in_callback and any(
                type(each) in (Library, Method) and each.rule.calls for each in direct
            ):
                raise unknown(callee.name)
            previous, self._in_callback = self._in_callback, True
            results = [self._call((site, "callback"), each, given) for each in direct]
            self._in_callback = previous
            return union(results)

        if callee.rule.gives is Gives.ATTRIBUTE:
            names = arguments.at(1)
            if arguments.unpacked or any(type(name) is not Text for name in names):
                raise NotProven("it calls `getattr` with a name that is only known at run time")
            found = (self.attribute(usable(arguments.at(0)), name.text) for name in names)
            return union(found) | arguments.at(2)
        return call_library(self.heap, site, callee.name, callee.rule, arguments, call_back)

    def _call_function(self, function: Function, arguments: Arguments) -> Value:
        code = function.code
        if code.co_flags & _ASYNC:
            raise NotProven("it is a coroutine function")
        if len(self.stack) > _MAX_CALL_DEPTH:
            raise NotProven("its calls nest too deeply to follow")
        news = [
            self.heap.add((function, name), value)
            for name, value in self._match_parameters(function, arguments).items()
        ]
        if function not in self.stack and (any(news) or function not in self._walked):
            self._walked.add(function)
            self.stack.append(function)
            self._walk(self, function)
            self.stack.pop()
        if code.co_flags & inspect.CO_GENERATOR:
            return self.heap.make(function, Form.LAZY, self.heap[function, "<result>"])
        return self.heap[function, "<result>"]

    def _match_parameters(self, function: Function, arguments: Arguments) -> dict[str, Value]:
        code = function.code
        names = parameters(code)
        named = names[: code.co_argcount + code.co_kwonlyargcount]
        loose = arguments.unpacked | arguments.optional
        keywords = dict(arguments.keywords)
        matched = dict(zip(names[: code.co_argcount], arguments.positional, strict=False))
        for at, name in enumerate(named):
            if name in keywords and at >= code.co_posonlyargcount:
                matched[name] = matched.get(name, NOTHING) | keywords.pop(name) | arguments.optional
            elif name not in matched:
                matched[name] = loose | self._default(function, name)
            elif arguments.optional:
                matched[name] |= self._default(function, name)
        if code.co_flags & inspect.CO_VARARGS:
            extra = union(arguments.positional[code.co_argcount :]) | loose
            matched[names[len(named)]] = self.heap.make((function, "*"), Form.SEQUENCE, extra)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            extra = union(keywords.values()) | loose
            matched[names[-1]] = self.heap.make((function, "**"), Form.DICT, extra)
        return matched

    def _default(self, function: Function, name: str) -> Value:
        if function.parent is not None:
            return self.heap[function, "<defaults>"]
        position = self._captures.follow(Step(function.home, Via.DEFAULT, name))
        if self._captures.shapes[position].kind is Kind.MISSING:
            return NOTHING
        return self.value_at(position, name)
