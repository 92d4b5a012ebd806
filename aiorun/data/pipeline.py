"""A dataset as the optimizer sees it."""

import logging
from collections.abc import Callable
from typing import Self

from aiorun.config import OptimizerConfig
from aiorun.data.places import LOOP, move_to
from aiorun.data.stages.base import Node
from aiorun.errors import DeadlineExceededError
from aiorun.optimizer.driver import optimize, run_passes
from aiorun.optimizer.registry import select_passes

logger = logging.getLogger("aiorun.optimizer")


class Pipeline:
    """A tree of steps. `node` is the last one, and its `inputs` lead back to the sources."""

    kind = "dataset"

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("a Dataset starts from a source: write Dataset.from_iterable(items)")
        self.node = node

    @property
    def node_count(self) -> int:
        return len(self.node.walk())

    def validate(self) -> None:
        for node in self.node.walk():
            if len(node.inputs) == 1 and not node.nests_states and node.depth < node.input.depth:
                raise ValueError(f"{node.describe()} has a lower depth than its input")

    def rewritten(self, rewrite: Callable[[Node], Node]) -> Self:
        """Return this pipeline with `rewrite` applied to each step, or itself if none changed."""
        node = self.node.rewritten(rewrite)
        return self if node is self.node else type(self)(node)

    def bound(self) -> Self:
        """Return this pipeline with its functions examined, and their captures fixed, as of now."""
        return self.rewritten(lambda node: node.bound())


async def plan(pipeline: Pipeline, config: OptimizerConfig) -> Node:
    """Return the steps to run for `pipeline`, which is bound. Call this from a thread."""
    try:
        # Ours end soon. A user's pass may not, and only another thread could leave it behind.
        passes = select_passes(pipeline.kind, config)
        if all(
            str(getattr(each.rewrite, "__module__", "")).startswith("aiorun.") for each in passes
        ):
            return run_passes(pipeline, config).graph.node
        await move_to(LOOP)
        return (await optimize(pipeline, config)).graph.node
    except DeadlineExceededError as error:
        logger.warning("running a dataset as written: %s", error)
        return pipeline.node
