"""`Dataset`: the description of a pipeline."""

import builtins
import math
import os
from collections import abc
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Hashable, Iterable
from functools import partial
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np

from aiorun.arguments import check_callable, check_count
from aiorun.config import AUTO, Auto, Device
from aiorun.data import building, consuming, passes, selecting, sources  # noqa: F401 (registers)
from aiorun.data.building import then
from aiorun.data.collate import pad, stack
from aiorun.data.explain import explain
from aiorun.data.formats import sources as files
from aiorun.data.formats.listing import Paths
from aiorun.data.iterator import Iterator, iterate
from aiorun.data.pipeline import Pipeline
from aiorun.data.randomness import Seed
from aiorun.data.stages.counting import Enumerate
from aiorun.data.stages.device import prefetched_to
from aiorun.data.stages.flatten import Unbatch
from aiorun.data.stages.indexed import Counter, Items
from aiorun.data.stages.iterated import Iterated
from aiorun.data.stages.read_ahead import Prefetch

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")

Many = Iterable[U] | AsyncIterable[U]
Rng: TypeAlias = "np.random.Generator"


class CallOptions(TypedDict, total=False):
    """How a function is run: see `Dataset.map`."""

    concurrency: int | Auto | None
    pure: bool
    on: Device
    on_error: Callable[[Any, Exception], Any] | None


class MapOptions(CallOptions, total=False):
    ordered: bool


