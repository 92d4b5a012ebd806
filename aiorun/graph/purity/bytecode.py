"""Translates the bytecode of each supported Python into one small set of actions."""

import dis
import functools
import sys
from types import CodeType
from typing import Any, NamedTuple

from aiorun.graph.purity.heap import NotProven

# A later Python may give a familiar instruction a new meaning.
_NEWEST_PYTHON = (3, 14)


class Action(NamedTuple):
    """A method of `Walker`, and what to call it with."""

    name: str
    argument: Any = None


class Instruction(NamedTuple):
    offset: int
    actions: tuple[Action, ...]
    following: int | None  # the next instruction's offset, unless control never gets there
    jump: int | None
    # For a branch, how the stack's depth changes if it is not taken, and if it is.
    effects: tuple[int, int] | None
    handler: tuple[int, int, bool] | None  # offset, stack depth, whether a position is pushed
    is_target: bool


def _each(opnames: str, *actions: Action) -> dict[str, tuple[Action, ...]]:
    return dict.fromkeys(opnames.split(), actions)


_ATOM, _DROP, _USE = Action("push_atom"), Action("drop"), Action("use")
_FIXED = {
    **_each("NOP RESUME EXTENDED_ARG PRECALL KW_NAMES COPY_FREE_VARS NOT_TAKEN LIST_TO_TUPLE"),
    **_each("JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT DELETE_FAST"),
    **_each("LOAD_SMALL_INT LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT LOAD_CLOSURE", _ATOM),
    **_each("RETURN_GENERATOR WITH_EXCEPT_START", _ATOM),
    **_each("POP_TOP POP_EXCEPT POP_ITER", _DROP),
    **_each("END_FOR", *[_DROP] * (2 if sys.version_info < (3, 13) else 1)),
    **_each("END_SEND", Action("swap", 2), _DROP),
    **_each("CLEANUP_THROW", _DROP, _DROP, Action("delegate")),
    **_each("PUSH_NULL", Action("push_null")),
    **_each("PUSH_EXC_INFO", _ATOM, Action("swap", 2)),
    **_each("RERAISE", _DROP),
    **_each("IS_OP", _DROP, _DROP, _ATOM),
    **_each("CONTAINS_OP", _USE, _USE, _ATOM),
    **_each("UNARY_NOT TO_BOOL CHECK_EXC_MATCH", _USE, _ATOM),
    **_each("GET_LEN MATCH_MAPPING MATCH_SEQUENCE", Action("test"), _ATOM),
    **_each("UNARY_NEGATIVE UNARY_INVERT", _ATOM, Action("operate", "~")),
    **_each("UNARY_POSITIVE", _ATOM, Action("operate", "+")),
    **_each("COMPARE_OP", Action("operate", "<")),
    **_each("BINARY_SUBSCR", _USE, Action("subscript")),
    **_each("BINARY_SLICE", _USE, _USE, Action("subscript")),
    **_each("STORE_SUBSCR", Action("assign_item")),
    **_each("STORE_SLICE", _USE, Action("assign_item")),
    **_each("DELETE_SUBSCR", _USE, Action("delete_item")),
    **_each("FORMAT_SIMPLE CONVERT_VALUE", Action("format")),
    **_each("FORMAT_WITH_SPEC", _USE, Action("format")),
    **_each("GET_ITER GET_YIELD_FROM_ITER", Action("iterate")),
    **_each("FOR_ITER", Action("push_item")),
    **_each("SEND", _DROP, Action("delegate")),
    **_each("RETURN_VALUE", Action("give")),
    **_each("YIELD_VALUE", Action("give"), _ATOM),
    **_each("MATCH_KEYS", Action("match_keys")),
    # No allowed context manager does anything but give itself, or nothing.
    **_each("BEFORE_WITH", Action("test"), _ATOM, Action("swap", 2)),
    **_each("LOAD_SPECIAL", Action("test"), _ATOM, Action("swap", 2)),
    **_each("JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP", Action("test")),
}
for _jump in ("POP_JUMP", "POP_JUMP_FORWARD", "POP_JUMP_BACKWARD"):
    _FIXED |= _each(f"{_jump}_IF_TRUE {_jump}_IF_FALSE", Action("test"))
    _FIXED |= _each(f"{_jump}_IF_NONE {_jump}_IF_NOT_NONE")

# Instructions that are one action, given their own argument.
_DIRECT = {
    "LOAD_CONST": "push_constant",
    "LOAD_FAST": "load_local",
    "LOAD_FAST_CHECK": "load_local",
    "LOAD_FAST_BORROW": "load_local",
    "LOAD_FAST_AND_CLEAR": "load_local",
    "STORE_FAST": "store_local",
    "MAKE_CELL": "make_cell",
    "LOAD_DEREF": "load_cell",
    "STORE_DEREF": "store_cell",
    "COPY": "copy",
    "SWAP": "swap",
    "BUILD_TUPLE": "build_sequence",
    "BUILD_LIST": "build_sequence",
    "BUILD_SET": "build_set",
    "BUILD_MAP": "build_dict",
    "BUILD_CONST_KEY_MAP": "build_keyed_dict",
    "LIST_APPEND": "add_item",
    "SET_ADD": "add_key",
    "MAP_ADD": "add_entry",
    "LIST_EXTEND": "add_items",
    "SET_UPDATE": "add_items",
    "DICT_UPDATE": "add_items",
    "DICT_MERGE": "add_items",
    "UNPACK_SEQUENCE": "unpack",
}
_INTRINSICS = {
    "INTRINSIC_STOPITERATION_ERROR": (),
    "INTRINSIC_LIST_TO_TUPLE": (),
    "INTRINSIC_UNARY_POSITIVE": _FIXED["UNARY_POSITIVE"],
}
_REFUSALS = {
    "STORE_GLOBAL": "it assigns to the global `{}`",
    "DELETE_GLOBAL": "it deletes the global `{}`",
    "STORE_ATTR": "it assigns to the attribute `{}`",
    "DELETE_ATTR": "it deletes the attribute `{}`",
    "IMPORT_NAME": "it imports `{}` when it is called",
    "LOAD_SUPER_ATTR": "it uses `super`, which is not known to be pure",
    "LOAD_BUILD_CLASS": "it defines a class",
}
_ENDINGS = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
    | {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)


