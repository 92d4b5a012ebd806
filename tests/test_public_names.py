import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aiorun

MANUAL = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))


@pytest.mark.parametrize("name", [name for name in aiorun.__all__ if name != "AUTO"])
def test_a_public_name_has_a_docstring_and_a_place_in_the_manual(name):
    public = getattr(aiorun, name)
    assert public.__doc__
    assert re.search(rf"\b{name}\b", MANUAL)


@pytest.mark.parametrize("owner", [aiorun.Dataset, aiorun.Iterator, aiorun.Runtime, aiorun.Graph])
def test_public_methods_have_docstrings(owner):
    methods = [name for name in vars(owner) if not name.startswith("_")]
    assert [name for name in methods if not inspect.getdoc(getattr(owner, name))] == []


def test_importing_loads_no_extra_and_starts_no_thread():
    code = "import sys, threading, aiorun; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    extras = {"anyio", "cloudpickle", "distributed", "fastapi", "fsspec", "pyarrow", "torch"}
    assert (threads, extras.intersection(modules)) == ("1", set())
