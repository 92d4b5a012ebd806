"""Whether an `@function` body is running, in which case calling an op records the call."""

from contextvars import ContextVar
from typing import Any

recorder: ContextVar[Any] = ContextVar("aiorun.recorder", default=None)
"""None, or an object whose `call_op(op, args, kwargs)` stands in for each call of an op."""
