import functools
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiorun.data.vectorize import Vectorized

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(37, 12))
W = RNG.normal(size=(12, 5))


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = tuple(got.values()), tuple(expected.values())
    if isinstance(expected, tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


def element(columns, index):
    if isinstance(columns, dict):
        return {key: element(value, index) for key, value in columns.items()}
    if isinstance(columns, tuple):
        return tuple(element(value, index) for value in columns)
    return columns[index]


def assert_vectorised(fn, columns, count=None):
    vectorized = Vectorized(fn)
    result = vectorized.try_call(columns)
    assert result is not None, vectorized.refusal
    for index in range(count or len(columns)):
        assert_same(element(result, index), fn(element(columns, index)))
    return result


def edits_a_temporary(x):
    y = x * 2
    first = y[0]
    y[:3] += 1
    y[y < 0] = 0
    y[-1] = first
    y /= y.max() + 1
    return y


def checks_its_input(x):
    if not np.isfinite(x).all():
        raise ValueError("not finite")
    a, b, *_ = x
    return a * b / len(x)


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda a: a[::-1, ::-1]])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x - x.mean()) / x.std(),
        lambda x: np.tanh(x @ W) @ W.T,
        lambda x: x / np.linalg.norm(x),
        lambda x: x.sum() > 0,
        lambda x: x[0] ** 2 + x[1] ** 3,
        lambda x: {"top": x.argmax(), "rest": (np.sort(x)[:3], x[x.argmin()])},
        lambda x: np.concatenate([x.reshape(3, 4).T[::-1].ravel(), W[0]]),
        lambda x: np.where(x > 0, x, 0.1 * x).clip(-1, 1).astype(np.float32),
        lambda x: (x.copy(), np.float32(1), W[0]),
        edits_a_temporary,
        checks_its_input,
    ],
)
def test_results_are_those_of_single_calls(fn, layout):
    assert_vectorised(fn, layout(ROWS))


@pytest.mark.parametrize("fn", [lambda x: x.reshape(3, 4).T, lambda x: (x + 1)[::2], lambda x: W.T])
def test_a_result_in_a_layout_that_no_column_keeps_is_refused(fn):
    vectorized = Vectorized(fn)
    assert vectorized.try_call(ROWS) is None
    assert "layout" in vectorized.refusal


def embed(ids, table=W):
    return table[ids].mean(axis=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda ids: W[ids],
        lambda ids: W[ids[0], 1:] @ (2 * W.T[1:]) + W.sum() / len(W),
        lambda ids: np.take(W, ids, axis=0) - W.take(ids, 0),
        lambda ids: np.eye(12)[ids[0]],
        lambda ids: np.array([[ids.min(), 1], [ids.mean(), ids[0]]], dtype=np.float32),
        lambda ids: np.asarray(ids, np.float32) + embed(ids)[:4],
        functools.partial(embed, table=W + 1),
    ],
)
def test_lookups_and_constructors(fn):
    assert_vectorised(fn, np.random.default_rng(1).integers(12, size=(20, 4)))
    assert type(W) is np.ndarray
    assert W.flags.writeable


def test_records_carry_strings_and_dates_along():
    def fn(record):
        x, y = record["pair"]
        return {**record, "pair": x * y}

    names = np.array(["a", "bcd", ""] * 4)
    days = np.arange(12).astype("M8[D]")
    assert_vectorised(fn, {"name": names, "day": days, "pair": (ROWS[:12], ROWS[0])}, 12)
    assert Vectorized(lambda name: np.ones(len(name))).try_call(names) is None


def test_results_share_memory_with_nothing():
    def fn(x):
        y = x + 1
        return x, y, y, y[:], W[0]

    columns = [ROWS, W, *assert_vectorised(fn, ROWS[:1])]
    for at, column in enumerate(columns):
        assert column.flags.writeable
        assert column.flags.c_contiguous
        assert not any(np.shares_memory(column, other) for other in columns[:at])


def swallows_errors(x):
    try:
        return x * float(x[0])
    except BaseException:
        return x


def matches_a_type(x):
    match x:
        case np.ndarray():
            return x
    return -x


def writes_to_its_input(x):
    x[1:][0] = 0
    return x


def fills_a_shared_array(x):
    total = np.zeros(12)
    total += x
    return total


class Model:
    def __call__(self, x):
        return self.prepare(x) + 1

    def prepare(self, x):
        return x if type(x) is np.ndarray else -x


