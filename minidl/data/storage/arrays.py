"""Whatever users hold rows in (arrays, lists, DataFrames, open datasets) as a part."""

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from minidl.data.storage.hdf5 import DatasetPart, still_open
from minidl.data.storage.hdf5_rows import holds_rows
from minidl.data.storage.parts import TEXT, ListPart, Part, array_part, is_missing, unmasked
from minidl.data.tables.names import Names, as_names, places
from minidl.errors import ConfigError, DataError
from minidl.text import brief, shortened, shown


def as_part(name: str, array: Any, wanted: Names | None) -> Part:
    """An array is not copied. Of a table, only the `wanted` columns are: the others may hold anything."""
    refuse_generator(array)
    if isinstance(array, h5py.Dataset) or holds_rows(array):
        return DatasetPart(f"{shown(still_open(name, array).file.filename)}, dataset {array.name!r}", array)
    if hasattr(array, "toarray"):
        raise DataError(f"{name} is a sparse matrix. Give a dense array: matrix.toarray().")
    if (is_netcdf := hasattr(array, "set_auto_scale")) and array.ndim == 1:
        array = array[:]  # to see whether labels are whole
    if hasattr(array, "coords") and array.ndim == 2 and array[array.dims[1]].dtype.kind in "OU":
        array = array.to_pandas()  # xarray, with named columns
    if wanted and hasattr(array, "iloc") and array.ndim == 2:
        from minidl.data.tables import encoding  # only a DataFrame needs it

        array = encoding.encode(array, wanted, name) if encoding.needs_encoding(array, wanted) else array
    names = None
    if hasattr(array, "columns") and hasattr(array, "shape"):  # pandas, Polars or Arrow
        labels = array.column_names if hasattr(array, "num_columns") else array.columns
        names = as_names(labels)
        if picked := places(names, wanted, name):
            array = array.iloc[:, picked] if hasattr(array, "iloc") else array.select([labels[at] for at in picked])
            names = wanted
    try:
        part = _rows_part(name, array)
    except DataError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{name} is not an array of numbers, or a list of such: {shortened(str(error), 300)}") from None
    part.names = names
    if is_netcdf and array.ndim > 1:  # netCDF4's slices are scaled and masked
        part.dtype = np.result_type(array[:1].dtype, np.float32)
    return part


def _rows_part(name: str, given: Any) -> Part:
    try:
        return array_part(name, _sliceable(given))
    except ValueError:  # NumPy's sign of rows that differ
        if not isinstance(given, list | tuple) and np.ndim(given) != 1:
            raise
    rows = given if isinstance(given, list | tuple) else np.asarray(given)
    if len(headers := {tuple(row.columns) for row in rows if hasattr(row, "iloc") and row.ndim == 2}) > 1:
        raise DataError(f"{name} holds tables with different columns, or in different orders: {brief(list(headers))}.")
    part = ListPart(name, [unmasked(_sliceable(row)) for row in rows])
    part.origin = id(given)
    return part


def refuse_generator(x: Any) -> None:
    if (isinstance(x, Iterable) or callable(x)) and not (hasattr(x, "__getitem__") or hasattr(x, "__array__")):
        raise ConfigError(
            f"The data is a {type(x).__name__}, which can be neither resumed nor read by row. Give arrays or HDF5 "
            "files. To make or vary rows during training, give the data layer a transform=f(batch, rng)."
        )


def _sliceable(given: Any) -> Any:
    """With NaN for each missing number, whatever stood for it."""
    has_slices = isinstance(getattr(given, "dtype", None), np.dtype) and hasattr(given, "shape")
    if has_slices and not hasattr(given, "to_numpy") and given.dtype != TEXT:  # pandas may slice by its index
        return unmasked(given) if np.ma.is_masked(given) else given
    array = unmasked(given)
    if isinstance(given, list | tuple) and (array.dtype.kind in "SU" or _may_be_rounded(array)):
        array = np.array(given, TEXT)  # NumPy would turn NaN among text into "nan"
    if array.dtype != TEXT or any(isinstance(each, str | bytes) for each in array.flat):
        return array
    values = [np.nan if is_missing(each) else each for each in array.flat]
    if values and all(isinstance(each, int | np.integer) for each in values):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max:
                return np.array(values, dtype).reshape(array.shape)
    return np.array(values, np.float64).reshape(array.shape)


def _may_be_rounded(array: np.ndarray) -> bool:
    """NumPy puts a list of integers in float64 if some fit int64 and some only uint64."""
    return array.dtype == np.float64 and bool((array >= 2**63).any())
