"""Recording: what a body may do, what is refused, and the plan cache."""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import gc
import inspect
import itertools
import logging
import math
import operator
import pickle
import random
import statistics
import time
import traceback
import types
import warnings
import weakref

import numpy as np
import pytest

import aiorun
from benchmarks import programs

pytestmark = pytest.mark.usefixtures("shared_runtime")


@aiorun.op(concurrent=True)
async def echo(value):
    return value


def matrix():
    return np.random.default_rng(0).normal(size=(4, 4))


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)
    if isinstance(expected, np.ndarray):
        assert got.flags.writeable == expected.flags.writeable


def unpacks(x):
    u, s, vt = np.linalg.svd(x)
    left, right = np.split(x, 2, axis=1)
    values, counts = np.unique(x.round(), return_counts=True)
    fraction, whole = np.modf(x)
    rows, columns = x[x[:, 0] > 0].shape
    return (u * s) @ vt, left - right, values, counts, fraction, whole, rows * columns


def writes(x):
    y = x * 2
    same, row, before = y, y[0], y + 1
    y += 1
    row *= 3
    y[1:, 1:] -= x[1:, 1:]
    y[y < 0] = 0
    np.multiply(y, 2, out=y)
    np.clip(y, 0, 9, y)
    np.cumsum(x[0], 0, None, y[2])
    np.add.at(y, ([0, 0], [1, 1]), 1)
    np.fill_diagonal(y, 7)
    np.nan_to_num(y, False)
    y[3].sort()
    return same, row, before, y + 1


def updates_a_scalar(x):
    total = earlier = x.sum()
    total += 1
    return total, earlier


def writes_to_one_of_two_equal_arrays(x):
    a, b = np.zeros_like(x), np.zeros_like(x)
    a.T[0] = 1
    return a + 0, b + 0


