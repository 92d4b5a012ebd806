"""`cache`: what is served from it, and what never is."""

import asyncio
import collections
import csv
import dataclasses
import functools
import hashlib
import importlib
import io
import json
import operator
import os
import queue
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import types
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

import botocore.session
import httpx
import numpy as np
import psutil
import pytest

from aiorun import (
    DataLossError,
    Dataset,
    FailedPreconditionError,
    InvalidArgumentError,
    OptimizerConfig,
    Runtime,
    batched,
    function,
    op,
)
from tests.data.helpers import Failed, assert_resumes, outcomes, plain, read


@dataclasses.dataclass
class Box:
    value: object


class Counted:
    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x


@pytest.fixture
def path(tmp_path):
    return tmp_path / "caches" / "numbers"


@pytest.mark.parametrize(
    "items",
    [
        [],
        list(range(300)),
        [None, "a", b"b", (1, [2.0]), {"k": {3}}, Box(1)],
        [{"x": np.full(3, i, np.float32), "y": np.int8(i)} for i in range(40)],
        [np.arange(i) for i in range(9)],
        [{"x": np.full(2, i), "id": i, "more": (f"n{i}", [i], (), {})} for i in range(20)],
    ],
)
async def test_a_finished_pass_is_served_from_the_file(path, items):
    work = Counted()
    for options in {}, {"optimizer": OptimizerConfig(passes=())}:
        async with Runtime(**options):
            served = await Dataset.from_iterable(items).map(work).cache(path, key="a").to_list()
        assert repr(served) == repr(items)
    assert work.calls == len(items)
    assert os.listdir(path.parent) == [path.name]


def test_a_change_made_further_down_does_not_reach_the_file(path):
    def empty(box):
        value, box.value = box.value, None
        return value

    dataset = Dataset.range(20).map(lambda x: Box(x)).cache(path, key="a").map(empty)
    assert list(dataset) == list(dataset) == list(range(20))


@pytest.mark.parametrize("count", [3, 3000])
async def test_changes_to_the_rows_served_from_memory_do_not_reach_it(count):
    rows = np.arange(2 * count).reshape(count, 2)
    dataset = Dataset.from_arrays(rows.copy()).cache()
    for _ in range(3):
        served = await dataset.to_list()
        assert np.array_equal(served, rows)
        for row in served:
            row += 1
    async with dataset.iterator() as it:
        await read(it, count - 2)
        assert await outcomes(dataset, state=await it.save()) == rows[-2:].tolist()


def scaled(factor):
    return Dataset.range(3).map(lambda x: x * factor)


