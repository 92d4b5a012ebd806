"""What shuffle buffers, windows and groups share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aiorun.data.chunk import Chunk, State
from aiorun.data.places import ANYWHERE, THREAD, move_to
from aiorun.data.run import Context
from aiorun.data.stages.base import Node, Stage
from aiorun.data.stages.holding import Holder, earlier

STEP = 2048  # elements regrouped in one go: about a millisecond's work
_FEW = 64  # too few to be worth leaving the loop for


class Progress(NamedTuple):
    """Where a stage that took its elements one by one would stand, just after an output."""

    unread: int  # of the elements that came in together
    gone: int  # of those that leave together
    extra: Any = None


class Regrouping(Stage):
    """A stage that holds elements, and gives them out later or in groups.

    It works on a chunk at a time. The state after each output is worked out only to save it.
    """

    intake = STEP

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self.holder = Holder(node.input, node.depth, context, state)
        self._flushing = False

    def accept(self, ordinals: list[int]) -> None:
        """Take in elements, and `give` what they complete."""
        raise NotImplementedError

    def resume(self, tags: dict[int, Any]) -> None:
        """Take in the elements that were held at the save."""
        for ordinal in tags:
            self.accept([ordinal])

    def flush(self) -> None:
        """The input has ended: `give` some of what is left, or `end`."""
        raise NotImplementedError

    def extra(self) -> Any:
        """Return the stage's other state, which a restore finds in `holder.saved_extra`."""

    def give(self, items: list[Any], leaving: list[int], after: Callable[[int], Progress]) -> None:
        """Emit `items` and release `leaving`. `after(i)` is the progress once `items[i]` is out."""
        holder, moment = self.holder, self.holder.moment()
        holder.release(leaving)

        def mark(count: int) -> State:
            unread, gone, extra = after(count - 1)
            return holder.state(earlier(moment, unread, extra), gone=leaving[:gone])

        self.emit(Chunk(items, mark))

    async def produce(self, need: int) -> None:
        holder = self.holder
        if holder.must_restore:
            tags = await holder.restore()
            await move_to(THREAD)
            self.resume(tags)
        elif self._flushing:
            await move_to(THREAD)
            self.flush()
        elif (chunk := await holder.input.pull(self.intake)) is None:
            self._flushing = True
            holder.input_ended()
        elif chunk.failed:
            holder.skip(chunk)
            self.emit(holder.chunk(list(chunk.items), [holder.moment(self.extra())], failed=True))
        else:
            await move_to(THREAD if len(chunk.items) > _FEW else ANYWHERE)
            self.accept(holder.hold(chunk))
