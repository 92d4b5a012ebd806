import asyncio
import bz2
import gzip
import lzma
import os
import random
import shutil
import sys
import tarfile
import threading
import zipfile
import zlib

import pytest

from aiorun import DataLossError, Dataset, FailedPreconditionError, InvalidArgumentError

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zlib": zlib.compress,
    ".zst": lambda data: pytest.importorskip(ZSTD).compress(data),
}


async def test_globs_are_sorted_and_lists_keep_their_order(write, tmp_path, assert_resumes):
    (tmp_path / "folder.txt").mkdir()
    b, a, odd = write("b1\nb2", "b.txt"), write("a", "a.txt"), write("odd", "x[1].log")
    write("", "aa.txt")
    write("c", "folder.txt/c.txt")
    assert await assert_resumes(Dataset.read_lines(tmp_path / "*.txt")) == ["a", "b1", "b2"]
    assert await Dataset.read_lines(f"{tmp_path}/**/[ac].txt").to_list() == ["a", "c"]
    assert await Dataset.read_lines([odd, b, str(a)]).to_list() == ["odd", "b1", "b2", "a"]
    assert await Dataset.read_lines(iter([b, a])).to_list() == ["a", "b1", "b2"]


def test_relative_paths_are_fixed_when_the_dataset_is_made(write, tmp_path, monkeypatch):
    write("a", "a.txt")
    monkeypatch.chdir(tmp_path)
    dataset = Dataset.read_lines("*.txt")
    monkeypatch.chdir(tmp_path.parent)
    assert list(dataset) == ["a"]


def test_paths_that_give_no_file(tmp_path, write):
    with pytest.raises(InvalidArgumentError, match=r"no file matches.*\*\.csv"):
        list(Dataset.read_lines(tmp_path / "*.csv"))
    with pytest.raises(InvalidArgumentError, match="absent"):
        next(iter(Dataset.read_lines([write("a"), tmp_path / "absent"])))
    (tmp_path / "broken.link").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"broken\.link"):
        list(Dataset.read_lines(tmp_path))
    with pytest.raises(InvalidArgumentError, match="pipe or device"):
        list(Dataset.read_lines(os.devnull))
    with pytest.raises(InvalidArgumentError, match="empty"):
        Dataset.read_lines([])
    with pytest.raises(TypeError, match="paths must be"):
        Dataset.read_lines(b"data")