WORDS = Dataset.from_iterable(["ab"])
RAGGED = Dataset.from_iterable([[1], [2, 3]])
DIFFERENT = [
    (Dataset.range(3), Dataset.range(4)),
    (Dataset.from_iterable([1, 2]), Dataset.from_iterable([1, 3])),
    (Dataset.from_iterable([Box(1)]), Dataset.from_iterable([Box(2)])),
    (Dataset.from_arrays(np.zeros((2, 2))), Dataset.from_arrays(np.eye(2))),
    (Dataset.from_generator(lambda: [1]), Dataset.from_generator(lambda: [2])),
    (Dataset.range(3).map(lambda x: x + 1), Dataset.range(3).map(lambda x: x - 1)),
    (scaled(2), scaled(3)),
    tuple(WORDS.map(operator.itemgetter(index)) for index in (0, 1)),
    tuple(WORDS.map(operator.methodcaller("count", letter)) for letter in "az"),
    tuple(WORDS.map(mark.join) for mark in ",;"),
    tuple(WORDS.map(re.compile(pattern).findall) for pattern in "ab"),
    (WORDS.map(functools.cache(lambda x: 1)), WORDS.map(functools.cache(lambda x: 2))),
    tuple(
        WORDS.map(type("Model", (), {"__call__": call})())
        for call in (lambda self, x: 1, lambda self, x: 2)
    ),
    tuple(Dataset.range(3).map(functools.partial(operator.add, n)) for n in (1, 2)),
    tuple(Dataset.range(9).shuffle(seed=seed, reshuffle=False) for seed in (1, 2)),
    tuple(Dataset.range(3).scan(lambda s, x: (s, s), start) for start in (1, 2)),
    tuple(Dataset.range(3).map(np.vectorize(abs, otypes=[kind])) for kind in (bool, int)),
    (Dataset.range(2).interleave(lambda x: [x]), Dataset.range(2).interleave(lambda x: [x, x])),
    tuple(RAGGED.padded_batch(2, padding_values=value) for value in (0, 9)),
    tuple(RAGGED.bucket_by_sequence_length(len, [5], 2, value) for value in (0, 9)),
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_it_is_never_served_to_another_pipeline(path, first, second):
    assert plain(list(first)) != plain(list(second))
    for dataset in first, second:
        assert plain(list(dataset.cache(path, key="a"))) == plain(list(dataset))


SETTINGS = {"scale": 1}


def scale_of_settings():
    return SETTINGS["scale"]


class Scaler:
    def __init__(self, table):
        self.lock, self.table = threading.Lock(), table

    def look_up(self, x):
        return self.table[x]

    def __len__(self):
        return 2

    __getitem__ = look_up


def through(fn):
    return Dataset.range(2).map(fn)


def with_attribute(table):
    def look_up(x):
        return look_up.table[x]

    look_up.table = table
    return look_up


def with_pydantic_default(table):
    model = pytest.importorskip("pydantic").create_model("Settings", last=(int, table[1]))
    return lambda _: model().last


def with_masked_array(table):
    array = np.ma.array(table, mask=[False, True])
    return lambda x: int(array.data[x])


def with_future(table):
    (future := Future()).set_result(table)
    return lambda x: future.result()[x]


def with_asyncio_future(table):
    (future := asyncio.Future()).set_result(table)
    return lambda x: future.result()[x]


def with_queue(table):
    (waiting := queue.Queue()).put(table)
    return lambda x: waiting.queue[0][x]


def with_weak_reference(table):
    scaler = Scaler(table)
    weak = weakref.ref(scaler)
    weakref.finalize(look_up := lambda x: weak()[x], id, scaler)  # keeps it alive, out of sight
    return look_up


# Each makes a pipeline that depends on the second item of `table`.
READERS = {
    "closure": lambda table: through(lambda x: table[x]),
    "default": lambda table: through(lambda x, table=table: table[x]),
    "built-in method": lambda table: through(table.__getitem__),
    "method": lambda table: through(Scaler(table).look_up),
    "source object": lambda table: Dataset.from_iterable(Scaler(table)),
    "generator function": lambda table: Dataset.from_generator(lambda: iter([table[1]])),
    "generator": lambda table: Dataset.from_iterable(table[x] for x in range(2)),
    "beside a lock": lambda table: through(
        lambda x, held=types.SimpleNamespace(lock=threading.Lock(), table=table): held.table[x]  # noqa: B008
    ),
    "attribute": lambda table: through(with_attribute(table)),
    "pydantic default": lambda table: through(with_pydantic_default(table)),
    "masked array": lambda table: through(with_masked_array(table)),
    "long list": lambda table: through([*table * 200, threading.Lock()].__getitem__),
    "frompyfunc": lambda table: through(np.frompyfunc(lambda x: table[x], 1, 1)),
    "vectorize": lambda table: through(np.vectorize(lambda x: table[x], otypes=[int])),
    "future": lambda table: through(with_future(table)),
    "asyncio future": lambda table: through(with_asyncio_future(table)),
    "queue": lambda table: through(with_queue(table)),
    "weak reference": lambda table: through(with_weak_reference(table)),
    "dict view": lambda table: through(
        lambda x, view=dict(enumerate(table)).values(): [*view][x]  # noqa: B008
    ),
    "op": lambda table: through(op(retries=1)(lambda x: table[x])),
    "setup": lambda table: through(op(setup=lambda: table)(lambda held, x: held[x])),
    "function": lambda table: through(function(lambda x: table[x])),
    "batched": lambda table: through(batched(lambda xs: [table[x] for x in xs])),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, list) for name in READERS]
    + [("closure", kind) for kind in (np.array, collections.deque, lambda x: dict(enumerate(x)))],
)
async def test_it_goes_stale_with_what_a_function_holds_and_not_otherwise(path, name, kind):
    table, files = kind([5, 6]), []
    for last in 6, 6, 7:
        table[1] = last
        assert (await READERS[name](table).cache(path, key="a").to_list())[-1] == last
        files.append(path.stat().st_ino)
    assert files[0] == files[1]


