"""The dataset pass that keeps a mapped batcher's batches full."""

from dataclasses import replace

import aiorun.data.passes  # noqa: F401 (they run first)
from aiorun.config import AUTO
from aiorun.data.pipeline import Pipeline
from aiorun.data.stages.base import Node
from aiorun.data.stages.map import Map
from aiorun.optimizer.registry import register_pass


@register_pass("batch_filling", kind="dataset")
def fill_batches(pipeline: Pipeline) -> Pipeline:
    """Overlap enough calls of a batched function for one batch to gather while others run."""

    def rewrite(node: Node) -> Node:
        if not isinstance(node, Map) or node.concurrency not in (None, AUTO):
            return node
        limits = getattr(node.steps[0].fn, "batch_limits", None)
        if limits is None:
            return node
        enough = limits.max_size * (limits.concurrency + 1)
        # Half of the queue stays free for other callers.
        return replace(node, concurrency=max(1, min(enough, limits.max_queue // 2)))

    return pipeline.rewritten(rewrite)
