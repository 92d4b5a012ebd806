"""`Iterator`: a running pass over a dataset, as a resource."""

import asyncio
import concurrent.futures
import inspect
import re
import secrets
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from aiorun.arguments import check_callable, check_count
from aiorun.data.checkpoint import Checkpoint
from aiorun.data.chunk import Failure
from aiorun.data.home import Home
from aiorun.data.pipeline import Pipeline
from aiorun.data.places import TIME_SLICE
from aiorun.data.stages.base import check_own
from aiorun.data.stream import NOTHING, Stream
from aiorun.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    contain,
)
from aiorun.functions.op import Op
from aiorun.functions.recording_state import recorder
from aiorun.runtime import current_runtime

T = TypeVar("T", covariant=True)

_HANDLE = re.compile(r"iterator-[0-9a-f]{32}")


class Iterator(Generic[T]):
    """One pass over a dataset. `ds.iterator()` makes one; `Iterator()` starts uninitialised.

    Tasks and threads may share it, and each element goes to exactly one of them. An element's
    error is raised in its place, and the next call goes on. Close it with `async with` or `with`;
    one that is dropped closes itself.
    """

    def __init__(self) -> None:
        self._stream: Stream | None = None
        self._closed = False
        self._yield_at = 0.0
        self._finalizer: Any = None
        self._factory: _OneShot | None = None
        self._handle: tuple[str, dict[str, Iterator[Any]]] | None = None

    @staticmethod
    def one_shot(factory: Callable[[], Pipeline | Awaitable[Pipeline]]) -> "Iterator[Any]":
        """Return an iterator over the dataset that `factory`, sync or async, makes on first use.

        The factory runs once. If it fails, every call raises its error.
        """
        check_callable("factory", factory)
        iterator: Iterator[Any] = Iterator()
        iterator._factory = _OneShot(factory)
        return iterator

    async def initialize(
        self, dataset: Pipeline, *, epoch: int | None = None, state: bytes | None = None
    ) -> None:
        """Start over on `dataset`. If this fails, the iterator goes on as it was."""
        _check_start(dataset, epoch, state)
        saved = None
        if state is not None:
            saved = await current_runtime().run_blocking(Checkpoint.decode, state, dataset.node)
        if old := self._bind(dataset, epoch, saved):
            await old.aclose()

    def _bind(
        self, dataset: Pipeline, epoch: int | None, saved: Checkpoint | None
    ) -> Stream | None:
        """Switch to a new stream, and return the old one, which has begun to close."""
        if self._closed:
            raise FailedPreconditionError("this iterator is closed")
        old, stream = self._stream, Stream(dataset, epoch, saved, self._stream)
        self._stream, self._factory = stream, None
        if old is not None:
            self._finalizer.detach()
            old.close_soon()
        self._finalizer = weakref.finalize(self, stream.abandon)
        self._finalizer.atexit = False  # the runtime closes it then
        return old

    async def _bound_stream(self) -> Stream:
        if self._stream is None and self._factory is not None:
            await asyncio.shield(asyncio.wrap_future(self._factory.start(self)))
        return self._bound_stream_blocking()

    def _bound_stream_blocking(self) -> Stream:
        if self._stream is None and self._factory is not None:
            made = self._factory.start(self)
            if not made.done() and asyncio._get_running_loop() is not None:
                raise FailedPreconditionError(
                    "waiting for the factory here would block the event loop: "
                    "write `await it.get_next()`"
                )
            if (error := made.result()) is not None:
                raise error
        if self._stream is None:
            raise FailedPreconditionError(
                "this iterator is closed"
                if self._closed
                else "this iterator has no dataset: call `await it.initialize(ds)` first"
            )
        return self._stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if perf_counter() > self._yield_at:  # elements that are always ready must not hog the loop
            await asyncio.sleep(0)
            self._yield_at = perf_counter() + TIME_SLICE
        stream = self._stream or await self._bound_stream()
        item = next(stream.cursor, NOTHING)
        while item is NOTHING:
            try:
                item = await stream.next()
            except FailedPreconditionError:
                if self._stream is stream:
                    raise
                stream = await self._bound_stream()  # it was restored or initialised meanwhile
                continue
            if item is NOTHING:
                raise StopAsyncIteration
        if type(item) is Failure:
            raise item.error
        return item  # type: ignore[no-any-return]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        stream = self._stream or self._bound_stream_blocking()
        item = next(stream.cursor, NOTHING)
        while item is NOTHING:
            try:
                item = stream.next_blocking()
            except FailedPreconditionError:
                if self._stream is stream:
                    raise
                stream = self._bound_stream_blocking()
                continue
            if item is NOTHING:
                raise StopIteration
        if type(item) is Failure:
            raise item.error
        return item  # type: ignore[no-any-return]

    def get_next(self) -> Coroutine[Any, Any, T]:
        """Await the next element. If the wait is cancelled, the element goes to the next call.

        Inside an `@function` this is an ordered op.

        Raises:
            OutOfRangeError: There are no more elements.
        """
        return get_next(self) if recorder.get() is None else _GET_NEXT(self)

    def drain(self) -> None:
        """Pull no more from the source. What is in flight is delivered, and then the pass ends."""
        self._bound_stream_blocking().drain()

    async def save(self) -> bytes:
        """Return the position of what has been delivered. It still works after closing.

        Raises:
            FailedPreconditionError: A source cannot be replayed.
            TypeError: A buffered element must be stored, and is not plain data.
        """
        stream = await self._bound_stream()
        await stream.settled()
        return await current_runtime().run_blocking(
            stream.checkpoint().encode, stream.pipeline.node
        )

    async def restore(self, state: bytes) -> None:
        """Go on from what `save` returned. A state that is refused leaves the iterator as it was.

        Raises:
            DataLossError: `state` is cut short, altered or not a saved state.
            InvalidArgumentError: It was saved from a different pipeline.
        """
        if state is None:
            raise TypeError("restore takes the bytes that `await it.save()` returned, not None")
        await self.initialize((await self._bound_stream()).pipeline, state=state)

    def state_dict(self) -> dict[str, bytes]:
        """Like `save`, but blocking, and in the form that PyTorch's checkpoints take."""
        stream = self._bound_stream_blocking()
        if stream.in_flux:
            raise FailedPreconditionError("an element is under way: `await it.save()` waits for it")
        return {"state": stream.checkpoint().encode(stream.pipeline.node)}

    def load_state_dict(self, state_dict: Mapping[str, bytes]) -> None:
        """Like `restore`, but blocking, for what `state_dict` returned."""
        if not isinstance(state_dict, Mapping) or "state" not in state_dict:
            raise InvalidArgumentError("load_state_dict takes what it.state_dict() returned")
        stream = self._bound_stream_blocking()
        saved = Checkpoint.decode(state_dict["state"], stream.pipeline.node)
        if asyncio._get_running_loop() is None:
            stream.close()  # here, since a generator may be bound to this thread
        self._bind(stream.pipeline, None, saved)

    def handle(self) -> str:
        """Return an unguessable name for this iterator, and keep it alive until it is closed."""
        if self._closed:
            raise FailedPreconditionError("this iterator is closed")
        if self._handle is None:
            self._handle = name, handles = f"iterator-{secrets.token_hex(16)}", _handles()
            handles[name] = self
        return self._handle[0]

    @staticmethod
    def from_handle(text: str) -> "Iterator[Any]":
        """Return the open iterator of this runtime whose `handle()` is `text`."""
        if not isinstance(text, str) or not _HANDLE.fullmatch(text):
            raise InvalidArgumentError("this is not a handle: pass what it.handle() returned")
        if (iterator := _handles().get(text)) is None:
            raise NotFoundError(
                "no iterator has this handle: it was closed, or belongs to another runtime"
            )
        return iterator

    async def aclose(self) -> None:
        """Stop the work in flight and close the sources."""
        if stream := self._retire():
            await stream.aclose()

    def close(self) -> None:
        """Like `aclose`, but blocking. On an event loop's thread it does not wait."""
        if stream := self._retire():
            stream.close()

    def _retire(self) -> Stream | None:
        self._closed = True
        if self._handle is not None:
            name, handles = self._handle
            handles.pop(name, None)
        if self._factory is not None:
            self._factory.cancel()
            self._factory = None
        return self._stream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


