"""What crosses to a worker and back: functions, their captures, values and errors."""

import abc
import asyncio
import dataclasses
import enum
import functools
import importlib
import json
import os
import random
import sqlite3
import subprocess
import sys
import threading
import traceback
import typing
from random import choice

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import aiorun
from aiorun.workers.processes import ProcessPool, Shipper, portable, ship

pytestmark = pytest.mark.usefixtures("shared_runtime")

SCALE = 1
LOCK = threading.Lock()


@pytest.fixture(scope="module")
def pool(shared_runtime):
    pool = ProcessPool(1)
    yield pool
    pool.close()


@pytest.fixture
def run(pool):
    return lambda fn, *args: pool.run(ship(fn), *args)


@pytest.fixture
def set_scale(monkeypatch):
    return functools.partial(monkeypatch.setitem, globals(), "SCALE")


def scaled(x):
    return SCALE * x


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


@dataclasses.dataclass
class Square(Shape):
    side: int
    guard = threading.Lock()

    def area(self):
        return scaled(self.side**2)

    @functools.cached_property
    def perimeter(self):
        return 4 * self.side


class Colour(enum.Enum):
    RED = 1


class Planet(enum.Enum):
    EARTH = 6.0, 6.4
    HOME = EARTH

    def __init__(self, mass, radius):
        self.radius = radius


class Access(enum.Flag):
    NONE = 0
    READ = 1
    WRITE = 2
    ALL = 3


@functools.singledispatch
def describe(x):
    return "thing"


@describe.register
def _(x: list):
    return [describe(item) for item in x]


class Pair(typing.NamedTuple):
    left: int
    right: int


class Order(pydantic.BaseModel):
    count: int


@functools.lru_cache
def fibonacci(n):
    return SCALE if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


async def test_globals_set_at_run_time_reach_functions_methods_and_caches(run, set_scale):
    set_scale(3)
    assert await run(lambda: (scaled(2), Square(2).area(), fibonacci(4))) == (6, 12, 15)
    assert await run(lambda shape: shape.area(), Square(3)) == 27


async def test_enums_keep_their_attributes_aliases_and_combinations(run):
    seen = await run(
        lambda: (Planet.HOME, Planet.EARTH.radius, Access.NONE, ~Access.READ & Access.ALL)
    )
    assert seen == (Planet.EARTH, 6.4, Access.NONE, Access.WRITE)


async def test_single_dispatch_follows_later_registrations(pool):
    shipper = Shipper(describe)
    assert await pool.run(shipper, [b""]) == ["thing"]
    describe.register(bytes, lambda x: "bytes")
    assert await pool.run(shipper, [b""]) == ["bytes"]


async def test_an_importable_module_is_copied_and_not_run_again(run, tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "prices.py").write_text(
        "import os\nIMPORTED_BY = os.getpid()\nTAX = 0\nOTHER = 5\n"
        "UNPICKLABLE = (x for x in ())\n"
        "def total(x): return x + TAX, IMPORTED_BY\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    prices = importlib.import_module("shop.prices")
    shop = sys.modules.pop("shop")
    prices.TAX = 2
    try:
        assert await run(prices.total, 1) == (3, os.getpid())
        assert await run(lambda: (shop.prices.TAX, shop.prices.total(1)[0])) == (2, 3)
        assert await run(lambda name: getattr(prices, name), "OTHER") == 5
        shipper = Shipper(lambda: prices.TAX)
        before = shipper.current()
        prices.TAX = 4
        assert shipper.current() is not before
    finally:
        del sys.modules["shop.prices"]


async def test_libraries_are_imported_and_not_copied(run):
    assert await run(lambda fn: fn is json.dumps is sys.modules["json"].dumps, json.dumps)


@pytest.mark.parametrize("value", [Square(2), Colour.RED, Pair(1, 2), Order(count=1)], ids=repr)
async def test_instances_come_back_in_their_own_class(run, value):
    kind = type(value)
    before = dict(vars(kind))
    same_class, echo = await run(lambda x: (isinstance(x, kind), x), value)
    assert same_class and echo == value and type(echo) is kind
    assert all(vars(kind)[name] is member for name, member in before.items())


async def test_each_shipment_keeps_its_own_view_of_a_class(pool, set_scale):
    first = ship(lambda: Square(1).area())
    set_scale(2)
    second = ship(lambda: Square(1).area())
    assert [await pool.run(shipped) for shipped in (first, second, first)] == [1, 2, 1]


async def test_a_worker_has_its_own_module_locks_and_may_run_a_loop(run):
    def locked():
        with LOCK:
            return asyncio.run(asyncio.sleep(0, "done"))

    with LOCK:
        assert await run(locked) == "done"


def test_what_cannot_be_pickled_is_named():
    connection = sqlite3.connect(":memory:")

    def query():
        return connection.execute("select 1")

    with pytest.raises(aiorun.InvalidArgumentError, match=r"query reads it through `connection`"):
        ship(lambda: query())
    connection.close()


@pytest.mark.parametrize(
    "rng", [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)], ids=type
)
def test_a_captured_random_generator_is_refused(rng):
    held = {"deep": [rng]}
    with pytest.raises(aiorun.InvalidArgumentError, match=r"random generator.*`held`"):
        ship(lambda: held)


