"""Tells the user's own code from installed libraries, and reads what a function captures."""

import contextlib
import functools
import os
import site
import sysconfig
import types
from typing import Any

_LIBRARIES = tuple(
    os.path.realpath(directory) + os.sep
    for directory in (
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.path.dirname(__file__)),
        *site.getsitepackages(),
    )
)


@functools.lru_cache(maxsize=4096)
def _is_users_file(path: str) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(path.split(os.sep))
    return (
        path.endswith(".py") and not installed and not os.path.realpath(path).startswith(_LIBRARIES)
    )


def is_users_module(module: object) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    namespace = vars(module)
    if namespace.get("__name__") == "__main__":
        return True
    path = namespace.get("__file__")
    if path is None and "__path__" in namespace:  # a package with no __init__.py
        path = os.path.join(next(iter(namespace["__path__"]), ""), "__init__.py")
    return isinstance(path, str) and _is_users_file(path)


def closure_of(fn: types.FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables
