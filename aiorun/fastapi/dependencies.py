"""Functions for `Depends`. They are async so that FastAPI does not send them to a thread."""

import threading
from collections.abc import AsyncIterator, Callable

from starlette.requests import Request

from aiorun.arguments import check_count
from aiorun.errors import FailedPreconditionError, ResourceExhaustedError
from aiorun.fastapi.exchange import EXCHANGE, Exchange
from aiorun.runtime import Runtime, current_runtime


async def get_runtime() -> Runtime:
    """Return the app's runtime: `runtime: Annotated[Runtime, Depends(get_runtime)]`."""
    return current_runtime()


async def cancel_on_disconnect(request: Request) -> None:
    """Cancel this route's handler when its client leaves, as is the default for GET and HEAD.

    @app.post("/predict", dependencies=[Depends(cancel_on_disconnect)])
    """
    _exchange_of(request).set_cancel_on_disconnect(True)


async def finish_on_disconnect(request: Request) -> None:
    """Let this route's handler finish when its client leaves, even for GET and HEAD."""
    _exchange_of(request).set_cancel_on_disconnect(False)


def max_requests(count: int) -> Callable[[Request], AsyncIterator[None]]:
    """Let `count` requests into a route at once, and answer further ones with 503.

        @app.post("/resize", dependencies=[Depends(max_requests(32))])

    A request counts until its response has ended. Routes that are given the same one share it.
    """
    places = threading.Semaphore(check_count("count", count))  # an app may serve on several loops

    async def hold_a_place(request: Request) -> AsyncIterator[None]:
        _exchange_of(request)
        if not places.acquire(blocking=False):
            raise ResourceExhaustedError(f"{count} requests are running, which is max_requests")
        try:
            yield
        finally:
            places.release()

    return hold_a_place


def _exchange_of(request: Request) -> Exchange:
    exchange: Exchange | None = request.scope.get(EXCHANGE)
    if exchange is None:
        raise FailedPreconditionError("this dependency needs aiorun.fastapi.install(app)")
    return exchange
