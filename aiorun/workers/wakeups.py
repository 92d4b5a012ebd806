"""Outcomes on their way from threads to an event loop, many to one wake-up."""

import asyncio
import contextvars
import weakref
from collections import deque
from typing import Any

# More outcomes than this wait for the loop's next turn, so that a burst cannot stall its I/O.
_PER_TURN = 256


class Mailbox:
    """Settles a loop's futures without the system call that each `call_soon_threadsafe` makes."""

    __slots__ = ("__weakref__", "_awake", "_loop", "_outcomes")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._outcomes: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._awake = False

    def post(self, future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
        """From any thread, settle `future`, unless it is done or its loop has closed by then."""
        self._outcomes.append((future, result, error))
        if not self._awake:
            self._wake()

    def _wake(self) -> None:
        self._awake = True
        try:
            self._loop.call_soon_threadsafe(self._deliver, context=contextvars.Context())
        except RuntimeError:  # closed
            self._awake = False
            self._outcomes.clear()

    def _deliver(self) -> None:
        outcomes = self._outcomes
        for _ in range(min(len(outcomes), _PER_TURN)):
            future, result, error = outcomes.popleft()
            if future.done():
                continue
            if error is None:
                future.set_result(result)
            elif isinstance(error, asyncio.CancelledError):
                future.cancel()
            else:
                future.set_exception(error)
        # In this order: what was posted while the flag was still up is seen just below.
        self._awake = False
        if outcomes:
            self._wake()


# A mailbox lives while work is in flight, so this table keeps no finished loop alive.
_mailboxes: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, Mailbox]
_mailboxes = weakref.WeakValueDictionary()


def mailbox_of(loop: asyncio.AbstractEventLoop) -> Mailbox:
    """Return the mailbox that all work in flight for `loop` shares."""
    mailbox = _mailboxes.get(loop)
    if mailbox is None:
        mailbox = _mailboxes[loop] = Mailbox(loop)
    return mailbox
