"""`DatasetResponse`: a dataset, streamed."""

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping
from typing import Any, Literal

from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from aiorun.arguments import check_choice
from aiorun.data.building import then
from aiorun.data.dataset import Dataset
from aiorun.data.iterator import Iterator, iterate
from aiorun.errors import FailedPreconditionError
from aiorun.fastapi.encoding import FORMATS, Encode
from aiorun.fastapi.exchange import CLIENT_LEFT, EXCHANGE, refusal
from aiorun.fastapi.middleware import CUT_STREAMS


class DatasetResponse(Response):
    """Streams a dataset's elements, no faster than the client reads them.

    The headers wait for the first element, so an error there is an ordinary HTTP error. After a
    later one, the client gets an error record and then a broken connection. When the client
    leaves, the iterator is closed at once.

    Args:
        format: "ndjson" for a line of JSON for each element, "sse" for a server-sent event with
            JSON as its data, or "bytes" for bytes, strings and arrays as they are.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        format: Literal["ndjson", "sse", "bytes"] = "ndjson",
        *,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
        background: BackgroundTask | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"DatasetResponse takes a Dataset, not {type(dataset).__name__}: "
                "Dataset.from_iterable and Dataset.from_generator make one"
            )
        check_choice("format", format, FORMATS)
        self._format = FORMATS[format]
        self._encoded = Dataset[bytes](then(dataset.node, Encode, format=self._format))
        self.status_code = status_code
        self.media_type = media_type or self._format.media_type
        self.background = background
        self.init_headers(headers)
        for name, value in self._format.headers.items():
            self.headers.setdefault(name, value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            await send(self._start())
            await send(_body(b"", more=False))
        else:
            await self._stream(scope, receive, _Wire(send))
        if self.background is not None:
            await self.background()

    def _start(self) -> Message:
        return {
            "type": "http.response.start",
            "status": self.status_code,
            "headers": self.raw_headers,
        }

    async def _stream(self, scope: Scope, receive: Receive, wire: "_Wire") -> None:
        try:
            async with iterate(self._encoded, None, None, private=True) as iterator:
                await _race(_until_gone(scope, receive), self._write(iterator, wire))
            await wire.send(_body(b"", more=False))
        except ClientDisconnect:
            if not wire.under_way:  # middleware expects an answer, even if nobody hears it
                with contextlib.suppress(ClientDisconnect):
                    await refusal(CLIENT_LEFT)(scope, receive, wire.send)
        except Exception:
            if wire.under_way:
                with contextlib.suppress(ClientDisconnect):
                    await wire.send(_body(self._format.failure))
            raise  # which makes the server break the connection
        finally:
            if wire.under_way:
                scope.get(CUT_STREAMS, []).append(self)

    async def _write(self, iterator: Iterator[bytes], wire: "_Wire") -> None:
        first = await anext(iterator, b"")
        await wire.send(self._start())
        await wire.send(_body(first))
        async for data in iterator:
            await wire.send(_body(data))


class _Wire:
    """`send`, with its failures told apart from the dataset's own `OSError`s."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.under_way = False  # the response has started, and its end has not gone out

    async def send(self, message: Message) -> None:
        self.under_way = True
        try:
            await self._send(message)
        except OSError as error:
            raise ClientDisconnect from error
        self.under_way = message["type"] == "http.response.start" or message.get("more_body", False)


def _body(data: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


async def _until_gone(scope: Scope, receive: Receive) -> None:
    """Raise `ClientDisconnect` when the client has gone."""
    if exchange := scope.get(EXCHANGE):
        gone = asyncio.Event()
        exchange.client.watch(gone.set)
        await gone.wait()
        raise ClientDisconnect
    headers = Headers(scope=scope)
    has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    while (message := await receive())["type"] != "http.disconnect":
        if has_body or message.get("body"):  # the dataset may have been about to read it
            raise FailedPreconditionError(
                "the request's body is still unread: read it before returning a DatasetResponse, "
                "or call aiorun.fastapi.install(app), which lets the dataset read it"
            )
    raise ClientDisconnect


async def _race(*racers: Coroutine[Any, Any, None]) -> None:
    """Run `racers` until one ends, and raise its error if it has one."""
    tasks = [asyncio.create_task(racer) for racer in racers]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    min(ended, key=tasks.index).result()
