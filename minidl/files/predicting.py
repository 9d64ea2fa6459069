"""A net's predictions for a whole source, written as they are made."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.arguments import PathLike, as_path, checked, listed
from minidl.atomic import replacing
from minidl.data import from_hdf5, ragged, selection
from minidl.data.checks import missing
from minidl.data.sources import is_source
from minidl.data.storage.column import Column
from minidl.errors import ConfigError, DataError
from minidl.files.feeding import data_layer, needs_packing, packed_for
from minidl.files.folders import is_folder, is_packed_folder, write_masks
from minidl.files.output import HDF5_SUFFIXES, Advance, bar, free_path
from minidl.files.table import kept_datasets
from minidl.layers import HDF5Data
from minidl.net import Net, core_of
from minidl.text import shown

FORMATS = (".csv", ".npy", *HDF5_SUFFIXES)
MOST_COLUMNS = 2**14  # as many as spreadsheets show

Block = dict[str, np.ndarray]


@checked
def write_predictions(
    net: Net,
    data: Any,
    output: PathLike,
    top: str | None = None,
    *,
    keep: str | Sequence[str] | Mapping[str, str] = (),
    tile: Any = None,
    overlap: float = 0.5,
    force: bool = False,
    progress: bool = True,
) -> int:
    """Write `net.predict(data, top)` as .csv, .npy or .h5, in constant memory, and give the number of rows.

    `data` may also be the path of a table, whose columns are matched by name, or of a folder of images or sound.
    For a classifier, .csv and .h5 also get `class`, as `net.classify` gives it. They begin with a folder's `file`,
    and with the columns of a table or the datasets of an HDF5 file that `keep` names.
    Results of different sizes need .h5, and go into a group with a dataset for each row.

    For a folder of images, an `output` with another ending is a folder. It gets a mask for each image, in that image's
    format, size and geometry.
    """
    core, is_path, tiling = core_of(net), isinstance(data, str | os.PathLike), {"tile": tile, "overlap": overlap}
    keep = keep if isinstance(keep, Mapping) else {name: name for name in listed(keep)}
    has_images = is_path and is_folder(data)
    if has_images and not keep and as_path(output, "output").suffix.lower() not in FORMATS:
        return write_masks(net, as_path(data), as_path(output), top, force, progress, **tiling)
    path = free_file(output, force, [*core.files, *[data] * is_path])
    suffix = path.suffix.lower()
    if keep and suffix == ".npy":
        raise ConfigError("An .npy file holds the predictions alone. To keep columns beside them, write .csv or .h5.")
    if is_path and needs_packing(layer := data_layer(net, data)):
        with packed_for(net, layer, labelled=False, progress=progress, keep=[*keep.values()]) as layer:
            paths = kept_datasets([*keep.values()])
            keep = {title: paths[name] for title, name in keep.items()}
            return write_predictions(net, layer, path, top, keep=keep, force=force, progress=progress, **tiling)
    reads = core.predictor.files_of(data, top) if path.exists() else []
    rows, chunks = core.predictor.in_chunks(data, top, **tiling)
    beside = _beside(data, keep, rows) if suffix != ".npy" else lambda places: {}

    def blocks(advance: Advance) -> Iterator[Block]:
        """Rows of different sizes come by size, and wait here until none before them is missing."""
        done, last, waiting = 0, 0, []
        for places, predictions, classes in chunks:
            block = _named({} if suffix == ".npy" else classes, "class") | _named(predictions, top or "prediction")
            block = {f"{name} (kept)" if name in block else name: y for name, y in beside(places).items()} | block
            if suffix not in HDF5_SUFFIXES and any(y.dtype == ragged.RAGGED for y in block.values()):
                raise ConfigError(f"The results differ in size from row to row, which {suffix} cannot hold. Write .h5.")
            waiting.append((places, block))
            done, last = done + len(places), max(last, places.max(initial=-1) + 1)
            if done == last:
                order = np.argsort(np.concatenate([places for places, _ in waiting]))
                yield {name: np.concatenate([each[name] for _, each in waiting])[order] for name in block}
                waiting.clear()
            advance(done / rows)

    with replacing(path, DataError, reads) as partial, bar("Predicting", progress) as advance:
        if suffix == ".csv":
            _write_csv(partial, blocks(advance), net.classes or core.columns.get("label"), top is None)
        else:
            (_write_npy if suffix == ".npy" else _write_hdf5)(partial, blocks(advance), rows)
    return rows


def free_file(output: PathLike, force: bool, reads: Sequence[PathLike]) -> Path:
    """As `free_path`, for predictions that are not a folder of masks."""
    if not (path := as_path(output, "output")).suffix:
        raise ConfigError(
            f"The output, {shown(path)}, must end in {' or '.join(FORMATS)}. For a folder of masks, give the folder "
            "of images as the data, and no --keep: each mask takes its image's format and geometry."
        )
    return free_path(path, FORMATS, force, reads)


def _beside(data: Any, keep: Mapping[str, str], rows: int) -> Callable[[np.ndarray], Block]:
    """What is copied from the source, given the places of some rows. `keep` has the datasets by their titles."""
    source, chosen = (data.source, data.rows) if isinstance(data, HDF5Data) else (data, None)
    if not is_source(source):
        if keep:
            raise ConfigError("keep= names columns or datasets of a file, and these rows come from arrays.")
        return lambda places: {}
    if is_packed_folder(source):
        keep = {"file": "file", **keep}
    if not keep:
        return lambda places: {}
    dataset = from_hdf5(source, list(keep), keep, rows=chosen)
    columns = {title: column.widened() for title, column in dataset.columns.items()}
    for column in columns.values():
        if len(dataset) != rows or column.size != 1:
            raise DataError(f"{column.parts[0].name} cannot be kept: it needs one value for each row.")

    def taken(column: Column, places: np.ndarray) -> np.ndarray:
        values = column.take(selection.pick(dataset.selected, places)).reshape(-1)
        return np.where(missing(values), "", values).astype(str) if values.dtype == object else values

    return lambda places: {title: taken(column, places) for title, column in columns.items()}


def _named(results: dict[str, Any], kind: str) -> Block:
    results = {name: ragged.of(y) if isinstance(y, list) else y for name, y in results.items()}
    return {f"{name} {kind}" if len(results) > 1 else kind: y for name, y in results.items()}


def _write_csv(path: Path, blocks: Iterator[Block], outputs: Any, is_usual: bool) -> None:
    """`outputs` are the classes or the labels' columns, which name the values of the usual prediction."""
    first, header = next(blocks), []
    if (width := sum(y[0].size for y in first.values())) > MOST_COLUMNS:
        raise ConfigError(f"Each result has {width:,} values, too many for a CSV file. Write .h5 or .npy.")
    for name, y in first.items():
        by_name = is_usual and name == "prediction" and isinstance(outputs, list | tuple)
        by_name = by_name and y.shape[1:] == (len(outputs),)
        header += [name] if y[0].size == 1 else [f"{name} {k}" for k in (outputs if by_name else range(y[0].size))]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        for block in itertools.chain([first], blocks):
            columns = [column for y in block.values() for column in y.reshape(len(y), -1).T]
            writer.writerows(zip(*map(_cells, columns), strict=True))


