"""Notices that a request's client has gone, without taking any of the body from the app."""

import asyncio
from collections import deque
from collections.abc import Callable

from starlette.types import Message, Receive

_READ_AHEAD_BYTES = 1 << 20


class Client:
    """Stands in for `receive`, which is the only place where a disconnect shows.

    The disconnect comes after the body, so listening reads the body ahead, up to a limit.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._unread: deque[Message] = deque()
        self._unread_bytes = 0
        self._gone = False
        self._body_ended = False
        self._turn = asyncio.Lock()
        self._listener: asyncio.Task[None] | None = None
        self._watchers: list[Callable[[], object]] = []

    async def receive(self) -> Message:
        if not self._unread:
            async with self._turn:
                if not self._unread:
                    return await self._read()
        message = self._unread.popleft()
        self._unread_bytes -= len(message.get("body", b""))
        self._keep_listening()  # there may be room to read on
        return message

    def watch(self, on_gone: Callable[[], object]) -> None:
        """Call `on_gone` when the client leaves, or now if it has."""
        if self._gone:
            on_gone()
        else:
            self._watchers.append(on_gone)
            self._keep_listening()

    def close(self) -> None:
        self._watchers.clear()
        if self._listener is not None:
            self._listener.cancel()

    def _keep_listening(self) -> None:
        if self._watchers and (self._listener is None or self._listener.done()):
            self._listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        while not self._gone and (self._body_ended or self._unread_bytes < _READ_AHEAD_BYTES):
            async with self._turn:
                expects_body = not self._body_ended
                try:
                    message = await self._read()
                except Exception as error:  # such as a body over its limit
                    self._fail(error)
                    return
                if self._gone or not expects_body:
                    return
                self._unread.append(message)
                self._unread_bytes += len(message.get("body", b""))

    def _fail(self, error: Exception) -> None:
        """Keep `error` for the app, which would have met it at this place in the body."""

        async def fail() -> Message:
            raise error

        self._receive = fail

    async def _read(self) -> Message:
        if self._gone:
            return {"type": "http.disconnect"}
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._gone = True
            while self._watchers:
                self._watchers.pop()()
        elif not message.get("more_body", False):
            self._body_ended = True
        return message
