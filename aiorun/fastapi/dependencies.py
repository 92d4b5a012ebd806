"""Functions for `Depends`. They are async so that FastAPI does not send them to a thread."""

from starlette.requests import Request

from aiorun.errors import FailedPreconditionError
from aiorun.fastapi.middleware import EXCHANGE, Exchange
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


def _exchange_of(request: Request) -> Exchange:
    exchange: Exchange | None = request.scope.get(EXCHANGE)
    if exchange is None:
        raise FailedPreconditionError("call aiorun.fastapi.install(app) to handle disconnects")
    return exchange
