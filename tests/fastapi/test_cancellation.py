import asyncio
import contextlib
import logging
import threading

import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from fastapi.responses import StreamingResponse

import aiorun
from aiorun.fastapi import cancel_on_disconnect, finish_on_disconnect, install
from tests.fastapi.servers import installed, leaving, serve
from tests.waiting import poll_until_cancelled, until

LONG_ENOUGH_TO_NOTICE = 0.15  # seconds

with_and_without_middleware = pytest.mark.parametrize("middleware", [False, True])


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]


@with_and_without_middleware
async def test_a_disconnect_stops_a_thread_and_no_later_node_starts(middleware):
    app, events = installed(middleware=middleware), []

    @aiorun.op
    def work():
        events.append("started")
        try:
            poll_until_cancelled()
        finally:
            events.append("stopped")

    @app.get("/")
    @aiorun.function
    def handler():
        return aiorun.op(events.append)(work())

    async with serve(app) as client:
        async with leaving(client, "GET", "/"):
            await until(lambda: events)
        await until(lambda: "stopped" in events)
    assert events == ["started", "stopped"]


async def test_a_disconnect_stops_a_process(tmp_path):
    app, started, stopped = installed(), tmp_path / "started", tmp_path / "stopped"

    @app.get("/")
    @aiorun.op(on="process")
    def work():
        started.touch()
        try:
            poll_until_cancelled()
        finally:
            stopped.touch()

    async with serve(app) as client:
        async with leaving(client, "GET", "/"):
            await until(started.exists)
        await until(stopped.exists)


async def test_a_disconnect_withdraws_a_queued_item():
    app, seen, waiting, go = installed(), [], set(), asyncio.Event()

    @aiorun.batched
    async def predict(items):
        seen.extend(items)
        await go.wait()
        return items

    @app.get("/{name}")
    async def handler(name: str):
        waiting.add(name)
        try:
            return await predict(name)
        finally:
            waiting.remove(name)

    async with serve(app) as client:
        staying = asyncio.create_task(client.get("/stays"))
        await until(lambda: seen)
        async with leaving(client, "GET", "/leaves"):
            await until(lambda: "leaves" in waiting)
        await until(lambda: "leaves" not in waiting)
        go.set()
        assert (await staying).json() == "stays"
    assert seen == ["stays"]


@pytest.mark.parametrize(
    ("method", "dependency", "outcome"),
    [
        ("HEAD", None, "cancelled"),
        ("POST", None, "finished"),
        ("POST", cancel_on_disconnect, "cancelled"),
        ("GET", finish_on_disconnect, "finished"),
    ],
)
async def test_which_handlers_are_cancelled(method, dependency, outcome):
    app, events, go = installed(middleware=True), [], asyncio.Event()

    async def session():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            events.append("cleaned up")

    dependencies = [Depends(each) for each in (dependency, session) if each]

    @app.api_route("/", methods=[method], dependencies=dependencies)
    async def handler():
        events.append("started")
        try:
            await go.wait()
            events.append("finished")
        except asyncio.CancelledError:
            events.append("cancelled")
            raise

    async with serve(app) as client:
        async with leaving(client, method, "/", b"a body that nobody reads"):
            await until(lambda: events)
        if outcome == "finished":
            await asyncio.sleep(LONG_ENOUGH_TO_NOTICE)
            go.set()
        await until(lambda: len(events) == 3)
    assert events == ["started", outcome, "cleaned up"]


@with_and_without_middleware
async def test_a_client_that_stays_has_its_body_read_whole(middleware):
    app, body = installed(middleware=middleware), bytes(range(251)) * 20_000

    @app.post("/", dependencies=[Depends(cancel_on_disconnect)])
    async def handler(request: Request):
        await asyncio.sleep(LONG_ENOUGH_TO_NOTICE)
        return [await request.body() == body, await request.is_disconnected()]

    async with serve(app) as client:
        assert (await client.post("/", content=body)).json() == [True, False]


async def test_a_body_over_the_apps_limit_is_still_refused_after_reading_ahead():
    app = FastAPI(max_body_size=10)
    install(app)

    @app.post("/", dependencies=[Depends(cancel_on_disconnect)])
    async def handler(request: Request):
        await asyncio.sleep(LONG_ENOUGH_TO_NOTICE)
        return len(await request.body())

    async def unannounced():
        yield b"x" * 100

    async with serve(app) as client:
        assert (await client.post("/", content=unannounced())).status_code == 413


async def test_reading_ahead_is_bounded():
    app, pulled = installed(), []

    @app.get("/")
    async def handler():
        await until(lambda: pulled)
        await asyncio.sleep(0.02)

    async def receive():
        pulled.append(1 << 16)
        await asyncio.sleep(0)
        return {"type": "http.request", "body": bytes(pulled[-1]), "more_body": True}

    async def send(message):
        pass

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    await app(scope, receive, send)
    assert sum(pulled) == 1 << 20


@with_and_without_middleware
async def test_background_tasks_and_streams_outlast_the_deadline(middleware):
    app, done = installed(middleware=middleware, deadline=0.4), asyncio.Event()

    async def afterwards():
        await asyncio.sleep(0.02)
        done.set()

    async def slowly():
        yield b"first "
        await asyncio.sleep(0.42)
        yield b"last"

    @app.get("/")
    async def handler(background: BackgroundTasks):
        background.add_task(afterwards)
        await asyncio.sleep(0.06)  # so that the disconnect is being listened for
        return StreamingResponse(slowly())

    async with serve(app) as client:
        assert (await client.get("/")).text == "first last"
        await until(done.is_set)


@with_and_without_middleware
async def test_504_does_not_wait_for_a_handler_that_cannot_stop(middleware):
    app, leave = installed(middleware=middleware, deadline=0.05), threading.Event()

    @app.post("/blocks")
    def blocks():
        leave.wait(30)

    @app.post("/ignores")
    async def ignores():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "too late"

    async with serve(app) as client:
        for path in ("/blocks", "/ignores"):
            response = await client.post(path, timeout=10)
            assert (response.status_code, response.json()) == (504, {"detail": "Gateway Timeout"})
        leave.set()
