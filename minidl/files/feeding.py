"""Files as a trained net's input, read as it read its own data."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from minidl.arguments import as_path
from minidl.data import ragged
from minidl.data.reading import size_names
from minidl.data.storage import kinds
from minidl.data.storage.files import find_files, source_name
from minidl.data.storage.hdf5_rows import holds_rows
from minidl.data.storage.opening import opened
from minidl.data.storage.packed import parsed
from minidl.errors import ConfigError, DataError, MinidlError, did_you_mean
from minidl.files import frames
from minidl.files.folders import is_folder, pack_for
from minidl.files.packing import write_packed
from minidl.files.table import Columns, Inputs, Options, kept_datasets
from minidl.files.tables import is_table
from minidl.layers import HDF5Data, Input
from minidl.layers.data import DataLayer
from minidl.layers.preprocessing import tops_with_missing
from minidl.net import Net, core_of
from minidl.text import brief, say, shown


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
    if is_packable(as_path(source)) or is_folder(as_path(source)):
        return False
    with opened(find_files(source)[0]) as file:
        return name in file


def is_packable(path: Path) -> bool:
    """Whether it is a file that `pack` reads, and neither HDF5 nor a list of such files."""
    if not path.is_file() or (kind := kinds.kind_of(path)) or is_table(path):
        return path.is_file() and (is_table(path) or kind in (kinds.NPY, kinds.ZIP, kinds.GZIP, kinds.PARQUET))
    with path.open("rb") as file:
        start = file.read(2**12)
    has_rows = re.search(rb"\A\0\0[\x08-\x0e]|[,;|\t]|\d\0? ", start)  # IDX, or a table
    return bool(has_rows) and not re.search(rb"\.(h5|hdf|he5|nc|mat)", start)


def needs_packing(layer: HDF5Data) -> bool:
    """Whether its source is no HDF5 file, or one with a table that lacks what the layer reads."""
    if isinstance(layer.source, tuple):
        return False
    if not ((path := as_path(layer.source)).is_file() and h5py.is_hdf5(path)):  # type: ignore[arg-type]
        return is_packable(path) or is_folder(path)
    with opened(path) as file:
        inner = (layer.datasets or {}).get(layer.tops[0], layer.tops[0]).strip("/")
        if isinstance(item := file.get(inner), h5py.Dataset) or holds_rows(item):
            return bool(frames.fields_of(item))
        values, tables = frames.contents(file)
        return len(tables) == 1 and inner not in values


@contextmanager
def packed_for(
    net: Net,
    layer: HDF5Data,
    labelled: bool,
    progress: bool,
    label: Columns | None = None,
    keep: Sequence[str] = (),
    labels: Path | None = None,
    **table: Any,
) -> Iterator[HDF5Data]:
    """The layer itself, or one that reads a temporary file with what the net takes from a table, arrays or a folder.

    That file has the columns `keep`, in their `kept_datasets`. `labels` is a second file, or a folder of masks.
    """
    if not (needs_packing(layer) or labels or table.get("key")):
        for name in table:
            raise ConfigError(f"--{name} is for tables, and {source_name(layer.source)} is not one.")
        yield layer
        return
    sources = [as_path(each) for each in (layer.source, labels) if each]  # type: ignore[arg-type]
    tops = sorted(layer.tops, key=lambda top: (top != "data", top == "label"))
    with tempfile.TemporaryDirectory() as folder, renamed(packed := Path(folder, "packed.h5"), sources[0]):
        if is_folder(sources[0]):
            notes = pack_for(net, sources, packed, labelled, progress)
        else:
            inputs, options = _expected(net, tops, labelled and len(tops) > 1, label, labels is None)
            inputs, options = replace(inputs, carried=[*dict.fromkeys(keep)]), replace(options, **table)
            try:
                notes = write_packed(sources, packed, options, progress, inputs=inputs)
            except MinidlError as error:
                if re.search("--(drop|no-label|on-bad-row|padded|text-labels)", str(error)):
                    error.args = (f"{error} Some of those options only `minidl pack` has: pack the file first.",)
                raise
        if notes and progress:
            say("\n".join(notes))
        with h5py.File(packed, "r+") as file:  # an .npz keeps its own names
            own = {top: path for top in tops if (path := (layer.datasets or {}).get(top, top)) in file}
            for name, path in kept_datasets(keep).items():
                if path not in file:
                    if name not in file:
                        raise DataError(f"{shown(packed)} has no {brief(name)}. {did_you_mean(name, file)}")
                    file[path] = file[name]
            sizes = {top: path for top, path in (layer.sizes or {}).items() if path in file}
        datasets = dict(zip(tops, ("data", "label"), strict=False)) | own
        yield replace(layer, source=packed, datasets=datasets, matlab=False, sizes=sizes)


@contextmanager
def renamed(packed: Path, source: Path) -> Iterator[None]:
    """Errors name the user's file, and not a temporary one."""
    try:
        yield
    except MinidlError as error:
        error.args = (str(error).replace(shown(packed), shown(source)),)
        raise


def _expected(
    net: Net, tops: Sequence[str], labelled: bool, label: Columns | None, is_one_file: bool
) -> tuple[Inputs, Options]:
    """`tops` has the data first and the labels last."""
    core = core_of(net)
    names, labels = core.columns.get(tops[0], ()), core.columns.get(tops[-1], ()) if len(tops) > 1 else ()
    names = names or next(
        (times for each in core.readings if (times := parsed(each.packed.get(tops[0])).get("times"))), ()
    )
    classes = (net.classes.get(tops[-1]) if isinstance(net.classes, dict) else net.classes) or ()
    words = {each for each in classes if isinstance(each, str)}
    inputs = Inputs(tuple(core.test.shapes[tops[0]]), names, labelled, labels, words)
    gaps = bool(tops_with_missing(core.test.layers, not labelled))
    return inputs, Options(
        padded=ragged.varies({"data": inputs.shape}) or (False if gaps else None),
        on_bad_row="keep" if gaps else "raise",
        label=label or (labels if labelled and is_one_file else None) or None,
        text_labels=labelled and bool(words),
    )
