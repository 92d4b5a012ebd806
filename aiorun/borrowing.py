"""Makes arrays read-only while calls use them, so that a write fails instead of racing."""

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

from numpy import ndarray

from aiorun.errors import add_note

Array = ndarray[Any, Any]

_set_writable: Any = ndarray.setflags  # several times quicker than assigning to `flags`
_lock = threading.RLock()  # re-entrant, as collecting an abandoned call gives its arrays back
_borrowers: dict[int, int] = {}  # how many calls hold each array that we made read-only, by id

_ADVICE = (
    "A function borrows its array arguments, and the arrays that its body uses, until the call "
    "returns. They are read-only meanwhile: write to a copy (`x = x.copy()`)."
)


def borrow(array: Array, borrowed: list[Array]) -> Array:
    """Return the read-only array to compute with. Add it to `borrowed` if we made it so."""
    with _lock:
        key = id(array)
        if key in _borrowers:
            _borrowers[key] += 1
        elif not array.flags.writeable:
            return array
        else:
            if array.base is not None and id(array.base) not in _borrowers:
                try:
                    _set_writable(array, True)
                except ValueError:  # another library's memory, which NumPy would never unlock
                    array = array.view()
            _set_writable(array, False)
            _borrowers[id(array)] = 1
    borrowed.append(array)
    return array


def give_back(borrowed: Iterable[Array]) -> None:
    with _lock:
        for array in borrowed:
            key = id(array)
            _borrowers[key] -= 1
            if not _borrowers[key]:
                del _borrowers[key]
                try:  # noqa: SIM105 (it is on every call's path)
                    _unlock(array)
                except ValueError:
                    pass  # its base was made read-only by its owner, after this view was taken


def explain(error: BaseException) -> None:
    """If `error` may be NumPy's refusal to write to a borrowed array, say why and what to do."""
    if isinstance(error, ValueError) and "read-only" in str(error):
        add_note(error, _ADVICE)


def is_frozen(array: Any) -> bool:
    """Whether `array`, and whatever it is a view of, is read-only and not just borrowed."""
    with _lock:
        while type(array) is ndarray and not array.flags.writeable and id(array) not in _borrowers:
            array = array.base
    return array is None or type(array) is bytes


def unlock_views(results: Iterable[Any], borrowed: list[Array], arguments: Iterable[Any]) -> None:
    """Make writable each of `results` that is read-only for being a view of a borrowed array."""
    views = [
        view
        for view in results
        if isinstance(view, ndarray) and not view.flags.writeable and id(view) not in _borrowers
    ]
    if not views:
        return
    owners = {id(array if array.base is None else array.base) for array in borrowed}
    given = set(map(id, arguments))  # read-only by their owner's choice
    for view in views:
        repeats = any(n > 1 and not step for n, step in zip(view.shape, view.strides, strict=True))
        with _lock, contextlib.suppress(ValueError):
            is_free = id(view) not in _borrowers and id(view) not in given
            if id(view.base) in owners and is_free and not repeats:
                _unlock(view)


def _unlock(array: Array) -> None:
    base = array.base
    if base is None or id(base) not in _borrowers:
        _set_writable(array, True)
    else:  # NumPy will not make a view writable while its base is not
        _set_writable(base, True)
        _set_writable(array, True)
        _set_writable(base, False)
