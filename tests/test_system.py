import os

import psutil
import pytest

from minidl import system

MB = 2**20
V1_LIMITLESS = 9223372036854771712
V1_STAT = f"cache {90 * MB}\nrss 5\nshmem 3\ntotal_rss {20 * MB}\ntotal_shmem {10 * MB}\n"
V2_STAT = f"anon {20 * MB}\nfile {90 * MB}\nshmem {10 * MB}\n"
JOB = "slurm/job_7"
# The process's cgroups, and the files under /sys/fs/cgroup. Each allows 100 MB, of which 30 are used, and 2.5 cores.
CGROUPS = {
    "v2, limited by an ancestor": (
        f"0::/{JOB}/step_0/task_0\n",
        {
            f"{JOB}/step_0/task_0/memory.max": "max\n",
            f"{JOB}/step_0/task_0/cpu.max": "max 100000\n",
            f"{JOB}/step_0/memory.max": 200 * MB,
            f"{JOB}/memory.max": 100 * MB,
            f"{JOB}/memory.stat": V2_STAT,
            f"{JOB}/cpu.max": "250000 100000\n",
            "slurm/job_8/memory.max": MB,
        },
    ),
    "v1, beside an empty v2": (
        f"5:cpuset:/other\n4:memory:/{JOB}/step_0\n3:cpu,cpuacct:/{JOB}\n1:name=systemd:/a:b\n0::/\n",
        {
            "memory/memory.limit_in_bytes": V1_LIMITLESS,
            f"memory/{JOB}/memory.limit_in_bytes": 100 * MB,
            f"memory/{JOB}/memory.stat": V1_STAT,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            f"cpu/{JOB}/cpu.cfs_quota_us": 125000,
            f"cpu/{JOB}/cpu.cfs_period_us": 50000,
        },
    ),
    "a container that sees its own cgroup as the root": (
        "0::/docker/abc\n",
        {"memory.max": 100 * MB, "memory.stat": V2_STAT, "cpu.max": "250000 100000"},
    ),
}


@pytest.fixture
def six_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)


@pytest.mark.usefixtures("six_cores")
@pytest.mark.parametrize("name", CGROUPS)
def test_the_limits_of_the_process_s_own_cgroup(name, tmp_path):
    own, files = CGROUPS[name]
    for path, content in (files | {"own": own}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(str(content))
    assert (system.available_memory(), system.default_threads()) == (70 * MB, 3)


@pytest.mark.usefixtures("six_cores")
@pytest.mark.parametrize(("variable", "expected"), [("3,1", 3), ("", 6), ("none", 6), ("9", 6)])
def test_the_default_thread_count_takes_the_least_limit(variable, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert system.default_threads() == expected
