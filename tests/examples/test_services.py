"""The example services, each run as a user would run it."""

import contextlib
import io
import json
import re
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.timeout(300)  # the first run downloads a model


@contextlib.contextmanager
def running(name, log, stop):
    """Yield a client of the example. Then stop it with a signal, in the middle of an upload."""
    command = [sys.executable, EXAMPLES / name, "--port", "0"]
    with log.open("w") as output:
        server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=output)
    try:
        while not (url := re.search(r"http://127.0.0.1:\d+(?= )", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.02)
        with httpx.Client(base_url=url[0], trust_env=False, verify=False, timeout=60) as client:
            yield client
            assert "Traceback" not in log.read_text()
            with unfinished_upload(client, "/thumbnail" if "thumb" in name else "/documents"):
                children = server.children(recursive=True)
                server.send_signal(stop)
                server.wait(20)
        assert "Application shutdown complete" in log.read_text()
        assert not psutil.wait_procs(children, timeout=5)[1]
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            server.kill()
        server.wait()


def unfinished_upload(client, path):
    """Return a socket whose request has reached the handler, and whose body never comes."""
    upload = socket.create_connection(("127.0.0.1", client.base_url.port))
    headers = "Host: app\r\nContent-Length: 9\r\nExpect: 100-continue"
    upload.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    assert b" 100 " in upload.recv(100)
    return upload


DOCUMENTS = [
    "The central bank raised interest rates again.",
    "A kitten dozed on the windowsill.",
    "Knead the dough and let it rise overnight.",
    "The striker scored twice in the final.",
    *(f"Invoice number {number} is overdue." for number in range(21)),
]


class TestSemanticSearch:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory):
        log = tmp_path_factory.mktemp("search") / "log"
        with running("semantic_search.py", log, signal.SIGINT) as client:
            assert client.get("/search?q=nothing+yet").json() == {"hits": [], "next": None}
            body = "\n\n".join(DOCUMENTS).encode()
            pieces = (body[start : start + 50] for start in range(0, len(body), 50))
            lines = client.post("/documents", content=pieces).text.splitlines()
            assert [json.loads(line)["id"] for line in lines] == list(range(len(DOCUMENTS)))
            yield client

    def test_concurrent_queries_find_meanings_and_not_words(self, client):
        def best(query):
            return client.get("/search", params={"q": query}).json()["hits"][0]["text"]

        queries = ["monetary policy", "sleepy cat", "baking bread", "football match"]
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(best, queries * 4)) == DOCUMENTS[:4] * 4

    def test_pages_cover_a_snapshot_once(self, client):
        def ids(answer):
            return [hit["id"] for hit in answer["hits"]]

        query = {"q": "unpaid bill", "limit": 7}
        expected = ids(client.get("/search", params=query | {"limit": 100}).json())
        answer = client.get("/search", params=query).json()
        assert client.post("/documents", content=b"unpaid bill \xff").status_code == 200
        found = ids(answer)
        while answer["next"]:
            answer = client.get("/search", params=query | {"page": answer["next"]}).json()
            found += ids(answer)
        assert found == expected
        assert sorted(found) == list(range(len(DOCUMENTS)))

    def test_bad_input_is_refused(self, client):
        token = client.get("/search?q=a&limit=1").json()["next"]
        altered = token[:50] + ("A" if token[50] != "A" else "B") + token[51:]
        for query, page in [
            ("b", token),
            ("a", altered),
            ("a", token[:60]),
            ("a", "é"),
            ("a", "="),
        ]:
            assert client.get("/search", params={"q": query, "page": page}).status_code == 400
        assert client.get("/search?q=a&limit=0").status_code == 422
        assert client.get("/search?q=%00%ff%ed%a0%80").status_code == 200
        assert client.post("/documents", content=b"x" * 10_000).status_code == 413


def encoded(image, format, **options):
    image.save(output := io.BytesIO(), format, **options)
    return output.getvalue()


def claiming_to_be(width, height):
    """Return a small PNG whose header gives another size."""
    data = encoded(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


class TestThumbnailer:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory):
        log = tmp_path_factory.mktemp("thumbnailer") / "log"
        with running("thumbnailer.py", log, signal.SIGTERM) as client:
            yield client

    def test_a_photo_comes_back_small_upright_and_without_metadata(self, client):
        exif = Image.Exif()
        exif[0x0112], exif[0x013B] = 6, "the photographer"  # turned a quarter, and its artist
        photo = encoded(Image.new("RGB", (800, 400), "red"), "JPEG", exif=exif)
        response = client.post("/thumbnail?size=100", content=photo)
        small = Image.open(io.BytesIO(response.content))
        assert (small.format, small.size) == ("WEBP", (50, 100))
        assert small.getpixel((25, 50)) == pytest.approx((255, 0, 0), abs=8)
        assert b"photographer" not in response.content

    def test_bad_input_is_refused(self, client):
        whole = encoded(Image.effect_noise((64, 64), 50), "PNG")
        for body, status in [
            (b"", 422),
            (whole[: len(whole) // 2], 422),
            (encoded(Image.new("L", (4, 4)), "TIFF"), 422),
            (claiming_to_be(9_000, 9_000), 413),
            (claiming_to_be(100_000, 100_000), 413),
            (bytes(17 * 2**20), 413),
            (whole, 200),
        ]:
            assert client.post("/thumbnail", content=body).status_code == status
        assert client.post("/thumbnail?size=5000", content=whole).status_code == 422

    def test_overload_is_refused_until_clients_leave(self, client):
        with contextlib.ExitStack() as uploads:
            for _ in range(32):
                uploads.enter_context(unfinished_upload(client, "/thumbnail"))
            assert client.post("/thumbnail").headers["retry-after"] == "1"
        while (status := client.post("/thumbnail").status_code) == 503:
            time.sleep(0.01)
        assert status == 422
