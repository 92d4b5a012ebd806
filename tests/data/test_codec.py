import collections
import dataclasses
import datetime as dt
import decimal
import enum
import json
import pathlib
import random
import struct
import sys
import tracemalloc
import types
import typing
import uuid
import zlib
import zoneinfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiorun import DataLossError, ResourceExhaustedError
from aiorun.data.codec import MAX_DEPTH, decode, encode

calls = []


class Point(typing.NamedTuple):
    x: int
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    name: str
    point: Point


@dataclasses.dataclass
class Watched:
    size: int

    def __post_init__(self):
        self.double = 2 * self.size

    def __setattr__(self, name, value):
        calls.append(name)
        super().__setattr__(name, value)

    def __hash__(self):
        calls.append("hash")
        return 0


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        calls.append("del")


@dataclasses.dataclass
class Extended(dict):
    size: int = 0


@pytest.fixture(autouse=True)
def loaded_by_name(monkeypatch, request):
    monkeypatch.setitem(sys.modules, __name__, request.module)


def forge(tree, raw=b"", version=1):
    tree = tree if isinstance(tree, bytes) else json.dumps(tree).encode()
    body = struct.pack("<4sBQQ", b"AIOR", version, len(tree), len(raw)) + tree + raw
    return body + struct.pack("<I", zlib.crc32(body))


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, float | complex | dt.date | dt.time | decimal.Decimal):
        assert repr(got) == repr(want)
    else:
        assert got == want


