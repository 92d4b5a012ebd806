"""Ties one iterator's trace events to the steps of its pipeline."""

import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aiorun import tracing

if TYPE_CHECKING:
    from aiorun.data.stages.base import Node

_runs = itertools.count()


class Tracer:
    """`root` is the last step that runs. The pipeline is named after its first source."""

    def __init__(self, root: "Node") -> None:
        self._root = root
        self._run = next(_runs)

    @cached_property
    def _numbers(self) -> "dict[Node, int]":
        return {node: number for number, node in enumerate(dict.fromkeys(self._root.walk()))}

    @cached_property
    def _outline(self) -> tracing.Outline:
        numbers = self._numbers
        steps = [
            (node.describe(), tuple(sorted({*map(numbers.__getitem__, node.inputs)})))
            for node in numbers
        ]
        return tracing.outline(steps[0][0], tuple(steps))

    def waited(self, start: float | None) -> None:
        """Report that the consumer waited for elements from `start`, or else that it has left."""
        tracing.emit("pipeline", self._outline.name, start, outline=self._outline, run=self._run)

    def pulled(self, node: "Node", start: float, elements: int) -> None:
        """Report one pull from `node`, which includes its own pulls from its inputs."""
        if node in self._numbers:  # the time of an inner pipeline counts for the step that made it
            self._emit("pull", node, start, elements=elements)

    def computed(self, node: "Node", start: float, **details: Any) -> None:
        """Report that a map's function went through one chunk."""
        if node in self._numbers:
            self._emit("stage", node, start, **details)
        else:
            tracing.emit("stage", node.describe(), start, **details)

    def _emit(self, category: str, node: "Node", start: float, **details: Any) -> None:
        outline, step = self._outline, self._numbers[node]
        tracing.emit(category, outline.steps[step][0], start, outline=outline, step=step, **details)
