"""The record of one run of a function's body.

The entries say what was done and where, but not to what: every outside value is an input. So they
are the key under which the plan is cached. A reference is an entry's number, or `~n` for input n.
"""

import contextvars
import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray

from aiorun import borrowing
from aiorun.errors import FailedPreconditionError
from aiorun.functions import shapes
from aiorun.functions.bytecode import Errstate, Guard, code_info
from aiorun.functions.checks import Check
from aiorun.functions.nests import Nest, restore
from aiorun.graph.kernel import Constant, Input, Kernel, type_of
from aiorun.graph.program import Node, Program, checked
from aiorun.graph.site import Site
from aiorun.workers.user_code import is_users_module

Entry = tuple[Any, ...]  # a kernel, a site, and a reference to each operand


def _find_errstate() -> contextvars.ContextVar[Any]:
    """Return the variable that holds NumPy's errstate: `np.geterr()` is too slow for each node."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    [variable] = context
    return variable


current_errstate = _find_errstate().get


class KnownChecks(dict[tuple[Any, ...], dict[Any, Sequence[Check] | None]]):
    """The checks of each instruction, under each chain of calls. None where they may vary."""

    def __missing__(self, calls: tuple[Any, ...]) -> Any:
        if len(self) > 1024:  # a body that compiles code on each call, or recurses widely
            self.clear()
        return self.setdefault(calls, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownChecks, ()


class Tape:
    """Takes down nodes and inputs. `Recorder` adds the handling of `Value`s."""

    def __init__(self, name: str, known_checks: KnownChecks) -> None:
        self.name = name
        self.known_checks = known_checks
        self.entries: list[Entry] = []
        self.inputs: list[Any] = []
        self.references: dict[int, int] = {}  # of inputs, by id
        self.borrowed: list[Any] = []
        self.bases: list[Any] = []  # borrowed only while the body runs
        self.containers: dict[int, Nest] = {}  # as they were, by reference
        self.stand_ins: dict[int, Any] = {}
        self.error: Exception | None = None  # the first refusal, or what the body raised
        self.failed_at = 0  # how many entries came before it

        self.root: FrameType | None = None  # the frame that calls the body, while it does
        self.ambient = current_errstate()
        # Looked up again only when a node comes from another frame, or under another errstate.
        self.frame: FrameType | None = None
        self.errstate = self.ambient
        self.sites: dict[int, Site] = {}
        self.user: Any = None  # the frame that `sites` and `checks` are for
        self.checks: dict[Any, Sequence[Check] | None] = {}

    def refuse(self, problem: str) -> NoReturn:
        """Raise a `TypeError` that the call will end in, even if the body catches it."""
        self.check_open()
        if self.error is None:
            self.error = TypeError(f"{_user_line(self.root)}: {problem}")
            self.failed_at = len(self.entries)
        raise self.error

    def check_open(self) -> None:
        if self.root is None:
            raise FailedPreconditionError(
                f"this Value belongs to a call of {self.name} that has ended. Return values from "
                "a function, in tuples, lists, dicts or dataclasses, rather than storing them"
            )

    def locate(self, frame: FrameType, op: str | None = None) -> Site:
        """Return the user's line at or above `frame`, and refuse a handler that would miss it."""
        self.check_open()
        user, site = frame, None
        errstate, cacheable = current_errstate(), True
        calls: tuple[Any, ...] = ()
        outer: FrameType | None = frame
        while outer is not None and outer is not self.root:
            info = code_info(outer)
            if info.is_ours:
                cacheable = cacheable and site is not None
            else:
                if site is None:
                    user, is_set = outer, errstate is not self.ambient
                    self.sites = info.sites_under(outer, _settings()) if is_set else info.sites
                    site = self.sites[outer.f_lasti]
                calls += (info, outer.f_lasti) if calls else (info,)
                if info.guards:
                    cacheable = cacheable and outer is not user
                    self.check_guard(info.guard_at(outer.f_lasti), op)
            outer = outer.f_back
        self.frame = frame if cacheable and op is None else None
        self.user, self.checks = user, self.known_checks[calls]
        self.errstate = errstate
        return site or code_info(frame).sites[frame.f_lasti]

    def check_guard(self, guard: Guard, op: str | None) -> None:
        if op is not None and guard:
            self.refuse(
                f"{op} is called inside `try` or `with`, but runs after the body has left that "
                f"block. Use `{op}(...).catch(Error, default)`, or move the block into the op or "
                f"around `await {self.name}(...)`"
            )
        if Guard.EXCEPT in guard:
            self.refuse(
                "this is inside `try`, but is computed after the body has left that block. Use "
                "`value.catch(Error, default)`, or move the block into an op"
            )
        if Guard.WITH in guard and current_errstate() is self.ambient:
            self.refuse(
                "this is inside `with`, but is computed after the body has left that block. Use "
                "`np.errstate` or `value.catch`, or move the block into an op"
            )

    def add_input(self, value: Any) -> int:
        self.inputs.append(value)
        return -len(self.inputs)

    def shared_input(self, value: Any) -> int:
        """Return the same reference each time for one object, so that equal nodes can merge."""
        reference = self.references.get(key := id(value))
        if reference is None:
            self.inputs.append(self.borrow(value) if isinstance(value, ndarray) else value)
            reference = self.references[key] = -len(self.inputs)
        return reference

    def argument_input(self, array: Any) -> int:
        """Take an array argument. Its base stays writable: others may be filling the rest of it."""
        reference = self.references.get(key := id(array))
        if reference is None:
            self.inputs.append(borrowing.borrow(array, self.borrowed))
            reference = self.references[key] = -len(self.inputs)
        return reference

    def borrow(self, array: Any) -> Any:
        """Borrow a captured array. `table[0]` is a new view each time, so guard `table` too."""
        taken = borrowing.borrow(array, self.borrowed)
        if isinstance(array.base, ndarray):
            borrowing.borrow(array.base, self.bases)
        return taken

    def container_input(self, nest: Nest) -> int:
        """Take a container of plain values, which the body may go on to change."""
        reference = self.references.get(id(nest.container), 0)
        if reference in self.containers and not self.containers[reference].has_changed():
            return reference
        reference = self.references[id(nest.container)] = self.add_input(nest.container)
        self.containers[reference] = nest
        if nest.holds(ndarray):
            for leaf in nest.leaves():
                if isinstance(leaf, ndarray):
                    self.borrow(leaf)
        return reference

    def close(self) -> None:
        """End the recording. The arrays stay borrowed."""
        self.root = self.frame = self.user = None
        if self.bases:
            borrowing.give_back(self.bases)
        for reference, nest in self.containers.items():
            if nest.has_changed():
                self.inputs[~reference] = restore(nest)

    def has_dtype(self, reference: int, dtype: Any) -> bool:
        """Whether the value is sure to be an ordinary array of `dtype`."""
        known = self.stand_in(reference)
        return isinstance(dtype, np.dtype) and type_of(known) is dtype

    def stand_in(self, reference: int) -> Any:
        """Return an array of the value's shape and dtype, a list of them, or `shapes.UNKNOWN`."""
        known, pending = self.stand_ins, [reference]
        while pending:
            wanted = pending.pop()
            if wanted in known:
                continue
            if wanted < 0:
                known[wanted] = shapes.stand_in(self.inputs[~wanted])
                continue
            kernel, _, *operands = self.entries[wanted]
            if kernel.is_async:
                known[wanted] = shapes.UNKNOWN
            elif missing := [operand for operand in operands if operand not in known]:
                pending += [wanted, *missing]
            else:
                known[wanted] = shapes.infer(kernel, [known[operand] for operand in operands])
        return known[reference]


