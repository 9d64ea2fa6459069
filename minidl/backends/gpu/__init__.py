"""The backend for NVIDIA GPUs: CUDA source printed from the graph, compiled and launched through CuPy."""

import math
from dataclasses import dataclass

from minidl.arguments import Checked
from minidl.backends.base import Backend, Exchange, Program
from minidl.backends.gpu.device import Device, import_cupy
from minidl.graph import Step


@dataclass(frozen=True)
class GPU(Backend, Checked):
    """The GPU with the number `device`. If it is busy or full, keep trying for `wait` seconds."""

    device: int = 0
    wait: float | None = None

    values_per_call = 2**22

    def __post_init__(self) -> None:
        self.require_whole("device", least=0)
        if self.wait not in (None, math.inf):
            self.require_number("wait", least=0)

    def open(self) -> Device:
        """The device, or a `BackendError` if CuPy, the driver or the device is missing."""
        return Device(import_cupy(), self.device, self.wait)

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        from minidl.backends.gpu.plan import Plan  # so that a program with no GPU starts sooner
        from minidl.backends.gpu.program import GPUProgram

        return GPUProgram(self.open(), Plan(step, rows, is_parallel=exchange is not None), exchange)
