"""Traced graphs: snapshots, their arguments, library calls and pictures."""

from xml.etree import ElementTree

import numpy as np
import pytest

import aiorun

pytestmark = pytest.mark.usefixtures("shared_runtime")


@aiorun.op
async def shout(text):
    return text.upper()


@aiorun.function
def announce(x, text):
    shout("first")
    return {"sum": (x[1:] * 2).sum(axis=0), "text": shout(text)}


async def test_a_graph_is_a_snapshot():
    weights, runs = np.ones(2), []
    graph = aiorun.function(lambda x: (runs.append(1), x * weights, [])).trace(np.ones(2))
    weights[:] = 5
    _, product, empty = await graph(np.full((3, 2), 2.0))
    assert product.tolist() == [[2, 2]] * 3 and runs == [1]
    empty.append(1)
    assert (await graph(np.ones(2)))[2] == []
    with pytest.raises(AttributeError):
        graph.nodes = ()


async def test_plain_arguments_are_fixed_unless_lazy():
    x = np.ones(3)
    with pytest.raises(TypeError, match=r"aiorun.lazy\('a'\)"):
        announce.trace(x, "a")(x, "b")
    graph = announce.trace(x, text=aiorun.lazy("a"))
    assert await graph(text="b", x=x) == {"sum": 4, "text": "B"}


async def test_arguments_that_would_give_a_wrong_result_are_refused():
    x = np.ones(3)
    mean = aiorun.function(lambda p: p["x"].sum() / len(p["x"] + 1) + p["y"].sum())
    graph = mean.trace({"x": x, "y": x})
    assert await graph({"y": np.ones(5), "x": x}) == 6
    for argument, cause in [
        ({"x": np.ones(4), "y": x}, "relied on its shape"),
        ({"x": x, "y": x.astype(int)}, "traced as float64, but is int64"),
        ({"x": x, "y": 1.0}, "but is float"),
        ({"x": x}, "structure"),
    ]:
        with pytest.raises(TypeError, match=cause):
            await graph(argument)
        with pytest.raises(TypeError, match=cause):
            await aiorun.function(lambda p: graph(p))(argument)


@pytest.mark.parametrize("disable", [(), ["inlining"]])
async def test_functions_call_graphs_with_effects_in_order(disable):
    seen = []
    note = aiorun.op(seen.append)
    inner = aiorun.function(lambda x: (note(x.sum()), np.linalg.inv(x))[1]).trace(np.eye(2))

    @aiorun.function
    def outer(x):
        note("start")
        fallback = inner(x * 0).catch(np.linalg.LinAlgError, -1)
        return inner(inner(x * 2)).trace(), fallback

    async with aiorun.Runtime(optimizer=aiorun.OptimizerConfig(disable=disable)):
        assert await outer(np.eye(2)) == (4, -1)
    assert seen == ["start", 0, 4, 1]


def test_a_graph_prints_and_draws_itself():
    graph = announce.trace(np.ones(3), aiorun.lazy("a"))
    assert str(graph).splitlines() == [
        "graph announce(x: float64, text):",
        "    %1 = shout('first')  # ordered",
        "    %2 = getitem(x, 1:)",
        "    %3 = multiply(%2, 2)",
        "    %4 = sum(%3, axis=0)",
        "    %5 = shout(text)  # ordered, after %1 %2 %3 %4",
        "    %6 = dict(%4, %5)",
        "    return %6",
    ]
    chart = graph.mermaid()
    assert chart.startswith("flowchart TD") and '["multiply"]' in chart and "-.->" in chart
    labels = [text.text for text in ElementTree.fromstring(graph._repr_svg_()).findall("{*}text")]
    assert labels[:3] == ["x: float64", "text", "shout"] and labels[-1] == "return"
