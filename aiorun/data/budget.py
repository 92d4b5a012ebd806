"""Shares a runtime's memory budget: equally among its iterators, then among each one's buffers."""

import weakref

from aiorun.data.run import Run


class _Accounts:
    """Written from any thread and from finalizers, so each change is one step on a dict."""

    def __init__(self, _: object) -> None:
        self.held: dict[int, int] = {}  # bytes, by buffer
        self.buffers: dict[int, set[int]] = {}  # by iterator

    def strike(self, iterator: int, buffer: int) -> None:
        self.held.pop(buffer, None)
        siblings = self.buffers.get(iterator, set())
        siblings.discard(buffer)
        if not siblings:
            self.buffers.pop(iterator, None)


class Allowance:
    """One buffer's part of the budget, until it is released or dropped."""

    def __init__(self, run: Run) -> None:
        self._budget = run.runtime.memory_budget
        self._accounts = accounts = run.runtime.state_of(_Accounts, _Accounts)
        self._siblings = accounts.buffers.setdefault(id(run), set())
        self._siblings.add(id(self))
        self.release = weakref.finalize(self, accounts.strike, id(run), id(self))

    def declare(self, nbytes: int) -> None:
        """Say how much the buffer holds now."""
        if (key := id(self)) in self._siblings:
            self._accounts.held[key] = nbytes

    def covers(self, held: int, coming: float) -> bool:
        """Whether a buffer that has `held` bytes may take in `coming` more."""
        accounts = self._accounts
        share = self._budget / (len(accounts.buffers) * len(self._siblings) or 1)
        # Shares shrink as iterators start, and an idle one cannot give back what it has read.
        return held + coming < share and sum(accounts.held.values()) + coming < self._budget
