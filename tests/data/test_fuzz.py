"""Damaged and forged input to each parser, read in a process whose memory is capped.

For a longer run with another seed:

    python -m tests.data.test_fuzz SEED ROUNDS
"""

import functools
import itertools
import json
import random
import resource
import struct
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import psutil
import pytest

import aiorun
from aiorun import DataLossError, Dataset, InvalidArgumentError, Iterator
from aiorun.data.formats import tfrecord
from tests.data.samples import FOLDER, SAMPLES, impure

google_crc32c = pytest.importorskip("google_crc32c")

RECORDS = FOLDER.parent / "formats" / "fixtures" / "examples.tfrecord"
SPARE_BYTES = 512 << 20
SIZES = [0, 1, 2, 3, 2**30, 2**31, 2**40, 2**63, 2**64 - 1]
SCRAPS = [struct.pack("<Q", size) for size in SIZES] + [b"%d" % size for size in SIZES]
SCRAPS += [b"-1", b"null", b"[]", b"[" * 5000, b"1e999"]


def damage(rng, data):
    """Return `data` with a bit flipped, its end cut off, or a piece replaced or repeated."""
    at, other = rng.randrange(len(data)), rng.randrange(len(data))
    scrap = rng.choice([*SCRAPS, data[other : other + rng.randrange(40)]])
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    ways = [
        data[:at],
        data[:at] + flipped + data[at + 1 :],
        data[:at] + scrap + data[at + len(scrap) :],
        data[:at] + scrap + data[at + rng.randrange(3) :],
    ]
    return rng.choice(ways)


def forge(rng, value):
    """Return a stored value with its tree damaged, and with a size and a checksum to match."""
    (size,) = struct.unpack_from("<Q", value, 5)
    tree = damage(rng, value[21 : 21 + size])
    body = value[:5] + struct.pack("<Q", len(tree)) + value[13:21] + tree + value[21 + size : -4]
    return body + struct.pack("<I", zlib.crc32(body))


def fuzz_state(rng, path):
    # These two hand values from the state to their own functions, which may then fail in any way.
    name = rng.choice(sorted(SAMPLES.keys() - {"unique_scan", "unordered"}))
    state = rng.choice([damage, forge, forge])(rng, (FOLDER / f"{name}.state").read_bytes())
    with SAMPLES[name]().iterator(state=state) as it:
        try:
            list(itertools.islice(it, 100))
        except KeyError as error:
            assert error.args == (4,)  # the sample's own failure


def fuzz_cache(rng, path):
    """Whatever is served before an error must be right, in a resumed pass too."""
    dataset = Dataset.range(12).map(impure).cache(path, key="fuzz")
    path.unlink(missing_ok=True)
    list(dataset)
    whole, done = path.read_bytes(), rng.randrange(12)
    with dataset.iterator() as it:
        list(itertools.islice(it, done))
        state = it.state_dict()

    frames, at = [], len(b"AIORCACHE\n")
    while at < len(whole):
        frames.append(at)
        at += 16 + struct.unpack_from("<Q", whole, at)[0]
    at = rng.choice(frames) + rng.choice([0, 8])  # sizes and counts have no checksum
    edited = whole[:at] + struct.pack("<Q", rng.choice(SIZES)) + whole[at + 8 :]
    path.write_bytes(rng.choice([edited, damage(rng, whole)]))

    with dataset.iterator() as it:
        it.load_state_dict(state)
        for found, expected in itertools.zip_longest(it, range(done, 12)):
            assert found == expected


@functools.cache
def records():
    return list(Dataset.read_tfrecord(RECORDS))


def fuzz_tfrecord(rng, path):
    """Records may be lost, but only with an error or with the end of the file."""
    compression = rng.choice([None, "gzip", "zlib"])
    suffix = {None: "", "gzip": ".gz", "zlib": ".zlib"}[compression]
    path.write_bytes(damage(rng, Path(f"{RECORDS}{suffix}").read_bytes()))
    found = list(Dataset.read_tfrecord(path, compression=compression))
    assert found == records()[: len(found)]


def fuzz_record_length(rng, path):
    """A sound header claims more than the file holds."""
    length = struct.pack("<Q", rng.choice(SIZES))
    checksum = struct.pack("<I", tfrecord._mask(google_crc32c.value(length)))
    path.write_bytes(length + checksum + rng.randbytes(rng.randrange(4)))
    assert not list(Dataset.read_tfrecord(path))


def fuzz_example(rng, path):
    aiorun.parse_example(damage(rng, rng.choice(records())))


def fuzz_handle(rng, path):
    with Dataset.range(3).iterator() as it:
        damaged = damage(rng, it.handle().encode()).decode("latin-1")
        assert Iterator.from_handle(damaged).handle() == damaged == it.handle()


REFUSALS = {
    fuzz_state: (DataLossError, InvalidArgumentError),
    fuzz_cache: (DataLossError, InvalidArgumentError),
    fuzz_tfrecord: DataLossError,
    fuzz_record_length: (DataLossError, aiorun.ResourceExhaustedError),
    fuzz_example: DataLossError,
    fuzz_handle: (InvalidArgumentError, aiorun.NotFoundError),
}


def main(seed, rounds):
    """Print how many inputs each parser refused, and how many of them passed."""
    cap = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for fuzz, refusals in REFUSALS.items():
            for number in range(int(rounds)):
                try:
                    fuzz(random.Random(f"{seed}/{number}"), Path(folder, "input"))
                    counts[f"{fuzz.__name__} passed"] += 1
                except refusals as error:
                    assert not isinstance(error.__context__, MemoryError)
                    counts[f"{fuzz.__name__} refused"] += 1
                except Exception as error:
                    error.add_note(f"with the seed {seed}, in round {number}")
                    raise
    print(json.dumps(counts))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")
def test_each_parser_gives_the_right_result_or_its_own_error():
    command = [sys.executable, "-m", "tests.data.test_fuzz", "0", "40"]
    counts = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert all(counts[f"{fuzz.__name__} refused"] >= 10 for fuzz in REFUSALS)


if __name__ == "__main__":
    main(*sys.argv[1:])
