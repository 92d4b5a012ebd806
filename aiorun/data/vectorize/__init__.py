"""Run a NumPy function of one element once on a whole chunk, with the very same results.

The function is called with proxies (`proxy.py`), each holding one value for every element. NumPy
hands each operation on them to a batching rule (`rules/`). `vectorized.py` drives this, and
declines whenever the result might differ from calling the function element by element.
"""

from aiorun.data.vectorize.vectorized import Vectorized

__all__ = ["Vectorized"]
