import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import minidl as md
from minidl.backends import choose
from minidl.backends.gpu import device
from minidl.graph import Origin, Step, made_by, ops
from tests.backends.gpu.stand_in import CompileException, CUDARuntimeError, FakeCuPy, StandIn, Stream
from tests.backends.graphs import feed


def raising(error):
    def call(*arguments, **keywords):
        raise error

    return call


def step():
    with made_by(Origin("wide")):
        return Step({"y": ops.exp(feed("x", 1000))})


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in sleep, and then calls `clock.tick`."""

    class Clock:
        now = 0

        def tick(self):
            pass

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            self.tick()

    monkeypatch.setattr(device, "time", Clock())
    return device.time


def test_importing_minidl_does_not_import_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit('imported')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import minidl; minidl.GPU()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("backend", ["gpu", md.GPU()])
def test_no_cupy(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(md.BackendError, match=r"needs CuPy.*pip install \"minidl\[gpu\]\".*backend=\"cpu\""):
        choose(backend)


@pytest.mark.parametrize(("status", "words"), [(35, "driver is missing, or too old"), (100, "no GPU 0: CUDA sees 0")])
def test_no_driver_or_no_device(status, words):
    backend = StandIn()
    backend.cupy.cuda.runtime.getDeviceCount = raising(CUDARuntimeError(status))
    with pytest.raises(md.BackendError, match=f"{words}.*nvidia-smi"):
        choose(backend)


@pytest.mark.parametrize(
    ("capability", "cuda", "works"),
    [("70", 13000, False), ("61", 13020, False), ("75", 13000, True), ("70", 12090, True)],
)
def test_a_card_that_cuda_13_has_dropped(capability, cuda, works):
    backend = StandIn()
    backend.cupy.cuda.Device = lambda device: SimpleNamespace(compute_capability=capability)
    backend.cupy.cuda.runtime.runtimeGetVersion = lambda: cuda
    with nullcontext() if works else pytest.raises(md.BackendError, match=r"uninstall cupy-cuda13x.*\[gpu-cuda12\]"):
        choose(backend)


@pytest.mark.parametrize(("status", "words"), [(701, r"failed \(CUDA error 701\)"), (3, "forked.*spawn")])
def test_a_launch_that_invalidates_the_capture_is_the_error_shown(status, words, monkeypatch):
    program, ended = StandIn().compile(step(), 1), []
    program._functions = dict.fromkeys(program._functions, raising(CUDARuntimeError(status)))
    monkeypatch.setattr(Stream, "end_capture", lambda stream: ended.append(1) or raising(CUDARuntimeError(901))())
    with pytest.raises(md.BackendError, match=words):
        program.run({"x": np.zeros((1, 1, 1000))}, 1, 1)
    assert ended


def test_no_such_device():
    with pytest.raises(md.BackendError, match=r"no GPU 3.*from 0 to 0"):
        choose(StandIn(device=3))


@pytest.mark.parametrize(
    "arguments", [{"device": -1}, {"device": "cuda:0"}, {"wait": -1}, {"wait": True}, {"wait": "1h"}]
)
def test_arguments_that_cannot_be_right(arguments):
    with pytest.raises(md.ConfigError, match=f"{next(iter(arguments))}=.*must be"):
        md.GPU(**arguments)


def test_no_compiler():
    backend = StandIn()
    backend.cupy.RawModule = lambda **_: type("Module", (), {"compile": raising(CompileException("libnvrtc"))})
    with pytest.raises(md.BackendError, match=r"libnvrtc.*pip install"):
        backend.compile(step(), 1)


def test_a_net_that_can_never_fit_is_refused_at_once(clock):
    with pytest.raises(md.BackendError, match=r"(?s)needs 16.00 GB of memory on GPU 0.*'wide'.*smaller batch_size"):
        StandIn(wait=100, cupy=FakeCuPy(total_bytes=10**9)).compile(step(), 10**6)
    assert clock.now == 0


@pytest.mark.parametrize(("wait", "waited"), [(None, 0), (2.5, 2.5)])
def test_a_device_that_stays_full(wait, waited, clock):
    backend = StandIn(wait=wait, cupy=FakeCuPy(total_bytes=10**6))
    others = backend.cupy.cuda.Memory(999_000)
    with pytest.raises(md.BackendError, match=r"(?s)is available.*md.GPU\(wait=seconds\)"):
        backend.compile(step(), 1)
    assert (clock.now, backend.cupy.used_bytes()) == (waited, others.size)


def test_waiting_ends_when_memory_comes_free(clock):
    backend = StandIn(wait=60, cupy=FakeCuPy(total_bytes=10**6))
    others = [backend.cupy.cuda.Memory(330_000) for _ in range(3)]
    clock.tick = others.pop
    backend.compile(step(), 1)
    assert clock.now == 1


def test_memory_taken_by_others_halfway_is_given_back_while_waiting(clock):
    backend, held = StandIn(wait=2, cupy=FakeCuPy(total_bytes=70_000)), []
    backend.cupy.cuda.runtime.memGetInfo = lambda: (10**9, 10**9)
    clock.tick = lambda: held.append(backend.cupy.used_bytes())
    with pytest.raises(md.BackendError, match="busy or full"):
        backend.compile(step(), 1)
    assert held == [0, 0]


def test_waiting_for_a_device_in_exclusive_use(clock):
    backend = StandIn(wait=60)
    runtime = backend.cupy.cuda.runtime
    works, runtime.memGetInfo = runtime.memGetInfo, raising(CUDARuntimeError(46))
    clock.tick = lambda: clock.now == 3 and setattr(runtime, "memGetInfo", works)
    backend.compile(step(), 1)
    assert clock.now == 3


def test_a_program_gives_its_memory_back():
    backend = StandIn()
    program = backend.compile(step(), 1)
    assert backend.cupy.used_bytes() > 0
    del program
    assert backend.cupy.used_bytes() == 0
