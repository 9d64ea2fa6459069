"""From what a user hands over (arrays, paths, a data layer) to a dataset."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.data.column import Column
from minidl.data.dataset import Dataset
from minidl.data.files import find_files, source_name
from minidl.data.hdf5 import OpenDatasetPart, open_parts
from minidl.data.parts import ArrayPart, Part
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.text import shown


@dataclass(frozen=True)
class Reading:
    """How a data layer reads HDF5 files. A model file can keep `datasets` and `matlab`: neither names a file.

    `split` has the files of which the layer uses only some rows.
    """

    datasets: Mapping[str, str] = field(default_factory=dict)
    matlab: bool = False
    split: tuple[Path, ...] = ()


def from_arrays(arrays: Mapping[str, Any], name: str = "the arrays", **options: Any) -> Dataset:
    """A dataset over one array for each top, none of them copied. `options` are those of `Dataset`."""
    parts = {top: _array_part(f"{name}, array {top!r}", array) for top, array in arrays.items()}
    _line_up(list(parts.values()), fix="Transpose it, with .T, so that its rows come first.")
    return Dataset({top: Column([part]) for top, part in parts.items()}, name, **options)


def from_hdf5(
    source: Any, tops: Sequence[str], datasets: Mapping[str, str] | None = None, matlab: bool = False, **options: Any
) -> Dataset:
    """A dataset over an HDF5 file, a list file, a glob or a list of paths. Each file's header is checked now."""
    paths = {top: (datasets or {}).get(top, top) for top in tops}
    files = find_files(source)
    shards = [open_parts(file, paths, matlab) for file in files]
    for parts in shards:
        _line_up(list(parts.values()), "Leave out matlab=True." if matlab else "Give the data layer matlab=True.")
    columns = {top: Column([parts[top] for parts in shards]) for top in tops}
    dataset = Dataset(columns, source_name(source), **options)
    split = () if options.get("rows") is None else tuple(file.resolve() for file in files)
    dataset.reading = Reading(paths, matlab, split)
    return dataset


def as_dataset(x: Any, tops: Sequence[str], readings: Sequence[Reading] = (), scoring: bool = False) -> Dataset:
    """The `x` of `predict`, or with `scoring` the `data` of `evaluate`, as a dataset with just `tops`.

    `x` is an array-like, a dict or tuple of them, a data layer, or a source, which is read as `readings` (the
    `reading` of the net's own datasets) say. Without `scoring`, a bad row is always an error, and a list holds rows.
    Row shapes are left for the net to check.
    """
    if isinstance(x, Dataset) or callable(getattr(x, "dataset", None)):
        dataset = (x if isinstance(x, Dataset) else x.dataset(tops)).only(tops)
        return dataset if scoring else dataset.strict()
    if is_source(x):
        return _bare_source(x, tops, readings, scoring)
    if (isinstance(x, tuple) or (scoring and isinstance(x, list))) and len(x) == len(tops) > 1:
        x = dict(zip(tops, x, strict=True))
    if not isinstance(x, Mapping):
        refuse_generator(x)
        if len(tops) > 1:
            example = ", ".join(f"{top!r}: …" for top in tops)
            raise ConfigError(f"One array was given, but {len(tops)} are needed. Give a dict: {{{example}}}.")
        x = {tops[0]: x}
    for top in tops:
        if top not in x:
            raise DataError(f"The net needs {top!r}, which the given dict lacks. {did_you_mean(top, map(str, x))}")
    return from_arrays({top: x[top] for top in tops}, "the given data")


def is_source(x: Any) -> bool:
    paths = x if isinstance(x, list | tuple) and x else [x]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def refuse_generator(x: Any) -> None:
    if (isinstance(x, Iterable) or callable(x)) and not (hasattr(x, "__getitem__") or hasattr(x, "__array__")):
        raise ConfigError(
            f"The data is a {type(x).__name__}, which can be neither resumed nor read by row. Give arrays or HDF5 "
            "files. To make or vary rows during training, give the data layer a transform=f(batch, rng)."
        )


def _bare_source(source: Any, tops: Sequence[str], readings: Sequence[Reading], scoring: bool) -> Dataset:
    ask = "Give a data layer that says what to read, such as md.HDF5Data(source=…, batch_size=100, {})."
    paths = {top: sorted({each.datasets[top] for each in readings if top in each.datasets}) or [top] for top in tops}
    for top, choices in paths.items():
        if len(choices) > 1:
            raise ConfigError(f"The net's data layers read {top!r} from {choices}. {ask.format('datasets=…')}")
    matlab = {each.matlab for each in readings if each.datasets.keys() & set(tops) or not each.datasets}
    if len(matlab) > 1:
        raise ConfigError(f"Only some of the net's data layers have matlab=True. {ask.format('matlab=…')}")
    split = {file for each in readings for file in each.split} if scoring else set()
    for file in find_files(source) if split else ():
        if file.resolve() in split:
            raise ConfigError(
                f"The net's data layers split {shown(file)} by rows=, so scoring all of it would count training rows "
                f"as test rows. {ask.format('rows=…')}"
            )
    return from_hdf5(source, tops, {top: choices[0] for top, choices in paths.items()}, any(matlab))


def _array_part(name: str, array: Any) -> Part:
    refuse_generator(array)
    if isinstance(array, h5py.Dataset):
        return OpenDatasetPart(name, array)
    if hasattr(array, "toarray"):
        raise DataError(f"{name} is a sparse matrix. Give a dense array: matrix.toarray().")
    if np.ma.is_masked(array):
        array = array.astype(np.float32).filled(np.nan)  # or the values under the mask would pass for data
    sliceable = isinstance(getattr(array, "dtype", None), np.dtype) and hasattr(array, "shape")
    try:
        if not sliceable or hasattr(array, "to_numpy"):  # pandas may slice by its index, not by position
            array = np.asarray(array)
        if array.dtype == object and not any(isinstance(each, str | bytes) for each in np.asarray(array).flat):
            array = np.asarray(array, np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{name} is not an array of numbers with rows of one shape: {error}") from None
    return ArrayPart(name, array)


def _line_up(parts: list[Part], fix: str) -> None:
    """Check that the tops of one file have the same rows. Labels saved as (1, N) are turned."""
    first = parts[0]
    rows = first.shape[0]
    for part in parts[1:]:
        if part.shape == (1, rows) and rows != 1:
            part.reverse = not part.reverse
        if part.shape[0] != rows:
            message = f"{first.name} has the shape {first.shape} and {part.name} has {part.shape}"
            if len(first.shape) > 1 and first.shape[-1] in (part.shape[0], part.shape[-1]):
                raise DataError(f"{message}: the first looks transposed, with its rows on the last axis. {fix}")
            raise DataError(f"{message}, but both need the same number of rows on the first axis.")
