"""Rules for matrix products.

One large `X @ W` would round differently from the elements' products, and differently for each
size of chunk. A stack of small products makes the very BLAS calls that the elements would.
"""

import operator
from typing import Any

import numpy as np

from aiorun.data.vectorize.batch import Batch, Call, rule, sample_of


@rule(operator.matmul, np.matmul)
def _matmul(call: Call, a: Any, b: Any, /) -> Any:
    left, right = np.asarray(sample_of(a)), np.asarray(sample_of(b))
    operands = []
    ndim = max(left.ndim, right.ndim, 2)
    for value, sample, as_matrix in [(a, left, np.s_[..., None, :]), (b, right, np.s_[..., None])]:
        operand = value._rows if isinstance(value, Batch) else sample
        if sample.dtype != call.result.dtype:
            # NumPy would cast it to a copy, whose layout decides which BLAS routine runs.
            if not sample.flags.c_contiguous:
                return None
            operand = operand.astype(call.result.dtype, order="C")
        if sample.ndim == 1:
            operand = operand[as_matrix]
        if isinstance(value, Batch):
            operand = operand[(slice(None), *[None] * (ndim + 1 - operand.ndim))]
        operands.append(operand)
    return np.matmul(*operands).reshape(call.shape)


@rule(np.dot, "dot")
def _dot(call: Call, a: Any, b: Any, /) -> Any:
    # `dot` has its own ways with scalars, stacks, lone rows and columns, and strided data.
    for sample in (np.asarray(sample_of(a)), np.asarray(sample_of(b))):
        if sample.ndim not in (1, 2) or 1 in sample.shape or not sample.flags.c_contiguous:
            return None
    return _matmul(call, a, b)


@rule(np.outer)
def _outer(call: Call, a: Any, b: Any, /) -> Any:
    return call.rows(a).reshape(call.size, -1, 1) * call.rows(b).reshape(call.size, 1, -1)
