"""What each source and transformation gives, and what it refuses."""

import asyncio
import collections
import math
import queue
import re

import numpy as np
import pytest

from aiorun import Dataset, InvalidArgumentError, OutOfRangeError
from tests.data.helpers import Failed, assert_resumes, outcomes, plain

Point = collections.namedtuple("Point", "x name")
ten = Dataset.range(10)
unknown = ten.filter(bool)


class MapStyle:
    def __init__(self):
        self.read = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.read.append(index)
        return index * index


def test_sources(tmp_path):
    for name in ("b.txt", "a.txt", "sub/c.txt", "d.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    texts = [str(tmp_path / name) for name in ("a.txt", "b.txt", "sub/c.txt")]
    assert list(Dataset.list_files(tmp_path / "**/*.txt")) == texts
    assert len(Dataset.list_files(tmp_path)) == 4
    assert list(Dataset.range(9, 2, -3)) == [9, 6, 3]
    assert list(Dataset.counter(5, -2).take(4)) == [5, 3, 1, -1]
    assert list(Dataset.from_iterable({"a": 1}.items())) == [("a", 1)]
    assert list(Dataset.from_iterable([None, None])) == [None, None]
    rows = Dataset.from_arrays({"x": np.eye(2), "tags": (["a", "b"], [1, 2])})
    assert plain(list(rows)) == [{"x": [1, 0], "tags": ("a", 1)}, {"x": [0, 1], "tags": ("b", 2)}]


def test_a_map_style_dataset_is_read_only_where_it_is_needed():
    squares = MapStyle()
    values = list(Dataset.from_iterable(squares).shuffle(seed=1).shard(3, 1))
    assert values == [index * index for index in squares.read]
    assert len(values) == 3


def test_batch_stacks_numbers_and_arrays_and_lists_the_rest():
    items = [
        {"point": Point(np.full(2, i, np.float32), str(i)), "n": i, "ids": [i]} for i in (1, 2)
    ]
    (batch,) = Dataset.from_iterable(items).batch(5)
    assert type(batch["point"]) is Point
    assert (batch["point"].x.dtype, batch["n"].dtype) == (np.float32, np.int64)
    assert (batch["point"].name, batch["ids"]) == (["1", "2"], [[1], [2]])


@pytest.mark.parametrize("numbers", [[2**63, 1], [2**63 + 1, -1], [2**70, 0]])
def test_batch_never_rounds_an_integer(numbers):
    assert next(iter(Dataset.from_iterable(numbers).batch(2))).tolist() == numbers


def test_a_batch_is_not_a_view_of_the_source():
    array = np.zeros((40, 2))
    for batch in Dataset.from_arrays(array).batch(4):
        batch += 1
    assert not array.any()


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([np.zeros(2), np.zeros(3)], "padded_batch"),
        ([{"a": 1}, {"b": 1}], "keys"),
        ([(1, 2), (1,)], "a tuple of 2 with a tuple of 1"),
    ],
)
def test_unlike_elements_cannot_share_a_batch(items, message):
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        list(Dataset.from_iterable(items).batch(2))
    assert caught.value.__notes__[0].startswith(f"in batch(2), at element 0; built at {__file__}")


def test_padded_batch():
    rows = Dataset.from_iterable([{"ids": [1, 2], "y": 0}, {"ids": [], "y": 1}])
    (batch,) = rows.padded_batch(2, padding_values={"ids": -1})
    assert plain(batch) == {"ids": [[1, 2], [-1, -1]], "y": [0, 1]}
    assert batch["ids"].dtype == np.int64
    images = Dataset.from_iterable([np.ones((1, 2), np.uint8), np.ones((2, 1), np.uint8)])
    (batch,) = images.padded_batch(2, (None, 3))
    assert batch.tolist() == [[[1, 1, 0], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]]
    with pytest.raises(InvalidArgumentError, match="do not fit"):
        list(images.padded_batch(2, (1, 1)))


def test_buckets_hold_similar_lengths():
    rows = Dataset.from_iterable([[n] * n for n in (1, 4, 2, 3, 1)])
    assert plain(list(rows.bucket_by_sequence_length(len, [3], [2, 2]))) == [
        [[1, 0], [2, 2]],
        [[4, 4, 4, 4], [3, 3, 3, 0]],
        [[1]],
    ]


def test_windows_with_a_stride():
    assert list(Dataset.range(7).window(3, 1, 2, True)) == [[0, 2, 4], [1, 3, 5], [2, 4, 6]]


def test_unique_compares_arrays_by_content():
    arrays = Dataset.from_arrays(np.array([[1, 2], [2, 1], [1, 2]]))
    assert plain(list(arrays.unique())) == [[1, 2], [2, 1]]


