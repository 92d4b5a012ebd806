"""What each pass rewrites, and what it must leave alone."""

import operator
import threading
import tracemalloc

import numpy as np
import pytest

import aiorun
from aiorun import OptimizerConfig
from aiorun.optimizer import blocks, fused
from benchmarks import programs

pytestmark = pytest.mark.usefixtures("shared_runtime")

EDGES = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-45, 3e38, 49.0, 0.1], np.float32)


async def steps(body, passes, *args):
    """Return the names of the steps that `passes` leave, having checked the result."""
    config = OptimizerConfig(passes=passes, fail_on_error=True)
    graph = (await aiorun.optimize(aiorun.function(body).trace(*args), config)).graph
    with np.errstate(all="ignore"):
        async with aiorun.Runtime(optimizer=OptimizerConfig(passes=())):
            got, expected = await graph(*args), await aiorun.function(body)(*args)
    assert np.asarray(got).dtype == np.asarray(expected).dtype
    assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()
    return " ".join(line.split(" = ")[1].split("(")[0] for line in str(graph).splitlines()[1:-1])


@aiorun.op(pure=True, on="loop")
def pure(x):
    return 1


@aiorun.op(on="loop")
def impure(x):
    return 1


async def test_pruning_drops_only_the_unused_steps_that_cannot_fail():
    def body(x):
        abs(-x), -np.sort(x), pure(x + 1)
        return -x

    assert await steps(body, ["pruning"], EDGES) == "sort negative add pure negative"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda x: np.sin(x * 2) + np.sin(x * 2), "multiply sin add"),
        (lambda x: (x + 0.0) / (x + -0.0), "add add divide"),
        (lambda x: pure(x) + pure(x), "pure add"),
        (lambda x: impure(x) + impure(x), "impure impure add"),
        (lambda x: (-x, (-x).T), "negative negative getattr tuple"),  # they must not share memory
    ],
)
async def test_common_subexpressions(body, left):
    assert await steps(body, ["common_subexpressions"], EDGES) == left


async def test_a_function_merges_equal_calls_of_a_pure_op():
    calls = []
    count = aiorun.op(lambda *args: calls.append(args), pure=True)
    await aiorun.function(lambda text: (count(text, 3), count(text, 3), count(text, 4)))("a")
    assert sorted(calls) == [("a", 3), ("a", 4)]


W = aiorun.lazy(np.diag([1.0, 2.0]))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda x: x @ np.linalg.inv(W * 2).T, "matmul"),
        (lambda x: W * 2, "multiply"),  # each caller gets an array of its own
        (lambda x: x + 1 / W, "divide add"),  # each caller gets the warning
        (lambda x: x + np.tile(W, 10**4).sum(), "tile sum add"),  # too large to keep
    ],
)
async def test_constant_folding(body, left):
    assert await steps(body, ["constant_folding"], np.ones(2)) == left


@pytest.mark.parametrize(
    ("body", "dtype", "left"),
    [
        (lambda x: (1 * x / 1 - 0 + -0.0) * x, "float32", "multiply"),
        (lambda x: np.negative(-np.exp(x)), "float32", "exp"),
        (lambda x: abs(abs(x)), "float32", "absolute"),
        (lambda x: (x + 0) * x, "int32", "multiply"),
        (lambda x: (x + 0) * x, "float32", "add multiply"),
        (lambda x: (x * 1.0) * x, "int32", "multiply multiply"),
        (lambda x: (x * 1) + x, "bool", "multiply add"),
        (lambda x: x * 1, "float32", "multiply"),  # the caller's array is not the result
        (lambda x: x * 0 + (x - x), "float32", "multiply subtract add"),
    ],
)
async def test_arithmetic_is_exact(body, dtype, left):
    x = EDGES if dtype == "float32" else np.arange(3).astype(dtype)
    assert await steps(body, ["arithmetic", "pruning"], x) == left


async def test_a_copy_that_outlasts_a_write_stays():
    def body(x):
        changed = (x + x) * 1
        before = changed * 1
        changed += 1
        return changed - before

    assert await steps(body, ["arithmetic"], np.ones(2)) == "add multiply add_in_place subtract"


@pytest.mark.parametrize("repeats", [1, 200_000])
async def test_special_values_survive_every_pass(repeats, in_blocks):
    def body(x):
        return x * 0, x - x, 1 / (1 / x), (1 - x) + 1e-30, (x + 1e8) - 1e8, x / 3, np.log(1 + x)

    x, function = np.tile(EDGES, repeats), aiorun.function(body)
    with np.errstate(all="ignore"):
        for run in function, function.trace(x):
            for got, expected in zip(await run(x), body(x), strict=True):
                assert got.dtype == expected.dtype and got.tobytes() == expected.tobytes()


async def test_inlining_lets_other_passes_see_through_a_call():
    inner = aiorun.function(lambda x: np.sin(x)).trace(EDGES)
    assert await steps(lambda x: inner(x) + np.sin(x), None, EDGES) == "fused[sin add]"


