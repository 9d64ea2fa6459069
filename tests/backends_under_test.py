"""The backends that every layer and net is tested on."""

import pytest

import minidl as md

BACKENDS = [pytest.param(md.Reference(), id="reference")]
if hasattr(md, "CPU"):
    BACKENDS.append(pytest.param(md.CPU(), id="cpu"))

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
