"""The backends that every layer and net is tested on."""

import pytest

import minidl as md
from tests.backends.gpu.stand_in import gpu_under_test

BACKENDS = [
    pytest.param(md.Reference(), id="reference"),
    pytest.param(md.CPU(), id="cpu"),
    pytest.param(gpu_under_test(with_nvrtc=False), id="gpu", marks=pytest.mark.slow),
]

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
