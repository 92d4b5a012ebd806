"""A Dask scheduler and workers on the loopback interface, as processes that tests can kill."""

import os
import signal
import subprocess
import sys
from pathlib import Path

# Forks a scheduler or a worker for each line of input, which is quicker than importing Dask again.
FORKER = """
import asyncio, os, signal, sys
import aiorun.workers.cluster_worker, aiorun.data.dataset
from distributed import Scheduler, Worker
LOCAL = dict(protocol="tcp", host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
async def main(kind, where):
    if kind == "scheduler":
        server = Scheduler(port=int(where), allowed_failures=1, **LOCAL)
    else:
        server = Worker(where, nthreads=2, memory_limit=0, **LOCAL)
    async with server:
        print(os.getpid(), server.address, flush=True)
        await server.finished()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if not os.fork():
        asyncio.run(main(*line.split()))
        os._exit(0)
"""


class Machines:
    def __init__(self, folder):
        self._forker = subprocess.Popen(
            [sys.executable, "-c", FORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ
            | {
                "DASK_TEMPORARY_DIRECTORY": str(folder),
                # Dask tries a killed worker for this long, if a result was being fetched from it.
                "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "4s",
            },
            start_new_session=True,
        )
        self.workers = []
        self.start_scheduler(0)

    def _fork(self, kind, where):
        print(kind, where, file=self._forker.stdin, flush=True)
        pid, address = self._forker.stdout.readline().split()
        return int(pid), address

    def start_scheduler(self, port):
        self.scheduler, self.address = self._fork("scheduler", port)

    def scale(self, count):
        self.workers = [pid for pid in self.workers if is_alive(pid)]
        while len(self.workers) > count:
            os.kill(self.workers.pop(), signal.SIGKILL)
        while len(self.workers) < count:
            self.workers.append(self._fork("worker", self.address)[0])

    def stop(self):
        with self._forker:
            os.killpg(self._forker.pid, signal.SIGKILL)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
