"""How much of the machine this process may use."""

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


def memory_limit(root: Path = Path("/")) -> float:
    """Return the bytes that this process's cgroups allow it, or infinity."""
    limits = _cgroup_settings(root, "memory", ["memory.limit_in_bytes"], "memory.max")
    return min((limit for (limit,) in limits), default=math.inf)


def _quotas(root: Path) -> Iterator[int]:
    version_1 = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for quota, period in _cgroup_settings(root, "cpu", version_1, "cpu.max"):
        if quota > 0:
            yield math.ceil(quota / period)


def _cgroup_settings(
    root: Path, controller: str, version_1: list[str], version_2: str
) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this process's cgroup and each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files = version_1 if controllers else [version_2]
        group = Path(path.lstrip("/"))
        # A container often sees its own group at the top of the mount, whatever the path says.
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                yield [int(word) for file in files for word in (folder / file).read_text().split()]
