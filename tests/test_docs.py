"""Every Python block of the README and the manual runs."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Blocks share one namespace and may use `await`, as in `python -m asyncio`. One that does not is
# run with no loop running, as in a script.
RUNNER = """
import ast, asyncio, inspect, sys
page, *blocks = sys.argv[1:]
with asyncio.Runner() as runner:
    for block in blocks:
        result = eval(compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals())
        if inspect.iscoroutine(result):
            runner.run(result)
"""


def blocks_of(page):
    """Return the page's blocks, each padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in BLOCK.finditer(text)]


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    if "import torch" in "".join(blocks_of(page)) and not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    command = [sys.executable, "-c", RUNNER, page, *blocks_of(page)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
