"""A table of functions, each with the verdict that the proof must reach."""

import ast
import base64
import copy
import dataclasses
import functools
import hashlib
import heapq
import io
import itertools
import json
import logging
import math
import operator
import os
import pickle
import random
import re
import statistics
import string
import time
import unicodedata
import zlib
from collections import Counter, defaultdict, deque
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from aiorun.graph.purity import prove

TEXT = "The cat sat on the mat, and the cat ran."
SOURCE = "def f(a):\n    '''Doc.'''\n    return a.b + g(1)\n"
ROW = np.array([3.0, 1.0, 2.0])
RECORD = {"name": "Ada Lovelace", "tags": ["x", "y"], "age": 36}

WORD = re.compile(r"[a-z]+", re.I)
STOP_WORDS = frozenset({"the", "and"})
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
FROZEN = np.ones((3, 3))
FROZEN.flags.writeable = False
WEIGHTS = np.ones((3, 3))
READ_ONLY_VIEW = WEIGHTS[:]
READ_ONLY_VIEW.flags.writeable = False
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


class BadRecordError(ValueError):
    """Adds no code of its own."""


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


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0


class Bounds(NamedTuple):
    low: int
    high: int


SETTINGS, BOUNDS = Settings(), Bounds(0, 2)


class Scaler:
    def __init__(self):
        self.scale, self.seen = 2, []

    @property
    def twice(self):
        return self.scale * 2

    def apply(self, x):
        return x * self.twice

    def __call__(self, x):
        return self.apply(x)

    def count(self, x):
        self.scale += 1

    def remember(self, x):
        self.seen.append(x)


def tokens(text):
    return [word for word in WORD.findall(text.lower()) if word not in STOP_WORDS]


def featurize(text: str, size: int = 16) -> np.ndarray:
    vector = np.zeros(size, dtype=np.float32)
    words = tokens(text)
    for gram, count in Counter(words + [f"{a}_{b}" for a, b in itertools.pairwise(words)]).items():
        vector[zlib.crc32(gram.encode()) % size] += 1 + math.log(count)
    vector /= np.linalg.norm(vector) or 1.0
    return vector


def count_words(text):
    counts = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


def group_rows(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["age"]].append(row)
    return dict(groups)


def code_names(source):
    names = Counter()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    for node in ast.walk(tree):
        if isinstance(node, DEFINITIONS):
            names.update(tokens(ast.get_docstring(node) or node.name))
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                names[name] += 1
            case ast.Call(func=ast.Name(name)):
                names[getattr(node.func, "id", "")] += 1
    return names.most_common(3)


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def describe(value):
    match value:
        case {"name": str(name), **rest}:
            return f"{name!r:>20} {len(rest)}"
        case [first, *others] if others:
            return first
        case _:
            raise BadRecordError(f"unexpected {value}")


def checked(record):
    try:
        return int(record["age"])
    finally:
        del record


def edit_a_copy(x):
    x = x.astype(np.float32)
    x -= x.mean()
    x[x < 0] = 0
    return np.multiply(x, 2, out=x)


def extend_a_record(record):
    record = dict(record)
    record["initials"] = "".join(part[0] for part in record.pop("name").split())
    return record


def running_total(values):
    total = 0

    def add(value, weight=1):
        nonlocal total
        total += value * weight

    for value in values:
        add(value)
    return total


def flatten(tree):
    def leaves(node):
        if isinstance(node, list):
            for child in node:
                yield from leaves(child)
        else:
            yield node

    return list(leaves(tree))


def digest(text):
    hasher = hashlib.blake2b(digest_size=8)
    for word in text.split():
        hasher.update(word.encode())
    return hasher.hexdigest()


def softmax(x):
    with np.errstate(over="ignore"):
        y = np.exp(x - x.max())
    y /= y.sum()
    return y


def breadth_first(tree):
    queue, heap = deque([tree]), []
    while queue:
        if isinstance(node := queue.popleft(), list):
            queue.extend(node)
        else:
            heapq.heappush(heap, node)
    return heap


def unique_words(text):
    seen = set()
    seen.update(text.split())
    return sorted(seen - STOP_WORDS)


def fill(out, value):
    out.append(value)
    return out


