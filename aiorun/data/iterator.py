"""`Iterator`: a running pass over a dataset, as a resource."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from aiorun.arguments import check_callable, check_count
from aiorun.data.checkpoint import Checkpoint
from aiorun.data.chunk import Failure
from aiorun.data.handles import Handle, look_up
from aiorun.data.one_shot import OneShot
from aiorun.data.own_task import Assignments
from aiorun.data.pipeline import Pipeline
from aiorun.data.places import TIME_SLICE
from aiorun.data.stages.base import is_count
from aiorun.data.stats import Stats, stats
from aiorun.data.stream import NOTHING, Stream
from aiorun.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from aiorun.functions.op import Op
from aiorun.functions.recording_state import recorder
from aiorun.runtime import current_runtime

T = TypeVar("T", covariant=True)

_SMALL_STATE = 4096  # bytes: a larger one takes too long to decode on the loop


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
        self._lock = threading.RLock()  # guards binding, closing and the handle
        self._finalizer: Any = None
        self._factory: OneShot | None = None
        self._unread: tuple[Pipeline, bytes] | None = None  # a state that is yet to be decoded
        self._handle: Handle | None = None

    @staticmethod
    def one_shot(factory: Callable[[], Pipeline | Awaitable[Pipeline]]) -> "Iterator[Any]":
        """Return an iterator over the dataset that `factory`, sync or async, makes on first use.

        The factory runs once. If it fails, every call raises its error.
        """
        check_callable("factory", factory)
        iterator: Iterator[Any] = Iterator()
        iterator._factory = OneShot(factory)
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
            old.teardown.close_soon()
            await old.teardown.wait()

    def _bind(
        self, dataset: Pipeline, epoch: int | None, saved: Checkpoint | None
    ) -> Stream | None:
        """Switch to a new stream, and return the old one, which the caller must close."""
        with self._lock:
            self._check_open()
            return self._switch(Stream(dataset, epoch, saved, self._stream))

    def _switch(self, stream: Stream) -> Stream | None:
        old, self._stream, self._unread = self._stream, stream, None
        self._drop_factory()
        if old is not None:
            self._finalizer.detach()
        self._finalizer = weakref.finalize(self, stream.teardown.abandon)
        self._finalizer.atexit = False  # the runtime closes it then
        return old

    def _bind_made(self, dataset: Pipeline) -> None:
        _check_start(dataset, None, None)
        with self._lock:
            if self._factory is not None:  # or it was closed or initialised meanwhile
                self._bind(dataset, None, None)

    def _read_state(self) -> None:
        if (unread := self._unread) is not None:
            dataset, state = unread
            saved = Checkpoint.decode(state, dataset.node)
            with self._lock:
                if self._unread is unread:  # or it was read or initialised meanwhile
                    self._switch(Stream(dataset, None, saved))
                    if self._closed:  # and yet it can be saved
                        self.close()

    def _drop_factory(self) -> None:
        if self._factory is not None:
            self._factory.cancel()
            self._factory = None

    def _check_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError("this iterator is closed")

    async def _bound_stream(self) -> Stream:
        if (factory := self._factory) is not None:
            factory.start(self._bind_made)
            await factory.wait()
        if self._unread is not None:
            await current_runtime().run_blocking(self._read_state)
        return self._bound_stream_blocking()

    def _bound_stream_blocking(self) -> Stream:
        self._read_state()
        if (factory := self._factory) is not None:
            made = factory.start(self._bind_made)
            if not made.done() and asyncio._get_running_loop() is not None:
                raise FailedPreconditionError(
                    "waiting for the factory here would block the event loop: "
                    "write `await it.get_next()`"
                )
            if (error := made.result()) is not None and self._stream is None:
                raise error
        if self._stream is None:
            self._check_open()
            raise FailedPreconditionError(
                "this iterator has no dataset: call `await it.initialize(ds)` first"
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
        try:
            while item is NOTHING:
                assigned: Assignments = []
                try:
                    item = stream.poll(assigned)
                    if item is NOTHING and (item := await stream.next(assigned)) is NOTHING:
                        raise StopAsyncIteration
                except FailedPreconditionError:
                    if self._stream is stream:
                        raise
                    stream = await self._bound_stream()  # it was restored or initialised meanwhile
                finally:
                    for variable, value in assigned:  # as if the user's code had run in this task
                        variable.set(value)
            if type(item) is Failure:
                raise item.error
        except BaseException:
            del self  # the stream may keep the error, whose traceback must not keep this alive
            raise
        return item  # type: ignore[no-any-return]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        stream = self._stream or self._bound_stream_blocking()
        item = next(stream.cursor, NOTHING)
        try:
            while item is NOTHING:
                try:
                    if (item := stream.next_blocking()) is NOTHING:
                        raise StopIteration
                except FailedPreconditionError:
                    if self._stream is stream:
                        raise
                    stream = self._bound_stream_blocking()
            if type(item) is Failure:
                raise item.error
        except BaseException:
            del self
            raise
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

    def stats(self) -> Stats:
        """Return each stage's figures so far, and the bottleneck. It still works after closing."""
        stream = self._bound_stream_blocking()
        return stats(stream.planned, stream.context.meters)

    async def save(self) -> bytes:
        """Return the position of what has been delivered. It still works after closing.

        Raises:
            FailedPreconditionError: A source cannot be replayed.
            TypeError: A buffered element must be stored, and is not plain data.
        """
        stream = await self._bound_stream()
        noted, node = await stream.checkpoint(), stream.pipeline.node
        return await current_runtime().run_blocking(lambda: noted().encode(node))

    async def restore(self, state: bytes) -> None:
        """Go on from what `save` returned. A state that is refused leaves the iterator as it was.

        Raises:
            DataLossError: `state` is cut short, altered or not a saved state.
            InvalidArgumentError: It was saved from a different pipeline.
        """
        _check_state(state)
        await self.initialize((await self._bound_stream()).pipeline, state=state)

    def state_dict(self) -> dict[str, bytes]:
        """Like `save`, but blocking, and in the form that PyTorch's checkpoints take."""
        stream = self._bound_stream_blocking()
        return {"state": stream.checkpoint_blocking()().encode(stream.pipeline.node)}

    @property
    def _refuses_to_save(self) -> bool:
        """Lets a dataset that reads from this iterator know not to ask for its state."""
        return self._stream is not None and not self._stream.run.saveable

    def load_state_dict(self, state_dict: Mapping[str, bytes]) -> None:
        """Like `restore`, but blocking, for what `state_dict` returned."""
        if not isinstance(state_dict, Mapping) or "state" not in state_dict:
            raise InvalidArgumentError("load_state_dict takes what it.state_dict() returned")
        dataset = self._bound_stream_blocking().pipeline
        if old := self._bind(dataset, None, Checkpoint.decode(state_dict["state"], dataset.node)):
            old.teardown.close_soon()

    def handle(self) -> str:
        """Return an unguessable name for this iterator, and keep it alive until it is closed."""
        with self._lock:
            self._check_open()
            if self._handle is None:
                runtime = self._stream.run.runtime if self._stream else current_runtime()
                self._handle = Handle(self, runtime)
            return self._handle.name

    @staticmethod
    def from_handle(text: str) -> "Iterator[Any]":
        """Return the open iterator of this runtime whose `handle()` is `text`.

        Raises:
            InvalidArgumentError: `text` does not have the form of a handle.
            NotFoundError: Its iterator is closed, or belongs to another runtime.
        """
        return look_up(text)  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        """Stop the work in flight and close the sources."""
        factory = self._factory
        if stream := self._retire():
            await stream.teardown.aclose()
        elif factory is not None:
            await factory.wait()

    def close(self) -> None:
        """Like `aclose`, but blocking. On an event loop's thread it does not wait."""
        if stream := self._retire():
            stream.teardown.close()

    def _retire(self) -> Stream | None:
        with self._lock:
            self._closed = True
            if self._handle is not None:
                self._handle.revoke()
            self._drop_factory()
            return self._stream

    async def __aenter__(self) -> Self:
        if self._unread is not None:
            await self._bound_stream()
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
    finally:
        del iterator  # as in `__anext__`


