"""Index a folder of Python source and search it.

    python examples/code_search.py [FOLDER [QUERY ...]]

The folder defaults to Python's own standard library, which holds files in odd encodings and files
that do not parse. A plain loop then builds the same index, for comparison.
"""

import argparse
import ast
import asyncio
import glob
import os
import re
import sys
import sysconfig
import threading
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
from tqdm import tqdm

import aiorun
from aiorun import Dataset

DIMENSIONS = 8192
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def count_words(text):
    """Return how often each word occurs, with words hashed to positions in a vector."""
    positions = [zlib.crc32(word.lower().encode()) % DIMENSIONS for word in WORD.findall(text)]
    return np.bincount(positions, minlength=DIMENSIONS).astype(np.float32)


def read(path):
    return path, Path(path).read_bytes()


def featurize(file):
    """Count the words in the names and docstrings that a file defines."""
    path, source = file
    with warnings.catch_warnings(action="ignore"):  # about the indexed code's string escapes
        tree = ast.parse(source)  # given bytes, it honours the file's own encoding
    texts = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            texts += [getattr(node, "name", ""), ast.get_docstring(node, clean=False) or ""]
    return path, count_words(" ".join(texts))


async def build_index(files, skipped):
    def skip(element, error):
        skipped.append((element if isinstance(element, str) else element[0], error))
        progress.update()

    # Neither function can be proven pure: one reads files, and the other changes the warning
    # filters, which is also why it must not share a process with other threads.
    batches = (
        files.map(read, concurrency=aiorun.AUTO, on_error=skip)
        .map(featurize, on="process", pure=True, on_error=skip)
        .batch(64)
    )
    paths, rows = [], []
    with tqdm(total=len(files), unit="file", leave=False, disable=None) as progress:
        async for names, counts in batches:
            paths += names
            rows.append(counts)
            progress.update(len(names))
    return paths, rows


@aiorun.op(on="thread")
def build_index_serially(paths):
    rows = []
    for path in paths:
        aiorun.check_cancelled()  # so that Ctrl-C stops it
        try:
            rows.append(featurize(read(path))[1])
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return rows


@aiorun.op
def search(counts, query):
    """Return each file's cosine similarity to the query, with words weighted by TF-IDF."""
    rarity = np.log((1 + len(counts)) / (1 + np.count_nonzero(counts, axis=0))) + 1
    files, wanted = np.log1p(counts) * rarity, count_words(query) * rarity
    return files @ wanted / (np.linalg.norm(files, axis=1) * np.linalg.norm(wanted) + 1e-9)


async def watch_lag(lags):
    while True:
        due = time.perf_counter() + 0.001
        await asyncio.sleep(0.001)
        lags.append(time.perf_counter() - due)


async def main(folder, query):
    found = await Dataset.list_files(os.path.join(glob.escape(folder), "**", "*.py")).to_list()
    sources = [path for path in found if "site-packages" not in os.path.relpath(path, folder)]
    lags, skipped = [0.0], []
    watcher = asyncio.create_task(watch_lag(lags))
    start = time.perf_counter()
    paths, rows = await build_index(Dataset.from_iterable(sources), skipped)
    seconds = time.perf_counter() - start
    watcher.cancel()

    print(f"Indexed {len(paths):,} files of {folder}, and skipped {len(skipped)}")
    for path, error in skipped:
        print(f"  {os.path.relpath(path, folder)}: {type(error).__name__}: {error}")
    if not paths:
        return 1
    counts = np.concatenate(rows)
    scores = await search(counts, query)
    best = [index for index in np.argsort(-scores)[:5] if scores[index] > 0]
    print(f"\nBest matches for {query!r}:" if best else f"\nNothing matches {query!r}.")
    for index in best:
        print(f"  {scores[index]:.2f}  {os.path.relpath(paths[index], folder)}")

    print(
        f"\naiorun:     {seconds:.1f} s, with the event loop at most {max(lags) * 1e3:.0f} ms late"
    )
    start = time.perf_counter()
    plain = await build_index_serially(sources)
    verdict = "the same" if np.array_equal(plain, counts) else "a DIFFERENT"
    print(f"plain loop: {time.perf_counter() - start:.1f} s, for {verdict} index")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Index a folder of Python source and search it.")
    parser.add_argument("folder", nargs="?", default=sysconfig.get_path("stdlib"))
    parser.add_argument("query", nargs="*", default=["parse", "email", "headers"])
    arguments = parser.parse_args()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which SIGTERM would leave behind
    try:
        sys.exit(asyncio.run(main(os.path.expanduser(arguments.folder), " ".join(arguments.query))))
    except aiorun.InvalidArgumentError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
