"""The allow-lists and the bytecode tables agree with the libraries and the Python at hand."""

import argparse
import dis
import importlib
import inspect
import sys
import types

import numpy as np
import pytest

from aiorun.graph.purity import bytecode, library, prove
from aiorun.graph.purity.attributes import DRAWS, METHODS
from aiorun.graph.purity.rules import Stores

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


@pytest.mark.parametrize("cls", [argparse.HelpFormatter, inspect.Signature])
def test_real_code_gets_a_verdict(cls):
    for member in vars(cls).values():
        if type(member) is types.FunctionType and not member.__closure__:
            names = {**member.__globals__, "__name__": "script"}
            proof = prove(types.FunctionType(member.__code__, names))
            assert "bytecode" not in proof.reason
            assert "instruction" not in proof.reason
