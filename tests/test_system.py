import ctypes
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from minidl import system

MB = 2**20
SIZE = ctypes.POINTER(ctypes.c_size_t)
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
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(sys, "platform", "not a Mac")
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


@pytest.mark.usefixtures("six_cores")
@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({"Performance": 8, "Efficiency": 2}, 8),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Super": 2, "Performance": 4, "Efficiency": 6}, 6),
        ({"Standard": 4}, 4),  # Intel's
        ({}, 64),  # macOS 11
    ],
)
def test_a_mac_s_efficiency_cores_are_left_out(levels, expected, monkeypatch):
    values = {"hw.nperflevels": len(levels).to_bytes(4, "little")} if levels else {}
    for number, (name, cores) in enumerate(levels.items()):
        values[f"hw.perflevel{number}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{number}.physicalcpu"] = cores.to_bytes(4, "little")

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, SIZE, ctypes.c_void_p, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if (found := values.get(name.decode())) is None or len(found) > size[0] or new_value:
            return -1
        ctypes.memmove(value, found, len(found))
        size[0] = len(found)
        return 0

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system, "_library", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert system.default_threads() == expected


def test_threads_read_one_file_at_offsets_of_their_own(tmp_path):
    (path := tmp_path / "file").write_bytes(b"".join(bytes([number]) * 10_000 for number in range(4)))
    found = [set() for _ in range(4)]

    def read(number):
        for _ in range(200):
            room = memoryview(bytearray(10_000))
            found[number].add(bytes(room[: system.read_at(file, room, 10_000 * number)]))

    with path.open("rb", buffering=0) as file:
        threads = [threading.Thread(target=read, args=[number]) for number in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert found == [{bytes([number]) * 10_000} for number in range(4)]
