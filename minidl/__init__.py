"""minidl: declare layers, wire them by name, and train them on a CPU or a GPU."""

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
from minidl.layers import *
from minidl.solver import *
