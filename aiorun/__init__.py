"""Dataflow for asyncio and NumPy: ops, graph functions and datasets on every core."""

import importlib
from typing import TYPE_CHECKING

from aiorun.batching import batched
from aiorun.cancellation import check_cancelled
from aiorun.config import AUTO, OptimizerConfig
from aiorun.data.dataset import Dataset
from aiorun.data.formats.example import parse_example
from aiorun.data.iterator import Iterator
from aiorun.errors import (
    AiorunError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    ResourceExhaustedError,
    WorkerCrashedError,
)
from aiorun.functions.function import Function, function
from aiorun.functions.graph import Graph
from aiorun.functions.op import Op, op
from aiorun.functions.value import Value, lazy
from aiorun.optimizer.driver import optimize
from aiorun.optimizer.registry import register_pass
from aiorun.parallel.blocks import num_shards
from aiorun.parallel.loops import parallel_for, parallel_for_sync
from aiorun.profiling import profile
from aiorun.runtime import Runtime, current_runtime
from aiorun.workers.background import BackgroundWorker
from aiorun.workers.shared_memory import shared_array
from aiorun.workers.thread_pool import ThreadPool

__all__ = [
    "AUTO",
    "AiorunError",
    "BackgroundWorker",
    "DataLossError",
    "Dataset",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "Function",
    "Graph",
    "InvalidArgumentError",
    "Iterator",
    "NotFoundError",
    "Op",
    "OptimizerConfig",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "Runtime",
    "ThreadPool",
    "Value",
    "WorkerCrashedError",
    "batched",
    "check_cancelled",
    "current_runtime",
    "function",
    "lazy",
    "num_shards",
    "op",
    "optimize",
    "parallel_for",
    "parallel_for_sync",
    "parse_example",
    "profile",
    "register_pass",
    "shared_array",
]

if TYPE_CHECKING:
    from aiorun import fastapi as fastapi
    from aiorun import metrics as metrics
else:

    def __getattr__(name: str) -> object:
        if name in ("fastapi", "metrics"):  # these need extras, so they are imported on use
            return importlib.import_module(f"aiorun.{name}")
        raise AttributeError(f"module 'aiorun' has no attribute {name!r}")