BODIES = [
    lambda x: (x + 1, 2 - x, x * x, x / 3, x // 0.3, x % 2, abs(x) ** 1.5, 2**x, -x, +x, x @ x),
    lambda x: (x < 0, x >= 0, x == x, x != 0, ~(x > 0) & (x > -1) | (x < 1) ^ True, divmod(x, 2)),
    lambda x: (x.astype(int) << 2, np.ones(4) + x, np.float32(2) * x, x + [1, 2, 3, 4]),  # noqa: RUF005
    lambda x: (x.T, x.real, x.sum(0), x.mean(axis=1, keepdims=True), x.reshape(2, -1), x.tolist()),
    lambda x: (x[0], x[1:, ::-1], x[..., None], x[x > 0], x[[0, 2]], x[x.argmax() % 4 :, 1]),
    lambda x: (np.concatenate([x, x * 2]), np.einsum("ij,jk", x, x), np.fft.rfft(x), np.sort(x)),
    lambda x: (np.add.reduce(x), np.multiply.outer(x, x), np.add(x, 1, dtype=np.float32)),
    lambda x: (len(x), x.shape, x.ndim, (x > 0).dtype, np.shape(x.T @ x[:, :2]), x.sum(0).size),
    lambda x: ([row.max() for row in x * 2], len(x[1:]), sum(np.split(x, 4)), round(x.sum(), 2)),
    lambda x: (np.apply_along_axis(sorted, 0, x), np.frompyfunc(abs, 1, 1)(x), hasattr(x, "json")),
    lambda x: (x, np.broadcast_to(x[0], (2, 4)), x.sum().item(), None, "text"),
    lambda x: (np.diagonal(x), x.diagonal(1)[1:], np.diag(x), np.linalg.diagonal(x), np.diag(x[0])),
    lambda x: (np.broadcast_to(x, (1, 4, 4))[0], np.lib.stride_tricks.sliding_window_view(x, 2, 0)),
    unpacks,
    writes,
    updates_a_scalar,
    writes_to_one_of_two_equal_arrays,
]


@pytest.mark.parametrize("body", BODIES)
async def test_numpy_works_as_it_does_outside(body):
    function, x = aiorun.function(body), matrix()
    for run in function, function, function.trace(x):
        assert_same(await run(x), body(matrix()))
    assert_same(x, matrix())


@pytest.mark.parametrize("size", [256, 400_000])
async def test_real_programs_match_numpy(size):
    for program, args in programs.with_inputs(size):
        assert_same(await aiorun.function(program)(*args), program(*args))


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: np.ndarray
    name: str


Pair = collections.namedtuple("Pair", "left right")


async def test_nested_arguments_and_results():
    @aiorun.function
    def body(layers, *, extra):
        first, second = layers
        assert isinstance(first.weights, aiorun.Value) and first.name == "a"
        doubled = Layer(first.weights * 2, first.name)
        return {"layer": doubled, "pair": Pair(second["w"] + extra[0], [echo({"k": -extra[0]})])}

    x = np.arange(3.0)
    result = await body([Layer(x, "a"), {"w": x}], extra=(x + 1,))
    assert result["layer"].name == "a"
    assert_same(result["layer"].weights, x * 2)
    assert_same(result["pair"].left, 2 * x + 1)
    assert_same(result["pair"].right[0]["k"], -x - 1)


async def test_methods_share_plans_and_keep_their_own_state():
    @dataclasses.dataclass
    class Model:
        weights: np.ndarray
        calls: int = 0

        @aiorun.op(pure=True, on="loop")
        def bias(self):
            return self.calls

        @aiorun.function
        def predict(self, x):
            self.calls += 1
            return x @ self.weights + self.bias()

    one, two = Model(np.eye(2)), Model(2 * np.eye(2))
    assert (await one.predict(np.ones(2))).tolist() == [2, 2]
    assert (await two.predict(np.ones(2))).tolist() == [3, 3]
    assert Model.predict.cache_info()[:2] == (1, 1)
    assert list(inspect.signature(one.predict).parameters) == ["x"]


async def test_an_ops_result_has_items_attributes_and_methods():
    @aiorun.function
    def body(reply, text):
        reply = echo(reply)
        a, b = reply.json()["pair"]
        names = echo(text).upper().split()
        names.append("C")
        return a + b, reply.mean, reply.size, names[-1], "<" + names[0]

    reply = types.SimpleNamespace(json=lambda: {"pair": (1, 2)}, mean=0.5, size=7)
    assert await body(reply, "a b") == (3, 0.5, 7, "C", "<A")


async def test_unpacking_the_wrong_number_raises_pythons_error():
    @aiorun.function
    def body(items):
        a, _ = echo(items)
        return a

    with pytest.raises(ValueError, match="too many values"):
        await body(itertools.count())
    with pytest.raises(ValueError, match="expected 2, got 1"):
        await body([1])


async def test_the_body_runs_on_every_call():
    state = types.SimpleNamespace(calls=0, scale=np.ones(2), logged=[])
    log = aiorun.op(state.logged.append)
    ours, theirs = random.Random(1), random.Random(1)

    @aiorun.function
    def body(x):
        state.calls += 1
        log(state.calls)
        return x * state.scale + ours.random()

    for _ in range(3):
        assert_same(await body(np.ones(2)), state.scale + theirs.random())
        state.scale += 1
    assert state.logged == [1, 2, 3]


async def test_lazy_records_work_on_captured_values():
    table, names = matrix(), {1: "one"}
    shared = aiorun.lazy(table)

    @aiorun.function
    def body(ids):
        assert isinstance(aiorun.lazy(table) @ table, aiorun.Value)
        return shared[ids], aiorun.lazy(names)[echo(1)]

    assert_same(await body(np.array([2, 0])), (table[[2, 0]], "one"))
    with pytest.raises(aiorun.FailedPreconditionError, match="only inside"):
        shared + 1


async def test_a_function_called_from_a_body_joins_its_graph():
    inner = aiorun.function(lambda pair: pair[0] @ pair[1])
    outer = aiorun.function(lambda x: inner((x, np.eye(4))) + 1)
    assert_same(await outer(matrix()), matrix() + 1)
    assert inner.cache_info().misses == 0


CAPTURED = np.zeros((4, 4))


def adds_in_place(x):
    x += 1


def assigns(x):
    x[0] = 1


def accumulates(x):
    total = np.zeros((4, 4))
    total += x


def swallows_the_refusal(x):
    with contextlib.suppress(TypeError):
        float(x)


def numpy_in_with(x):
    with warnings.catch_warnings(action="ignore"):
        return np.log(x)


def op_in_try(x):
    try:
        return echo(x)
    except Exception:
        return None


def op_in_with(x):
    with contextlib.nullcontext():
        return [echo(row) for row in (1, 2)]


def op_in_finally(x):
    try:
        return (lambda: echo(x))()
    finally:
        pass


def numpy_in_try(x):
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        return x


def falls_back(x):
    found = echo(None)
    if found is None:
        found = x
    return found


def skips_the_missing(x):
    for key in "ab":
        if (found := echo({}).get(key)) is not None:
            return found


def reports_a_miss(x):
    found = echo({})["key"].catch(KeyError, None)
    return x + 1, found is None


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (lambda x: 1 if x.sum() else 0, "np.where"),
        (lambda x: float(x[0, 0]), "item"),
        (lambda x: math.sqrt(x[0, 0]), "math"),
        (lambda x: str(x), "in an op"),
        (lambda x: f"{x}", "in an op"),
        (lambda x: f"{x!r}", "in an op"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: CAPTURED[x.argmax()], "aiorun.lazy"),
        (lambda x: {1: 2}[echo(1)], "aiorun.lazy"),
        (lambda x: len(echo(x)), "shape"),
        (lambda x: [*x[x > 0]], "length"),
        (lambda x: np.exp(x, out=x), "borrowed"),
        (lambda x: np.dot(x, x, CAPTURED), "borrowed"),
        (lambda x: np.copyto(CAPTURED, x), "borrowed"),
        (lambda x: x.sort(), "borrowed"),
        (adds_in_place, "borrowed"),
        (assigns, "borrowed"),
        (accumulates, "borrowed"),
        (swallows_the_refusal, "item"),
        (numpy_in_with, "inside `with`"),
        (lambda x: np.r_[x, x], "np.stack"),
        (lambda x: np.ma.masked_less(x, 0), "np.asarray"),
        (lambda x: operator.setitem(x + 1, 0, x[1]), "item by item"),
        (op_in_try, "catch"),
        (op_in_with, "catch"),
        (op_in_finally, "catch"),
        (numpy_in_try, "catch"),
        (lambda x: 0 if echo(None) is None else 1, "`is`"),
        (lambda x: echo(True) is True, "`is`"),
        (falls_back, "`is`"),
        (skips_the_missing, "`is`"),
        (reports_a_miss, "`is`"),
        (lambda x: statistics.median([echo(1), echo(2)]), "sorted"),
    ],
)
async def test_refusals_name_the_line_and_the_cure(body, cure):
    x = matrix()
    with pytest.raises(TypeError, match=cure) as caught:
        await aiorun.function(body)(x)
    file, line, _ = str(caught.value).split(":", 2)
    assert file == __file__ and 0 <= int(line) - body.__code__.co_firstlineno <= 2
    assert_same(x, matrix())
    assert not CAPTURED.any() and CAPTURED.flags.writeable