@pytest.mark.parametrize("suffix", COMPRESS)
async def test_compressed_files_resume_and_never_end_early(write, entries, assert_resumes, suffix):
    lines = [random.Random(i).randbytes(20).hex() for i in range(30)]
    data = COMPRESS[suffix]("\n".join(lines).encode())
    dataset = Dataset.read_lines(write(data, f"data{suffix}"), max_record_bytes=100)
    assert await assert_resumes(dataset, step=9) == lines
    for broken in data[: len(data) // 2], data[:-1], data[:-5] + bytes(5), b"plain text", b"":
        write(broken, f"data{suffix}")
        *found, error = await entries(dataset)
        assert error.startswith("DataLossError: ")
        assert f"data{suffix}, " in error
        assert found == lines[: len(found)]


@pytest.mark.parametrize("suffix", COMPRESS)
async def test_joined_streams_are_read_whole_or_give_an_error(write, entries, suffix):
    first, second = COMPRESS[suffix](b"a\n"), COMPRESS[suffix](b"b\n")
    dataset = Dataset.read_lines(write(first + bytes(4) + second + bytes(4), f"data{suffix}"))
    assert await entries(dataset) == ["a", "b"]
    for damaged in b"?" + second[1:], second[:3], second[:-1]:
        write(first + damaged, f"data{suffix}")
        *found, error = await entries(dataset)
        assert found in (["a"], ["a", "b"])
        assert error.startswith("DataLossError: ")


@pytest.mark.parametrize("suffix", COMPRESS)
async def test_a_compressed_file_of_many_blocks_resumes(write, assert_resumes, suffix):
    rng = random.Random(0)
    rows = [{"id": rng.randbytes(150).hex(), "text": "x" * 3000} for _ in range(250)]
    text = "id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in rows)
    dataset = Dataset.read_csv(write(COMPRESS[suffix](text.encode()), f"data{suffix}"))
    assert await assert_resumes(dataset, step=200) == rows


def test_compression_that_the_name_hides(write):
    for name, compress in ("gzip", gzip.compress), ("bz2", bz2.compress):
        path = write(compress(b"a\n"))
        with pytest.raises(DataLossError, match=f"pass compression='{name}'"):
            list(Dataset.read_lines(path, encoding="latin-1"))
        assert list(Dataset.read_lines(path, compression=name)) == ["a"]
    assert list(Dataset.read_lines(write("BZh9 is text"))) == ["BZh9 is text"]


def test_a_zip_archive_is_refused_with_advice_that_works(tmp_path):
    pytest.importorskip("fsspec")
    with zipfile.ZipFile(path := tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", "a\n1\n")
        archive.writestr("__MACOSX/._rows.csv", b"\0\5\x16\7")
    with pytest.raises(DataLossError, match=r"spreadsheet or a zip archive.*'zip://\*\*::'"):
        list(Dataset.read_csv(path))
    url = f"zip://**::{path.as_uri()}"
    assert list(Dataset.read_csv(url)) == [{"a": "1"}]
    assert list(Dataset.list_files(url).flat_map(Dataset.read_csv)) == [{"a": "1"}]


def test_a_tar_archive_is_refused_with_advice_that_works(write, tmp_path):
    pytest.importorskip("fsspec")
    with tarfile.open(path := tmp_path / "rows.tar.gz", "w:gz") as archive:
        archive.add(write("a\n1\n"), "folder/rows.csv")
    with pytest.raises(DataLossError, match=r"a tar archive.*'tar://\*\*::'"):
        list(Dataset.read_lines(path))
    assert list(Dataset.read_csv(f"tar://**::{path}")) == [{"a": "1"}]


@pytest.mark.parametrize(("kind", "form"), [("zip", "zip"), ("tar", "tar"), ("tar", "gztar")])
def test_a_cut_archive_is_lost_data(write, tmp_path, kind, form):
    pytest.importorskip("fsspec")
    write(random.Random(0).randbytes(20_000).hex())
    path = shutil.make_archive(tmp_path / "archive", form, tmp_path, "data")
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(DataLossError, match=r"archive\..*: the archive is cut short"):
        list(Dataset.read_lines(f"{kind}://*::{path}"))


def test_what_spark_leaves_beside_its_output_is_not_data(write, tmp_path):
    for name in "_SUCCESS", "_metadata", "_committed_12", "_rows", "my_metadata":
        write(name, name)
    assert list(Dataset.read_lines(tmp_path)) == ["_rows", "my_metadata"]
    assert list(Dataset.read_lines(tmp_path / "_SUCCESS")) == ["_SUCCESS"]


def test_readers_and_list_files_find_the_same_files(write, tmp_path):
    (tmp_path / "sub").mkdir()
    a, b, c = [
        str(write(str(tmp_path / name), name)) for name in ("a.txt", "b[1].log", "sub/c.txt")
    ]
    for patterns, expected in [
        (tmp_path, [a, b, c]),
        (b, [b]),
        ([tmp_path / "**/*.txt", tmp_path / "*"], [a, c, b]),
        ([c, a, c], [c, a, c]),
    ]:
        assert list(Dataset.list_files(patterns)) == list(Dataset.read_lines(patterns)) == expected


def test_each_pass_lists_the_files_again(write, tmp_path):
    write("a", "1.txt")
    direct = Dataset.read_lines(tmp_path)
    inner = Dataset.range(1).flat_map(lambda _: direct)
    assert list(direct) == list(inner) == ["a"]
    write("b", "2.txt")
    assert list(direct) == list(inner) == ["a", "b"]


def test_a_shard_does_not_read_the_other_shares(write):
    paths = [write("a\n1\n2\n", "1.csv"), write(b"junk", "2.csv.gz")]
    assert list(Dataset.read_csv(paths).shard(2, 0)) == [{"a": "1"}, {"a": "2"}]
    halves = Dataset.read_lines(write(b"a\nb\n\xff\n"))
    assert list(halves.shard(2, 0)) == ["a", "b"]


def test_files_are_dealt_by_size(write, tmp_path):
    for name, rows in enumerate([0, 30, 2, 30, 2, 0, 100]):
        write("a\n" * bool(rows) + "1\n" * rows, f"{name}.csv")
    assert [len(list(Dataset.read_csv(tmp_path).shard(2, i))) for i in range(2)] == [82, 82]


def test_shards_of_shards_and_even_shards(write):
    numbers = Dataset.read_jsonl(write("".join(f"{n}\n" for n in range(101))))
    parts = [numbers.shard(2, node).shard(3, rank) for node in range(2) for rank in range(3)]
    assert sorted(n for part in parts for n in part) == list(range(101))
    assert list(numbers.shard(4, 1, even=True)) == list(range(1, 100, 4))


def test_shards_that_would_not_line_up_cannot_be_zipped(write):
    left = Dataset.read_lines(write("a long line\nb\nc\nd\n", "left"))
    right = Dataset.read_lines(write("1\n2\n3\n4\n", "right"))
    for other in right, Dataset.range(4):
        with pytest.raises(InvalidArgumentError, match="zip first"):
            Dataset.zip(left.shard(2, 1).map(str.upper), other.shard(2, 1))
    assert list(Dataset.zip(left, right).shard(2, 1)) == [("b", "2"), ("d", "4")]
    share = right.shard(2, 1)
    assert list(Dataset.zip(share, share.map(int))) == [("4", 4)]


async def test_a_file_that_interleave_was_reading_is_refused_once_it_changes(write, entries):
    dataset = Dataset.list_files(write("a\nb\nc\n")).interleave(Dataset.read_lines)
    async with dataset.iterator() as iterator:
        await iterator.get_next()
        state = await iterator.save()
    write("x\ny\n")
    with pytest.raises(InvalidArgumentError, match="data has changed"):
        await entries(dataset, state)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_101_ids_in_3_files_appear_once_in_4_shards(write, tmp_path, workers):
    for i, ids in enumerate([range(40), range(40, 70), range(70, 101)]):
        write("".join(f"{n}\n" for n in ids), f"{i}.jsonl")
    files = Dataset.list_files(tmp_path)
    for dataset in (
        Dataset.read_jsonl(tmp_path),
        files.interleave(Dataset.read_jsonl, cycle_length=5, concurrency=workers),
    ):
        shards = [dataset.shard(4, index).map(int, concurrency=workers) for index in range(4)]
        assert sorted(n for shard in shards for n in shard) == list(range(101))


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
async def test_shards_hold_each_record_once(write, tmp_path, assert_resumes, kind, count):
    for i, ids in enumerate([range(40), range(40, 70), range(70, 101)]):
        write("id\n" * (kind == "csv") + "".join(f"{n}\n" for n in ids), f"{i}.part")
    found = []
    for index in range(count):
        shard = getattr(Dataset, f"read_{kind}")(tmp_path / "*.part").shard(count, index)
        records = await assert_resumes(shard, step=17)
        assert len(records) > 101 / count / 2
        found += [int(record["id"]) if kind == "csv" else record for record in records]
    assert sorted(found) == list(range(101))


async def test_a_bad_record_goes_to_one_shard(write, assert_resumes):
    path = write("a,b\n0,0\n1\n2,2\n3,3\n")
    even, odd = [await assert_resumes(Dataset.read_csv(path).shard(2, i)) for i in range(2)]
    assert [row["a"] for row in (*even, odd[1])] == ["0", "2", "3"]
    assert "line 3" in odd[0]


async def test_a_state_is_refused_once_the_files_change(write, tmp_path, entries):
    path = write("a\nb\n", "1.txt")
    dataset = Dataset.read_lines(tmp_path / "*.txt")
    async with dataset.iterator() as iterator:
        await iterator.get_next()
        added = write("c\n", "2.txt")
        state = await iterator.save()
        with pytest.raises(InvalidArgumentError, match="names, sizes and times"):
            await iterator.restore(state)
        assert await iterator.get_next() == "b"
    added.unlink()
    assert await entries(dataset, state) == ["b"]
    with pytest.raises(InvalidArgumentError, match=r"shard\(2, 0\)"):
        await entries(dataset.shard(2, 0), state)
    with pytest.raises(InvalidArgumentError, match="skip_blank=False"):
        await entries(Dataset.read_lines(path, skip_blank=False), state)
    (tmp_path / "moved").mkdir()
    moved = Dataset.read_lines(shutil.copy2(path, tmp_path / "moved"), max_record_bytes=9)
    assert await entries(moved, state) == ["b"]
    os.utime(write("x\ny\n", "1.txt"), (1, 1))
    with pytest.raises(InvalidArgumentError, match="names, sizes and times"):
        await entries(dataset, state)


async def test_resume_through_later_stages(write, tmp_path, assert_resumes):
    paths = [write("".join(f"{i}{n}\n" for n in range(9)), f"{i}.txt") for i in range(1, 4)]
    shuffled = Dataset.read_jsonl(paths).shuffle(5, seed=1).repeat(2).batch(4, collate=list)
    assert len(await assert_resumes(shuffled)) == 14
    mixed = Dataset.list_files(tmp_path / "*.txt").interleave(Dataset.read_lines, cycle_length=2)
    assert (await assert_resumes(mixed, step=4))[:3] == ["10", "20", "11"]


async def test_a_lost_file_is_not_an_error_to_ignore_and_loses_nothing(write, tmp_path, entries):
    paths = [write(("x" * 1023 + "\n") * 5000, "1.txt"), write("last", "2.txt")]
    dataset, count = Dataset.read_lines(paths).ignore_errors(), 1
    async with dataset.iterator() as iterator:
        await iterator.get_next()
        paths[1].rename(tmp_path / "away")
        with pytest.raises(FileNotFoundError, match=r"2\.txt"):
            async for _ in iterator:
                count += 1
        state = await iterator.save()
    (tmp_path / "away").rename(paths[1])
    rest = await entries(dataset, state)
    assert (count + len(rest), rest[-1]) == (5001, "last")


def test_the_small_files_before_a_lost_one_are_delivered(write):
    paths = [write(f"a\n{n}\n", f"{n}.csv") for n in range(3)]
    rows = iter(Dataset.read_csv(paths, types={"a": lambda a: paths[2].unlink(True) or int(a)}))
    assert [next(rows), next(rows)] == [{"a": 0}, {"a": 1}]
    with pytest.raises(FileNotFoundError, match=r"2\.csv"):
        next(rows)


async def test_reading_is_off_the_loop_bounded_and_closes_the_file(write):
    psutil = pytest.importorskip("psutil")
    path, threads = write("a,b\n" + ("1," + "x" * 1021 + "\n") * 20_000), []
    dataset = Dataset.read_csv(path, types={"a": lambda _: threads.append(threading.get_ident())})
    async with dataset.iterator() as iterator:
        await iterator.get_next()
    while str(path) in [file.path for file in psutil.Process().open_files()]:
        await asyncio.sleep(0)  # a read that was under way closes it
    assert 0 < len(threads) < 5000
    assert threading.get_ident() not in threads


async def test_a_file_that_is_cut_while_it_is_read_does_not_end_quietly(write):
    path = write(("x" * 1023 + "\n") * 20_000)
    async with Dataset.read_lines(path).iterator() as iterator:
        await iterator.get_next()
        os.truncate(path, 0)
        with pytest.raises(FailedPreconditionError, match="has changed since iteration began"):
            async for _ in iterator:
                pass


@pytest.mark.parametrize(
    ("module", "read", "name", "extra"),
    [
        ("pyarrow.parquet", "read_parquet", "data", "parquet"),
        ("google_crc32c", "read_tfrecord", "data", "tfrecord"),
        (ZSTD, "read_lines", "data.zst", "files"),
    ],
)
def test_a_missing_library_names_its_extra(write, monkeypatch, module, read, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "aiorun-dataflow\[{extra}\]"'):
        list(getattr(Dataset, read)(write("x", name)))
