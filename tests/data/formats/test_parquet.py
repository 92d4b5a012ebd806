import datetime
import decimal

import numpy as np
import pytest

from aiorun import DataLossError, Dataset

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [{"id": i, "a.b": f"n{i}" if i % 3 else None, "a": {"b": [i] * (i % 3)}} for i in range(20)]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=5, write_page_checksum=True)
    return path


def damage(path, group, column=0):
    chunk = pq.read_metadata(path).row_group(group).column(column)
    data = bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)


async def test_rows_read_and_resume(path, assert_resumes):
    assert await assert_resumes(Dataset.read_parquet(path)) == ROWS


async def test_resume_deep_inside_one_row_group(path, assert_resumes):
    pq.write_table(pa.table({"id": range(5000)}), path)
    rows = await assert_resumes(Dataset.read_parquet(path).shard(2, 1), step=1100)
    assert rows == [{"id": i} for i in range(2500, 5000)]


def test_only_the_chosen_columns_are_read_in_their_order(path):
    damage(path, group=0)
    rows = Dataset.read_parquet(path, columns=["a", "a.b"])
    assert [list(row.items()) for row in rows] == [[("a", r["a"]), ("a.b", r["a.b"])] for r in ROWS]


async def test_a_corrupt_page_is_an_error_only_to_the_shard_that_needs_it(path, entries):
    damage(path, group=1)
    *rows, error = await entries(Dataset.read_parquet(path).shard(2, 0))
    assert rows == ROWS[:5]
    assert f"{path}, from row 6: cannot read this as Parquet" in error
    assert await entries(Dataset.read_parquet(path).shard(2, 1)) == ROWS[10:]


def test_broken_files_and_columns(path):
    with pytest.raises(DataLossError, match=r"rows\.parquet: no column 'ID' among \['id'"):
        list(Dataset.read_parquet(path, columns=["id", "ID"]))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataLossError, match=r"rows\.parquet: cannot read this as Parquet"):
        list(Dataset.read_parquet(path))
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), path)
    with pytest.raises(DataLossError, match="more than one column is named 'a'"):
        list(Dataset.read_parquet(path))


async def test_a_shuffle_buffer_of_times_and_decimals_can_be_saved(path, assert_resumes):
    table = {
        "at": pa.array(range(6), pa.timestamp("s", "Europe/Berlin")),
        "day": pa.array(range(6), pa.date32()),
        "price": [decimal.Decimal(n) / 4 for n in range(6)],
    }
    pq.write_table(pa.table(table), path)
    seen = []  # an effect, so that the rows are stored instead of read again
    rows = Dataset.read_parquet(path).map(lambda row: seen.append(row) or row)
    assert len(await assert_resumes(rows.shuffle(4, seed=0))) == 6


def test_nanoseconds_are_kept(path):
    times = pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC"))
    pq.write_table(pa.table({"at": times}), path)
    first, missing = [row["at"] for row in Dataset.read_parquet(path)]
    assert first == np.datetime64("2023-11-14T22:13:20.123456789")
    assert np.isnat(missing)


def test_sparks_timestamps_reach_past_the_range_of_nanoseconds(path):
    rows = [{"until": datetime.datetime(9999, 12, 31)}]
    pq.write_table(pa.Table.from_pylist(rows), path, use_deprecated_int96_timestamps=True)
    assert list(Dataset.read_parquet(path)) == rows


def test_a_value_that_python_cannot_hold_names_its_column(path):
    pq.write_table(pa.table({"day": pa.array([2**30], pa.date32())}), path)
    with pytest.raises(DataLossError, match=r"rows\.parquet: Python cannot hold a value of 'day'"):
        list(Dataset.read_parquet(path))
