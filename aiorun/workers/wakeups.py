"""Calls from threads to an event loop, many to one wake-up."""

import asyncio
import contextvars
import weakref
from collections import deque
from collections.abc import Callable

# More calls than this wait for the loop's next turn, so that a burst cannot stall its I/O.
_CALLS_PER_TURN = 256


class Mailbox:
    """A cheaper `call_soon_threadsafe`, which makes a system call every time."""

    __slots__ = ("__weakref__", "_awake", "_calls", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[Callable[[], object]] = deque()
        self._awake = False

    def post(self, call: Callable[[], object]) -> None:
        """From any thread, have the loop make `call`, unless it closes first."""
        self._calls.append(call)
        if not self._awake:
            self._wake()

    def _wake(self) -> None:
        self._awake = True
        try:
            self._loop.call_soon_threadsafe(self._deliver, context=contextvars.Context())
        except RuntimeError:  # closed
            self._awake = False
            self._calls.clear()

    def _deliver(self) -> None:
        calls = self._calls
        try:
            for _ in range(min(len(calls), _CALLS_PER_TURN)):
                calls.popleft()()
        finally:
            # In this order: a call posted while the flag was still up is seen just below.
            self._awake = False
            if calls:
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
