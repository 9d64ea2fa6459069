"""A net's predictions for a whole source, written as they are made."""

import csv
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.arguments import PathLike, checked
from minidl.atomic import replacing
from minidl.data import ragged
from minidl.errors import ConfigError, DataError
from minidl.files.feeding import data_layer, needs_packing, packed_for
from minidl.files.output import HDF5_SUFFIXES, Advance, bar, free_path
from minidl.net import Net, core_of

FORMATS = (".csv", ".npy", *HDF5_SUFFIXES)
MOST_COLUMNS = 2**14  # as many as spreadsheets show

Block = dict[str, np.ndarray]


@checked
def write_predictions(
    net: Net, data: Any, output: PathLike, top: str | None = None, *, force: bool = False, progress: bool = True
) -> int:
    """Write `net.predict(data, top)` as .csv, .npy or .h5, in constant memory, and give the number of rows.

    `data` may also be the path of a table, whose columns are matched by name.
    For a classifier, .csv and .h5 also get `class`, as `net.classify` gives it.
    Results of different sizes need .h5, and go into a group with a dataset for each row.
    """
    core = core_of(net)
    is_path = isinstance(data, str | os.PathLike)
    path = free_path(output, FORMATS, force, [*core.files, *[data] * is_path])
    if is_path and needs_packing(layer := data_layer(net, data)):
        with packed_for(net, layer, labelled=False, progress=progress) as packed:
            return write_predictions(net, packed, path, top, force=force, progress=progress)
    reads = core.predictor.files_of(data, top) if path.exists() else []
    suffix, (rows, chunks) = path.suffix.lower(), core.predictor.in_chunks(data, top)

    def blocks(advance: Advance) -> Iterator[Block]:
        """Rows of different sizes come by size, and wait here until none before them is missing."""
        done, last, waiting = 0, 0, []
        for places, predictions, classes in chunks:
            block = _named({} if suffix == ".npy" else classes, "class") | _named(predictions, top or "prediction")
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
            _write_csv(partial, blocks(advance), net.classes)
        else:
            (_write_npy if suffix == ".npy" else _write_hdf5)(partial, blocks(advance), rows)
    return rows


def _named(results: dict[str, Any], kind: str) -> Block:
    results = {name: ragged.of(y) if isinstance(y, list) else y for name, y in results.items()}
    return {f"{name} {kind}" if len(results) > 1 else kind: y for name, y in results.items()}


def _write_csv(path: Path, blocks: Iterator[Block], classes: Any) -> None:
    first, header = next(blocks), []
    if (width := sum(y[0].size for y in first.values())) > MOST_COLUMNS:
        raise ConfigError(f"Each result has {width:,} values, too many for a CSV file. Write .h5 or .npy.")
    for name, y in first.items():
        by_class = "class" in first and isinstance(classes, list) and y.shape[1:] == (len(classes),)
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
