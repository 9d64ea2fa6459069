"""Rows from arrays and HDF5 files: read by index, checked, sampled and prefetched.

The way of a row, in the order in which to read:

    sources, reading, selection     what the user gave becomes a `Column` of rows for each top
    pipeline                        rows are read, transformed, checked and encoded
    dataset, chunks                 other ways to read the same rows, and passes over all of them
    sampler, windows                which rows training takes, and reading them ahead
    batches, stream, threads        making batches, and handing them out
    training                        one run's data, and whether it is still the same

The pipeline's steps are in `transform`, `checks`, `labels` and `ragged`. The subpackages can be left unread: `storage`
is all that lies behind a `Column`, `tables` reads named columns and cells, and `extras` has one file for each feature
that only some runs need.
"""

from minidl.data.chunks import Chunk
from minidl.data.dataset import Dataset
from minidl.data.extras.format_1 import began_in_format_1
from minidl.data.labels import IGNORED, Labels
from minidl.data.reading import Reading
from minidl.data.sources import as_dataset, from_arrays, from_hdf5
from minidl.data.stream import Stream
from minidl.data.training import TrainingData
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
