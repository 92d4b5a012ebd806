"""A long batch job that can be killed at any moment, and writes each result exactly once.

    python examples/batch_job.py records.jsonl results.jsonl

Run the same command again to go on. A checkpoint holds the iterator's state together with the
length of the output at that moment, so whatever was written after it can be cut off.
"""

import argparse
import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path

from aiorun import Dataset


async def annotate(record):
    """Stand in for a call to a model. Calls run ahead, so some are made again after a crash."""
    digest = hashlib.sha256(json.dumps(record).encode()).digest()
    await asyncio.sleep(digest[0] / 100_000)
    return {"record": record, "score": digest[1] / 255}


def load(checkpoint):
    """Return the length of the output at the last checkpoint, and the iterator's state then."""
    if not checkpoint.exists():
        return 0, None
    length, _, state = checkpoint.read_bytes().partition(b"\n")
    return int(length), state


def commit(output, results, checkpoint, state):
    """Write `results`. They count once the rename has happened, and that is all or nothing."""
    output.writelines(f"{json.dumps(result)}\n".encode() for result in results)
    output.flush()
    os.fsync(output.fileno())
    draft = checkpoint.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(b"%d\n%b" % (output.tell(), state))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(checkpoint)


async def run(source, target, every):
    checkpoint = target.with_name(f"{target.name}.checkpoint")
    length, state = load(checkpoint)
    results = Dataset.read_jsonl(source).map(annotate, concurrency=32, ordered=False)
    async with results.batch(every, collate=list).iterator(state=state) as batches:
        with target.open("ab") as output:
            if output.tell() < length:
                raise SystemExit(f"{target} has lost results: delete {checkpoint} to start over")
            output.truncate(length)
            async for batch in batches:
                await asyncio.to_thread(commit, output, batch, checkpoint, await batches.save())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a JSON Lines file, or a glob")
    parser.add_argument("target", type=Path, help="the file to write")
    parser.add_argument("--every", type=int, default=1000, help="results for each checkpoint")
    try:
        asyncio.run(run(**vars(parser.parse_args())))
    except KeyboardInterrupt:
        sys.exit(130)
