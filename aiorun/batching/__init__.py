"""Dynamic batching: many callers' items, computed in one call."""

from aiorun.batching import passes  # noqa: F401 (it registers)
from aiorun.batching.batcher import batched

__all__ = ["batched"]
