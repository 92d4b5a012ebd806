import asyncio
import dataclasses
import gc
import json
import threading

import httpx
import numpy as np
import pytest
from fastapi import BackgroundTasks, FastAPI, HTTPException, Request, Response
from fastapi.testclient import TestClient
from starlette.requests import ClientDisconnect

import aiorun
from aiorun import Dataset
from aiorun.fastapi import DatasetResponse
from tests.fastapi.servers import in_process, installed, leaving, serve
from tests.waiting import until

APPS = {"bare": FastAPI, "installed": installed, "middleware": lambda: installed(middleware=True)}


@pytest.fixture(params=APPS)
def app(request):
    return APPS[request.param]()


def streaming(app, dataset, *args, **options):
    @app.api_route("/", methods=["GET", "POST", "HEAD"])
    async def handler():
        return DatasetResponse(dataset, *args, **options)

    return app


async def fetch(elements, *args):
    async with in_process(streaming(installed(), Dataset.from_iterable(elements), *args)) as client:
        return await client.get("/")


@dataclasses.dataclass
class Hit:
    score: np.float32


async def test_ndjson_takes_numpy_values():
    response = await fetch(
        [
            {"matrix": np.eye(2, dtype=np.int8), np.int64(1): np.bool_(True)},
            Hit(np.float32(0.5)),
            np.array([np.nan, 1.5], np.longdouble),
            np.datetime64("2020-01-02", "ns"),
            b"\xfb",
        ]
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    assert list(map(json.loads, response.text.splitlines())) == [
        {"matrix": [[1, 0], [0, 1]], "1": True},
        {"score": 0.5},
        [None, 1.5],
        "2020-01-02T00:00:00.000000000",
        "-w==",
    ]


async def test_text_cannot_break_the_framing():
    texts = ["a\nb", "\r\n\r\nevent: error\ndata: x", "\u2028\x85\x0c\x1c\0", "", "é"]
    assert list(map(json.loads, (await fetch(texts)).text.splitlines())) == texts
    response = await fetch(texts, "sse")
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = response.text.splitlines()
    assert [json.loads(line.removeprefix("data: ")) for line in lines[::2]] == texts
    assert lines[1::2] == [""] * len(texts)


async def test_bytes_and_an_empty_dataset():
    elements = [b"", b"a", "é", np.array([[1, 2], [3, 4]], np.uint8).T]
    assert (await fetch(elements, "bytes")).content == b"a\xc3\xa9\1\3\2\4"
    empty = await fetch([])
    assert (empty.status_code, empty.content) == (200, b"")
    with pytest.raises(TypeError, match="not int"):
        await fetch([5], "bytes")


async def test_a_refilled_array_keeps_each_of_its_values():
    def refill():
        row = np.zeros(1, int)
        for number in range(500):
            row[0] = number
            yield row

    async with in_process(streaming(installed(), Dataset.from_generator(refill))) as client:
        assert (await client.get("/")).text.split() == [f"[{number}]" for number in range(500)]


def test_status_headers_and_background_tasks(app):
    done = []

    @app.get("/")
    def handler(background: BackgroundTasks):
        background.add_task(done.append, True)
        options = {"status_code": 201, "headers": {"a": "b"}, "media_type": "text/csv"}
        return DatasetResponse(Dataset.range(3), **options)

    response = TestClient(app).get("/")
    assert (response.status_code, response.headers["a"], response.text) == (201, "b", "0\n1\n2\n")
    assert response.headers["content-type"].startswith("text/csv")
    assert done


async def test_head_runs_nothing(app):
    seen = []
    async with in_process(streaming(app, Dataset.counter().map(seen.append))) as client:
        assert ((await client.head("/")).status_code, seen) == (200, [])


def failing_at(position, error):
    def check(number):
        if number == position:
            raise error
        return str(number)

    return Dataset.range(5).map(check)


@pytest.mark.parametrize(
    ("error", "status"),
    [(HTTPException(404), 404), (aiorun.ResourceExhaustedError(), 503), (OSError("secret"), 500)],
)
async def test_an_error_in_the_first_element_is_an_http_error(error, status):
    async with serve(streaming(installed(), failing_at(0, error))) as client:
        response = await client.get("/")
    assert response.status_code == status
    assert "secret" not in response.text


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("ndjson", '"0"\n{"error":"the stream failed"}\n'),
        ("sse", 'data: "0"\n\nevent: error\ndata: {"error":"the stream failed"}\n\n'),
        ("bytes", "0"),
    ],
)
async def test_a_later_error_never_looks_like_an_end(app, format, expected, caplog):
    received = ""
    dataset = failing_at(1, OSError("secret"))
    async with serve(streaming(app, dataset, format)) as client, client.stream("GET", "/") as reply:
        with pytest.raises(httpx.RemoteProtocolError):
            async for text in reply.aiter_text():
                received += text
    assert received == expected
    assert "secret" in caplog.text


async def test_the_elements_before_one_that_cannot_be_encoded_are_sent():
    received = ""
    app = streaming(installed(), Dataset.from_iterable([*range(50), object(), 51]))
    async with serve(app) as client, client.stream("GET", "/") as reply:
        with pytest.raises(httpx.RemoteProtocolError):
            async for text in reply.aiter_text():
                received += text
    assert received.splitlines() == [*map(str, range(50)), '{"error":"the stream failed"}']


