"""Drive a function over a chunk, check the outcome, and decide whether to go on trying."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiorun.data.vectorize.batch import (
    Array,
    Attempt,
    Batch,
    ChunkRefusal,
    ConversionRefusal,
    Refusal,
)
from aiorun.data.vectorize.dispatch import BLOCK_BYTES, TooWide, is_numeric
from aiorun.data.vectorize.inspection import find_obstacle
from aiorun.data.vectorize.proxy import Proxy
from aiorun.data.vectorize.stand_ins import with_stand_ins

# With fewer elements to a block than this, the proxies cost more than they save.
_SMALLEST_BLOCK = 16
_LONGEST_PAUSE = 255


class Vectorized:
    """A pure function of one element, callable on many elements at once.

    Columns are an array whose first axis is the element, or nested tuples and dicts of such.

    Attributes:
        refusal: Why `try_call` last returned None, as a phrase; None if it never has.
    """

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.refusal: str | None = None
        self._fn = fn
        # Threads share these without a lock: a lost update costs one needless attempt or check.
        self._inspected = False
        self._confirmed = False
        self._needs_stand_ins = False
        self._given_up = False
        self._failures = 0
        self._pause = 0
        self._block = BLOCK_BYTES

    def try_call(self, columns: Any) -> Any:
        """Return new C-contiguous columns whose element i is `fn(element i)`, bit for bit.

        Returns None where that is not certain, or where a call would raise or warn. The caller
        then calls `fn` on each element. A function that can never be vectorised is tried once;
        one that fails on chunk after chunk is tried ever more rarely.
        """
        if self._given_up:
            return None
        if self._pause > 0:
            self._pause -= 1
            return None
        strict: Any = {kind: "raise" for kind, mode in np.geterr().items() if mode != "ignore"}
        try:
            with np.errstate(**strict):
                result = self._call(columns)
        except ChunkRefusal as refusal:
            self._back_off(refusal.reason)
        except Refusal as refusal:
            self.refusal, self._given_up = refusal.reason, True
        except Exception as error:
            self._back_off(f"it raised {type(error).__name__} on a chunk: {error}")
        else:
            self._failures = 0
            return result
        return None

    def _back_off(self, reason: str) -> None:
        self.refusal = reason
        self._pause = min(2 ** max(self._failures - 1, 0) - 1, _LONGEST_PAUSE)
        self._failures = min(self._failures + 1, 16)

    def _call(self, columns: Any) -> Any:
        if not self._inspected:
            if obstacle := find_obstacle(self._fn):
                raise Refusal(obstacle)
            self._inspected = True
            _keep_freed_blocks()
        count = len(next(_leaves(columns)))
        result = self._call_in_blocks(columns, count)
        if not self._confirmed:
            # Compiled code may tell a proxy from an array in ways that inspection cannot see.
            expected = self._fn(_element(columns, count - 1))
            if _bits(expected) != _bits(_element(result, count - 1)):
                raise Refusal("it gives another result when vectorised")
            self._confirmed = True
        return result

    def _call_in_blocks(self, columns: Any, count: int) -> Any:
        while True:
            blocks = -(-count // self._block)
            try:
                if blocks == 1:
                    return self._call_once(columns, count)
                return self._fill(columns, count, size=-(-count // blocks))
            except TooWide as wide:
                if BLOCK_BYTES // wide.element_bytes < _SMALLEST_BLOCK:
                    raise
                self._block = BLOCK_BYTES // wide.element_bytes

    def _fill(self, columns: Any, count: int, size: int) -> Any:
        result = None
        for start in range(0, count, size):
            span = slice(start, start + size)
            block = self._call_once(_element(columns, span), min(size, count - start))
            if result is None:
                result = _map(lambda part: np.empty((count, *part.shape[1:]), part.dtype), block)
            elif _form(block) != _form(result):
                raise ChunkRefusal("the form of its result depends on the data")
            for leaf, part in zip(_leaves(result), _leaves(block), strict=True):
                leaf[span] = part
        return result

    def _call_on_proxies(self, columns: Any, count: int) -> Any:
        attempt = Attempt(count, self._needs_stand_ins)
        fn = with_stand_ins(self._fn, {}) if attempt.has_stand_ins else self._fn
        try:
            output = fn(_map(lambda column: _proxy(attempt, column), columns))
        except (Exception, Refusal):
            if attempt.refusal is None:
                raise
        if isinstance(attempt.refusal, ConversionRefusal) and not attempt.has_stand_ins:
            self._needs_stand_ins = True
            return self._call_on_proxies(columns, count)
        if attempt.refusal:
            raise attempt.refusal
        return output

    def _call_once(self, columns: Any, count: int) -> Any:
        output = self._call_on_proxies(columns, count)
        taken: list[Array] = []
        result = _map(lambda value: _column(value, count, taken), output)
        if not taken:
            raise Refusal("it returns no arrays")
        self._redo_nans(columns, result, count)
        return result

    def _redo_nans(self, columns: Any, result: Any, count: int) -> None:
        """A NaN's sign and payload depend on which of NumPy's loops ran, so use the real ones."""
        floats = [leaf for leaf in _leaves(result) if leaf.dtype.kind == "f" and leaf.size]
        masks = [np.isnan(leaf).reshape(count, -1) for leaf in floats if np.isnan(leaf.max())]
        if not masks:
            return
        for index in np.flatnonzero(np.hstack(masks).any(axis=1)):
            expected = self._fn(_element(columns, index))
            for leaf, value in zip(_leaves(result), _leaves(expected), strict=True):
                leaf[index] = value


def _keep_freed_blocks() -> None:
    # glibc hands freed memory back to the system, to be faulted in again for the next block, until
    # the process has once freed a larger allocation. This one is never touched, so it is free.
    np.empty(4 * BLOCK_BYTES, np.uint8)


def _proxy(attempt: Attempt, column: Any) -> Proxy:
    if type(column) is not np.ndarray or column.dtype.kind in "OTV":
        raise Refusal("its input holds Python objects or records")
    if not column.dtype.isnative or (column.ndim > 1 and not column.flags.aligned):
        raise Refusal("its input is byte-swapped or unaligned")
    rows = column.view()
    rows.flags.writeable = False
    return Proxy(attempt, rows, rows[0])


def _column(value: Any, count: int, taken: list[Array]) -> Array:
    """One of the function's results, as an array that shares memory with nothing else."""
    sample = value._sample if isinstance(value, Batch) else value
    if not (isinstance(value, Batch) or is_numeric(value)):
        raise Refusal(f"it returns a value of type {type(value).__name__}, which no column holds")
    if isinstance(sample, np.ndarray) and sample.ndim == 0:
        raise Refusal("it returns an array with no axes, which a column would make a scalar")
    if not sample.flags.c_contiguous:  # the order in which NumPy adds depends on the layout
        raise Refusal("it returns a transposed or strided array, whose layout no column keeps")
    rows = (
        value._rows if isinstance(value, Batch) else np.broadcast_to(value, (count, *value.shape))
    )
    owner = rows if rows.base is None else rows.base
    is_whole = rows.flags.c_contiguous and rows.flags.writeable and rows.size == np.size(owner)
    if not is_whole or any(np.may_share_memory(rows, other) for other in taken):
        rows = rows.copy()
    taken.append(rows)
    return rows


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike `map_leaves`, this takes a subclass for a leaf, which is then refused."""
    if type(tree) is tuple:
        return tuple([_map(function, part) for part in tree])
    if type(tree) is dict:
        return {key: _map(function, part) for key, part in tree.items()}
    return function(tree)


def _leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (tuple, dict):
        for item in tree.values() if type(tree) is dict else tree:
            yield from _leaves(item)
    else:
        yield tree


def _element(columns: Any, index: Any) -> Any:
    def read_only(column: Array) -> Any:
        value = column[index]
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        return value

    return _map(read_only, columns)


def _form(columns: Any) -> str:
    """Text that is equal for columns of the same keys, in the same order, dtypes and shapes."""
    return repr(_map(lambda column: (column.dtype, column.shape[1:]), columns))


def _bits(element: Any) -> Any:
    return _map(lambda leaf: (type(leaf), np.shape(leaf), np.asarray(leaf).tobytes()), element)