@functools.lru_cache(maxsize=1024)
def decode(code: CodeType) -> dict[int, Instruction]:
    """The instructions of `code` by offset, in order."""
    if sys.version_info[:2] > _NEWEST_PYTHON or sys.implementation.name != "cpython":
        raise NotProven("this Python's bytecode is not known")
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = {
        offset: (entry.target, entry.depth, entry.lasti)
        for entry in entries
        for offset in range(entry.start, entry.end, 2)
    }
    raw = list(bytecode)
    targets = {entry.target for entry in entries}
    targets |= {each.argval for each in raw if each.opcode in dis.hasjrel}
    decoded = {}
    names: Any = ()  # the constant that names the next call's keywords, or a pattern's attributes
    for each, after in zip(raw, [*raw[1:], None], strict=True):
        jump, effects = None, None
        if each.opcode in dis.hasjrel:
            jump = each.argval
            effect = functools.partial(dis.stack_effect, each.opcode, each.arg)
            effects = effect(jump=False), effect(jump=True)
        following = None if after is None or each.opname in _ENDINGS else after.offset
        actions = _actions(each, names)
        decoded[each.offset] = Instruction(
            each.offset,
            actions,
            following,
            jump,
            effects,
            handlers.get(each.offset),
            each.offset in targets,
        )
        if each.opname == "KW_NAMES" or (
            each.opname == "LOAD_CONST" and after and after.opname in ("CALL_KW", "MATCH_CLASS")
        ):
            names = code.co_consts[each.arg or 0]
        elif each.opname not in ("PRECALL", "EXTENDED_ARG"):
            names = ()
    return decoded


def _actions(instruction: dis.Instruction, names: tuple[str, ...]) -> tuple[Action, ...]:
    opname, value, number = instruction.opname, instruction.argval, instruction.arg or 0
    if opname in _FIXED:
        return _FIXED[opname]
    if opname in _DIRECT:
        return (Action(_DIRECT[opname], value),)
    null = Action("push_null")
    match opname:
        case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
            return Action("load_local", value[0]), Action("load_local", value[1])
        case "STORE_FAST_LOAD_FAST":
            return Action("store_local", value[0]), Action("load_local", value[1])
        case "STORE_FAST_STORE_FAST":
            return Action("store_local", value[0]), Action("store_local", value[1])
        case "DELETE_DEREF":
            return _ATOM, Action("store_cell", value)
        case "RETURN_CONST":
            return Action("push_constant", value), Action("give")
        case "LOAD_GLOBAL":
            load = Action("load_global", value)
            if not number & 1:
                return (load,)
            return (null, load) if sys.version_info < (3, 13) else (load, null)
        case "LOAD_ATTR" if sys.version_info < (3, 12) or not number & 1:
            return (Action("load_attribute", value),)
        case "LOAD_ATTR" | "LOAD_METHOD":
            return Action("load_method", value), null
        case "BINARY_OP" if instruction.argrepr == "[]":
            return _FIXED["BINARY_SUBSCR"]
        case "BINARY_OP" if instruction.argrepr.endswith("="):
            return (Action("operate_in_place", instruction.argrepr[:-1]),)
        case "BINARY_OP":
            return (Action("operate", instruction.argrepr),)
        case "BUILD_SLICE" | "BUILD_STRING":
            return (*[_USE] * number, _ATOM)
        case "RAISE_VARARGS":
            return (_USE,) * number
        case "FORMAT_VALUE":
            return _FIXED["FORMAT_WITH_SPEC" if number & 4 else "FORMAT_SIMPLE"]
        case "UNPACK_EX":
            return (Action("unpack_starred", (number & 255, number >> 8)),)
        case "CALL":
            return (Action("call", (number, names)),)
        case "CALL_KW" if names:
            return _DROP, Action("call", (number, names))
        case "CALL_FUNCTION_EX":
            return (Action("call_unpacked", sys.version_info >= (3, 14) or bool(number & 1)),)
        case "CALL_INTRINSIC_1" if instruction.argrepr in _INTRINSICS:
            return _INTRINSICS[instruction.argrepr]
        case "MATCH_CLASS" if number < 256:
            return _DROP, _USE, Action("match_class", names)
        # The constant on top already stands for the function; its attributes lie beneath it.
        case "MAKE_FUNCTION":
            return tuple(Action("equip", flag) for flag in (8, 4, 2, 1) if number & flag)
        case "SET_FUNCTION_ATTRIBUTE":
            return (Action("equip", number),)
    reason = _REFUSALS.get(opname, f"it uses the instruction {opname}, which is not known")
    return (Action("refuse", reason.format(value)),)
