"""The meta-optimizer: scheduling, rollback, the library, the report and the deadline."""

import dataclasses
import threading

import numpy as np
import pytest

import aiorun
from aiorun import OptimizerConfig, optimize, register_pass
from aiorun.optimizer import registry
from tests.waiting import poll_until_cancelled, until

X = np.arange(3.0)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_passes", {k: dict(v) for k, v in registry._passes.items()})


@pytest.fixture
def graph():
    return aiorun.function(lambda x: np.sin(x) + np.sin(x)).trace(X)


async def test_passes_run_always_once_or_last(graph):
    calls = []
    for when in "last", "once", "always":
        register_pass(when, when=when)(lambda g, w=when: calls.append(w) or dataclasses.replace(g))
    await optimize(graph, OptimizerConfig(iterations=3))
    assert calls == ["once", "always", "always", "always", "last"]


async def test_the_report_and_the_fixed_point(graph):
    config = OptimizerConfig(iterations=9, passes=["common_subexpressions", "fusion"])
    result = await optimize(graph, config)
    assert [(run.name, run.nodes_before, run.nodes_after) for run in result.report] == [
        ("common_subexpressions", 3, 2),
        ("common_subexpressions", 2, 2),
        ("fusion", 2, 1),
    ]
    assert "3 -> 2 nodes" in str(result.report) and "no change" in str(result.report)
    assert graph.node_count == 3
    assert (await optimize(graph, OptimizerConfig(passes=()))).graph is graph


async def test_names_are_checked_across_kinds(graph):
    register_pass("for_datasets", kind="dataset")(lambda ds: ds)
    assert not (await optimize(graph, OptimizerConfig(passes=["for_datasets"]))).report
    report = (await optimize(graph, OptimizerConfig(disable=["fusion"]))).report
    assert "fusion" not in {run.name for run in report}
    with pytest.raises(aiorun.InvalidArgumentError, match="no pass is named 'fuson'"):
        await optimize(graph, OptimizerConfig(disable=["fuson"]))
    with pytest.raises(aiorun.InvalidArgumentError, match="already"):
        register_pass("fusion")(lambda g: g)
    with pytest.raises(TypeError, match="trace"):
        await optimize(aiorun.function(lambda: 1))


@pytest.mark.parametrize(
    "bad",
    [
        lambda g: 1 / 0,
        lambda g: None,
        lambda g: dataclasses.replace(g, nodes=g.nodes[::-1]),
        lambda g: dataclasses.replace(g, output=99),
    ],
)
async def test_a_bad_pass_is_undone_and_reported(graph, bad):
    register_pass("bad")(bad)
    result = await optimize(graph, OptimizerConfig(passes=["bad", "fusion"]))
    assert result.report[0].error is not None and "undone" in str(result.report)
    assert result.graph.node_count == 1
    assert (await result.graph(X)).tolist() == (2 * np.sin(X)).tolist()
    strict = OptimizerConfig(fail_on_error=True)
    with pytest.raises(type(result.report[0].error)):
        await optimize(graph, strict)
    async with aiorun.Runtime(optimizer=strict):
        with pytest.raises(type(result.report[0].error)):
            await graph(X)


async def test_each_reachable_function_is_optimized_once_after_the_main_graph():
    @aiorun.function
    def leaf(x):
        return x + 1 + 1

    @aiorun.function
    def middle(x):
        return leaf_graph(leaf_graph(x))

    leaf_graph = leaf.trace(X)
    middle_graph = middle.trace(X)
    main = aiorun.function(lambda x: middle_graph(leaf_graph(x))).trace(X)
    result = await optimize(main, OptimizerConfig(passes=["fusion"]))
    assert [(run.function, run.changed) for run in result.report] == [
        (None, False),
        ("leaf", True),
        ("middle", False),
    ]
    assert (await result.graph(X)).tolist() == [6, 7, 8]


@pytest.mark.parametrize("checks", [True, False])
async def test_no_pass_holds_the_caller_past_the_deadline(graph, checks):
    release, text, later = threading.Event(), str(graph), []
    register_pass("slow")(lambda g: poll_until_cancelled() if checks else release.wait(30) and g)
    register_pass("later")(lambda g: later.append(1) or g)
    async with aiorun.Runtime():
        with pytest.raises(aiorun.DeadlineExceededError) as caught:
            await optimize(graph, OptimizerConfig(timeout=0.05))
        release.set()
    assert isinstance(caught.value, TimeoutError) and caught.value.graph is graph
    assert str(graph) == text and not later


async def test_a_function_runs_unoptimized_when_time_runs_out(caplog):
    def chain(x):
        for _ in range(10_000):
            x = x + 1
        return x

    function = aiorun.function(chain)
    async with aiorun.Runtime(optimizer=OptimizerConfig(timeout=0.001)):
        assert (await function(X))[0] == 10_000
        await until(lambda: "chain runs unoptimized" in caplog.text)
        assert (await function(X))[0] == 10_000
