"""Work on whole files: packing data into HDF5, describing what a file holds, and writing predictions."""

from minidl.files.inspecting import inspect
from minidl.files.packing import pack
from minidl.files.predicting import write_predictions

__all__ = ["inspect", "pack", "write_predictions"]
