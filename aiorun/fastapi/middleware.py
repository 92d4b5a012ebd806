"""The two layers that `install` adds to an app: one outside the user's middleware, one inside."""

import contextlib
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aiorun.errors import DeadlineExceededError, ResourceExhaustedError
from aiorun.fastapi.encoding import explain_refused_numpy
from aiorun.fastapi.exchange import CLIENT_LEFT, EXCHANGE, OVERLOADED, TOO_SLOW, Exchange, refusal
from aiorun.fastapi.host import Host

# The key, in a scope, of the responses that stopped before their end. Middleware may copy a scope,
# so this is a list that all the copies share.
CUT_STREAMS = "aiorun.cut_streams"


class Hosted:
    """An app's outermost middleware, which makes its runtime current."""

    def __init__(self, app: ASGIApp, host: Host) -> None:
        self.app = app
        self.host = host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        cut_streams = scope.setdefault(CUT_STREAMS, [])
        withheld = False

        async def forward(message: Message) -> None:
            # `BaseHTTPMiddleware` gives a failed stream a normal end before it passes the error on.
            nonlocal withheld
            if cut_streams and message["type"] == "http.response.start":
                withheld = _looks_whole(message)  # the error that follows then gives 500
            elif cut_streams and message["type"] == "http.response.body":
                message = {**message, "more_body": True}
            if not withheld:
                await send(message)

        host = self.host
        host.requests.add(forward)
        try:
            with host.runtime.activate() if host.runtime else contextlib.nullcontext():
                await self.app(scope, receive, forward)
        finally:
            host.requests.remove(forward)


def _looks_whole(start: Message) -> bool:
    """Whether middleware has gathered a stream into a successful response of known length."""
    return start["status"] < 400 and "content-length" in Headers(raw=start.get("headers", []))


class Supervisor:
    """An app's innermost middleware, so that its answers pass through all the user's own."""

    def __init__(self, app: ASGIApp, deadline: float | None = None) -> None:
        self.app = app
        self.deadline = deadline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        outer = scope.get(EXCHANGE)  # that of an app which this one is mounted in
        exchange = scope[EXCHANGE] = outer or Exchange(scope, receive, send)
        if self.deadline is not None:
            exchange.set_deadline(self.deadline)
        if outer is not None:
            return await self._handle(scope, receive, send)
        try:
            await exchange.run(self._handle)
        finally:
            del scope[EXCHANGE]

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        def forward(message: Message) -> Awaitable[None]:
            nonlocal started
            started = started or message["type"] == "http.response.start"
            return send(message)

        try:
            await self.app(scope, receive, forward)
        except Exception as error:
            if started or (status := _status_for(error)) is None:
                explain_refused_numpy(error)
                raise
            await refusal(status)(scope, receive, send)


def _status_for(error: BaseException) -> int | None:
    if isinstance(error, ExceptionGroup):  # from a task group
        statuses = [_status_for(each) for each in error.exceptions]
        return None if None in statuses else statuses[0]
    if isinstance(error, ClientDisconnect):  # in the middle of its upload
        return CLIENT_LEFT
    if isinstance(error, ResourceExhaustedError):
        return OVERLOADED
    return TOO_SLOW if isinstance(error, DeadlineExceededError) else None
