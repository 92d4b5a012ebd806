"""Saved states as input: from an earlier release, from another pipeline, damaged or forged."""

import asyncio
import json
import math
import random
import shutil

import numpy as np
import pytest

from aiorun import DataLossError, Dataset, FailedPreconditionError, InvalidArgumentError
from aiorun.data.codec import decode, encode
from tests.data.helpers import outcomes, read
from tests.data.samples import FOLDER, SAMPLES, Pages, cached
from tests.waiting import until


def kept_state(name):
    return (FOLDER / f"{name}.state").read_bytes()


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_state_from_the_first_release_still_opens(name):
    rest = json.loads((FOLDER / "rests.json").read_text())[name]
    assert repr(await outcomes(SAMPLES[name](), state=kept_state(name))) == rest


async def test_a_cache_from_the_first_release_is_still_served(tmp_path):
    path = shutil.copy(FOLDER / "sample.cache", tmp_path / "kept")
    file = path.stat().st_ino
    assert await outcomes(cached(path)) == await outcomes(cached(tmp_path / "new"))
    assert path.stat().st_ino == file


async def test_a_source_that_cannot_be_replayed_refuses_and_goes_on():
    def arrivals():
        yield from range(3)

    nested = Dataset.range(1).flat_map(lambda _: arrivals())
    for dataset in Dataset.from_generator(arrivals), Dataset.from_iterable(arrivals()), nested:
        async with dataset.iterator() as it:
            await it.get_next()
            with pytest.raises(FailedPreconditionError, match=r"\(arrivals\).*replay=True"):
                await it.save()
            assert await read(it) == [1, 2]


async def test_a_refused_state_leaves_the_iterator_as_it_was():
    async def state_of(dataset):
        return await dataset.iterator().save()

    numbers = Dataset.range(9)
    async with numbers.batch(1).iterator() as it:
        await read(it, 1)
        good = await it.save()
        refusals = [
            (await state_of(numbers.batch(2)), InvalidArgumentError, r"batch\(2\).*batch\(1\)"),
            (await state_of(numbers), InvalidArgumentError, "different pipeline"),
            (await state_of(numbers.repeat(1).batch(1)), InvalidArgumentError, "different"),
            (await state_of(Dataset.range(8).batch(1)), InvalidArgumentError, r"range\(0, 8\)"),
            (good[:-1], DataLossError, "cut short"),
            (good + b" ", DataLossError, "extra bytes"),
            (good.replace(b"epoch", b"epocH"), DataLossError, "checksum"),
            (good[:4] + b"\2" + good[5:], DataLossError, "version 2"),
            (b"\x80\x04N.", DataLossError, "not data that aiorun saved"),
            (np.zeros(2**30 + 1, np.uint8).data, DataLossError, "too large"),
            (encode([1]), DataLossError, "not an iterator's"),
            (good.hex(), TypeError, "must be bytes"),
            (None, TypeError, "not None"),
        ]
        for state, kind, cause in refusals:
            with pytest.raises(kind, match=cause):
                await it.restore(state)
        with pytest.raises(InvalidArgumentError, match="state_dict"):
            it.load_state_dict(good)
        assert await read(it) == [[x] for x in range(1, 9)]


async def test_an_object_that_rejects_its_state_fails_the_iterator():
    dataset = Dataset.from_iterable(Pages())
    fields = decode(await dataset.iterator().save())
    with pytest.raises(DataLossError, match="Pages refused") as caught:
        await outcomes(dataset, state=encode({**fields, "objects": [{}]}))
    assert isinstance(caught.value.__cause__, KeyError)


async def test_a_generator_that_has_become_shorter_is_noticed():
    items = [0, 1, 2]
    dataset = Dataset.from_generator(lambda: items, replay=True)
    async with dataset.iterator() as it:
        await read(it, 3)
        state = await it.save()
    items.pop()
    with pytest.raises(DataLossError, match="ended before the saved position"):
        await outcomes(dataset, state=state)


ODD = [None, True, -1, 0, 1, 7, 2**61, 2**200, 0.0, math.nan, "x", [], [[]], (), {}, np.arange(2)]
USERS_OWN = {"values", "rest", "element", "page"}  # any value there is as good as another


def forgeries(value):
    """Yield `value` with one part replaced, dropped or repeated."""
    yield from ODD
    if type(value) is dict:
        for key, part in value.items():
            yield {other: value[other] for other in value if other != key}
            changes = [None, {}] if key in USERS_OWN else forgeries(part)
            yield from ({**value, key: each} for each in changes if key != "page")
    elif type(value) in (list, tuple):
        yield from (value[1:], value * 2, value * 9, value[::-1])
        for index, part in enumerate(value[:4]):
            for each in forgeries(part):
                yield type(value)([*value[:index], each, *value[index + 1 :]])


def forged_states(name):
    fields = decode(kept_state(name))
    for key in "epoch", "seeds", "state", "pending":
        yield from (encode({**fields, key: each}) for each in forgeries(fields[key]))


async def try_forged(name, state):
    """Return whether `state` is refused. Otherwise only the user's own code may fail otherwise."""
    try:
        it = SAMPLES[name]().iterator(state=state)
    except DataLossError:
        return True
    async with it:
        try:
            assert len(await read(it, 100)) < 100
            await it.save()
        except DataLossError:
            pass
        except Exception as error:
            by_user = name in ("unique_scan", "unordered") and error.__notes__[0].startswith("in ")
            assert by_user, decode(state)
    return False


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_forged_state_is_refused_or_harmless(name):
    states = random.Random(0).choices(list(forged_states(name)), k=40)
    assert any([await try_forged(name, state) for state in states])


@pytest.mark.parametrize(
    ("name", "forge"),
    [
        ("mid_batch", lambda s: {**s, 2: ({"tags": [None] * 5, "values": [0] * 5}, None)}),
        ("mix", lambda s: {0: (0, (0.0, 0.0), s[0][2])}),
        ("interleave", lambda s: {**s, 1: (s[1][0], (2, 0))}),
        ("generator", lambda s: {0: -1}),
        ("groups", lambda s: {**s, 3: ({"tags": [None], "values": [(0, [])]}, None)}),
    ],
)
async def test_a_position_that_cannot_be_is_refused_at_once(name, forge):
    fields = decode(kept_state(name))
    async with SAMPLES[name]().iterator() as it:
        with pytest.raises(DataLossError, match="not a position"):
            await it.restore(encode({**fields, "state": forge(fields["state"])}))
        assert await read(it)


async def test_a_forged_replay_without_end_leaves_the_loop_free_and_can_be_closed():
    dataset = Dataset.counter().window(2)
    fields = decode(await dataset.iterator().save())
    state = {1: ({"tags": [None], "at": [0], "span": 2**61}, 0)}
    async with dataset.iterator(state=encode({**fields, "state": state})) as it:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.get_next(), 0.05)
    await until(lambda: len(asyncio.all_tasks()) == 1)


async def test_what_is_not_a_state_is_refused_with_the_call_to_use():
    async with Dataset.range(3).iterator() as it:
        with pytest.raises(TypeError, match="load_state_dict"):
            Dataset.range(3).iterator(state=it.state_dict())
        with pytest.raises(TypeError, match=r"await it\.save\(\)"):
            await it.restore("job.checkpoint")
