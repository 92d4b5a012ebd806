"""BLAS's thread count, which is one setting for the whole process."""

import threading
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()
_limits: list[int] = []
_original: list[tuple[Any, int]] = []  # each library, and its count before any limit


def limit_blas(threads: int) -> Callable[[], None]:
    """Hold BLAS to at most `threads` until the returned function is called.

    Limits may overlap and end in any order; the lowest is in force.
    """
    import numpy  # noqa: F401  (loads BLAS)
    import threadpoolctl

    with _lock:
        if not _limits:
            found = threadpoolctl.ThreadpoolController().select(user_api="blas")
            _original[:] = [(library, library.num_threads) for library in found.lib_controllers]
        _limits.append(threads)
        _apply()

    def release() -> None:
        with _lock:
            _limits.remove(threads)
            _apply()

    return release


def _apply() -> None:
    def set_counts() -> None:
        for library, count in _original:
            library.set_num_threads(min([count, *_limits]))

    # threadpoolctl ignores every thread but the one that last set OpenBLAS's count, for as long as
    # that one lives. A thread that ends at once locks out neither the user nor our own release.
    thread = threading.Thread(target=set_counts, name="aiorun-blas")
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting
        set_counts()
    else:
        thread.join()
