"""Rows from arrays and HDF5 files: read by index, checked, sampled and prefetched.

The way of a row, in the order in which to read:

    sources, column     what the user gave becomes a `Column` of rows for each top
    pipeline, dataset   rows are read, transformed, checked and encoded; `chunks` takes them all in order
    sampler, windows    which rows training takes, and reading them ahead
    batches, stream     making batches, and handing them out
    training, digests   whether it is still the same data

The other files each serve one kind of row (`ragged`, `patches`, `labels`, `precision`) or one kind of storage, behind
`parts.Part`. They can be left until they matter.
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
