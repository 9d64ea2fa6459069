"""Backends run the graph's primitives, and know nothing of layers."""

import os

from minidl.backends.base import Backend, Program
from minidl.backends.cpu import CPU
from minidl.backends.gpu import GPU
from minidl.backends.reference import Reference
from minidl.errors import ConfigError, did_you_mean

__all__ = ["CPU", "GPU", "Backend", "Program", "Reference"]

_BY_NAME: dict[str, type[Backend]] = {"cpu": CPU, "gpu": GPU, "reference": Reference}


def choose(backend: Backend | str | None) -> Backend:
    """The backend that a user named. None means the one in MINIDL_BACKEND, or else the CPU."""
    chosen = backend if isinstance(backend, Backend) else _named(backend)
    if isinstance(chosen, GPU):
        chosen.open()  # so that a missing GPU is reported before any data is read
    return chosen


def _named(backend: str | None) -> Backend:
    name = (os.environ.get("MINIDL_BACKEND") or "cpu") if backend is None else backend
    if not isinstance(name, str) or name not in _BY_NAME:
        where = "MINIDL_BACKEND" if backend is None else "backend"
        raise ConfigError(f"{where}={name!r} is not a backend. {did_you_mean(name, _BY_NAME)}")
    return _BY_NAME[name]()