class Dataset(Pipeline, Generic[T]):
    """A pipeline of elements. It is only a description: each method returns a new one.

    Run it with `async for`, `for`, `iterator()` or `to_list()`.
    """

    # Sources

    @staticmethod
    def from_iterable(items: Many[U]) -> "Dataset[U]":
        """The elements of a sequence, an iterator or an async iterator.

        A sequence, or any object with `__len__` and `__getitem__`, gives random access. An
        iterator is borrowed: it is advanced only for elements that are asked for, and not closed.
        """
        return Dataset(sources.from_iterable(items))

    @staticmethod
    def from_generator(fn: Callable[[], Many[U]], *, replay: bool = False) -> "Dataset[U]":
        """What `fn()` yields, sync or async. Each pass calls it again, and closes it at the end.

        A blocking generator stays on one thread. `replay=True` declares that it yields the same
        elements each time, so that a restore may run it again and skip.
        """
        check_callable("from_generator's argument", fn)
        return Dataset(Iterated(source=fn, is_factory=True, replay=replay))

    @staticmethod
    def from_arrays(arrays: Any, *more: Any) -> "Dataset[Any]":
        """The rows of an array, or of a tuple or dict of arrays of one length."""
        return Dataset(sources.from_arrays((arrays, *more) if more else arrays))

    @staticmethod
    def range(*bounds: int) -> "Dataset[int]":
        """The numbers of Python's `range(*bounds)`."""
        return Dataset(Items(data=builtins.range(*bounds), name="range"))

    @staticmethod
    def counter(start: int = 0, step: int = 1) -> "Dataset[int]":
        """`start`, `start + step` and so on, without end."""
        first = builtins.range(start, start, step)  # Python's own checks of the two
        return Dataset(Counter(first=first.start, step=first.step))

    @staticmethod
    def list_files(
        patterns: Paths, *, storage_options: dict[str, Any] | None = None
    ) -> "Dataset[str]":
        """The sorted paths that match each glob (`**` goes into folders), or are in each folder."""
        return Dataset(sources.list_files(patterns, storage_options))

    @staticmethod
    def read_lines(paths: Paths, **options: Unpack[files.LineOptions]) -> "Dataset[str]":
        """The lines of text files, without their endings. Blank ones need `skip_blank=False`.

        Like the other readers, it takes a path, a folder, a glob, a URL or a list of them, reads
        files in a stable order, and decompresses them by suffix.
        """
        return Dataset(files.read_files("read_lines", paths, options))

    @staticmethod
    def read_jsonl(paths: Paths, **options: Unpack[files.JsonlOptions]) -> "Dataset[Any]":
        """The JSON value on each line."""
        return Dataset(files.read_files("read_jsonl", paths, options))

    @staticmethod
    def read_csv(paths: Paths, **options: Unpack[files.CsvOptions]) -> "Dataset[dict[str, Any]]":
        """A dict for each row. Values are strings, unless `types={"age": int}` converts them."""
        return Dataset(files.read_files("read_csv", paths, options))

    @staticmethod
    def read_parquet(
        paths: Paths, **options: Unpack[files.ParquetOptions]
    ) -> "Dataset[dict[str, Any]]":
        """A dict for each row, of all the columns or of `columns=[...]`."""
        return Dataset(files.read_files("read_parquet", paths, options))

    @staticmethod
    def read_tfrecord(paths: Paths, **options: Unpack[files.RecordOptions]) -> "Dataset[bytes]":
        """Each record's bytes, with checksums verified. `aiorun.parse_example` decodes Examples."""
        return Dataset(files.read_files("read_tfrecord", paths, options))

    @overload
    @staticmethod
    def zip(first: "Dataset[U]", second: "Dataset[V]", /) -> "Dataset[tuple[U, V]]": ...
    @overload
    @staticmethod
    def zip(*datasets: Any, **named: "Dataset[Any]") -> "Dataset[Any]": ...
    @staticmethod
    def zip(*datasets: Any, **named: "Dataset[Any]") -> "Dataset[Any]":
        """Tuples of one element from each dataset, or dicts for named ones, up to the shortest."""
        return Dataset(selecting.zipped(datasets, named))

    @staticmethod
    def mix(
        datasets: "abc.Sequence[Dataset[U]]",
        weights: abc.Sequence[float] | None = None,
        *,
        seed: int | None = None,
        stop_on_empty: bool = False,
    ) -> "Dataset[U]":
        """Each element comes from a dataset drawn by `weights`. One that ends drops out."""
        return Dataset(building.mixed(datasets, weights, seed, stop_on_empty))

    # Functions of each element

    @overload
    def map(
        self,
        fn: Callable[[T], Awaitable[U]],
        concurrency: int | Auto | None = ...,
        pure: bool = ...,
        on: Device = ...,
        ordered: bool = ...,
        on_error: Callable[[Any, Exception], Any] | None = ...,
    ) -> "Dataset[U]": ...
    @overload
    def map(
        self,
        fn: Callable[[T], U],
        concurrency: int | Auto | None = ...,
        pure: bool = ...,
        on: Device = ...,
        ordered: bool = ...,
        on_error: Callable[[Any, Exception], Any] | None = ...,
    ) -> "Dataset[U]": ...
    def map(
        self,
        fn: Callable[[T], Any],
        concurrency: int | Auto | None = None,
        pure: bool = False,
        on: Device = "auto",
        ordered: bool = True,
        on_error: Callable[[Any, Exception], Any] | None = None,
    ) -> "Dataset[Any]":
        """`fn(element)`, where `fn` is a `def`, an `async def`, an op or a function.

        Unless it is proven pure or declared otherwise, it is called in order, one call at a time,
        and only for elements that are asked for.

        Args:
            concurrency: Lets up to this many calls overlap and run ahead. `AUTO` tunes the number.
            pure: Declares that the result depends on the element alone, and that there is no
                effect. Calls may then overlap, be vectorised and move to processes.
            on: "loop", "thread", "process", "cluster", or "auto" to choose by measurement.
            ordered: False lets overlapping calls deliver as they finish.
            on_error: `on_error(element, error)`, sync or async, is told of each element for which
                `fn` raises. The element is then skipped.
        """
        options = (concurrency, pure, on, ordered, on_error)
        return Dataset(building.mapped(self.node, fn, "map", "map", *options))

    def filter(self, fn: Callable[[T], object], **options: Unpack[CallOptions]) -> "Dataset[T]":
        """The elements for which `fn`, sync or async, is true. The options are `map`'s."""
        return Dataset(building.mapped(self.node, fn, "filter", "filter", **_known(options)))

    @overload
    def random_map(
        self, fn: Callable[[T, Rng], Awaitable[U]], seed: int | None = ..., **_: Unpack[MapOptions]
    ) -> "Dataset[U]": ...
    @overload
    def random_map(
        self, fn: Callable[[T, Rng], U], seed: int | None = ..., **_: Unpack[MapOptions]
    ) -> "Dataset[U]": ...
    def random_map(
        self, fn: Callable[[T, Rng], Any], seed: int | None = None, **options: Unpack[MapOptions]
    ) -> "Dataset[Any]":
        """`fn(element, rng)`, with a NumPy generator fixed by the seed, epoch and position."""
        return Dataset(building.random_mapped(self.node, fn, seed, **_known(options, "ordered")))

    def flat_map(
        self, fn: Callable[[T], Many[U] | Awaitable[Many[U]]], **options: Unpack[CallOptions]
    ) -> "Dataset[U]":
        """The elements of each dataset, list or generator that `fn` returns, one after another."""
        return Dataset(building.flat_mapped(self.node, fn, **_known(options)))

    def interleave(
        self,
        fn: Callable[[T], Many[U] | Awaitable[Many[U]]],
        cycle_length: int = 4,
        block_length: int = 1,
        *,
        concurrency: int | Auto | None = None,
    ) -> "Dataset[U]":
        """Like `flat_map`, with `cycle_length` results open, each giving `block_length` in turn.

        `concurrency` reads that many of them at once, and ahead. The order stays the same.
        """
        return Dataset(building.interleaved(self.node, fn, cycle_length, block_length, concurrency))

    def scan(
        self, fn: Callable[[V, T], tuple[V, U] | Awaitable[tuple[V, U]]], initial: V
    ) -> "Dataset[U]":
        """The outputs of `state, output = fn(state, element)`, starting from `initial`."""
        return Dataset(building.scanned(self.node, fn, initial))

    def take_while(self, fn: Callable[[T], object]) -> "Dataset[T]":
        """The elements before the first for which `fn`, sync or async, is false."""
        return Dataset(building.taken_while(self.node, fn))

    def unique(self, key: Callable[[T], object] | None = None) -> "Dataset[T]":
        """The first element with each key, by default its own value. Every key stays in memory."""
        return Dataset(building.deduplicated(self.node, key))

    # Batches and groups

    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T]], Any] | None = None,
        timeout: float | None = None,
    ) -> "Dataset[Any]":
        """Batches of `size`: arrays, tensors and numbers are stacked, through tuples and dicts.

        Anything else is gathered in lists. `collate(elements)` overrides that. With `timeout`, a
        batch leaves short once its first element has waited that many seconds.
        """
        gather = stack if collate is None else list
        node = building.batched(self.node, size, gather, drop_remainder, timeout)
        if collate is None or collate is list:
            return Dataset(node)
        return Dataset(building.mapped(node, collate, "map", "collate"))

    def padded_batch(
        self,
        size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> "Dataset[Any]":
        """Like `batch`, with arrays and lists padded at the end, by default with zeros.

        An axis is padded to its size in `padded_shapes` or, where that is None, to the batch's
        longest. For tuples and dicts, both options may follow the element's structure.
        """
        collate = partial(pad, shapes=padded_shapes, values=padding_values)
        return Dataset(
            building.batched(self.node, size, collate, drop_remainder, None, "padded_batch")
        )

    def bucket_by_sequence_length(
        self,
        length: Callable[[T], int],
        boundaries: abc.Sequence[int],
        batch_sizes: int | abc.Sequence[int],
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> "Dataset[Any]":
        """Padded batches of similar `length`. Bucket i has the lengths below `boundaries[i]`."""
        collate = partial(pad, shapes=None, values=padding_values)
        return Dataset(
            building.bucketed(self.node, length, boundaries, batch_sizes, collate, drop_remainder)
        )

    def unbatch(self) -> "Dataset[Any]":
        """The elements of each batch."""
        return Dataset(then(self.node, Unbatch))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> "Dataset[list[T]]":
        """Lists of `size` elements, `stride` apart. One starts every `shift` (default: `size`)."""
        return Dataset(building.windowed(self.node, size, shift, stride, drop_remainder))

    def group_by_window(
        self, key: Callable[[T], Hashable], size: int, drop_remainder: bool = False
    ) -> "Dataset[tuple[Any, list[T]]]":
        """A `(key, elements)` pair whenever `size` share a key, then what is left, by key."""
        return Dataset(building.grouped(self.node, key, size, drop_remainder))

    # Order and position

    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, reshuffle: bool = True
    ) -> "Dataset[T]":
        """The elements in random order: a new one on each pass, unless `reshuffle` is False.

        With no buffer it is a full permutation, which needs random access and no memory: the
        functions above are called in the new order. With one, each element is a uniform pick from
        the next `buffer_size`.
        """
        return Dataset(selecting.shuffled(self.node, buffer_size, Seed.of(seed, reshuffle)))

    def split(self, fractions: abc.Sequence[float], seed: int | None = None) -> "list[Dataset[T]]":
        """Parts that never overlap, in any pass or process.

        With random access their sizes are exact: they are consecutive or, with a seed, drawn at
        random. Otherwise each position draws its part, so the sizes are approximate.
        """
        return [Dataset(node) for node in selecting.split(self.node, fractions, seed)]

    def shard(self, count: int, index: int, *, even: bool = False) -> "Dataset[T]":
        """One of `count` shares, which together hold each element once.

        It is every `count`-th element from `index`, except right after a file reader, which deals
        out files and parts of files so as not to read the other shares. `even=True` always gives
        every `count`-th element, and drops the last few to equal the sizes.
        """
        return Dataset(selecting.sharded(self.node, count, index, even))

    def take(self, count: int) -> "Dataset[T]":
        """The first `count` elements, or all for -1."""
        count = check_count("count", count, -1)
        return Dataset(
            selecting.cut(self.node, f"take({count})", stop=None if count < 0 else count)
        )

    def skip(self, count: int) -> "Dataset[T]":
        """All but the first `count` elements, or none for -1."""
        count = check_count("count", count, -1)
        return self.take(0) if count < 0 else Dataset(selecting.skipped(self.node, count))

    def enumerate(self, start: int = 0) -> "Dataset[tuple[int, T]]":
        """`(position, element)` pairs. A failed element keeps its position."""
        return Dataset(then(self.node, Enumerate, first=builtins.range(start, 0).start))

    def repeat(self, count: int | None = None) -> "Dataset[T]":
        """`count` passes, each a new epoch, or passes without end for None or -1."""
        return Dataset(building.repeated(self.node, count))

    def concatenate(self, *others: "Dataset[U]") -> "Dataset[T | U]":
        """These elements, and then those of each of the others."""
        return Dataset(building.concatenated((self, *others)))

    # Running ahead, keeping and recovering

    def prefetch(self, size: int | Auto = AUTO) -> "Dataset[T]":
        """Let everything above, effects included, run up to `size` elements ahead."""
        size = size if size is AUTO else check_count("size", size, 0)
        return Dataset(Prefetch(inputs=(self.node,), depth=self.node.depth, size=size))

    def prefetch_to_device(self, device: Any, buffer_size: int = 2) -> "Dataset[Any]":
        """Like `prefetch`, with numeric arrays copied to PyTorch tensors on `device` meanwhile."""
        return Dataset(prefetched_to(self.node, device, buffer_size))

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, key: str | None = None
    ) -> "Dataset[T]":
        """Keep the first pass that ends with no error, and serve later passes from it.

        It is kept in memory, or in the file at `path`. That is made again when the steps, their
        source, what their functions hold or `key` change. Change the key when a service does.
        """
        return Dataset(building.cached(self.node, path, key))

    def ignore_errors(self, *types: type[Exception], limit: int | None = None) -> "Dataset[T]":
        """Skip the elements that failed with one of `types` (default: any), up to `limit`."""
        return Dataset(building.ignoring(self.node, types, limit))

    def apply(self, fn: "Callable[[Dataset[T]], Dataset[U]]") -> "Dataset[U]":
        """`fn(self)`, to chain a transformation of your own."""
        if not isinstance(result := fn(self), Dataset):
            raise TypeError(
                f"apply's function must return a Dataset, not {type(result).__name__}: "
                "map() applies a function to each element"
            )
        return result

    # Running it

    def iterator(self, epoch: int | None = None, state: bytes | None = None) -> Iterator[T]:
        """Start a pass: the next epoch, the one named, or the rest of a saved one."""
        return iterate(self, epoch, state)

    def __aiter__(self) -> abc.AsyncIterator[T]:
        return consuming.AsyncPass(iterate(self, None, None, private=True))

    def __iter__(self) -> abc.Iterator[T]:
        return consuming.BlockingPass(iterate(self, None, None, one_thread=True, private=True))

    async def to_list(self) -> list[T]:
        """Return all the elements. An endless dataset is refused."""
        return await consuming.to_list(self)

    async def reduce(self, fn: Callable[[V, T], V | Awaitable[V]], initial: V) -> V:
        """Return the last `state = fn(state, element)`, starting from `initial`."""
        return await consuming.reduce(self, fn, initial)  # type: ignore[no-any-return]

    def single(self) -> Coroutine[Any, Any, T]:
        """Await the only element. Inside an `@function` this is an ordered op.

        Raises:
            OutOfRangeError: The dataset is empty.
            InvalidArgumentError: It has more than one element.
        """
        return consuming.SINGLE(self)

    def explain(self) -> str:
        """Return the optimised plan: how each step runs, what holds it back, and what to write."""
        return explain(self)

    def cardinality(self) -> int | float | None:
        """Return the number of elements if none fails: a count, `math.inf`, or None if unknown."""
        return self.node.cardinality()

    def __len__(self) -> int:
        size = self.cardinality()
        if size is None or size == math.inf:
            raise TypeError(f"this dataset's length is {'unknown' if size is None else 'infinite'}")
        return int(size)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Dataset {' → '.join(node.describe() for node in self.node.walk())}>"


def _known(options: Any, *also: str) -> Any:
    known = (*CallOptions.__annotations__, *also)
    if unknown := options.keys() - known:
        raise TypeError(f"there is no option {min(unknown)!r}: choose from {', '.join(known)}")
    return options
