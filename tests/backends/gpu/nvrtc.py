"""NVIDIA's compiler, the one that CuPy uses, from its wheel. It needs no device."""

import ctypes
import functools
import re
import sys
from importlib import metadata
from typing import NamedTuple

import pytest

from minidl.backends.gpu.device import OPTIONS


class Usage(NamedTuple):
    registers: int
    local_bytes: int  # spills, and arrays that did not fit in registers


@functools.cache
def is_installed():
    return sys.platform == "linux" and any(metadata.distributions(name="nvidia-cuda-nvrtc"))


@functools.cache
def _library():
    if not is_installed():
        pytest.skip("needs Linux and NVIDIA's compiler: pip install nvidia-cuda-nvrtc")
    paths = {path.name: path.locate() for path in metadata.files("nvidia-cuda-nvrtc")}
    ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc.so")))


def usage(source, architecture="sm_90"):
    """Compile as CuPy does, and give what each kernel uses."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"step.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    assert status == 0, log[:4000]
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    found = {
        name: Usage(int(used), int(stack) + int(spilt)) for name, stack, spilt, used in re.findall(pattern, log, re.S)
    }
    assert len(found) == source.count("__global__"), log[:4000]
    return found


@functools.cache
def assert_no_spills(source, architecture="sm_90"):
    spilling = {name: used for name, used in usage(source, architecture).items() if used.local_bytes}
    assert not spilling, spilling
