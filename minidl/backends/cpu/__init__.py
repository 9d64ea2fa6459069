"""The CPU backend: vector kernels generated for this processor, run by a team of threads."""

from dataclasses import dataclass
from numbers import Integral

from minidl.backends.base import Backend, Exchange, Program
from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Step

OPTIONAL_PASSES = ("fusion", "chains", "reuse", "winograd")
_MOST_THREADS = 1024


@dataclass(frozen=True)
class CPU(Backend):
    """`threads` defaults to the cores that this process may use. `without` names optional passes to switch off."""

    threads: int | None = None
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.threads is not None and not (isinstance(self.threads, Integral) and 1 <= self.threads <= _MOST_THREADS):
            raise ConfigError(f"CPU: threads={self.threads!r} must be a whole number from 1 to {_MOST_THREADS}.")
        for name in self.without:
            if name not in OPTIONAL_PASSES:
                raise ConfigError(f"CPU: there is no pass {name!r}. {did_you_mean(name, OPTIONAL_PASSES)}")

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        from minidl.backends.cpu.program import CPUProgram  # numba is slow to import

        return CPUProgram(step, rows, exchange, self.threads, frozenset(self.without))
