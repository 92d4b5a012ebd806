"""Reads from one function's bytecode where its values go, and what it asks about them.

Python lets no object answer `is`, `type()` or a `case [a, b]`, so these have to be found in the
code. The reading ignores which branches are taken: it says where a value *may* go.
"""

import collections
import dis
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

# Where a value may be. A result is `(id(code), offset)`, and a local is `(id(code), name)`.
# A global or a closure's variable is "name", and an attribute ".name", in whichever code.
Place = Hashable
Places = tuple[Place, ...]

RESULT = "<result>"  # the local that stands for what a function returns

_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
_SKIPPED = ("EXTENDED_ARG", "CALL") if _CALL == "PRECALL" else ("EXTENDED_ARG",)
_COMPUTING = ("BINARY_", "UNARY_", "FORMAT_", "COMPARE_OP", "CONTAINS_OP", "TO_BOOL")
_ADDING = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD", "DICT_UPDATE", "DICT_MERGE")
_ENDING = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Links(collections.defaultdict[tuple[Place, bool], set[tuple[Place, bool]]]):
    """Where the value at `(place, False)` may come from, and any inside it, `(place, True)`."""

    def __init__(self) -> None:
        super().__init__(set)

    def assign(self, sources: Iterable[Place], target: Place) -> None:
        for source in sources:
            self[target, False].add((source, False))
            self[target, True].add((source, True))
            self[source, True].add((target, True))  # it may be filled under its new name

    def put(self, sources: Iterable[Place], containers: Places) -> None:
        for source in sources:
            for container in containers:
                self[container, True] |= {(source, False), (source, True)}

    def take(self, containers: Iterable[Place], target: Place) -> None:
        for container in containers:
            self[target, False].add((container, True))
            self[target, True].add((container, True))

    def origins(self, targets: Iterable[Places]) -> dict[Place, int]:
        """Return each place whose value may get to some of `targets`, with a bit for each one."""
        reached: dict[tuple[Place, bool], int] = collections.defaultdict(int)
        for bit, places in enumerate(targets):
            for place in places:
                reached[place, False] |= 1 << bit
        changed = set(reached)
        while changed:
            pending, changed = changed, set()
            for target in pending:
                for source in self.get(target, ()):
                    if reached[target] & ~reached[source]:
                        reached[source] |= reached[target]
                        changed.add(source)
        return {place: bits for (place, is_inside), bits in reached.items() if not is_inside}


class Call(NamedTuple):
    callee: Places
    receiver: Places
    positional: list[Places]
    keywords: dict[str, Places]
    unpacked: Places  # after `*` and `**`
    result: Place

    @property
    def arguments(self) -> Places:
        return (*_flatten([*self.positional, *self.keywords.values()]), *self.unpacked)


class Question(NamedTuple):
    """A test that a `Value` would fail, whatever it stands for."""

    asked: str  # "is None", "is True", "is False", "is", "type", "sequence" or "mapping"
    subject: Places
    file: str
    line: int
    only_of: Place = None  # the one result that the subject can be, if that is plain to see


