"""`is`, `isinstance`, `type` and `match` on a `Value` give plain code's answer, or are refused."""

import collections.abc
import dataclasses
import enum
import functools
import gc
import linecache
import numbers
import weakref

import numpy as np
import pytest

import aiorun

pytestmark = pytest.mark.usefixtures("shared_runtime")


@aiorun.op(concurrent=True)
async def echo(value):
    return value


@aiorun.op(concurrent=True)
async def reject(value):
    raise KeyError(value)


def plain(value):
    return value


def or_default(value, default="default"):
    return default if value is None else value  # asks


def passes_on(*args, **kwargs):
    return or_default(*args, **kwargs)


def second(unused, value):
    return value is None  # asks


def fetches(get, value):
    return get(value)


def collects(get, value, results):
    results.append(get(value))


def yields(get, value):
    yield get(value)


def applies(helper, value):
    return helper(value)


class Cleaner:
    def clean(self, value):
        return value is None  # asks

    def __call__(self, value):
        return value is None  # asks

    @staticmethod
    def is_missing(value):
        return value is None  # asks

    def has_none(self):
        return self.kept is None  # asks


@dataclasses.dataclass
class Reply:
    content: object


class Status(enum.Enum):
    OK = 1


@functools.singledispatch
def describe(value):
    return "other"


describe.register(str, lambda value: "text")
CLEANER, MISSING = Cleaner(), object()
NESTED = aiorun.function(or_default)


def through_an_alias(get, value):
    found = get(value)
    alias = found
    return alias is None  # asks


def after_a_default(get, value):
    found = None
    for _ in range(2):
        missing = found is None  # asks
        found = get(value)
    return missing


def appended(get, value):
    results = []
    same = results
    for _ in range(2):
        same.append(get(value))
    return [at for at, result in enumerate(results) if result is not None]  # asks


def stored_by_key(get, value):
    found = {}
    found["a"] = get(value)
    return {key: 1 for key, item in found.items() if item is None}  # asks


def grouped(get, value):
    groups = collections.defaultdict(list)
    groups["a"].append(get(value))
    return groups["a"][0] is None  # asks


def filled_by_a_helper(get, value):
    results = []
    collects(get, value, results)
    return results.pop() is None  # asks


def in_a_closure(get, value):
    def is_missing():
        return found is None  # asks

    found = get(value)
    return is_missing()


def in_an_attribute(get, value):
    cleaner = Cleaner()
    cleaner.kept = get(value)
    return cleaner.has_none()


def unpacked(get, value):
    first, _ = get((value, 1))
    return second(0, first)


def in_a_handler(get, value):
    for found in [get(value)]:
        try:
            int("x")
        except ValueError:
            return found is None  # asks


def matches_none(get, value):
    match [get(value)][0]:
        case None:  # asks
            return 1


@pytest.mark.parametrize(
    "body",
    [
        lambda get, value: or_default(get(value)),
        lambda get, value: or_default(default=1, value=get(value)),
        lambda get, value: passes_on(get(value)),
        lambda get, value: or_default(get({"a": value})["a"]),
        lambda get, value: or_default(get({"a": value}).get("a")),
        lambda get, value: or_default(get(Reply(value)).content),
        lambda get, value: or_default(fetches(get, value)),
        lambda get, value: applies(or_default, get(value)),
        lambda get, value: CLEANER.clean(get(value)),
        lambda get, value: CLEANER(get(value)),
        lambda get, value: Cleaner.is_missing(get(value)),
        lambda get, value: list(map(or_default, [get(value)])),
        lambda get, value: [or_default(item) for item in yields(get, value)],
        lambda get, value: [or_default(item) for item in list(map(get, [value]))],
        lambda get, value: list(filter(lambda item: item is None, [get(value)])),  # asks
        lambda get, value: any(item is None for item in [get(value) for _ in "ab"]),  # asks
        lambda get, value: {"a": get(value)}["a"] is None,  # asks
        lambda get, value: Reply(get(value)).content is None,  # asks
        lambda get, value: or_default(get(value) if get else 0),
        through_an_alias,
        after_a_default,
        appended,
        stored_by_key,
        grouped,
        filled_by_a_helper,
        in_a_closure,
        in_an_attribute,
        unpacked,
        in_a_handler,
        matches_none,
    ],
)
async def test_a_none_is_refused_wherever_it_is_tested_and_anything_else_passes(body):
    function = aiorun.function(body)
    assert await function(echo, "text") == body(plain, "text")
    await assert_refused(function(echo, None))


