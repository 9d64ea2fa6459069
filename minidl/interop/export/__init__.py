"""Files for other programs: the predicting graph as ONNX, and the parameters as `.npz` or `.mat`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minidl.errors import ConfigError
from minidl.graph import Step
from minidl.interop.export.onnx_model import onnx_bytes
from minidl.interop.export.weights import mat_bytes, npz_bytes

__all__ = ["FORMATS", "encoder"]

Encoder = Callable[[Step, Iterable[str], Mapping[str, np.ndarray], Any], bytes]
"""A file's content, given the step that predicts, the order of its inputs, the parameters and the classes."""

FORMATS: dict[str, Encoder] = {
    ".onnx": onnx_bytes,
    ".npz": lambda step, inputs, parameters, classes: npz_bytes(parameters),
    ".mat": lambda step, inputs, parameters, classes: mat_bytes(parameters),
}


def encoder(path: Path) -> Encoder:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(
            f"cannot export to {path}: its name must end in {', '.join(FORMATS)}. "
            "For a file that md.load reads, use net.save."
        )
    return FORMATS[path.suffix.lower()]
