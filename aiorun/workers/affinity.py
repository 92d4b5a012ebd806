"""Binding a pool's threads to CPUs or to a NUMA node."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from aiorun.arguments import check_count
from aiorun.errors import FailedPreconditionError, InvalidArgumentError
from aiorun.workers.thread_settings import Setting, Undo

_NODES = Path("/sys/devices/system/node")


def bindings(threads: int, cpus: Iterable[int] | None, numa_node: int | None) -> list[Setting]:
    """Return a setting for each thread: one of `cpus` in turn, or all the CPUs of `numa_node`."""
    if cpus is not None and numa_node is not None:
        raise InvalidArgumentError("pass affinity or numa_node, not both")
    if not hasattr(os, "sched_setaffinity"):
        raise FailedPreconditionError(
            "this platform cannot bind threads to CPUs: leave out affinity and numa_node"
        )
    allowed = os.sched_getaffinity(os.getpid())
    if numa_node is not None:
        shared = _cpus_of_node(check_count("numa_node", numa_node, 0)) & allowed
        if not shared:
            raise InvalidArgumentError(
                f"NUMA node {numa_node} has none of the CPUs that this process may use, "
                f"which are {sorted(allowed)}"
            )
        return [partial(_bind, shared)] * threads
    if not isinstance(cpus, Iterable):
        raise TypeError(f"affinity takes a list of CPU numbers, such as [0, 1], not {cpus!r}")
    listed = [check_count("a CPU in affinity", cpu, 0) for cpu in cpus]
    if not listed or not allowed.issuperset(listed):
        raise InvalidArgumentError(
            f"affinity must list some of the CPUs that this process may use, "
            f"which are {sorted(allowed)}, not {listed}"
        )
    return [partial(_bind, {listed[index % len(listed)]}) for index in range(threads)]


def _cpus_of_node(node: int) -> set[int]:
    nodes = sorted(int(path.name[4:]) for path in _NODES.glob("node[0-9]*"))
    if not nodes:
        raise FailedPreconditionError("this system reports no NUMA nodes: leave out numa_node")
    if node not in nodes:
        raise InvalidArgumentError(f"numa_node must be one of {nodes}, not {node}")
    return {int(path.name[3:]) for path in (_NODES / f"node{node}").glob("cpu[0-9]*")}


def _bind(cpus: set[int]) -> Undo:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)  # 0 is the calling thread
    return partial(os.sched_setaffinity, 0, before)
