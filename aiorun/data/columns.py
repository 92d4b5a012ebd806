"""Many elements of one structure and shape, kept as one array for each part."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np


class Columns(Sequence[Any]):
    """An array or tensor, or nested tuples and dicts of them, as a sequence along the first axis.

    Rows of the user's own arrays (`borrowed`) are views, as in a plain loop. Other rows are
    copies, so that keeping one does not keep its whole chunk alive.
    """

    __slots__ = ("_length", "borrowed", "tree")

    def __init__(self, tree: Any, length: int, borrowed: bool = False) -> None:
        self.tree = tree
        self.borrowed = borrowed
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            tree = map_leaves(lambda array: array[index], self.tree)
            return Columns(tree, len(range(self._length)[index]), self.borrowed)
        start = range(self._length)[index]
        return next(iter(self[start : start + 1]))

    def __iter__(self) -> Iterator[Any]:
        return self._rows(self.tree)

    def _rows(self, tree: Any) -> Iterator[Any]:
        if not is_branch(tree):
            copies = not self.borrowed and (tree.ndim > 1 or is_tensor(tree))
            return map(copy_column, tree) if copies else iter(tree)
        parts = [self._rows(part) for part in children(tree)]
        if not parts:
            return (rebuild(tree, ()) for _ in range(self._length))
        return rows_like(tree, parts)

    def gather(self, indices: Sequence[int] | np.ndarray) -> "Columns":
        chosen = np.asarray(indices, np.intp)
        return Columns(map_leaves(lambda array: array[chosen], self.tree), len(chosen))


def pick(items: Sequence[Any], indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
    if type(items) is Columns:
        return items.gather(indices)
    return [items[index] for index in np.asarray(indices).tolist()]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_model(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_column(value: Any) -> bool:
    """Whether `value` is a plain array, or a tensor that is just as plain."""
    if type(value) is np.ndarray:
        return True
    if (torch := sys.modules.get("torch")) is None or type(value) is not torch.Tensor:
        return False
    special = value.requires_grad or value.is_nested or value.is_quantized
    return value.is_cpu and value.layout is torch.strided and not special


def copy_column(column: Any) -> Any:
    if type(column) is np.ndarray:
        return column.copy()
    return column.clone(memory_format=sys.modules["torch"].contiguous_format)


def is_branch(value: object) -> bool:
    return isinstance(value, (tuple, dict))


def children(branch: Any) -> Sequence[Any]:
    return list(branch.values()) if isinstance(branch, dict) else branch


def rebuild(branch: Any, parts: Sequence[Any]) -> Any:
    """Return a tuple, named tuple or dict like `branch`, holding `parts`."""
    if isinstance(branch, dict):
        return dict(zip(branch, parts, strict=True))
    return branch._make(parts) if hasattr(branch, "_make") else tuple(parts)


def rows_like(branch: Any, parts: Sequence[Iterable[Any]]) -> Iterator[Any]:
    """Yield branches like `branch`, each with the next item of every part."""
    if isinstance(branch, dict):
        items = [zip(itertools.repeat(key), part) for key, part in zip(branch, parts, strict=True)]
        return map(dict, zip(*items, strict=True))
    rows = zip(*parts, strict=True)
    return map(branch._make, rows) if hasattr(branch, "_make") else rows


def leaves(tree: Any) -> list[Any]:
    if not is_branch(tree):
        return [tree]
    return [leaf for part in children(tree) for leaf in leaves(part)]


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    if not is_branch(tree):
        return fn(tree)
    return rebuild(tree, [map_leaves(fn, part) for part in children(tree)])


def concatenate(runs: list[Sequence[Any]]) -> Sequence[Any]:
    """Return several runs of elements as one, in columns if they all have the same layout."""
    if len(runs) == 1:
        return runs[0]
    blocks = [run for run in runs if type(run) is Columns]
    if len(blocks) < len(runs) or len({_layout(block.tree) for block in blocks}) > 1:
        return list(itertools.chain.from_iterable(runs))
    arrays = zip(*(leaves(block.tree) for block in blocks), strict=True)
    return Columns(map_leaves(lambda _: _join(next(arrays)), blocks[0].tree), sum(map(len, blocks)))


def _join(parts: tuple[Any, ...]) -> Any:
    if type(parts[0]) is np.ndarray:
        return np.concatenate(parts, dtype=parts[0].dtype)
    return sys.modules["torch"].cat(parts)


def _layout(tree: Any) -> object:
    if not is_branch(tree):
        return type(tree), tree.dtype, tree.shape[1:]
    keys = tuple(tree) if isinstance(tree, dict) else type(tree)
    return keys, *map(_layout, children(tree))


def pack(items: Sequence[Any]) -> Columns | None:
    """Return `items` as columns, if the rows of those would be just the same as `items`."""
    if type(items) is Columns:
        return items
    tree = transposed(items)
    return None if list in map(type, leaves(tree)) else Columns(tree, len(items))


def transposed(items: Sequence[Any]) -> Any:
    """Return the structure that `items` share, with a column for each part: an array or a list."""
    if type(items) is Columns:
        return items.tree
    first = items[0]
    kind = type(first)
    numeric = issubclass(kind, (np.number, np.bool_))
    if not (numeric or kind in (tuple, dict) or is_column(first)) or len(set(map(type, items))) > 1:
        return list(items)
    if numeric:
        return np.array(items) if first.dtype.kind in "biufc" else list(items)
    if kind is np.ndarray:
        layouts = {(item.dtype, item.shape, item.flags.c_contiguous) for item in items}
        alike = layouts == {(first.dtype, first.shape, True)}
        usable = alike and first.ndim and first.dtype.kind in "biufc"
        return np.array(items, first.dtype) if usable else list(items)
    if not is_branch(first):
        alike = all(is_column(item) and item.is_contiguous() for item in items)
        alike = alike and len({(item.dtype, item.shape) for item in items}) == 1
        return sys.modules["torch"].stack(list(items)) if alike else list(items)
    if not first or len(set(map(len if kind is tuple else tuple, items))) > 1:
        return list(items)
    parts = zip(*(items if kind is tuple else map(dict.values, items)), strict=True)
    return rebuild(first, [transposed(part) for part in parts])


def untransposed(tree: Any, length: int, borrowed: bool = False) -> Sequence[Any]:
    """Return the elements that a structure of columns holds."""
    if all(map(is_column, leaves(tree))):
        return Columns(tree, length, borrowed)
    if not is_branch(tree):
        return list(tree)
    return list(rows_like(tree, [untransposed(part, length, borrowed) for part in children(tree)]))
