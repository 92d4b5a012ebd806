import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "fan_out.py"


def test_it_ranks_the_answers_and_outlasts_a_silent_service():
    result = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(maxsplit=2) for line in result.stdout.splitlines()[:4]]
    scores = [float(score) for score, _, _ in rows]
    assert scores == sorted(scores, reverse=True)
    assert {name for _, name, _ in rows} == {"vet", "encyclopedia", "forum", "archive"}
    assert ["0.00", "archive", "(no answer)"] in rows
