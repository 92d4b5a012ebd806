"""What a process pool and its workers say to each other, and the sockets that carry it."""

import array
import errno
import socket
import struct
import time
from typing import Final

from aiorun.workers.parcels import MAX_FILES, MAX_INLINE, Parcel, Socket
from aiorun.workers.shared_memory import File, attach

# A message is a kind, two numbers and a parcel.
HEADER: Final = struct.Struct("3q")

# To whichever worker is free. A call carries its number and its slot on the board.
CALL, STOP = range(2)
# To one worker, with a function's key: here it is, or it (or a setup) is no longer needed.
SHIPMENT, FORGET = range(2, 4)
# To the supervisor, with the worker's number. WANT adds a function's key, and ENDED the exit code.
READY, WANT, ENDED, WAKE = range(4, 8)
# To the caller, with the worker's number and the call's.
STARTED, RETURNED, RAISED = range(8, 11)
# To the caller, from the supervisor: the worker died before the call began, so send it again.
RESEND = 11

# What a worker is doing with the call that it took last. It unpacks arguments and loads functions.
WAITING, UNPACKING, LOADING, SETTING_UP, RUNNING = range(5)

EMPTY: Final = Parcel(b"", [])
_CONTROL_SPACE = socket.CMSG_SPACE(4 * MAX_FILES)
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_TRUNCATED = int(socket.MSG_CTRUNC)


class Channel(Socket):
    """One end of a datagram socket pair.

    A datagram goes whole to one reader or not at all. So any number of processes can share an end
    without a lock, and one that is killed cannot leave half a message behind.
    """

    def __init__(self, fd: int) -> None:
        super().__init__(fileno=fd)
        self.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._header = memoryview(bytearray(HEADER.size))
        self._body = memoryview(bytearray(MAX_INLINE))

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end in ends:
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                end.setsockopt(socket.SOL_SOCKET, option, 16 * MAX_INLINE)
        return cls(ends[0].detach()), cls(ends[1].detach())

    def post(
        self, kind: int, a: int = 0, b: int = 0, parcel: Parcel = EMPTY, *, wait: bool = True
    ) -> bool:
        """Send a message. Without `wait`, return False if there is no room for it."""
        parts = HEADER.pack(kind, a, b), parcel.data
        control = []
        if parcel.files:
            descriptors = array.array("i", [file.fd for file in parcel.files])
            control.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors))
        while True:
            try:
                self.sendmsg(parts, control, 0 if wait else _DONT_WAIT)
                return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                    raise
            if not wait:
                return False
            time.sleep(0.001)  # BSD sockets refuse a datagram where Linux's wait for room

    def take(
        self, header: memoryview | None = None, *, wait: bool = True
    ) -> tuple[int, int, int, Parcel | None]:
        """Receive a message. The parcel is None if this process has too many files open."""
        header = header or self._header
        size, control, flags, _ = self.recvmsg_into(
            (header, self._body), _CONTROL_SPACE, _RECEIVE_FLAGS | (0 if wait else _DONT_WAIT)
        )
        files = [File(fd) for *_, data in control for fd in array.array("i", data)]
        parcel = Parcel(self._body[: size - HEADER.size].tobytes(), files)
        kind, a, b = HEADER.unpack(header)
        return kind, a, b, None if flags & _TRUNCATED else parcel


class Board:
    """Words that a pool and its workers share, to be read while a worker is busy or dead.

    Attributes:
        taken: For each worker, the header of the last message that it took from the queue. The
            kernel writes it on delivery, so no crash can lose track of a call.
        stage: For each worker, how far it is with that call.
        dismissed: For each worker, whether it must exit rather than take another call.
        cancelled: For each slot, the number of the last call in it that was cancelled.
    """

    SLOTS_PER_WORKER: Final = 4

    def __init__(self, file: File, workers: int) -> None:
        self.file = file
        memory = memoryview(attach(file))
        self.taken = [memory[i * HEADER.size : (i + 1) * HEADER.size] for i in range(workers)]
        words = memory[workers * HEADER.size :].cast("q")
        self.stage = words[:workers]
        self.dismissed = words[workers : 2 * workers]
        self.cancelled = words[2 * workers :]

    @classmethod
    def size(cls, workers: int) -> int:
        return workers * (HEADER.size + 8 * (2 + cls.SLOTS_PER_WORKER))

    def call_of(self, worker: int) -> int:
        number: int = HEADER.unpack(self.taken[worker])[1]
        return number

    def is_running(self, worker: int, number: int) -> bool:
        return self.stage[worker] == RUNNING and self.call_of(worker) == number

    def reset(self, worker: int) -> None:
        self.taken[worker][:] = bytes(HEADER.size)
        self.stage[worker] = WAITING
        self.dismissed[worker] = False
