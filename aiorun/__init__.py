"""Dataflow for asyncio and NumPy: ops, graph functions and datasets on every core."""

import importlib
from typing import Any

_HOMES = {
    "cancellation": "check_cancelled",
    "config": "AUTO OptimizerConfig",
    "errors": "AiorunError DataLossError DeadlineExceededError FailedPreconditionError "
    "InvalidArgumentError NotFoundError OutOfRangeError ResourceExhaustedError WorkerCrashedError",
    "workers.thread_pool": "ThreadPool",
    "workers.background": "BackgroundWorker",
    "workers.shared_memory": "shared_array",
    "runtime": "Runtime current_runtime",
    "parallel.loops": "parallel_for parallel_for_sync",
    "parallel.blocks": "num_shards",
    "optimizer.driver": "optimize",
    "optimizer.registry": "register_pass",
    "functions.op": "Op op",
    "functions.function": "Function function",
    "functions.graph": "Graph",
    "functions.value": "Value lazy",
    "data.dataset": "Dataset",
    "data.formats.example": "parse_example",
    "data.iterator": "Iterator",
    "batching": "batched",
    "profiling": "profile",
}


def __getattr__(name: str) -> Any:
    if name == "fastapi":  # an extra, so it is imported on use
        return importlib.import_module("aiorun.fastapi")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"aiorun.{home}"), name)
    raise AttributeError(f"module 'aiorun' has no attribute {name!r}")
