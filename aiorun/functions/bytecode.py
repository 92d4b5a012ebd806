"""What the recorder learns from the code that calls it: lines, `try` and unpackings."""

import bisect
import dis
import enum
import functools
import os
import weakref
from types import CodeType, FrameType
from typing import Any

from aiorun.graph.site import Site, make_namespace

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Errstate = tuple[tuple[str, Any], ...]


class Guard(enum.Flag):
    """The statements that enclose an instruction."""

    NONE = 0
    EXCEPT = enum.auto()
    FINALLY = enum.auto()
    WITH = enum.auto()


class Sites(dict[int, Site]):
    """The `Site` of each instruction of some code, under one errstate. One line has one site."""

    def __init__(self, frame: FrameType, errstate: Errstate) -> None:
        code = frame.f_code
        spans = [(start, line) for start, _, line in code.co_lines() if line]
        self.starts, self.lines = [start for start, _ in spans], [line for _, line in spans]
        namespace = make_namespace(frame.f_globals)
        make = functools.partial(Site, code.co_filename, function=code.co_name)
        self.at_line = functools.cache(lambda at: make(at, namespace=namespace, errstate=errstate))

    def __missing__(self, offset: int) -> Site:
        site = self[offset] = self.at_line(self.lines[bisect.bisect(self.starts, offset) - 1])
        return site


class CodeInfo:
    """Facts about one code object, which it does not keep alive."""

    def __init__(self, frame: FrameType) -> None:
        code = frame.f_code
        self.guards = _guards(code) if code.co_exceptiontable else []
        self.is_ours = code.co_filename.startswith(_PACKAGE)
        self.sites = Sites(frame, ())
        self.by_errstate: dict[Errstate, Sites] = {}

    def guard_at(self, offset: int) -> Guard:
        return next((g for start, end, g in self.guards if start <= offset < end), Guard.NONE)

    def sites_under(self, frame: FrameType, errstate: Errstate) -> Sites:
        if len(self.by_errstate) > 64:  # a new `call=` each time
            self.by_errstate = {}
        sites = self.by_errstate.get(errstate)
        if sites is None:
            sites = self.by_errstate[errstate] = Sites(frame, errstate)
        return sites


_known: dict[int, CodeInfo] = {}  # by id, because hashing code takes long


def code_info(frame: FrameType) -> CodeInfo:
    key = id(frame.f_code)
    info = _known.get(key)
    if info is None:
        info = _known[key] = CodeInfo(frame)
        weakref.finalize(frame.f_code, _known.pop, key, None).atexit = False
    return info


def _guards(code: CodeType) -> list[tuple[int, int, Guard]]:
    """Return the ranges of instructions that lie inside a `try` or a `with`."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    names = [dis.opname[opcode] for opcode in code.co_code[::2]]

    def handler_of(offset: int) -> int | None:
        return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)

    def guard(handler: int | None) -> Guard:
        found, seen = Guard.NONE, set()
        while handler is not None and handler not in seen:
            seen.add(handler)
            # Generators and comprehensions have handlers too, which begin otherwise.
            if names[handler // 2] == "PUSH_EXC_INFO":
                found |= next(_TELLTALES[n] for n in names[handler // 2 :] if n in _TELLTALES)
            handler = handler_of(handler)
        return found

    return [(e.start, e.end, found) for e in entries if (found := guard(e.target))]


_TELLTALES = {
    "WITH_EXCEPT_START": Guard.WITH,
    "RERAISE": Guard.FINALLY,
    **dict.fromkeys(("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "POP_EXCEPT"), Guard.EXCEPT),
}


def unpacking_count(frame: FrameType) -> int | None:
    """Return n if `frame` is running `a1, ..., an = value`."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    if dis.opname[code[offset]] != "UNPACK_SEQUENCE" or code[offset - 2] == dis.EXTENDED_ARG:
        return None
    return code[offset + 1]
