"""Runs a function's body on `Value`s, and takes down what it does."""

import collections
import functools
import itertools
import numbers
import sys
import traceback
import types
from collections.abc import Callable
from types import FrameType
from typing import Any

from numpy import generic, ndarray

from aiorun.config import Effect
from aiorun.functions import object_kernels, shapes
from aiorun.functions.bytecode import code_info
from aiorun.functions.checks import CHECK, Check
from aiorun.functions.flow import flow_of
from aiorun.functions.following import Trail, classes_in
from aiorun.functions.nests import Nest, is_plain_index, leaves, scan
from aiorun.functions.op import Op
from aiorun.functions.recording_state import recorder
from aiorun.functions.tape import KnownChecks, Tape, current_errstate, is_library
from aiorun.functions.value import Value, new_value
from aiorun.graph.costs import SCALARS
from aiorun.graph.kernel import ITEM, Form, Kernel
from aiorun.graph.site import NOWHERE, Site

_ARITHMETIC = Form.ELEMENTWISE, Form.SHAPED, Form.REDUCTION, Form.UPDATE


class Recorder(Tape):
    """Stands in for ops, and for NumPy, during one run of a body."""

    def __init__(self, name: str, known_checks: KnownChecks) -> None:
        Tape.__init__(self, name, known_checks)
        # The arguments' containers, rebuilt to hold `Value`s: each by id, with its original.
        self.rebuilt: dict[int, tuple[Nest, Any]] = {}
        self.packed: dict[int, tuple[Nest, int]] = {}  # containers of `Value`s, by id
        self.shapes_used: set[int] = set()

    def run(self, body: Callable[..., Any], args: Any, kwargs: Any) -> int:
        """Return the reference of the body's result. If it fails, `error` is set."""
        previous, self.root = recorder.set(self), sys._getframe()
        try:
            if kwargs:
                kwargs = {name: self.wrap(arg) for name, arg in kwargs.items()}
            output = self.refer_to_result(body(*map(self.wrap, args), **kwargs))
            if self.rebuilt and any(nest.has_changed() for nest, _ in self.rebuilt.values()):
                self.entries.clear()  # its ops would get the container as it was
                raise TypeError(
                    f"{self.name} changed a container of arrays that it was given, which its "
                    "caller would not see. Change a copy, and return that"
                )
        except Exception as raised:
            if self.error is None:  # or else NumPy may have reported a refusal as its own error
                self.error, self.failed_at = raised, len(self.entries)
        finally:
            recorder.reset(previous)
            self.rebuilt.clear()
            self.packed.clear()
            self.close()
        if self.error is None:
            return output
        del self.entries[self.failed_at :]
        return self.add_input(None)

    def record(self, kernel: Kernel, frame: FrameType, *operands: Any) -> Any:
        """Add a node for the line that `frame` is running, and return its `Value`."""
        if frame is self.frame and current_errstate() is self.errstate:
            entry = [kernel, self.sites[frame.f_lasti]]
        else:
            entry = [kernel, self.locate(frame)]
        for operand in operands:
            if type(operand) is Value and operand._tape is self:
                entry.append(operand._reference)
            else:
                entry.append(self.refer(operand, entry[1]))  # type: ignore[arg-type]
        if kernel.writes:
            self.check_writes(kernel, entry[2:])
        value = Value()
        value._tape = self
        value._reference = len(self.entries)
        self.entries.append(tuple(entry))
        return value if kernel.form in _ARITHMETIC else self.check(value)

    def append(self, kernel: Kernel, site: Site, *references: int) -> Value:
        self.entries.append((kernel, site, *references))
        return new_value(self, len(self.entries) - 1)

    def call_op(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.root is None:  # a task that the body started, with a copy of its context
            return op.run(*args, **kwargs)
        site = self.locate(sys._getframe(2), op.name)
        blocks = not op.is_async and op.on != "loop"
        kernel = object_kernels.op_kernel(op.name, op.effect, blocks, tuple(kwargs))
        merges = op.effect is Effect.PURE
        references = [
            self.shared_input(arg) if merges and type(arg) in SCALARS else self.refer(arg, site)
            for arg in (*args, *kwargs.values())
        ]
        return self.check(self.append(kernel, site, self.shared_input(op), *references))

    def check(self, value: Value) -> Value:
        """Add a check for each test that the code goes on to make of the newest step's result."""
        if self.checks.get(self.user.f_lasti) == ():
            return value
        kernel, site, *operands = self.entries[value._reference]
        if kernel is object_kernels.UNPACK or code_info(self.user).is_ours:
            return value
        # One instruction makes all the items of `a, b = value`.
        keys = (self.inputs[~operands[1]],) if kernel is ITEM else ()
        instruction = (self.user.f_lasti, *keys) if keys else self.user.f_lasti
        checks = self.checks.get(instruction)
        if instruction in self.checks and (checks == () or self.is_array(value)):
            return value
        if checks is None:
            stack = (frame for frame, _ in traceback.walk_stack(self.user))
            in_body = itertools.takewhile(lambda frame: frame is not self.root, stack)
            trail = Trail([frame for frame in in_body if not code_info(frame).is_ours], keys)
            checks = tuple(trail.checks)
            self.checks[instruction] = None if checks and trail.may_vary else checks
        if checks and not self.is_array(value):
            for check in checks:
                self.append(CHECK, site, value._reference, self.add_input(check))
        return value

    def is_array(self, value: Value) -> bool:
        known = self.stand_in(value._reference)
        return type(known) is ndarray and known.ndim > 0

    def class_of(self, value: Value, frame: FrameType) -> type:
        """Return the class of what `value` stands for, if `frame` is testing it."""
        asker = frame
        while frame.f_back and _asks_for_its_caller(frame):
            asker, frame = frame, frame.f_back
        if code_info(frame).is_ours:
            return type(value)
        flow = flow_of(frame.f_code)
        place = flow.result_at[frame.f_lasti]
        if asker is frame and place not in flow.class_tests:
            return type(value)  # compiled code asks, and might go on to read it as an array
        reference = value._reference
        if reference < 0 and self.stand_ins.get(reference) is not shapes.UNKNOWN:
            return type(self.inputs[~reference])
        known = self.known(value)
        if known is not shapes.UNKNOWN and (type(known) is not ndarray or known.ndim):
            return type(known)
        names = flow.names.get(flow.class_tests.get(place), [])
        classes = classes_in([_look_up(name, frame) for name in names])
        if asker.f_code.co_name == "isscalar":
            classes = generic, numbers.Number, str, bytes
        if known is not shapes.UNKNOWN:
            example = known[()]  # with no dimensions, it is usually a scalar
        elif Value in classes or is_library(frame, self.root):
            return type(value)  # that code goes on to work with a `Value`
        else:
            is_array = not classes or self.is_likely_array(reference)
            example = shapes.hollow((1,), float) if is_array else value
        guess, classes = type(example), classes or (type(example),)
        answer = isinstance(value, classes) or isinstance(example, classes)
        if not answer and known is shapes.UNKNOWN and place in flow.asserted:
            guess, answer = classes[0], True
        site = code_info(frame).sites[frame.f_lasti]
        check = Check("isinstance", str(site), classes, answer)
        self.append(CHECK, site, reference, self.add_input(check))
        return guess

    def is_likely_array(self, reference: int) -> bool:
        """Whether NumPy makes the value, or it is made of arrays, and not as one number."""
        pending, seen = [reference], set()
        while pending:
            reference = pending.pop()
            if reference < 0 and isinstance(self.inputs[~reference], ndarray):
                return True
            if reference >= 0 and reference not in seen:
                seen.add(reference)
                kernel, _, *operands = self.entries[reference]
                is_total = kernel.form is Form.SHAPED or kernel.name in ("median", "item", "tolist")
                if not kernel.is_async and not (is_total and len(operands) == 1):
                    pending += operands
        return False

    def record_effect(self, name: str, frame: FrameType, fn: Any, args: Any, kwargs: Any) -> Any:
        self.locate(frame, name)
        kernel = object_kernels.effect_kernel(name, tuple(kwargs))
        return self.record(kernel, frame, fn, *args, *kwargs.values())

    def refer(self, operand: Any, site: Site = NOWHERE) -> int:
        """Return the reference of `operand`, adding inputs and nodes for it as need be."""
        kind = type(operand)
        if kind is float or kind is ndarray:
            return self.shared_input(operand)
        if kind in SCALARS or ((kind is slice or kind is tuple) and is_plain_index(operand)):
            # Equal small ints are one object, so sharing them would make plans depend on values.
            return self.add_input(operand)
        if isinstance(operand, Value):
            if operand._tape is not self:
                operand._tape.check_open()
                self.refuse(f"this Value belongs to a call of {operand._tape.name}")
            return operand._reference
        return self.refer_to_scanned(scan(operand), site)

    def refer_to_scanned(self, nest: Any, site: Site) -> int:
        if type(nest) is not Nest:
            return self.shared_input(nest)
        if not nest.holds(Value):
            return self.container_input(nest)
        # An op that gets a whole argument gets the caller's own container, which it may change.
        _, original = self.rebuilt.get(id(nest.container), (None, None))
        return self.pack(nest, site) if original is None else self.shared_input(original)

    def pack(self, nest: Nest, site: Site) -> int:
        """Build a container when the function runs: just once, as an op may change it."""
        earlier, reference = self.packed.get(id(nest.container), (None, 0))
        if earlier is not None and not earlier.has_changed():
            return reference
        children = [self.refer(child, site) for child in nest.children]
        kernel = object_kernels.pack_kernel(type(nest.container).__name__)
        reference = self.append(
            kernel, site, self.shared_input(nest.layout()), *children
        )._reference
        self.packed[id(nest.container)] = nest, reference
        return reference

    def refer_to_result(self, result: Any) -> int:
        if type(result) is Value and result._tape is self:
            return result._reference
        if type(result) not in SCALARS:
            result = scan(result)
            for leaf in leaves(result):
                if isinstance(leaf, types.CoroutineType):
                    leaf.close()
                    raise TypeError(
                        f"{self.name} called the coroutine function {leaf.__name__}, which nothing "
                        "would await. Put @aiorun.op on it"
                    )
                if type(leaf) not in SCALARS and _hides_values(leaf):
                    raise TypeError(
                        f"{self.name} returned a {type(leaf).__name__}, in which nothing would be "
                        "computed. Return tuples, lists, dicts or dataclasses"
                    )
        return self.refer(result)

    def check_writes(self, kernel: Kernel, references: list[Any]) -> None:
        for position in kernel.writes:
            if references[position] < 0:
                given = scan(self.inputs[~references[position]])
                if isinstance(given, ndarray) or (type(given) is Nest and given.holds(ndarray)):
                    self.refuse(
                        "this writes to an array that the function has only borrowed. Write "
                        "`x = x + y` for `x += y`, or copy it first: `x = aiorun.lazy(x).copy()`"
                    )

    def wrap(self, argument: Any) -> Any:
        """Return `argument` with a `Value` for each array in it."""
        if isinstance(argument, ndarray):
            return new_value(self, self.argument_input(argument))
        if type(argument) in SCALARS:
            return argument
        nest = scan(argument)
        if type(nest) is not Nest:
            return argument
        if not nest.holds(ndarray):
            return nest.container
        rebuilt = nest.rebuild(self.wrap)
        self.rebuilt[id(rebuilt)] = scan(rebuilt), None if nest.holds(Value) else nest.container
        return rebuilt

    def is_opaque(self, value: Value) -> bool:
        """Whether `value` is, or is part of, an op's result or an outside object of any type."""
        reference = value._reference
        while reference >= 0 and self.entries[reference][0].form is Form.ACCESS:
            reference = self.entries[reference][2]
        if reference < 0:
            return not isinstance(self.inputs[~reference], ndarray)
        return bool(self.entries[reference][0].is_async)

    def known(self, value: Value, relies_on_shape: bool = True) -> Any:
        """Return something of `value`'s length, shape and dtype, or `shapes.UNKNOWN`."""
        self.check_open()
        reference = value._reference
        is_array = reference < 0 and isinstance(self.inputs[~reference], ndarray)
        known = self.inputs[~reference] if is_array else self.stand_in(reference)
        if relies_on_shape and known is not shapes.UNKNOWN:
            self.shapes_used.add(reference)
        return known


def _look_up(name: tuple[str, ...], frame: FrameType) -> Any:
    found = collections.ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins).get(name[0])
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name[1:], found)


def _asks_for_its_caller(frame: FrameType) -> bool:
    """Whether `frame` belongs to an abstract class, `singledispatch` or `np.isscalar`."""
    is_dispatch = frame.f_globals.get("__name__") == "functools"
    return is_dispatch or frame.f_code.co_name in ("__instancecheck__", "isscalar")


def _hides_values(result: Any) -> bool:
    if isinstance(result, Value):
        return False
    if isinstance(result, types.GeneratorType | map | zip):
        return True
    held = result if type(result) is collections.deque else getattr(result, "__dict__", {}).values()
    return any(type(item) is Value for item in held)
