"""A remembered proof follows what the names mean now, and never runs the user's code."""

import gc
import json
import weakref

import numpy as np

import aiorun
from aiorun.graph.purity import prove


def define(source, **names):
    """Functions without source files, as `python -c` and notebooks make them."""
    exec(source, names)
    return names


def test_an_assert_is_allowed():
    # pytest rewrites the asserts in this file into calls of its own helpers.
    assert prove(define("def f(x):\n assert x > 0, f'{x} is negative'\n return x")["f"]).pure


def test_rebinding_a_helper_changes_the_verdict():
    names = define("def f(x): return g(x)\ndef g(x): return h(x)", h=abs)
    verdicts = []
    for helper in (abs, print, len, lambda x: input(), lambda x: x):
        names["h"] = helper
        verdicts.append(prove(names["f"]).pure)
    assert verdicts == [True, False, True, False, True]


def test_shadowing_a_builtin_changes_the_verdict():
    names = define("def f(x): return len(x)")
    assert prove(names["f"]).pure
    names["len"] = print
    assert not prove(names["f"]).pure


def test_a_patched_library_function_is_unknown(monkeypatch):
    def parse(text):
        return json.loads(text)

    assert prove(parse).pure
    monkeypatch.setattr(json, "loads", lambda text: print(text))
    assert not prove(parse).pure


def test_closures_of_one_code_get_their_own_verdicts():
    def adding(amount):
        return lambda x: x + amount

    proofs = [prove(adding(amount)) for amount in (1, [1], object(), (2, "a"))]
    assert [proof.pure for proof in proofs] == [True, True, False, True]
    assert [proof.reads_mutable for proof in proofs] == [None, "amount", None, None]


def test_a_captured_container_is_checked_again_each_time():
    table = {"a": [1]}

    def look_up(key):
        return table[key] * 2

    assert prove(look_up).pure
    table["a"].append(object())
    assert not prove(look_up).pure


def test_a_huge_capture_is_checked_only_if_it_cannot_change():
    def member_of(words):
        return lambda word: word in words

    assert "too large" in prove(member_of(set(range(60_000)))).reason
    assert prove(member_of(frozenset(range(60_000)))).pure


def test_a_frozenset_is_not_taken_for_one_that_had_its_address():
    for member, pure in [(1, True), (object(), False)] * 10:
        words = frozenset({member})
        assert prove(lambda word, words=words: word in words).pure == pure
        del words


def test_a_table_of_functions_is_as_pure_as_its_worst():
    table = {"double": lambda x: x * 2, "size": len}

    def dispatch(x):
        return table[x[0]](x[1])

    assert prove(dispatch).pure
    table["size"] = lambda x: print(x)
    assert "`print`" in prove(dispatch).reason


def test_a_container_that_holds_itself_and_a_function_is_not_proven():
    loop = [len]
    loop.append(loop)
    assert not prove(lambda x: loop[0](x)).pure


def test_a_proof_keeps_no_capture_alive():
    weights = np.ones(3)
    reference = weakref.ref(weights)
    assert prove(lambda x, weights=weights: x @ weights).pure
    del weights
    gc.collect()
    assert reference() is None


def test_no_hook_of_a_captured_object_runs():
    ran = []

    def spy(*args):
        ran.append(args)
        raise AssertionError

    hooks = ["__getattr__", "__eq__", "__hash__", "__bool__", "__len__", "__iter__", "__repr__"]
    members = dict.fromkeys(hooks, spy)
    meta = type("Meta", (type,), {**members, "__getattribute__": spy})
    classes = [
        meta("Hooked", (), {**members, "__getattribute__": spy}),
        type("Disguised", (), {**members, "__class__": property(spy), "__dict__": property(spy)}),
        type("Described", (), {"size": type("Field", (), {"__get__": spy})()}),
    ]
    for suspect in [*classes, *(cls() for cls in classes)]:
        assert not prove(suspect).pure
        assert not prove(lambda x, suspect=suspect: suspect.size + x).pure
        assert not prove(lambda x, held=(suspect,): held[0] + x).pure
    assert not ran


def test_very_long_or_deep_code_is_not_proven_and_raises_nothing():
    chain = "\n".join(f"def f{n}(x): return f{n + 1}(x)" for n in range(300))
    assert "deeply" in prove(define(chain, f300=abs)["f0"]).reason
    assert prove(define(chain, f300=abs)["f290"]).pure


async def test_an_array_that_a_function_has_borrowed_can_still_change():
    weights = np.ones(2)
    examine = aiorun.op(lambda: prove(lambda x: x * weights).reads_mutable, on="loop")
    assert await aiorun.function(lambda x: (x * weights, examine())[1])(np.ones(2)) == "weights"
