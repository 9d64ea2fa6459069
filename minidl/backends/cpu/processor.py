"""The processor that kernels are built for, and how much of the machine this process may use."""

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import numba
import psutil

CACHE_LINE = 16  # in float32 values, as all sizes here are
PRIVATE_CACHE = 128 * 1024  # what a core can expect to keep in its second-level cache


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str

    @functools.cached_property
    def lanes(self) -> int:
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx" in features else 4

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 or self.triple.startswith(("aarch64", "arm64")) else 16

    def vectors(self, count: int) -> int:
        return -(-count // self.lanes)

    def panel(self, columns: int) -> int:
        """How many of `columns` one register tile spans: as many as pay, in panels of about equal width."""
        vectors = self.vectors(columns)
        panels = -(-vectors // (self.registers // 8))
        return -(-vectors // panels) * self.lanes


@functools.cache
def host() -> Processor:
    """This machine's processor, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    name, features = getattr(numba.config, "CPU_NAME", None), getattr(numba.config, "CPU_FEATURES", None)
    if features is None:
        features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)


def default_threads() -> int:
    """One for each core that affinity, a container's quota and OMP_NUM_THREADS allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed, psutil.cpu_count(logical=False)]
    if quota := _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        limits.append(math.ceil(quota[0] / quota[1]))
    if (asked := os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()).isdecimal():
        limits.append(int(asked))
    return min(filter(None, limits), default=1)


def available_memory() -> int:
    """In bytes."""
    return min([psutil.virtual_memory().available, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def _limits(*names: str) -> list[int]:
    """The numbers in these files of the container's control group; none if they set no limit."""
    try:
        numbers = [int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