SAMPLES = [
    [None, True, 0, -(7**9000), 2**128, -0.0, float("nan"), float("-inf"), 1 - 2j],
    [1, 2, 7**9000],
    ["", "\ud800", chr(0xD83D) + chr(0xDE00), "\N{GRINNING FACE}", '\\"[{' * 500, "\0"],
    [b"", b"\xff", bytearray(b"ab"), (), ((1,), [2]), {1, "a"}, frozenset({frozenset({b"x"})})],
    {"$tuple": [1]},
    {1: b"a", b"k": b"v", None: 2, (1, ("a",)): 3, Point(1, 2): 4, 1.5: 5, np.int8(7): 6},
    [pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/x"), pathlib.PurePosixPath(".")],
    [np.arange(12).reshape(3, 4).T[::2], np.array(1.5), np.zeros((0, 3), ">f2"), np.array(["é"])],
    np.ones(2, np.dtype([("a", "i1"), ("b", [("c", "f8", (2, 2))])], align=True)).view(np.ndarray),
    [np.float64(1), np.bool_(True), np.longlong(3), np.datetime64("2020-01-02"), np.void(b"ab")],
    [np.str_(""), np.str_("a\0"), np.bytes_(b"\xff\0"), np.timedelta64("NaT", "s")],
    Slotted("a", Point(1, [Point(2, b"x")])),
    [dt.date.min, dt.datetime.max, dt.time(1, 2, 3, 4, dt.UTC), dt.timedelta.min, dt.timedelta.max],
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"), fold=1),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3, microseconds=1), "Odd")),
    [decimal.Decimal(text) for text in ("1.50", "-0", "1E+999", "NaN", "0." + "3" * 99)],
    {uuid.UUID(int=7): 1, dt.date(2024, 2, 29): 2, decimal.Decimal("0.1"): 3},
]


@pytest.mark.parametrize("value", SAMPLES, ids=range(len(SAMPLES)))
def test_round_trip_keeps_exact_types(value):
    assert_same(decode(encode(value)), value)


keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
values = st.recursive(
    keys | st.floats() | st.complex_numbers() | st.frozensets(keys, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(values)
def test_any_plain_value_round_trips(value):
    assert_same(decode(encode(value)), value)


def test_version_1_bytes_stay_readable():
    tree = b'{"at":{"$tuple":[3,{"$bytes":[2]}]},"x":{"$array":["<i2",[2]]}}'
    value = {"at": (3, b"hi"), "x": np.array([1, 2], "<i2")}
    assert_same(decode(forge(tree, b"hi\1\0\2\0")), value)


def test_small_state_is_small():
    assert len(encode({f"key{i}": i for i in range(12)})) < 150


def test_arrays_come_back_writable_and_separate():
    shared = np.broadcast_to(np.arange(3), (2, 3))
    first, second = decode(encode([b"odd", shared, shared]))[1:]
    first[0, 0] = 9
    assert first.flags.aligned
    assert (first[1, 0], second[0, 0]) == (0, 0)


def test_object_arrays_of_strings():
    got = decode(encode(np.array([[b"a\0"], ["b"]], object)))
    assert (got.dtype, got.tolist()) == (object, [[b"a\0"], ["b"]])


def test_tensors(monkeypatch):
    torch = pytest.importorskip("torch")
    tensors = [
        torch.arange(6).view(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
        torch.tensor(True),
        torch.tensor([1j]).conj(),
        torch.empty(0, 2),
        torch.ones(1, requires_grad=True),
    ]
    data = encode(tensors)
    for got, want in zip(decode(data), tensors, strict=True):
        assert torch.equal(got, want)
        assert (got.dtype, got.requires_grad) == (want.dtype, want.requires_grad)
    with pytest.raises(TypeError, match="on meta"):
        encode(torch.empty(1, device="meta"))
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(DataLossError, match="import torch"):
        decode(data)


def test_dataclass_is_rebuilt_without_running_its_code():
    data = encode(Watched(2))
    calls.clear()
    assert vars(decode(data)) == {"size": 2, "double": 4}
    with pytest.raises(DataLossError, match="Watched as a dict's key"):
        watched = {"$object": [f"{__name__}:Watched(size)", ["size"], [1]]}
        decode(forge({"$set": [{"$tuple": [watched]}]}))
    with pytest.raises(DataLossError, match="Finalized"):
        decode(forge({"$object": [f"{__name__}:Finalized()", [], []]}))
    assert calls == []


def test_local_class_round_trips_in_its_process():
    Row = collections.namedtuple("Row", "a b")
    assert_same(decode(encode(Row(1, 2))), Row(1, 2))


@pytest.mark.parametrize(
    "signature", ["this:s()", "lazy:Thing()", "pathlib:Path()", f"{__name__}:Point(x,z)"]
)
def test_only_loaded_classes_with_the_same_fields_are_found(signature, monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: pytest.fail(f"looked {name} up")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    with pytest.raises(DataLossError, match="no dataclass or namedtuple of that name"):
        decode(forge({"$object": [signature, [], [1, 2]]}))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (object(), "object"),
        (dt.time(tzinfo=dt.tzinfo()), "zone is a datetime.tzinfo"),
        ({1 << 20_000}, "over 16,384 bits"),
        (collections.OrderedDict(), "OrderedDict"),
        (enum.IntEnum("Colour", "red").red, "Colour"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, [("a", "O")]), "dtype object"),
        (np.ma.array([1]), "MaskedArray"),
        (Extended(), "Extended"),
        (Point, "type"),
        ({Slotted("a", Point(1, 2))}, "Slotted"),
    ],
)
def test_other_types_are_refused_by_name(value, name):
    with pytest.raises(TypeError, match=name):
        encode({"a": [1, value]})


def test_depth_and_size_limits():
    value = np.zeros(1)
    for _ in range(MAX_DEPTH):
        value = {1: value}
    assert encode(decode(encode(value))) == encode(value)
    with pytest.raises(ResourceExhaustedError, match="levels deep"):
        encode([value])
    with pytest.raises(ResourceExhaustedError, match="limit is 100"):
        encode(bytes(100), max_bytes=100)
    with pytest.raises(DataLossError, match="too large"):
        decode(encode(bytes(100)), max_bytes=100)


def test_every_cut_and_every_changed_byte_is_refused():
    data = encode({"a": (1, b"xyz")})
    for i in range(len(data)):
        with pytest.raises(DataLossError, match="cut short"):
            decode(data[:i])
        with pytest.raises(DataLossError):
            decode(data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :])


REFUSED = {
    "not data that aiorun saved": b"\x80\x04K\x01.",
    "version 2": forge(1, version=2),
    "bad time zone": forge({"$time": ["time", [], "../zone", 0]}),
    "No time zone found": forge({"$time": ["time", [], "Nowhere/Land", 0]}),
    "extra bytes": forge(1) + b"\n",
    "checksum": forge(1).replace(b"\x001", b"\x002"),
    "too deep": forge(b'["\\\\",' * 5000),
    "unused": forge(1, b"x"),
    "more bytes than": forge({"$array": ["<f8", [10**6, 10**6]]}, b"x"),
    "bad shape": forge({"$array": ["|u1", [-1]]}),
    "bad dtype": forge({"$array": ["|O8", [1]]}, bytes(8)),
    "bad entry": forge({"$bytes": [[1]]}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_input_is_refused_with_the_cause_in_little_memory(cause):
    tracemalloc.start()
    try:
        with pytest.raises(DataLossError, match=cause):
            decode(REFUSED[cause])
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_colliding_keys_are_refused():
    with pytest.raises(DataLossError, match="colliding"):
        decode(forge({"$set": [i * sys.hash_info.modulus for i in range(30_000)]}))


def test_fuzzed_trees_with_valid_checksums_decode_or_are_refused():
    rng = random.Random(0)
    outcomes = collections.Counter()
    scraps = [b"", b"-1", b"0", b"9" * 18, b"[]", b"null", b'"O"', b"1e999", b"V", b"U", b"$"]
    for value in SAMPLES[3:]:
        data = encode(value)
        end = 21 + struct.unpack_from("<Q", data, 5)[0]
        for _ in range(500):
            tree, at, other = data[21:end], rng.randrange(end - 21), rng.randrange(end - 21)
            scrap = rng.choice([*scraps, tree[other : other + rng.randrange(30)]])
            try:
                decode(forge(tree[:at] + scrap + tree[at + rng.randrange(3) :], data[end:-4]))
                outcomes["decoded"] += 1
            except DataLossError:
                outcomes["refused"] += 1
    assert min(outcomes["decoded"], outcomes["refused"]) > 100
