"""All that touches CuPy: finding the device, memory, copies, compiling, and capturing graphs."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minidl.errors import BackendError

Result = TypeVar("Result")

# Only the matrix product fuses multiply and add. A value that two kernels compute then has the same bits in both,
# which the gradient of a maximum relies on.
OPTIONS = ("--std=c++17", "--fmad=false")
_NO_MEMORY, _NOT_INITIALIZED, _BUSY, _NO_DEVICE = 2, 3, 46, 100  # values of cudaError_t
_INSTALL = (
    'pip install "minidl[gpu]" '
    '(or "minidl[gpu-cuda12]" if nvidia-smi shows CUDA 12, or for a V100, a GTX 10xx or older)'
)
_IF_FORKED = 'A process cannot use CUDA if it was forked from one that did: use multiprocessing\'s "spawn".'
_OR_CPU = 'To run without a GPU, use backend="cpu".'


class Node(NamedTuple):
    """A kernel launch in a graph, with its arguments. It waits for the earlier nodes whose numbers are in `after`."""

    function: Any
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    addresses: Sequence[int]
    integers: Sequence[int]
    after: Collection[int]


class DeviceBusy(BackendError):
    """Others are using the device, so a later try may succeed."""


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BackendError(f"The gpu backend needs CuPy ({error}). Install it: {_INSTALL}. {_OR_CPU}") from error
    return cupy


class Device:
    def __init__(self, cupy: Any, number: int, wait: float | None) -> None:
        self._cupy, self._runtime, self.number, self._wait = cupy, cupy.cuda.runtime, number, wait
        try:
            count = self._runtime.getDeviceCount()
        except self._runtime.CUDARuntimeError as error:
            if error.status == _NOT_INITIALIZED:
                raise BackendError(f"CUDA cannot start ({error}). {_IF_FORKED}") from error
            if error.status != _NO_DEVICE:
                raise BackendError(
                    f"The NVIDIA driver is missing, or too old for this CuPy ({error}). Check that nvidia-smi runs, "
                    f"and install the CuPy that fits it: {_INSTALL}. {_OR_CPU}"
                ) from error
            count = 0
        if number >= count:
            choice = f"Choose a device from 0 to {count - 1}." if count else _OR_CPU
            raise BackendError(
                f"There is no GPU {number}: CUDA sees {count} here. Check nvidia-smi and CUDA_VISIBLE_DEVICES. {choice}"
            )
        capability = int(cupy.cuda.Device(number).compute_capability)  # 75 stands for 7.5
        if capability < 75 and self._runtime.runtimeGetVersion() >= 13000:
            raise BackendError(
                f"GPU {number} has compute capability {capability / 10}, and CUDA 13 compiles only for 7.5 and up. "
                "CUDA 12 works with the same driver: pip uninstall cupy-cuda13x, then "
                f'pip install "minidl[gpu-cuda12]". {_OR_CPU}'
            )

    @contextmanager
    def active(self) -> Iterator[None]:
        """Every method below runs inside this."""
        try:
            # Going back to device 0 afterwards would take memory there, and fail if it is someone else's.
            self._runtime.setDevice(self.number)
            yield
        except (self._runtime.CUDARuntimeError, self._cupy.cuda.driver.CUDADriverError) as error:
            if error.status in (_NO_MEMORY, _BUSY):
                raise DeviceBusy(f"GPU {self.number} is busy or full ({error}).") from error
            advice = _IF_FORKED if error.status == _NOT_INITIALIZED else "Check it with nvidia-smi."
            raise BackendError(f"GPU {self.number} failed ({error}). {advice} {_OR_CPU}") from error

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """Try again while the device is busy or full, for as long as the user allows."""
        deadline = time.monotonic() + (self._wait or 0)
        while True:
            try:
                with self.active():
                    return attempt()
            except DeviceBusy as error:
                if time.monotonic() >= deadline:
                    waited = f"It stayed so for {self._wait:g} s. " if self._wait else ""
                    raise BackendError(
                        f"{error}\n{waited}nvidia-smi shows who is using the device. To wait for it, use "
                        "backend=md.GPU(wait=seconds); to take another, md.GPU(device=number)."
                    ) from error
            time.sleep(min(1, max(0, deadline - time.monotonic())))

    def free_and_total_bytes(self) -> tuple[int, int]:
        return self._runtime.memGetInfo()

    def allocate(self, size: int) -> Any:
        """Device memory at `.ptr`. It bypasses CuPy's pool, so others get it back when the object dies."""
        return self._cupy.cuda.Memory(size)

    def pinned(self, size: int) -> np.ndarray:
        """Bytes on the host that the device can copy while it computes."""
        cuda = self._cupy.cuda
        return np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0), np.uint8, size)

    def stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def record_event(self, stream: Any) -> Any:
        """An event that other streams can wait for: all that is in `stream` so far."""
        return stream.record(self._cupy.cuda.Event(disable_timing=True))

    def zero(self, address: int, size: int, stream: Any) -> None:
        self._runtime.memsetAsync(address, 0, size, stream.ptr)

    def upload(self, address: int, array: np.ndarray, stream: Any) -> None:
        self._runtime.memcpyAsync(
            address, array.ctypes.data, array.nbytes, self._runtime.memcpyHostToDevice, stream.ptr
        )

    def download(self, array: np.ndarray, address: int, stream: Any) -> None:
        self._runtime.memcpyAsync(
            array.ctypes.data, address, array.nbytes, self._runtime.memcpyDeviceToHost, stream.ptr
        )

    def compile(self, source: str, names: Collection[str]) -> dict[str, Any]:
        """The kernels by name. CuPy keeps compiled code on disk."""
        module = self._cupy.RawModule(code=source, options=OPTIONS)
        try:
            module.compile()
        except (self._runtime.CUDARuntimeError, self._cupy.cuda.driver.CUDADriverError):
            raise
        except (self._cupy.cuda.compiler.CompileException, RuntimeError, OSError) as error:
            raise BackendError(f"CuPy could not compile for the GPU ({error}). It needs NVRTC: {_INSTALL}.") from error
        return {name: module.get_function(name) for name in names}

    def capture(self, nodes: Sequence[Node]) -> Any:
        """A graph with `.launch(stream)`, in which nodes that do not wait for each other can run side by side."""
        origin = self.stream()
        origin.begin_capture()
        start = self.record_event(origin)
        events: list[Any] = []
        tails: dict[int, Any] = {}  # streams, by their last node
        try:
            for number, node in enumerate(nodes):
                # A stream is only a way to draw edges. Going on from a node that it waits for anyway adds none.
                before = max((each for each in node.after if each in tails), default=-1)
                stream = tails.get(before) or self.stream()
                for event in [events[each] for each in node.after if each != before] if node.after else [start]:
                    stream.wait_event(event)
                arguments = (*map(np.uint64, node.addresses), *map(np.int32, node.integers))
                with stream:
                    node.function(node.grid, (node.threads,), arguments, shared_mem=node.shared_bytes)
                events.append(self.record_event(stream))
                tails[number] = tails.pop(before, stream)
            for tail in tails:
                origin.wait_event(events[tail])
        except BaseException:
            # The capture must end, or this thread could not use CUDA again. That fails too, and would hide the cause.
            with suppress(self._runtime.CUDARuntimeError):
                origin.end_capture()
            raise
        return origin.end_capture()
