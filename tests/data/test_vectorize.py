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
        lambda x: (x, np.float32(1), W[0]),
        edits_a_temporary,
        checks_its_input,
    ],
)
def test_results_are_those_of_single_calls(fn, layout):
    assert_vectorised(fn, layout(ROWS))
