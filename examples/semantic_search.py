"""A semantic search service on a sentence-embedding model, which is downloaded on first use.

    python examples/semantic_search.py [--port 8000] [--model FOLDER]

    curl -T notes.txt -X POST localhost:8000/documents      # one document a line
    curl 'localhost:8000/search?q=feline+pets&limit=3'
    curl 'localhost:8000/search?q=feline+pets&limit=3&page=...'    # "next" of the answer before

Queries and documents from all clients share the model's batches. The index lives in memory.
"""

import argparse
import base64
import contextlib
import hmac
import secrets
from pathlib import Path
from typing import Annotated

import huggingface_hub
import numpy as np
import onnxruntime
import tokenizers
import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request

import aiorun
from aiorun import Dataset
from aiorun.fastapi import DatasetResponse, install

MODEL = "Xenova/all-MiniLM-L6-v2"
DIMENSIONS = 384
MAX_TOKENS = 256
MAX_LINE_BYTES = 8192
MAX_DOCUMENTS = 100_000
MAX_HITS = 1000


class Embedder:
    def __init__(self, folder=None):
        def find(name):
            return (
                str(Path(folder, name)) if folder else huggingface_hub.hf_hub_download(MODEL, name)
            )

        tokenizer = tokenizers.Tokenizer.from_file(find("tokenizer.json"))
        tokenizer.truncation = tokenizers.Truncation(MAX_TOKENS)
        tokenizer.padding = tokenizers.Padding()
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = aiorun.current_runtime().intra_op_threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(
            find("onnx/model.onnx"), options, providers=["CPUExecutionProvider"]
        )

    # A batch is padded to its longest text, so texts go with others of about their length. Bytes
    # stand in for tokens in `size`, which bounds the time that one batch holds up the rest.
    @aiorun.batched(
        max_size=4 * MAX_TOKENS,
        size=lambda text: min(len(text.encode()) + 2, MAX_TOKENS),
        key=lambda text: min(len(text), 4 * MAX_TOKENS).bit_length() // 2,
        pure=True,
    )
    def embed(self, texts):
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.session.run(None, inputs)[0]
        pooled = (tokens * mask[..., None]).sum(1)
        return (pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).astype(np.float32)


class Index:
    """Documents are only ever appended, so the first `count` of them are a snapshot."""

    def __init__(self):
        self.texts = []
        self.vectors = np.empty((MAX_DOCUMENTS, DIMENSIONS), np.float32)  # paged in as it fills

    @aiorun.op(on="loop")
    def add(self, document):
        text, vector = document
        if len(self.texts) == MAX_DOCUMENTS:
            raise HTTPException(507, "the index is full")
        self.vectors[len(self.texts)] = vector
        self.texts.append(text)
        return {"id": len(self.texts) - 1}

    @aiorun.op(concurrent=True)
    def rank(self, query, count):
        """Return the best of the first `count` documents, as a dataset."""
        scores = self.vectors[:count] @ query
        best = np.argsort(-scores, kind="stable")[:MAX_HITS]
        return Dataset.from_arrays({"id": best, "score": scores[best]})


class PageTokens:
    """A token is a snapshot and an iterator's state. It comes back from a client, so it is signed
    together with the query: nothing that this process did not write is ever restored."""

    def __init__(self):
        self.secret = secrets.token_bytes(32)

    def sign(self, query, payload):
        return hmac.digest(hmac.digest(self.secret, query.encode(), "sha256"), payload, "sha256")

    def write(self, query, count, state):
        payload = count.to_bytes(4) + state
        return base64.urlsafe_b64encode(self.sign(query, payload) + payload).decode()

    def read(self, query, token):
        with contextlib.suppress(ValueError):
            data = base64.urlsafe_b64decode(token)
            signature, payload = data[:32], data[32:]
            if hmac.compare_digest(signature, self.sign(query, payload)):
                return int.from_bytes(payload[:4]), payload[4:]
        raise HTTPException(400, "this is not a page of this search")


async def lines_of(request):
    """Yield the body's lines, bar the blank ones, as it arrives."""

    async def pieces():
        async for piece in request.stream():
            yield piece
        yield b"\n"

    rest = b""
    async for piece in pieces():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if text := checked(line).decode(errors="replace").strip():
                yield text
        checked(rest)


def checked(line):
    if len(line) > MAX_LINE_BYTES:
        raise HTTPException(413, f"a document may have up to {MAX_LINE_BYTES} bytes")
    return line


def make_app(model_folder=None):
    app = FastAPI(title="Semantic search")
    install(app, deadline=30)
    embedder, index, tokens = Embedder(model_folder), Index(), PageTokens()

    async def with_vector(text):
        return text, await embedder.embed(text)

    @app.post("/documents")
    async def ingest(request: Request):
        """Take a document a line, and answer with a line for each as soon as it is searchable."""
        lines = Dataset.from_generator(lambda: lines_of(request))
        return DatasetResponse(lines.map(with_vector, concurrency=64).map(index.add))

    @app.get("/search")
    async def search(
        q: Annotated[str, Query(min_length=1, max_length=1000)],
        limit: Annotated[int, Query(ge=1, le=100)] = 10,
        page: Annotated[str | None, Query(max_length=2000)] = None,
    ):
        """Return the nearest documents. Later pages ignore what was added since the first."""
        count, state = (len(index.texts), None) if page is None else tokens.read(q, page)
        ranking = await index.rank(await embedder.embed(q), count)
        hits = []
        async with ranking.iterator(state=state) as iterator:
            async for hit in iterator:
                hits.append(hit | {"text": index.texts[hit["id"]]})
                if len(hits) == limit:
                    return {"hits": hits, "next": tokens.write(q, count, await iterator.save())}
        return {"hits": hits, "next": None}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", help=f"a folder laid out like {MODEL}, to use instead")
    arguments = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        app = make_app(arguments.model)
        uvicorn.run(app, host="127.0.0.1", port=arguments.port, timeout_graceful_shutdown=0.5)
