"""What a worker process does: take a call from the pool's queue, run it, send back the outcome."""

import asyncio
import contextlib
import contextvars
import ctypes
import os
import queue
import select
import signal
import sys
import threading
import time
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from aiorun import tracing
from aiorun.cancellation import CancelToken
from aiorun.errors import ResourceExhaustedError, contain, fatal, name_of
from aiorun.workers import channels, role
from aiorun.workers.by_value import restore_classes
from aiorun.workers.channels import Board, Channel
from aiorun.workers.parcels import Packer, Parcel, unpack
from aiorun.workers.remote_errors import portable, without_frames_of
from aiorun.workers.shared_memory import File

_MAX_FUNCTIONS = 128
_MAX_EVENTS = 10_000  # a traced call sends back its last ones
_PR_SET_PDEATHSIG = 1


class _BoardToken(CancelToken):
    """Reads as set once the pool has marked the call on the board."""

    __slots__ = ("_marks", "_number", "_slot")

    def __init__(self, marks: memoryview, slot: int, number: int) -> None:
        super().__init__()
        self._marks, self._slot, self._number = marks, slot, number

    @property
    def cancelled(self) -> bool:
        return self._marks[self._slot] == self._number


class _Worker:
    def __init__(self, parent: int, index: int, size: int, *descriptors: int) -> None:
        for fd in descriptors:
            os.set_inheritable(fd, False)
        self.parent = parent
        self.index = index
        self.board = Board(File(descriptors[0]), size)
        self.calls, self.results, self.events, self.inbox = map(Channel, descriptors[1:])
        self.shipments: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self.functions: OrderedDict[int, Any] = OrderedDict()  # least recently used first
        self.setups: dict[int, Any] = {}
        self.trace: deque[tracing.Event] = deque(maxlen=_MAX_EVENTS)

    def serve(self) -> None:
        board, index = self.board, self.index
        threading.Thread(target=self._listen, name="aiorun-inbox", daemon=True).start()
        self.events.post(channels.READY, index)
        while not board.dismissed[index] and self._answer_next():
            pass

    def _answer_next(self) -> bool:
        board, index = self.board, self.index
        kind, number, slot, request = self.calls.take(board.taken[index])
        if kind == channels.STOP:
            return False
        board.stage[index] = channels.UNPACKING
        try:
            token = _BoardToken(board.cancelled, slot, number)
            result = contextvars.Context().run(self._call, request, number, token)
            kind, reply = channels.RETURNED, _pack_result((result, list(self.trace)))
        except BaseException as error:
            failure = portable(without_frames_of(error, __name__, CancelToken.__module__))
            kind, reply = channels.RAISED, Packer().pack((failure, list(self.trace)))
            del failure
        self.trace.clear()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # closed, or nobody reads it any more
                stream.flush()
        self.results.post(kind, index, number, reply)
        reply.files.clear()
        if reply.stream is not None:
            reply.stream.pour()
        board.stage[index] = channels.WAITING
        return True

    def _call(self, request: Parcel | None, number: int, token: CancelToken) -> Any:
        if token.cancelled:
            raise asyncio.CancelledError
        began = time.monotonic()
        key, setup, announce, traced, directory, errors, args = unpack(_whole(request), mapped=True)
        if directory is not None:
            os.chdir(directory)
        try:  # whatever goes wrong in here, a crash or `sys.exit` too, is no argument's fault
            self.board.stage[self.index] = channels.LOADING
            fn, classes = self._function(key)
            if setup is not None:
                if setup not in self.setups:
                    self.board.stage[self.index] = channels.SETTING_UP
                    self.setups[setup] = self._fetch(setup)[0]()
                args = self.setups[setup], *args
        except BaseException as error:
            raise fatal(contain(error))  # noqa: B904
        restore_classes(classes)
        # The stage comes first: either the pool sees it, or this sees the pool's mark.
        self.board.stage[self.index] = channels.RUNNING
        if token.cancelled:
            raise asyncio.CancelledError
        if announce:
            self.results.post(channels.STARTED, self.index, number)
        with np.errstate(**errors):
            return self._run_traced(token, fn, args, began) if traced else token.run(fn, *args)

    def _run_traced(self, token: CancelToken, fn: Any, args: tuple[Any, ...], began: float) -> Any:
        with tracing.listen(self.trace.append):
            tracing.emit("load", name_of(fn), began)  # its arguments, its code and its setup
            start = time.monotonic()
            try:
                return token.run(fn, *args)
            finally:
                tracing.emit("process", name_of(fn), start)

    def _function(self, key: int) -> Any:
        try:
            self.functions.move_to_end(key)
        except KeyError:
            self.functions[key] = self._fetch(key)
            if len(self.functions) > _MAX_FUNCTIONS:
                self.functions.popitem(last=False)
        return self.functions[key]

    def _fetch(self, key: int) -> Any:
        self.events.post(channels.WANT, self.index, key)
        return unpack(_whole(self.shipments.get()), mapped=True)[1:]

    def _listen(self) -> None:
        """Take what is sent to this worker alone, even while it waits for a call or runs one."""
        inbox = select.poll()
        inbox.register(self.inbox, select.POLLIN)
        while os.getppid() == self.parent:
            if inbox.poll(500):
                self._read_inbox()
        os._exit(1)

    def _read_inbox(self) -> None:
        kind, key, _, parcel = self.inbox.take()
        if kind == channels.SHIPMENT:
            self.shipments.put(parcel)
        else:
            self.functions.pop(key, None)
            self.setups.pop(key, None)
            role.residents.get().pop(key, None)


def _whole(parcel: Parcel | None) -> Parcel:
    if parcel is None:
        raise ResourceExhaustedError("a worker has too many files open: raise `ulimit -n`")
    return parcel


def _pack_result(result: object) -> Parcel:
    try:
        return Packer().pack(result, read_once=True)
    except Exception as error:
        error.add_note("The result could not be sent back from its worker process.")
        raise


def main(*arguments: int) -> None:
    role.device = "process"
    if sys.platform == "linux":
        # `_listen` needs the GIL to notice that the parent is gone, and a call may be holding it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the user's subprocesses
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)  # a crash must not take printed lines with it
    with contextlib.suppress(ConnectionError):  # the parent is gone
        _Worker(*arguments).serve()
