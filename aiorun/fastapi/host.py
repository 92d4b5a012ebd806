"""An app's runtime, from startup to shutdown."""

import asyncio
import contextlib
import multiprocessing
import os
from collections.abc import AsyncIterator, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aiorun.errors import FailedPreconditionError
from aiorun.runtime import Runtime
from aiorun.workers.cpus import available_cpus

STREAM_ERRORS = "aiorun.stream_errors"  # the key, in a scope, of a list of what cut its body short

_SECONDS_TO_DRAIN = 5.0
_POLL_SECONDS = 0.01


class Host:
    """Opens and closes the runtime with the app, and makes it current in each request."""

    def __init__(self, given: Runtime | Callable[[], Runtime] | None, warm_processes: bool) -> None:
        self._given = given
        self._warm_processes = warm_processes
        # Without a lifespan, as in a mounted app, None leaves in force whichever one is current.
        self._runtime = given if isinstance(given, Runtime) else None
        self._requests: set[object] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        given = self._given or _share_of_the_machine
        runtime = given if isinstance(given, Runtime) else given()
        if runtime.closed:
            raise FailedPreconditionError(
                "this app's Runtime has been closed. To start the app more than once, write "
                "install(app, lambda: Runtime(...))"
            )
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(runtime)
            except FailedPreconditionError:  # whoever entered it will close it
                stack.enter_context(runtime.activate())
            stack.callback(setattr, self, "_runtime", self._runtime)
            self._runtime = runtime
            await runtime.run_blocking(self._warm, runtime)
            yield

    def _warm(self, runtime: Runtime) -> None:
        runtime.compute.submit(int).result()
        if self._warm_processes:
            runtime.processes.warm()

    async def drain(self) -> None:
        """Give the requests that are still running, or cleaning up, a while to end."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_DRAIN):
                while self._requests:
                    await asyncio.sleep(_POLL_SECONDS)

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Call `app`, which includes all the middleware."""
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        stream_errors = scope.setdefault(STREAM_ERRORS, [])

        async def forward(message: Message) -> None:
            # `BaseHTTPMiddleware` gives a failed stream a normal end before it passes the error on.
            if stream_errors and message["type"] == "http.response.body":
                message = {**message, "more_body": True}
            await send(message)

        self._requests.add(forward)
        try:
            with self._runtime.activate() if self._runtime else contextlib.nullcontext():
                await app(scope, receive, forward)
        finally:
            self._requests.remove(forward)


def _share_of_the_machine() -> Runtime:
    cpus = max(1, available_cpus() // _server_workers())
    return Runtime(inter_op_threads=cpus, intra_op_threads=cpus, processes=cpus)


def _server_workers() -> int:
    """Return how many processes serve this app, as far as can be told."""
    # uvicorn starts each worker with its configuration as an argument, and offers it nowhere else.
    config = getattr(multiprocessing.current_process(), "_kwargs", {}).get("config")
    workers = str(getattr(config, "workers", None) or os.environ.get("WEB_CONCURRENCY"))
    return max(1, int(workers)) if workers.isdecimal() else 1
