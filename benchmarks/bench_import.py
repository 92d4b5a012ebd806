"""The time to start Python and import aiorun, beside NumPy, which it needs."""

import asyncio
import importlib.util
import subprocess
import sys
from functools import partial

from benchmarks.harness import compare


def starting(code):
    return partial(subprocess.run, [sys.executable, "-c", code], check=True, capture_output=True)


async def main():
    names = [name for name in ("aiorun", "numpy", "grain") if importlib.util.find_spec(name)]
    contestants = {name: starting(f"import {name}") for name in names}
    times = await compare("Import", contestants | {"nothing": starting("pass")}, rounds=15)
    ratio = (times["aiorun"] - times["nothing"]) / (times["numpy"] - times["nothing"])
    print(f"  less Python's own start, aiorun takes {ratio:.2f}x as long as NumPy")


if __name__ == "__main__":
    asyncio.run(main())
