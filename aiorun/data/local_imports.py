"""Finds the modules that a function imports as it runs, without importing them."""

import contextlib
import dis
import importlib.util
import types
from pathlib import Path

from aiorun.workers.user_code import is_users_module


def imported_names(code: types.CodeType, package: str | None) -> set[str]:
    """Return the full name of each module that `code`, or the code nested in it, may import."""
    found = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # it is relative, and there is no package
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                if members.argval is None:  # `import a.b` gives `a`
                    found.add(name.partition(".")[0])
                found |= {name, *(f"{name}.{member}" for member in members.argval or ())}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found |= imported_names(constant, package)
    return found


def source_of(name: str) -> bytes:
    """Return the text of the module `name` if it is one of the user's, and otherwise nothing."""
    top, *rest = name.split(".")  # looking for a submodule would import its package
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # it was loaded from no file
        return b""
    if spec is None:
        return b""
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / "__init__.py", Path(f"{place}.py"))]
    for file in files if rest else [Path(spec.origin or "")]:
        module = types.ModuleType(name)
        module.__file__ = str(file)
        if is_users_module(module) and file.is_file():
            return file.read_bytes()
    return b""
