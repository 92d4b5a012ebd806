import datetime as dt
import decimal
import enum
import io
import locale
import uuid
from collections import Counter, OrderedDict, defaultdict, namedtuple
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from aiorun.graph.purity import all_immutable, all_plain, prove


class Name(str):
    pass


class Unhashable(type):
    __hash__ = None


RECORDS = np.zeros(2, dtype=[("a", int)])
IMMUTABLE = [None, True, 1, 1.5, 1j, "a", b"a", range(3), np.float32(1), np.str_("a"), ((), (1,))]
IMMUTABLE += [
    dt.date.min,
    dt.time(tzinfo=dt.UTC),
    dt.timedelta(1),
    uuid.UUID(int=1),
    dt.datetime.max,
]
IMMUTABLE += [dt.datetime(2024, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))]
MUTABLE = [[], {"a": [1]}, bytearray(1), np.ones(2), RECORDS, Counter("a"), OrderedDict(a=1)]
NOT_PLAIN = [
    object(),
    len,
    io.BytesIO(),
    iter([]),
    Name("a"),
    {Name("key"): 1},
    enum.IntEnum("Level", "LOW").LOW,
    namedtuple("Point", "x")(1),
    defaultdict(list),
    {"a", "b"},
    frozenset("ab"),
    np.array([None]),
    np.zeros(1, dtype=[("a", object)]),
    np.ma.array([1]),
    RECORDS[0],
    decimal.Decimal(1),
    dt.time(tzinfo=dt.tzinfo()),
    dt.datetime(2024, 1, 1, tzinfo=ZoneInfo.no_cache("Asia/Tokyo")),
    Unhashable("Odd", (), {})(),
]


@pytest.mark.parametrize(
    ("values", "plain", "immutable"),
    [(IMMUTABLE, True, True), (MUTABLE, True, False), (NOT_PLAIN, False, False)],
)
def test_a_value_is_judged_wherever_it_lies(values, plain, immutable):
    for value in values:
        for items in ([value], [1, value, "a"], [(1, (value,)), 2]):
            assert (all_plain(items), all_immutable(items)) == (plain, immutable), value
        assert all_plain([[0], {"a": [value]}, np.ones(1)]) == plain, value


def test_functions_of_dates():
    def since(start):
        return lambda row: ((row["at"] - start).days, row["at"].weekday(), row["at"].year)

    proof = prove(since(dt.datetime(2024, 1, 1, tzinfo=dt.UTC)))
    assert (proof.pure, proof.process_safe, proof.reads_mutable) == (True, True, None)
    assert not prove(since(dt.datetime(2024, 1, 1, tzinfo=dt.tzinfo()))).pure
    for impure in lambda at: at.now(), lambda at: at.timestamp(), lambda _: dt.date.today():
        assert not prove(impure).pure


def test_dates_are_not_plain_where_a_locale_may_name_their_months():
    try:
        locale.setlocale(locale.LC_TIME, "C.UTF-8")
    except locale.Error:
        pytest.skip("there is no second locale")
    try:
        assert not all_plain([dt.date.min])
    finally:
        locale.setlocale(locale.LC_TIME, "C")


def test_no_items_are_plain():
    assert all_plain([])
    assert all_immutable([])


def test_cycles_end():
    loop = []
    loop += [loop] * 1000 + [{"loop": loop}]
    assert all_plain([loop] * 1000)
    loop.append(object())
    assert not all_plain([loop])


def test_shared_parts_are_opened_once():
    pair = ()
    for _ in range(80):
        pair = (pair, pair)
    assert all_immutable([pair])


def test_very_deep_nesting_is_not_plain():
    nest = []
    for _ in range(5000):
        nest = [nest]
    assert not all_plain([nest])