def test_zip_by_name():
    rows = Dataset.zip(n=Dataset.counter(), letter=Dataset.from_iterable("ab"))
    assert list(rows) == [{"n": 0, "letter": "a"}, {"n": 1, "letter": "b"}]


def test_mix_follows_its_weights_and_loses_nothing():
    sides = [Dataset.range(3000), Dataset.range(-1, -3001, -1)]
    mixed = list(Dataset.mix(sides, [3, 1], seed=0))
    assert 700 < sum(x >= 0 for x in mixed[:1000]) < 800
    assert [x for x in mixed if x >= 0] == list(range(3000))
    assert len(mixed) == 6000
    assert mixed == list(Dataset.mix(sides, [3, 1], seed=0))
    assert 3000 < len(list(Dataset.mix(sides, [3, 1], seed=0, stop_on_empty=True))) < 4500


@pytest.mark.parametrize("buffer_size", [None, 8])
def test_each_pass_is_a_new_epoch_of_the_seeds_series(buffer_size):
    def make(**options):
        return Dataset.range(30).shuffle(buffer_size, seed=7, **options)

    dataset = make()
    first, second = list(dataset), list(dataset.map(int))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert list(make().repeat(2)) == list(make().repeat().take(60)) == first + second
    assert list(make().iterator(epoch=1)) == second
    assert list(make(reshuffle=False).repeat(2)) == first * 2


def test_a_buffer_looks_no_further_than_its_size():
    assert all(x < i + 5 for i, x in enumerate(Dataset.range(500).shuffle(5)))


@pytest.mark.parametrize("buffer_size", [None, 3])
def test_every_order_is_equally_likely(buffer_size):
    orders = Dataset.range(3).shuffle(buffer_size, seed=0).repeat(600).batch(3, collate=tuple)
    counts = collections.Counter(orders)
    assert len(counts) == 6 and all(65 < count < 135 for count in counts.values())


