"""Elements as bytes on the wire."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pydantic_core
from fastapi.encoders import ENCODERS_BY_TYPE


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


def _json(element: Any) -> bytes:
    # In ASCII, no text holds anything that some client would take for the end of a line.
    return pydantic_core.to_json(
        element, ensure_ascii=True, inf_nan_mode="null", bytes_mode="base64", fallback=_plain
    )


def encode_line(element: Any) -> bytes:
    return _json(element) + b"\n"


def encode_event(element: Any) -> bytes:
    return b"data: %b\n\n" % _json(element)


def encode_bytes(element: Any) -> bytes:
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
    media_type: str
    encode: Callable[[Any], bytes]
    failure: bytes  # the last thing sent, if an element fails
    headers: dict[str, str]


_FAILURE = {"error": "the stream failed"}

FORMATS = {
    "ndjson": Format("application/x-ndjson", encode_line, encode_line(_FAILURE), {}),
    "sse": Format(
        "text/event-stream",
        encode_event,
        b"event: error\n" + encode_event(_FAILURE),
        {"cache-control": "no-cache", "x-accel-buffering": "no"},
    ),
    "bytes": Format("application/octet-stream", encode_bytes, b"", {}),
}
