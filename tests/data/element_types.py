"""Element types follow through a pipeline. mypy checks this file, and nothing runs it."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import assert_type

import numpy as np

import aiorun
from aiorun import Dataset


async def fetch(number: int) -> str:
    return str(number)


async def jitter(number: int, rng: np.random.Generator) -> float:
    return number + rng.random()


async def words(text: str) -> list[bytes]:
    return text.encode().split()


async def lines(path: Path) -> AsyncIterator[str]:
    yield path.name


@aiorun.op(pure=True)
def measure(text: str) -> float:
    return len(text)


async def main(numbers: Dataset[int]) -> None:
    texts = numbers.shuffle().map(fetch, concurrency=aiorun.AUTO).filter(str.isdigit).cache()
    assert_type(texts, Dataset[str])
    assert_type(await texts.map(measure).to_list(), list[float])
    assert_type(texts.map(lambda text: len(text)).window(2), Dataset[list[int]])
    assert_type(texts.flat_map(words).enumerate(), Dataset[tuple[int, bytes]])
    assert_type(Dataset.from_iterable([Path()]).interleave(lines), Dataset[str])
    assert_type(Dataset.from_generator(lambda: lines(Path())), Dataset[str])
    assert_type(numbers.random_map(jitter), Dataset[float])
    assert_type(numbers.random_map(lambda x, rng: rng.bytes(x)), Dataset[bytes])
    assert_type(numbers.scan(lambda total, x: (total + x, str(x)), 0), Dataset[str])
    assert_type(numbers.concatenate(texts), Dataset[int | str])
    assert_type(Dataset.zip(numbers, texts), Dataset[tuple[int, str]])
    assert_type(await texts.reduce(lambda total, text: total + len(text), 0), int)
    async for text in texts.split([0.5, 0.5])[0]:
        assert_type(text, str)
    numbers.map(words)  # type: ignore[arg-type]