async def test_generators_may_be_passed_and_the_global_ones_used(run):
    draw = np.random.rand
    assert await run(lambda rng: rng.random(), random.Random(1)) == random.Random(1).random()
    assert await run(lambda: (choice([1]), draw())) != await run(lambda: (choice([1]), draw()))


@pytest.mark.parametrize(
    "array",
    [np.ones(4), np.ones(1 << 18), np.ones(8)[::2], np.array([None]), np.zeros(2, "M8[s]")],
    ids=["small", "large", "strided", "objects", "dates"],
)
async def test_a_captured_array_is_read_only(run, array):
    assert np.array_equal(await run(lambda: array), array)
    with pytest.raises(ValueError, match="read-only"):
        await run(lambda: array.__setitem__(0, array[0]))
    assert array.flags.writeable


async def test_a_function_is_loaded_once_and_setup_runs_once(pool):
    calls = []
    setup = ship(lambda: [])
    counter = ship(lambda seen: (calls.append(1), seen.append(1), len(calls), len(seen))[2:], setup)
    assert [await pool.run(counter) for _ in range(2)] == [(1, 1), (2, 2)]
    assert await pool.run(ship(len, setup)) == 2


async def test_a_failed_setup_is_tried_again(pool):
    tries = aiorun.shared_array((), int)

    def flaky():
        tries[...] += 1
        return 1 / (int(tries) - 1)

    shipped = ship(lambda model: model, setup=flaky)
    with pytest.raises(ZeroDivisionError):
        await pool.run(shipped)
    assert await pool.run(shipped) == await pool.run(shipped) == 1


async def test_more_functions_than_a_worker_keeps(pool):
    shipments = [ship(functools.partial(abs, n)) for n in range(150)]
    assert [await pool.run(shipped) for shipped in shipments * 2] == [*range(150)] * 2


async def test_a_shipper_follows_every_kind_of_change(pool, set_scale, monkeypatch):
    offset, table, small, large, square = 0, {"k": [0]}, np.zeros(4), np.zeros(1 << 17), Square(1)
    frozen_view = small[:]
    frozen_view.flags.writeable = False
    shared = aiorun.shared_array(1)

    def read(token, bias=0):
        seen = offset, table["k"][0], frozen_view[0], large[-1], square.area(), bias, shared[0]
        return token, seen

    def rebind():
        nonlocal offset
        offset = 1

    shipper = Shipper(read, setup=lambda: os.urandom(8))
    token, _ = await pool.run(shipper)
    for change in (
        rebind,
        lambda: set_scale(5),
        lambda: table["k"].__setitem__(0, 1),
        lambda: small.fill(1),
        lambda: large.__setitem__(-1, 1),
        lambda: setattr(square, "side", 2),
        lambda: monkeypatch.setattr(Square, "area", lambda self: -1),
        lambda: setattr(read, "__defaults__", (1,)),
    ):
        before = shipper.current()
        change()
        assert await pool.run(shipper) == read(token)
        assert shipper.current() is shipper.current() is not before

    before = shipper.current()
    shared[0] = 1
    assert await pool.run(shipper) == read(token)
    assert shipper.current() is before


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    seed=arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_side=0, max_dims=2)),
    length=st.sampled_from([0, 1, 5_000, 40_000]),
    layout=st.sampled_from([lambda a: a, lambda a: a.T, lambda a: a[::-2]]),
)
def test_any_array_crosses_unchanged(pool, seed, length, layout):
    array = layout(np.repeat(seed[None], length, axis=0))
    for echo in asyncio.run(pool.run(ship(lambda x: (x, x.copy())), array)):
        assert (echo.dtype, echo.shape) == (array.dtype, array.shape)
        assert echo.tobytes() == array.tobytes() and echo.flags.writeable


