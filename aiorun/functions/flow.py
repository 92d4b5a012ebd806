"""Reads from one function's bytecode where each of its values goes next, and what tests it."""

import collections
import dis
import itertools
import sys
import weakref
from types import CodeType
from typing import Any, NamedTuple

# A value is known by where it is made: the offset of an instruction, the name of a parameter or a
# closure's variable, or a negative number for one in between. None is a value of no interest.
Place = int | str | None
Key = int | str  # of an item, or ".name" for an attribute
Name = tuple[str, ...]  # ("np", "ndarray")

ANY = "*"  # a key that is not a constant
SELF = "<self>"  # the key of a method's object among the arguments of its call

_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
_SKIPPED = ("EXTENDED_ARG", "CALL") if _CALL == "PRECALL" else ("EXTENDED_ARG",)
_VARIABLES = ("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")
_COMPUTING = ("BINARY_", "UNARY_", "FORMAT_", "BUILD_", "MATCH_CLASS")
_ENDING = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_COLLECTING = ("list", "tuple", "sorted", "reversed", "filter")


class Use(NamedTuple):
    """One thing that the instruction at `offset` does with a value.

    It may "move" it to `target`, "put" it in a new `target` or "store" it in an old one under
    `key`, "take" `target` out of it, pass it to the "call" that makes `target`, or "return" or
    "yield" it. Or it may test it against `target`, with "is", "type", "sequence" or "mapping".
    """

    action: str
    target: Place
    key: Key
    offset: int


class Call(NamedTuple):
    callee: Place
    arguments: dict[Key, Place]
    offset: int


class _State(NamedTuple):
    stack: list[Place]
    variables: dict[str, Place]  # those that are assigned more than once


