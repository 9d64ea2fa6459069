"""Rows from arrays and HDF5 files: read by index, checked, sampled and prefetched."""

from minidl.data.chunks import Chunk
from minidl.data.dataset import Dataset
from minidl.data.labels import IGNORED, Labels
from minidl.data.reading import Reading
from minidl.data.sources import as_dataset, from_arrays, from_hdf5
from minidl.data.stream import Stream
from minidl.data.training import TrainingData, began_in_format_1
from minidl.data.transform import Transform

__all__ = [
    "IGNORED",
    "Chunk",
    "Dataset",
    "Labels",
    "Reading",
    "Stream",
    "TrainingData",
    "Transform",
    "as_dataset",
    "began_in_format_1",
    "from_arrays",
    "from_hdf5",
]