@pytest.mark.parametrize("size", [10, 10_000, 1_000_000])
async def test_values_of_every_size_cross_as_copies(run, size):
    def change(value):
        value["array"] += 1
        return value

    value = {"array": np.zeros(size), "bytes": bytes(size), "text": "é" * size}
    value["rows"] = [str(n) for n in range(size // 20)]
    echo = await run(change, value)
    assert echo.pop("array").all() and not value.pop("array").any() and echo == value


async def test_large_results_hold_no_descriptors(run):
    await run(abs, 0)
    before = len(os.listdir("/dev/fd"))
    kept = [await run(np.ones, size) for size in (10_000, 200_000) * 15]
    assert len(os.listdir("/dev/fd")) < before + 10 and all(map(np.all, kept))


async def test_a_lock_passed_or_returned_fails_only_that_call(run):
    with pytest.raises(TypeError, match=r"(?s)lock.*An argument"):
        await run(id, threading.Lock())
    with pytest.raises(TypeError, match=r"(?s)lock.*The result"):
        await run(lambda: threading.Lock())
    assert await run(abs, -1) == 1


class Refused(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Missing(FileNotFoundError):
    def __init__(self, name):
        super().__init__(2, "gone", name)


@dataclasses.dataclass
class Slotted(Exception):
    __slots__ = ("code",)
    code: int


def throw(make):
    raise make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("k"),
        lambda: Refused(403, reason="no"),
        lambda: Missing("a.txt"),
        lambda: Slotted(3),
        lambda: ImportError("no", name="absent"),
        lambda: SyntaxError("bad", ("a.py", 1, 2, "x y")),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: json.JSONDecodeError("bad", "{", 1),
        lambda: subprocess.CalledProcessError(2, "ls", output=b"out"),
        lambda: np.exceptions.AxisError(2, 1),
        lambda: pydantic.ValidationError.from_exception_data("Order", []),
    ],
    ids=lambda make: type(make()).__name__,
)
async def test_the_users_own_exception_arrives_with_its_frames(run, make):
    expected = make()
    with pytest.raises(type(expected)) as raised:
        await run(throw, make)
    error = raised.value
    assert (type(error), str(error), vars(error)) == (type(expected), str(expected), vars(expected))
    for name in ("code", "name", "filename", "lineno"):
        assert getattr(error, name, None) == getattr(expected, name, None)
    assert "raise make()" in [frame.line for frame in traceback.extract_tb(error.__traceback__)]


async def test_causes_notes_and_groups_arrive(run):
    def fail():
        try:
            throw(lambda: Refused(1, reason="inner"))
        except Refused as error:
            error.add_note("noted")
            error.lock = threading.Lock()
            raise ExceptionGroup("several", [error, ValueError(threading.Lock())]) from error

    with pytest.raises(ExceptionGroup, match="several") as raised:
        await run(fail)
    inner, other = raised.value.exceptions
    assert raised.value.__cause__ is inner and inner.__notes__ == ["noted"]
    assert "lock" in inner.lock and "lock" in other.args[0]
    assert traceback.extract_tb(inner.__traceback__)[-1].name == "throw"


async def test_an_error_whose_class_cannot_travel_is_described(run):
    def fail():
        raise type("Odd", (Exception,), {"held": (x for x in ())})("why")

    with pytest.raises(RuntimeError, match="Odd: why"):
        await run(fail)


@pytest.mark.parametrize(
    "kind", [SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError]
)
async def test_errors_that_would_stop_the_caller_are_contained(run, kind):
    with pytest.raises(RuntimeError) as raised:
        await run(throw, kind)
    assert type(raised.value.__cause__) is kind


async def test_an_error_can_travel_inside_a_result(run):
    def catch():
        try:
            throw(lambda: Refused(threading.Lock(), reason="no"))
        except Refused as error:
            return [1, portable(error)]

    one, error = await run(catch)
    assert one == 1 and type(error) is Refused
    assert traceback.extract_tb(error.__traceback__)[-1].name == "throw"


async def test_an_op_follows_its_globals_and_names_itself_in_errors(set_scale):
    @aiorun.op(on="process")
    def share(amount, *, parts):
        return scaled(amount) / parts

    assert await share(6, parts=2) == 3
    set_scale(2)
    assert await share(6, parts=2) == 6
    with pytest.raises(ZeroDivisionError) as raised:
        await share(6, parts=0)
    assert "share" in raised.value.__notes__[0]
    assert traceback.extract_tb(raised.tb)[-1].line == "return scaled(amount) / parts"


async def test_a_capture_that_was_shipped_while_borrowed_is_sent_again_when_it_changes(pool):
    weights = np.ones(4)
    total = aiorun.op(lambda: weights.sum(), on="process")
    function = aiorun.function(lambda x: (x + weights, total())[1])
    assert await function(np.ones(4)) == 4
    weights[:] = 2
    assert await function(np.ones(4)) == 8
