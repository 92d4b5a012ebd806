"""Random pipelines, with failing elements, against a model made of lists."""

import asyncio
import itertools
from typing import Any, NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiorun import AUTO, Dataset, OptimizerConfig, Runtime
from tests.data.helpers import Failed, assert_resumes, outcomes, read

with pytest.raises(ZeroDivisionError) as caught:  # its words depend on Python's version
    0 // 0  # noqa: B018
BOOM = Failed(caught.value)
calls = []


def proven(x):
    return x + 1 + 0 // (x % 7 - 3)


def ordered(x):
    calls.append(x)
    return proven(x)


async def awaited(x):
    for _ in range(x % 3):
        await asyncio.sleep(0)
    return proven(x)


def each(outcomes, fn):
    """Replace each value with the outcomes that `fn` gives for it. Errors stay in place."""
    return [y for x in outcomes for y in ([x] if isinstance(x, Failed) else fn(x))]


def model_map(outcomes):
    return each(outcomes, lambda x: [BOOM if x % 7 == 3 else x + 1])


def model_slice(outcomes, start, stop, step):
    kept, count = [], 0
    for x in outcomes:
        if count == stop:
            break
        if isinstance(x, Failed) or (count >= start and (count - start) % step == 0):
            kept.append(x)
        count += not isinstance(x, Failed)
    return kept


def model_window(outcomes, size, shift, drop):
    """Return each window's sum."""
    sums, values, start = [], [], 0
    for x in outcomes:
        (sums if isinstance(x, Failed) else values).append(x)
        if len(values) == start + size:
            sums.append(sum(values[start:]))
            start += shift
    return sums + [sum(values[i:]) for i in range(start, len(values), shift) if not drop]


def model_groups(outcomes, size):
    sums, groups = [], {}
    for x in outcomes:
        if isinstance(x, Failed):
            sums.append(x)
            continue
        groups.setdefault(x % 3, []).append(x)
        if len(groups[x % 3]) == size:
            sums.append(sum(groups.pop(x % 3)))
    return sums + [sum(groups[key]) for key in sorted(groups)]


def model_interleave(outcomes, cycle, block):
    inputs, slots, result = list(outcomes), [None] * cycle, []
    for turn in itertools.cycle(range(cycle)):
        while slots[turn] is None and inputs:
            x = inputs.pop(0)
            if isinstance(x, Failed):
                result.append(x)
            else:
                slots[turn] = list(range(x, x + x % 3))
        if all(slot is None for slot in slots):
            return result
        if (slot := slots[turn]) is not None:
            result += slot[:block]
            slots[turn] = slot[block:] if len(slot) >= block else None


def model_unique(outcomes):
    seen = set()
    return each(outcomes, lambda x: [] if x % 5 in seen else [seen.add(x % 5) or x])


def model_scan(outcomes):
    totals = itertools.accumulate(x for x in outcomes if not isinstance(x, Failed))
    return each(outcomes, lambda _: [next(totals)])


def model_zip(outcomes, count):
    pairs = zip(outcomes, model_map(range(count)), strict=False)
    return [BOOM if BOOM in pair else sum(pair) for pair in pairs]


def spread(x):
    yield from range(x, x + x % 3)


class Step(NamedTuple):
    name: str
    apply: Any
    model: Any

    def __repr__(self):
        return self.name


def steps_with(n, k, flag):
    """Return every kind of step, with the sizes `n` and `k`. Elements stay Python ints."""
    concurrency = AUTO if flag else n
    inner = {
        "list": lambda x: list(range(x, x + x % 3)),
        "dataset": lambda x: Dataset.range(x, x + x % 3),
        "generator": lambda x: Dataset.from_generator(lambda: spread(x), replay=True),
    }
    table = [
        ("proven", lambda d: d.map(proven), model_map),
        ("ordered", lambda d: d.map(ordered), model_map),
        ("pure", lambda d: d.map(ordered, pure=True), model_map),
        ("threads", lambda d: d.map(ordered, concurrency), model_map),
        ("async", lambda d: d.map(awaited), model_map),
        ("tasks", lambda d: d.map(awaited, concurrency), model_map),
        ("lambda", lambda d: d.map(lambda x: awaited(x), concurrency), model_map),
        (
            "on_error",
            lambda d: d.map(proven, on_error=lambda x, error: None),
            lambda o: each(o, lambda x: [] if x % 7 == 3 else [x + 1]),
        ),
        (
            "filter",
            lambda d: d.filter(lambda x: x % (n + 1)),
            lambda o: each(o, lambda x: [x] if x % (n + 1) else []),
        ),
        ("take", lambda d: d.take(n * k), lambda o: model_slice(o, 0, n * k, 1)),
        ("skip", lambda d: d.skip(n - 1), lambda o: model_slice(o, n - 1, None, 1)),
        ("shard", lambda d: d.shard(n, k % n), lambda o: model_slice(o, k % n, None, n)),
        (
            "take_while",
            lambda d: d.take_while(lambda x: x != 3 * n),
            lambda o: list(itertools.takewhile(lambda x: x != 3 * n, o)),
        ),
        (
            "batch",
            lambda d: d.batch(n, flag).map(lambda b: int(b.sum())),
            lambda o: model_window(o, n, n, flag),
        ),
        ("collate", lambda d: d.batch(n, collate=sum), lambda o: model_window(o, n, n, False)),
        (
            "unbatch",
            lambda d: d.ignore_errors().batch(n).unbatch().map(int),
            lambda o: [x for x in o if x != BOOM],
        ),
        (
            "window",
            lambda d: d.window(n, k, drop_remainder=flag).map(sum),
            lambda o: model_window(o, n, k, flag),
        ),
        (
            "groups",
            lambda d: d.group_by_window(lambda x: x % 3, n).map(lambda g: sum(g[1])),
            lambda o: model_groups(o, n),
        ),
        ("unique", lambda d: d.unique(lambda x: x % 5), model_unique),
        ("scan", lambda d: d.scan(lambda total, x: (total + x, total + x), 0), model_scan),
        (
            "enumerate",
            lambda d: d.enumerate(k).map(sum),
            lambda o: [x if x == BOOM else i + x for i, x in enumerate(o, k)],
        ),
        ("repeat", lambda d: d.repeat(n % 3), lambda o: o * (n % 3)),
        ("concatenate", lambda d: d.concatenate(Dataset.range(k)), lambda o: [*o, *range(k)]),
        (
            "zip",
            lambda d: Dataset.zip(d, Dataset.range(4 * n).map(proven)).map(sum),
            lambda o: model_zip(o, 4 * n),
        ),
        ("prefetch", lambda d: d.prefetch(AUTO if flag else n - 1), list),
        ("cache", lambda d: d.cache(), list),
        ("ignore", lambda d: d.ignore_errors(), lambda o: [x for x in o if x != BOOM]),
    ]
    for kind, fn in inner.items():
        table += [
            (f"flat_map {kind}", lambda d, fn=fn: d.flat_map(fn), lambda o: each(o, spread)),
            (
                f"interleave {kind}",
                lambda d, fn=fn: d.interleave(fn, n, k, concurrency=n if flag else None),
                lambda o: model_interleave(o, n, k),
            ),
        ]
    return [Step(f"{name}({n}, {k}, {flag})", apply, model) for name, apply, model in table]


