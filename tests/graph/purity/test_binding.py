import math
import pickle
import sys
import traceback
import types
from functools import partial

import cloudpickle
import pytest

from aiorun.graph.purity import bind, prove

SOURCE = """
def helper(x):
    return x * SCALE

def direct(x, *, offset=0):
    return [helper(v) + offset for v in [x]][0]

def by_default(x, step=helper):
    return step(x)

STEPS = (helper, abs)

def from_tuple(x):
    for step in STEPS:
        x = step(x)
    return x

def recursive(x):
    return SCALE + recursive(x - 1) if x else 0

def from_module(x):
    return math.floor(settings.helper(x) * settings.ONE)

class Model:
    def apply(self, x):
        return helper(x)
"""


@pytest.fixture
def script():
    module = types.ModuleType("script")
    vars(module).update(SCALE=2, ONE=1, settings=module, math=math)
    exec(SOURCE, vars(module))
    module.partial = partial(module.by_default, step=module.direct)
    module.method = module.Model().apply
    return module


@pytest.mark.parametrize(
    "name", ["direct", "by_default", "from_tuple", "recursive", "from_module", "partial", "method"]
)
def test_rebinding_a_global_does_not_reach_a_bound_function(script, name):
    original = getattr(script, name)
    bound = bind(original)
    script.SCALE = script.ONE = 10
    assert original(3) != 6
    assert bound(3) == 6
    assert prove(bound) == prove(original)


@pytest.mark.parametrize("name", ["direct", "from_tuple", "recursive", "from_module", "partial"])
def test_a_bound_function_is_pickled_by_value(script, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "script", script)
    payload = cloudpickle.dumps(bind(getattr(script, name)))
    script.SCALE = script.ONE = 10
    assert pickle.loads(payload)(3) == 6


def test_rebinding_a_closure_variable_does_not_reach_a_bound_function():
    scale = 2
    bound = bind(lambda x, rng: x * scale + rng.integers(1))
    scale = 10
    assert bound(3, types.SimpleNamespace(integers=lambda high: 0)) == 6


def test_a_mutable_capture_is_shared_not_copied():
    table = {}
    bound = bind(lambda key: table[key])
    table["a"] = 1
    assert bound("a") == 1


def test_a_function_with_effects_is_left_alone():
    count = 0

    def step(x):
        nonlocal count
        count += 1

    bind(step)(0)
    assert count == 1


def test_a_traceback_shows_the_users_line():
    def invert(x):
        return 1 / x

    with pytest.raises(ZeroDivisionError) as caught:
        bind(invert)(0)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.filename, frame.name, frame.line) == (__file__, "invert", "return 1 / x")
