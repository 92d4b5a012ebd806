"""State that the system keeps per thread, which a pool sets for as long as it uses the thread."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

Undo = Callable[[], object]
Setting = Callable[[], Undo]
"""Changes the calling thread, and returns a function that gives any thread the earlier state."""


class _Changes(threading.local):
    undos: tuple[Undo, ...] = ()  # newest first


_changes = _Changes()


@contextmanager
def applied(settings: Sequence[Setting]) -> Iterator[None]:
    """Apply `settings` to this thread until the block ends."""
    before = _changes.undos
    try:
        for setting in settings:
            _changes.undos = (setting(), *_changes.undos)
        yield
    finally:
        for undo in _changes.undos[: len(_changes.undos) - len(before)]:
            undo()
        _changes.undos = before


def without_inherited(target: Callable[[], None]) -> Callable[[], None]:
    """Wrap the target of a thread that this one starts, which would inherit our settings."""
    undos = _changes.undos

    def begin() -> None:
        for undo in undos:
            undo()
        target()

    return begin
