import gzip
import io

import pytest

from aiorun import Dataset, InvalidArgumentError, Iterator

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def options():
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    server.stop()


@pytest.fixture(scope="module")
def s3(options):
    s3 = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    s3.call_s3("create_bucket", Bucket="bucket")
    return s3


async def test_a_glob_of_objects_resumes_until_one_changes(s3, options, entries):
    s3.pipe({"bucket/2.jsonl.gz": gzip.compress(b"3\n4\n"), "bucket/1.jsonl": b"1\n2\n"})
    dataset = Dataset.read_jsonl("s3://bucket/*.jsonl*", storage_options=options)
    async with dataset.iterator() as iterator:
        assert [await iterator.get_next() for _ in range(3)] == [1, 2, 3]
        state = await iterator.save()
    assert await entries(dataset, state) == [4]
    assert b"dummy" not in state
    s3.pipe("bucket/1.jsonl", b"5\n6\n")
    with pytest.raises(InvalidArgumentError, match="names, sizes and times"):
        await Iterator().initialize(dataset, state=state)
    with pytest.raises(InvalidArgumentError, match=r"s3://bucket/\*\.csv"):
        await Dataset.read_csv("s3://bucket/*.csv", storage_options=options).to_list()


def test_list_files_gives_urls_that_the_readers_take(s3, options):
    s3.pipe({"bucket/logs/b": b"2\n", "bucket/logs/deep/a": b"1\n"})
    for pattern in "s3://bucket/logs/", "s3://bucket/logs/**":
        urls = Dataset.list_files(pattern, storage_options=options)
        assert list(urls) == ["s3://bucket/logs/b", "s3://bucket/logs/deep/a"]
    assert list(Dataset.read_jsonl(urls, storage_options=options)) == [2, 1]


def test_parquet(s3, options):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"a": [1, 2], "b": [3, 4]}), data := io.BytesIO())
    s3.pipe("bucket/t.parquet", data.getvalue())
    dataset = Dataset.read_parquet("s3://bucket/t.parquet", columns=["b"], storage_options=options)
    assert list(dataset) == [{"b": 3}, {"b": 4}]
