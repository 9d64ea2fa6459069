"""Tables and arrays into an HDF5 file that `HDF5Data` reads."""

import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Literal

import h5py
import numpy as np

from minidl.arguments import PathLike, as_path, checked, listed
from minidl.atomic import refuse_input, replacing
from minidl.data import from_hdf5, ragged
from minidl.data.checks import missing
from minidl.data.storage import kinds, packed
from minidl.data.storage.opening import opened as opened_hdf5
from minidl.data.tables.encoding import word_key
from minidl.data.tables.features import may_be_id
from minidl.errors import CallError, ConfigError, DataError, did_you_mean
from minidl.files import frames
from minidl.files.arrays import Array, arrays_in, column_blocks, opened
from minidl.files.converting import table_arrays
from minidl.files.folders import is_folder, pack_folder
from minidl.files.output import HDF5_SUFFIXES, Advance, bar, free_path, refuse_full_disk
from minidl.files.table import Inputs, Options, Table
from minidl.files.tables import open_table
from minidl.net import Net
from minidl.text import brief, shown


@checked
def pack(
    source: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    datasets: Mapping[str, str] | None = None,
    shape: Sequence[int] | None = None,
    resize: int | Sequence[int] | None = None,
    spacing: float | Sequence[float] | Literal["median"] | None = None,
    like: Net | PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    **table: Any,
) -> list[str]:
    """Write tables, arrays or folders as HDF5 for `HDF5Data`. Gives notes on what was inferred or left out.

    A folder of PNG, JPEG, TIFF, NIfTI or WAV files has a subfolder for each class; `[images, masks]` are two folders
    whose files pair by name. They give `data`, `label` and `file`. `resize` gives all images one size, `spacing` gives
    all scans one size of voxel in mm, and `like`, a net or a packed file, has them read as its own images were.

    It reads CSV, TSV, .arff, .ts, .npy, .npz and IDX, gzipped or not; Parquet; and Excel sheets and tables in HDF5
    files, of which `key` picks one. One table gives the datasets `data` and `label`, and so do two files, in that
    order. An .npz keeps its keys, and `datasets={"data": key, …}` picks and renames them. `shape` is the shape that a
    row of `data` is to have.

    For a table, `label`, `drop` and `keep` give columns by name, by number from 1, or as "first" or "last". `label=()`
    means that there are no labels, and `keep` keeps an ID in the data. `skip` lines are passed over. `header`,
    `delimiter`, `decimal` and `encoding` are read from the file unless they are given. `text_labels` keeps labels as
    text even if they look like numbers. A row with a missing value is an error, or with `on_bad_row="skip"` is left
    out, or with `"keep"` holds NaN. With `padded`, missing values at a row's end are cut off, as they are by default
    in the UCR archive's tables. Rows of different lengths go into a variable-length dataset.
    """
    sources = [as_path(each, "source") for each in listed(source)]
    options, path = table_options(table), free_path(output, HDF5_SUFFIXES, force, sources)
    if len(sources) not in (1, 2):
        raise ConfigError(f"pack takes one file, or one of data and one of labels, not {len(sources)}.")
    for_folders: dict[str, Any] = {"resize": resize, "spacing": spacing, "like": like}
    if any(map(is_folder, sources)):
        others = replace(options, on_bad_row="raise", label=options.label or None).given()
        for name in [*others, *["dataset"] * bool(datasets), *["shape"] * (shape is not None)]:
            raise ConfigError(f"--{name.replace('_', '-')} is for tables and arrays, and not for a folder.")
        refuse_input(path, [like] if isinstance(like, str | os.PathLike) else [], ConfigError)
        labelled, skip = options.label is None, options.on_bad_row == "skip"
        return pack_folder(sources, path, labelled=labelled, skip=skip, progress=progress, **for_folders)
    for name in (name for name, given in for_folders.items() if given is not None):
        cause = "is not one" if sources[0].exists() else "does not exist"
        raise ConfigError(f"--{name} is for a folder of images, and {shown(sources[0])} {cause}.")
    if len(sources) == 2 and options.on_bad_row == "skip":
        raise ConfigError("Leaving out rows of one file would part them from the other's. Give --on-bad-row keep.")
    return write_packed(sources, path, options, progress, datasets, shape)


def table_options(given: Mapping[str, Any]) -> Options:
    for name in given.keys() - vars(Options()):
        known = [*vars(Options()), "datasets", "shape", "resize", "spacing", "like", "force", "progress"]
        raise CallError(f"pack has no argument {brief(name)}. {did_you_mean(name, known)}")
    return Options(**given)


