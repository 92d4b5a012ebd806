"""Random programs, run on whole chunks and element by element, must agree in every bit."""

import random
import re
import warnings

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aiorun.data.vectorize import Vectorized

DTYPES = [*["f8", "f4"] * 4, "f2", "i8", "i4", "i2", "i1", "u1", "u4", "u8", "?"]
SHAPES = [
    *[(), (), (1,), (2,), (3,), (7,), (8,), (17,), (64,), (129,), (3000,), (8192,), (9001,)],
    *[(1, 1), (1, 9), (9, 1), (4, 4), (3, 20), (20, 3), (33, 33), (140, 2), (2, 140), (70, 100)],
    *[(2, 3, 4), (9, 1, 10), (10, 12, 3)],
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, 1e-310, 1e30]
LAYOUTS = [
    *[np.copy] * 4,
    np.asfortranarray,
    lambda a: a[::-1],
    lambda a: a[..., ::-1],
    lambda a: np.repeat(a, 2, axis=0)[::2],
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: np.broadcast_to(a[:1], a.shape),
    lambda a: np.broadcast_to(a[..., :1], a.shape),
    lambda a: a.swapaxes(1, -1).copy().swapaxes(1, -1) if a.ndim > 1 else a,
]

# In a template, x and y are earlier values and the names in braces are drawn from the `Program`.
EXPRESSIONS = """
x {op} {any}; {any} {op} x; x {op} y; x {op} {number}; -x; +x; abs(x); ~x; divmod(x, {any})[{bit}]
x ** {power}; abs(x) ** {power}; 2 ** x; abs(x) ** y; np.power(abs(x), {power}); np.power(2.0, x)
np.{unary}(x); np.{unary}(abs(x)); np.{smooth}(x); np.{smooth}(abs(x)); np.modf(x)[{bit}]
np.{binary}(x, {any}); np.{binary}({any}, x); np.{binary}(x, y); np.isclose(x, {any})
np.where(x > 0, y, {any}); np.clip(x, {number}, {number}); x.clip({any}, {any}); x.clip(max={any})
x.clip(0, None); round(x, {small}); x.round({small}); np.nan_to_num(x, nan=3); x.astype({dtype})
x.astype(x.dtype, copy=False); np.isin(x, [0, 1, 2]); np.searchsorted([-1, 0, 2.5], x)
np.digitize(x, [-1, 0, 2.5]); np.interp(x, [-1, 0, 2.5], [3, 0.1, 7]); np.searchsorted([2, 0, 1], x)
x.{reduce}(); x.{reduce}({axis}); np.{reduce}(x, axis={axes}, keepdims={bit}); x.std({axis}, ddof=1)
x.sum({axis}, {dtype}); x.mean(dtype={dtype}); np.{along}(x); np.{along}(x, axis={axis})
np.argsort(x, kind="stable"); np.linalg.norm(x); np.linalg.norm(x, {ord}, {axis}); np.diff(x)
x @ {right}; {left} @ x; x @ y; x @ x.T; x.T @ x; x.dot({right}); np.dot({left}, x); np.dot(x, y)
np.dot(x, x.T); np.outer(x[:5], y); np.matmul(x, {right}); x[{key}]; x[{key}]
x[x.argmax() % len(x)]; x[np.argsort(x)]; x[x.argmin() % len(x), 0]; x[..., x.argmax() % 2]
np.take(x, [0, -1], {axis}); {table}[abs(x.astype(int)) % 5]; np.take({table}, x > 0, axis=0); x.T
x.ravel(); x.flatten(); x.copy(); np.copy(x); x.reshape(-1, 1); x.reshape(x.shape[::-1])
np.squeeze(x); np.atleast_2d(x); np.expand_dims(x, 0); x.swapaxes(0, -1); np.moveaxis(x, 0, -1)
x.transpose(1, 0, 2); np.rot90(x); np.flip(x, {axes}); np.fliplr(x)
np.broadcast_to(x, (2, *x.shape)); np.roll(x, {small}, {axis}); x.repeat(2, {axis})
np.tile(x, (2, 1)); np.pad(x, (1, 2), {mode}); np.zeros_like(x); x / len(x)
np.full_like(x, {number}); np.array_split(x, 2)[{bit}]; np.concatenate([x, {any}], {axis})
np.stack([x, {any}], -1); np.{stack}([x, {any}]); np.append(x, {any}); (x if x.any() else -x)
np.array([x, {any}]); np.asarray(x, {dtype}); np.array([[x.sum(), 1], [y.max(), {number}]], {dtype})
np.asarray(x); np.quantile(x, 0.3, {axis}); np.percentile(x, [25, 90]); {number} ** x
np.eye(2)[x.argmax() % 2]; {number} {op} x; x.sum() {op} y.max(); {table}.T + x.max()
"""
UPDATES = """
x {update}= {any}; x {update}= y; x[{key}] {update}= {number}; x[{key}] = {number}
x[{key}] = y.max(); x[x > 0] = {number}; x[x < 0] = y.min(); x[...] = y; x[::-1] = x
x[x.argmax() % len(x)] = {number}
"""
WORDS = {
    "op": "+ - * / + - * / // % < <= == != > >= & | ^ << >>",
    "update": "+ - * / // % ** & | ^ << >>",
    "number": "0 1 2 -1 3 100 0.0 -0.0 0.1 2.5 True np.float32(0.3) np.int8(7) np.float64(1.7)",
    "power": "2 3 -1 0 1 0.5 2.0 1.7 np.float32(2) np.array(0.5)",
    "small": "0 1 2 -1",
    "bit": "0 1",
    "ord": "None 1 2 np.inf",
    "mode": "'constant' 'edge' 'reflect' 'wrap' 'symmetric' 'mean'",
    "stack": "hstack vstack dstack column_stack",
    "unary": """negative absolute fabs sign square sqrt reciprocal floor ceil trunc rint isnan
        isinf isfinite logical_not invert deg2rad degrees""",
    "smooth": """exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan arcsin arccos arctan sinh
        cosh tanh arcsinh arccosh arctanh""",
    "binary": """add subtract multiply divide floor_divide remainder fmod maximum minimum maximum
        arctan2 hypot logaddexp logaddexp2 heaviside power gcd lcm logical_xor less left_shift""",
    "reduce": "sum sum mean mean std var prod max min argmax argmin any all",
    "along": "cumsum cumprod sort argsort median nansum ptp count_nonzero",
}
STEPS = [
    *["z = " + step for step in re.split("; |\n", EXPRESSIONS.strip())],
    *[step + "; z = x" for step in re.split("; |\n", UPDATES.strip())],
]


