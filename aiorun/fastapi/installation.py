"""`install`: joins aiorun to an app's lifespan and middleware."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Host as HostRoute
from starlette.routing import Mount, Router
from starlette.types import ASGIApp

from aiorun.arguments import check_positive
from aiorun.errors import FailedPreconditionError
from aiorun.fastapi.encoding import teach_fastapi_numpy
from aiorun.fastapi.host import Host
from aiorun.fastapi.middleware import Hosted, Supervisor
from aiorun.runtime import Runtime


def install(
    app: Starlette,
    runtime: Runtime | Callable[[], Runtime] | None = None,
    deadline: float | None = None,
    *,
    warm_processes: bool = False,
) -> None:
    """Give `app`, and the apps mounted in it, a runtime, cancellation and answers to overload.

    The runtime is current in the app's own lifespan, middleware and handlers. A GET or HEAD
    handler is cancelled when its client leaves. `ResourceExhaustedError` gives 503 and
    `DeadlineExceededError` gives 504, unless the app has exception handlers for them.

    Args:
        runtime: A runtime, or a function that makes one at each startup. It is closed at shutdown,
            unless you have entered it yourself. Default: one with this server worker's share of
            the cores. Only the default also keeps BLAS off the loop's core, shortens Python's
            switch interval and collects garbage less often, while the app runs.
        deadline: Seconds that a handler has to start its response. Past them it is cancelled,
            whatever its method, and the client gets 504.
        warm_processes: Start the worker processes with the app, and not on first use.
    """
    if not isinstance(app, Starlette):
        raise TypeError(f"install takes a FastAPI app, not {type(app).__name__}")
    if not (runtime is None or isinstance(runtime, Runtime) or callable(runtime)):
        raise TypeError(f"runtime must be a Runtime or a function that makes one, not {runtime!r}")
    if deadline is not None:
        deadline = check_positive("deadline", deadline)
    if app.middleware_stack is not None:
        raise FailedPreconditionError("this app has started: call install(app) where you create it")
    if hasattr(app.state, "aiorun"):
        raise FailedPreconditionError("install has been called on this app already")
    host = app.state.aiorun = Host(runtime, warm_processes)
    own_lifespan, build_own_stack = app.router.lifespan_context, app.build_middleware_stack

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[Any]:
        async with host.running(), own_lifespan(app) as state:
            yield state
            await host.drain()

    # The stack is built on first use, by when every middleware and mount is there.
    def build_stack() -> ASGIApp:
        _supervise(app, deadline)
        app.user_middleware.insert(0, _Ours(Hosted, host))
        return build_own_stack()

    app.router.lifespan_context = lifespan
    app.build_middleware_stack = build_stack  # type: ignore[method-assign]
    teach_fastapi_numpy()


def _supervise(app: Starlette, deadline: float | None) -> None:
    """Give `app` a `Supervisor`, and each app mounted in it, which would else answer 500 first."""
    others = [each for each in app.user_middleware if not isinstance(each, _Ours)]
    app.user_middleware = [*others, _Ours(Supervisor, deadline)]
    app.middleware_stack = None
    for mounted in _mounted_in(app.router):
        if not hasattr(mounted.state, "aiorun"):  # or else it sees to itself
            _supervise(mounted, None)


class _Ours(Middleware):
    """Marks our entries in an app's list of middleware, which may be built more than once."""


def _mounted_in(app: object) -> Iterator[Starlette]:
    if isinstance(app, Starlette):
        yield app
    elif isinstance(app, Router):
        for route in app.routes:
            if isinstance(route, Mount | HostRoute):
                yield from _mounted_in(route.app)
    elif hasattr(app, "app"):  # a middleware
        yield from _mounted_in(app.app)
