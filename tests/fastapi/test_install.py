import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import time
from typing import Annotated

import httpx
import numpy as np
import pytest
import threadpoolctl
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient
from pydantic import BaseModel

import aiorun
from aiorun.fastapi import DatasetResponse, cancel_on_disconnect, get_runtime, install, max_requests
from aiorun.workers.cpus import available_cpus
from tests.fastapi.servers import in_process, installed, leaving, serve
from tests.waiting import until


def test_one_runtime_serves_the_lifespan_middleware_and_handlers_and_then_closes():
    seen = []

    def look():
        seen.append(aiorun.current_runtime())
        assert not seen[-1].closed

    @contextlib.asynccontextmanager
    async def lifespan(app):
        look()
        yield {"greeting": "hello"}
        look()

    app = FastAPI(lifespan=lifespan)
    install(app)

    @app.middleware("http")
    async def outer(request, call_next):
        look()
        return await call_next(request)

    @app.get("/")
    def handler(request: Request, runtime: Annotated[aiorun.Runtime, Depends(get_runtime)]):
        look()
        seen.append(runtime)
        return request.state.greeting

    @app.websocket("/")
    async def chat(socket: WebSocket):
        look()
        await socket.accept()
        await socket.close()

    for _ in range(2):  # each startup has a runtime of its own
        seen.clear()
        with TestClient(app) as client:
            assert client.get("/").json() == "hello"
            with client.websocket_connect("/"):
                pass
        assert seen == [seen[0]] * 6
        assert seen[0].closed


def with_runtime_route(app):
    @app.get("/")
    async def threads():
        return aiorun.current_runtime().blocking_threads

    return app


def test_a_given_runtime_serves_once_and_a_factory_each_time():
    app = with_runtime_route(installed(runtime=aiorun.Runtime(blocking_threads=7)))
    with TestClient(app) as client:
        assert client.get("/").json() == 7
    with pytest.raises(aiorun.FailedPreconditionError, match="lambda"), TestClient(app):
        pass
    app = with_runtime_route(installed(runtime=lambda: aiorun.Runtime(blocking_threads=9)))
    for _ in range(2):
        with TestClient(app) as client:
            assert client.get("/").json() == 9


async def test_an_entered_runtime_is_only_borrowed():
    async with aiorun.Runtime(blocking_threads=7) as runtime:
        async with serve(with_runtime_route(installed(runtime=runtime))) as client:
            assert (await client.get("/")).json() == 7
        assert not runtime.closed


def batching_app():
    app = installed()
    double = aiorun.batched(lambda items: [2 * item for item in items])

    @app.get("/{number}")
    async def handler(number: int):
        return await double(number)

    return app


def test_test_client_without_a_lifespan_has_a_new_loop_for_each_request():
    client = TestClient(batching_app())
    assert [client.get(f"/{number}").json() for number in range(3)] == [0, 2, 4]


async def test_asgi_transport():
    async with in_process(batching_app()) as client:
        responses = await asyncio.gather(*(client.get(f"/{number}") for number in range(3)))
    assert [response.json() for response in responses] == [0, 2, 4]


class Point(BaseModel):
    x: float
    y: float


def test_ops_and_functions_are_routes_and_may_return_numpy_values():
    app = installed()

    @app.post("/norm")
    @aiorun.op(setup=lambda: 10)
    def norm(scale, point: Point):
        return {"norm": np.float32(np.hypot(point.x, point.y) * scale)}

    @app.get("/ramp/{count}")
    @aiorun.function
    def ramp(count: int, step: int = 1):
        return aiorun.lazy(np.arange(count)) * step

    with TestClient(app) as client:
        assert client.post("/norm", json={"x": 3, "y": 4}).json() == {"norm": 50}
        assert client.get("/ramp/3?step=2").json() == [0, 2, 4]
        assert client.get("/ramp/three").status_code == 422
        assert "Point" in client.get("/openapi.json").text


