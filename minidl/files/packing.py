"""Tables and arrays into an HDF5 file that `HDF5Data` reads."""

import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from minidl.arguments import PathLike, as_path, listed
from minidl.atomic import replacing
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.files.arrays import Array, arrays_in, opened
from minidl.files.output import HDF5_SUFFIXES, Advance, bar, free_path
from minidl.files.tables import Options, Table
from minidl.text import shown


def pack(
    source: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    datasets: Mapping[str, str] | None = None,
    shape: Sequence[int] | None = None,
    force: bool = False,
    progress: bool = True,
    **table: Any,
) -> list[str]:
    """Write CSV, TSV, .npy, .npz or IDX files, gzipped or not, as HDF5. Gives notes on what was inferred or left out.

    One table gives the datasets `data` and `label`, and so do two files, in that order. An .npz keeps its keys, and
    `datasets={"data": key, …}` picks and renames them. `shape` is the shape that a row of `data` is to have.

    For a table, `label` and `drop` give columns by name, by number from 1, or as "first" or "last"; `label=()` means
    that there are no labels. `skip` lines are passed over. `header`, `delimiter`, `decimal` and `encoding` are read
    from the file unless they are given. `text_labels` keeps labels as text even if they look like numbers. A row with
    a missing value is an error, or with `on_bad_row="skip"` is left out, or with `"keep"` holds NaN.
    """
    sources = [as_path(each, "source") for each in listed(source)]
    path = free_path(output, HDF5_SUFFIXES, force, sources)
    for name in table.keys() - Options.__annotations__:
        raise ConfigError(f"pack has no option {name!r}. {did_you_mean(name, Options.__annotations__)}")
    options, notes = Options(**table), list[str]()
    if len(sources) not in (1, 2):
        raise ConfigError(f"pack takes one file, or one of data and one of labels, not {len(sources)}.")
    if len(sources) == 2 and options.on_bad_row == "skip":
        raise ConfigError("Leaving out rows of one file would part them from the other's. Give --on-bad-row keep.")

    with replacing(path, DataError) as partial, ExitStack() as stack:
        roles = [None] if len(sources) == 1 else ["data", "label"]
        arrays: dict[str, Array] = {}
        for each, role in zip(sources, roles, strict=True):
            with bar(f"Reading {shown(each)}", progress) as advance:
                arrays |= _read(each, role, options, partial.parent, stack, notes, advance)
        arrays = _chosen(arrays, datasets, shape, notes)
        size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())
        if size > (free := shutil.disk_usage(partial.parent).free):
            raise DataError(f"{shown(path)} needs {size:,} bytes, by its source's header, and {free:,} are free.")
        with bar(f"Writing {shown(path)}", progress) as advance:
            _write(partial, arrays, advance)
    return notes


def _read(
    path: Path, role: str | None, options: Options, folder: Path, stack: ExitStack, notes: list[str], advance: Advance
) -> dict[str, Array]:
    """`role` is the dataset that this file is to give, if there are two files."""

    def scratch() -> IO[bytes]:
        return stack.enter_context(tempfile.TemporaryFile(dir=folder))

    stream, share = opened(path, stack)
    arrays = arrays_in(stream, shown(path), scratch)
    if arrays is None:
        by_role: dict[Any, Any] = {None: {}, "data": {"label": ()}, "label": {"drop": (), "label": options.label or 1}}
        table = Table(stream, shown(path), replace(options, **by_role[role]))
        arrays = table.arrays(scratch, lambda: advance(share()))
        notes += table.notes
        if role == "label" and options.label is not None:
            arrays.pop("data", None)
    elif role is None and (given := [name for name, value in vars(options).items() if value != vars(Options())[name]]):
        raise ConfigError(f"{shown(path)} holds arrays, and --{given[0].replace('_', '-')} is for tables of text.")
    if role and len(arrays) > 1:
        raise DataError(
            f"Of two files, the first is the data and the second the labels, but {shown(path)} holds several arrays "
            "or columns. To join files, pack each and give HDF5Data the list. To pick a column, give --label."
        )
    return {role or name or "data": array for name, array in arrays.items()}


def _chosen(
    arrays: dict[str, Array], datasets: Mapping[str, str] | None, shape: Sequence[int] | None, notes: list[str]
) -> dict[str, Array]:
    for key, uses in Counter((datasets or {}).values()).items():
        if uses > 1:
            raise ConfigError(f"The array {key!r} is picked twice. Pack it once: two tops can read one dataset.")
        if key not in arrays:
            raise ConfigError(f"The source has no array {key!r}. {did_you_mean(key, arrays)}")
    if datasets:
        arrays = {name: arrays[key] for name, key in datasets.items()}
    elif len(arrays) > 1:
        notes += [f"Left out {array.origin}, a single value." for array in arrays.values() if not array.shape]
        arrays = {name: array for name, array in arrays.items() if array.shape} or arrays
    for name, array in arrays.items():
        if array.dtype.kind not in "biufSUT":
            raise DataError(f"{array.origin} has the type {array.dtype}. Save real numbers, or text as astype(str).")
        if not array.shape or min(array.shape) < 1 or not array.dtype.itemsize:
            raise DataError(f"{array.origin} has no rows to pack: its shape is {array.shape}.")
        if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
            raise ConfigError(f"{name!r} cannot name a dataset. Give --dataset NAME=KEY for each array to keep.")
    data, label = arrays.get("data"), arrays.get("label")
    if data and label and label.shape[0] != data.shape[0] and label.shape != (1, data.shape[0]):
        raise DataError(f"{data.origin} has {data.shape[0]:,} rows, but {label.origin} has {label.shape[0]:,} labels.")
    if data and label and data.origin != label.origin and math.prod(data.shape[1:]) == 1 < math.prod(label.shape[1:]):
        notes.append(f"The labels, from {label.origin}, are larger than the data. Are the two the wrong way round?")
    if shape is not None:
        if data is None:
            raise ConfigError("--shape is for the dataset 'data', and there is none. Give --dataset data=KEY.")
        if min(shape, default=0) < 1 or math.prod(shape) != math.prod(data.shape[1:]):
            count = math.prod(data.shape[1:])
            raise ConfigError(f"A row of {data.origin} has {count:,} values, which do not make {tuple(shape)}.")
        arrays["data"] = replace(data, shape=(data.shape[0], *shape))
    return arrays


def _write(path: Path, arrays: Mapping[str, Array], advance: Advance) -> None:
    """Contiguous and uncompressed, which is what trains fastest."""
    total, done = sum(math.prod(array.shape) for array in arrays.values()), 0
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        for name, array in arrays.items():
            is_text = array.dtype.kind in "UT"
            dtype = h5py.string_dtype() if is_text else array.dtype.newbyteorder("=")
            dataset, start = file.create_dataset(name, array.shape, dtype), 0
            for block in array.blocks:
                dataset[start : start + len(block)] = np.asarray(block, dtype).reshape(-1, *array.shape[1:])
                start, done = start + len(block), done + block.size
                advance(done / total)