async def get_next(iterator: Iterator[T]) -> T:
    try:
        return await anext(iterator)
    except StopAsyncIteration:
        raise OutOfRangeError("the iterator has no more elements") from None


_GET_NEXT: Op[..., Any] = Op(get_next)


def iterate(
    dataset: Pipeline, epoch: int | None, state: bytes | None, need: int = 1
) -> Iterator[Any]:
    """Return a new iterator, whose consumer is sure to take `need` elements at a time."""
    _check_start(dataset, epoch, state)
    iterator: Iterator[Any] = Iterator()
    iterator._bind(
        dataset, epoch, None if state is None else Checkpoint.decode(state, dataset.node)
    )
    iterator._bound_stream_blocking().need = need
    return iterator


def _check_start(dataset: object, epoch: int | None, state: bytes | None) -> None:
    if not isinstance(dataset, Pipeline):
        raise TypeError(
            f"an iterator needs a Dataset, not {type(dataset).__name__}: "
            "Dataset.from_iterable(items) makes one"
        )
    if epoch is not None:
        check_count("epoch", epoch, 0)
        if state is not None:
            raise InvalidArgumentError("give epoch= or state=, not both: a state has its own epoch")


def _handles() -> dict[str, Iterator[Any]]:
    return current_runtime().state_of(Iterator, lambda _: {})


class _OneShot:
    """Runs a factory once, in a task of its own, so that no caller's cancellation reaches it."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._runtime = current_runtime()
        self._home = Home(self._runtime)
        self._claim = threading.Lock()
        self._task: asyncio.Task[None] | None = None
        self._outcome: concurrent.futures.Future[Exception | None] = concurrent.futures.Future()
        self._outcome.set_running_or_notify_cancel()

    def start(self, iterator: Iterator[Any]) -> concurrent.futures.Future[Exception | None]:
        """Return a future of the factory's error, or of None once `iterator` is bound."""
        if self._claim.acquire(blocking=False):
            self._home.settle()
            self._home.call(self._spawn, iterator)
        return self._outcome

    def _spawn(self, iterator: Iterator[Any]) -> None:
        self._task = self._runtime.spawn(self._make(iterator))
        self._task.add_done_callback(self._report)

    def _report(self, task: asyncio.Task[None]) -> None:
        closed = FailedPreconditionError("this iterator was closed before its factory returned")
        self._outcome.set_result(closed if task.cancelled() else task.exception())  # type: ignore[arg-type]

    async def _make(self, iterator: Iterator[Any]) -> None:
        try:
            if inspect.iscoroutinefunction(self._factory):
                dataset = self._factory()
            else:
                dataset = await self._runtime.run_blocking(self._factory)
            if inspect.isawaitable(dataset):
                dataset = await dataset
        except BaseException as error:
            check_own(error)
            raise contain(error) from contain(error).__cause__
        _check_start(dataset, None, None)
        if iterator._factory is self:
            iterator._bind(dataset, None, None)

    def cancel(self) -> None:
        if self._task is not None and not self._home.is_gone:
            self._home.call(self._task.cancel)
