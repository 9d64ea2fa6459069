"""The gpu backend with no GPU: `StandIn()` runs the product's own code on an imitation of the CuPy that it calls.

g++ builds the CUDA source. Memory starts as NaN and has guards. A stream does nothing until it is waited for, and a
graph runs in any order that its edges allow, so a missing wait gives a wrong result.
"""

import atexit
import ctypes
import functools
import graphlib
import hashlib
import itertools
import mmap
import operator
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from minidl.backends.gpu import GPU
from minidl.backends.gpu.device import Device
from tests.backends.gpu import nvrtc

HERE = Path(__file__).parent
DEVICE = os.environ.get("MINIDL_TEST_GPU")
GUARD = 4096
FILLED_UP_TO = 2**28  # a larger buffer stays untouched, and so takes no memory

_one_at_a_time, _serial = threading.RLock(), itertools.count()


@functools.cache
def _scratch():
    folder = tempfile.mkdtemp(prefix="minidl-stand-in-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(source, *options, mode=ctypes.RTLD_LOCAL):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++, to run CUDA source on the CPU")
    library = _scratch() / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", *options, "-o", library, "-xc++", "-"]
    built = subprocess.run(command, input=source, text=True, capture_output=True)
    assert built.returncode == 0, built.stderr[:4000]
    return ctypes.CDLL(library, mode)


