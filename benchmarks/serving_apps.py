"""The servers that bench_serving loads: `python -m benchmarks.serving_apps NAME PORT [SETTING]`."""

import gc
import json
import os
import sys

import numpy as np
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from pydantic_core import to_json

import aiorun
import aiorun.fastapi

if "SWITCH_SECONDS" in os.environ:  # at import, so that it reaches LitServe's workers too
    sys.setswitchinterval(float(os.environ["SWITCH_SECONDS"]))
if "GC_THRESHOLD" in os.environ:
    gc.set_threshold(int(os.environ["GC_THRESHOLD"]))

rng = np.random.default_rng(0)
ROWS = rng.standard_normal((256, 1024), np.float32)
HIDDEN = rng.standard_normal((1024, 2560), np.float32) / 32
OUTPUT = rng.standard_normal((2560, 1024), np.float32) / 32


class Query(BaseModel):
    row: int


def model(rows):
    """Two layers, with 5.2 million weights."""
    return (np.maximum(ROWS[rows] @ HIDDEN, 0) @ OUTPUT).argmax(1).tolist()


def slow_model(rows):
    """Slow enough that the model runs out of capacity well before HTTP does."""
    return model(rows * 8)[: len(rows)]


def serve(predict, port, install=False, runtime=None):
    app = FastAPI()
    if install:
        aiorun.fastapi.install(app, runtime)

    @app.post("/predict")
    async def route(query: Query):
        return {"label": await predict(query.row)}

    @app.get("/health")
    async def health():
        return "ok"

    run(app, port)


def run(app, port):
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", timeout_graceful_shutdown=1)


def aiorun_batched(port):
    serve(aiorun.batched(model), port, install=True)


def aiorun_untuned(port):
    serve(aiorun.batched(model), port, install=True, runtime=aiorun.Runtime())


def aiorun_op(port):
    serve(aiorun.op(lambda row: model([row])[0]), port, install=True)


def aiorun_overloaded(port):
    serve(aiorun.batched(slow_model, max_queue=128), port, install=True)


def no_model(port, install=""):
    async def nothing(row):
        return row

    serve(nothing, port, bool(install))


def streams(port):
    app = FastAPI()
    aiorun.fastapi.install(app)
    app.post("/predict")(lambda: "up")

    def hit(number):
        return {"id": number, "score": number / 7}

    @app.get("/dataset")
    async def dataset(count: int):
        return aiorun.fastapi.DatasetResponse(aiorun.Dataset.range(count).map(hit))

    @app.get("/lines")
    async def lines(count: int):
        async def body():
            for number in range(count):
                yield json.dumps(hit(number)) + "\n"

        return StreamingResponse(body())

    @app.get("/joined")
    async def joined(count: int):
        async def body():
            for start in range(0, count, 1000):
                numbers = range(start, min(count, start + 1000))
                yield b"".join([to_json(hit(number)) + b"\n" for number in numbers])

        return StreamingResponse(body())

    run(app, port)


def def_route(port):
    app = FastAPI()

    @app.post("/predict")
    def route(query: Query):
        return {"label": model([query.row])[0]}

    run(app, port)


def batched(port, wait_ms):
    from batched import aio

    serve(aio.dynamically(model, batch_size=64, timeout_ms=float(wait_ms)), port)


def litserve(port, wait_ms):
    from benchmarks import serving_litserve

    serving_litserve.run(port, float(wait_ms) / 1000)


if __name__ == "__main__":
    name, port, *settings = sys.argv[1:]
    globals()[name](int(port), *settings)