def test_numpy_under_a_loose_annotation_fails_with_a_cure_that_works():
    app = installed()

    @app.get("/cured", response_model=None)
    @app.get("/loose")
    async def ramp() -> dict[str, object]:
        return {"ramp": np.arange(2)}

    with pytest.raises(Exception, match="response_model=None"):
        TestClient(app).get("/loose")
    assert TestClient(app).get("/cured").json() == {"ramp": [0, 1]}


async def test_one_rejected_input_in_a_batch_of_eight():
    app, sizes = installed(), []

    @aiorun.batched(max_size=8, max_wait=30)
    def predict(items):
        sizes.append(len(items))
        return [HTTPException(422) if item == 3 else -item for item in items]

    @app.get("/{number}")
    async def handler(number: int):
        return await predict(number)

    async with serve(app) as client:
        responses = await asyncio.gather(*(client.get(f"/{number}") for number in range(8)))
    assert responses.pop(3).status_code == 422
    assert [response.json() for response in responses] == [0, -1, -2, -4, -5, -6, -7]
    assert sizes == [8]


def with_failing_routes(app):
    @app.get("/full")
    async def full():
        raise aiorun.ResourceExhaustedError("secret")

    @app.get("/late")
    async def late():
        raise aiorun.DeadlineExceededError("secret")

    @app.get("/group")
    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(full())

    @app.get("/own")
    async def own():
        raise TimeoutError

    @app.get("/hang")
    async def hang():
        await asyncio.Event().wait()

    return app


@pytest.mark.parametrize("prefix", ["", "/sub", "/sub/deep", "/own-install"])
async def test_overload_and_deadlines_pass_through_middleware_and_mounts(prefix):
    app = with_failing_routes(installed(middleware=True, deadline=0.02))
    sub = with_failing_routes(FastAPI())
    sub.mount("/deep", GZipMiddleware(with_failing_routes(FastAPI())))
    app.mount("/sub", sub)
    app.mount("/own-install", with_failing_routes(installed(deadline=30)))
    async with in_process(app) as client:
        hung = await client.get(f"{prefix}/hang")
    assert (hung.status_code, hung.headers["stamp"]) == (504, "yes")

    app = with_failing_routes(installed(middleware=True, deadline=30))
    app.mount("/sub", sub)
    app.mount("/own-install", with_failing_routes(installed()))
    async with in_process(app) as client:
        for path, status in [("full", 503), ("group", 503), ("late", 504)]:
            response = await client.get(f"{prefix}/{path}")
            assert (response.status_code, response.headers["stamp"]) == (status, "yes")
            assert ("retry-after" in response.headers) == (status == 503)
            assert "secret" not in response.text
        with pytest.raises(TimeoutError):
            await client.get(f"{prefix}/own")


@pytest.mark.parametrize("path", ["/op", "/stream"])
async def test_max_requests_refuses_only_its_own_routes_until_a_place_is_free(path):
    app, entered, limited = installed(), asyncio.Event(), [Depends(max_requests(1))]
    app.get("/health")(lambda: "ok")
    app.get("/quick", dependencies=limited)(lambda: "ok")

    @app.get("/op", dependencies=limited)
    @aiorun.op
    async def hang(number: int = 1):
        if number:
            entered.set()
            await asyncio.Event().wait()

    @app.get("/stream", dependencies=limited)
    async def stream():
        return DatasetResponse(aiorun.Dataset.range(2).map(hang))

    async with serve(app) as client:
        async with leaving(client, "GET", path):
            await entered.wait()
            refused = await client.get("/quick")
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert (await client.get("/health")).status_code == 200
        async with asyncio.timeout(30):
            while (await client.get("/quick")).status_code != 200:
                await asyncio.sleep(0.01)


async def test_the_apps_own_exception_handler_wins():
    app = with_failing_routes(installed())
    app.add_exception_handler(aiorun.ResourceExhaustedError, lambda *_: JSONResponse({}, 429))
    async with in_process(app) as client:
        assert (await client.get("/full")).status_code == 429


async def test_a_mounted_app_may_be_the_only_one_installed():
    outer = FastAPI()
    outer.mount("/sub", with_failing_routes(installed(deadline=0.01)))
    async with serve(outer) as client:
        assert (await client.get("/sub/hang")).status_code == 504


