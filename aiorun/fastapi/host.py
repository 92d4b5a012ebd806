"""An app's runtime, from startup to shutdown."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import sys
from collections.abc import AsyncIterator, Callable

from aiorun.errors import FailedPreconditionError
from aiorun.runtime import Runtime
from aiorun.workers.blas import limit_blas
from aiorun.workers.cpus import available_cpus

_SECONDS_TO_DRAIN = 5.0
_POLL_SECONDS = 0.01
_SWITCH_SECONDS = 0.0005
_YOUNG_OBJECTS = 20_000


class Host:
    """Opens and closes the runtime with the app."""

    def __init__(self, given: Runtime | Callable[[], Runtime] | None, warm_processes: bool) -> None:
        self._given = given
        self._warm_processes = warm_processes
        # Without a lifespan, as in a mounted app, None leaves in force whichever one is current.
        self.runtime = given if isinstance(given, Runtime) else None
        self.requests: set[object] = set()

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
            stack.callback(setattr, self, "runtime", self.runtime)
            self.runtime = runtime
            await runtime.run_blocking(self._warm, runtime)
            if self._given is None:
                await _make_room_for_the_loop(runtime, stack)
            yield

    def _warm(self, runtime: Runtime) -> None:
        runtime.compute.submit(int).result()
        if self._warm_processes:
            runtime.processes.warm()

    async def drain(self) -> None:
        """Give the requests that are still running, or cleaning up, a while to end."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_DRAIN):
                while self.requests:
                    await asyncio.sleep(_POLL_SECONDS)


async def _make_room_for_the_loop(runtime: Runtime, stack: contextlib.AsyncExitStack) -> None:
    """Change the process-wide settings that suit a busy event loop badly, until `stack` ends."""
    # A product is as slow as its slowest thread, so none should share the loop's core.
    stack.callback(await runtime.run_blocking(limit_blas, max(1, runtime.cpus - 1)))
    # After each NumPy call, a kernel waits this long for a busy loop to hand over the GIL.
    if sys.getswitchinterval() > _SWITCH_SECONDS:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
    # A request that waits holds some 100 objects. If a few of those are enough to set the garbage
    # collector off, it takes a third of the loop's time, in pauses of up to 50 ms, to find nothing.
    if 0 < (young := gc.get_threshold()[0]) < _YOUNG_OBJECTS:
        stack.callback(gc.set_threshold, young)
        gc.set_threshold(_YOUNG_OBJECTS)


def _share_of_the_machine() -> Runtime:
    cpus = max(1, available_cpus() // _server_workers())
    return Runtime(inter_op_threads=cpus, intra_op_threads=cpus, processes=cpus)


def _server_workers() -> int:
    """Return how many processes serve this app, as far as can be told."""
    # uvicorn starts each worker with its configuration as an argument, and offers it nowhere else.
    config = getattr(multiprocessing.current_process(), "_kwargs", {}).get("config")
    workers = str(getattr(config, "workers", None) or os.environ.get("WEB_CONCURRENCY"))
    return max(1, int(workers)) if workers.isdecimal() else 1
