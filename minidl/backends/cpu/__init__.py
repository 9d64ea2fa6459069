"""The CPU backend: vector kernels generated for this processor, run by a team of threads."""

import sys
from dataclasses import dataclass

from minidl import system
from minidl.arguments import Checked
from minidl.backends.base import Backend, Exchange, Program
from minidl.backends.cpu.tables import MOST_THREADS
from minidl.errors import BackendError, ConfigError, did_you_mean
from minidl.graph import Step

OPTIONAL_PASSES = ("fusion", "chains", "reuse", "recompute", "winograd")


@dataclass(frozen=True)
class CPU(Backend, Checked):
    """`threads` defaults to the cores that this process may use. `without` names optional passes to switch off."""

    threads: int | None = None
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.threads is not None:
            self.require_whole("threads", most=MOST_THREADS)
        for name in self.without:
            if name not in OPTIONAL_PASSES:
                raise ConfigError(f"CPU: there is no pass {name!r}. {did_you_mean(name, OPTIONAL_PASSES)}")

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        with system.compile_lock, system.enough_memory():
            _check_address_space()
            from minidl.backends.cpu.program import CPUProgram  # LLVM is slow to load

            return CPUProgram(step, rows, exchange, self.threads, frozenset(self.without))


def _check_address_space() -> None:
    """LLVM aborts the process when it cannot allocate, so ask first. Sizes are in MB."""
    needed = 64 + 192 * ("llvmlite.binding" not in sys.modules)
    if (free := system.available_address_space() >> 20) < needed:
        raise BackendError(
            f"The cpu backend needs {needed} MB of address space to compile, and `ulimit -v` or `ulimit -d` leaves "
            f"{free} MB. Raise that limit."
        )
