"""Files as a trained net's input, read as it read its own data."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from minidl.arguments import as_path
from minidl.data import ragged
from minidl.data.files import find_files
from minidl.data.hdf5_rows import holds_rows
from minidl.data.opening import opened
from minidl.data.reading import size_names
from minidl.errors import MinidlError
from minidl.files import frames
from minidl.files.packing import is_table, write_packed
from minidl.files.table import Columns, Inputs, Options
from minidl.layers import HDF5Data, Input
from minidl.layers.data import DataLayer
from minidl.layers.preprocessing import tops_with_missing
from minidl.net import Net, core_of
from minidl.text import say, shown


def data_layer(
    net: Net,
    source: Any,
    datasets: Mapping[str, str] | None = None,
    phase: Any = "test",
    more_tops: Sequence[str] = (),
    **options: Any,
) -> HDF5Data:
    """A layer that reads HDF5 files as the net reads its own, but for what `datasets` and `options` say."""
    layers = [layer for layer in net.layers if isinstance(layer, DataLayer)]
    own = [layer for layer in layers if layer.phase in (phase, None)] or layers
    tops = [*(top for layer in own for top in layer.tops), *more_tops]
    paths = {top: path for layer in own for top, path in (getattr(layer, "datasets", None) or {}).items()}
    inputs = [top for layer in own if isinstance(layer, Input) for top in layer.tops if top != "label"]
    if len(inputs) == 1 and "data" not in tops and not _has_dataset(source, inputs[0]):  # as ONNX's "input.1"
        datasets = {
            inputs[0] if top == "data" else top: path for top, path in {"data": "data", **(datasets or {})}.items()
        }
    matlab, decode = getattr(own[0], "matlab", False), getattr(own[0], "decode", True) is True
    usual: dict[str, Any] = {"tops": tops, "batch_size": 100, "matlab": matlab, "decode": decode}
    usual["sizes"] = {top: name for top, name in size_names(core_of(net).readings).items() if top in tops}
    datasets = paths | dict(datasets or {})
    return HDF5Data(name=f"{phase} rows", source=source, datasets=datasets, phase=phase, **usual | options)


def _has_dataset(source: Any, name: str) -> bool:
    if is_table(as_path(source)):
        return False
    with opened(find_files(source)[0]) as file:
        return name in file


def needs_packing(layer: HDF5Data) -> bool:
    """Whether its source is a table: of text, or in an HDF5 file that lacks what the layer reads."""
    if isinstance(layer.source, tuple) or not (path := as_path(layer.source)).is_file():  # type: ignore[arg-type]
        return False
    if not h5py.is_hdf5(path):
        return is_table(path)
    with opened(path) as file:
        inner = (layer.datasets or {}).get(layer.tops[0], layer.tops[0]).strip("/")
        if isinstance(item := file.get(inner), h5py.Dataset) or holds_rows(item):
            return bool(frames.fields_of(item))
        values, tables = frames.contents(file)
        return len(tables) == 1 and inner not in values


@contextmanager
def packed_for(
    net: Net, layer: HDF5Data, labelled: bool, progress: bool, label: Columns | None = None
) -> Iterator[HDF5Data]:
    """The layer itself, or for a table one that reads a temporary file with the columns that the net takes."""
    if not needs_packing(layer):
        yield layer
        return
    core, path = core_of(net), as_path(layer.source)  # type: ignore[arg-type]
    tops = sorted(layer.tops, key=lambda top: (top != "data", top == "label"))
    names = [core.columns.get(top, ()) for top in tops]
    inputs = Inputs(tuple(core.test.shapes[tops[0]]), names[0], labelled and len(tops) > 1)
    classes = net.classes.get(tops[-1]) if isinstance(net.classes, dict) else net.classes
    varies, gaps = ragged.varies({"data": inputs.shape}), bool(tops_with_missing(core.test.layers, not labelled))
    options = Options(
        padded=varies or (False if gaps else None),
        on_bad_row="keep" if gaps else "raise",
        label=label or (names[1] if inputs.labelled else None) or None,
        text_labels=bool(inputs.labelled and classes and isinstance(classes[0], str)),
    )
    with tempfile.TemporaryDirectory() as folder:
        packed = Path(folder, "packed.h5")
        try:
            notes = write_packed([path], packed, options, progress, inputs=inputs)
            if notes and progress:
                say("\n".join(notes))
            datasets = dict(zip(tops, ("data", "label"), strict=False))
            yield replace(layer, source=packed, datasets=datasets, matlab=False, sizes=None)
        except MinidlError as error:
            hint = " The options for tables are those of `minidl pack`: pack the file first." * (" --" in str(error))
            error.args = (str(error).replace(shown(packed), shown(path)) + hint * (not packed.exists()),)
            raise
