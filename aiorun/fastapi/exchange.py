"""One request and its response, which a disconnect or a deadline may cut short."""

import asyncio
import contextlib

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aiorun.fastapi.client import Client

EXCHANGE = "aiorun.exchange"  # the key of a request's `Exchange` in its scope

# Listening for a disconnect takes a task, which a handler that ends sooner than this is spared.
_SECONDS_BEFORE_LISTENING = 0.05

CLIENT_LEFT = 499  # nginx's code. Only middleware and logs see it
OVERLOADED = 503
TOO_SLOW = 504
_DETAILS = {
    CLIENT_LEFT: "Client Closed Request",
    OVERLOADED: "Service Unavailable",
    TOO_SLOW: "Gateway Timeout",
}


def refusal(status: int) -> JSONResponse:
    headers = {"Retry-After": "1"} if status == OVERLOADED else None
    return JSONResponse({"detail": _DETAILS[status]}, status, headers)


class Exchange:
    """One request. Until its response starts, a disconnect or a deadline may cancel the handler.

    After that, nothing here does: a stream looks after itself, and background tasks must run.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.client = Client(receive)
        self._scope = scope
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._cancellation = asyncio.timeout(None)
        self._timers: list[asyncio.TimerHandle] = []
        self._settled = False
        self._refusing: asyncio.Task[None] | None = None
        self.set_cancel_on_disconnect(scope["method"] in ("GET", "HEAD"))

    def set_deadline(self, seconds: float) -> None:
        self._timers.append(self._loop.call_later(seconds, self._interrupt, TOO_SLOW))

    def set_cancel_on_disconnect(self, cancel: bool) -> None:
        self._cancel_on_disconnect = cancel
        if cancel:
            self._timers.append(self._loop.call_later(_SECONDS_BEFORE_LISTENING, self._listen))

    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._cancellation:
                await app(self._scope, self.client.receive, self._forward)
        except TimeoutError:
            if not self._cancellation.expired():
                raise
        finally:
            self._settle()
            self.client.close()
            if self._refusing is not None:
                with contextlib.suppress(OSError):  # some servers say so if the client has gone
                    await self._refusing

    def _listen(self) -> None:
        if self._cancel_on_disconnect and not self._settled:
            self.client.watch(self._client_left)

    def _client_left(self) -> None:
        if self._cancel_on_disconnect:
            self._interrupt(CLIENT_LEFT)

    def _interrupt(self, status: int) -> None:
        if self._settled:
            return
        self._settle()
        # The answer does not wait for the handler, which may be slow to stop.
        answer = refusal(status)(self._scope, self.client.receive, self._send)
        self._refusing = self._loop.create_task(answer)
        self._cancellation.reschedule(0)

    def _settle(self) -> None:
        self._settled = True
        while self._timers:
            self._timers.pop().cancel()

    async def _forward(self, message: Message) -> None:
        if self._refusing is None:
            if message["type"] == "http.response.start":
                self._settle()
            await self._send(message)
