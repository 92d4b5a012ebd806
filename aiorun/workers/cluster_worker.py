"""What a Dask worker does with a call: load its function, ask leave to start, and run it."""

import asyncio
import contextvars
import mmap
import os
import pickle
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from distributed import Reschedule, Status, get_worker

from aiorun.cancellation import CancelToken
from aiorun.errors import FailedPreconditionError, InvalidArgumentError, contain, fatal
from aiorun.workers import role
from aiorun.workers.by_value import restore_classes
from aiorun.workers.parcels import Packer, Parcel, unpack
from aiorun.workers.remote_errors import portable, without_frames_of
from aiorun.workers.shared_memory import memory_file

REFUSED = b""  # any other reply holds whether the function returned, and its result or error

local_clients: set[str] = set()  # those of this very process


@dataclass(frozen=True, eq=False)
class Order:
    """One call. Each of its keys contains the id of its client."""

    client: str
    key: str
    function: str
    setup: str | None
    request: bytes | None  # None if it is stored under `key`
    pure: bool
    announce: bool
    python: tuple[int, ...] = sys.version_info[:2]


def flatten(parcel: Parcel) -> bytes:
    """Return a parcel as bytes that can leave this machine."""
    if not parcel.files:
        return parcel.data
    if len(parcel.files) > 1:
        raise InvalidArgumentError(
            "a shared_array cannot reach another machine: send a copy, `np.array(shared)`, and "
            "return the results"
        )
    with mmap.mmap(parcel.files[0].fd, 0, access=mmap.ACCESS_READ) as mapped:
        return b"".join([b"F", mapped])  # a pickle never starts so


def inflate(data: bytes) -> Any:
    """Return the object in what `flatten` returned."""
    if data[:1] != b"F":
        return unpack(Parcel(data, []))
    file = memory_file(len(data) - 1)
    with os.fdopen(file.fd, "wb", closefd=False) as stream:
        stream.write(memoryview(data)[1:])
    return unpack(Parcel(b"", [file]))


@dataclass
class _Held:
    """A function, or the result of a setup, that one thread loads while the others wait."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    value: tuple[Any, ...] = ()


class _Token(CancelToken):
    """Also reads as set once the worker is closing, as it does when it loses its scheduler."""

    __slots__ = ("interrupted", "worker")

    def __init__(self, worker: Any) -> None:
        super().__init__()
        self.worker = worker
        self.interrupted = False

    @property
    def cancelled(self) -> bool:
        self.interrupted |= self.worker.status in (Status.closing, Status.closed)
        return self.interrupted or super().cancelled


_held: dict[str, _Held] = {}
_residents: dict[str, dict[int, object]] = {}  # by client
_running: dict[str, CancelToken] = {}


def serve(pickled_order: bytes) -> bytes:
    """The body of every task. Errors go back as results, which keeps them whole."""
    order: Order = pickle.loads(pickled_order)
    token = _running[order.key] = _Token(get_worker())
    try:
        reply = contextvars.Context().run(_call, token.worker, order, token)
    except BaseException as error:
        error = without_frames_of(error, __name__, CancelToken.__module__)
        reply = flatten(Packer().pack((False, portable(error))))
    finally:
        _running.pop(order.key, None)
    if token.interrupted:  # its caller still waits, and must not take this for the outcome
        raise Reschedule
    return reply


def _call(worker: Any, order: Order, token: CancelToken) -> bytes:
    try:
        _check_fit(order)
        role.device = "cluster"
        worker.stream_handlers.update(_HANDLERS)
        role.residents.set(_residents.setdefault(order.client, {}))
        fn, classes = _load(worker, order, order.function)
        prepared = _load(worker, order, order.setup) if order.setup else ()
    except BaseException as error:  # an import may call `sys.exit`
        raise fatal(contain(error))  # noqa: B904
    request = order.request or _fetch(worker, order, order.key)
    if not _ask(worker, "begin", key=order.key, pure=order.pure):
        return REFUSED
    errors, args = inflate(request)  # once it has begun, so that a crash is this call's own
    del request
    restore_classes(classes)
    if order.announce:
        _ask(worker, "announce", client=order.client, key=order.key)
    if token.cancelled:
        raise asyncio.CancelledError
    with np.errstate(**errors):
        result = token.run(fn, *prepared, *args)
    try:
        return flatten(Packer().pack((True, result)))
    except Exception as error:
        error.add_note("The result could not be sent back from the cluster.")
        raise


def _check_fit(order: Order) -> None:
    if order.client in local_clients:
        # Loading a copy of a class here would overwrite the original's methods.
        raise FailedPreconditionError(
            "this cluster's workers are threads of your own process: start it with "
            'processes=True, or use on="thread"'
        )
    if order.python != sys.version_info[:2]:
        raise FailedPreconditionError(
            "functions travel as bytecode, so this worker needs Python {}.{}, not {}.{}".format(
                *order.python, *sys.version_info[:2]
            )
        )


def _load(worker: Any, order: Order, key: str) -> tuple[Any, ...]:
    held = _held.setdefault(key, _Held())
    with held.lock:
        if not held.value:
            try:
                data = _fetch(worker, order, key)
            except Exception:  # its client has let go of it, so nobody would free this place
                _free(key)
                raise
            _, fn, classes = inflate(data)
            held.value = (fn(),) if key == order.setup else (fn, classes)
    return held.value


def _fetch(worker: Any, order: Order, key: str) -> bytes:
    data: bytes = _ask(worker, "fetch", client=order.client, key=key)["data"]
    return data


def _ask(worker: Any, verb: str, **details: Any) -> Any:
    request = getattr(worker.scheduler, f"aiorun_{verb}")(worker=worker.address, **details)
    return asyncio.run_coroutine_threadsafe(request, worker.loop.asyncio_loop).result()


def _cancel(key: str) -> None:
    if token := _running.get(key):
        token.cancel()


def _free(key: str) -> None:
    _held.pop(key, None)


def _abandon(key: str) -> None:
    """Stop the calls of the client with this id, and free all that it sent."""
    _residents.pop(key, {}).clear()  # Dask may keep a copy of a context that refers to them
    for each in [*_held, *_running]:
        if key in each:
            _cancel(each)
            _free(each)


_HANDLERS = {"aiorun-cancel": _cancel, "aiorun-free": _free, "aiorun-abandon": _abandon}
