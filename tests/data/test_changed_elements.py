"""Code that changes elements in place gets what a plain loop would, whatever ran ahead."""

import asyncio
from http import HTTPMethod
from pathlib import Path
from threading import get_ident

import numpy as np
import pytest

from aiorun import Dataset
from aiorun.data.stages import indexed
from tests.data.helpers import assert_resumes

AGAIN = {
    "repeat": lambda make: make().repeat(3),
    "shuffled": lambda make: make().shuffle(seed=0).repeat(3),
    "concatenate": lambda make: make().concatenate(make()).concatenate(make()),
}


@pytest.mark.parametrize(
    ("again", "holder"), [*((again, list) for again in AGAIN), ("repeat", np.array)]
)
async def test_a_later_pass_sees_what_the_consumer_did_to_the_sources_elements(again, holder):
    rows = holder([[number, 0] for number in range(50)])
    dataset = AGAIN[again](lambda: Dataset.from_iterable(rows)).map(
        lambda row: (row[0], row[1] * 1)
    )
    seen = []
    async for number, visits in dataset:
        await asyncio.sleep(0)
        seen.append(visits)
        rows[number][1] += 1
    assert seen == [0] * 50 + [1] * 50 + [2] * 50


TWICE = {
    "list": lambda rows: Dataset.from_iterable(rows * 3),
    "shuffled": lambda rows: Dataset.from_iterable(rows * 3).shuffle(seed=0),
    "among others": lambda rows: Dataset.from_iterable(
        [*rows, *({"visits": 0} for _ in rows), *rows]
    ),
    "joined": lambda rows: (
        Dataset.from_iterable(rows * 1).concatenate(*[Dataset.from_iterable(rows)] * 2).shuffle()
    ),
    "inner": lambda rows: Dataset.from_iterable([rows]).flat_map(
        lambda rows: Dataset.from_iterable(rows * 3)
    ),
}


@pytest.mark.parametrize("twice", TWICE)
async def test_an_object_that_comes_again_is_read_after_the_consumer_has_changed_it(twice):
    rows, seen = [{"visits": 0} for _ in range(20)], []
    async for row, visits in TWICE[twice](rows).map(lambda row: (row, row["visits"])):
        seen.append(visits == row["visits"])
        row["visits"] += 1
    assert seen == [True] * 60


@pytest.mark.parametrize("size", [3, 7, 19])
async def test_an_object_in_an_unfinished_batch_is_not_read_again_for_the_next(size):
    rows = [{"visits": 0} for _ in range(20)]
    pairs = Dataset.from_iterable(rows * 4).map(lambda row: (row, row["visits"]))
    async for batch in pairs.batch(size, collate=list):
        assert all(visits == row["visits"] for row, visits in batch)
        for row, _ in batch:
            row["visits"] += 1
    assert rows == [{"visits": 4}] * 20


def test_an_oversampled_list_is_not_read_one_element_at_a_time():
    rows = [{"n": n} for n in range(1000)]
    with Dataset.from_iterable(rows * 2).iterator() as it:
        next(it)
        assert it.stats().stages[0].elements > 1


def test_repeated_paths_and_enum_members_hold_nothing_back():
    assert "twice" not in Dataset.from_iterable([Path("a"), HTTPMethod.GET] * 2).explain()


async def test_a_later_list_is_not_searched_for_repeats_on_the_loop(monkeypatch):
    threads, search = set(), indexed.repeated_objects
    monkeypatch.setattr(
        indexed, "repeated_objects", lambda lists: threads.add(get_ident()) or search(lists)
    )
    first = Dataset.range(1).map(asyncio.sleep)
    assert await first.concatenate(Dataset.from_iterable([{}])).to_list() == [None, {}]
    assert threads and get_ident() not in threads


async def test_a_list_with_repeats_is_resumed_and_may_still_be_read_ahead():
    rows = Dataset.from_iterable([[1], [2]] * 3)
    assert await assert_resumes(lambda: rows.shuffle(seed=0).map(sum).batch(4).unbatch())
    assert "in parallel" not in rows.map(sum).explain()
    assert "in parallel" in rows.prefetch().map(sum).explain()
    assert "in parallel" in Dataset.from_iterable([[1], (2, "a"), (2, "a")]).map(len).explain()


def countdown(job):
    job["left"] -= 1
    return Dataset.range(job["left"])


async def countdown_later(job):
    return countdown(job)


@pytest.mark.parametrize(
    "flatten",
    [
        lambda jobs: jobs.flat_map(countdown),
        lambda jobs: jobs.flat_map(countdown, on_error=print),
        lambda jobs: jobs.flat_map(countdown_later, concurrency=2),
        lambda jobs: jobs.interleave(countdown, 1),
    ],
)
async def test_a_restore_gives_flat_map_its_argument_as_it_first_was(flatten):
    def make():
        return flatten(Dataset.from_generator(lambda: ({"left": n} for n in (4, 3)), replay=True))

    assert await assert_resumes(make) == [0, 1, 2, 0, 1]
    state = None
    for expected in 0, 1, 2, 0, 1:  # each from the state before
        async with make().iterator(state=state) as it:
            assert await it.get_next() == expected
            state = await it.save()
