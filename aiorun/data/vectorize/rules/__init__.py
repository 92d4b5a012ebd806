"""The batching rules. Importing a module registers its rules."""

from aiorun.data.vectorize.batch import RULES
from aiorun.data.vectorize.rules import elementwise, indexing, products, reductions, shapes

__all__ = ["RULES", "elementwise", "indexing", "products", "reductions", "shapes"]
