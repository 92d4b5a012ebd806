"""Elements as bytes on the wire."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pydantic_core
from fastapi.encoders import ENCODERS_BY_TYPE

from aiorun.data.chunk import Chunk, State, failed
from aiorun.data.elements import size_of
from aiorun.data.places import THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage
from aiorun.graph.purity import all_plain

_BYTES_TO_ENCODE_ON_THE_LOOP = 1 << 13
_ELEMENTS_TO_ENCODE_ON_THE_LOOP = 256


def _plain(value: Any) -> Any:
    """Return a NumPy value, or a tensor, as lists and Python scalars."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON: map it to plain data")
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "M":  # `tolist` would give nanoseconds as bare numbers
            value = np.datetime_as_string(value)  # type: ignore[arg-type]
        elif value.dtype.type is np.longdouble:  # which `tolist` would leave as it is
            value = value.astype(float)
    return value.tolist()


def teach_fastapi_numpy() -> None:
    """Let routes return arrays and NumPy scalars, which FastAPI would refuse."""
    kinds: set[type] = {np.ndarray, *np.sctypeDict.values()}
    for kind in kinds - {np.bytes_}:
        ENCODERS_BY_TYPE.setdefault(kind, _plain)


def explain_refused_numpy(error: Exception) -> None:
    """Name the cure if a route's annotation sent its NumPy values past FastAPI's encoders."""
    if isinstance(error, pydantic_core.PydanticSerializationError) and "'numpy." in str(error):
        error.add_note(
            "Pydantic encodes the result of a route that has a return annotation, and needs each "
            "NumPy value's type named, as in list[float]. Name it, call .tolist(), or give the "
            "route response_model=None."
        )


def _json(element: Any) -> bytes:
    # In ASCII, no text holds anything that some client would take for the end of a line.
    return pydantic_core.to_json(
        element, ensure_ascii=True, inf_nan_mode="null", bytes_mode="base64", fallback=_plain
    )


def _bytes(element: Any) -> bytes:
    if isinstance(element, str):
        return element.encode()
    if isinstance(element, bytes | bytearray | memoryview):
        return bytes(element)
    if isinstance(element, np.ndarray | np.generic) and not element.dtype.hasobject:
        return element.tobytes()
    raise TypeError(
        f'format="bytes" takes bytes, strings and NumPy values, not {type(element).__name__}'
    )


class Format(NamedTuple):
    """Each element is sent as `encode(element)`, between `before` and `after`."""

    media_type: str
    encode: Callable[[Any], bytes]
    before: bytes
    after: bytes
    failure: bytes  # the last thing sent, if an element fails
    headers: dict[str, str]


_FAILURE = b'{"error":"the stream failed"}'

FORMATS = {
    "ndjson": Format("application/x-ndjson", _json, b"", b"\n", _FAILURE + b"\n", {}),
    "sse": Format(
        "text/event-stream",
        _json,
        b"data: ",
        b"\n\n",
        b"event: error\ndata: %b\n\n" % _FAILURE,
        {"cache-control": "no-cache", "x-accel-buffering": "no"},
    ),
    "bytes": Format("application/octet-stream", _bytes, b"", b"", b"", {}),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Encode(Node):
    """Turns all the elements that are ready into the bytes of one write."""

    format: Format

    def describe(self) -> str:
        return "encode"

    def open(self, context: Context, state: State) -> Stage:
        return EncodeStage(self, context, state)


class EncodeStage(Stage):
    node: Encode

    def __init__(self, node: Encode, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self.input = node.input.start(context, state)

    async def produce(self, need: int) -> None:
        if (chunk := await self.input.pull()) is None:
            return self.end()
        if chunk.failed:
            return self.emit(chunk)
        few = len(chunk.items) <= _ELEMENTS_TO_ENCODE_ON_THE_LOOP
        small = few and size_of(chunk.items) <= _BYTES_TO_ENCODE_ON_THE_LOOP
        # Encoding other objects may run the user's code, or wait for a GPU.
        if not (small and all_plain(chunk.items)):
            await move_to(THREAD)
        pieces: list[bytes] = []
        try:
            pieces.extend(map(self.node.format.encode, chunk.items))
        except Exception as error:
            self._emit_joined(pieces, chunk)
            position = self.input.taken - len(chunk.items) + len(pieces)
            self.emit(failed(self.node.failure(error, position), chunk.position()))
        else:
            self._emit_joined(pieces, chunk)

    def _emit_joined(self, pieces: list[bytes], chunk: Chunk) -> None:
        if pieces:
            before, after = self.node.format.before, self.node.format.after
            data = before + (after + before).join(pieces) + after
            self.emit(chunk.selected([data], [len(pieces) - 1]))