@functools.cache
def _runner():
    run_grid = _build((HERE / "stand_in.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL).run_grid
    run_grid.restype = ctypes.c_char_p
    return run_grid


@functools.cache
def _kernels(source):
    _runner()
    entries = "".join(f"ENTRY({name})\n" for name in re.findall(r"__launch_bounds__\(.*?\) (\w+)", source))
    options = ["-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions", "-fvisibility-inlines-hidden"]
    return _build((HERE / "stand_in.h").read_text() + source + entries, *options)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class CUDADriverError(RuntimeError):
    pass


class CompileException(Exception):
    pass


class Memory:
    def __init__(self, size):
        self.size = size
        self.bytes = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD, mmap.MAP_PRIVATE | 0x4000), np.uint8)  # NORESERVE
        if size <= FILLED_UP_TO:
            self.bytes[:] = 0xFF
        # Each buffer's guards are a NaN of their own, since a value read from one guard keeps its bits.
        self.guard = np.full(GUARD // 4, 0x7FC00001 + next(_serial) % 2**21, np.uint32).tobytes()
        self.bytes[:GUARD] = self.bytes[-GUARD:] = np.frombuffer(self.guard, np.uint8)
        self.ptr = self.bytes.ctypes.data + GUARD

    def check(self):
        assert self.bytes[:GUARD].tobytes() == self.bytes[-GUARD:].tobytes() == self.guard, "wrote outside a buffer"


@dataclass(eq=False)
class Task:
    work: object
    after: list


def _drain(tasks):
    pending = list(tasks)
    while pending:
        task = pending[-1]
        if task.after:
            pending.append(task.after.pop())
        elif (work := pending.pop().work) is not None:
            task.work = None
            work()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.tips, self.capture = [], None


class Graph:
    def __init__(self, tasks, shuffler):
        self.tasks, self.shuffler = tasks, shuffler

    def launch(self, stream=None):
        stream.add(self._run)

    def _run(self):
        sorter, ready = graphlib.TopologicalSorter({task: task.after for task in self.tasks}), []
        sorter.prepare()
        while ready := ready + list(sorter.get_ready()):
            task = ready.pop(-1 if self.shuffler.random() < 0.7 else self.shuffler.randrange(len(ready)))
            task.work()
            sorter.done(task)


class Stream:
    def __init__(self, cupy, null=False, non_blocking=False):
        self.cupy, self.tips, self.capture = cupy, [], None
        self.ptr = self  # all that the backend does with it is to hand it back

    def __enter__(self):
        self.cupy.current.stream = self

    def __exit__(self, *error):
        self.cupy.current.stream = None

    def add(self, work):
        self.tips = [Task(work, self.tips)]
        if self.capture is not None:
            self.capture += self.tips

    def record(self, event=None):
        event.tips, event.capture = self.tips, self.capture
        return event

    def wait_event(self, event):
        assert self.capture is None or self.capture is event.capture, "waited for work outside the capture"
        self.tips, self.capture = self.tips + event.tips, event.capture

    def synchronize(self):
        assert self.capture is None, "waited on the host during a capture"
        with _one_at_a_time:
            self.cupy.waits += 1
            _drain(self.tips)
            for memory in list(self.cupy.allocated):
                memory.check()

    def begin_capture(self, mode=None):
        self.capture, self.tips = [], []

    def end_capture(self):
        tasks, self.capture = self.capture, None
        assert {*self.tips, *(earlier for task in tasks for earlier in task.after)} == set(tasks), "unjoined work"
        self.cupy.graphs.append(Graph(tasks, self.cupy.shuffler))
        return self.cupy.graphs[-1]


class Module:
    def __init__(self, cupy, library):
        self.cupy, self.library = cupy, library

    def compile(self):
        pass

    def get_function(self, name):
        return functools.partial(self.cupy._launch, self.library[f"enter_{name}"])


class FakeCuPy:
    """`edit` changes the source before it is built. With `last_blocks`, only so many of each grid run."""

    def __init__(self, total_bytes=2**36, edit=lambda source: source, last_blocks=2**32):
        self.total_bytes, self.edit, self.last_blocks = total_bytes, edit, last_blocks
        self.allocated, self.sources, self.graphs, self.waits = weakref.WeakSet(), [], [], 0
        self.current, self.shuffler = threading.local(), random.Random(0)
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=lambda: 1,
            runtimeGetVersion=lambda: 13000,
            setDevice=lambda device: None,
            memGetInfo=lambda: (self.total_bytes - self.used_bytes(), self.total_bytes),
            memsetAsync=lambda ptr, value, size, stream: stream.add(lambda: ctypes.memset(ptr, value, size)),
            memcpyAsync=self._copy,
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(CUDADriverError=CUDADriverError),
            compiler=SimpleNamespace(CompileException=CompileException),
            Device=lambda device: SimpleNamespace(compute_capability="90"),
            Memory=self._allocate,
            PinnedMemory=lambda size: np.full(size, 0xFF, np.uint8),
            PinnedMemoryPointer=lambda mem, offset: mem[offset:],
            Stream=functools.partial(Stream, self),
            Event=Event,
        )

    def used_bytes(self):
        with _one_at_a_time:
            return sum(memory.size for memory in self.allocated)

    def _allocate(self, size):
        if self.used_bytes() + size > self.total_bytes:
            raise CUDARuntimeError(2)
        with _one_at_a_time:
            self.allocated.add(memory := Memory(size))
        return memory

    def _copy(self, dst, src, size, kind, stream):
        address = dst if kind == self.cuda.runtime.memcpyHostToDevice else src
        with _one_at_a_time:
            assert any(0 <= address - each.ptr <= each.size - size for each in self.allocated), "not device memory"
        stream.add(lambda: ctypes.memmove(dst, src, size))

    def RawModule(self, *, code, options):
        self.sources.append(code)
        with _one_at_a_time:
            return Module(self, _kernels(self.edit(code)))

    def _launch(self, entry, grid, block, args, *, shared_mem=0):
        assert grid[0] < 2**31 and grid[1] < 2**16 and block[0] <= 1024 and shared_mem <= 48 * 1024
        assert [type(each) for each in args] == [np.uint64] * (len(args) - 2) + [np.int32] * 2
        values = [np.array(each) for each in args]

        def run():
            addresses = (ctypes.c_void_p * len(values))(*(each.ctypes.data for each in values))
            first = max(0, grid[0] - self.last_blocks)
            fault = _runner()(entry, addresses, *map(operator.index, (first, *grid, *block, shared_mem)))
            assert fault is None, fault

        assert self.current.stream.capture is not None, "launched outside the capture"
        self.current.stream.add(run)


@dataclass(frozen=True)
class StandIn(GPU):
    cupy: FakeCuPy = field(default_factory=FakeCuPy, repr=False, compare=False)

    def open(self):
        return Device(self.cupy, self.device, self.wait)


def gpu_under_test(with_nvrtc=True):
    """The device whose number is in MINIDL_TEST_GPU, or else the stand-in, with NVRTC's check if that is there.

    That check takes most of the time, so tests that bring no new kind of kernel go without it.
    """
    if DEVICE:
        return GPU(int(DEVICE))

    def compiled(source):
        nvrtc.assert_no_spills(source)
        return source

    return StandIn(cupy=FakeCuPy(edit=compiled)) if with_nvrtc and nvrtc.is_installed() else StandIn()