def _user_line(root: FrameType | None) -> str:
    """Return the line that called into aiorun, or into the library that did."""
    frame = sys._getframe(1)
    while frame.f_back and (code_info(frame).is_ours or is_library(frame, root)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_library(frame: FrameType, root: FrameType | None) -> bool:
    """The body itself is the user's, even in an installed package."""
    module = sys.modules.get(frame.f_globals.get("__name__", ""))
    return frame.f_back is not root and hasattr(module, "__file__") and not is_users_module(module)


def _settings() -> Errstate:
    return (*np.geterr().items(), ("call", np.geterrcall()))


def to_program(
    name: str, sources: dict[int, Input | Constant], entries: Sequence[Entry], output: int
) -> Program:
    """Make a graph of `entries`. `sources` has the kernel for each input's reference, in order."""
    numbers = [*range(len(sources), len(sources) + len(entries)), *[0] * len(sources)]
    for number, reference in enumerate(sources):
        numbers[reference] = number
    nodes = list(map(functools.cache(Node), sources.values()))  # inputs of one type share a node
    kernel: Kernel
    for _, (kernel, site, *operands) in checked(entries):
        nodes.append(Node(kernel, tuple([numbers[operand] for operand in operands]), site))
    return Program(name, tuple(nodes), numbers[output])
