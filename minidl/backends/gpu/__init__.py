"""The backend for NVIDIA GPUs: CUDA source printed from the graph, compiled and launched through CuPy."""

from dataclasses import dataclass
from numbers import Integral, Real

from minidl.backends.base import Backend, Exchange, Program
from minidl.backends.gpu.device import Device, import_cupy
from minidl.backends.gpu.plan import Plan
from minidl.backends.gpu.program import GPUProgram
from minidl.errors import ConfigError
from minidl.graph import Step


@dataclass(frozen=True)
class GPU(Backend):
    """The GPU with the number `device`. If it is busy or full, keep trying for `wait` seconds."""

    device: int = 0
    wait: float | None = None

    values_per_call = 2**22

    def __post_init__(self) -> None:
        if not isinstance(self.device, Integral) or self.device < 0:
            raise ConfigError(f"GPU: device={self.device!r} must be a whole number from 0, such as md.GPU(device=0).")
        if self.wait is not None and (
            isinstance(self.wait, bool) or not (isinstance(self.wait, Real) and self.wait >= 0)
        ):
            raise ConfigError(f"GPU: wait={self.wait!r} must be None or a number of seconds, such as md.GPU(wait=600).")

    def open(self) -> Device:
        """The device, or a `BackendError` if CuPy, the driver or the device is missing."""
        return Device(import_cupy(), int(self.device), self.wait)

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        return GPUProgram(self.open(), Plan(step, rows, is_shared=exchange is not None), exchange)
