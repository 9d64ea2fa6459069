"""A net's predictions for a whole source, written as they are made."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.arguments import PathLike
from minidl.atomic import replacing
from minidl.data import from_hdf5
from minidl.data.files import find_files
from minidl.data.parts import rows_within
from minidl.data.selection import spelled_out
from minidl.errors import ConfigError, DataError
from minidl.layers import HDF5Data, Loss, Softmax
from minidl.layers.data import DataLayer
from minidl.net import Net
from minidl.tools.output import HDF5_SUFFIXES, Advance, bar, free_path

FORMATS = (".csv", ".npy", *HDF5_SUFFIXES)
BLOCK_VALUES = 2**22
MOST_COLUMNS = 2**14  # as many as spreadsheets show

Block = dict[str, np.ndarray]


def data_layer(
    net: Net,
    source: Any,
    datasets: Mapping[str, str] | None = None,
    matlab: bool = False,
    phase: Any = "test",
    **options: Any,
) -> HDF5Data:
    """A layer that reads `source` as the net reads its own data, but for what `datasets` and `matlab` say."""
    layers = [layer for layer in net.layers if isinstance(layer, DataLayer)]
    own = [layer for layer in layers if layer.phase in (phase, None)] or layers
    tops = [top for layer in own for top in layer.tops]
    paths = {top: path for layer in own for top, path in (getattr(layer, "datasets", None) or {}).items()}
    matlab = matlab or getattr(own[0], "matlab", False)
    options = {"batch_size": 100, "datasets": paths | dict(datasets or {}), "matlab": matlab, **options}
    return HDF5Data(name=f"{phase} rows", source=source, tops=tops, phase=phase, **options)


def write_predictions(
    net: Net, data: Any, output: PathLike, top: str | None = None, *, force: bool = False, progress: bool = True
) -> int:
    """Write `net.predict(data, top)` as .csv, .npy or .h5, in constant memory, and give the number of rows.

    `data` is an `HDF5Data` layer or its source. For a classifier, .csv and .h5 also get `class`, from `net.classify`.
    """
    layer = data if isinstance(data, HDF5Data) else data_layer(net, data)
    path = free_path(output, FORMATS, force, find_files(layer.source))
    suffix, first = path.suffix.lower(), layer.tops[0]
    whole = from_hdf5(layer.source, [first], layer.datasets, layer.matlab, rows=layer.rows)
    with_class = top is None and suffix != ".npy" and _classifies(net)

    def blocks(advance: Advance) -> Iterator[Block]:
        start, height = 0, 64  # until the size of a result is known
        while start < len(whole):
            part = dataclasses.replace(layer, rows=spelled_out(whole.selected[start : start + height]))
            block = _named(net.classify(part), "class") if with_class else {}
            block |= _named(net.predict(part, top), top or "prediction")
            yield block
            start += height
            height = rows_within(BLOCK_VALUES, (whole.row_values + sum(y[0].size for y in block.values()),))
            advance(start / len(whole))

    with replacing(path, DataError) as partial, bar("Predicting", progress) as advance:
        if suffix == ".csv":
            _write_csv(partial, blocks(advance), net.classes if with_class else None)
        else:
            (_write_npy if suffix == ".npy" else _write_hdf5)(partial, blocks(advance), len(whole))
    return len(whole)


def _classifies(net: Net) -> bool:
    losses = [layer for layer in net.layers if isinstance(layer, Loss)]
    return any(type(each).classify is not Loss.classify for each in losses) or (
        not losses and isinstance(net.layers[-1], Softmax)
    )


def _named(result: Any, kind: str) -> Block:
    return {f"{name} {kind}": y for name, y in result.items()} if isinstance(result, dict) else {kind: result}


def _write_csv(path: Path, blocks: Iterator[Block], classes: Any) -> None:
    first, header = next(blocks), []
    if (width := sum(y[0].size for y in first.values())) > MOST_COLUMNS:
        raise ConfigError(f"Each result has {width:,} values, too many for a CSV file. Write .h5 or .npy.")
    for name, y in first.items():
        by_class = isinstance(classes, list) and y.shape[1:] == (len(classes),)
        header += [name] if y[0].size == 1 else [f"{name} {k}" for k in (classes if by_class else range(y[0].size))]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        for block in itertools.chain([first], blocks):
            columns = [column for y in block.values() for column in y.reshape(len(y), -1).T]
            writer.writerows(zip(*map(_cells, columns), strict=True))


def _cells(column: np.ndarray) -> Iterator[Any]:
    if column.dtype.kind == "f":
        return map("{:.9g}".format, column.tolist())  # enough to give back each float32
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
                dtype = h5py.string_dtype() if y.dtype.kind == "U" else y.dtype
                name = name.replace("/", "_") if name != "." else "prediction"
                file.require_dataset(name, (rows, *y.shape[1:]), dtype)[start : start + len(y)] = y.astype(dtype)
            start += len(y)
