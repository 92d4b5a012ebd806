"""The context that owns the pools, and the default one that serves without it."""

import asyncio
import atexit
import contextlib
import contextvars
import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aiorun import tracing
from aiorun.arguments import check_count
from aiorun.cancellation import current_token
from aiorun.config import OptimizerConfig
from aiorun.errors import FailedPreconditionError, fatal
from aiorun.workers.blas import limit_blas
from aiorun.workers.blocking import BlockingThreads, load_anyio, on_new_thread
from aiorun.workers.cpu_gate import CpuGate
from aiorun.workers.cpus import available_cpus, memory_limit
from aiorun.workers.crew import finish_users_work
from aiorun.workers.crew_owner import internal
from aiorun.workers.loop_tasks import BackgroundLoop, CloseCallback, LoopTasks
from aiorun.workers.thread_pool import ThreadPool

if TYPE_CHECKING:
    from aiorun.workers.cluster import Cluster, ClusterPool
    from aiorun.workers.processes import ProcessPool

T = TypeVar("T")

_BLOCKING_THREADS = 40
_MEMORY_BUDGET = 512 * 2**20
_STALL_SECONDS = 0.1  # how long CPU-bound ops may all sleep before more are let in
_PATIENCE_AT_EXIT = 1.0  # seconds for cancelled threads to end before the interpreter does


