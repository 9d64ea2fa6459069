"""minidl: declare layers, wire them by name, and train them on a CPU or a GPU."""

import importlib as _importlib
import typing as _typing

from minidl.backends import *
from minidl.errors import (
    BackendError as BackendError,
    ConfigError as ConfigError,
    DataError as DataError,
    DivergenceError as DivergenceError,
    MinidlError as MinidlError,
    ShapeError as ShapeError,
    SnapshotError as SnapshotError,
    WiringError as WiringError,
)
from minidl.graph import ROWS as ROWS, Blob as Blob, ops as ops
from minidl.layers import *
from minidl.net import *
from minidl.solver import *

if _typing.TYPE_CHECKING:
    from minidl import datasets as datasets, models as models, testing as testing
    from minidl.files import *
    from minidl.fitting import *
    from minidl.interop.caffe import *
    from minidl.interop.imported.layer import ImportedModel as ImportedModel
    from minidl.interop.imported.onnx import from_onnx as from_onnx
    from minidl.interop.imported.pytorch import from_torch as from_torch, to_torch as to_torch
else:
    # The same names, each loaded when it is first used, since most programs need none of them.
    _SUBMODULES = "datasets", "files", "interop", "models", "testing"
    _MODULE_OF = {
        **dict.fromkeys(["inspect", "pack", "write_predictions"], "files"),
        **dict.fromkeys(["CaffeSolver", "from_caffe", "read_caffe_solver"], "interop.caffe"),
        "hold_out": "fitting",
        "ImportedModel": "interop.imported.layer",
        "from_onnx": "interop.imported.onnx",
        **dict.fromkeys(["from_torch", "to_torch"], "interop.imported.pytorch"),
    }
    __all__ = sorted({*_SUBMODULES, *_MODULE_OF, *(name for name in globals() if not name.startswith("_"))})

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})

    def __getattr__(name: str) -> object:
        if name in (*_SUBMODULES, "sklearn"):  # which needs an extra, and so is not in `__all__`
            return _importlib.import_module(f"minidl.{name}")
        if name in _MODULE_OF:
            return getattr(_importlib.import_module(f"minidl.{_MODULE_OF[name]}"), name)
        from minidl.other_names import missing_name  # answers a name from Mocha or Caffe, or a mistyped one

        raise missing_name(name, __all__)
