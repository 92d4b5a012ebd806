"""Runs one function's instructions on abstract values, along every path."""

from types import CodeType
from typing import Any

from aiorun.graph.purity import operators
from aiorun.graph.purity.analysis import Analysis, parameters
from aiorun.graph.purity.attributes import FIELDS, MEASURES, WITH_TEXT
from aiorun.graph.purity.bytecode import Instruction, decode
from aiorun.graph.purity.captures import Step, Via
from aiorun.graph.purity.heap import (
    ATOM,
    CAUGHT,
    NOTHING,
    NULL,
    Form,
    Function,
    NotProven,
    Text,
    Value,
    union,
    unknown,
    usable,
)
from aiorun.graph.purity.library_calls import DTYPE_NAMES, Arguments

# A proof runs on the event loop, so it gives up rather than take long.
_MAX_INSTRUCTIONS = 30_000
# Strings are told apart only in code that mentions one of these, to keep values small.
_TEXT_READERS = frozenset({"getattr", *WITH_TEXT})


def walk(analysis: Analysis, function: Function) -> None:
    """Add to the analysis's heap all that `function` can do with its parameters so far."""
    Walker(analysis, function).run()


class Walker:
    """Tracks the stack and the locals at each instruction, so `x = x.copy()` makes `x` safe."""

    def __init__(self, analysis: Analysis, function: Function) -> None:
        self.analysis = analysis
        self.heap = analysis.heap
        self.function = function
        self.stack: list[Value] = []
        self.locals = {name: self.heap[function, name] for name in parameters(function.code)}
        self.site = (function, 0)
        self._entries: dict[int, tuple[list[Value], dict[str, Value]]] = {}
        self._pending: set[int] = set()

    def run(self) -> None:
        code = self.function.code
        if set(code.co_cellvars) & set(code.co_freevars):
            raise NotProven("it uses one name for two captured variables")
        instructions = decode(code)
        self._flow_to(0, [])
        while self._pending:
            start = min(self._pending)
            self._pending.remove(start)
            stack, local_values = self._entries[start]
            offset: int | None = start
            self.stack, self.locals = list(stack), dict(local_values)
            while offset is not None:
                offset = self._step(instructions[offset])
                if offset is not None and instructions[offset].is_target:
                    self._flow_to(offset, self.stack)
                    break

    def _step(self, instruction: Instruction) -> int | None:
        self.analysis.instructions_walked += 1
        if self.analysis.instructions_walked > _MAX_INSTRUCTIONS:
            raise NotProven("it is too large to follow")
        self.site = (self.function, instruction.offset)
        if instruction.handler:
            target, kept, with_position = instruction.handler
            caught = [ATOM] * with_position + [CAUGHT]
            self._flow_to(target, self.stack[:kept] + caught)
        depth = len(self.stack)
        for name, argument in instruction.actions:
            getattr(self, name)(argument)
        if instruction.jump is not None and instruction.effects:
            not_taken, taken = instruction.effects
            self._flow_to(instruction.jump, self.stack[: depth + taken])
            del self.stack[depth + not_taken :]
        return instruction.following

    def _flow_to(self, offset: int, stack: list[Value]) -> None:
        if offset not in self._entries:
            self._entries[offset] = list(stack), dict(self.locals)
            self._pending.add(offset)
            return
        known_stack, known_locals = self._entries[offset]
        if len(stack) != len(known_stack):
            raise NotProven("its bytecode is not understood")
        for at, value in enumerate(stack):
            if not value <= known_stack[at]:
                known_stack[at] |= value
                self._pending.add(offset)
        for name, value in self.locals.items():
            known = known_locals.get(name, NOTHING)
            if value is not known and not value <= known:
                known_locals[name] = known | value
                self._pending.add(offset)

    def _pop(self, count: int) -> list[Value]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _build(self, form: Form, holding: Value) -> None:
        self.stack.append(self.heap.make(self.site, form, holding))

    def refuse(self, reason: str) -> None:
        raise NotProven(reason)

    # The stack.

    def push_atom(self, _: None) -> None:
        self.stack.append(ATOM)

    def push_null(self, _: None) -> None:
        self.stack.append(NULL)

    def push_constant(self, constant: Any) -> None:
        if type(constant) is CodeType:
            self.stack.append(frozenset({self.analysis.define(self.function, constant)}))
        elif type(constant) is frozenset:
            self._build(Form.SET, NOTHING)
        elif type(constant) is str and (
            constant in DTYPE_NAMES or not _TEXT_READERS.isdisjoint(self.function.code.co_names)
        ):
            self.stack.append(frozenset({Text(constant)}))
        else:
            self.stack.append(ATOM)

    def drop(self, _: None) -> None:
        self.stack.pop()

    def use(self, _: None) -> None:
        usable(self.stack.pop())

    def test(self, _: None) -> None:
        usable(self.stack[-1])

    def copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    # Names.

    def load_local(self, name: str) -> None:
        self.stack.append(self.locals.get(name, NOTHING))

    def store_local(self, name: str) -> None:
        self.locals[name] = self.stack.pop()

    def load_global(self, name: str) -> None:
        self.stack.append(self.analysis.capture(Step(self.function.home, Via.GLOBAL, name), name))

    def _cell(self, name: str) -> tuple[Function, str, str] | None:
        """The heap's place for a shared variable, unless it was made before the call."""
        scope: Function | None = self.function
        while scope and name not in scope.code.co_cellvars:
            scope = scope.parent
        return None if scope is None else (scope, name, "cell")

    def make_cell(self, name: str) -> None:
        self.heap.add(self._cell(name), self.locals.pop(name, NOTHING))

    def load_cell(self, name: str) -> None:
        if cell := self._cell(name):
            self.stack.append(self.heap[cell])
        else:
            self.stack.append(self.analysis.capture(Step(self.function.home, Via.CELL, name), name))

    def store_cell(self, name: str) -> None:
        cell = self._cell(name)
        if cell is None:
            raise NotProven(f"it assigns to `{name}`, which outlives the call")
        self.heap.add(cell, self.stack.pop())

    def load_attribute(self, name: str) -> None:
        self.stack.append(self.analysis.attribute(self.stack.pop(), name))

    def load_method(self, name: str) -> None:
        self.stack.append(self.analysis.attribute(self.stack.pop(), name, called=True))

    # Operators.

    def operate(self, symbol: str) -> None:
        self.stack.append(operators.operate(self.heap, self.site, symbol, union(self._pop(2))))

    def operate_in_place(self, symbol: str) -> None:
        left, right = self._pop(2)
        self.stack.append(operators.operate_in_place(self.heap, self.site, symbol, left, right))

    def subscript(self, _: None) -> None:
        self.stack.append(operators.subscript(self.heap, self.site, self.stack.pop()))

    def assign_item(self, _: None) -> None:
        item, container, index = self._pop(3)
        operators.assign_item(self.heap, container, index, item)

    def delete_item(self, _: None) -> None:
        self.heap.change(self.stack.pop())

    def format(self, _: None) -> None:
        self.heap.observe_order(self.heap.parts(self.stack.pop()))
        self.stack.append(ATOM)

    # Containers.

    def build_sequence(self, count: int) -> None:
        self._build(Form.SEQUENCE, union(self._pop(count)))

    def build_set(self, count: int) -> None:
        self._build(Form.SET, self.heap.hashable(union(self._pop(count))))

    def build_dict(self, count: int) -> None:
        entries = self._pop(2 * count)
        self._build(Form.DICT, self.heap.hashable(union(entries[::2])) | union(entries[1::2]))

    def build_keyed_dict(self, count: int) -> None:
        self._build(Form.DICT, union(self._pop(count + 1)))

    def add_item(self, depth: int) -> None:
        item = self.stack.pop()
        self.heap.change(self.stack[-depth], item)

    def add_key(self, depth: int) -> None:
        self.stack.append(self.heap.hashable(self.stack.pop()))
        self.add_item(depth)

    def add_entry(self, depth: int) -> None:
        key, value = self._pop(2)
        self.stack.append(self.heap.hashable(key) | value)
        self.add_item(depth)

    def add_items(self, depth: int) -> None:
        source = self.stack.pop()
        if any(box.form is not Form.SET for box in self.stack[-depth]):
            self.heap.observe_order(source)
        self.heap.change(self.stack[-depth], self.heap.items(source))

    # Iteration and patterns. An iterator is represented by what it iterates over.

    def iterate(self, _: None) -> None:
        self.heap.observe_order(usable(self.stack[-1]))

    def push_item(self, _: None) -> None:
        self.iterate(None)
        self.stack.append(self.heap.items(self.stack[-1]))

    def delegate(self, _: None) -> None:
        """`yield from`, whose result Python 3.11 leaves in the iterator's place."""
        self.push_item(None)
        self.stack[-2] |= self.stack[-1]

    def unpack(self, count: int) -> None:
        self.iterate(None)
        self.stack += [self.heap.items(self.stack.pop())] * count

    def unpack_starred(self, counts: tuple[int, int]) -> None:
        before, after = counts
        self.unpack(after + 1 + before)
        rest = -1 - before
        self.stack[rest] = self.heap.make(self.site, Form.SEQUENCE, self.stack[rest])

    def match_keys(self, _: None) -> None:
        self._build(Form.SEQUENCE, self.heap.items(self.stack[-2]))

    def match_class(self, attributes: tuple[str, ...]) -> None:
        for name in set(attributes) - FIELDS - MEASURES:
            raise unknown(f".{name}")
        subject = self.stack.pop()
        named = union(self.analysis.attribute(subject, name) for name in attributes)
        self._build(Form.SEQUENCE, subject | self.heap.items(subject) | named)

    # Functions.

    def equip(self, flag: int) -> None:
        """Give the function on top the attribute beneath it, of which only defaults matter."""
        attribute, functions = self._pop(2)
        if flag in (1, 2):
            for function in functions:
                self.heap.add((function, "<defaults>"), self.heap.items(attribute))
        self.stack.append(functions)

    def give(self, _: None) -> None:
        self.heap.add((self.function, "<result>"), self.stack.pop())

    def call(self, signature: tuple[int, tuple[str, ...]]) -> None:
        count, names = signature
        keywords = dict(zip(names, self._pop(len(names)), strict=True))
        self._call(Arguments(tuple(self._pop(count - len(names))), keywords))

    def call_unpacked(self, with_keywords: bool) -> None:
        packed = union(self._pop(1 + with_keywords))
        self.heap.observe_order(packed)
        self._call(Arguments(unpacked=self.heap.items(packed)))

    def _call(self, arguments: Arguments) -> None:
        # Beneath the arguments lie the callee and an empty slot, or the callee and one more.
        lower, upper = self._pop(2)
        if NULL not in (lower, upper):
            arguments = arguments.after(upper)
        callee = upper if lower == NULL else lower
        self.stack.append(self.analysis.call(self.site, callee, arguments))
