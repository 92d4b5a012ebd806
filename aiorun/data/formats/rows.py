"""Makes a dict of each row of a table."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aiorun.errors import InvalidArgumentError


def row_maker(
    names: Sequence[str], converters: Mapping[str, Callable[[Any], Any]]
) -> Callable[..., dict[str, Any]]:
    """Return a function of one argument a column. An empty cell that has a converter gives None.

    It is compiled, which makes it twice as fast as `dict(zip(...))`.
    """
    bind = _compile(tuple(names), tuple(converters))
    return bind(*converters.values())


@functools.lru_cache(16)  # compiling takes longer than reading a small file
def _compile(
    names: tuple[str, ...], converted: tuple[str, ...]
) -> Callable[..., Callable[..., dict[str, Any]]]:
    """Return a function of the converters. Only column numbers enter the code, and never names."""
    lines = [
        f"def bind({', '.join(f'convert{i}' for i in range(len(converted)))}):",
        f"  def make({', '.join(f'cell{i}' for i in range(len(names)))}):",
        "    row = blank.copy()",
    ]
    for i, name in enumerate(names):
        value = f"cell{i}"
        if name in converted:
            value = f"convert{converted.index(name)}({value}) if {value} else None"
        lines.append(f"    row[name{i}] = {value}")
    lines += ["    return row", "  return make"]
    scope: dict[str, Any] = {f"name{i}": name for i, name in enumerate(names)}
    scope["blank"] = dict.fromkeys(names)
    exec(compile("\n".join(lines), "<row>", "exec"), scope)
    return scope["bind"]  # type: ignore[no-any-return]


def repeated(names: Sequence[str]) -> list[str]:
    ordered = sorted(names)
    return [name for name, after in itertools.pairwise(ordered) if name == after]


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