class Flow:
    """One pass over some code, with places on the stack. It does not keep the code alive."""

    def __init__(self, code: CodeType) -> None:
        self.key, self.file = id(code), code.co_filename
        self.links = Links()
        self.calls: list[Call] = []
        self.questions: list[Question] = []
        # Each `isinstance`, `case str()` and `.__class__`, with the globals that name its classes.
        self.class_tests: dict[Place, list[str]] = {}
        self.arithmetic: set[Place] = set()  # the results of operators
        self.result_at: dict[int, Place] = {}  # for each value of `frame.f_lasti`

        self._shared = {*code.co_cellvars, *code.co_freevars}
        self._stack: list[Places] = []
        self._constants: dict[Places, Any] = {}
        self._spelt: dict[Places, list[str]] = {}  # `np.ndarray`, `(a, b)` and `a | b`
        self._types: dict[Places, Question] = {}  # by the result of each `type(x)`
        self._keywords: tuple[str, ...] = ()
        # What each variable was given, until it is given something else.
        self._first: dict[Place, Places] = {self.variable(name): () for name in parameters(code)}
        steps = [step for step in dis.get_instructions(code) if step.opname not in _SKIPPED]
        arriving: dict[int, list[Places]] = collections.defaultdict(list)
        ends = [*(step.offset for step in steps[1:]), len(code.co_code)]
        for step, end in zip(steps, ends, strict=True):
            self.result_at |= dict.fromkeys(range(step.offset, end, 2), (self.key, step.offset))
            self._stack = _merge(self._stack, arriving.pop(step.offset, []))
            if step.opcode in dis.hasjrel:
                depth = len(self._stack) + dis.stack_effect(step.opcode, step.arg, jump=True)
                arriving[step.argval] = _merge(arriving[step.argval], [*self._stack, ()][:depth])
            if step.opname == "KW_NAMES":
                self._keywords = code.co_consts[step.arg or 0]
            self._read(step)
            if step.opname.startswith(_ENDING):
                self._stack = []

    def variable(self, name: str) -> Place:
        return name if name in self._shared else (self.key, name)

    def _pop(self, count: int = 1) -> list[Places]:
        return [self._stack.pop() if self._stack else () for _ in range(count)][::-1]

    def _peek(self, depth: int = 1) -> Places:
        return self._stack[-depth] if depth <= len(self._stack) else ()

    def _read(self, step: dis.Instruction) -> None:
        name, number, stack, links = step.opname, step.arg or 0, self._stack, self.links
        here: Places = ((self.key, step.offset),)
        growth = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, map(self.variable, names), strict=False):
                if verb == "LOAD":
                    stack.append((variable,))
                else:
                    [value] = self._pop()
                    links.assign(value, variable)
                    self._first[variable] = () if variable in self._first else value
        elif name == "LOAD_GLOBAL":
            stack += [(step.argval,), ()][:growth]
            self._spelt[step.argval,] = [step.argval]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            [owner] = self._pop()
            links.take(owner, *here)
            stack += [(f".{step.argval}", *here), owner][: growth + 1]
            self._spelt[self._peek(growth + 1)] = [f"{n}.{step.argval}" for n in self._spell(owner)]
            if step.argval == "__class__":
                self.class_tests[here[0]] = []
        elif name in ("STORE_GLOBAL", "STORE_ATTR"):
            links.assign(self._pop(-growth)[0], "." * (name == "STORE_ATTR") + step.argval)
        elif name == "LOAD_CONST":
            if isinstance(step.argval, CodeType):
                stack.append((id(step.argval),))
            else:
                stack.append(here)
                self._constants[here] = step.argval
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            stack.append(self._pop(1 - growth)[-1])
        elif name in (_CALL, "CALL_KW", "CALL_FUNCTION_EX"):
            self._read_call(step, *here)
        elif name == "IS_OP":
            operands = self._pop(2)
            for subject, other in operands, operands[::-1]:
                constant = self._constants.get(other, ...)
                is_named = constant is None or type(constant) is bool
                self._ask(f"is {constant}" if is_named else "is", subject, step)
            stack.append(())
        elif name.endswith("_NONE"):
            self._ask("is None", self._pop()[0], step)
        elif name in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            self._ask(name.removeprefix("MATCH_").lower(), self._peek(), step)
            stack.append(())
        elif name == "MATCH_KEYS":
            links.put(self._peek(2), here)
            stack.append(here)
        elif name.startswith(("BUILD_", "MATCH_CLASS")):
            operands = self._pop(1 - growth)
            links.put(_flatten(operands), here)
            stack.append(here)
            if name == "MATCH_CLASS":
                self.class_tests[here[0]] = self._spell(operands[1])
            elif name == "BUILD_TUPLE":
                self._spelt[here] = self._spell(*operands)
        elif name in _ADDING:
            items = (*_flatten(self._pop(-growth)), *here)
            links.put(items, self._peek(number))
        elif name == "STORE_SUBSCR":
            item, container, _ = self._pop(3)
            links.put(item, container)
        elif name.startswith(_COMPUTING):  # `a[i]`, or `a + b` of two lists
            operands = self._pop(1 - growth)
            if name != "BINARY_SUBSCR" and step.argrepr != "[]":
                self.arithmetic.update(here)
            if step.argrepr == "|":
                self._spelt[here] = self._spell(*operands)
            if name.startswith("BINARY_"):
                links.take(_flatten(operands), *here)
                for place in operands[0]:
                    links[place, True].add((here[0], True))  # `groups[key].append(item)`
            stack.append(here)
        elif name == "FOR_ITER":
            links.take(self._peek(), *here)
            stack.append(here)
        elif name.startswith("UNPACK_"):
            links.take(*self._pop(), *here)
            stack += [here] * (growth + 1)
        elif name == "RETURN_VALUE":
            links.assign(self._peek(), (self.key, RESULT))
        elif name in ("YIELD_VALUE", "GET_YIELD_FROM_ITER"):
            links.put(self._peek(), ((self.key, RESULT),))
        elif name == "COPY":
            stack.append(self._peek(number))
        elif name == "SWAP" and number <= len(stack):
            stack[-1], stack[-number] = stack[-number], stack[-1]
        elif name == "RAISE_VARARGS":  # a `type(x)` in its message decides nothing
            first = _line(step)
            self.questions = [q for q in self.questions if q.asked != "type" or q.line < first]
        else:
            self._pop(-growth)
            stack += [here] * growth if name != "PUSH_NULL" else [()]

    def _read_call(self, step: dis.Instruction, result: Place) -> None:
        names, self._keywords = self._keywords, ()
        unpacked: Places = ()
        if step.opname == "CALL_KW":
            names = self._constants.get(self._pop()[0], ())
        if step.opname == "CALL_FUNCTION_EX":
            count = -1 - dis.stack_effect(step.opcode, step.arg)
            arguments, unpacked = [], tuple(_flatten(self._pop(count)))
        else:
            arguments = self._pop(step.arg or 0)
        keywords = {name: arguments.pop() for name in reversed(names)}
        lower, upper = self._pop(2)  # the callee and an empty slot, or a method and its object
        callee, receiver = (lower, upper) if lower else (upper, ())
        if callee == ("isinstance",):
            self.class_tests[result] = self._spell(*arguments[1:])
        elif callee == ("type",) and len(arguments) == 1:
            self._ask("type", arguments[0], step)
            self._types[result,] = self.questions[-1]
        else:
            # `type(items)(...)` decides nothing, and fails aloud on a `Value`.
            if callee in self._types:
                self.questions = [q for q in self.questions if q is not self._types[callee]]
            self.calls.append(Call(callee, receiver, arguments, keywords, unpacked, result))
        self._stack.append((result,))

    def _spell(self, *parts: Places) -> list[str]:
        """Return the dotted names of globals that make up `parts`, unless anything else does."""
        names = [self._spelt.get(part, []) for part in parts]
        return [name for group in names for name in group] if all(names) else []

    def _ask(self, asked: str, subject: Places, step: dis.Instruction) -> None:
        given = self._first.get(subject[0], subject) if len(subject) == 1 else subject
        results = [place for place in given if not str(place).startswith(".")]  # as `reply.text`
        only_of = results[0] if len(results) == 1 and asked.startswith("is") else None
        self.questions.append(Question(asked, subject, self.file, _line(step), only_of))


_flows: dict[int, Flow] = {}  # by id, because hashing code takes long


def flow_of(code: CodeType) -> Flow:
    flow = _flows.get(id(code))
    if flow is None:
        flow = _flows[id(code)] = Flow(code)
        weakref.finalize(code, _flows.pop, id(code), None).atexit = False
    return flow


def parameters(code: CodeType) -> tuple[str, ...]:
    """Return the names of the parameters, with any for `*` and `**` last."""
    starred = (code.co_flags & 0b1100).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _flatten(groups: Iterable[Places]) -> Iterator[Place]:
    return (place for group in groups for place in group)


def _merge(one: list[Places], other: list[Places]) -> list[Places]:
    """Return the stack where two paths meet. That of a handler lacks what lay beneath the `try`."""
    if not one or not other:
        return one or other
    pairs = zip(reversed(one), reversed(other), strict=False)
    return [tuple(dict.fromkeys(a + b)) for a, b in pairs][::-1]


def _line(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0
