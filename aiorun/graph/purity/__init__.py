"""The proof that a function is pure, read from its bytecode and from what it captures."""

from aiorun.graph.purity.binding import bind
from aiorun.graph.purity.plain import all_immutable, all_plain
from aiorun.graph.purity.proof import Proof, prove

__all__ = ["Proof", "all_immutable", "all_plain", "bind", "prove"]