def test_a_router_included_later_keeps_its_lifespan():
    events = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        events.append(aiorun.current_runtime().blocking_threads)
        yield

    app = installed(runtime=aiorun.Runtime(blocking_threads=7))
    app.include_router(APIRouter(lifespan=lifespan))
    with TestClient(app):
        assert events == [7]


async def test_shutdown_waits_for_requests_before_the_apps_own_teardown():
    events, entered, leave = [], asyncio.Event(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield
        events.append("teardown")

    app = FastAPI(lifespan=lifespan)
    install(app)

    @app.get("/")
    async def handler():
        entered.set()
        await leave.wait()
        events.append(await aiorun.op(str.lower)("ANSWER"))

    async with in_process(app) as client:
        async with app.router.lifespan_context(app):
            request = asyncio.create_task(client.get("/"))
            await entered.wait()
            asyncio.get_running_loop().call_later(0.03, leave.set)
        await request
    assert events == ["answer", "teardown"]


async def test_a_timed_out_process_task_costs_only_its_worker():
    runtime = aiorun.Runtime(processes=1)
    app = installed(runtime=runtime, warm_processes=True)

    @app.get("/{seconds}")
    @aiorun.op(on="process", timeout=0.3)
    def nap(seconds: float):
        time.sleep(seconds)
        return os.getpid()

    async with serve(app) as client:
        await until(lambda: runtime.processes_are_warm)
        first = (await client.get("/0")).json()
        assert (await client.get("/60")).status_code == 504
        assert (await client.get("/0")).json() not in (first, os.getpid())


def test_web_concurrency_divides_the_cores(monkeypatch):
    app = installed()
    app.get("/")(lambda: aiorun.current_runtime().cpus)
    for workers, cpus in [("1", available_cpus()), ("4096", 1), ("many", available_cpus())]:
        monkeypatch.setenv("WEB_CONCURRENCY", workers)
        with TestClient(app) as client:
            assert client.get("/").json() == cpus


def test_only_the_default_runtime_changes_process_settings_and_only_while_it_runs():
    def settings():
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        threads = max(each["num_threads"] for each in blas)
        return threads, sys.getswitchinterval(), gc.get_threshold()

    before = threads, interval, thresholds = settings()
    with TestClient(installed()):
        fewer = min(threads, max(1, available_cpus() - 1))
        assert settings() == (fewer, pytest.approx(0.0005), (20_000, *thresholds[1:]))
    assert settings() == before
    with TestClient(installed(runtime=aiorun.Runtime())):
        assert settings()[1:] == (interval, thresholds)


APP = """
import aiorun, fastapi
app = fastapi.FastAPI()
aiorun.fastapi.install(app)
app.get("/")(lambda: aiorun.current_runtime().cpus)
"""


def test_uvicorns_workers_divide_the_cores(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    options = ["--app-dir", str(tmp_path), "--host", "127.0.0.1", "--port", "0", "--workers", "2"]
    command = [sys.executable, "-m", "uvicorn", "shop:app", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(word for line in server.stderr for word in line.split() if "http:" in word)
            next(line for line in server.stderr if "startup complete" in line)
            cpus = httpx.get(url, trust_env=False, timeout=30).json()
        finally:
            server.terminate()
            server.communicate()
    assert cpus == max(1, available_cpus() // 2)


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="FastAPI app"):
        install(APIRouter())
    with pytest.raises(TypeError, match="runtime must be"):
        install(FastAPI(), 5)
    with pytest.raises(ValueError, match="deadline"):
        install(FastAPI(), deadline=0)
    with pytest.raises(ValueError, match="count"):
        max_requests(0)
    with pytest.raises(RuntimeError, match="already"):
        install(installed())
    app = FastAPI()
    app.post("/", dependencies=[Depends(cancel_on_disconnect)])(lambda: None)
    with pytest.raises(RuntimeError, match=r"install\(app\)"):
        TestClient(app).post("/")
    with pytest.raises(RuntimeError, match="has started"):
        install(app)
