"""Imports of optional libraries."""

import importlib
from typing import Any


def need(module: str, extra: str) -> Any:
    """Return `module`, or raise an ImportError that says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {module}: pip install "aiorun-dataflow[{extra}]"', name=module
        ) from error
