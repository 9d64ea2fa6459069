"""What kind of file a path names, for messages about a file that is not what was expected."""

import re
from pathlib import Path

import h5py

HDF5 = "an HDF5 file"
TABLE = "a table of text (CSV or the like)"
ZIP = "a zip archive, such as NumPy's .npz"
NPY = "a NumPy .npy file"
GZIP = "a file compressed with gzip"
ONNX = "an ONNX model"
SAFETENSORS = "a safetensors file"
MATLAB_5 = "a MATLAB file older than v7.3"
PARQUET = "a Parquet table"
OFFICE = "an Excel or other Office file"
PNG, JPEG, TIFF, WAV = "a PNG image", "a JPEG image", "a TIFF image", "a WAV sound"
NETCDF_3 = "a netCDF-3 file"
GIT_LFS = "a Git LFS pointer"

_BY_START = {
    rb"MATLAB 5": MATLAB_5,
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": "a PyTorch file",
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|xl/|docProps/)": OFFICE,
    rb"PK\x03\x04": ZIP,
    rb"\x93NUMPY": NPY,
    rb"\x1f\x8b": GZIP,
    rb"version https://git-lfs": GIT_LFS,
    rb"PAR1[\0\x15]": PARQUET,
    rb"CDF[\x01\x02\x05]": NETCDF_3,
    rb"\x0e\x03\x13\x01": "an HDF4 file",
    rb"\x89PNG": PNG,
    rb"\xff\xd8\xff": JPEG,
    rb"II[*+]\0|MM\0[*+]": TIFF,
    rb"GIF8[79]a": "a GIF image",
    rb"RIFF.{4}WAVE": WAV,
    rb"%PDF-": "a PDF document",
    rb"\xd0\xcf\x11\xe0": "an old Excel or other Office file",
    rb"SQLite format 3": "an SQLite database",
    rb"ARROW1\0": "an Arrow (Feather) table",
    rb'.{4}\0{4}\{"': SAFETENSORS,
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": ONNX,  # protobuf: the IR version, then the model's next field
}
_BY_SUFFIX = {".csv": TABLE, ".tsv": TABLE, ".mat": MATLAB_5, ".onnx": ONNX, ".caffemodel": "a file of Caffe's weights"}


def kind_of(path: Path) -> str | None:
    """A noun phrase such as "a PNG image", if the file's first bytes or else its suffix tell."""
    with path.open("rb") as file:
        start = file.read(128)
    known = next((kind for pattern, kind in _BY_START.items() if re.match(pattern, start, re.DOTALL)), None)
    return HDF5 if h5py.is_hdf5(path) else known or _BY_SUFFIX.get(path.suffix.lower())
