import asyncio
import subprocess
import sys
import threading
import time

import httpx
import pytest
from fastapi import FastAPI
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import aiorun
from aiorun import Dataset, op, tracing
from aiorun.metrics import Metrics
from tests.waiting import poll_until_cancelled, until


@pytest.fixture
def metrics():
    with Metrics() as made:
        yield made


def read(metrics, metric, **labels):
    return metrics.registry.get_sample_value(f"aiorun_{metric}", labels)


def load(metrics, kind, name):
    gauges = "pool_size", "pool_busy", "queue_depth"
    return tuple(read(metrics, gauge, kind=kind, name=name) for gauge in gauges)


@op
async def fetch(x):
    return x


async def test_an_app_serves_them_only_where_they_are_mounted(metrics):
    app = FastAPI()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as web:
        assert (await web.get("/metrics")).status_code == 404
        app.add_route("/metrics", metrics)
        await fetch(1)
        text = (await web.get("/metrics")).text
    assert 'aiorun_op_seconds_count{device="loop",name="fetch"} 1.0' in text
    assert b"aiorun" not in generate_latest(REGISTRY)


def test_nothing_is_imported_or_collected_unasked():
    script = (
        "import sys, aiorun; from aiorun import tracing; aiorun.profile\n"
        "assert 'prometheus_client' not in sys.modules\n"
        "import aiorun.metrics; assert not tracing.listeners"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_functions_maps_and_pool_tasks_are_counted_without_tracing_in_detail(metrics):
    @aiorun.function
    def twice(x):
        return fetch(fetch(x))

    await twice(1)
    await Dataset.range(5).map(fetch).to_list()
    async with aiorun.ThreadPool(1, "mine") as pool:
        await pool.run(time.sleep, 0.01)
    assert read(metrics, "function_seconds_count", name="twice") == 1
    assert read(metrics, "map_elements_total", name="map(fetch)") == 5
    assert read(metrics, "pool_task_seconds_count", name="mine") == 1
    assert read(metrics, "pool_task_seconds_sum", name="mine") >= 0.01
    assert not tracing.detailed


async def test_a_batchers_queue_is_read_at_the_scrape(metrics):
    started, go = asyncio.Event(), asyncio.Event()

    @aiorun.batched(max_size=4)
    async def gauged(items):
        started.set()
        await go.wait()
        return items

    calls = asyncio.gather(*map(gauged, range(7)))
    await started.wait()
    assert load(metrics, "batches", "gauged") == (1, 1, 3)
    go.set()
    await calls
    assert load(metrics, "batches", "gauged") == (1, 0, 0)
    assert read(metrics, "batch_size_count", name="gauged") == 2
    assert read(metrics, "batch_size_sum", name="gauged") == 7
    assert read(metrics, "batch_wait_seconds_count", name="gauged") == 2


async def test_a_thread_pools_use_is_shown_until_it_closes(metrics):
    go = threading.Event()
    async with aiorun.ThreadPool(2, "gauged") as pool:
        calls = asyncio.gather(*[pool.run(go.wait, 30) for _ in range(5)])
        await until(lambda: load(metrics, "threads", "gauged") == (2, 2, 3))
        go.set()
        await calls
    assert load(metrics, "threads", "gauged") == (None, None, None)


async def test_a_runtimes_threads_and_processes_are_shown(metrics):
    await aiorun.current_runtime().aclose()
    async with aiorun.Runtime(blocking_threads=2, processes=1) as runtime:
        remote = op(poll_until_cancelled, on="process")
        calls = [asyncio.ensure_future(remote()) for _ in range(7)]
        await until(lambda: load(metrics, "processes", "aiorun-processes") == (1, 1, 6))
        calls += [runtime.spawn(runtime.run_blocking(poll_until_cancelled)) for _ in range(3)]
        await until(lambda: load(metrics, "threads", "aiorun-blocking") == (2, 2, 1))
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await until(lambda: load(metrics, "processes", "aiorun-processes") == (1, 0, 0))


async def test_loop_lag_is_measured_on_a_loop_that_started_later(metrics):
    await fetch(1)
    time.sleep(0.15)
    await until(lambda: read(metrics, "loop_lag_seconds_count"))
    assert read(metrics, "loop_lag_seconds_sum") >= 0.09


def test_label_values_are_bounded_and_survive_exposition():
    hostile = 'a"}\n\\\ud800' + "x" * 1000
    with Metrics(max_names=3) as metrics:
        for name in (hostile, *map(str, range(50))):
            tracing.emit("op", name, device="loop")
        families = text_string_to_metric_families(generate_latest(metrics.registry).decode())
    counts = {
        sample.labels["name"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "aiorun_op_seconds_count"
    }
    assert counts == {hostile.replace("\ud800", "?")[:100]: 1, "0": 1, "1": 1, "(other)": 48}


def test_closing_stops_collection_and_frees_the_registry():
    registry = CollectorRegistry()
    with Metrics(registry) as metrics:
        assert b"aiorun_loop_lag_seconds" in generate_latest(registry)
        with pytest.raises(aiorun.FailedPreconditionError, match="close the other"):
            Metrics(registry)
    metrics.close()
    assert (generate_latest(registry), tracing.listeners) == (b"", [])
    Metrics(registry).close()


def test_an_app_is_not_a_registry():
    with pytest.raises(TypeError, match="add_route"):
        Metrics(FastAPI())
