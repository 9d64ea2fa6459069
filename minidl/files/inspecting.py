"""What a data file, a list of them, a model or a run's folder holds."""

import math
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path, checked
from minidl.data import from_hdf5, ragged
from minidl.data.checks import missing
from minidl.data.extras.moments import Moments
from minidl.data.labels import count_values
from minidl.data.storage import kinds
from minidl.data.storage.column import READ_VALUES, Column
from minidl.data.storage.files import find_files
from minidl.data.storage.opening import opened
from minidl.data.storage.parts import TEXT
from minidl.errors import DataError, SnapshotError
from minidl.files import frames
from minidl.files.arrays import column_blocks
from minidl.files.columns import UnknownLabel
from minidl.files.folders import is_folder
from minidl.files.output import Advance, bar
from minidl.files.packing import pack
from minidl.files.tables import is_table
from minidl.interop.caffe import from_caffe
from minidl.layers.saved import type_name
from minidl.net import Net, core_of, load
from minidl.snapshots import file
from minidl.snapshots.folder import Folder
from minidl.solver import History
from minidl.text import brief, printable, shortened, shown, table

MOST_CLASSES = 1000
MOST_SHOWN = 30
BAD_ROWS_NAMED = 5
FIGURES = ("min", "max", "mean", "deviation")


class Facts(dict[str, Any]):
    """Values that JSON can hold. Printed, they are a report."""

    def __init__(self, facts: dict[str, Any], lines: list[str]) -> None:
        super().__init__(facts)
        self._lines = lines

    def __repr__(self) -> str:
        return "\n".join(self._lines)


@checked
def inspect(path: PathLike, progress: bool = True) -> Facts:
    """Describe data (shapes, types, ranges, class balance and bad rows, from all rows), a model or a run's folder.

    Data is anything that `HDF5Data` takes as its source, or a file or folder that `pack` reads, as it would pack it.
    """
    path = as_path(path)
    if path.is_dir() and (Folder(path).snapshots() or Folder(path).best.exists()):
        return _run(path)
    if path.is_dir() and any(path.glob("*.h5")):
        find_files(path)  # says how to read a folder of such files
    kind = kinds.kind_of(path) if path.is_file() else None
    if kind == kinds.HDF5:
        with opened(path) as hdf5:
            is_ours = str(hdf5.attrs.get("format")) == str(np.bytes_("minidl"))
        if is_ours:
            return _model(path)
    if ".caffemodel" in path.suffixes:
        raise DataError(f"{shown(path)} holds Caffe's weights alone. Inspect the net's .prototxt.")
    if path.suffix == ".prototxt" or kind == kinds.ONNX:
        net = (load if kind == kinds.ONNX else from_caffe)(path, backend="reference")
        facts = {"kind": "onnx" if kind == kinds.ONNX else "caffe", "path": str(path)}
        return Facts(facts | _net_facts(net), [net.summary()])
    is_idx = path.is_file() and (path.suffix.lower() == ".idx" or "ubyte" in path.name)
    is_packable = is_table(path) or is_idx or is_folder(path) or kind in (kinds.NPY, kinds.ZIP, kinds.GZIP)
    if kind == kinds.HDF5 or not is_packable:
        return describe_data(path, [], progress)
    options: dict[str, Any] = {"on_bad_row": "keep"} if is_table(path) else {}
    with tempfile.TemporaryDirectory() as folder:
        packed = Path(folder, "packed.h5")
        try:
            notes = pack(path, packed, progress=progress, **options)
        except UnknownLabel:
            notes = pack(path, packed, progress=progress, label=(), **options)
        return describe_data(packed, notes, progress, name=path)


def describe_data(source: Path, notes: list[str], progress: bool, name: Path | None = None) -> Facts:
    files = find_files(source)
    with opened(files[0]) as hdf5:
        names, tables = frames.contents(hdf5)
    notes = [*notes, *(f"{brief(key)} is a table, which `minidl pack` turns into data and labels." for key in tables)]
    datasets, problems = {}, []
    for each in names:
        try:
            column = from_hdf5(files, [each]).columns[each].widened()
            with bar(f"Reading {printable(each)}", progress) as advance:
                datasets[each] = _measured(column, advance)
        except DataError as error:
            problems.append(str(error).replace(shown(files[0]), shown(name or files[0])))
    rows = [["dataset", "shape", "type", "least", "most", "mean", "deviation", "bad rows"]]
    details = []
    for each, facts in datasets.items():
        facts["first_bad_rows"] = [at.replace(shown(source), shown(name or source)) for at in facts["first_bad_rows"]]
        figures = ["" if facts[key] is None else f"{facts[key]:.6g}" for key in FIGURES]
        ranges = iter(facts.get("sizes", ()))
        shape = tuple("{} to {}".format(*next(ranges)) if size is None else size for size in facts["shape"])
        rows.append([each, str(shape).replace("'", ""), facts["type"], *figures, f"{facts['bad_rows']:,}"])
        details += _balance(each, facts["classes"]) if each != "file" else []
        details += [f"A missing value or infinity in {at}" for at in facts["first_bad_rows"]]
    title = shown(name or source) + (f": {len(files):,} files" if len(files) > 1 else "")
    facts = {"kind": "data", "path": str(name or source), "files": len(files), "datasets": datasets}
    lines = [title, table(rows, "<<<>>>>>", indent=2), *details, *problems, *notes]
    return Facts(facts | {"problems": problems, "notes": notes}, lines)


