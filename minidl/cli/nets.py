"""Nets from files: a model, a snapshot, a run's folder, or Caffe's text files."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from minidl.data.files import what_it_is
from minidl.errors import ConfigError
from minidl.interop import caffe
from minidl.layers import HDF5Data
from minidl.layers.data import DataLayer
from minidl.net import Net, load
from minidl.snapshots import file
from minidl.snapshots.folder import Folder, read_snapshot
from minidl.solver import History
from minidl.text import shown


@dataclass(frozen=True)
class Rows:
    """The sources of training and test rows, and how to read them."""

    train: str | None = None
    test: str | None = None
    datasets: Mapping[str, str] = field(default_factory=dict)
    matlab: bool = False
    batch_size: int | None = None
    classes: list[Any] | None = None

    @property
    def sources(self) -> dict[Any, str]:
        return {phase: source for phase, source in (("train", self.train), ("test", self.test)) if source}

    def in_place_of(self, tops: list[str], batch_size: int) -> list[HDF5Data] | None:
        """Layers to replace a Caffe net's own data."""
        size = batch_size if self.batch_size is None else self.batch_size
        options: dict[str, Any] = {"tops": tops, "batch_size": size, "datasets": self.datasets, "matlab": self.matlab}
        given = self.sources.items()
        return [HDF5Data(name=f"{phase} rows", source=each, phase=phase, **options) for phase, each in given] or None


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


def open_net(path: Path, rows: Rows, weights: Path | None, backend: str | None, trained: bool = True) -> Net:
    """`rows` and `weights` are for a Caffe net. Unless it need not be `trained`, it must have weights."""
    if not is_caffe(path, weights or rows.classes):
        return load(path, backend)
    if trained and weights is None:
        raise ConfigError(f"{shown(path)} describes a net, but holds no weights. Give --weights.")
    data = rows.in_place_of(*caffe.own_data(path, "train" if rows.train else "test"))
    return caffe.from_caffe(path, weights, data, backend=backend, classes=rows.classes)


def open_history(path: Path) -> History:
    """That of a snapshot, or of the newest in a run's folder."""
    path, contents = (path.is_dir() and Folder(path).newest(warnings.warn)) or (path, read_snapshot(path))
    with file.understood(path):
        return History(contents.under("history"))


def is_caffe(path: Path, has_options: object) -> bool:
    if ".caffemodel" in path.suffixes:
        raise ConfigError(f"{shown(path)} holds Caffe's weights alone. Give the .prototxt, and this file as --weights.")
    found = path.suffix.lower() in (".prototxt", ".pbtxt") or (
        path.is_file() and path.suffix.lower() != ".onnx" and not h5py.is_hdf5(path) and not what_it_is(path)
    )
    if has_options and not found:
        raise ConfigError(f"--weights, --skip and --class are for Caffe's files, and {shown(path)} is not one.")
    return found