def forwarded(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def scaled_by(factor):
    return lambda x: x * factor


PURE = [
    (featurize, TEXT),
    (count_words, TEXT),
    (group_rows, [RECORD]),
    (code_names, SOURCE),
    (fibonacci, 6),
    (describe, RECORD),
    (checked, RECORD),
    (edit_a_copy, ROW),
    (extend_a_record, RECORD),
    (running_total, [1, 2]),
    (flatten, [1, [2, [3]]]),
    (digest, TEXT),
    (softmax, ROW),
    (breadth_first, [3, [1, 2]]),
    (unique_words, TEXT),
    (forwarded(tokens), TEXT),
    (scaled_by(3), ROW),
    (len, TEXT),
    (int, "3"),
    (Counter, TEXT),
    (str.lower, TEXT),
    (np.sqrt, ROW),
    (np.mean, ROW),
    (json.loads, "[1]"),
    (operator.itemgetter("age", "name"), RECORD),
    (WORD.findall, TEXT),
    (" ".join, ["a", "b"]),
    (partial(featurize, size=4), TEXT),
    (partial(np.clip, a_min=0, a_max=2), ROW),
    (lambda x: (x - x.mean()) / x.std(), ROW),
    (lambda x: np.tanh(x @ FROZEN).reshape(-1, 1).T[0, 1:], ROW),
    (lambda x: np.asarray(x, dtype=np.float32).sum(axis=0), [1, 2]),
    (lambda x: np.abs(np.fft.rfft(np.pad(x, (0, 1)))), ROW),
    (lambda x: np.clip(x * SETTINGS.scale, BOUNDS.low, BOUNDS.high), ROW),
    (lambda x: fill([], x), RECORD),
    (lambda x: sum(v * v for v in x), [1, 2]),
    (lambda x: next((v for v in x if v > 1), None), [1, 2]),
    (lambda x: functools.reduce(operator.add, map(abs, x), 0), [1, -2]),
    (lambda x: [(key, len(list(run))) for key, run in itertools.groupby(x)], "aab"),
    (lambda x: dict(zip(*x, strict=True)), [["a"], [1]]),
    (lambda x: statistics.median(x) if x else math.nan, [1, 2]),
    (lambda r: {**r, "tags": [*r["tags"], "z"]}, RECORD),
    (lambda r: r["name"].partition(" ")[0], RECORD),
    (lambda r: base64.b64encode(zlib.compress(json.dumps(r, sort_keys=True).encode())), RECORD),
    (lambda s: re.sub(r"\w+", lambda match: match.group().title(), s), TEXT),
    (lambda s: s.translate(str.maketrans("", "", string.punctuation)), TEXT),
    (lambda s: unicodedata.normalize("NFKD", s).encode("ascii", "ignore"), TEXT),
    (lambda s: int.from_bytes(hashlib.sha256(s.encode()).digest()[:4], "big"), TEXT),
    (lambda s: len(set(s) & {"a", "b"}) / len(set(s)), TEXT),
    (lambda s: os.path.splitext(s)[1] in {".py", ".md"}, "a.py"),
]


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
    (lambda x: np.add.at(WEIGHTS, x, 1), "`WEIGHTS`"),
    (lambda x: np.copyto(src=x, dst=WEIGHTS), "`WEIGHTS`"),
    (lambda x: sorted(x, key=lambda item: print(item)), "`print`"),
    (lambda x: re.sub("a", input, x), "`input`"),
    (lambda x: (lambda module: module.load(x))(np), "`np.load`"),
    (lambda x: [np][0].sum(x), "`np`"),
    (lambda x: lambda: LOG.append(x), "return a function"),
    (lambda x: undefined, "`undefined`"),  # noqa: F821
]


def set_field(record):
    record["age"] = 1


def delete_field(record):
    del record["age"]


def shift(x):
    x += 1


def shift_uncopied(x):
    x = x.astype(np.float64, copy=False)
    x += 1


def copy_on_one_path(x):
    if len(x) > 5:
        x = x.copy()
    x[0] = 0


def shift_view(x):
    np.asarray(x).ravel()[1:] *= 2


