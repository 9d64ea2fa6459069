"""The CPU backend: vector kernels generated for this processor, run by a team of threads."""

import importlib.util
import os
import sys
from dataclasses import dataclass

from minidl import system
from minidl.arguments import Checked
from minidl.backends.base import Backend, Exchange, Program
from minidl.errors import BackendError, ConfigError, did_you_mean
from minidl.graph import Step

OPTIONAL_PASSES = ("fusion", "chains", "reuse", "winograd")
_MOST_THREADS = 1024


@dataclass(frozen=True)
class CPU(Backend, Checked):
    """`threads` defaults to the cores that this process may use. `without` names optional passes to switch off."""

    threads: int | None = None
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.threads is not None:
            self.require_whole("threads", most=_MOST_THREADS)
        for name in self.without:
            if name not in OPTIONAL_PASSES:
                raise ConfigError(f"CPU: there is no pass {name!r}. {did_you_mean(name, OPTIONAL_PASSES)}")

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        with system.compile_lock, system.enough_memory():
            _check_address_space()
            from minidl.backends.cpu.program import CPUProgram  # numba is slow to import

            return CPUProgram(step, rows, exchange, self.threads, frozenset(self.without))


def _check_address_space() -> None:
    """LLVM aborts the process when it cannot allocate, and OpenBLAS hangs, so ask first. Sizes are in MB."""
    needed = 64 + 192 * ("numba" not in sys.modules) + 64 * ("minidl.backends.cpu.team" not in sys.modules)
    if "scipy.linalg" not in sys.modules and importlib.util.find_spec("scipy"):  # numba loads its OpenBLAS
        asked = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
        needed += 64 + 40 * (int(asked) if asked.isdecimal() else min(os.cpu_count() or 1, 64))
    if (free := system.available_address_space() >> 20) < needed:
        raise BackendError(
            f"The cpu backend needs {needed} MB of address space to compile, and `ulimit -v` or `ulimit -d` leaves "
            f"{free} MB. Raise that limit. OPENBLAS_NUM_THREADS=1 frees about 40 MB for each core."
        )