async def test_is_none_may_ask_whether_a_variable_was_given_a_value():
    @aiorun.function
    def body(x, scale=None, skip=False):
        if scale is None:
            scale = echo(2)
        best, seen = None, {}
        for key in (1, 3, 1):
            found = seen.get(key)
            if found is None:
                found = seen[key] = echo(key)
            best = found if best is None else np.maximum(best, found)
        extra = None if skip else echo(10)
        if not skip:  # noqa: SIM108 (two assignments)
            other = echo(100)
        else:
            other = None
        return x * scale + best + (0 if extra is None else extra) + (0 if other is None else other)

    assert await body(np.ones(1)) == 115
    assert await body(np.ones(1), np.ones(1), skip=True) == 4


async def test_ops_are_allowed_in_comprehensions_generators_and_after_a_try():
    @aiorun.function
    def body():
        try:
            int("x")
        except ValueError:
            first = echo(1)
        return first + sum(echo(i) for i in range(3)) + sum([echo(i) for i in range(3)])

    with contextlib.nullcontext():
        assert await body() == 7


def test_what_cannot_be_a_body_is_refused():
    async def coroutine(): ...

    def generator():
        yield

    for body, cure in (coroutine, "drop each `await`"), (generator, "list"), (echo, "already"):
        with pytest.raises(TypeError, match=cure):
            aiorun.function(body)


