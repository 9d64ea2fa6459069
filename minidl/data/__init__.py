"""Rows from arrays and HDF5 files: read by index, checked, sampled and prefetched."""

from minidl.data.dataset import Chunk, Dataset
from minidl.data.labels import IGNORED, Labels
from minidl.data.sources import Reading, as_dataset, from_arrays, from_hdf5
from minidl.data.stream import Stream
from minidl.data.transform import Transform

__all__ = [
    "IGNORED",
    "Chunk",
    "Dataset",
    "Labels",
    "Reading",
    "Stream",
    "Transform",
    "as_dataset",
    "from_arrays",
    "from_hdf5",
]
