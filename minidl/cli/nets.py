"""Nets from files: a model, a snapshot, a run's folder, or Caffe's text files."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minidl.data.kinds import kind_of
from minidl.errors import ConfigError
from minidl.files.feeding import data_layer
from minidl.files.output import HDF5_SUFFIXES
from minidl.interop import caffe
from minidl.layers import HDF5Data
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
    sizes: Mapping[str, str] = field(default_factory=dict)

    @property
    def sources(self) -> dict[Any, str]:
        return {phase: source for phase, source in (("train", self.train), ("test", self.test)) if source}

    def layer(self, net: Net, phase: Any = "test", **options: Any) -> HDF5Data:
        """A layer that reads the phase's source as the net reads its own data."""
        options |= {"matlab": True} if self.matlab else {}
        options |= {"sizes": self.sizes} if self.sizes else {}
        return data_layer(net, self.sources[phase], self.datasets, phase, **options)

    def in_place_of(self, tops: list[str], batch_size: int) -> list[HDF5Data] | None:
        """Layers to replace a Caffe net's own data."""
        size = batch_size if self.batch_size is None else self.batch_size
        options: dict[str, Any] = {"tops": tops, "batch_size": size, "datasets": self.datasets, "matlab": self.matlab}
        given, options["sizes"] = self.sources.items(), self.sizes
        return [HDF5Data(name=f"{phase} rows", source=each, phase=phase, **options) for phase, each in given] or None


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


def model_files(path: Path, weights: Path | None) -> list[Path]:
    """Those that a net may be read from, which no output may replace."""
    run = [Folder(path).best, *(each for _, each in Folder(path).snapshots())] if path.is_dir() else []
    return [path, weights or path, *run]


def is_caffe(path: Path, has_options: object) -> bool:
    if ".caffemodel" in path.suffixes:
        raise ConfigError(f"{shown(path)} holds Caffe's weights alone. Give the .prototxt, and this file as --weights.")
    found = path.suffix.lower() in (".prototxt", ".pbtxt") or (
        path.is_file() and path.suffix.lower() not in HDF5_SUFFIXES and not kind_of(path)
    )
    if has_options and not found:
        raise ConfigError(f"--weights, --skip and --class are for Caffe's files, and {shown(path)} is not one.")
    return found
