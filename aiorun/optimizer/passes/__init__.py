"""The graph passes, registered in the order in which they run."""

from aiorun.optimizer.passes.arithmetic import cast_scalars, simplify_arithmetic
from aiorun.optimizer.passes.constant_folding import fold_constants
from aiorun.optimizer.passes.dependencies import reduce_dependencies
from aiorun.optimizer.passes.fusion import fuse
from aiorun.optimizer.passes.inlining import inline
from aiorun.optimizer.passes.pruning import prune
from aiorun.optimizer.passes.subexpressions import merge_subexpressions
from aiorun.optimizer.registry import register_pass

register_pass("inlining")(inline)
register_pass("common_subexpressions")(merge_subexpressions)
register_pass("constant_folding")(fold_constants)
register_pass("arithmetic")(simplify_arithmetic)
register_pass("pruning")(prune)
register_pass("scalar_casts", when="last")(cast_scalars)
register_pass("fusion", when="last")(fuse)
register_pass("dependencies", when="last")(reduce_dependencies)