@pytest.mark.parametrize("use", [lambda table: table, lambda table: table[0], lambda t: [t, t]])
async def test_changing_a_captured_array_after_using_it_is_refused_at_that_line(use):
    table = np.zeros((2, 2))

    @aiorun.function
    def body(x):
        y = x + use(table)
        table[0, 0] = 5
        return y

    with pytest.raises(ValueError, match="read-only") as caught:
        await body(np.ones(2))
    assert traceback.extract_tb(caught.tb)[-1].line == "table[0, 0] = 5"
    assert "borrows" in caught.value.__notes__[0]
    assert table.flags.writeable


async def test_no_write_reaches_an_argument_through_a_view_or_an_op():
    scribble = aiorun.op(lambda x: x.fill(0))
    for body in lambda x: x.T.fill(0), lambda x: scribble(x), lambda x: np.add.at(x[0], [0], 1):
        x = matrix()
        with pytest.raises(ValueError, match="read-only"):
            await aiorun.function(body)(x)
        assert_same(x, matrix())


async def test_an_array_is_borrowed_until_its_last_call_returns():
    gates = [asyncio.Event() for _ in range(3)]
    body = aiorun.function(lambda x, gate: (aiorun.op(gate.wait)(), x + 1))
    base = np.zeros(4)
    view = base[:2]
    calls = [
        asyncio.create_task(body(*pair)) for pair in zip((view, base, base), gates, strict=True)
    ]
    await asyncio.sleep(0)
    assert not view.flags.writeable
    for gate, call in zip(gates, calls, strict=True):
        assert not base.flags.writeable
        gate.set()
        await call
        assert view.flags.writeable
    assert base.flags.writeable


class ForeignMemory:
    """Lends its memory as a torch tensor does, with no buffer that NumPy can check for writing."""

    def __init__(self):
        self.memory = np.zeros(4)
        self.__array_interface__ = self.memory.__array_interface__


async def test_an_array_on_another_librarys_memory_is_guarded_and_stays_writable():
    x, captured = np.asarray(ForeignMemory()), np.asarray(ForeignMemory())
    body = aiorun.function(lambda x: (x + captured, x, x[1:]))
    for call in body, body.trace(x):
        results = await call(x)
        assert all(array.flags.writeable for array in (x, captured, *results))
    with pytest.raises(ValueError, match="read-only"):
        await aiorun.function(lambda x: x[1:].fill(1))(x)
    assert x.flags.writeable and not x.any()


async def test_a_returned_view_is_writable_unless_its_owner_said_otherwise():
    x = np.zeros(4)
    view = x[:2]
    view.flags.writeable = False
    body = aiorun.function(lambda x, view: (x + CAPTURED, CAPTURED[0], view))
    assert (await body(x, view))[1].flags.writeable
    assert not view.flags.writeable


@pytest.mark.parametrize("fails", [False, True])
async def test_a_view_that_an_op_was_handed_is_writable_once_the_call_ends(fails):
    kept = []

    @aiorun.op(concurrent=True)
    async def keep(views):
        assert not any(view.flags.writeable for view in views)
        kept.extend(views)

    @aiorun.function
    def body(x):
        left, right = np.split(x, 2)
        keep([x[1:], x.T[0], left, np.diagonal(x)])
        keep([right])
        return reject(x) if fails else None

    for call in body, body, body.trace(matrix()):
        with pytest.raises(ValueError) if fails else contextlib.nullcontext():
            await call(matrix())
        assert [view.flags.writeable for view in kept] == [True, True, True, False, True]
        kept.clear()