async def counting(length):
    for x in range(length):
        yield x


SOURCES = {
    "range": Dataset.range,
    "list": lambda n: Dataset.from_iterable(list(range(n))),
    "generator": lambda n: Dataset.from_generator(lambda: (x for x in range(n)), replay=True),
    "async": lambda n: Dataset.from_generator(lambda: counting(n), replay=True),
}
RUNTIMES = [
    {},
    {"optimizer": OptimizerConfig(passes=())},
    {"inter_op_threads": 1, "blocking_threads": 1, "memory_budget": 1},
    {"inter_op_threads": 5},
]

size = st.integers(1, 4)
step = st.builds(steps_with, size, size, st.booleans()).flatmap(st.sampled_from)
pipelines = {"source": st.sampled_from(sorted(SOURCES)), "steps": st.lists(step, max_size=5)}
seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def build(source, length, steps):
    dataset, expected = SOURCES[source](length), list(range(length))
    for each_step in steps:
        dataset, expected = each_step.apply(dataset), each_step.model(expected)
    return dataset, expected


@settings(seeded, max_examples=100)
@given(**pipelines, length=st.integers(0, 60), options=st.sampled_from(RUNTIMES))
async def test_a_pipeline_gives_what_the_model_gives(source, length, steps, options):
    dataset, expected = build(source, length, steps)
    async with Runtime(**options):
        assert await outcomes(dataset) == expected
        assert await outcomes(dataset) == expected


@settings(seeded, max_examples=60)
@given(**pipelines, length=st.integers(0, 40))
def test_a_plain_for_loop_gives_what_the_model_gives(source, length, steps):
    dataset, expected = build(source, length, steps)
    assert list(dataset.ignore_errors()) == [x for x in expected if x != BOOM]


@settings(seeded, max_examples=50)
@given(**pipelines, length=st.integers(0, 30), hops=st.lists(st.integers(0, 4), max_size=8))
async def test_a_pass_that_is_restored_again_and_again_loses_nothing(source, length, steps, hops):
    expected, seen, state = build(source, length, steps)[1], [], None
    for count, options in zip([*hops, None], itertools.cycle(RUNTIMES)):
        async with Runtime(**options), build(source, length, steps)[0].iterator(state=state) as it:
            seen += await read(it, count)
            state = await it.save()
    assert seen == expected


@settings(seeded, max_examples=50)
@given(**pipelines, length=st.integers(0, 30), hops=st.lists(st.integers(0, 4), max_size=4))
async def test_a_pass_that_is_drained_again_and_again_loses_nothing(source, length, steps, hops):
    regroups = ("batch", "collate", "window", "groups", "interleave")  # which a drain cuts short
    steps = [each_step for each_step in steps if not each_step.name.startswith(regroups)]
    expected, seen, state = build(source, length, steps)[1], [], None
    for count in [*hops, None]:
        async with build(source, length, steps)[0].iterator(state=state) as it:
            seen += await read(it, count)
            it.drain()
            seen += await read(it)
            state = await it.save()
    assert seen == expected


@pytest.mark.parametrize("before", ["proven", "ordered"])
@pytest.mark.parametrize("step", steps_with(3, 2, True), ids=repr)
async def test_every_step_resumes_at_every_position(step, before):
    steps = [next(s for s in steps_with(1, 1, False) if s.name.startswith(before)), step]
    seen = await assert_resumes(lambda: build("range", 12, steps)[0])
    assert seen == build("range", 12, steps)[1]
