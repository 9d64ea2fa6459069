"""Work on whole files: packing data into HDF5, describing what a file holds, and writing predictions."""

from minidl.tools.inspecting import inspect
from minidl.tools.packing import pack
from minidl.tools.predicting import write_predictions

__all__ = ["inspect", "pack", "write_predictions"]
