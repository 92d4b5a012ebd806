"""Effects, most of them well hidden, that must stop the proof."""

import copy
import functools
import hashlib
import heapq
import io
import itertools
import json
import logging
import operator
import os
import pickle
import random
import re
import time
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from aiorun.graph.purity import prove

WEIGHTS = np.ones((3, 3))
VOCABULARY = {"cat": 0, "mat": 1}
LOG = []
NESTED = ([], [])
STREAM = io.StringIO()
TICKETS = itertools.count()
GENERATOR = np.random.default_rng(0)
DIGEST = hashlib.md5()
GROWING = defaultdict(int)
LOGGER = logging.getLogger(__name__)
calls = 0


class NoisyError(Exception):
    def __init__(self):
        LOG.append("raised")


class Loud:
    def __add__(self, other):
        LOG.append(other)

    __radd__ = __eq__ = __contains__ = __add__

    def __bool__(self):
        LOG.append("tested")
        return True

    @property
    def size(self):
        LOG.append("read")


class LoudList(list):
    def __len__(self):
        LOG.append("measured")
        return 0


LOUD, LOUD_LIST = Loud(), LoudList()
LOUD_IN_TUPLE = (1, [LOUD])
LOUD_IN_ARRAY = np.array([LOUD], dtype=object)


class Scaler:
    def __init__(self):
        self.scale, self.seen = 2, []

    def count(self, x):
        self.scale += 1

    def remember(self, x):
        self.seen.append(x)


def fill(out, value):
    out.append(value)
    return out


