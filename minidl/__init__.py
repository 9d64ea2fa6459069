"""minidl: declare layers, wire them by name, and train them on a CPU or a GPU."""

from minidl import datasets as datasets, models as models, testing as testing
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
from minidl.files import *
from minidl.graph import ROWS as ROWS, Blob as Blob, ops as ops
from minidl.interop.caffe import *
from minidl.interop.imported.layer import ImportedModel as ImportedModel
from minidl.interop.imported.onnx import from_onnx as from_onnx
from minidl.interop.imported.pytorch import from_torch as from_torch, to_torch as to_torch
from minidl.layers import *
from minidl.net import *
from minidl.solver import *


def __getattr__(name: str) -> object:
    """Answer a name from Mocha or Caffe, or a mistyped one, with ours."""
    from minidl.other_names import missing_name

    raise missing_name(name, globals())
