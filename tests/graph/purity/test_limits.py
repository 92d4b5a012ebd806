"""Functions that are pure only for some arguments, or in some places."""

import copy
import dataclasses
import operator
from functools import partial

import numpy as np
import pytest

from aiorun.graph.purity import prove

ROW = np.array([3.0, 1.0, 2.0])
RECORD = {"name": "Ada Lovelace", "tags": ["x", "y"], "age": 36}
STOP_WORDS = frozenset({"the", "and"})
WEIGHTS = np.ones((3, 3))
READ_ONLY_VIEW = WEIGHTS[:]
READ_ONLY_VIEW.flags.writeable = False
VOCABULARY = {"cat": 0, "mat": 1}
LOG = []
NESTED = ([], [])
GENERATOR = np.random.default_rng(0)


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0


class Scaler:
    def __init__(self):
        self.scale = 2

    @property
    def twice(self):
        return self.scale * 2

    def apply(self, x):
        return x * self.twice

    def __call__(self, x):
        return self.apply(x)


def fill(out, value):
    out.append(value)
    return out


def scaled_by(factor):
    return lambda x: x * factor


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
    (lambda r: np.logical_or(r, 0).clear(), RECORD),
    (lambda x: sorted(x)[0].append(1), [[0]]),
    (lambda x: sum(x, [])[0].append(1), [[[0]]]),  # noqa: RUF017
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


@pytest.mark.parametrize(("fn", "argument"), MUTATING)
def test_changing_an_argument_is_noticed(fn, argument):
    used = copy.deepcopy(argument)
    fn(used)
    assert repr(used) != repr(argument)
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert proof.mutates


def test_the_greater_of_an_argument_and_a_number_is_new():
    def scaled_relu(x):
        y = np.maximum(x, 0)
        y /= 2
        return y

    assert prove(scaled_relu).pure
    assert not prove(scaled_relu).mutates
    assert prove(lambda counter: np.maximum(counter, counter).clear()).mutates


@pytest.mark.parametrize(("fn", "name"), READS_MUTABLE)
def test_reading_a_mutable_capture_is_noticed(fn, name):
    proof = prove(fn)
    assert proof.pure, proof.reason
    assert proof.reads_mutable == name


@pytest.mark.parametrize("fn", PROCESS_BOUND)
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
