import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "train.py")


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
def test_it_learns_and_resumes_to_the_same_loss(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps", "20"])
    runpy.run_path(SCRIPT, run_name="__main__")  # here, where PyTorch is imported already
    whole, resumed = re.findall(r"loss (\S+) to (\S+)", capsys.readouterr().out)
    assert whole == resumed
    assert float(whole[1]) < float(whole[0]) / 2
