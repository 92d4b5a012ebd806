"""Real servers on loopback, and clients that can leave."""

import asyncio
import contextlib
import socket

import httpx
import uvicorn
from fastapi import FastAPI

import aiorun.fastapi
from tests.waiting import until


def installed(*, middleware=False, **options):
    app = FastAPI()
    aiorun.fastapi.install(app, **options)
    if middleware:

        @app.middleware("http")
        async def stamp(request, call_next):
            response = await call_next(request)
            response.headers["stamp"] = "yes"
            return response

    return app


class Server(uvicorn.Server):
    async def main_loop(self):
        self.up.set()
        await self.stop.wait()

    async def shutdown(self, sockets):
        """Take uvicorn's steps, without its pauses of 0.1 s. The examples' tests use its own."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        await until(lambda: not (self.server_state.connections or self.server_state.tasks))
        await self.lifespan.shutdown()


@contextlib.asynccontextmanager
async def serve(app):
    """Run uvicorn on this loop, and yield a client of it."""
    server = Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
    server.up, server.stop = asyncio.Event(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        await server.up.wait()
        try:
            async with httpx.AsyncClient(
                base_url=url, trust_env=False, verify=False, timeout=30
            ) as client:
                yield client
        finally:
            server.stop.set()
            await serving


def in_process(app):
    """Return a client that calls `app` with no server and no lifespan."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@contextlib.asynccontextmanager
async def leaving(client, method, path, body=b""):
    """Send a request, and hang up when the block ends. Nothing reads the response."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    head = f"{method} {path} HTTP/1.1\r\nHost: app\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    try:
        yield reader
    finally:
        writer.transport.abort()
