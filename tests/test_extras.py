"""A missing extra is named with its install command. test_files.py does this for the readers."""

import subprocess
import sys

SCRIPT = """
import socket, sys, traceback
sys.modules.update(dict.fromkeys(["dask", "distributed", "fastapi", "prometheus_client", "torch"]))
import aiorun

unused = socket.socket()
unused.bind(("127.0.0.1", 0))
for use in [
    lambda: aiorun.fastapi,
    lambda: aiorun.metrics,
    lambda: aiorun.Dataset.range(1).prefetch_to_device("cpu"),
    lambda: aiorun.Runtime(cluster="tcp://%s:%d" % unused.getsockname()).__enter__(),
]:
    try:
        use()
    except Exception as error:
        print(*traceback.format_exception_only(error))
"""


def test_each_gives_its_install_command():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).replace("'", '"')
    for extra in "fastapi", "metrics", "torch", "cluster":
        assert printed.count(f'pip install "aiorun-dataflow[{extra}]"') == 1
