"""A NumPy model behind FastAPI, loaded by wrk over loopback. Arguments choose servers by name,
or the parts "streams" and "overload".

wrk shares the machine's cores with each server.
"""

import asyncio
import contextlib
import functools
import http.client
import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

from aiorun.workers.cpus import available_cpus
from benchmarks.harness import compare

# wrk's clients wait for each answer. Many that pause between requests come near to a fixed rate.
SCRIPT = """
wrk.method, wrk.body = "POST", '{"row": 7}'
wrk.headers["Content-Type"] = "application/json"
if PAUSE > 0 then function delay() return math.random(0, 2 * PAUSE) end end
function done(summary, latency)
  print(summary.duration, summary.requests, summary.errors.status, latency:percentile(99))
end
"""

# `install` makes all of these settings. Peers run with them, and without the switch interval,
# which does not suit every one.
SOME = {"OPENBLAS_NUM_THREADS": str(max(1, available_cpus() - 1)), "GC_THRESHOLD": "20000"}
ALL = SOME | {"SWITCH_SECONDS": "0.0005"}

# A name, the app with its argument, and the process's settings.
SERVERS = [
    ("aiorun.batched", "aiorun_batched", {}),
    ("aiorun.batched, no settings", "aiorun_untuned", {}),
    ("aiorun.op, unbatched", "aiorun_op", {}),
    ("def route", "def_route", {}),
    ("def route, BLAS + GC", "def_route", SOME),
    ("def route, all settings", "def_route", ALL),
    ("batched, 5 ms (its default)", "batched 5", {}),
    ("batched, 1 ms, BLAS + GC", "batched 1", SOME),
    ("batched, 1 ms, all settings", "batched 1", ALL),
    ("batched, 0 ms (spins), BLAS + GC", "batched 0", SOME),
    ("batched, 0 ms, all settings", "batched 0", ALL),
    ("LitServe, 20 ms, all settings", "litserve 20", ALL),
    ("LitServe, 1 ms, all settings", "litserve 1", ALL),
    ("no model", "no_model", {}),
    ("no model, with install", "no_model install", {}),
]


class Load(NamedTuple):
    """Requests a second, and seconds."""

    offered: float
    good: float
    p99: float


def ask(port, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client:
        client.request(method, path, body, {"Content-Type": "application/json"})
        response = client.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def running(app, environment=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    name, *settings = app.split()
    command = [sys.executable, "-m", "benchmarks.serving_apps", name, str(port), *settings]
    server = psutil.Popen(command, env=os.environ | (environment or {}), stdout=subprocess.DEVNULL)
    try:
        while True:
            with contextlib.suppress(OSError):
                if ask(port, "POST", "/predict", '{"row": 0}')[0] == 200:
                    break
            if server.poll() is not None:
                sys.exit(f"{app} did not start")
            time.sleep(0.05)
        yield server, port
    finally:
        family = [server, *server.children(recursive=True)] if server.poll() is None else []
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # an overwhelmed server would take long to drain
        server.wait()


def load(port, clients, seconds, pause_ms=0, meanwhile=None):
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(SCRIPT.replace("PAUSE", str(pause_ms)))
        script.flush()
        options = ["-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=30s", f"-s{script.name}"]
        command = ["wrk", *options, f"http://127.0.0.1:{port}/predict"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            while meanwhile and wrk.poll() is None:
                meanwhile()
            report = wrk.communicate()[0]
    micros, requests, refused, p99 = map(float, report.splitlines()[-1].split())
    return Load(requests / micros * 1e6, (requests - refused) / micros * 1e6, p99 / 1e6)


def throughput(servers):
    print(f"\nA model of 5 M weights\n  {'':<36}{'1 client':>12}{'128 clients':>14}{'p99':>12}")
    for name, app, environment in servers:
        package = app.split()[0]
        if package in ("batched", "litserve") and not importlib.util.find_spec(package):
            print(f"  skipping {name}: not installed (`make peers` installs it)")
            continue
        with running(app, environment) as (_, port):
            # One run of each: a second would start behind the requests that the first left queued.
            one, many = load(port, 1, 2), load(port, 128, 3)
        print(f"  {name:<36}{one.good:>10,.0f}/s{many.good:>12,.0f}/s{many.p99 * 1e3:>9,.0f} ms")


def streams():
    routes = {
        "DatasetResponse": "dataset",
        "StreamingResponse, a write a line": "lines",
        "StreamingResponse, joined by hand": "joined",
    }
    with running("streams") as (_, port):

        def read(route, count, times):
            for _ in range(times):
                assert ask(port, "GET", f"/{route}?count={count}")[1].count(b"\n") == count

        for title, count, times, items in [
            ("Lines of one long NDJSON stream", 30_000, 1, 30_000),
            ("Streams of 10 lines", 10, 50, 50),
        ]:
            reads = {
                name: functools.partial(read, route, count, times) for name, route in routes.items()
            }
            asyncio.run(compare(title, reads, items=items))


def overload():
    with running("aiorun_overloaded") as (server, port):
        peak = load(port, 128, 3).good
        clients, delays, memory = 900, [], []

        def check_health():
            start = time.perf_counter()
            assert ask(port, "GET", "/health")[0] == 200
            delays.append(time.perf_counter() - start)
            memory.append(server.memory_info().rss / 2**20)
            time.sleep(0.01)

        # The requests that are served take 128 to 192 clients out of circulation.
        pause_ms = round((clients - 160) / (2.1 * peak) * 1e3)
        result = load(port, clients, 10, pause_ms, check_health)
    delays = delays[len(delays) // 10 :]  # at first, all the clients connect at once
    print(
        f"\nOverload: {result.offered:,.0f}/s offered to a capacity of {peak:,.0f}/s\n"
        f"  goodput {result.good:,.0f}/s, {result.good / peak:.0%} of the peak\n"
        f"  health route: p99 {statistics.quantiles(delays, n=100)[-1] * 1e3:.0f} ms\n"
        f"  memory: {memory[len(memory) // 4]:.0f} MB after a quarter, {memory[-1]:.0f} at the end"
    )


def main(words):
    if shutil.which("wrk") is None:
        return print("skipping the serving benchmark: wrk is not installed")
    if servers := [each for each in SERVERS if any(word in each[0] for word in words or [""])]:
        throughput(servers)
    if not words or "streams" in words:
        streams()
    if not words or "overload" in words:
        overload()


if __name__ == "__main__":
    main(sys.argv[1:])