def _cells(column: np.ndarray) -> Iterator[Any]:
    if column.dtype.kind == "f":
        return map(("{:.9g}" if column.itemsize <= 4 else "{}").format, column.tolist())  # enough to give each back
    return map(_as_text if column.dtype.kind == "U" else int, column.tolist())


def _as_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula. A number needs none."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not re.fullmatch(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) else text


def _write_npy(path: Path, blocks: Iterator[Block], rows: int) -> None:
    with path.open("wb") as file:
        for block in blocks:
            if len(block) > 1:
                raise ConfigError(f"An .npy file holds one array, and the net gives {list(block)}. Give --top.")
            (y,) = block.values()
            if not file.tell():
                header = {"descr": y.dtype.str, "fortran_order": False, "shape": (rows, *y.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(y.tobytes())


def _write_hdf5(path: Path, blocks: Iterator[Block], rows: int) -> None:
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        start = 0
        for block in blocks:
            for name, y in block.items():
                name = name.replace("/", "_") if name != "." else "prediction"
                kind = ragged.rows_of(y)[0].dtype if y.dtype == ragged.RAGGED else y.dtype
                dtype = h5py.string_dtype() if kind.kind == "U" else kind
                if y.dtype == ragged.RAGGED:
                    for number, row in enumerate(y["row"], start):
                        file.create_dataset(
                            f"{name}/{number:0{len(str(rows - 1))}}", data=row.astype(dtype), dtype=dtype
                        )
                else:
                    file.require_dataset(name, (rows, *y.shape[1:]), dtype)[start : start + len(y)] = y.astype(dtype)
            start += len(y)
