"""Unguessable names for the open iterators of a runtime."""

import re
import secrets
from typing import Any

from aiorun.errors import InvalidArgumentError, NotFoundError
from aiorun.runtime import Runtime, current_runtime

_FORM = re.compile(r"iterator-[0-9a-f]{32}")


class Handle:
    """Keeps `target` alive under a name until it is revoked, or the runtime closes."""

    def __init__(self, target: object, runtime: Runtime) -> None:
        self.name = f"iterator-{secrets.token_hex(16)}"
        self._table = _table_of(runtime)
        self._table[self.name] = target

    def revoke(self) -> None:
        self._table.pop(self.name, None)


def look_up(name: object) -> Any:
    # The name is a secret, so no message repeats it.
    if not isinstance(name, str) or not _FORM.fullmatch(name):
        raise InvalidArgumentError("this is not a handle: pass what it.handle() returned")
    if (target := _table_of(current_runtime()).get(name)) is None:
        raise NotFoundError(
            "no iterator has this handle: it was closed, or belongs to another runtime"
        )
    return target


def _table_of(runtime: Runtime) -> dict[str, object]:
    return runtime.state_of(Handle, lambda _: {})
