"""Bodies that test something other than a result give what plain code gives."""

import collections.abc
import dataclasses
import enum
import functools
import logging
import types

import numpy as np
import pytest

import aiorun

pytestmark = pytest.mark.usefixtures("shared_runtime")

logger = logging.getLogger(__name__)
MISSING = object()


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Job:
    receipt: object = None
    mask: object = None


class Proxy:
    """Loads on first use, as lazy settings do."""

    __class__ = property(lambda self: 1 / 0)

    def __getattr__(self, name):
        return {"scale": 2, "keep": plain}[name]

    def __eq__(self, other):
        raise AssertionError


SETTINGS = Proxy()


@aiorun.op(concurrent=True)
async def echo(value):
    return value


def plain(value):
    return value


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        logger.debug("calling %s", fn.__name__)
        return fn(*args, **kwargs)

    return wrapper


@logged
def masked(x, receipt, mask=None):
    return (x if mask is None else x * mask), receipt


def to_json(value):
    return value.tolist() if isinstance(value, np.ndarray) else value


def unless_missing(value):
    return 0 if value is MISSING else value


def as_list(value):
    return value if type(value) is list else [value]


def fills_a_default(get, x, user=None):
    if user is None:
        user = get(None)
    return user


def fills_a_default_after_try(get, x, user=None):
    try:
        int("x")
    except ValueError:
        logger.debug("no number")
    finally:
        logger.debug("done")
    if user is None:
        user = get(None)
    return user


def asks_in_the_other_branch(get, x, user=None, refresh=True):
    if refresh:
        user = get(None)
    elif user is None:
        user = "guest"
    return user


def unpacks_a_result(get, x):
    value, error = get((None, "not found"))
    return value, error is None


def reuses_a_name(get, x):
    result = get(None)
    result = Job().mask
    return result is None


def reuses_a_loop_variable(get, x):
    found = []
    for key in ["a", None]:
        if key is not None:
            key = get(None)
        found.append(key)
    return found


def fills_fields(get, x):
    rows = [{"user": None}, {"user": "ann"}]
    for row in rows:
        if row.get("user") is None:
            row["user"] = get(None)
    return rows


def keeps_a_result_beside_an_option(get, x):
    job, context = Job(get(None)), {"receipt": get(None), "mask": None}
    space = types.SimpleNamespace(receipt=get(None), mask=None)
    return job.mask is None, context["mask"] is None, space.mask is None


def stores_under_a_common_name(get, x):
    mine, other = Job(), Job()
    mine.receipt = get(None)
    return other.receipt is None, mine


def returns_a_pair(get, x):
    def load():
        return get(None), None

    receipt, error = load()
    return receipt, error is None


def shares_a_helper(get, x, mask=None):
    return plain(get(None)), plain(mask) is None


def zips(get, x):
    receipts = [get(None) for _ in "ab"]
    return [r for r, mask in zip(receipts, [None, 1], strict=True) if mask is not None]


def yields_pairs(get, x):
    def pairs():
        yield "a", get(None)
        yield None, get(True)

    return {name: result for name, result in pairs() if name is not None}


def logs_a_type(get, x):
    reply = get({"a": 1})
    logger.debug("got %s: %s", type(reply).__name__, reply)
    return reply


def asks_for_local_classes(get, x, kinds=(list, tuple)):
    from fractions import Fraction

    return isinstance(get(1), Fraction), isinstance(get(1), kinds)


def uses_an_array_that_it_checked(get, x):
    rows = [to_json(each) for each in (x, x[x > 1], np.concatenate([x, x]), get(x) @ np.eye(2))]
    return rows, np.polyval([1, 2], x) + np.average(x, weights=x), np.isscalar(x)


@pytest.mark.parametrize(
    "body",
    [
        fills_a_default,
        fills_a_default_after_try,
        asks_in_the_other_branch,
        unpacks_a_result,
        reuses_a_name,
        reuses_a_loop_variable,
        fills_fields,
        keeps_a_result_beside_an_option,
        stores_under_a_common_name,
        returns_a_pair,
        shares_a_helper,
        zips,
        yields_pairs,
        logs_a_type,
        asks_for_local_classes,
        uses_an_array_that_it_checked,
        lambda get, x: masked(x, get(None)),
        lambda get, x: masked(x, receipt=get(None), mask=x > 1),
        lambda get, x: [unless_missing(get(each)) for each in (None, True, Mode.FAST)],
        lambda get, x: [get(Mode.FAST)][0] is Mode.EXACT,
        lambda get, x: isinstance(get(x), (np.ndarray, aiorun.Value)),
        lambda get, x: get(1.5).__class__.__name__ != "",
        lambda get, x: as_list(get(1.5)),
        lambda get, x: [to_json(get("text")), to_json(get({"a": 1})["a"]), to_json(get(1) + 1)],
        lambda get, x: [to_json(x.sum()), to_json(np.linalg.norm(x)), to_json(x[x > 0].mean())],
        lambda get, x: isinstance(get("text"), collections.abc.Hashable),
        lambda get, x: isinstance(get("text"), (int, type(None))),
        lambda get, x: (SETTINGS.keep(get(None)), x * SETTINGS.scale),
    ],
)
async def test_a_body_gives_what_plain_code_gives(body):
    x, function = np.array([1.0, 2.0]), aiorun.function(body)
    for _ in range(2):
        np.testing.assert_equal(await function(echo, x), body(plain, x))


async def test_a_method_is_not_refused_for_a_test_in_one_that_it_overrides():
    class Strict:
        def clean(self, value):
            return "" if value is None else value

        @aiorun.function
        def run(self, value):
            return self.clean(echo(value))

    class Lenient(Strict):
        def clean(self, value):
            return value

    assert await Strict().run("text") == "text"
    assert await Lenient().run(None) is None
