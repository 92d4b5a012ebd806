"""Run every benchmark, or those whose names contain an argument, each in a fresh process."""

import subprocess
import sys
from pathlib import Path

names = sorted(path.stem for path in Path(__file__).parent.glob("bench_*.py"))
chosen = [name for name in names if any(word in name for word in sys.argv[1:] or [""])]
if not chosen:
    sys.exit(f"No benchmark matches. Choose from: {', '.join(names)}")
runs = [subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]) for name in chosen]
sys.exit(any(run.returncode for run in runs))
