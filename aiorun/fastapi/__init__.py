"""aiorun inside a FastAPI app: its runtime, cancellation, deadlines, overload and streaming."""

try:
    import fastapi  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("aiorun.fastapi needs an extra: pip install 'aiorun-dataflow[fastapi]'")
    raise

from aiorun.fastapi.dependencies import (
    cancel_on_disconnect,
    finish_on_disconnect,
    get_runtime,
    max_requests,
)
from aiorun.fastapi.installation import install
from aiorun.fastapi.responses import DatasetResponse

__all__ = [
    "DatasetResponse",
    "cancel_on_disconnect",
    "finish_on_disconnect",
    "get_runtime",
    "install",
    "max_requests",
]