@pytest.mark.parametrize(
    ("fn", "phrase"),
    [
        (lambda x: x * float(x[0]), "Python number"),
        (lambda x: x * math.sqrt(abs(x[0])), "Python number"),
        (lambda x: x * len(f"{x[0]}"), "Python number or string"),
        (lambda x: x.tolist(), "`.tolist()`"),
        (lambda x: np.unique(x), "`unique`"),
        (lambda x: x.sum(where=x > 0), "an argument"),
        (lambda x: np.roll(x, x.argmax()), "an option of `roll`"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: x[: x.argmax()], "slice"),
        (lambda x: x * 1j, "real numbers"),
        (lambda x: x[:0].mean(), "real numbers"),
        (lambda x: x[:1].std(ddof=1), "degrees of freedom"),
        (lambda x: np.float64(2) ** x[0], "power"),
        (lambda x: np.float32(x), "plain array"),
        (lambda x: (x, len(x)), "type int"),
        (lambda x: [x], "type list"),
        (lambda x: x[0, ...], "no axes"),
        (lambda x: (), "no arrays"),
        (lambda x: x.strides[0] * x, "`.strides`"),
        (lambda x: np.tile(x, 10**4).sum(), "so large"),
        (lambda x: x if isinstance(x, np.ndarray) else -x, "`isinstance`"),
        (lambda x, test=np.isscalar: x * test(x[0]), "`isscalar`"),
        (lambda x: x * ((x[0] > 0) is np.True_), "`is`"),
        (lambda x: x * np.ndarray.__instancecheck__(x), "another result"),
        (lambda x: swallows_errors(x), "`try`"),
        (matches_a_type, "matches on a type"),
        (Model(), "`type`"),
        (writes_to_its_input, "writes to its input"),
        (fills_a_shared_array, "all elements would share"),
    ],
)
def test_what_cannot_be_guaranteed_is_refused_with_a_reason(fn, phrase):
    rows, vectorized = ROWS.copy(), Vectorized(fn)
    assert vectorized.try_call(rows) is None
    assert phrase in vectorized.refusal
    assert_same(rows, ROWS)


@pytest.mark.parametrize("rows", [ROWS.astype(object), ROWS.astype(">f8"), np.ma.array(ROWS)])
def test_unusual_arrays_are_refused(rows):
    assert Vectorized(lambda x: x + 1).try_call(rows) is None


def test_a_hopeless_function_is_tried_once_and_a_branching_one_ever_more_rarely():
    hopeless, branching = [], []
    first = Vectorized(lambda x: hopeless.append(1) or x.item(0))
    second = Vectorized(lambda x: branching.append(1) or (x if x[0] > 0 else -x))
    for _ in range(1000):
        assert first.try_call(ROWS) is None
        assert second.try_call(ROWS) is None
    assert len(hopeless) == 1
    assert len(branching) < 15
    assert "branches" in second.refusal


def test_a_chunk_that_would_warn_is_declined_and_the_next_is_taken():
    vectorized = Vectorized(np.log)
    bad = np.array([1.0, 0.0, 2.0])
    for _ in range(20):
        assert vectorized.try_call(bad) is None
        assert vectorized.try_call(bad + 1) is not None
    assert "divide by zero" in vectorized.refusal
    with np.errstate(divide="ignore"):
        assert vectorized.try_call(bad)[1] == -np.inf


@pytest.mark.parametrize("fn", [lambda x: x * 2, lambda x: np.int8(100) + x, abs])
def test_integer_scalars_overflow_aloud_and_arrays_silently(fn):
    values = np.array([1, -128, 127], np.int8)
    assert Vectorized(fn).try_call(values) is None
    assert_vectorised(fn, values[:, None])
    with np.errstate(over="ignore"):
        assert_vectorised(fn, values)


def test_large_temporaries_are_computed_in_blocks():
    grid, values = np.linspace(0, 1, 10_000), np.linspace(0, 1, 1001)
    tracemalloc.start()
    try:
        assert_vectorised(lambda x: {"total": (x * grid).sum(), "x": x}, values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(values) * grid.nbytes / 5


def test_blocks_that_take_different_branches_must_agree_in_form():
    grid, signs = np.ones(10_000), np.repeat([1.0, -1.0], 26)
    vectorized = Vectorized(lambda x: (x * grid).astype("f8" if x > 0 else "f4"))
    assert vectorized.try_call(signs[:26]) is not None
    assert vectorized.try_call(signs[[0] * 27]) is not None
    assert vectorized.try_call(signs) is None
    assert "form of its result" in vectorized.refusal


def test_threads_share_one():
    vectorized = Vectorized(lambda x: W[x.argmax()] * x.sum())
    chunks = [ROWS[:count] for count in range(1, 38)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(vectorized.try_call, chunks))
    for result in results:
        assert_same(result, results[-1][: len(result)])


@pytest.mark.parametrize("fn", [lambda x: x[0] + x[1], lambda x: x[0] * x[1], lambda x: x.max()])
def test_nans_keep_the_signs_that_single_calls_give_them(fn):
    assert_vectorised(fn, np.random.default_rng(2).choice([np.nan, -np.nan, 1.0], (50, 19)))
