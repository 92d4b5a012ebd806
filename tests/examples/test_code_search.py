import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "code_search.py"


def run(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def test_it_finds_the_right_file_and_says_what_it_skipped(tmp_path):
    folder = tmp_path / "my [code]"
    (folder / "deep").mkdir(parents=True)
    (folder / "deep" / "cafe.py").write_bytes(b"# coding: latin-1\ndef brewCoffee(): 'caf\xe9'\n")
    (folder / "tea.py").write_bytes(b"\xef\xbb\xbfdef steep_tea():\r\n    pass")
    (folder / "empty.py").write_bytes(b"")
    (folder / "broken.py").write_text("def (")
    result = run(folder, "brew", "coffee")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Indexed 3 files" in result.stdout
    assert "broken.py: SyntaxError" in result.stdout
    assert "cafe.py" in result.stdout and "tea.py" not in result.stdout
    assert "the same index" in result.stdout


def test_a_folder_with_no_source_is_one_line_of_error(tmp_path):
    result = run(tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("no file matches") and result.stderr.count("\n") == 1
