"""Nets and solvers from files: a model, a snapshot, a run's folder, or Caffe's text files."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from minidl import caffe, datasets, layers
from minidl.arguments import as_path
from minidl.errors import ConfigError
from minidl.layers import HDF5Data
from minidl.layers.data import DataLayer
from minidl.net import Net, load
from minidl.snapshots import file
from minidl.snapshots.description import rebuild
from minidl.snapshots.folder import Folder, read_snapshot
from minidl.solver import SGD, Callback, History, KeepBest, Method, Solver, schedules
from minidl.text import shown
from minidl.tools.predicting import data_layer

BATCH_SIZE, VALIDATE_EVERY = 64, 500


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


def demo_solver(backend: str | None = None) -> Solver:
    """LeNet on the MNIST sample."""
    train, test = datasets.mnist_sample()
    lenet = [
        layers.MemoryData(name="train", data=train, batch_size=64),
        layers.MemoryData(name="test", data=test, batch_size=100, phase="test"),
        layers.Rescale(name="pixels", scale=1 / 256, bottoms=["data"]),
        layers.Convolution(name="conv1", n_filter=20, kernel=(5, 5)),
        layers.Pooling(name="pool1", kernel=(2, 2)),
        layers.Convolution(name="conv2", n_filter=50, kernel=(5, 5)),
        layers.Pooling(name="pool2", kernel=(2, 2)),
        layers.InnerProduct(name="ip1", output_dim=VALIDATE_EVERY, neuron="relu"),
        layers.InnerProduct(name="ip2", output_dim=10),
        layers.SoftmaxLoss(name="loss", bottoms=["ip2", "label"]),
        layers.Accuracy(name="accuracy", bottoms=["ip2", "label"]),
    ]
    method = SGD(lr=schedules.Inv(0.01, gamma=1e-4, power=0.75), momentum=0.9, weight_decay=5e-4)
    return Solver(Net(lenet, backend), method, validate_every=VALIDATE_EVERY)


def open_net(path: Path, rows: Rows, weights: Path | None, backend: str | None, trained: bool = True) -> Net:
    """`rows` and `weights` are for a Caffe net. Unless it need not be `trained`, it must have weights."""
    if not _is_caffe(path, weights or rows.classes):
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


def open_solver(
    path: Path,
    rows: Rows,
    weights: Path | None,
    backend: str | None,
    method: Method | None,
    snapshots: Path | None,
    validate_every: int | None,
    callbacks: Sequence[Callback],
) -> tuple[Solver, int | None]:
    """A solver, and the total if the file gives one. What is None comes from the file."""
    options: dict[str, Any] = {"snapshots": snapshots, "callbacks": list(callbacks)}
    if _is_caffe(path, weights or rows.classes):
        plan = caffe.read_caffe_solver(path)
        if not rows.train and (rows.test or rows.batch_size or rows.datasets or rows.matlab):
            raise ConfigError("--test-data, --batch-size, --dataset and --matlab need --data, to replace the file's.")
        net = plan.net(weights, rows.in_place_of(*plan.own_data()), backend, classes=rows.classes)
        options = plan.options | options | {"snapshots": snapshots or plan.snapshot_prefix}
        method, total = method or plan.method, plan.max_iter or None
    else:
        net, own_method = _saved_start(as_path(path), rows, backend, options)
        method, total = method or own_method(), None
    if options["snapshots"] is None:
        raise ConfigError("The trained weights need a place. Give --snapshots FOLDER.")
    usual = options.get("validate_every", VALIDATE_EVERY) if net.test_data else None
    options["validate_every"] = usual if validate_every is None else validate_every
    return Solver(net, method, **options), total


def _saved_start(path: Path, rows: Rows, backend: str | None, options: dict[str, Any]) -> tuple[Net, Any]:
    """The net with its rows, and a function that gives the run's method. A run's own settings go into `options`."""
    newest = Folder(path).newest(lambda message: None) if path.is_dir() else None  # the solver reports any damage
    start = newest[0] if newest else path
    saved, settings = load(start, backend), {"batch_size": BATCH_SIZE, "shuffle": True}
    header = (newest[1] if newest else file.read(Folder(path).best if path.is_dir() else path)).header
    if not rows.train:
        raise ConfigError(f"{shown(path)} names no data, as no model or snapshot does. Give --data.")
    if "solver" in header:
        with file.understood(start):
            settings = header["experiment"]["settings"]
            options |= {name: settings[name] for name in ("clip_norm", "freeze", "accumulate")}
            keys = [key.rpartition(" ")[0] for key in header["solver"]["callbacks"]]
        if path.is_dir() and options["snapshots"] is None:
            options["snapshots"] = path
        else:
            options["resume_from"] = path
        # `load` prefers best.h5, so it must not fall behind.
        best = [KeepBest(key.partition(" ")[2]) for key in keys if key.startswith("KeepBest ")]
        if best and not rows.test:
            raise ConfigError(f"{shown(path)} keeps its best weights, which takes test data. Give --test-data.")
        options["callbacks"] += best

    def own_method() -> Method:
        if "method" not in settings:
            raise ConfigError(f"{shown(path)} is a model, and holds no method. Give one: --method adam --lr 0.001.")
        return rebuild(settings["method"], {}, [Method, schedules.Schedule])

    size = settings["batch_size"] if rows.batch_size is None else rows.batch_size
    data = [
        data_layer(saved, source, rows.datasets, rows.matlab, phase, batch_size=size, shuffle=settings["shuffle"])
        for phase, source in rows.sources.items()
    ]
    rest = [layer for layer in saved.layers if not isinstance(layer, DataLayer)]
    net = Net([*data, *rest], saved.backend, saved.seed, saved.classes)
    net.parameters.update(saved.parameters)
    return net, own_method


def _is_caffe(path: Path, has_options: object) -> bool:
    if ".caffemodel" in path.suffixes:
        raise ConfigError(f"{shown(path)} holds Caffe's weights alone. Give the .prototxt, and this file as --weights.")
    found = path.suffix.lower() in (".prototxt", ".pbtxt") or (
        path.suffix.lower() not in (".h5", ".hdf5") and path.is_file() and not h5py.is_hdf5(path)
    )
    if has_options and not found:
        raise ConfigError(f"--weights and --class are for Caffe's files, and {shown(path)} is not one.")
    return found
