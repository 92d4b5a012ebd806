"""The part of a cluster pool that lives in Dask's scheduler.

Dask places and queues the calls. It also reruns whatever a lost worker had, and cannot stop a task
that has started. So every call asks here before it starts, which is where both are put right.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from distributed import SchedulerPlugin

_STARTED_ON = "aiorun-started-on"  # in a task's metadata, which Dask frees with the task
_SECONDS_IN_TRANSIT = 600  # how long after its cancellation a task might still turn up


@dataclass
class _Account:
    """What one client has stored, and the workers that have fetched each item."""

    stored: dict[str, Any] = field(default_factory=dict)
    holders: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


class Ledger(SchedulerPlugin):  # type: ignore[misc]
    """Serves all of a scheduler's aiorun clients, and keeps nothing of one that has gone."""

    name = "aiorun"
    idempotent = True

    def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._cancelled: set[str] = set()
        for handler in (self.store, self.fetch, self.begin, self.announce, self.cancel, self.poll):
            scheduler.handlers[f"aiorun_{handler.__name__}"] = handler

    def store(self, client: str, key: str, data: Any) -> None:
        self._account(client).stored[key] = data

    def fetch(self, client: str, key: str, worker: str) -> dict[str, Any]:
        account = self._account(client)
        data = account.stored[key]
        account.holders[key].add(worker)
        return {"data": data}

    def begin(self, key: str, worker: str, pure: bool) -> bool:
        """Return whether `worker` may run this call now."""
        task = self._scheduler.tasks.get(key)
        if task is None or key in self._cancelled or (self._started_on(key) and not pure):
            return False
        task.metadata = {**(task.metadata or {}), _STARTED_ON: worker}
        return True

    def announce(self, client: str, key: str, worker: str) -> None:
        self._scheduler.client_send(client, {"op": "aiorun-started", "key": key})

    def cancel(self, key: str) -> bool:
        """Keep a call from starting, or tell it to stop. Return whether it has started."""
        self._cancelled.add(key)
        asyncio.get_running_loop().call_later(_SECONDS_IN_TRANSIT, self._cancelled.discard, key)
        if worker := self._started_on(key):
            self._tell(worker, "aiorun-cancel", key)
        return worker is not None

    def poll(self, client: str, unused: list[str]) -> tuple[int, list[str]]:
        """Free `unused`. Return the cluster's threads, and the calls whose worker was lost."""
        account = self._account(client)
        for key in unused:
            self._free(account, key)
        waiting = ("no-worker", "queued")
        stranded = [
            task.key
            for task in self._scheduler.clients[client].wants_what
            if task.state in waiting and self._started_on(task.key)
        ]
        return self._scheduler.total_nthreads, stranded

    def remove_client(self, scheduler: Any, client: str) -> None:
        if account := self._accounts.pop(client, None):
            for worker in set().union(*account.holders.values()):
                self._tell(worker, "aiorun-abandon", client)

    def _free(self, account: _Account, key: str) -> None:
        account.stored.pop(key, None)
        for worker in account.holders.pop(key, ()):
            self._tell(worker, "aiorun-free", key)

    def _account(self, client: str) -> _Account:
        if client not in self._scheduler.clients:
            raise ConnectionError("the scheduler has dropped this client")
        return self._accounts[client]

    def _started_on(self, key: str) -> str | None:
        task = self._scheduler.tasks.get(key)
        return task.metadata.get(_STARTED_ON) if task is not None and task.metadata else None

    def _tell(self, worker: str, op: str, key: str) -> None:
        if worker in self._scheduler.workers:
            self._scheduler.worker_send(worker, {"op": op, "key": key})
