"""Random programs that pass references around and change them, run to check each verdict."""

import copy
import functools
import itertools
import operator
import random
from collections import Counter, defaultdict, deque

import numpy as np

from aiorun.graph.purity import prove

EXPRESSIONS = """
[]; {}; [A]; (A, B); {0: A}; [*A]; {**A}; A[0]; A[-1]; A[:]; A + B; A * 2; A or B; A | B
(A if len(B) else B); list(A); tuple(A); dict(A); dict(k=A); sorted(A, key=len); deque(A); A.copy()
copy.copy(A); copy.deepcopy(A); A.get(0, B); A.pop(); A.setdefault(0, B); next(iter(A)); sum(A, [])
[*A.values()]; [*A.items()]; [*zip(A, B)]; [*enumerate(A)]; max(A, B, key=len); max(A, key=len)
[v for v in A]; {0: v for v in A}; next(v for v in A); [*map(list, A)]; [*filter(None, A)]
[*map(lambda v: B, A)]; (lambda: A)(); (lambda v=A: v)(); (lambda *v: v)(*A); same(A); same(v=A)
defaultdict(lambda: A); dict.fromkeys([0], A); functools.reduce(lambda p, q: q, A); Counter(A)
[*itertools.chain(A, B)]; [*itertools.chain.from_iterable(A)]; operator.itemgetter(0)(A)
np.array(A); np.asarray(A); np.array([None, {0: A}])[1]; np.array(A, dtype='O'); np.max(A); A.T
A.ravel(); A.tolist(); A.astype(float); A.round(); np.concatenate([A, B]); np.zeros(2); A - 1
[*itertools.repeat(A, 2)]; [*itertools.zip_longest(A, B)]; [*itertools.accumulate(A)]
ValueError(A).args; slice(A).stop; A.popitem(); A.sum(0); A.max(); A.take(0); np.take(A, [0]); -A
np.where(1, A, B); np.full(1, A); np.tile(A, 1); np.stack([A]); np.fromiter(A, 'O'); np.sort(A); +A
"""
STATEMENTS = """
V.append(E); V.extend(E); V.insert(0, E); V.update(E); V.clear(); V.reverse(); V += E; V |= E
V *= 2; V[0] = E; V[:] = E; V[0] += E; del V[0]; V, *V = E; V, V = E, E; put(V, E); np.exp(E, V)
for V in E: pass; match E:@ case [a, *_] | {0: a}: pass
"""
# The last statement changes whatever lies at some depth within a variable.
PROBES = "V.clear(); V[0].clear(); V[-1][0].clear(); V[0] = 7; V[0][0] = 7; V[0][-1][0] = 7"
LIBRARIES = {
    **{module.__name__: module for module in (copy, functools, itertools, operator)},
    **{cls.__name__: cls for cls in (Counter, defaultdict, deque)},
    "np": np,
}
SAMPLES = [
    lambda: [[[1], [2]], [[3], [4]]],
    lambda: {0: {0: [1], 1: [2]}},
    lambda: [np.arange(2.0), np.ones(2)],
    lambda: np.arange(4).reshape(2, 2),
]


def choices(table):
    return [each for line in table.strip().splitlines() for each in line.split("; ")]


def expand(template, symbols, make):
    return "".join(make() if letter in symbols else letter for letter in template)


def program(rng):
    def variable():
        return rng.choice("ab")

    def expression(depth=2):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(["a", "b", "x", "x", "kept"])
        return expand(rng.choice(choices(EXPRESSIONS)), "AB", lambda: f"({expression(depth - 1)})")

    def statement(template):
        text = expand(expand(template, "V", variable), "E", expression).replace("@", "\n   ")
        return f"  try:\n   {text}\n  except Exception: pass"

    templates = ["V = E", "V = E", *rng.choices(choices(STATEMENTS), k=rng.randrange(3))]
    rng.shuffle(templates)
    templates.append(rng.choice(choices(PROBES)))
    lines = ["def same(v): return v", "def put(p, q): p.append(q)", "def f(x):", " a, b = [], []"]
    return "\n".join([*lines, " for _ in (0, 1):", *map(statement, templates)])


def check(seed):
    """Check one program's verdict against runs of it, and return the verdict's kind."""
    rng = random.Random(seed)
    source, sample = program(rng), rng.choice(SAMPLES)
    names = {**LIBRARIES, "kept": sample()}
    exec(source, names)
    proof = prove(names["f"])
    if not proof.pure:
        return "refused"
    argument = sample()
    names["f"](argument)
    assert repr(names["kept"]) == repr(sample()), source
    changed = repr(argument) != repr(sample())
    assert proof.mutates or not changed, source
    return "changed" if changed else "suspected" if proof.mutates else "clean"


def test_no_random_program_does_more_than_its_proof_allows():
    # A few later seeds never end, as NumPy unfolds a list that holds itself.
    verdicts = Counter(map(check, range(400)))
    assert min(verdicts[kind] for kind in ("refused", "changed", "clean")) >= 10, verdicts