async def assert_refused(call):
    with pytest.raises(TypeError, match="Test it in an op") as caught:
        await call
    file, line, _ = str(caught.value).split(":", 2)
    assert file == __file__
    assert "# asks" in linecache.getline(file, int(line))


def matches(value):
    match value:
        case str():  # asks
            return "text"
        case bytes():
            return "bytes"


def matches_a_dict(value):
    match value:
        case {"a": _}:  # asks
            return "mapping"


def matches_a_pair(value):
    match value:
        case [_, _]:  # asks
            return "pair"


@pytest.mark.parametrize(
    ("question", "results"),
    [
        (lambda value: value is True, [True]),  # asks
        (lambda value: False is not value, [False]),  # asks
        (lambda value: value is Status.OK, [Status.OK]),  # asks
        (lambda value: value is MISSING, [MISSING]),  # asks
        (lambda value: isinstance(value, str), ["text"]),  # asks
        (lambda value: isinstance(value, int | str), ["text"]),  # asks
        (lambda value: isinstance(value, collections.abc.Mapping), [{}]),  # asks
        (lambda value: isinstance(value, numbers.Real), [1.0]),  # asks
        (lambda value, kind=str: isinstance(value, kind), ["text"]),  # asks
        (lambda value: value.__class__ is str, ["text"]),  # asks
        (lambda value: type(value) is str, ["text"]),  # asks
        (lambda value: type(value) in (int, float), [1]),  # asks
        (lambda value: describe(value), ["text"]),  # asks
        (lambda value: np.isscalar(value), [1.0]),  # asks
        (matches, ["text"]),
        (matches_a_dict, [{"a": 1}]),
    ],
)
async def test_other_tests_are_answered_no_and_refused_if_that_was_wrong(question, results):
    function, x = aiorun.function(lambda value: question(echo(value))), np.ones(2)
    for _ in range(10):  # by then Python has specialized the calls
        assert await function(x) == question(x)
    graph = function.trace(aiorun.lazy(0))
    for result in results:
        await assert_refused(function(result))
        await assert_refused(graph(result))


async def test_results_of_numpy_graphs_and_catch_are_checked_too():
    graph = aiorun.function(lambda value: echo(value)).trace(aiorun.lazy(0))
    for body in (
        lambda x: [np.array_equal(x, x)][0] is True,  # asks
        lambda x: or_default(graph(None)),
        lambda x: NESTED(echo(None)),
        lambda x: or_default(reject(x).catch(KeyError, None)),
        lambda x: (or_default(echo(None)) + x).catch(Exception, 0),
    ):
        await assert_refused(aiorun.function(body)(np.ones(2)))


def doubled(tree):
    if isinstance(tree, list | tuple):
        return type(tree)(map(doubled, tree))
    if isinstance(tree, (collections.abc.Mapping, set)):
        raise NotImplementedError
    match tree:
        case Reply():
            raise NotImplementedError
    return tree * 2


@pytest.mark.parametrize("result", [1.5, "text", np.ones(2)])
async def test_isinstance_passes_any_result_that_gives_an_arrays_answer(result):
    function = aiorun.function(lambda: doubled([echo(result), (echo(result),)]))
    np.testing.assert_equal(await function(), doubled([result, (result,)]))


async def test_a_sequence_pattern_is_never_passed_over():
    await assert_refused(aiorun.function(lambda: matches_a_pair(echo((1, 2))))())
    await assert_refused(aiorun.function(lambda x: matches_a_pair(np.split(x, 2)))(np.ones(2)))
    assert await aiorun.function(lambda: matches_a_pair(echo("ab")))() is None