MUTATING = [
    (set_field, RECORD),
    (delete_field, RECORD),
    (shift, ROW),
    (shift_uncopied, ROW),
    (copy_on_one_path, ROW),
    (shift_view, ROW),
    (list.sort, [2, 1]),
    (lambda r: r.copy()["tags"].append("z"), RECORD),
    (lambda r: {**r}["tags"].clear(), RECORD),
    (lambda r: [value.pop() for value in r.values() if isinstance(value, list)], RECORD),
    (lambda r: operator.itemgetter("tags")(r).reverse(), RECORD),
    (lambda r: np.max(r).clear(), RECORD),
    (lambda x: sorted(x)[0].append(1), [[0]]),
    (lambda x: sum(x, [])[0].append(1), [[[0]]]),
    (lambda x: fill(x, 1), []),
    (lambda x: x.partition(1), ROW),
    (lambda x: np.negative(x, x), ROW),
    (lambda x: list(map(np.negative, [x], [x])), ROW),
    (lambda x: x.clip(0, 1, x), ROW),
    (lambda x: x.cumsum(out=x), ROW),
    (lambda x: np.median(x, overwrite_input=True), ROW),
    (lambda x: np.nan_to_num(x, copy=False), np.array([np.inf])),
]

READS_MUTABLE = [
    (lambda x: x @ WEIGHTS, "WEIGHTS"),
    (lambda x: x @ READ_ONLY_VIEW, "READ_ONLY_VIEW"),
    (lambda x: VOCABULARY.get(x, 0), "VOCABULARY"),
    (lambda x: len(NESTED[0]), "NESTED"),
    (lambda x, known=LOG: x in known, "known"),
    (scaled_by(WEIGHTS), "factor"),
    (Scaler().apply, "self"),
    (Scaler(), "Scaler"),
    (lambda x: x * Settings.scale, "Settings"),
]

PROCESS_BOUND = [
    hash,
    set,
    lambda x: hash(x) % 8,
    lambda x: id(x),
    lambda x: list(set(x)),
    lambda x: [word for word in STOP_WORDS if word in x],
    lambda x: " ".join({*x}),
    lambda x: f"{[set(x)]}",
    lambda x: set(x).pop(),
    lambda x: sum({v / 3 for v in x}),
    lambda x: sorted(set(x), key=len),
    lambda x: [*(x.keys() - ["a"])],
    lambda x: dict.fromkeys(set(x)),
    lambda x: {"words": set(x)},
    lambda x: (word for word in x),
]


def label(case):
    code = getattr(case, "__code__", None)
    return f"{code.co_name}:{code.co_firstlineno}" if code else ""


def changes(fn, argument):
    argument = copy.deepcopy(argument)
    before = repr(argument)
    fn(argument)
    return repr(argument) != before


@pytest.mark.parametrize(("fn", "argument"), PURE, ids=label)
def test_ordinary_code_is_proven(fn, argument):
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert (proof.reads_mutable, proof.mutates, proof.process_safe) == (None, False, True)
    assert not changes(fn, argument)


@pytest.mark.parametrize(("fn", "culprit"), IMPURE, ids=label)
def test_an_effect_stops_the_proof_and_is_named(fn, culprit):
    proof = prove(fn)
    assert not proof.pure
    assert culprit in proof.reason
    assert not LOG, "the proof ran the user's code"


@pytest.mark.parametrize(("fn", "argument"), MUTATING, ids=label)
def test_changing_an_argument_is_noticed(fn, argument):
    assert changes(fn, argument)
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert proof.mutates


@pytest.mark.parametrize(("fn", "name"), READS_MUTABLE, ids=label)
def test_reading_a_mutable_capture_is_noticed(fn, name):
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert proof.reads_mutable == name


@pytest.mark.parametrize("fn", PROCESS_BOUND, ids=label)
def test_a_result_that_depends_on_the_process_is_noticed(fn):
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert not proof.process_safe


def test_adding_captured_weights_to_a_new_array_changes_neither():
    def embed(words):
        total = np.zeros(3)
        for word in words:
            total += WEIGHTS[VOCABULARY[word]]
            total[0] += WEIGHTS[0, 0]
        return total

    proof = prove(embed)
    assert (proof.pure, proof.mutates) == (True, False)


def test_a_generator_argument_may_be_drawn_from_only_when_it_is_the_calls_own():
    def jitter(x, rng):
        return rng.permutation(x) + rng.normal(0, 1, x.shape) * rng.random()

    assert not prove(jitter).pure
    assert prove(jitter, rng=True) == prove(abs)
    assert prove(lambda x, rng: rng.shuffle(x), rng=True).mutates
    assert not prove(lambda x, rng: rng.shuffle(LOG), rng=True).pure
    assert not prove(lambda x, rng: GENERATOR.normal(), rng=True).pure


def test_a_library_function_is_proven_for_the_arguments_that_it_will_get():
    assert not prove(np.add, arguments=2).mutates
    assert prove(np.add, arguments=3).mutates
    assert prove(partial(np.add, 1, 2)).mutates