@pytest.mark.filterwarnings("ignore:you are shuffling")
async def test_a_shuffle_is_refused_rather_than_left_to_repeat_rows():
    with pytest.raises(TypeError, match="permutation"):
        await aiorun.function(lambda x: np.random.default_rng(0).shuffle(x.copy()))(matrix())


async def test_questions_about_a_computed_array_get_numpys_answers():
    def body(x):
        y = x + 1
        return (
            hasattr(y, "toarray"),
            hasattr(y, "T"),
            y.std(0, ddof=3).shape,
            copy.copy(y.T).strides,
        )

    with warnings.catch_warnings(action="error"):
        assert await aiorun.function(body)(matrix()) == body(matrix())


async def test_ops_share_a_list_of_values_that_the_body_made():
    append, count = aiorun.op(list.append), aiorun.op(len)

    @aiorun.function
    def body():
        items = [echo(1)]
        append(items, 2)
        return count(items), items

    assert await body() == (2, [1, 2])


async def test_a_method_that_shares_its_name_with_an_arrays_keeps_its_effect():
    class Tickets:
        def __init__(self):
            self.numbers = itertools.count()

        def take(self):
            return next(self.numbers)

    @aiorun.function
    def body(queue):
        tickets, array = echo(Tickets()), echo(np.arange(4) + aiorun.lazy(0))
        square = array.reshape(2, 2)
        tickets.take()
        array.put(0, 9)
        echo(queue).put("job")
        return tickets.take() + tickets.take(), square.sum(), array.take([0, 1]).tolist()

    queue = asyncio.Queue()
    assert await body(queue) == (3, 15, [9, 1])
    assert queue.get_nowait() == "job"


@aiorun.op(concurrent=True)
async def reject(value):
    raise ValueError


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x + np.ones(3),
        lambda x: (echo(x), reject(x)),
        lambda x: reject(x).catch(ValueError, 0),
        lambda x: float(x),
        lambda x: (x + 1, 1 / 0),
    ],
)
async def test_a_failure_leaves_no_cycle_that_holds_the_arguments(body):
    x = np.ones(4)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(ValueError, TypeError, ZeroDivisionError):
            await aiorun.function(body)(x)
        del x
        await asyncio.sleep(0)
        assert alive() is None
    finally:
        gc.enable()


async def test_an_op_sees_a_list_as_it_was_at_that_line():
    join = aiorun.op(" ".join)

    @aiorun.function
    def body():
        words, results = [], []
        for word in "abc":
            words.append(word)
            results.append(join(words))
        return results

    assert await body() == ["a", "a b", "a b c"]


async def test_a_read_of_a_container_follows_an_ops_change_to_it():
    seen, append, count = [], aiorun.op(list.append), aiorun.op(len, pure=True, on="loop")
    body = aiorun.function(
        lambda: (count(seen), append(seen, 7), count(seen), aiorun.lazy(seen)[0])
    )
    assert await body() == (0, None, 1, 7)


async def test_a_coroutine_that_is_not_an_op_is_refused():
    with pytest.raises(TypeError, match=r"@aiorun\.op"):
        await aiorun.function(lambda: asyncio.sleep(0))()


async def test_an_op_changes_the_callers_own_container():
    store = aiorun.op(lambda cache, x: cache.update(new=x))
    cache = {"old": np.ones(1)}
    await aiorun.function(lambda cache: store(cache, cache["old"] + 1))(cache)
    assert cache["new"] == 2


async def test_a_change_that_the_caller_would_miss_is_refused():
    with pytest.raises(TypeError, match="changed a container"):
        await aiorun.function(lambda state: state.update(w=state["w"] + 1))({"w": np.ones(1)})


