import math
import os

import pytest

from aiorun.workers.cpus import available_cpus, memory_limit

V1 = "5:memory:/job\n4:cpu,cpuacct:/job"


@pytest.fixture(autouse=True)
def sixteen_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


def with_cgroups(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("0::/path/on/the/host", {"cpu.max": "200000 100000"}, 2),
        (V1, v1_quota("cpu,cpuacct/job", 500000), 5),
        (V1, v1_quota("cpu,cpuacct", 300000), 3),
        (V1, v1_quota("cpu,cpuacct/job", -1), 16),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    assert available_cpus(with_cgroups(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max\n"}, math.inf),
        ("0::/path/on/the/host", {"memory.max": "1000\n"}, 1000),
        ("0::/slice/job", {"slice/job/memory.max": "max\n", "slice/memory.max": "2000\n"}, 2000),
        (V1, {"memory/job/memory.limit_in_bytes": "3000\n"}, 3000),
    ],
)
def test_cgroup_memory_limits(tmp_path, membership, files, expected):
    assert memory_limit(with_cgroups(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(("size", "expected"), [("4", 4), ("5", 3), ("99", 1), ("0", 16), ("", 16)])
def test_processes_of_one_launcher_share_the_cpus(tmp_path, monkeypatch, size, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", size)
    assert available_cpus(tmp_path) == expected
