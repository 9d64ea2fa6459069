"""The processor that kernels are built for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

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
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)