async def test_an_objects_own_code_is_kept_off_the_loop():
    class Tensor:
        def tolist(self):
            return threading.get_ident()

    assert (await fetch([Tensor()])).json() != threading.get_ident()


async def test_a_datasets_own_client_disconnect_never_looks_like_an_end(app):
    async with serve(streaming(app, failing_at(1, ClientDisconnect()))) as client:
        with pytest.raises(httpx.RemoteProtocolError):
            await client.get("/")


async def test_middleware_that_gathers_the_body_cannot_pass_off_a_part_as_the_whole(caplog):
    app = streaming(installed(), failing_at(1, OSError("secret")), "bytes")

    @app.middleware("http")
    async def gather(request, call_next):
        response = await call_next(request)
        return Response(b"".join([piece async for piece in response.body_iterator]))

    async with serve(app) as client:
        assert (await client.get("/")).status_code == 500
    assert "secret" in caplog.text


class Source:
    """Yields `element` up to `count` times, and then waits for ever."""

    def __init__(self, element, count):
        self.element, self.count = element, count
        self.made, self.opened, self.closed = 0, False, False

    async def __call__(self):
        self.opened = True
        try:
            while self.made < self.count:
                self.made += 1
                yield self.element
            await asyncio.Event().wait()
        finally:
            self.closed = True


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(("method", "count"), [("GET", 1), ("POST", 1), ("GET", 0), ("POST", 0)])
async def test_a_disconnect_closes_the_source(app, method, count, without_gc, caplog):
    source = Source("first", count)
    async with serve(streaming(app, Dataset.from_generator(source))) as client:
        async with leaving(client, method, "/") as reader:
            await (reader.readuntil(b"first") if count else until(lambda: source.opened))
        await until(lambda: source.closed)
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize("make", [FastAPI, installed])
async def test_a_failing_send_closes_the_source_and_frees_the_slot(make, without_gc):
    source = Source("first", float("inf"))

    @aiorun.op(limit=1, concurrent=True)
    async def hold(element):
        if source.made > 1 and element == "first":
            await asyncio.Event().wait()
        return element

    async def send(message):
        if message.get("body"):
            await until(lambda: source.made > 1)
            raise OSError

    dataset = Dataset.from_iterable(["zeroth"]).concatenate(Dataset.from_generator(source))
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    await streaming(make(), dataset.map(hold))(scope, asyncio.Event().wait, send)
    assert source.closed
    assert await hold("free") == "free"


async def test_a_client_that_does_not_read_holds_the_source_back(app):
    source = Source(bytes(1 << 18), float("inf"))
    async with serve(streaming(app, Dataset.from_generator(source), "bytes")) as client:
        async with leaving(client, "GET", "/") as reader:
            await reader.readuntil(b"\r\n\r\n")
            made = -1
            while made < source.made:
                made = source.made
                assert made < 256  # 64 MB, far more than sockets hold
                await asyncio.sleep(0.05)
        await until(lambda: source.closed)


async def test_an_endless_dataset_leaves_the_loop_free_and_ends_with_its_client():
    app, ended = installed(), asyncio.Event()
    streaming(app, Dataset.counter(), background=ended_by(ended))
    app.get("/health")(lambda: "well")
    async with serve(app) as client:
        async with client.stream("GET", "/") as response:
            pieces = response.aiter_bytes()
            for _ in range(5):
                await anext(pieces)
                assert (await client.get("/health")).json() == "well"
        await until(ended.is_set)


def ended_by(event):
    async def mark():
        event.set()

    background = BackgroundTasks()
    background.add_task(mark)
    return background


async def test_the_deadline_covers_the_first_element():
    source = Source(None, 0)
    async with serve(streaming(installed(deadline=0.2), Dataset.from_generator(source))) as client:
        assert (await client.get("/")).status_code == 504
        await until(lambda: source.closed == source.opened)


def echoing(app):
    @app.post("/stream")
    async def stream(request: Request):
        return DatasetResponse(Dataset.from_iterable(request.stream()), "bytes")

    @app.post("/read")
    async def read(request: Request):
        return DatasetResponse(Dataset.from_iterable([await request.body()]), "bytes")

    return app


@pytest.mark.parametrize("middleware", [False, True])
async def test_the_dataset_may_read_the_request(middleware):
    async def upload():
        for number in range(200):
            yield b"%d," % number
            await asyncio.sleep(0)

    async with serve(echoing(installed(middleware=middleware))) as client:
        response = await client.post("/stream", content=upload())
    assert response.text == "".join(f"{number}," for number in range(200))


async def test_without_install_an_unread_body_is_an_error_and_not_a_loss():
    async with in_process(echoing(FastAPI())) as client:
        assert (await client.post("/read", content=b"body")).text == "body"
        with pytest.raises(aiorun.FailedPreconditionError, match="install"):
            await client.post("/stream", content=b"body")


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="from_iterable"):
        DatasetResponse([1, 2])
    with pytest.raises(ValueError, match="'ndjson', 'sse', 'bytes'"):
        DatasetResponse(Dataset.range(1), "csv")