class Runtime:
    """Owns the threads, processes and tasks that ops, functions and datasets run on.

    Use it as `async with Runtime(...):`, or as `with Runtime(...):` where there is no event loop.
    Leaving the block closes live iterators, cancels unfinished work and waits for it to end.
    Outside any block, a default runtime serves. Pools start on first use.

    Args:
        inter_op_threads: How many kernels may compute at once. Default: one for each CPU.
        intra_op_threads: How many threads one kernel may use, BLAS's included. Default: the same.
        blocking_threads: How many blocking calls may run at once, for each event loop.
        processes: How many worker processes to use. Default: one for each CPU.
        memory_budget: Bytes that datasets may hold in their buffers.
        optimizer: How graphs and datasets are rewritten before they run.
        log_placement: Say where each op and stage runs, and why: through the `aiorun` logger if
            that shows INFO, and otherwise on stderr.
        cluster: A Dask client, cluster or scheduler address, for `on="cluster"`. It stays open.
    """

    def __init__(
        self,
        inter_op_threads: int | None = None,
        intra_op_threads: int | None = None,
        blocking_threads: int | None = None,
        processes: int | None = None,
        memory_budget: int | None = None,
        optimizer: OptimizerConfig = OptimizerConfig(),  # noqa: B008 (it is frozen)
        log_placement: bool = False,
        cluster: Any = None,
    ) -> None:
        def count(name: str, value: int | None, default: int) -> int:
            return default if value is None else check_count(name, value)

        if not isinstance(optimizer, OptimizerConfig):
            raise TypeError(
                f"optimizer must be an OptimizerConfig, not {optimizer!r}: "
                "OptimizerConfig(passes=()) turns optimisation off"
            )
        cpus = available_cpus()
        self.inter_op_threads = count("inter_op_threads", inter_op_threads, cpus)
        self.intra_op_threads = count("intra_op_threads", intra_op_threads, cpus)
        self.cpus = max(self.inter_op_threads, self.intra_op_threads)
        self.blocking_threads = count("blocking_threads", blocking_threads, _BLOCKING_THREADS)
        self.process_count = count("processes", processes, min(cpus, self.cpus))
        affordable = int(min(_MEMORY_BUDGET, memory_limit() / 4))
        self.memory_budget = count("memory_budget", memory_budget, affordable)
        self.optimizer = optimizer
        self.log_placement = log_placement
        self.blocking = BlockingThreads(self.blocking_threads)
        self.cpu_gate = CpuGate(self.inter_op_threads, self.inter_op_threads, _STALL_SECONDS)
        self.closed = False
        self._cluster: Cluster | None = None
        if cluster is not None:
            from aiorun.workers import cluster as clusters

            self._cluster = clusters.Cluster(cluster)

        self._lock = threading.RLock()  # guards the lazy parts below
        self._compute: ThreadPool | None = None
        self._processes: ProcessPool | None = None
        self._background: BackgroundLoop | None = None
        self._loops: dict[asyncio.AbstractEventLoop, LoopTasks] = {}
        self._states: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._release_blas: Callable[[], None] = lambda: None
        self._closing = threading.Lock()
        self._entered = False
        self._outer: Runtime | None = None
        _runtimes.add(self)
        tracing.register(self)

    @property
    def compute(self) -> ThreadPool:
        """The pool for kernels and shards, with `cpus` threads."""
        if self._compute is None:
            with self._while_open():
                if self._compute is None:
                    self._compute = internal(ThreadPool(self.cpus, name="aiorun-compute"))
        return self._compute

    @property
    def processes(self) -> "ProcessPool":
        """The pool of `process_count` worker processes."""
        if self._processes is None:
            from aiorun.workers.processes import ProcessPool

            with self._while_open():
                if self._processes is None:
                    self._processes = ProcessPool(self.process_count)
        return self._processes

    @property
    def cluster(self) -> "Cluster":
        """The connection to the Dask cluster."""
        if self._cluster is None:
            problem = 'on="cluster" needs one: run this inside `async with Runtime(cluster=...)`'
            raise fatal(FailedPreconditionError(problem))
        return self._cluster

    def pool(self, device: str, pure: bool = False) -> "ProcessPool | ClusterPool":
        """Return the pool that "process" or "cluster" means, for calls that are `pure` or not."""
        return self.cluster.pool(pure) if device == "cluster" else self.processes

    @property
    def processes_are_warm(self) -> bool:
        """Whether a worker process is up. Asking starts none."""
        pool = self._processes
        return pool is not None and pool.ready > 0

    def loads(self) -> list[tracing.Load]:
        """Return how full the blocking threads, the CPU budget and the processes are."""
        parts = () if self.closed else (self.blocking, self.cpu_gate, self._processes)
        return [part.load for part in parts if part is not None]

    def run_blocking(self, fn: Callable[..., T], /, *args: Any) -> Coroutine[Any, Any, T]:
        """Await `fn(*args)`, called on a thread that may block.

        A cancelled caller returns at once, and `check_cancelled()` raises in the thread.
        """
        return self.blocking.run(fn, args)

    def spawn(self, coro: Coroutine[Any, Any, T], *, name: str | None = None) -> asyncio.Task[T]:
        """Start a task on the running loop. Closing the runtime cancels it and waits for it."""
        try:
            tasks = self._loop_tasks()
        except BaseException:
            coro.close()
            raise
        return tasks.spawn(coro, name, self._own(contextvars.copy_context()))

    def on_close(self, callback: CloseCallback) -> Callable[[], None]:
        """Have closing await `callback()` on the running loop, while the pools still work.

        Returns a function, safe on any thread, that takes the request back.
        """
        return self._loop_tasks().on_close(callback)

    def background_loop(self) -> asyncio.AbstractEventLoop:
        """Return a loop that runs on a thread of its own, for callers that block."""
        with self._while_open():
            if self._background is None:
                self._background = BackgroundLoop(self._own(contextvars.Context()))
            return self._background.loop

    def state_of(self, owner: object, make: Callable[["Runtime"], T]) -> T:
        """Return what `make(runtime)` gave for `owner`. It is kept until either of them ends."""
        state: T | None = self._states.get(owner)
        if state is None:
            with self._while_open():
                state = self._states.setdefault(owner, make(self))
        return state

    def report_placement(self, what: str, device: str, reason: str) -> None:
        """Say, if `log_placement` is on, that `what` runs on `device` because it `reason`."""
        if not self.log_placement:
            return
        message = f"{what} runs on={device!r}: it {reason}"
        logger = logging.getLogger("aiorun")
        if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
            logger.info("%s", message)
        else:
            print(f"aiorun: {message}", file=sys.stderr)

    @contextlib.contextmanager
    def activate(self) -> Iterator[Self]:
        """Make this the current runtime in a `with` block, without closing it afterwards."""
        self._check_open()
        previous = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(previous)

    async def __aenter__(self) -> Self:
        await load_anyio()
        self._enter()
        try:
            if self._limits_blas:
                await self.run_blocking(self._limit_blas)
            if self._cluster is not None:
                await asyncio.wrap_future(self._cluster.connect())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._leave()
        await self.aclose()

    def __enter__(self) -> Self:
        if asyncio._get_running_loop() is not None:
            raise FailedPreconditionError(
                "closing would block the running event loop: write `async with Runtime(...)`"
            )
        self._enter()
        try:
            if self._limits_blas:
                self._limit_blas()
            if self._cluster is not None:
                self._cluster.connect().result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._leave()
        self._close()

    async def aclose(self) -> None:
        """Close iterators, cancel unfinished work and wait for it, even if cancelled meanwhile."""
        import anyio

        closing = on_new_thread(self._close, "aiorun-close")
        cancelled = None
        with anyio.CancelScope(shield=True):
            while not closing.done():
                try:
                    await asyncio.wrap_future(closing)
                except asyncio.CancelledError as error:  # a shield does not stop `task.cancel`
                    cancelled = error
        if cancelled is not None:
            raise cancelled
        closing.result()

    def _enter(self) -> None:
        self._check_open()
        if self._entered:
            raise FailedPreconditionError(
                "this Runtime has been entered already: `with runtime.activate():` shares it"
            )
        self._entered = True
        self._outer = _current.get()
        _current.set(self)

    def _leave(self) -> None:
        # No reset by token: fixtures and lifespans may leave in another context than they entered.
        if _current.get() is self:
            _current.set(self._outer)

    @property
    def _limits_blas(self) -> bool:
        return self.intra_op_threads < (os.cpu_count() or 1)

    def _limit_blas(self) -> None:
        self._release_blas = limit_blas(self.intra_op_threads)

    def _close(self, patience: float = math.inf) -> None:
        global _default
        if patience != math.inf and self._closing.locked():
            return  # Ctrl-C gave up on that close, which may be waiting for a stuck thread
        with self._closing:
            if self.closed:
                return
            for tasks in list(self._loops.values()):
                tasks.close(self._own(contextvars.Context()))
            with self._lock:
                self.closed = True
            if _default is self:
                _default = None
            # Last in, first out. Blocking threads go first, since they may wait on all the rest.
            with contextlib.ExitStack() as parts:
                parts.callback(lambda: self._release_blas())  # it may be being set right now
                if self._compute is not None:
                    parts.callback(
                        self._compute.shutdown, patience == math.inf, cancel_futures=True
                    )
                if self._processes is not None:
                    parts.callback(self._processes.close)
                if self._cluster is not None:
                    parts.callback(self._cluster.close)
                if self._background is not None:
                    parts.callback(self._background.close)
                parts.callback(self.blocking.close, patience)
            self._compute = self._processes = self._background = None
            self._loops.clear()
            self._states.clear()

    def _own(self, context: contextvars.Context) -> contextvars.Context:
        """Make `context` fit for work that belongs to this runtime rather than to a caller."""
        context.run(_current.set, self)
        context.run(current_token.set, None)
        return context

    def _loop_tasks(self) -> LoopTasks:
        loop = asyncio.get_running_loop()
        tasks = self._loops.get(loop)
        if tasks is None or self.closed:
            with self._while_open():
                self._loops = {old: its for old, its in self._loops.items() if not old.is_closed()}
                tasks = self._loops[loop] = LoopTasks(loop)
        return tasks

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._lock:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self.closed:
            problem = "this Runtime is closed: finish the work inside its `async with` block"
            raise fatal(FailedPreconditionError(problem))


_current: contextvars.ContextVar[Runtime | None] = contextvars.ContextVar(
    "aiorun.runtime", default=None
)
_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()
_default: Runtime | None = None
_default_lock = threading.RLock()


def current_runtime() -> Runtime:
    """Return the runtime of the enclosing `async with Runtime()`, or else the default one."""
    global _default
    runtime = _current.get() or _default
    if runtime is not None:
        return runtime
    with _default_lock:
        if _default is None:
            _default = Runtime()
        return _default


def close_default_runtime() -> None:
    """Close the default runtime, from outside any running loop. The next use starts a new one."""
    if (runtime := _default) is not None:
        runtime._close()


def _at_exit() -> None:
    finish_users_work()
    for runtime in list(_runtimes):
        runtime._close(_PATIENCE_AT_EXIT)


def _forget_after_fork() -> None:
    """The parent's threads do not exist in the child, and its workers are not the child's."""
    global _default, _default_lock
    _default, _default_lock = None, threading.RLock()
    _current.set(None)
    _runtimes.clear()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
