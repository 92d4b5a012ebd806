"""The source that runs a format's reader off the loop."""

import dataclasses
import threading
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

from aiorun.arguments import check_count
from aiorun.data.chunk import Chunk, State
from aiorun.data.formats.listing import Patterns
from aiorun.data.formats.reader import Block, Format, Part, Position, Reader, fingerprint
from aiorun.data.places import THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Source, Stage
from aiorun.errors import InvalidArgumentError, add_note, name_of


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ReadFiles(Node):
    name: str
    format: Format
    patterns: Patterns
    shard: Part

    def describe(self) -> str:
        return self._as_call([str(self.patterns)])

    def contents(self) -> Any:
        return self.stamp(), getattr(self.format, "types", None)

    def identify(self) -> str:
        # A listing over the network is too slow and frail for every save. The stage checks those.
        if self.patterns.any_remote:
            return self._as_call([])
        return f"{self._as_call([])} of files whose names, sizes and times hash to {self.stamp()}"

    def stamp(self) -> str:
        """List the files now, and return a text that differs if any of them has changed."""
        return fingerprint(self.patterns.expand())

    def _as_call(self, arguments: list[str]) -> str:
        for option in dataclasses.fields(self.format):  # type: ignore[arg-type]
            value = getattr(self.format, option.name)
            if option.compare and value != option.default:
                if isinstance(value, Mapping):
                    value = {column: name_of(convert) for column, convert in sorted(value.items())}
                arguments.append(f"{option.name}={value!r}")
        if self.shard.count > 1:
            arguments.append(f"shard={tuple(self.shard)}")
        return f"{self.name}({', '.join(arguments)})"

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
        self._reading = threading.Lock()
        context.scope.on_close(self._close)

    async def produce(self, need: int) -> None:
        await move_to(THREAD)
        try:
            with self._reading:
                block = next(self._blocks or self._begin(), None)
        except Exception as error:
            add_note(error, f"in {self.node.describe()}; built at {self.node.line}")
            raise
        finally:
            if self.context.scope.closed:
                await self._close()
        if block is None:
            return self.end()
        mark = partial(_state, self.node.depth, self._reader, block.start, block.step)
        if block.error is None:
            self.emit(Chunk(block.records, mark))
        else:
            self.fail(block.error, partial(mark, 1))

    def _begin(self) -> Generator[Block, None, None]:
        self._reader = reader = Reader(
            self.node.format, self.node.patterns.expand(), self.node.shard
        )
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


def check_shard(shard: tuple[int, int] | None) -> Part:
    if shard is None:
        return Part()
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (count, index), not {shard!r}")
    count, index = check_count("shard's count", shard[0]), check_count("shard's index", shard[1], 0)
    if index >= count:
        raise InvalidArgumentError(
            f"shard is (count, index), with the index below the count: {shard}"
        )
    return Part(count, index)
