"""The optimizer's passes over datasets. None changes a result or a saved state."""

from dataclasses import replace

from aiorun.config import AUTO
from aiorun.data.collate import stack
from aiorun.data.pipeline import Pipeline
from aiorun.data.stages.base import Node
from aiorun.data.stages.batch import Batch
from aiorun.data.stages.map import Map
from aiorun.data.stages.read_ahead import Prefetch
from aiorun.optimizer.registry import register_pass


def _examined(node: Node) -> Node:
    """`optimize` may be handed a dataset whose functions no iterator has examined yet."""
    if isinstance(node, Map) and not node.steps[0].examined:
        return node.bound()
    return node


@register_pass("noop_elimination", kind="dataset")
def eliminate_noops(pipeline: Pipeline) -> Pipeline:
    return pipeline.rewritten(lambda node: node.input if node.is_noop else node)


@register_pass("map_parallelization", kind="dataset")
def parallelize_maps(pipeline: Pipeline) -> Pipeline:
    """Let the calls of a pure or concurrent function overlap. Results keep their order."""

    def rewrite(node: Node) -> Node:
        node = _examined(node)
        if not isinstance(node, Map) or node.concurrency is not None:
            return node
        parallel = replace(node, concurrency=AUTO)
        blocks_the_loop = node.on == "loop" and not node.steps[0].is_async
        return parallel if parallel.overlaps and not blocks_the_loop else node

    return pipeline.rewritten(rewrite)


@register_pass("map_and_filter_fusion", kind="dataset")
def fuse_maps(pipeline: Pipeline) -> Pipeline:
    """Run neighbouring pure maps, and a filter below, as one, so that they cost one hop or trip."""

    def rewrite(node: Node) -> Node:
        node = _examined(node)
        if isinstance(node, Map) and isinstance(node.input, Map) and _can_fuse(node.input, node):
            return replace(node, inputs=node.input.inputs, steps=node.input.steps + node.steps)
        return node

    return pipeline.rewritten(rewrite)


def _can_fuse(first: Map, second: Map) -> bool:
    steps = first.steps + second.steps
    if not (first.pure and second.pure and first.ordered and second.ordered):
        return False
    # Only a stage counts its input, and an error's note gives the failed element's number.
    if not first.one_to_one:
        return False
    if first.stateful_object is not None or second.stateful_object is not None:
        return False
    if (first.on, first.concurrency) != (second.on, second.concurrency):
        return False
    # To restore a state, the stage below a "pair" step may have to run it alone.
    if any(step.is_async or step.kind == "pair" for step in steps):
        return False
    # A failure carries the stage's input, so a handler's function must come first.
    if second.steps[0].watched:
        return False
    # Only a stage's input is checked against the proofs, so each must cover what the next gets.
    if any(step.proven and step.proof and step.proof.mutates for step in second.steps):
        return False
    return len({(step.declared, step.may_run_ahead, step.may_move) for step in steps}) == 1


@register_pass("map_vectorization", kind="dataset")
def vectorize_maps(pipeline: Pipeline) -> Pipeline:
    """Let a pure function of NumPy data run once on a whole chunk."""

    def rewrite(node: Node) -> Node:
        node = _examined(node)
        if isinstance(node, Map) and node.pure and not (node.vectorize or node.steps[0].is_async):
            return replace(node, vectorize=True)
        return node

    return pipeline.rewritten(rewrite)


@register_pass("map_and_batch_fusion", kind="dataset")
def fuse_map_and_batch(pipeline: Pipeline) -> Pipeline:
    """Have worker processes stack their results, and send one array back instead of many."""

    def rewrite(node: Node) -> Node:
        if not isinstance(node, Batch) or node.collate is not stack:
            return node
        source = _examined(node.input)
        if isinstance(source, Map) and source.pure and not source.packs:
            return replace(node, inputs=(replace(source, packs=True),))
        return node

    return pipeline.rewritten(rewrite)


@register_pass("inject_prefetch", kind="dataset", when="last")
def inject_prefetch(pipeline: Pipeline) -> Pipeline:
    """Work on the next elements while the consumer deals with these."""
    last = pipeline.node.rewritten(_examined)
    buffers = isinstance(last, Prefetch) or (
        isinstance(last, Map) and last.overlaps and not last.pure
    )
    if last.lazy or buffers or last.instant:
        return pipeline
    return type(pipeline)(Prefetch(inputs=(last,), depth=last.depth, line=last.line, injected=True))