def forwarded(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


def default_list(x, seen=[]):  # noqa: B006
    seen.append(x)


def keyword_default(x, *, report=print):
    report(x)


def default_that_is_used_alone(log=LOG):
    log.append(1)


def counts_calls(x):
    global calls
    calls += 1


def closure_over_list():
    seen = []
    return lambda x: seen.append(x)


def closure_counter():
    count = 0

    def step(x):
        nonlocal count
        count += 1

    return step


def nested_import(x):
    import time

    return time.time()


def opens_file(path):
    with open(path) as file:
        return file.read()


def through_alias(x):
    alias = LOG
    alias += [x]


def through_container(x):
    box = {"log": [LOG]}
    box["log"][0].append(x)


def through_later_iteration(x):
    target = []
    for _ in range(2):
        target.append(x)
        target = LOG


def through_handler(x):
    target = LOG
    try:
        target = [1 / x]
    except ZeroDivisionError:
        target.append(x)


def through_exception(x):
    try:
        raise ValueError(LOG)
    except ValueError as error:
        error.args[0].append(x)


def through_generator(x):
    def source():
        return LOG
        yield

    def relay():
        yield (yield from source())

    next(relay()).append(x)


def through_cell(x):
    def record():
        target.append(x)

    target = []
    record()
    target = LOG
    record()


def through_recursion(x, target=None):
    return through_recursion(x, LOG) if target is None else target.append(x)


def through_view(x):
    WEIGHTS.T.reshape(-1)[:1][0] = x


def through_pattern(x):
    match {"log": LOG}:
        case {"log": list(found)}:
            found.append(x)


def through_slice_assignment(x):
    box = [None]
    box[:] = NESTED
    box[0].append(x)


def in_finally(x):
    try:
        return x
    finally:
        print(x)


def raises_noisily(x):
    raise NoisyError


def function_attribute(x):
    function_attribute.last = x


def defines_class(x):
    class Local:
        print(x)


@functools.lru_cache
def cached(x):
    return []


async def coroutine(x):
    return x


async def async_generator(x):
    yield x


IMPURE = [
    (default_list, "`seen`"),
    (keyword_default, "`report`"),
    (default_that_is_used_alone, "`log`"),
    (counts_calls, "`calls`"),
    (closure_over_list(), "`seen`"),
    (closure_counter(), "`count`"),
    (nested_import, "`time`"),
    (opens_file, "`open`"),
    (through_alias, "`LOG`"),
    (through_container, "`LOG`"),
    (through_later_iteration, "`LOG`"),
    (through_handler, "`LOG`"),
    (through_exception, "exception"),
    (through_generator, "`LOG`"),
    (through_cell, "`LOG`"),
    (through_recursion, "`LOG`"),
    (through_view, "`WEIGHTS`"),
    (through_pattern, "`LOG`"),
    (through_slice_assignment, "`NESTED`"),
    (in_finally, "`print`"),
    (raises_noisily, "`NoisyError`"),
    (function_attribute, "`last`"),
    (defines_class, "class"),
    (coroutine, "coroutine"),
    (async_generator, "coroutine"),
    (partial(coroutine), "coroutine"),
    (forwarded(in_finally), "(in `in_finally`)"),
    (print, "`print`"),
    (np.save, "`save`"),
    (Scaler, "`Scaler`"),
    (LOG.append, "may change"),
    (STREAM.write, "write`"),
    (GENERATOR.normal, "normal`"),
    (random.choice, "choice`"),
    (Scaler().count, "`scale`"),
    (Scaler().remember, "`self.seen`"),
    (partial(fill, LOG), "may change"),
    (partial(np.add, 1, out=WEIGHTS), "`out`"),
    (partial(sorted, key=print), "`key`"),
    (operator.methodcaller("write", 1), "methodcaller"),
    (lambda x: cached(x).append(x), "`cached`"),
    (lambda x: time.time(), "`time.time`"),
    (lambda x: random.random(), "`random.random`"),
    (lambda x: np.random.rand(), "`np.random.rand`"),
    (lambda x: GENERATOR.random(), "`GENERATOR.random`"),
    (lambda x: x.normal(), "`.normal`"),
    (lambda x: os.environ[x], "`os.environ`"),
    (lambda x: LOGGER.info(x), "`LOGGER.info`"),
    (lambda x: x.tofile("f"), "`.tofile`"),
    (lambda x: x.dump("f"), "`.dump`"),
    (lambda x: x.write(b""), "`.write`"),
    (lambda x: getattr(x, "tofile")("f"), "`.tofile`"),  # noqa: B009
    (lambda x: getattr(x[0], x[1])("f"), "`getattr`"),
    (lambda x: x.__class__.__base__, "`.__class__`"),
    (lambda x: type(x).append(LOG, x), "`.append`"),
    (lambda x: eval(x), "`eval`"),
    (lambda x: pickle.loads(x), "`pickle.loads`"),
    (lambda x: x(), "calls its argument"),
    (lambda x: next(TICKETS), "`TICKETS`"),
    (lambda x: [*TICKETS], "`TICKETS`"),
    (lambda x: DIGEST.update(x), "`DIGEST.update`"),
    (lambda x: GROWING[x], "`GROWING`"),
    (lambda x: x + LOUD, "`LOUD`"),
    (lambda x: x in LOUD, "`LOUD`"),
    (lambda x: 1 if LOUD else x, "`LOUD`"),
    (lambda x: LOUD.size, "`LOG`"),
    (lambda x: len(LOUD_LIST), "`LOUD_LIST`"),
    (lambda x: x == LOUD_IN_TUPLE, "`LOUD_IN_TUPLE[1][0]`"),
    (lambda x: LOUD_IN_ARRAY + x, "`LOUD_IN_ARRAY`"),
    (lambda x: NESTED[0].append(x), "`NESTED`"),
    (lambda x: copy.copy(NESTED)[0].append(x), "`NESTED`"),
    (lambda x: (NESTED * 2)[0].append(x), "`NESTED`"),
    (lambda x: max([], LOG, key=len).append(x), "`LOG`"),
    (lambda x: {}.get(x, LOG).append(x), "`LOG`"),
    (lambda x: defaultdict(lambda: LOG)[x].append(x), "`LOG`"),
    (lambda x: json.loads(x, object_hook=lambda _: LOG).append(x), "`LOG`"),
    (lambda x: list.append(LOG, x), "`LOG`"),
    (lambda x: list(map(LOG.append, x)), "`LOG`"),
    (lambda x: functools.reduce(fill, x, LOG), "`LOG`"),
    (lambda x: list(iter(LOG.pop, x)), "`iter`"),
    (lambda x: heapq.heappush(LOG, x), "`LOG`"),
    (lambda x: VOCABULARY.setdefault(x, len(VOCABULARY)), "`VOCABULARY`"),
    (lambda x: np.add(x, 1, WEIGHTS), "`WEIGHTS`"),
    (lambda x: np.add(*(x, 1, WEIGHTS)), "`WEIGHTS`"),
    (lambda x: np.exp(x, **{"out": WEIGHTS}), "`WEIGHTS`"),
    (lambda x: x.sum(0, None, WEIGHTS[0]), "`WEIGHTS`"),
    (lambda x: dict.fromkeys([x], WEIGHTS)[x].fill(0), "`WEIGHTS`"),
    (lambda x: next(itertools.repeat(WEIGHTS)).fill(0), "`WEIGHTS`"),
    (lambda x: np.add.at(WEIGHTS, x, 1), "`WEIGHTS`"),
    (lambda x: np.copyto(src=x, dst=WEIGHTS), "`WEIGHTS`"),
    (lambda x: sorted(x, key=lambda item: print(item)), "`print`"),
    (lambda x: re.sub("a", input, x), "`input`"),
    (lambda x: (lambda module: module.load(x))(np), "`np.load`"),
    (lambda x: [np][0].sum(x), "`np`"),
    (lambda x: lambda: LOG.append(x), "return a function"),
    (lambda x: undefined, "`undefined`"),  # noqa: F821
]


@pytest.mark.parametrize(("fn", "culprit"), IMPURE)
def test_an_effect_stops_the_proof_and_is_named(fn, culprit):
    proof = prove(fn)
    assert not proof.pure
    assert culprit in proof.reason
    assert not LOG, "the proof ran the user's code"
