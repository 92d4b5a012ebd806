"""Random programs give the same values, errors, warnings and effects as plain NumPy."""

import asyncio
import operator
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aiorun
from aiorun.graph import costs
from aiorun.optimizer import blocks, fused

DTYPES = ["float64", "float32", "float32", "float16", "int64", "int8", "uint8", "bool", "complex64"]
SHAPES = [(6, 20)] * 4 + [(20,), (6, 1), (1, 20), (3, 1, 20), (), (0, 20), (7,)]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.nan, np.inf, -np.inf, 1e38, 1e-42, 127.0]
SCALARS = [0, 1, 1, 2, -1, 300, 0.0, -0.0, 1.0, 0.5, 0.1, 1e300, np.nan, True, np.float32(1), 1j]
LAYOUTS = [np.array, np.asfortranarray, lambda a: np.stack([a, a], -1)[..., 0], np.flip]


def with_errstate(a, b, mode):
    with np.errstate(all=mode):
        return a / b * a


def in_place(a, b):
    a = a + 0
    before = a * 1
    a += b
    return a - before


def normalized(a, keepdims):
    a = np.exp(a)
    a /= a.sum(axis=-1, keepdims=bool(keepdims))
    return a


def masked_store(a, b):
    a = np.copy(a)
    view = a[...]
    a[a > 0] = np.max(b)
    return view


OPERATORS = "add add sub mul mul truediv floordiv mod pow lt eq and_"
BINARY = [getattr(operator, name) for name in OPERATORS.split()]
STEPS = [
    *(lambda a, b, c, f=f: f(a, b) for f in BINARY),
    *(lambda a, b, c, f=f: f(a, c) for f in BINARY),
    *(
        lambda a, b, c, f=f: f(a)
        for f in (abs, operator.neg, operator.pos, np.exp, np.log, np.sqrt)
    ),
    *(lambda a, b, c, f=f: f(a) for f in (np.tanh, np.isnan, np.square, np.sum, np.transpose)),
    lambda a, b, c: c - a,
    lambda a, b, c: np.multiply(c, a),
    lambda a, b, c: np.negative(-a),
    lambda a, b, c: abs(abs(a)) + abs(a),
    lambda a, b, c: (a * 1 - 0) / 1 + b,
    lambda a, b, c: np.maximum(a, b),
    lambda a, b, c: np.where(a > c, a, b),
    lambda a, b, c: np.clip(a, c, b),
    lambda a, b, c: a.astype(np.float32),
    lambda a, b, c: a.astype("int16"),
    lambda a, b, c: a[..., ::-1] * b,
    lambda a, b, c: a[1:] - a[:-1],
    lambda a, b, c: a.max(axis=-1, keepdims=True),
    lambda a, b, c: (a - a.mean(-1, keepdims=True)) / np.sqrt(b.var(axis=-1, keepdims=True) + c),
    lambda a, b, c: b * a.sum(keepdims=True, axis=0),
    lambda a, b, c: np.sum((a - b) ** 2, 1),
    lambda a, b, c: (a * b).argmax(axis=-1),
    lambda a, b, c: normalized(a, c),
    lambda a, b, c: operator.imul(a + a, b),
    lambda a, b, c: with_errstate(a, b, "ignore"),
    lambda a, b, c: with_errstate(a, b, "raise"),
    lambda a, b, c: in_place(a, b),
    lambda a, b, c: masked_store(a, b),
]
OPS = ["ordered", "concurrent", "pure", "failing", "caught"]


@st.composite
def arrays(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(SHAPES))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    values = rng.uniform(0.5, 3, shape)
    if draw(st.booleans()):
        values = np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), values)
    with np.errstate(all="ignore"):
        return np.asarray(draw(st.sampled_from(LAYOUTS))(np.asarray(values).astype(dtype)))


# Operands count back from the newest value, so that long chains are common.
back = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
steps = st.tuples(st.sampled_from(STEPS + OPS), back, back, st.sampled_from(SCALARS))


def make_body(program, log, as_graph):
    def note(number, a):
        log.append((number, describe(a)))
        return np.copy(a)

    def fail(number, a):
        raise KeyError(number)

    ops = {"ordered": note, "concurrent": np.copy, "pure": np.copy, "failing": fail}
    if as_graph:
        ops = {
            name: aiorun.op(fn, on="loop", pure=name == "pure", concurrent=name != "ordered")
            for name, fn in ops.items()
        }

    def body(*inputs):
        values, unused = list(inputs), set()
        for number, (step, i, j, scalar) in enumerate(program):
            i, j = ((-1 - k) % len(values) for k in (i, j))
            a, b = values[i], values[j]
            if step == "caught":
                result = ops["failing"](number, 0).catch(KeyError, a) if as_graph else a
            elif step in ("ordered", "failing"):
                result = ops[step](number, a)
            elif step in OPS:
                result = ops[step](a)
            else:
                result = step(a, b, scalar)
            unused = unused - {i} | {len(values)}
            values.append(result)
        return [values[k] for k in sorted(unused)[-3:]]  # the rest must still raise and warn

    return body


def describe(value):
    """Return the type, shape and bits. NumPy's own NaNs vary in sign with their position."""
    array = np.array(value, order="C")
    if array.dtype.kind in "fc":
        parts = array.reshape(-1).view(array.real.dtype)
        parts[np.isnan(parts)] = np.nan
    return type(value), array.dtype, array.shape, array.tobytes()


async def observe(program, inputs, mode):
    log = []
    body = make_body(program, log, as_graph=mode != "numpy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if mode == "numpy":
                results = body(*inputs)
            else:
                function = aiorun.function(body)
                results = await (function.trace(*inputs) if mode == "traced" else function)(*inputs)
        except Exception as error:
            return type(error), str(error), log  # later steps may have run ahead, and warned
    return [describe(result) for result in results], {str(w.message) for w in caught}, log


@pytest.mark.parametrize("in_blocks", [False, True])
def test_optimized_equals_unoptimized_equals_numpy(in_blocks, monkeypatch):
    if in_blocks:  # as if the arrays were large
        monkeypatch.setattr(costs, "CHEAP", 0)
        for module in fused, blocks:
            monkeypatch.setattr(module, "SMALLEST_BLOCKED", 16)
        monkeypatch.setattr(fused, "_WORTH_BLOCKS", 0)
        monkeypatch.setattr(blocks, "_BLOCK_BYTES", 200)
    optimizing = aiorun.Runtime(optimizer=aiorun.OptimizerConfig(fail_on_error=True))
    plain = aiorun.Runtime(optimizer=aiorun.OptimizerConfig(passes=()))

    async def compare(program, inputs):
        before = [describe(array) for array in inputs]
        expected = await observe(program, inputs, "numpy")
        for runtime, mode in (plain, "called"), (optimizing, "called"), (optimizing, "traced"):
            with runtime.activate():
                assert await observe(program, inputs, mode) == expected
        assert [describe(array) for array in inputs] == before

    async def under(errstate, *case):
        with np.errstate(all=errstate):
            await compare(*case)

    @settings(
        max_examples=150, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
    )
    @given(
        st.sampled_from(["ignore", "warn"]),
        st.lists(steps, min_size=2, max_size=10),
        st.lists(arrays(), min_size=1, max_size=3),
    )
    def check(errstate, program, inputs):
        runner.run(under(errstate, program, inputs))

    with asyncio.Runner() as runner:
        try:
            check()
        finally:
            runner.run(optimizing.aclose())
            runner.run(plain.aclose())
