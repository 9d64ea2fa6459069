"""Which backends can run on this machine."""

from typing import Any

from minidl.backends import GPU
from minidl.errors import BackendError
from minidl.system import default_threads


def devices() -> dict[str, dict[str, Any]]:
    """For each backend, whether it is `available`, and a `detail`: what it runs on, or why it cannot."""
    found = {}
    for name, describe in (("cpu", _cpu), ("gpu", _gpu), ("reference", lambda: "NumPy in float64, for checks")):
        try:
            found[name] = {"available": True, "detail": describe()}
        except (BackendError, ImportError) as error:
            found[name] = {"available": False, "detail": " ".join(str(error).split())}
    return found


def _cpu() -> str:
    import llvmlite

    from minidl.backends.cpu.processor import host

    return (
        f"{host().name}, {32 * host().lanes}-bit vectors, {default_threads()} threads, llvmlite {llvmlite.__version__}"
    )


def _gpu() -> str:
    GPU().open()
    import cupy

    cards = map(cupy.cuda.runtime.getDeviceProperties, range(cupy.cuda.runtime.getDeviceCount()))
    return "; ".join(
        f"{k}: {each['name'].decode()}, {each['totalGlobalMem'] / 1e9:.0f} GB" for k, each in enumerate(cards)
    )