def test_a_client_counts_by_its_settings_and_not_by_its_use(path):
    files = []
    for language, used in ("en", False), ("en", True), ("fr", False):
        transport = httpx.MockTransport(lambda _: httpx.Response(200))
        client = httpx.Client(headers={"language": language}, transport=transport)
        with ThreadPoolExecutor(1) as pool:
            if used:
                pool.submit(client.get, "http://127.0.0.1/").result()
            dataset = through(lambda _, client=client: pool and client.headers["language"])
            assert list(dataset.cache(path, key="a")) == [language] * 2
        files.append(path.stat().st_ino)
    assert files[0] == files[1]


def test_an_s3_client_counts_by_its_endpoint_and_not_by_its_use_or_credentials(path):
    session, files = botocore.session.get_session(), []
    for port, secret in (1, "a"), (1, "b"), (2, "b"):
        client = session.create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id="dummy",
            aws_secret_access_key=secret,
        )
        dataset = through(lambda _, client=client: client.meta.endpoint_url[-1])
        assert list(dataset.cache(path, key="a")) == [str(port)] * 2
        files.append(path.stat().st_ino)
    assert files[0] == files[1]


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_arrays_that_stay_in_their_file_count_like_any_other(path, tmp_path, suffix):
    file, files = tmp_path / f"table.{suffix}", []
    for table in [5, 6], None, [5, 7, 8]:
        if table:
            (np.save if suffix == "npy" else np.savez)(file, last := table)
        with ExitStack() as stack:
            held = np.load(file, mmap_mode="r")
            held = {"arr_0": held} if suffix == "npy" else stack.enter_context(held)
            dataset = through(lambda x, held=held: int(held["arr_0"][x]))
            assert list(dataset.cache(path, key="a")) == last[:2]
        files.append(path.stat().st_ino)
    assert files[0] == files[1]


async def test_what_only_schedules_or_reports_does_not_have_it_made_again(path):
    files = []
    for _ in range(2):
        heartbeat = asyncio.create_task(asyncio.Event().wait())
        held = heartbeat, json.JSONDecoder(), csv.writer(io.StringIO()), psutil.Process()
        await through(lambda x, held=held: x).cache(path, key="a").to_list()
        files.append(path.stat().st_ino)
        heartbeat.cancel()
    assert files[0] == files[1]


def test_what_cannot_be_seen_has_it_made_again(path, caplog):
    for salt in b"a", b"b":
        salted = hashlib.sha256(salt)
        dataset = through(lambda _, salted=salted: salted.hexdigest()).cache(path, key="a")
        assert list(dataset) == [salted.hexdigest()] * 2
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        for number in 1, 2:
            rows = Dataset.from_iterable(database.execute(f"select {number}"))
            assert list(rows.cache(path, key="a")) == [(number,)]
    assert re.search(r"holds a sqlite3\.Cursor.*setup=", caplog.text)


def test_it_goes_stale_with_a_global_that_a_called_function_reads(path, monkeypatch):
    dataset = through(lambda x: x * scale_of_settings()).cache(path, key="a")
    assert list(dataset) == [0, 1]
    monkeypatch.setitem(SETTINGS, "scale", 2)
    assert list(dataset) == [0, 2]


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "import shop.rates; return shop.rates.RATE",
        "from shop.rates import RATE; return RATE",
        "from .rates import RATE; return RATE",
        "from . import rates; return rates.RATE",
        "from . import rates; return rate_of(rates)",
    ],
)
def test_it_goes_stale_with_a_module_that_a_function_imports(tmp_path, monkeypatch, body, loaded):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (package := tmp_path / "shop").mkdir()
    (package / "__init__.py").write_text(f"rate_of = lambda m: m.RATE\ndef price(_): {body}")
    files = []
    for rate in 1, 1, 2:
        (package / "rates.py").write_text(f"RATE = {rate}")
        try:
            importlib.import_module("shop.rates" if loaded else "shop")
            dataset = through(sys.modules["shop"].price).cache(tmp_path / "prices", key="a")
            assert list(dataset) == [rate, rate]
        finally:
            del sys.modules["shop"]
            sys.modules.pop("shop.rates", None)
        files.append((tmp_path / "prices").stat().st_ino)
    assert files[0] == files[1]


def test_settings_that_name_the_caches_do_not_make_them_stale(tmp_path, monkeypatch):
    paths, files = [tmp_path / "train", tmp_path / "test"], []
    settings = types.SimpleNamespace(scale=2, paths=paths, environment=os.environ)
    for run in "12":
        monkeypatch.setenv("RUN", run)
        for path in paths:
            assert list(through(lambda x: x * settings.scale).cache(path, key="a")) == [0, 2]
        files.append([path.stat().st_ino for path in paths])
    assert files[0] == files[1]


