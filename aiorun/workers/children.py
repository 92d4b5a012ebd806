"""One worker process, as its parent sees it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

from aiorun.workers import channels
from aiorun.workers.channels import Channel

# The worker imports aiorun from where this process did, and never imports `__main__`.
_BOOTSTRAP = """\
import sys
numbers, sys.path[:] = sys.argv[1].split(), sys.argv[2:]
del sys.argv[1:]
from aiorun.workers.process_main import main
main(*map(int, numbers))"""

_ONE_THREAD = {
    f"{library}_THREADS": "1"
    for library in ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "BLIS_NUM", "VECLIB_MAXIMUM")
}


class Child:
    """A process, and the thread that starts it and posts ENDED to `events` at its end."""

    def __init__(self, index: int, arguments: list[str], shared: list[int], events: Channel):
        self.index = index
        self.ready = False
        self.exit_code = 1  # once it has ended
        self.failure: Exception | None = None
        self.inbox, inbox = Channel.pair()
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False
        self._thread = threading.Thread(
            target=self._keep,
            args=(arguments, shared, [inbox], events),
            name=f"aiorun-process-{index}",
            daemon=True,
        )
        self._thread.start()

    def _keep(
        self, arguments: list[str], shared: list[int], inbox: list[Channel], events: Channel
    ) -> None:
        # Linux kills the worker when the thread that started it ends, so this one outlasts it.
        try:
            with inbox.pop() as end:
                descriptors = [*shared, end.fileno()]
                numbers = " ".join([*arguments, *map(str, descriptors)])
                flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
                self._process = subprocess.Popen(
                    [sys.executable, *flags, "-c", _BOOTSTRAP, numbers, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=os.environ | _ONE_THREAD,
                    start_new_session=True,  # out of reach of Ctrl-C, even while Python starts
                )
            if self._killed:
                self.kill()
            self.exit_code = self._process.wait()
        except Exception as error:
            self.failure = error
        events.post(channels.ENDED, self.index, self.exit_code)

    def kill(self) -> None:
        """End the process, and any that it started."""
        self._killed = True
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def join(self) -> None:
        self._thread.join()


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = {number.value: number.name for number in signal.Signals}.get(-exit_code)
    hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
    return f"was killed by {name or f'signal {-exit_code}'}{hint}"
