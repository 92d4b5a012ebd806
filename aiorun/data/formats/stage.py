"""The source that runs a format's reader off the loop."""

import dataclasses
import threading
import time
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

from aiorun.data.chunk import CHUNK_BYTES, MAX_CHUNK, Chunk, State, join
from aiorun.data.formats.base import Format, Part
from aiorun.data.formats.listing import Listing
from aiorun.data.formats.reader import Block, Position, Reader, fingerprint
from aiorun.data.formats.streams import READ_BYTES
from aiorun.data.places import THREAD, TIME_SLICE, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Source, Stage, is_count, is_list
from aiorun.errors import add_note, name_of


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ReadFiles(Node):
    name: str
    format: Format
    listing: Listing
    shard: Part = dataclasses.field(default_factory=Part)

    def describe(self) -> str:
        return self._as_call([str(self.listing)])

    def contents(self) -> Any:
        return getattr(self.format, "types", None)

    def identify(self) -> str:
        files = self.listing.files
        return (
            f"{self._as_call([])} of {len(files)} files whose names, sizes and times hash to "
            f"{fingerprint(files)}"
        )

    def for_one_pass(self) -> Node:
        return dataclasses.replace(self, listing=self.listing.anew())

    def share(self, count: int, index: int) -> Node | None:
        if self.is_share or count == 1:
            return None
        return dataclasses.replace(self, shard=Part(count, index))

    @property
    def is_share(self) -> bool:
        return self.shard.count > 1

    def _as_call(self, arguments: list[str]) -> str:
        for option in dataclasses.fields(self.format):
            value = getattr(self.format, option.name)
            if option.compare and value != option.default:
                if isinstance(value, Mapping):
                    value = {column: name_of(convert) for column, convert in sorted(value.items())}
                arguments.append(f"{option.name}={value!r}")
        call = f"{self.name}({', '.join(arguments)})"
        return f"{call}.shard{tuple(self.shard)}" if self.is_share else call

    def accepts(self, saved: Any) -> bool:
        return is_list(saved, 7) and type(saved[0]) is str and all(map(is_count, saved[1:]))

    def open(self, context: Context, state: State) -> Stage:
        return ReadFilesStage(self, context, state)

    @property
    def replayable(self) -> bool:
        return True


class ReadFilesStage(Source):
    """Bad content is an element's error. Any other failure stops the pass where it stands, so
    that `ignore_errors` cannot turn a lost connection into lost files."""

    node: ReadFiles

    def __init__(self, node: ReadFiles, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._saved = state.get(node.depth)
        self._blocks: Generator[Block, None, None] | None = None
        self._failure: Exception | None = None
        self._reading = threading.Lock()
        context.scope.on_close(self._close)

    async def produce(self, need: int) -> None:
        await move_to(THREAD)
        try:
            with self._reading:
                self._read()
        finally:
            if self.context.scope.closed:
                await self._close()

    def _read(self) -> None:
        """Emit a time slice's worth of blocks as one chunk, since files may be tiny."""
        if self._failure is not None:
            raise self._failure
        chunks: list[Chunk] = []
        until, count, nbytes = time.perf_counter() + TIME_SLICE, 0, 0
        try:
            for block in self._blocks or self._begin():
                mark = partial(_state, self.node.depth, self._reader, block.start, block.step)
                if block.error is not None:
                    self._emit_joined(chunks)
                    return self.fail(block.error, partial(mark, 1))
                chunks.append(Chunk(block.records, mark))
                count += len(block.records)
                nbytes += min(self._reader.files[block.start.file].size, READ_BYTES)
                if 2 * count > MAX_CHUNK or nbytes >= CHUNK_BYTES or time.perf_counter() > until:
                    break
            else:
                self.end()
        except Exception as error:
            add_note(error, f"in {self.node.describe()}; built at {self.node.line}")
            self._failure = error  # for the next pull, after the records that came before it
        self._emit_joined(chunks)

    def _emit_joined(self, chunks: list[Chunk]) -> None:
        if chunks:
            self.emit(join(chunks))

    def _begin(self) -> Generator[Block, None, None]:
        self._reader = reader = Reader(self.node.format, self.node.listing.files, self.node.shard)
        self._blocks = reader.blocks(
            Position() if self._saved is None else reader.position(self._saved)
        )
        return self._blocks

    async def _close(self) -> None:
        # If a cancelled pull is still reading on its thread, that closes the file when it is done.
        if self._reading.acquire(blocking=False):
            try:
                if self._blocks is not None:
                    self._blocks.close()
            finally:
                self._reading.release()


def _state(depth: int, reader: Reader, start: Position, step: int, count: int) -> State:
    return {depth: reader.state(start._replace(done=start.done + count * step))}
