"""Makes a dict of each row of a table."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from aiorun.errors import InvalidArgumentError


def row_maker(
    names: Sequence[str], converters: Mapping[str, Callable[[Any], Any]]
) -> Callable[..., dict[str, Any]]:
    """Return a function of one argument a column. An empty cell that has a converter gives None.

    A dict display is twice as fast as `dict(zip(...))`. Only column numbers enter the code.
    """
    scope: dict[str, Any] = {}
    for i, name in enumerate(names):
        scope[f"name{i}"], scope[f"convert{i}"] = name, converters.get(name)
    code = _row_code(tuple(name in converters for name in names))
    return eval(code, scope)  # type: ignore[no-any-return]


@functools.lru_cache(16)  # compiling takes longer than reading a small file
def _row_code(converted: tuple[bool, ...]) -> CodeType:
    cells = ", ".join(f"cell{i}" for i in range(len(converted)))
    items = ", ".join(
        f"name{i}: convert{i}(cell{i}) if cell{i} else None" if convert else f"name{i}: cell{i}"
        for i, convert in enumerate(converted)
    )
    return compile(f"lambda {cells}: {{{items}}}", "<row>", "eval")


def repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def check_names(argument: str, names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str | set) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of column names, not {names!r:.80}")
    if not len(names) or repeated(names):
        raise InvalidArgumentError(
            f"{argument} must name some columns, each once, not {names!r:.80}"
        )
    return list(names)
