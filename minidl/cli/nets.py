"""Nets from files: a model, a snapshot, a run's folder, or Caffe's text files."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl import layers
from minidl.data.labels import squeezed
from minidl.data.storage.kinds import kind_of
from minidl.errors import ConfigError
from minidl.files.feeding import data_layer, packed_for
from minidl.files.output import HDF5_SUFFIXES
from minidl.graph.shapes import capacities
from minidl.interop import caffe
from minidl.interop.caffe.layers import CaffeLog
from minidl.layers import HDF5Data, Input, Layer
from minidl.layers.saved import SavedData
from minidl.layers.scores import Score
from minidl.net import Net, core_of, load
from minidl.snapshots import file
from minidl.snapshots.folder import Folder, read_snapshot
from minidl.solver import History
from minidl.text import say, shown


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
    labels: Path | None = None  # a second file or folder, for the first of `sources`
    table: Mapping[str, Any] = field(default_factory=dict)  # options of `pack`
    holdout: float | None = None
    group: str | None = None

    @property
    def sources(self) -> dict[Any, str]:
        return {phase: source for phase, source in (("train", self.train), ("test", self.test)) if source}

    def layer(self, net: Net, phase: Any = "test", **options: Any) -> HDF5Data:
        """A layer that reads the phase's source as the net reads its own data."""
        options |= {"matlab": True} if self.matlab else {}
        options |= {"sizes": self.sizes} if self.sizes else {}
        return data_layer(net, self.sources[phase], self.datasets, phase, **options)

    def packed(
        self, net: Net, layer: HDF5Data, progress: bool = True, keep: Sequence[str] = ()
    ) -> AbstractContextManager[HDF5Data]:
        """The layer, with its rows and labels in HDF5."""
        labels = self.labels if layer.phase == next(iter(self.sources)) else None
        return packed_for(net, layer, True, progress, keep=keep, labels=labels, **self.table)

    def in_place_of(self, tops: list[str], batch_size: int) -> list[HDF5Data] | None:
        """Layers to replace a Caffe net's own data."""
        size = batch_size if self.batch_size is None else self.batch_size
        options: dict[str, Any] = {"tops": tops, "batch_size": size, "datasets": self.datasets, "matlab": self.matlab}
        given, options["sizes"] = self.sources.items(), self.sizes
        return [HDF5Data(name=f"{phase} rows", source=each, phase=phase, **options) for phase, each in given] or None


def open_net(path: Path, rows: Rows, weights: Path | None, backend: str | None, trained: bool = True) -> Net:
    """`rows` and `weights` are for a Caffe net. Unless it need not be `trained`, it must have weights."""
    if not is_caffe(path, weights, rows.classes):
        return open_model(path, rows, backend)
    if trained and weights is None:
        raise ConfigError(f"{shown(path)} describes a net, but holds no weights. Give --weights.")
    data = rows.in_place_of(*caffe.own_data(path, "train" if rows.train else "test"))
    return caffe.from_caffe(path, weights, data, backend=backend, classes=rows.classes)


def open_model(path: Path, rows: Rows, backend: str | None) -> Net:
    net = load(path, backend)
    return _rebuilt(net, [], rows.classes) if rows.classes else net


def with_scores(net: Net, rows: Rows, phase: str) -> Net:
    """A net with no loss or metric, such as an ONNX model, gets those that its output and the labels suggest."""
    if any(isinstance(layer, Score | SavedData) for layer in net.layers):
        return net
    with rows.packed(net, rows.layer(net, phase, more_tops=["label"]), progress=False) as layer:
        shape, results = layer.dataset(["label"]).shapes["label"], net.predict(replace(layer, rows=slice(16)))
    if isinstance(results, dict):
        raise ConfigError(f"The model has the outputs {list(results)}, and no loss. Give it losses in Python.")
    are_shares = all(y.ndim and len(y) > 1 and y.min() >= 0 and np.allclose(y.sum(0), 1, atol=1e-3) for y in results)
    output, more = net.layers[-1].tops[0], list[Layer]([Input(name="label", shape=capacities(shape))])
    if are_shares:
        more.append(layers.Activation(name="log shares", bottoms=[output], neuron=CaffeLog(1, 1e-30, 1)))
    bottoms = ["log shares" if are_shares else output, "label"]
    is_classifier = are_shares or len(squeezed(shape)) < len(squeezed(results[0].shape))
    loss, metric = (layers.SoftmaxLoss, layers.Accuracy) if is_classifier else (layers.SquareLoss, layers.RMSE)
    say(f"The model has no loss. By its output and the labels, it gets {loss.__name__} and {metric.__name__}.")
    return _rebuilt(net, [*more, loss(bottoms=bottoms), metric(bottoms=bottoms)], net.classes)


def _rebuilt(net: Net, more: list[Layer], classes: Any) -> Net:
    new = Net([*net.layers, *more], net.backend, net.seed, classes)
    new.parameters.update(net.parameters)
    core_of(new).model_files = core_of(net).model_files
    return new


def open_history(path: Path) -> History:
    """That of a snapshot, or of the newest in a run's folder."""
    path, contents = (path.is_dir() and Folder(path).newest(warnings.warn)) or (path, read_snapshot(path))
    with file.understood(path):
        return History(contents.under("history"))


def model_files(path: Path, weights: Path | None) -> list[Path]:
    """Those that a net may be read from, which no output may replace."""
    run = [Folder(path).best, *(each for _, each in Folder(path).snapshots())] if path.is_dir() else []
    return [path, weights or path, *run]


def is_caffe(path: Path, has_options: object, has_classes: object) -> bool:
    if ".caffemodel" in path.suffixes:
        raise ConfigError(f"{shown(path)} holds Caffe's weights alone. Give the .prototxt, and this file as --weights.")
    found = path.suffix.lower() in (".prototxt", ".pbtxt") or (
        path.is_file() and path.suffix.lower() not in HDF5_SUFFIXES and not kind_of(path)
    )
    if not found and (has_options or (has_classes and path.suffix.lower() != ".onnx")):
        raise ConfigError(f"--weights, --skip and --class are for Caffe's files, and {shown(path)} is not one.")
    return found
