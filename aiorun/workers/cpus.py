"""How many CPUs this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from aiorun.workers import role


def available_cpus(root: Path = Path("/")) -> int:
    """Return this process's share of the CPUs, at least 1.

    That is what its affinity mask and its cgroups' quotas allow, divided among the
    `LOCAL_WORLD_SIZE` processes that a launcher such as torchrun started on this machine.
    A worker's share is 1. `root` is where /proc and /sys are found.
    """
    if role.device is not None:
        return 1
    machine = os.cpu_count() or 1
    allowed = machine
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(os.getpid()))  # 0 would mean this thread alone
    siblings = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = min([allowed, *_quotas(root)]) // max(1, int(siblings) if siblings.isdecimal() else 1)
    return max(1, share)


def _quotas(root: Path) -> Iterator[int]:
    """Yield each quota, in whole CPUs, of this process's cgroups and of those above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # version 2
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        # A container often sees its own group at the top of the mount, whatever the path says.
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
