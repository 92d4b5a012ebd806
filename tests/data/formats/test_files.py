import asyncio
import bz2
import gzip
import lzma
import os
import random
import shutil
import sys
import threading
import zlib

import pytest

from aiorun import DataLossError, Dataset, FailedPreconditionError, InvalidArgumentError


def zstd(data):
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return pytest.importorskip(module).compress(data)


COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zlib": zlib.compress,
    ".zst": zstd,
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
    with pytest.raises(FileNotFoundError, match=r"No file matches.*\*\.csv"):
        list(Dataset.read_lines(tmp_path / "*.csv"))
    with pytest.raises(FileNotFoundError, match="absent"):
        next(iter(Dataset.read_lines([write("a"), tmp_path / "absent"])))
    with pytest.raises(IsADirectoryError, match="pass a glob"):
        list(Dataset.read_lines(tmp_path))
    with pytest.raises(InvalidArgumentError, match="pipe or device"):
        list(Dataset.read_lines(os.devnull))
    with pytest.raises(InvalidArgumentError, match="empty"):
        Dataset.read_lines([])
    with pytest.raises(TypeError, match="paths must be"):
        Dataset.read_lines(b"data")


@pytest.mark.parametrize("suffix", COMPRESS)
async def test_compressed_files_resume_and_never_end_early(write, entries, assert_resumes, suffix):
    pytest.importorskip("fsspec")
    lines = [random.Random(i).randbytes(20).hex() for i in range(30)]
    data = COMPRESS[suffix]("\n".join(lines).encode())
    dataset = Dataset.read_lines(write(data, f"data{suffix}"), max_record_bytes=100)
    assert await assert_resumes(dataset, step=9) == lines
    for broken in data[: len(data) // 2], data[:-1], data[:-5] + bytes(5), b"plain text":
        write(broken, f"data{suffix}")
        *found, error = await entries(dataset)
        assert error.startswith("DataLossError: ")
        assert f"data{suffix}, " in error
        assert found == lines[: len(found)]


def test_compression_that_the_name_hides(write):
    pytest.importorskip("fsspec")
    path = write(gzip.compress(b"a\n"))
    with pytest.raises(DataLossError, match="pass compression='gzip'"):
        list(Dataset.read_lines(path))
    assert list(Dataset.read_lines(path, compression="gzip")) == ["a"]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
async def test_shards_hold_each_record_once(write, tmp_path, assert_resumes, kind, count):
    for i, ids in enumerate([range(40), range(40, 70), range(70, 101)]):
        write("id\n" * (kind == "csv") + "".join(f"{n}\n" for n in ids), f"{i}.part")
    found = []
    for index in range(count):
        shard = getattr(Dataset, f"read_{kind}")(tmp_path / "*.part", shard=(count, index))
        records = await assert_resumes(shard, step=17)
        assert len(records) > 101 / count / 2
        found += [int(record["id"]) if kind == "csv" else record for record in records]
    assert sorted(found) == list(range(101))


async def test_a_bad_record_goes_to_one_shard(write, assert_resumes):
    path = write("a,b\n0,0\n1\n2,2\n3,3\n")
    even, odd = [await assert_resumes(Dataset.read_csv(path, shard=(2, i))) for i in range(2)]
    assert [row["a"] for row in (*even, odd[1])] == ["0", "2", "3"]
    assert "line 3" in odd[0]


async def test_a_state_is_refused_once_the_files_change(write, tmp_path, entries):
    path = write("a\nb\n", "1.txt")
    dataset = Dataset.read_lines(tmp_path / "*.txt")
    async with dataset.iterator() as iterator:
        await iterator.get_next()
        state = await iterator.save()
        added = write("c\n", "2.txt")
        with pytest.raises(InvalidArgumentError, match="names, sizes and times"):
            await iterator.restore(state)
        assert await iterator.get_next() == "b"
    added.unlink()
    assert await entries(dataset, state) == ["b"]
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
        (tmp_path / "away").rename(paths[1])
        rest = await entries(dataset, await iterator.save())
    assert (count + len(rest), rest[-1]) == (5001, "last")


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
        ("fsspec.compression", "read_lines", "data.gz", "files"),
    ],
)
def test_a_missing_library_names_its_extra(write, monkeypatch, module, read, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "aiorun-dataflow\[{extra}\]"'):
        list(getattr(Dataset, read)(write("", name)))