def test_it_goes_stale_with_one_of_many_paths(tmp_path, path):
    names = [tmp_path / f"{i}.txt" for i in range(20)]
    for name in names:
        name.write_text("a")
    dataset = Dataset.from_iterable(names).map(lambda name: name.read_text()).cache(path, key="a")
    assert list(dataset)[-1] == "a"
    names[-1].write_text("bb")
    assert list(dataset)[-1] == "bb"


def test_it_goes_stale_with_a_models_weights(path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    dataset = Dataset.from_arrays(torch.ones(20, 1)).map(model).cache(path, key="a")
    for weight in 1, 2:
        model.weight.fill_(weight)
        assert [[row.tolist() for row in dataset] for _ in range(2)] == [[[weight]] * 20] * 2


def test_a_change_that_the_consumer_makes_during_the_pass_makes_it_stale(path):
    weights = [1]
    dataset = through(lambda x: x * weights[0]).cache(path, key="a")
    for _ in dataset:
        weights[0] += 1
    assert list(dataset) == [0, 3]


def test_an_iterator_that_is_used_up_is_served_whatever_has_changed(path):
    work = Counted()
    dataset = Dataset.from_iterable(iter([1, 2])).map(work).cache(path, key="a")
    assert list(dataset.map(work).repeat(3)) == [1, 2] * 3


def test_another_process_is_served_until_a_helper_module_changes(tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import asyncio, logging, aiorun, words
        log, limit, seen = logging.getLogger("job"), asyncio.Semaphore(2), []
        async def keep(word):
            async with limit:
                log.debug(seen.append(word))
                return word not in words.STOP
        kept = aiorun.Dataset.from_iterable("abc").filter(keep).cache("kept", key="a")
        print(*kept, len(seen))
        if not seen:
            words.STOP.add("b")
            print(*kept, len(seen))""")
    (tmp_path / "words.py").write_text("STOP = set('axyz')")

    def run(hash_seed):
        env = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "job.py"]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    assert [run("1"), run("2")] == ["b c 3", "b c 0\nc 3"]


def test_only_a_new_key_makes_it_again_when_results_cannot_differ(path):
    work, calls = Counted(), []
    for key, concurrency, ahead in ("a", None, 0), ("a", 2, 3), ("b", None, 0):
        list(Dataset.range(3).prefetch(ahead).map(work, concurrency).cache(path, key=key))
        calls.append(work.calls)
    assert calls == [3, 3, 6]


@pytest.mark.parametrize(
    "source",
    [
        lambda folder: Dataset.read_lines(folder / "*.txt"),
        lambda folder: Dataset.list_files(folder / "*.txt").flat_map(Dataset.read_lines),
        lambda folder: Dataset.from_iterable(sorted(folder.glob("*.txt"))).map(
            lambda file: file.read_text()
        ),
    ],
)
def test_it_goes_stale_with_its_source_files(tmp_path, path, source):
    work = Counted()

    def run():
        return list(source(tmp_path).map(work).cache(path, key="a"))

    (tmp_path / "1.txt").write_text("old")
    assert (run(), run(), work.calls) == (["old"], ["old"], 1)
    (tmp_path / "1.txt").write_text("new")
    os.utime(tmp_path / "1.txt", (1, 1))
    assert run() == ["new"]
    (tmp_path / "2.txt").write_text("more")
    assert run() == ["new", "more"]


def test_one_dataset_sees_its_files_change_between_passes(tmp_path, path):
    dataset = Dataset.read_lines(tmp_path / "*.txt").cache(path, key="a")
    for text in "old", "newer":
        (tmp_path / "1.txt").write_text(text)
        assert list(dataset) == list(dataset) == [text]


async def test_an_unfinished_pass_is_not_kept(path):
    dataset = Dataset.range(4).map(Counted()).cache(path, key="a")
    async with dataset.iterator() as it:
        await read(it, 2)
    async with dataset.iterator() as it:
        await read(it, 2)
        it.drain()
        await read(it)
    failing = Dataset.range(2).map(lambda x: {1: 1}[x]).cache(path, key="a")
    assert await outcomes(failing) == [Failed(KeyError(0)), 1]
    assert os.listdir(path.parent) == []


def test_two_writers_leave_one_whole_file_and_a_reader_keeps_its_own(path):
    def make(key):
        return Dataset.range(50).map(Counted()).map(lambda x: f"{key}{x}").cache(path, key=key)

    a, b = ([f"{key}{x}" for x in range(50)] for key in "ab")
    assert list(zip(make("a"), make("b"), strict=True)) == list(zip(a, b, strict=True))
    assert os.listdir(path.parent) == [path.name]
    written = path.stat().st_ino
    reader = iter(make("b"))
    assert (next(reader), path.stat().st_ino) == ("b0", written)
    assert list(make("a")) == a
    assert list(reader) == b[1:]


def test_a_crashed_writer_leaves_nothing_that_is_served_or_stays(path):
    script = f"""if True:
        import os, aiorun
        for _ in aiorun.Dataset.range(10**6).cache({str(path)!r}, key="a"):
            os.kill(os.getpid(), {signal.SIGKILL.value})"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [name.endswith(".partial") for name in os.listdir(path.parent)] == [True]
    assert list(Dataset.range(3).cache(path, key="a")) == [0, 1, 2]
    assert os.listdir(path.parent) == [path.name]


def test_damage_gives_an_error_or_a_new_pass_and_never_wrong_elements(path):
    dataset = Dataset.range(12).cache(path, key="a")
    list(dataset)
    whole, refused = path.read_bytes(), 0
    for at in range(10, len(whole), 7):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            try:
                assert list(dataset) == list(range(12))
            except DataLossError as error:
                assert f"{path}: " in str(error)
                refused += 1
    assert refused


def test_refusals(path, tmp_path):
    numbers = Dataset.range(3)
    with pytest.raises(InvalidArgumentError, match="needs key="):
        numbers.cache(path)
    with pytest.raises(InvalidArgumentError, match="give a path"):
        numbers.cache(key="a")
    with pytest.raises(TypeError, match="must be a string"):
        numbers.cache(path, key=1)
    with pytest.raises(InvalidArgumentError, match="is a folder"):
        numbers.cache(tmp_path, key="a")
    with pytest.raises(InvalidArgumentError, match="buffer_size"):
        numbers.cache(path, key="a").shuffle()
    with pytest.raises(TypeError, match=r"cannot store a _thread\.lock"):
        list(numbers.map(lambda _: threading.Lock()).cache(path, key="a"))
    assert os.listdir(path.parent) == []
    path.write_text("precious")
    with pytest.raises(InvalidArgumentError, match="not a cache"):
        list(numbers.cache(path, key="a"))
    assert path.read_text() == "precious"


@pytest.mark.parametrize("where", ["memory", "disk", "deleted"])
async def test_a_pass_resumes_whether_it_was_writing_or_reading(path, where):
    def make():
        if where == "deleted":
            path.unlink(missing_ok=True)
        shuffled = Dataset.range(6).shuffle().map(Counted())
        cached = shuffled.cache() if where == "memory" else shuffled.cache(path, key="a")
        return cached.batch(4).repeat(3)

    seen = await assert_resumes(make)
    assert seen == seen[:2] * 3


async def test_a_cache_in_another_order_is_not_taken_for_the_saved_one():
    first, second = (Dataset.range(30).shuffle().cache() for _ in range(2))
    order = await first.to_list()
    await second.to_list()
    async with first.iterator() as it:
        await read(it, 5)
        assert await outcomes(second, state=await it.save()) == order[5:]


async def test_an_order_that_timing_decided_is_not_guessed(path):
    dataset = Dataset.range(9).map(Counted(), 3, ordered=False).cache(path, key="a")
    order = await dataset.to_list()
    async with dataset.iterator() as it:
        await read(it, 5)
        state = await it.save()
    assert await outcomes(dataset, state=state) == order[5:]
    async with dataset.iterator(state=state) as late, dataset.iterator() as it:
        await read(it, 1)
        path.unlink()
        for refused in it.restore(state), late.get_next():
            with pytest.raises(FailedPreconditionError, match="timing decided its order"):
                await refused
        assert await read(it) == order[1:]


async def test_a_shuffled_cache_of_pure_steps_is_saved_as_positions():
    def make():
        return Dataset.range(9).map(lambda x: np.full(10_000, x)).cache().shuffle(seed=1).repeat(2)

    await assert_resumes(lambda: make().map(lambda row: row[0]))
    async with make().iterator() as it:
        await it.get_next()
        assert len(await it.save()) < 1000