def _measured(column: Column, advance: Advance) -> dict[str, Any]:
    moments, least, most, start, bad_count = None, math.inf, -math.inf, 0, 0
    bad_rows: list[int] = []
    classes: Counter[Any] | None = Counter() if column.size == 1 else None
    for block in column_blocks(column):
        is_bad = ragged.rows_with(block, _absent) | (ragged.sizes_of(block) == 0).any(axis=1)
        bad, values = start + np.flatnonzero(is_bad), ragged.flat(block).ravel()
        bad_count, bad_rows = bad_count + len(bad), [*bad_rows, *bad[:BAD_ROWS_NAMED]][:BAD_ROWS_NAMED]
        values = values[~_absent(values)] if len(bad) else values
        start += len(block)
        advance(start / len(column))
        for first in range(0, values.size * (values.dtype != TEXT), READ_VALUES):  # one row may be a whole scan
            piece = values[first : first + READ_VALUES]
            moments = Moments.of(piece) if moments is None else moments + Moments.of(piece)
            least, most = min(least, piece.min().item()), max(most, piece.max().item())
        if classes is not None:
            classes += count_values(values)
            if len(classes) > MOST_CLASSES or any(isinstance(each, float) for each in classes):
                classes = None
    sizes = column.sizes
    figures = [least, most, moments.mean.item(), moments.deviation.item()] if moments else [None] * 4
    return {
        "shape": [len(column), *column.outline],
        **({} if sizes is None else {"sizes": [[int(sizes[:, k].min()), column.shape[k]] for k in column.free]}),
        "type": ", ".join(sorted({"text" if column.dtype == TEXT else part.dtype.name for part in column.parts})),
        **dict(zip(FIGURES, figures, strict=True)),
        "bad_rows": bad_count,
        "first_bad_rows": [column.where(row) for row in bad_rows],
        "classes": dict(sorted(classes.items())) if classes else None,
    }


def _absent(values: np.ndarray) -> np.ndarray:
    return missing(values) | (values == "") if values.dtype == TEXT else missing(values)


def _balance(name: str, classes: dict[Any, int] | None) -> list[str]:
    if not classes:
        return []
    total, common = sum(classes.values()), dict(Counter(classes).most_common(MOST_SHOWN))
    rows = [
        [shortened(str(value), 60), f"{count:,}", f"{count / total:.1%}"]
        for value, count in classes.items()
        if value in common
    ]
    lines = [table([[name, "rows", "share"], *rows], "<>>", indent=2)]
    if len(classes) > MOST_SHOWN:
        lines.append(f"  Those are the {MOST_SHOWN} commonest of {len(classes):,} values.")
    elif list(classes) != list(range(len(classes))):
        lines.append(f"  As class labels, these need md.Net(layers, classes={list(classes)}).")
    return ["", *lines]


def _model(path: Path) -> Facts:
    contents = file.read(path)
    with file.understood(path):
        history = History(contents.under("history")) if "solver" in contents.header else None
    shapes = {name: list(value.shape) for name, value in contents.under("parameters").items()}
    facts: dict[str, Any] = {"kind": "model" if history is None else "snapshot", "path": str(path)}
    facts["parameters"] = shapes
    try:
        net = load(path, backend="reference")
        facts |= _net_facts(net)
        lines = [net.summary()] + ([f"The classes are {brief(net.classes)}."] if net.classes else [])
    except SnapshotError as error:  # such as for a layer class of the user's own
        facts["problems"] = [str(error)]
        lines = [table([[name, str(tuple(shape))] for name, shape in shapes.items()], "<<", indent=2), str(error)]
    if history is not None and len(history.loss):
        scores = {name: float(values[-1]) for name, values in history.validation.items()}
        facts |= {"iteration": len(history.loss), "loss": float(history.loss[-100:].mean()), "validation": scores}
        lines.append(f"After {facts['iteration']:,} iterations, the mean of the last losses is {facts['loss']:.4g}.")
        if scores:
            listed = ", ".join(f"{printable(name)} {score:.4g}" for name, score in scores.items())
            lines.append(f"The validation at {history.validation_iterations[-1]:,} gave {listed}.")
    return Facts(facts, [f"{shown(path)}: a {facts['kind']}", *lines])


def _net_facts(net: Net) -> dict[str, Any]:
    return {
        "parameters": {name: list(shape) for name, shape in net.parameters.shapes.items()},
        "layers": [{"name": each.name, "type": type_name(each), "phase": each.phase} for each in net.layers],
        "inputs": {top: ragged.outline(shape) for top, shape in core_of(net).train.shapes.items()},
        "columns": core_of(net).columns,
        "classes": net.classes,
    }


def _run(path: Path) -> Facts:
    folder = Folder(path)
    snapshots, has_best = [each.name for _, each in folder.snapshots()], folder.best.exists()
    newest, (model, _) = folder.newest(warnings.warn), folder.model(lambda message: None)
    inner = _model(newest[0] if newest else model)
    facts = {"kind": "run", "path": str(path), "snapshots": snapshots, "best": has_best}
    held = ", ".join(["best.h5"] * has_best + snapshots[:MOST_SHOWN] + ["…"] * (len(snapshots) > MOST_SHOWN))
    used = (
        ["md.load, test, predict and convert use best.h5, and not this snapshot."]
        if newest and model == folder.best
        else []
    )
    return Facts(inner | facts, [f"{shown(path)}: a run, with {held}", str(inner), *used])
