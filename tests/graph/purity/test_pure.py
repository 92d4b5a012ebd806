"""Ordinary code that the proof must accept."""

import ast
import base64
import copy
import dataclasses
import functools
import hashlib
import heapq
import itertools
import json
import math
import operator
import os
import re
import statistics
import string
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


class BadRecordError(ValueError):
    """Adds no code of its own."""


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0


class Bounds(NamedTuple):
    low: int
    high: int


SETTINGS, BOUNDS = Settings(), Bounds(0, 2)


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


@pytest.mark.parametrize(("fn", "argument"), PURE)
def test_ordinary_code_is_proven(fn, argument):
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert (proof.reads_mutable, proof.mutates, proof.process_safe) == (None, False, True)
    used = copy.deepcopy(argument)
    fn(used)
    assert repr(used) == repr(argument)