def random_array(rng, shape, dtype=None):
    numbers = np.random.default_rng(rng.getrandbits(32))
    dtype = np.dtype(dtype or rng.choice(DTYPES))
    values = np.array(numbers.normal(size=shape) * rng.choice([0.3, 1, 1, 5, 60]))
    if dtype.kind in "iu" and rng.random() < 0.2:
        values = numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    elif dtype.kind != "f":
        values = values.astype(int)
    elif rng.random() < 0.4:
        special = numbers.choice(SPECIAL[: rng.choice([2, 6, len(SPECIAL)])], shape)
        values = np.where(numbers.random(shape) < rng.choice([0.02, 0.6]), special, values)
    with np.errstate(all="ignore"):
        array = np.asarray(values).astype(dtype)
    return rng.choice(LAYOUTS)(array) if shape else array


class Program:
    """A function of a pair, grown a step at a time from steps that suit one element."""

    def __init__(self, rng, element, steps=STEPS):
        self.rng, self.lines, self.scope = rng, [], {"np": np}
        values = {"v0": element[0], "v1": element[1]}
        for _ in range(rng.randint(1, 6) * 3):
            x, y = rng.choice([*values][-3:]), rng.choice([*values])
            self.x, self.y = values[x], y
            step = rng.choice(steps).format_map(self)
            name = f"v{len(values)}"
            line = f"x, y = {x}, {y}; {step}; {name} = z"
            trial = {**self.scope, **values}
            try:
                with warnings.catch_warnings(action="ignore"):
                    exec(line, trial)
            except Exception:
                continue
            if 0 < np.size(trial[name]) < 20_000:
                values[name] = trial[name]
                self.lines.append(line)
            if len(self.lines) > 5:
                break
        results = [name for name, value in values.items() if np.ndim(value) or np.isscalar(value)]
        results = results[-1:] if rng.random() < 0.5 else results
        body = ["v0, v1 = pair", *self.lines, f"return {', '.join(results)},"]
        self.source = "\n    ".join(["def fn(pair):", *body])
        exec(self.source, self.scope)
        self.fn = self.scope["fn"]

    def __getitem__(self, name):
        rng, shape = self.rng, np.shape(self.x)
        axes = [None, *range(-len(shape), len(shape))]
        match name:
            case "any":
                suffix = shape[rng.choice([0, rng.randint(0, len(shape))]) :]
                return rng.choice([self["number"], "y", self.constant(suffix)])
            case "dtype":
                return repr(rng.choice(DTYPES))
            case "axis":
                return rng.choice(axes)
            case "axes":
                return rng.choice([*axes, tuple(rng.sample(range(len(shape)), min(2, len(shape))))])
            case "right":
                return self.constant((*shape[-1:], *rng.choice([(), (1,), (5,), (19,)])))
            case "left":
                return self.constant((*rng.choice([(), (1,), (5,), (2, 3)]), *shape[-2:][:1]))
            case "table":
                return self.constant(rng.choice([(5,), (5, 3), (5, 2, 4)]))
            case "key":
                entries = ["0", "-1", ":", "1:", "::2", "::-1", ":1", "...", "None", "[0, -1]"]
                return ", ".join(rng.choices(entries, k=rng.randint(1, len(shape) + 1)))
        return rng.choice(WORDS[name].split())

    def constant(self, shape):
        name = f"c{len(self.scope)}"
        self.scope[name] = random_array(self.rng, shape, self.rng.choice([self.x.dtype, None]))
        return name