def write_packed(
    sources: list[Path],
    path: Path,
    options: Options,
    progress: bool,
    datasets: Mapping[str, str] | None = None,
    shape: Sequence[int] | None = None,
    inputs: Inputs | None = None,
) -> list[str]:
    """As `pack`, for checked arguments. With `inputs`, only what a net takes from the table is read."""
    with replacing(path, DataError) as partial, ExitStack() as stack:
        reader, arrays = _Reader(path, stack, datasets, inputs), dict[str, Array]()
        for source, role in zip(sources, [None] if len(sources) == 1 else ["data", "label"], strict=True):
            with bar(f"Reading {shown(source)}", progress) as advance:
                arrays |= reader.read(source, role, options, advance)
        if inputs and shape is None and (data := arrays.get("data")):
            varies = data.sizes is not None or ragged.varies({"data": inputs.shape})
            wanted = (*inputs.shape[:-1], data.shape[-1]) if varies else inputs.shape
            lengths = [[n for n in each if n != 1] for each in (wanted, data.shape[1:])]
            is_safe = lengths[0] == lengths[1] or min(map(len, lengths)) == 1  # other axes may be in another order
            shape = wanted if wanted and is_safe and math.prod(wanted) == math.prod(data.shape[1:]) else None
        arrays = _chosen(arrays, datasets, shape, reader.notes)
        refuse_full_disk(path, partial, sum(array.size * array.dtype.itemsize for array in arrays.values()))
        with bar(f"Writing {shown(path)}", progress) as advance:
            _write(partial, arrays, advance)
        if inputs and (data := arrays.get("data")) and data.columns and data.sizes is not None:
            with h5py.File(partial, "r+") as file:  # rows of different lengths have no columns to name
                file["data"].attrs[packed.ATTRIBUTE] = json.dumps({"times": inputs.names})
    return reader.notes


class _Reader:
    """Opens sources as arrays. Their files, and scratch files beside `output`, stay open until `stack` closes."""

    def __init__(self, output: Path, stack: ExitStack, datasets: Mapping[str, str] | None, inputs: Inputs | None):
        self._output, self._stack, self._keys, self._inputs = output, stack, [*(datasets or {}).values()], inputs
        self.notes: list[str] = []
        self._first: Table | None = None

    def read(self, path: Path, role: str | None, options: Options, advance: Advance) -> dict[str, Array]:
        """`role` is the dataset that this file is to give, if there are two files."""
        origin, (stream, done) = shown(path), opened(path, self._stack)
        kind = kinds.kind_of(path) if path.is_file() else None  # a pipe can be read only once
        if kind == kinds.HDF5 and self._keys and ({*self._keys} - {"data", "label"} or not _has_table(path)):
            arrays: dict[str, Array] | None = {key: _dataset(path, key, self._output) for key in self._keys}
        else:
            arrays = arrays_in(stream, origin, self._scratch)
        if arrays is None:
            by_role: dict[Any, Any] = {
                "data": {"label": ()},
                "label": {"drop": (), "keep": (), "label": options.label or 1},
            }
            own = replace(options, **by_role.get(role, {}))
            inputs = self._inputs and (
                None if role == "label" else replace(self._inputs, labelled=self._inputs.labelled and not role)
            )
            table = open_table(path, stream, self._stack, own, inputs)
            if self._first:
                _refuse_other_order(self._first, table)
            self._first = table
            arrays = table_arrays(table, own, inputs, self._scratch, lambda: advance(done()), self.notes)
            if role == "data" and inputs:
                return arrays
            if role == "label" and options.label is not None:
                arrays.pop("data", None)
        elif role is None and not self._inputs and (given := options.given()):
            raise ConfigError(f"{origin} holds arrays, and --{given[0].replace('_', '-')} is for tables.")
        if role and len(arrays) > 1:
            raise DataError(
                f"Of two files, the first is the data and the second the labels, but {origin} holds several arrays "
                "or columns. To join files, pack each and give HDF5Data the list. To pick a column, give --label."
            )
        return {role or name or "data": array for name, array in arrays.items()}

    def _scratch(self) -> IO[bytes]:
        return self._stack.enter_context(tempfile.TemporaryFile(dir=self._output.resolve().parent))


def _refuse_other_order(data: Table, labels: Table) -> None:
    """Two tables pair by position. If both have an ID, their first rows show whether that is right."""
    for name in (name for name in data.names if name and name in labels.names and may_be_id(name)):
        ids = ([row[table.names.index(name)].strip() for row in table.head] for table in (data, labels))
        for ours, theirs in zip(*ids, strict=False):
            if word_key(ours) != word_key(theirs):
                raise DataError(
                    f"Rows pair by their order, but in column {brief(name)}, {labels.origin} has {brief(theirs)} where "
                    f"{data.origin} has {brief(ours)}. Sort both alike, or join them into one table."
                )


def _has_table(path: Path) -> bool:
    with opened_hdf5(path) as file:
        return bool(frames.contents(file)[1])