async def test_implied_dependencies_go():
    graph = aiorun.function(lambda x: (impure(0), impure(np.exp(x + 1)), impure(2))[2]).trace(EDGES)
    assert "after %1 %2\n" in str(graph)
    reduced = (await aiorun.optimize(graph, OptimizerConfig(passes=["dependencies"]))).graph
    assert "impure(%3)  # ordered, after %1\n" in str(reduced)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda x: np.where(x > 0, x.clip(0, 1), -x), "fused[greater clip negative where]"),
        (lambda x: x[1:] * 2 - x[:-1], "fused[getitem multiply getitem subtract]"),
        (lambda x: ((y := x + 1), y * 2), "fused[add multiply] item item tuple"),
        (lambda x: (x + 1, x * 2), "fused[add] fused[multiply] tuple"),
        (lambda x: np.exp(x - x.max()), "max fused[subtract exp]"),
        (lambda x: np.exp(x - x.max(0, keepdims=True)).sum(0), "fused[max subtract exp sum]"),
        (lambda x: operator.iadd(x * 2, 1), "fused[multiply add_in_place]"),
        (lambda x: (pure(1), x * 2)[1] + 1, "pure fused[multiply add]"),
        (lambda x: pure(1) + x * 2, "pure fused[multiply] fused[add]"),  # so that they overlap
    ],
)
async def test_fusion(body, left):
    assert await steps(body, ["fusion"], EDGES) == left


@pytest.fixture
def in_blocks(monkeypatch):
    """Walk in blocks even where there is too little work to repay it."""
    monkeypatch.setattr(fused, "_WORTH_BLOCKS", 0)


def mixed(x, row, column):
    scaled = x * np.exp(row) + np.sqrt(column)
    return scaled, np.where(scaled > 1, scaled**2, column).astype(np.float32), np.exp(row) > 2


@pytest.mark.parametrize(
    "layout", [np.array, np.asfortranarray, lambda x: np.tile(x, 2)[::-1, ::2]]
)
@pytest.mark.parametrize("shape", [(701, 503), (2, 150_001)])
async def test_blocks_give_numpys_bits_and_layout(layout, shape, in_blocks):
    rng = np.random.default_rng(0)
    x = layout(rng.standard_normal(shape, np.float32))
    args = x, rng.standard_normal(shape[1]), rng.integers(0, 9, (shape[0], 1), np.int16)
    for got, expected in zip(await aiorun.function(mixed)(*args), mixed(*args), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.f_contiguous == expected.flags.f_contiguous


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray])
async def test_reductions_among_blocks_give_numpys_results(layout, axis, in_blocks):
    def body(x):
        e = np.exp(x - x.max(axis=axis, keepdims=True))
        e /= (total := e.sum(axis=axis, keepdims=True) + 1)
        return e, total * total.swapaxes(0, 1)[:1, :1], (e**2).argmax(axis)

    x = layout(np.random.default_rng(0).standard_normal((3, 401, 301)))
    for got, expected in zip(await aiorun.function(body)(x), body(x), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


async def test_an_update_is_not_seen_by_the_steps_before_it(in_blocks):
    def body(x, row):
        shift = row * 2
        y = (x - shift) * x
        shift += 1
        return y + shift

    args = np.ones((500, 500)), np.ones(500)
    np.testing.assert_array_equal(await aiorun.function(body)(*args), body(*args))


async def test_an_update_that_would_add_an_axis_is_refused(in_blocks):
    function = aiorun.function(lambda x, y: operator.iadd(x * 2, y))
    with pytest.raises(ValueError, match="non-broadcastable output"):
        await function(np.ones(1 << 17), np.ones((1, 1 << 17)))


async def test_a_fused_step_frees_what_nothing_uses():
    @aiorun.function
    def function(x):
        y = x + 1
        return [y * i for i in range(2, 20)][-1]

    x = np.ones(1 << 15, complex)  # which is never walked in blocks
    await function(x[:1])
    tracemalloc.start()
    try:
        await function(x)
        assert tracemalloc.get_traced_memory()[1] < 5 * x.nbytes
    finally:
        tracemalloc.stop()


async def test_a_softmax_needs_no_array_but_its_result():
    function, x = aiorun.function(programs.softmax), np.ones((2000, 1000))
    await function(x[:1])
    tracemalloc.start()
    try:
        await function(x)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("threads", [1, 2])
async def test_blocks_need_little_but_the_output_and_keep_to_their_threads(threads, monkeypatch):
    seen, run = set(), blocks._Walk.run
    monkeypatch.setattr(blocks._Walk, "run", lambda *a: (seen.add(threading.get_ident()), run(*a)))
    function, x = aiorun.function(lambda x: (x + 1) * (x - 1) / (x * x + 2)), np.ones(4_000_000)
    async with aiorun.Runtime(inter_op_threads=4, intra_op_threads=threads):
        await function(x[:1])
        tracemalloc.start()
        try:
            await function(x)
            assert tracemalloc.get_traced_memory()[1] < 1.1 * x.nbytes
        finally:
            tracemalloc.stop()
    assert 1 <= len(seen) <= threads


async def test_arrays_too_small_for_blocks_share_one_temporary_as_in_numpy():
    def peak_of(result):
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        np.testing.assert_array_equal(result, 5)
        return peak

    body, x = aiorun.function(lambda x: (x * 2 + 1) * 3 - 4), np.ones(100_000)
    await body(x)
    tracemalloc.start()
    try:
        ours = peak_of(await body(x))
        assert ours < peak_of(body.fn(x)) + x.nbytes / 2
    finally:
        tracemalloc.stop()
