"""Ownership of the tasks and threads that a running pipeline starts."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiorun.data.hops import Hops, current_hops
from aiorun.data.places import LOOP, Journey, move_to
from aiorun.runtime import Runtime


class Scope:
    """What some stages have started. Closing it ends all that, and its child scopes."""

    def __init__(self, runtime: Runtime, parent: "Scope | None" = None) -> None:
        self.closed = False
        self._runtime = runtime
        self._parent = parent
        self._hops: Hops | None = None if parent is None else parent._hops
        self._children: dict[Scope, None] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cleanups: list[Callable[[], Journey[None]]] = []

    def child(self) -> "Scope":
        self._check_open()
        child = Scope(self._runtime, self)
        self._children[child] = None
        return child

    def keep_threads(self) -> None:
        """Let the tasks of this scope and its relatives keep threads, until it closes."""
        self._hops = Hops(self._runtime, self)
        if self._parent is not None:
            self._parent._hops = self._hops

    def spawn(self, start: Callable[..., Journey[Any]], *args: Any) -> asyncio.Task[Any]:
        """Run `start(*args)` as a task. Call this on the loop."""
        self._check_open()
        outer = current_hops.set(self._hops)
        try:
            task = self._runtime.spawn(start(*args))
        finally:
            current_hops.reset(outer)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def on_close(self, cleanup: Callable[[], Journey[None]]) -> None:
        self._check_open()
        self._cleanups.append(cleanup)

    async def close(self) -> None:
        """End everything, then raise the first error of a cleanup, if any failed."""
        scopes = [self]
        for scope in scopes:
            scope.closed = True
            scopes += list(scope._children)
        if any(not task.done() for scope in scopes for task in list(scope._tasks)):
            await move_to(LOOP)
            # All at once: one task may be waiting for another.
            if tasks := [task for scope in scopes for task in scope._tasks]:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        errors = []
        for scope in reversed(scopes):
            scope._children.clear()
            while scope._cleanups:
                try:
                    await scope._cleanups.pop()()
                except Exception as error:
                    errors.append(error)
        if self._parent is not None:
            self._parent._children.pop(self, None)
        if errors:
            raise errors[0]

    def _check_open(self) -> None:
        # A thread cannot be stopped, so a pull that was abandoned on one may still get here.
        if self.closed:
            raise asyncio.CancelledError
