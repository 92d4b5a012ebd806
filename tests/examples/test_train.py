import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
def test_it_learns_and_resumes_to_the_same_loss():
    command = [sys.executable, SCRIPT, "--steps", "20"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    whole, resumed = re.findall(r"loss (\S+) to (\S+)", result.stdout)
    assert whole == resumed
    assert float(whole[1]) < float(whole[0]) / 2