class Flow:
    """One pass over some code, with places on the stack. It does not keep the code alive.

    Attributes:
        names: The names that a place can be looked up by: several for `(a, b)` and `a | b`.
        class_tests: The classes of each `isinstance` and `case str()`.
        asserted: Those of them that lead straight to a `raise` if they fail.
        collecting: The calls, such as `list(...)`, that gather what a generator or `map` gives.
        result_at: What is being made at each `frame.f_lasti`.
    """

    def __init__(self, code: CodeType) -> None:
        self.uses: dict[Place, list[Use]] = {}
        self.calls: dict[Place, Call] = {}
        self.constants: dict[Place, Any] = {}
        self.names: dict[Place, list[Name]] = {name: [(name,)] for name in inputs(code)}
        self.class_tests: dict[Place, Place] = {}
        self.asserted: set[Place] = set()
        self.collecting: set[Place] = set()
        self.result_at: dict[int, int] = {}

        self._offset = self._last_between = 0
        self._owners: dict[Place, tuple[Place, Key]] = {}  # of `a[key]` and `a.name`
        self._types: dict[Place, Place] = {}  # the `x` of each `type(x)`
        self._keywords: tuple[str, ...] = ()
        self._stack: list[Place] = []
        self._assigned_once: dict[str, Place] = {name: name for name in inputs(code)}
        self._variables: dict[str, Place] = {}
        self._read_all(code)

    def _read_all(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        steps = [step for step in bytecode if step.opname not in _SKIPPED]
        stored = [name for step in steps for verb, name in _accesses(step) if verb == "STORE"]
        for name, count in collections.Counter([*inputs(code), *stored]).items():
            if count > 1:
                self._variables[name] = self._assigned_once.get(name)
        loops = {step.argval for step in steps if "BACKWARD" in step.opname}
        handlers = {entry.start: entry for entry in bytecode.exception_entries}  # type: ignore[attr-defined]
        arriving: dict[int, list[_State]] = collections.defaultdict(list)
        loop_starts: dict[int, dict[str, Place]] = {}
        goes_on, start = True, 0
        ends = [*(step.offset for step in steps[1:]), len(code.co_code)]
        raising: set[int] = set()  # from where the code runs straight into a `raise`
        for step, end in zip(reversed(steps), reversed(ends), strict=True):
            is_straight = step.opcode not in dis.hasjrel and not step.opname.startswith(_ENDING)
            if step.opname == "RAISE_VARARGS" or (is_straight and end in raising):
                raising.add(step.offset)
        for step, end in zip(steps, ends, strict=True):
            self._offset = step.offset
            self.result_at |= dict.fromkeys(range(step.offset, end, 2), step.offset)
            for offset in range(start, step.offset + 2, 2):  # a jump may land on an EXTENDED_ARG
                if offset in arriving:
                    self._join(
                        arriving.pop(offset) + [_State(self._stack, self._variables)] * goes_on
                    )
                if offset in loops:
                    self._variables = {n: self._move(p) for n, p in self._variables.items()}
                    loop_starts[offset] = self._variables.copy()
                if entry := handlers.get(offset):
                    stack = self._stack[: entry.depth] + [None] * (1 + entry.lasti)
                    arriving[entry.target].append(_State(stack, self._variables.copy()))
            if "BACKWARD" in step.opname:
                for name, place in loop_starts.get(step.argval, {}).items():
                    self._use(self._variables[name], "move", place)
            elif step.opcode in dis.hasjrel:
                depth = len(self._stack) + dis.stack_effect(step.opcode, step.arg, jump=True)
                state = _State([*self._stack, None][:depth], self._variables.copy())
                arriving[step.argval].append(state)
                if_false = {"FALSE": step.argval, "TRUE": end}.get(step.opname.split("_")[-1])
                if if_false in raising:
                    self.asserted.add(self._peek())
            if step.opname == "KW_NAMES":
                self._keywords = code.co_consts[step.arg or 0]
            self._read(step)
            goes_on, start = not step.opname.startswith(_ENDING), step.offset + 2

    def _join(self, states: list[_State]) -> None:
        """Go on from where several paths meet, with whatever any of them brings."""
        self._stack, self._variables = states.pop()
        for stack, variables in states:
            pairs = zip(self._stack, stack, strict=False)
            self._stack = [a if a == b else self._move(a, b) for a, b in pairs]
            for name, place in variables.items() - self._variables.items():
                self._variables[name] = self._move(place, self._variables[name])

    def _read(self, step: dis.Instruction) -> None:
        name, number, here, stack = step.opname, step.arg or 0, step.offset, self._stack
        growth = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name.startswith(_VARIABLES):
            for verb, variable in _accesses(step):
                if verb == "LOAD":
                    stack.append(self._load(variable))
                elif variable in self._variables:
                    [self._variables[variable]] = self._pop()
                else:
                    self._assigned_once[variable] = self._pop()[0] or self._between()
                    self.names.setdefault(self._load(variable), [(variable,)])
        elif name == "LOAD_GLOBAL":
            stack += [here, None][:growth]
            self.names[here] = [(step.argval,)]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(here)
            self.constants[here] = step.argval
            if step.argval is None or type(step.argval) is bool:
                self.names[here] = [(str(step.argval),)]  # they are among the builtins
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            [owner] = self._pop()
            stack += [self._take(owner, f".{step.argval}", here), None][: growth + 1]
            if len(names := self.names.get(owner, [])) == 1 and len(names[0]) < 8:
                self.names[here] = [(*names[0], step.argval)]
            if step.argval == "__class__":
                self._types[here] = owner
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
            owner, key = self._pop(2)
            if type(self.constants.get(key)) is slice:
                stack.append(self._put(self._take(owner), ANY, here))
            else:
                stack.append(self._take(owner, self._key(key), here))
        elif name == "STORE_ATTR":
            item, owner = self._pop(2)
            self._store(item, owner, f".{step.argval}")
        elif name == "STORE_SUBSCR":
            item, owner, key = self._pop(3)
            self._store(item, owner, self._key(key))
        elif name in ("LIST_APPEND", "MAP_ADD"):
            self._put(self._pop(-growth)[-1], ANY, self._peek(number))
        elif name == "LIST_EXTEND":
            self._put(self._take(self._pop()[0]), ANY, self._peek(number))
        elif name in ("DICT_UPDATE", "DICT_MERGE"):
            self._use(self._pop()[0], "move", self._peek(number))
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            stack.append(self._pop(1 - growth)[-1])  # its code stands for it
        elif name in (_CALL, "CALL_KW", "CALL_FUNCTION_EX"):
            self._read_call(step)
        elif name in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            for subject, other in itertools.permutations(self._pop(2)):
                if subject in self._types:
                    self._use(self._types[subject], "type", other)
                elif name == "IS_OP":
                    self._use(subject, "is", other)
            stack.append(None)
        elif name.endswith("_NONE"):
            self.names[here] = [("None",)]
            self._use(self._pop()[0], "is", here)
        elif name in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            self._use(self._peek(), name.removeprefix("MATCH_").lower())
            stack.append(None)
        elif name.startswith(_COMPUTING):
            self._read_building(step, self._pop(1 - growth))
            stack.append(here)
        elif name == "FOR_ITER":
            stack.append(self._take(self._peek(), ANY, here))
        elif name.startswith("UNPACK_"):
            self._use(self._pop()[0], "move", here)
            count = number % 256 if name == "UNPACK_EX" else number  # those before any `*`
            stack += [None] * (growth + 1 - count)
            stack += [self._take(here, position) for position in reversed(range(count))]
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            self._use(self._peek(), name.removesuffix("_VALUE").lower())
        elif name == "COPY":
            stack.append(self._peek(number))
        elif name == "SWAP" and number <= len(stack):
            stack[-1], stack[-number] = stack[-number], stack[-1]
        else:
            self._pop(-growth)
            stack += [None] * growth

    def _read_building(self, step: dis.Instruction, operands: list[Place]) -> None:
        name, here = step.opname, step.offset
        if name in ("BUILD_TUPLE", "BUILD_LIST"):
            for position, operand in enumerate(operands):
                self._put(operand, position, here)
        elif name == "BUILD_MAP":
            for key, operand in zip(operands[::2], operands[1::2], strict=True):
                self._put(operand, self._key(key), here)
        elif name == "BUILD_CONST_KEY_MAP":
            for key, operand in zip(self.constants.get(operands[-1], ()), operands, strict=False):
                self._put(operand, key, here)
        elif name == "BUILD_SLICE":
            self.constants[here] = slice(None)
        elif name == "BINARY_SLICE" or step.argrepr in ("+", "+="):  # perhaps of lists
            for operand in operands:
                self._put(self._take(operand), ANY, here)
        elif name == "MATCH_CLASS":
            self.class_tests[here] = operands[1]
        if name == "BUILD_TUPLE" or step.argrepr == "|":
            groups = [self.names.get(operand, []) for operand in operands]
            if all(groups) and sum(map(len, groups)) < 32:
                self.names[here] = [each for group in groups for each in group]

    def _read_call(self, step: dis.Instruction) -> None:
        here, keywords, self._keywords = step.offset, self._keywords, ()
        positional: list[Place] = []
        if step.opname == "CALL_FUNCTION_EX":
            for packed in self._pop(-1 - dis.stack_effect(step.opcode, step.arg)):
                self._use(packed, "call", here, ANY)
        else:
            if step.opname == "CALL_KW":
                keywords = self.constants.get(self._pop()[0], ())
            positional = self._pop(step.arg or 0)
        named: dict[Key, Place] = {name: positional.pop() for name in reversed(keywords)}
        callee, other = self._pop(2)
        self._stack.append(here)
        if callee is None:  # the empty slot comes first on some versions
            callee = other
        elif other is not None:
            named[".0"] = other  # what a comprehension loops over
        owner, method = self._owners.get(callee, (None, None))
        name = ".".join(self.names.get(callee, [()])[0])
        self._read_builtin(method or name, owner, positional)
        if name in ("map", "filter") and len(positional) == 2:
            callee, positional = positional[0], [self._take(positional[1])]
            here = self._between()
            self._put(here if name == "map" else None, ANY, step.offset)
        if isinstance(code := self.constants.get(callee), CodeType):
            named |= {variable: self._load(variable) for variable in code.co_freevars}
        arguments = dict[Key, Place]([(SELF, owner), *enumerate(positional), *named.items()])
        self.calls[here] = Call(callee, arguments, step.offset)
        for key, argument in arguments.items():
            self._use(argument, "call", here, key)

    def _read_builtin(self, name: Key, owner: Place, arguments: list[Place]) -> None:
        here = self._offset
        first, last = (arguments[0], arguments[-1]) if arguments else (None, None)
        if name == "isinstance":
            self.class_tests[here] = last
        elif name == "type":
            self._types[here] = first
            if self.names.get(first) == [("None",)]:
                self.names[here] = [("None", "__class__")]
        elif name in _COLLECTING:
            self.collecting.add(here)
            self._put(self._take(last), ANY, here)
        elif name in ("zip", "enumerate", ".items"):
            columns = arguments if name == "zip" else [None, first if owner is None else owner]
            for position, column in enumerate(columns):
                self._put(self._put(self._take(column), position), ANY, here)
        elif name == "dict":
            self._put(self._take(self._take(first), 1), ANY, here)
        elif name == ".values":
            self._put(self._take(owner), ANY, here)
        elif name in (".get", ".pop"):
            self._take(owner, self._key(first), here)
        elif name in (".append", ".extend"):
            self._store(first if name == ".append" else self._take(first), owner, ANY)

    def _load(self, variable: str) -> Place:
        return self._variables.get(variable, self._assigned_once.get(variable))

    def _pop(self, count: int = 1) -> list[Place]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _peek(self, depth: int = 1) -> Place:
        return self._stack[-depth] if depth <= len(self._stack) else None

    def _key(self, place: Place) -> Key:
        key: Any = self.constants.get(place)
        return key if type(key) is str or (type(key) is int and key >= 0) else ANY

    def _between(self) -> int:
        self._last_between -= 1
        return self._last_between

    def _use(self, place: Place, action: str, target: Place = None, key: Key = ANY) -> None:
        if place is not None:
            self.uses.setdefault(place, []).append(Use(action, target, key, self._offset))

    def _move(self, *places: Place) -> Place:
        target = self._between()
        for place in places:
            self._use(place, "move", target)
        return target

    def _put(self, item: Place, key: Key, target: Place = None) -> Place:
        target = self._between() if target is None else target
        self._use(item, "put", target, key)
        return target

    def _take(self, owner: Place, key: Key = ANY, target: Place = None) -> Place:
        if target is None:
            target = self._between()
        else:
            self._owners[target] = owner, key
        self._use(owner, "take", target, key)
        return target

    def _store(self, item: Place, owner: Place, key: Key) -> None:
        self._use(item, "store", owner, key)
        if owner in self._owners:  # `groups[name].append(item)`
            outer, outer_key = self._owners[owner]
            self._use(self._put(item, key), "store", outer, outer_key)


_flows: dict[int, Flow] = {}  # by id, because hashing code takes long


def flow_of(code: CodeType) -> Flow:
    flow = _flows.get(id(code))
    if flow is None:
        flow = _flows[id(code)] = Flow(code)
        weakref.finalize(code, _flows.pop, id(code), None).atexit = False
    return flow


def inputs(code: CodeType) -> tuple[str, ...]:
    """Return the names of the parameters, and then those of the closure's variables."""
    starred = (code.co_flags & 0b1100).bit_count()
    return (
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred] + code.co_freevars
    )


def _accesses(step: dis.Instruction) -> list[tuple[str, str]]:
    """Return ("LOAD" or "STORE", name) for each variable: one instruction may have two."""
    if not step.opname.startswith(_VARIABLES):
        return []
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return list(zip(verbs, names, strict=True))
