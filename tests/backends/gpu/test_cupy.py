"""The stand-in and `device.py` against the real CuPy package, which imports without a device."""

import inspect
import re
from operator import attrgetter
from types import SimpleNamespace

import pytest

import minidl as md
from minidl.backends.gpu import device
from tests.backends.gpu import stand_in

cupy = pytest.importorskip("cupy")
FAKE = stand_in.FakeCuPy()


def imitated(fake, path):
    """All that the stand-in has under `path`, by the path of each in CuPy."""
    if not isinstance(fake, SimpleNamespace):
        return {path: fake}
    return {key: each for name in vars(fake) for key, each in imitated(getattr(fake, name), f"{path}.{name}").items()}


def methods(fake, path, own=()):
    names = [name for name in vars(fake) if not name.startswith("_") and name not in own]
    return {f"{path}.{name}": getattr(fake, name) for name in names}


IMITATED = {
    **imitated(FAKE.cuda, "cuda"),
    **methods(stand_in.Stream, "cuda.Stream", own=["add"]),
    **methods(stand_in.Graph, "cuda.Graph"),
    **methods(stand_in.Module, "RawModule"),
    "RawModule": FAKE.RawModule,
}


def parameters(real):
    """Whether each is required, by name. Cython gives a signature only in the first line of the docstring."""
    try:
        return {name: each.default is each.empty for name, each in inspect.signature(real).parameters.items()}
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)( ->.*)?\n", real.__doc__ + "\n")[1].split(", ")
        return {each.partition("=")[0].split()[-1]: "=" not in each for each in listed if each not in ("", "*")}


@pytest.mark.parametrize("path", IMITATED)
def test_each_call_that_the_stand_in_takes_fits_cupy(path):
    fake, real = IMITATED[path], attrgetter(path)(cupy)
    if not callable(fake):
        assert fake == real
    elif isinstance(fake, type) and issubclass(fake, Exception):
        assert issubclass(real, fake.__base__)
    else:
        ours, theirs = inspect.signature(fake).parameters, parameters(real)
        positional = [name for name, each in ours.items() if each.kind != each.KEYWORD_ONLY]
        assert positional == list(theirs)[: len(positional)]
        assert ours.keys() <= theirs.keys()
        assert all(ours[name].default is ours[name].empty for name, is_required in theirs.items() if is_required)


def test_the_rest_of_what_a_launch_needs():
    assert list(parameters(cupy.RawKernel.__call__))[1:4] == list(inspect.signature(FAKE._launch).parameters)[1:4]
    assert "shared_mem (int)" in cupy.RawKernel.__call__.__doc__
    for path in "Memory.ptr", "Stream.null.ptr", "Stream.__enter__", "Device.compute_capability":
        attrgetter(path)(cupy.cuda)


def test_the_numbers_of_errors():
    numbers = device._NO_MEMORY, device._NOT_INITIALIZED, device._BUSY, device._NO_DEVICE
    errors = [cupy.cuda.runtime.CUDARuntimeError(number) for number in numbers]
    names = "MemoryAllocation", "InitializationError", "DevicesUnavailable", "NoDevice"
    assert [str(error).partition(":")[0] for error in errors] == [f"cudaError{name}" for name in names]
    assert tuple(error.status for error in errors) == numbers


def test_a_device_that_is_not_there():
    with pytest.raises(md.BackendError, match=r"driver is missing|no GPU 99"):
        md.GPU(device=99).open()