async def test_an_isinstance_that_would_raise_is_answered_yes_and_refused_if_that_was_wrong():
    @aiorun.function
    def body(value):
        reply = echo(value)
        if not isinstance(reply, dict):  # asks
            raise ValueError(reply)
        return masked(reply["x"])

    assert await body({"x": np.ones(1)}) == 1
    await assert_refused(body("text"))


async def test_an_ops_array_is_refused_if_the_body_took_it_for_something_else():
    function = aiorun.function(lambda x: isinstance(echo(x), int | np.ndarray))  # asks
    await assert_refused(function(np.ones(1)))


async def test_no_effect_of_the_wrong_branch_happens():
    done = []
    note = aiorun.op(done.append)

    @aiorun.function
    def body():
        note("before")
        note("missing" if second(0, echo(None)) else "found")

    await assert_refused(body())
    assert done == ["before"]


def masked(x, mask=None):
    if not isinstance(x, np.ndarray):
        raise TypeError(f"expected an array, not {type(x)}")
    return x if mask is None else x * mask


def asks_of_a_step(x):
    mask = x > 0
    chosen = x[mask]
    return x * mask if mask is not None and chosen is not None else x


def classes(x):
    values = x, x + 1, x.sum(), x[0], np.sort(x), x[x > 0], x.reshape(1, 2).T, np.split(x, 2)
    kinds = np.ndarray, float, np.generic, list, numbers.Number, collections.abc.Sequence
    return [[isinstance(value, kind) for kind in kinds] for value in values], np.isscalar(x.sum())


@pytest.mark.parametrize(
    "body",
    [
        lambda x: masked(x),
        lambda x: masked(x + 1, x > 0),
        lambda x: masked(np.sort(x), mask=x.max()),
        lambda x: (matches(x), describe(x), matches_a_dict(x + 1), type(x + 1) is list),
        asks_of_a_step,
        classes,
    ],
)
async def test_arrays_get_plain_answers(body):
    x, function = np.array([1.0, -1.0]), aiorun.function(body)
    for run in function, function.trace(x):
        np.testing.assert_equal(await run(x), body(x))


async def test_a_none_that_is_not_tested_is_not_refused():
    present = aiorun.op(lambda results: [result for result in results if result is not None])

    class Model:
        mask = None

        @aiorun.function
        def run(self, x, options=None):
            echo(None)
            self.last = echo(None)
            results = or_default([echo(None), echo(1)])
            kept = or_default(present(results))
            flag = or_default(echo(True))
            y = masked(masked(x, self.mask), echo(x))
            return results, kept, flag, y.sum(), second(echo(None), options), self.last

    assert await Model().run(np.ones(2)) == ([None, 1], [1], True, 2, True, None)


async def test_what_numpy_and_libraries_ask_of_a_result_is_not_refused():
    captured = np.ones(1)

    @aiorun.function
    def body():
        items = echo([2.0])
        assert not dataclasses.is_dataclass(items) and isinstance(items, aiorun.Value)
        return np.concatenate([captured, items, aiorun.lazy(captured)]).tolist()

    assert await body() == [1, 2, 1]
    assert await aiorun.function(lambda: isinstance(aiorun.lazy("text"), str))()


async def test_a_check_does_not_stop_a_catch():
    body = aiorun.function(lambda x: masked(reject(x), reject(x)).catch(KeyError, "caught"))
    assert await body(np.ones(1)) == "caught"


async def test_looking_for_helpers_runs_nothing_and_keeps_nothing_alive():
    class Touchy:
        def __getattribute__(self, name):
            if name != "__class__":
                raise AssertionError(name)
            return Touchy

    def body(x, holder):
        return or_default(echo(x)) if holder else (holder.touchy.clean, unset)

    function, x = aiorun.function(body), np.ones(1)
    holder = Cleaner()
    holder.touchy = Touchy()
    alive = weakref.ref(holder)
    gc.disable()
    try:
        assert await function(x, holder) == 1
        del holder
        assert alive() is None
    finally:
        gc.enable()
    unset = None  # its cell was empty during the call
