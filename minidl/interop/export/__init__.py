"""Files for other programs: the predicting graph as ONNX, and the parameters as `.npz` or `.mat`."""

from collections.abc import Callable
from pathlib import Path

from minidl.errors import ConfigError
from minidl.interop.export.onnx_model import free_size, onnx_bytes
from minidl.interop.export.weights import mat_bytes, npz_bytes

__all__ = ["FORMATS", "encoder", "free_size"]

Encoder = Callable[..., bytes]
"""A file's content, given the arguments of `onnx_bytes` with the parameters after the first two."""

FORMATS: dict[str, Encoder] = {
    ".onnx": lambda step, inputs, _, *others: onnx_bytes(step, inputs, *others),
    ".npz": lambda step, inputs, parameters, *_: npz_bytes(parameters),
    ".mat": lambda step, inputs, parameters, *_: mat_bytes(parameters),
}


def encoder(path: Path) -> Encoder:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(
            f"cannot export to {path}: its name must end in {', '.join(FORMATS)}. "
            "For a file that md.load reads, use net.save."
        )
    return FORMATS[path.suffix.lower()]
