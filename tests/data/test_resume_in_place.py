"""A state holds elements as they were, whatever later steps have since done to them."""

import asyncio
import dataclasses

import numpy as np
import pytest

from aiorun import Dataset, FailedPreconditionError
from tests.data.helpers import outcomes, read
from tests.waiting import until


@dataclasses.dataclass(slots=True)
class Record:
    values: list


KINDS = {  # how to make an element, and find the list or array in it
    "dict": (lambda x: {"values": [x]}, lambda element: element["values"]),
    "array": (lambda x: np.array([x]), lambda element: element),
    "dataclass": (lambda x: Record([x]), lambda element: element.values),
}
HOLDERS = {
    "shuffle": lambda d: d.shuffle(5, seed=1),
    "groups": lambda d: d.group_by_window(lambda _: 0, 3).flat_map(lambda group: group[1]),
    "unbatch": lambda d: d.batch(4).unbatch(),
    "flat_map": lambda d: d.batch(4, collate=list).flat_map(Dataset.from_iterable),
    "interleave": lambda d: d.batch(4, collate=list).interleave(Dataset.from_iterable, 2),
}


def source(kind):
    return Dataset.from_generator(lambda: map(KINDS[kind][0], range(24)), replay=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", HOLDERS)
async def test_a_step_that_ran_ahead_does_not_change_an_element_twice(name, kind):
    changed = []

    def change(element):
        values = KINDS[kind][1](element)
        values[0] += 100
        changed.append(None)
        return int(values[0])

    dataset, seen, state = HOLDERS[name](source(kind)).map(change).prefetch(6), [], None
    for count in 1, 2:
        changed.clear()
        async with dataset.iterator(state=state) as it:
            seen += await read(it, count)
            await until(lambda: len(changed) > 4)
            state = await it.save()
    assert sorted(seen + await outcomes(dataset, state=state)) == list(range(100, 124))


@pytest.mark.parametrize("ordered", [False, True])
async def test_calls_under_way_do_not_change_what_is_saved_or_was_restored(ordered):
    started, release = [], asyncio.Event()

    async def change(record):
        record["values"][0] += 100
        started.append(None)
        if len(started) > free:
            await release.wait()
        return record["values"][0]

    dataset = source("dict").shuffle(5, seed=1).map(change, 4, ordered=ordered)
    seen, state = [], None
    for free in 3, 0:
        started.clear()
        async with dataset.iterator(state=state) as it:
            seen += await read(it, free)
            waiting = asyncio.create_task(it.get_next())
            await until(lambda: len(started) > 3)
            state = await it.save()
            waiting.cancel()
    release.set()
    assert sorted(seen + await outcomes(dataset, state=state)) == list(range(100, 124))


async def test_the_elements_themselves_go_on_and_the_copies_stay_behind():
    records = [Record([x]) for x in range(9)]
    dataset = Dataset.from_generator(lambda: iter(records), replay=True).shuffle(4)
    assert {id(record) async for record in dataset} == set(map(id, records))


async def test_a_generator_from_flat_map_refuses_with_its_own_line_and_cure():
    async with Dataset.range(2).flat_map(lambda x: iter([x, x])).iterator() as it:
        await it.get_next()
        with pytest.raises(FailedPreconditionError, match=r"in_place\.py.*return a list"):
            await it.save()