def check_random_program(seed, steps=STEPS):
    """Returns the `Vectorized` and whether it took the chunk."""
    rng = random.Random(seed)
    shape, dtype = rng.choice(SHAPES), rng.choice(DTYPES)
    count = min(rng.choice([1, 2, 3, 9, 33, rng.randint(1, 300)]), 40_000 // int(np.prod(shape)))
    columns = (
        random_array(rng, (count, *shape), dtype),
        random_array(rng, (count, *rng.choice([shape, shape[-1:], ()])), rng.choice([dtype, None])),
    )
    for column in columns:
        column.flags.writeable = False
    with np.errstate(all="ignore"):
        program = Program(rng, (columns[0][0], columns[1][0]), steps)
    vectorized = Vectorized(program.fn)
    # Warnings are errors here, so one that only the single calls give fails the test too.
    with np.errstate(all=rng.choice(["ignore", "warn"])), warnings.catch_warnings(action="error"):
        result = vectorized.try_call(columns)
        assert "another result" not in (vectorized.refusal or ""), program.source
        for index, pair in enumerate(zip(*columns, strict=True) if result else ()):
            for at, (column, expected) in enumerate(zip(result, program.fn(pair), strict=True)):
                got = column[index]
                assert column.flags.c_contiguous
                assert (type(got), got.dtype, got.shape, got.tobytes()) == (
                    (type(expected), expected.dtype, expected.shape, expected.tobytes())
                ), f"result {at} of element {index} of\n{program.source}"
    return vectorized, result is not None


def test_random_programs_match_single_calls():
    taken = []

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**32))
    def check(seed):
        taken.append(check_random_program(seed)[1])

    check()
    assert np.mean(taken) > 0.5  # about 0.6, depending on the seeds that are drawn