_GET_NEXT: Op[..., Any] = Op(get_next)


def iterate(
    dataset: Pipeline,
    epoch: int | None,
    state: bytes | None,
    need: int = 1,
    one_thread: bool = False,
    private: bool = False,
) -> Iterator[Any]:
    """Return a new iterator, whose consumer is sure to take `need` elements at a time.

    With `one_thread`, only blocking calls will read it, so generators may run on their thread.
    A `private` one never reaches the user, and so is never saved. Only it may `need` several.
    """
    _check_start(dataset, epoch, state)
    iterator: Iterator[Any] = Iterator()
    if state is not None and len(state) > _SMALL_STATE and asyncio._get_running_loop():
        iterator._unread = dataset, bytes(state)
        return iterator
    iterator._bind(
        dataset, epoch, None if state is None else Checkpoint.decode(state, dataset.node)
    )
    stream = iterator._bound_stream_blocking()
    stream.need, stream.run.one_thread = need, one_thread
    stream.run.saveable &= not private
    return iterator


def _check_state(state: object) -> None:
    if not isinstance(state, bytes | bytearray | memoryview):
        raise TypeError(
            f"state must be bytes from `await it.save()`, not {type(state).__name__}. "
            "What it.state_dict() returns goes to it.load_state_dict()"
        )


def _check_start(dataset: object, epoch: int | None, state: bytes | None) -> None:
    if not isinstance(dataset, Pipeline):
        raise TypeError(
            f"an iterator needs a Dataset, not {type(dataset).__name__}: "
            "Dataset.from_iterable(items) makes one"
        )
    if state is not None:
        _check_state(state)
    if epoch is not None:
        if not is_count(check_count("epoch", epoch, 0)):
            raise InvalidArgumentError(f"epoch must be below 2**62, not {epoch}")
        if state is not None:
            raise InvalidArgumentError("give epoch= or state=, not both: a state has its own epoch")