async def test_values_cannot_leave_their_call():
    kept = []
    await aiorun.function(lambda x: kept.append(x + 1))(matrix())
    with pytest.raises(aiorun.FailedPreconditionError, match="has ended"):
        kept[0] * 2
    with pytest.raises(aiorun.FailedPreconditionError, match="has ended"):
        await aiorun.function(lambda x: x + kept[0])(matrix())
    for hide in lambda x: types.SimpleNamespace(y=x), lambda x: (row for row in [x]):
        with pytest.raises(TypeError, match="nothing would be computed"):
            await aiorun.function(hide)(matrix())


async def test_ops_before_an_error_in_the_body_still_run():
    done = []
    note = aiorun.op(done.append)
    with pytest.raises(ZeroDivisionError):
        await aiorun.function(lambda: (note(1), 1 / 0, note(2)))()
    assert done == [1]


async def test_a_file_is_written_although_nothing_uses_the_result(tmp_path):
    @aiorun.function
    def body(x):
        np.save(tmp_path / "a.npy", x + 1)
        x.tofile(tmp_path / "b")

    await body(matrix())
    assert_same(np.load(tmp_path / "a.npy"), matrix() + 1)
    assert (tmp_path / "b").read_bytes() == matrix().tobytes()


def divides(x):
    with np.errstate(divide="ignore"):
        quiet = 1 / x
    loud = np.log(x)
    return quiet + 1 + abs(loud)


@pytest.mark.parametrize("size", [4, 1_000_000])
async def test_warnings_and_errstate_are_numpys(size):
    x, function = np.zeros(size), aiorun.function(divides)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(await function(x), divides(x))
    ours, numpys = [(str(w.message), w.filename, w.lineno) for w in caught]
    assert ours == numpys
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="in log"):
        await function(x)
    with np.errstate(all="ignore"):
        await function(x)


async def test_an_error_shows_the_line_that_recorded_the_step():
    @aiorun.function
    def body(x):
        y = np.tanh(x) + 1
        return y + np.ones(3)

    with pytest.raises(ValueError, match="broadcast") as caught:
        await body(matrix())
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.name, frame.line) == ("body", "return y + np.ones(3)")
    assert caught.value.__notes__ == [f"in add, recorded at {__file__}:{frame.lineno}"]


async def test_shapes_and_scalars_share_one_plan():
    function = aiorun.function(lambda x, n: x[:n] * n + 1)
    for n in range(2000):
        assert (await function(np.ones(n + 1), n)).tolist() == [n + 1] * n
    assert function.cache_info()[:3] == (1999, 1, 1)


async def test_the_cache_is_bounded_and_goes_with_its_function():
    function = aiorun.function(lambda arrays: np.stack([*arrays]).sum())
    for count in range(1, 80):
        assert await function([np.ones(1)] * count) == count
        await function([np.ones(1)])
    info = function.cache_info()
    assert info.size == info.max_size < info.misses == 79  # the plan in use was never dropped
    plan = weakref.ref(next(iter(function._plans.planners.values())).plan)
    del function
    gc.collect()
    assert plan() is None


async def test_a_call_keeps_no_argument_alive():
    function = aiorun.function(lambda pair: echo(pair[0] * 2) @ pair[1])
    gc.disable()
    try:
        for _ in range(2):
            x = matrix()
            alive = weakref.ref(x)
            await function((x, x))
            del x
            assert alive() is None
    finally:
        gc.enable()


async def test_a_slow_body_is_reported_once(caplog):
    function = aiorun.function(lambda: time.sleep(0.06))
    with caplog.at_level(logging.WARNING):
        await function()
        await function()
    [record] = caplog.records
    assert "aiorun.lazy" in record.getMessage()


async def test_a_function_that_has_run_can_be_pickled():
    function = aiorun.function(divides)
    await function(np.ones(2))
    assert_same(await pickle.loads(pickle.dumps(function))(np.ones(2)), divides(np.ones(2)))