def _dataset(path: Path, key: str, output: Path) -> Array:
    """A dataset of an HDF5 file, or a field of one."""
    with opened_hdf5(path) as file:
        categories = frames.categories(file, key)
    dataset = from_hdf5(path, [key], {key: key if categories is None else f"{key}/codes"})
    refuse_input(output, dataset.files, ConfigError)
    if (column := dataset.columns[key].widened()).free:
        raise DataError(f"{column.parts[0].name} has rows of different sizes. HDF5Data reads them with no packing.")
    blocks, is_text = column_blocks(column), categories is not None or column.dtype == object
    if categories is not None:
        blocks = (np.array([*categories, ""])[each] for each in blocks)  # -1 is a missing value
    elif is_text:
        blocks = (np.where(missing(each), "", each) for each in blocks)
    return Array(column.parts[0].name, (len(column), *column.shape), np.dtype("T" if is_text else column.dtype), blocks)


def _chosen(
    arrays: dict[str, Array], datasets: Mapping[str, str] | None, shape: Sequence[int] | None, notes: list[str]
) -> dict[str, Array]:
    for key, uses in Counter((datasets or {}).values()).items():
        if uses > 1:
            raise ConfigError(f"The array {brief(key)} is picked twice. Pack it once: two tops can read one dataset.")
        if key not in arrays:
            raise ConfigError(f"The source has no array {brief(key)}. {did_you_mean(key, arrays)}")
    if datasets:
        arrays = {name: arrays[key] for name, key in datasets.items()}
    elif len(arrays) > 1:
        notes += [f"Left out {array.origin}, a single value." for array in arrays.values() if not array.shape]
        arrays = {name: array for name, array in arrays.items() if array.shape} or arrays
    for name, array in arrays.items():
        if array.dtype.kind not in "biufSUT":
            raise DataError(
                f"{array.origin} has the type {array.dtype.name}. Save real numbers, or text as astype(str)."
            )
        if not array.shape or min(array.shape) < 1 or not array.dtype.itemsize:
            raise DataError(f"{array.origin} has no rows to pack: its shape is {array.shape}.")
        if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
            raise ConfigError(f"{brief(name)} cannot name a dataset. Give --dataset NAME=KEY for each array to keep.")
    data, label = arrays.get("data"), arrays.get("label")
    if data and label and label.shape[0] != data.shape[0] and label.shape != (1, data.shape[0]):
        raise DataError(f"{data.origin} has {data.shape[0]:,} rows, but {label.origin} has {label.shape[0]:,} labels.")
    if data and label and data.origin != label.origin and math.prod(data.shape[1:]) == 1 < math.prod(label.shape[1:]):
        notes.append(f"The labels, from {label.origin}, are larger than the data. Are the two the wrong way round?")
    if shape is not None:
        if data is None:
            raise ConfigError("--shape is for the dataset 'data', and there is none. Give --dataset data=KEY.")
        if data.sizes is not None and (math.prod(shape[:-1]) != math.prod(data.shape[1:-1]) or not shape):
            raise ConfigError(f"The rows of {data.origin} differ in length, so --shape can only add axes, as in 1,-1.")
        rest = data.shape[-1] if data.sizes is not None else math.prod(data.shape[1:]) // max(1, math.prod(shape[:-1]))
        shape = (*shape[:-1], rest) if data.sizes is not None or [*shape[-1:]] == [-1] else shape
        if min(shape, default=0) < 1 or math.prod(shape) != math.prod(data.shape[1:]):
            count = math.prod(data.shape[1:])
            raise ConfigError(f"A row of {data.origin} has {count:,} values, which do not make {tuple(shape)}.")
        arrays["data"] = replace(data, shape=(data.shape[0], *shape))
    return arrays


def _write(path: Path, arrays: Mapping[str, Array], advance: Advance) -> None:
    """Contiguous and uncompressed, which trains fastest. Before HDF5 1.8, an attribute held only 4,000 names."""
    total, done = sum(array.size for array in arrays.values()), 0
    with path.open("w+b") as stream, h5py.File(stream, "w", libver=("v108", "v108")) as file:
        for name, array in arrays.items():
            is_text = array.dtype.kind in "UT"
            dtype = h5py.string_dtype() if is_text else array.dtype.newbyteorder("=")
            shape = array.shape if array.sizes is None else array.shape[:-1]
            stored = dtype if array.sizes is None else h5py.vlen_dtype(dtype)
            dataset, start = file.create_dataset(name, shape, stored), 0
            if array.columns:
                dataset.attrs.create("columns", array.columns, dtype=h5py.string_dtype())
            for values in array.blocks:
                if array.sizes is None:
                    block = np.asarray(values, dtype).reshape(-1, *shape[1:])
                    dataset[start : start + len(block)] = block
                else:  # by assignment, h5py would take channels of equal length for one more axis
                    channels = (np.array(each, dtype) for row in values["row"] for each in np.atleast_2d(row))
                    block = np.fromiter(channels, object).astype(stored).reshape(-1, *shape[1:])
                    dataset.write_direct(block, dest_sel=np.s_[start : start + len(block)])
                start += len(block)
                advance((done + array.size * start / shape[0]) / total)
            done += array.size
