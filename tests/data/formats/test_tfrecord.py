from pathlib import Path

import numpy as np
import pytest

from aiorun import DataLossError, Dataset, parse_example
from aiorun.graph.purity import prove

pytest.importorskip("google_crc32c")
pytest.importorskip("google.protobuf")

FIXTURES = Path(__file__).with_name("fixtures")
EMPTY = bytes.fromhex("0000000000000000 29039807 d8ea82a2")
ABC = bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")


@pytest.mark.parametrize("suffix", ["", ".gz", ".zlib"])
async def test_reads_what_tensorflow_wrote(suffix, assert_resumes):
    records = Dataset.read_tfrecord(FIXTURES / f"examples.tfrecord{suffix}")
    assert len(await assert_resumes(records)) == 5
    for i, example in enumerate(await records.map(parse_example).to_list()):
        assert [(name, array.dtype, array.tolist()) for name, array in example.items()] == [
            ("id", np.int64, [i, -1, 2**63 - 1]),
            ("name", object, [b"n%d\0" % i, b""]),
            ("score", np.float32, [i / 4] * i),
        ]


@pytest.mark.parametrize(("suffix", "name"), [(".gz", "GZIP"), (".zlib", "ZLIB")])
def test_compression_that_the_name_hides(write, suffix, name):
    path = write((FIXTURES / f"examples.tfrecord{suffix}").read_bytes() * 2)
    assert len(list(Dataset.read_tfrecord(path, compression=name))) == 10
    with pytest.raises(DataLossError, match=f"offset 0: .*compression='{name.lower()}'"):
        list(Dataset.read_tfrecord(path))


async def test_a_cut_anywhere_in_a_record_is_an_error(write, entries):
    for size in range(1, len(ABC)):
        path = write(EMPTY + ABC[:size])
        error = f"DataLossError: {path}, offset 16: the last record is cut short"
        assert await entries(Dataset.read_tfrecord(path)) == [b"", error]


async def test_any_changed_byte_is_an_error(write, entries):
    for at in range(len(ABC)):
        path = write(ABC + ABC[:at] + bytes([ABC[at] ^ 4]) + ABC[at + 1 :] + EMPTY)
        first, error, *rest = await entries(Dataset.read_tfrecord(path))
        assert first == b"abc"
        assert f"{path}, offset 19: " in error
        assert "checksum" in error
        assert rest == ([b""] if at >= 12 else [])  # a sound length shows where the next one is


async def test_a_large_record_is_refused_from_its_header(write, entries):
    first, error = await entries(Dataset.read_tfrecord(write(EMPTY + ABC[:12]), max_record_bytes=2))
    assert first == b""
    assert "offset 16: the record is over 2 bytes" in error


async def test_records_that_span_blocks(write, assert_resumes):
    dataset = Dataset.read_tfrecord(write((ABC + EMPTY) * 8000)).batch(1000)
    assert await assert_resumes(dataset, step=15) == [[b"abc", b""] * 500] * 16


def test_long_features():
    def field(number, data):
        return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data

    floats = np.arange(100, dtype="<f4")
    features = {b"f": field(2, field(1, floats.tobytes())), b"s": field(1, field(1, b"a\0") * 100)}
    entries = [field(1, field(1, name) + field(2, value)) for name, value in features.items()]
    example = parse_example(field(1, b"".join(entries)))
    assert (example["f"].tolist(), example["s"].tolist()) == (floats.tolist(), [b"a\0"] * 100)


def test_unpacked_numbers_and_empty_examples():
    assert parse_example(bytes.fromhex("0a0d0a0b0a016112061a0408010802"))["a"].tolist() == [1, 2]
    assert parse_example(b"") == {}


@pytest.mark.parametrize("record", [b"\n\x16\n", b"\x18\x01", b"\n\0\x12\x02\n\0"])
def test_other_messages_are_refused(record):
    with pytest.raises(DataLossError, match=r"not a tf\.train\.Example"):
        parse_example(record)


def test_parsing_needs_no_declaration_of_purity():
    for parse in parse_example, lambda record: parse_example(record)["a"] * 2:
        proof = prove(parse)
        assert (proof.pure, proof.process_safe, proof.mutates) == (True, True, False)
