"""The allow-lists and the bytecode tables agree with the libraries and the Python at hand."""

import dataclasses
import difflib
import dis
import importlib
import inspect
import sys
import types

import numpy as np
import pytest

from aiorun.graph.purity import bytecode, library, prove
from aiorun.graph.purity.analysis import Analysis
from aiorun.graph.purity.attributes import DRAWS, METHODS
from aiorun.graph.purity.captures import Captures
from aiorun.graph.purity.heap import ATOM, Function, NotProven
from aiorun.graph.purity.rules import Stores
from aiorun.graph.purity.walker import Walker, walk

NEWER_THAN_3_11 = {"sumprod", "batched"}


def numpy_callables():
    for module_name, rules in library.MODULES.items():
        if module_name.startswith("numpy"):
            module = importlib.import_module(module_name)
            yield from ((name, getattr(module, name), rule) for name, rule in rules.items())
    for cls, rules in ((np.ndarray, METHODS), (np.random.Generator, DRAWS)):
        for name in rules.keys() & dir(cls):
            yield name, getattr(cls, name), rules[name]


def test_every_listed_function_is_recognised():
    for module_name, rules in library.MODULES.items():
        module = importlib.import_module(module_name)
        for name in rules.keys() - NEWER_THAN_3_11:
            assert library.find_rule(getattr(module, name)), f"{module_name}.{name}"


def test_every_way_that_numpy_overwrites_an_argument_is_listed():
    checked = 0
    for name, target, rule in numpy_callables():
        try:
            parameters = inspect.signature(target).parameters
        except ValueError:  # older NumPy has no signatures for its C functions
            continue
        if "out" in parameters:
            checked += 1
            assert rule.limit is not None, name
            if parameters["out"].kind is not inspect.Parameter.KEYWORD_ONLY:
                assert rule.limit <= list(parameters).index("out"), name
        if "overwrite_input" in parameters:
            assert "overwrite_input" in rule.overwrites, name
        if rule.dtype_at is not None and "dtype" in parameters:
            assert rule.dtype_at == list(parameters).index("dtype"), name
    assert checked > 20


def test_no_listed_method_changes_a_container_unless_its_rule_says_so():
    makers = [lambda: [2, 1], lambda: {1: 2}, lambda: {1, 2}, lambda: np.array([2, 0, 1])]
    changers = set()
    for name in METHODS:
        for make in makers:
            for arguments in ((), (1,), (7,), ([1],), ({7: 7},), (0, 0)):
                target = make()
                try:
                    getattr(target, name)(*arguments)
                except (AttributeError, TypeError, ValueError, LookupError, Warning):
                    continue
                if repr(target) != repr(make()):
                    changers.add(name)
    assert {"append", "sort", "fill"} <= changers
    assert all(isinstance(METHODS[name].stores, Stores) for name in changers)


def test_an_unknown_instruction_stops_the_proof():
    def identity(x):
        return x

    def with_first_instruction(opname):
        code = identity.__code__
        patched = code.co_code[:2] + bytes([dis.opmap[opname], 0]) + code.co_code[2:]
        return types.FunctionType(code.replace(co_code=patched), {})

    assert prove(with_first_instruction("NOP")).pure
    assert "SETUP_ANNOTATIONS" in prove(with_first_instruction("SETUP_ANNOTATIONS")).reason


def test_a_newer_python_proves_nothing(monkeypatch):
    monkeypatch.setattr(bytecode, "_NEWEST_PYTHON", (3, sys.version_info.minor - 1))
    assert "bytecode is not known" in prove(lambda never_proven: never_proven).reason


class TrustingProgram(Analysis):
    """Takes every name for a harmless one, so that the walker gets through any function."""

    def capture(self, *args, **kwargs):
        return ATOM

    attribute = call = capture


def functions_in(code):
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            if constant.co_flags & inspect.CO_OPTIMIZED:
                yield constant
            yield from functions_in(constant)


@pytest.mark.parametrize("module", [dataclasses, difflib])
def test_the_walkers_stack_keeps_step_with_the_interpreters(module):
    finished = []

    class Checked(Walker):
        def _step(self, instruction):
            before = len(self.stack)
            following = super()._step(instruction)
            raw = self.raw[instruction.offset]
            # Python 3.11 shares a call's effect with PRECALL, and 3.12 omits RETURN_GENERATOR's.
            if following and raw.opname not in ("PRECALL", "CALL", "RETURN_GENERATOR"):
                effect = dis.stack_effect(raw.opcode, raw.arg, jump=False)
                assert len(self.stack) - before == effect, raw
            assert len(self.stack) <= self.function.code.co_stacksize + 1
            return following

    for code in functions_in(compile(inspect.getsource(module), "module", "exec")):
        walker = Checked(TrustingProgram(Captures(None), walk, rng=False), Function(code, 0))
        walker.raw = {each.offset: each for each in dis.get_instructions(code)}
        try:
            walker.run()
            finished.append(code)
        except NotProven as stop:
            assert "not understood" not in str(stop), code
    assert finished