def test_a_large_shuffle_is_a_permutation_with_no_trend():
    order = np.array(list(Dataset.range(20_001).shuffle(seed=0)))
    assert np.array_equal(np.sort(order), np.arange(20_001))
    for other in (np.arange(20_001), np.roll(order, 1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.03


def test_a_full_shuffle_needs_no_memory():
    assert len(set(Dataset.range(10**15).shuffle().take(1000))) == 1000


def test_a_full_shuffle_reaches_through_maps_slices_and_zips():
    pairs = Dataset.zip(Dataset.range(50).map(str).skip(5), Dataset.range(5, 25)).shuffle(seed=0)
    seen = list(pairs)
    assert seen != sorted(seen, key=lambda pair: pair[1]) == [(str(x), x) for x in range(5, 25)]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("source", [Dataset.range(100), Dataset.range(100).filter(lambda x: True)])
def test_the_parts_of_a_split_never_overlap(source, seed):
    train, test = (set(part.shuffle(9).repeat(3)) for part in source.split([0.8, 0.2], seed))
    assert train | test == set(range(100)) and not train & test
    assert len(train) == 80 if source.cardinality() else 65 < len(train) < 95


async def test_a_split_has_the_same_sides_in_another_process():
    def side(index):
        return set(Dataset.range(100).split([0.8, 0.2], seed=3)[index].shuffle().repeat(3))

    train = await Dataset.range(1).map(side, on="process").single()
    test = await Dataset.range(1, 2).map(side, on="thread").single()
    assert (len(train), train ^ test) == (80, set(range(100)))


async def test_records_that_fail_to_decode_raise_or_are_skipped_and_reported():
    records = Dataset.from_iterable([b"\xff" if i in (4, 9) else b"ok" for i in range(20)])
    with pytest.raises(UnicodeDecodeError):
        await records.map(bytes.decode).to_list()
    notes = []
    texts = records.map(bytes.decode, on_error=lambda _, error: notes.extend(error.__notes__))
    assert await texts.to_list() == ["ok"] * 18
    assert [re.search(r"element (\d+)", note)[1] for note in notes] == ["4", "9"]


@pytest.mark.parametrize("source", [Dataset.range(101), Dataset.range(101).map(int)])
def test_shards_cover_the_input_once_or_have_equal_sizes(source):
    assert sorted(x for index in range(4) for x in source.shard(4, index)) == list(range(101))
    even = [list(source.shard(4, index, even=True)) for index in range(4)]
    assert even == [list(range(index, 100, 4)) for index in range(4)]


async def test_a_cache_keeps_only_a_whole_pass_without_errors():
    calls = []

    def load(x):
        calls.append(x)
        return {}[x] if len(calls) == 4 else np.full(1, x)

    cached = Dataset.range(3).map(load).cache()
    assert await outcomes(cached.take(1)) == [[0]]
    assert await outcomes(cached) == [[0], [1], Failed(KeyError(2))]
    for _ in range(3):
        assert await outcomes(cached.map(lambda x: np.add(x, 1, out=x))) == [[1], [2], [3]]
    assert len(calls) == 7
    assert sorted(await outcomes(cached.shuffle())) == [[0], [1], [2]]


async def test_ignore_errors_goes_by_type_up_to_a_limit():
    failing = Dataset.range(6).map(lambda x: {}[x] if x % 2 else 1 // x)
    assert await outcomes(failing.ignore_errors(ArithmeticError).ignore_errors(limit=2)) == [
        0,
        0,
        Failed(KeyError(5)),
    ]


async def test_reduce_and_single():
    assert await ten.reduce(lambda total, x: total + x, 100) == 145
    assert await ten.reduce(lambda total, x: asyncio.sleep(0, total + x), 0) == 45
    assert await ten.skip(9).single() == 9
    with pytest.raises(OutOfRangeError, match="empty"):
        await ten.take(0).single()
    with pytest.raises(InvalidArgumentError, match="more than one"):
        await Dataset.counter().single()


def test_repeating_nothing_ends():
    assert list(ten.filter(lambda x: False).repeat()) == []


@pytest.mark.parametrize(
    ("dataset", "size"),
    [
        (ten.map(str).batch(4), 3),
        (ten.batch(4, drop_remainder=True).repeat(2), 4),
        (ten.map(str).skip(3).shard(3, 0).take(9), 3),
        (ten.window(3, 2), 5),
        (ten.window(3, 2, 2, drop_remainder=True), 3),
        (Dataset.zip(ten, Dataset.counter()).concatenate(ten), 20),
        (ten.take(0).repeat(), 0),
        (Dataset.counter().take(3), 3),
        (unknown.repeat(), math.inf),
        (unknown.take(3), None),
        (Dataset.zip(ten, unknown), None),
    ],
    ids=repr,
)
def test_cardinality(dataset, size):
    assert dataset.cardinality() == size
    if isinstance(size, int):
        assert len(dataset) == size == sum(1 for _ in dataset)
    else:
        with pytest.raises(TypeError, match=r"unknown|infinite"):
            len(dataset)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ten.take(0).concatenate(ten, Dataset.from_arrays(np.arange(20, 25)).skip(1)),
        lambda: ten.map(str).enumerate(5).map(list),
        lambda: ten.map(lambda x: 60 // (x % 7), on_error=lambda x, error: None).map(str),
        lambda: ten.map(lambda x: 60 // (x % 7)).ignore_errors(),
    ],
)
async def test_a_full_shuffle_follows_concatenate_enumerate_and_dropped_errors(make):
    plain_order = await outcomes(make())
    shuffled = await assert_resumes(lambda: make().shuffle(seed=0), every=4)
    assert shuffled != plain_order
    assert sorted(shuffled) == sorted(plain_order)


@pytest.mark.parametrize("endless", [Dataset.counter().map(str), unknown.repeat()], ids=repr)
async def test_an_endless_dataset_is_not_put_in_a_list(endless):
    with pytest.raises(InvalidArgumentError, match=r"take\(n\)"):
        await endless.to_list()
    assert len(await endless.take(3).to_list()) == 3


@pytest.mark.parametrize("items", [[1, "a"], [[1], [1, 2]], [["a"], ["b"]]])
def test_from_arrays_converts_only_lists_that_are_arrays_of_numbers(items):
    assert [(type(x), x) for x in Dataset.from_arrays(items)] == [(type(x), x) for x in items]


def test_from_arrays_does_not_take_a_data_frames_names_for_its_rows():
    class Frame(collections.UserList):
        ndim, columns = 2, ("a",)

    with pytest.raises(InvalidArgumentError, match="to_numpy"):
        Dataset.from_arrays(Frame("a"))


def test_a_dtypes_byte_order_does_not_depend_on_chunks():
    rows = Dataset.from_arrays(np.zeros((40, 2), ">i4"))
    assert {batch.dtype for batch in rows.batch(3)} == {np.dtype("i4")}
    arrays = Dataset.from_iterable([np.zeros((2, 2), ">i4")] * 40)
    assert {row.dtype.str for row in arrays.unbatch()} == {">i4"}


def test_flat_map_gives_the_rows_of_arrays():
    rows = ten.flat_map(lambda x: np.full((x % 3, 1 + x // 5), x))
    assert plain(list(rows)) == [[x] * (1 + x // 5) for x in range(10) for _ in range(x % 3)]


def test_unique_compares_sets_and_arrays_of_objects_by_content():
    items = [{1}, {1}, np.array([[1], None], object), np.array([[1], None], object)]
    assert len(list(Dataset.from_iterable(items).unique())) == 2


def test_a_tensors_rows_are_shuffled_joined_and_batched_like_an_arrays():
    torch = pytest.importorskip("torch")
    x, y = np.arange(600.0).reshape(3, 200).T, np.arange(200)

    def through(*arrays):
        rows = Dataset.from_arrays(*arrays)
        mixed = rows.concatenate(rows.skip(190)).shuffle(seed=1).cache().repeat(2)
        return mixed.batch(7), mixed.map(lambda row: row[0] + row[1], pure=True)

    batches, sums = through(x, y)
    tensor_batches, tensor_sums = through(torch.from_numpy(x), torch.from_numpy(y))
    assert [row.tolist() for row in tensor_sums] == plain(list(sums))
    for (rows, labels), expected in zip(tensor_batches, batches, strict=True):
        assert rows.is_contiguous() and (rows.tolist(), labels.tolist()) == plain(expected)
        assert rows[:, 0].tolist() == labels.tolist()
        rows += 1
    assert x[:, 0].tolist() == y.tolist()


def test_tensors_are_padded_and_compared_by_content():
    torch = pytest.importorskip("torch")
    tensors = Dataset.from_iterable([torch.ones(n, dtype=torch.bfloat16) for n in (1, 2, 1)])
    (batch,) = tensors.unique().padded_batch(3, padding_values=-1)
    assert (batch.dtype, batch.tolist()) == (torch.bfloat16, [[1, -1], [1, 1]])
    with pytest.raises(TypeError, match="item"):
        list(tensors.group_by_window(torch.sum, 2))


@pytest.mark.parametrize(("item", "values"), [({"ids": [1]}, {"id": 9}), (([1], [1]), (9,))])
def test_padding_options_must_follow_the_elements(item, values):
    with pytest.raises(InvalidArgumentError, match="does not match"):
        list(Dataset.from_iterable([item]).padded_batch(1, padding_values=values))


async def fetch(x):
    return x


@pytest.mark.parametrize(
    ("build", "cure"),
    [
        (lambda: Dataset([1]), "from_iterable"),
        (lambda: Dataset.from_iterable(queue.Queue()), r"iter\(queue.get"),
        (lambda: Dataset.from_iterable(fetch), "from_generator"),
        (lambda: Dataset.from_generator(x for x in ()), "must be a function"),
        (lambda: Dataset.from_arrays(np.zeros(2), np.zeros(3)), r"\[2, 3\]"),
        (lambda: Dataset.list_files("no/such/*.txt"), "no file matches"),
        (lambda: Dataset.zip(ten, [1]), "from_iterable"),
        (lambda: Dataset.mix([ten], [1, 2]), "a finite weight for each"),
        (lambda: ten.map(fetch, on="process"), "runs on the loop"),
        (lambda: ten.map(str, on="gpu"), "'thread'"),
        (lambda: ten.map(str, concurrency=0), "at least 1"),
        (lambda: ten.filter(bool, workers=2), "concurrency"),
        (lambda: ten.batch(2.5), "whole number"),
        (lambda: ten.shard(2, 2), "0 to 1"),
        (lambda: ten.shuffle(seed=0).skip(8), "split"),
        (lambda: ten.shuffle().shard(2, 0), "seed"),
        (lambda: ten.shuffle(seed=0).split([0.5, 0.5]), "split first"),
        (lambda: ten.split([0.5, 0.4]), "add up to 1"),
        (lambda: unknown.shuffle(), r"shuffle\(buffer_size\)"),
        (lambda: Dataset.from_iterable(iter([1])).repeat(2), "from_generator"),
        (lambda: ten.interleave(range, 2, concurrency=3), "cycle_length"),
        (lambda: ten.bucket_by_sequence_length(len, [2], [1]), "2 buckets"),
        (lambda: ten.ignore_errors("KeyError"), "exception classes"),
        (lambda: ten.apply(len), "must return a Dataset"),
    ],
)
def test_a_bad_argument_is_refused_where_it_is_passed(build, cure):
    with pytest.raises((TypeError, InvalidArgumentError), match=cure):
        build()


@pytest.mark.parametrize("concurrency", [None, 2])
def test_an_error_in_interleave_names_its_elements_position(concurrency):
    with pytest.raises(ZeroDivisionError) as caught:
        list(ten.interleave(lambda x: [1 / (x - 3)], concurrency=concurrency))
    assert "at element 3;" in caught.value.__notes__[0]


async def test_to_list_runs_nothing_past_an_error_between_inner_pipelines():
    called = []

    def inner(x):
        called.append(x)
        yield 1 / (x - 3)

    with pytest.raises(ZeroDivisionError):
        await ten.flat_map(inner).to_list()
    assert called == [0, 1, 2, 3]


@pytest.mark.parametrize("combine", [Dataset.zip, lambda only: Dataset.mix([only])])
def test_a_combination_of_one_input_is_optimized_like_any_other(combine, caplog):
    assert "in parallel" in combine(Dataset.range(3).map(abs)).explain()
    assert not caplog.records
