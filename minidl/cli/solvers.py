"""Solvers for the command line: from a Caffe solver file, a model or a run, and the demo's."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl import datasets, layers
from minidl.arguments import as_path, number
from minidl.cli.nets import Rows, is_caffe, open_model, with_scores
from minidl.data.storage import kinds
from minidl.data.tables.encoding import read_words
from minidl.errors import ConfigError, DataError
from minidl.files.folders import is_folder
from minidl.files.table import kept_datasets
from minidl.interop import caffe
from minidl.layers.data import DataLayer, HDF5Data
from minidl.net import Net, core_of
from minidl.snapshots import file
from minidl.snapshots.description import rebuild
from minidl.snapshots.folder import Folder
from minidl.solver import SGD, Callback, KeepBest, Method, Solver, schedules
from minidl.text import say, shown

BATCH_SIZE, VALIDATE_EVERY = 64, 500
_SETTINGS = ("clip_norm", "freeze", "accumulate", "average", "lr_mult", "train_only")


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
        layers.InnerProduct(name="ip1", output_dim=500, neuron="relu"),
        layers.InnerProduct(name="ip2", output_dim=10),
        layers.SoftmaxLoss(name="loss", bottoms=["ip2", "label"]),
        layers.Accuracy(name="accuracy", bottoms=["ip2", "label"]),
    ]
    method = SGD(lr=schedules.Inv(0.01, gamma=1e-4, power=0.75), momentum=0.9, weight_decay=5e-4)
    return Solver(Net(lenet, backend), method, validate_every=VALIDATE_EVERY)


def open_solver(
    path: Path,
    rows: Rows,
    weights: Path | None,
    skip: Sequence[str],
    backend: str | None,
    method: Method | None,
    snapshots: Path | None,
    validate_every: int | str | None,
    patience: int | None,
    callbacks: Sequence[Callback],
    stack: ExitStack,
) -> tuple[Solver, int | None]:
    """A solver, and the total if the file gives one. What is None comes from the file. `stack` holds packed tables."""
    options: dict[str, Any] = {"snapshots": snapshots, "callbacks": list(callbacks)}
    is_split = rows.holdout is not None or rows.group is not None
    if is_split and rows.test:
        raise ConfigError("--holdout and --group take the test rows from --data. Give those, or --test-data.")
    if is_caffe(path, weights or skip, rows.classes):
        if is_split:
            raise ConfigError("A Caffe net takes no --holdout or --group. Give --test-data.")
        plan = caffe.read_caffe_solver(path)
        if not rows.train and (rows.test or rows.batch_size or rows.datasets or rows.matlab):
            raise ConfigError("--test-data, --batch-size, --dataset and --matlab need --data, to replace the file's.")
        net = plan.net(weights, rows.in_place_of(*plan.own_data()), backend, skip=skip, classes=rows.classes)
        options = plan.options | options | {"snapshots": snapshots or plan.snapshot_prefix}
        method, total = method or plan.method, plan.max_iter or None
    else:
        (net, method), total = _saved_start(as_path(path), rows, backend, method, options, stack), None
    if options["snapshots"] is None:
        raise ConfigError("The trained weights need a place. Give --snapshots FOLDER.")
    core, best = core_of(net), [each for each in options["callbacks"] if isinstance(each, KeepBest)]
    if (best or patience is not None) and core.test.data is None:
        why = f"{shown(path)} keeps its best weights, which" if best else "--patience"
        raise ConfigError(f"{why} takes test data. Give --test-data or --holdout.")
    if patience is not None:
        metric = best[0].metric if best else next(iter(core.test.graph.losses or core.test.graph.scores), "loss")
        options["callbacks"] = [*callbacks, KeepBest(metric, patience)]
    every = "epoch" if is_split or patience else VALIDATE_EVERY
    usual = (options.get("validate_every") or every) if core.test.data else None
    options["validate_every"] = usual if validate_every is None else validate_every
    return Solver(net, method, **options), total


def _saved_start(
    path: Path, rows: Rows, backend: str | None, method: Method | None, options: dict[str, Any], stack: ExitStack
) -> tuple[Net, Method]:
    """The net with its rows, and `method` or else the run's. A run's own settings go into `options`."""
    newest = Folder(path).newest(lambda message: None) if path.is_dir() else None  # the solver reports any damage
    start = newest[0] if newest else path
    saved, settings = open_model(start, rows, backend), {"batch_size": BATCH_SIZE, "shuffle": True}
    is_onnx = path.is_file() and kinds.kind_of(path) == kinds.ONNX
    header = (
        {} if is_onnx else (newest[1] if newest else file.read(Folder(path).best if path.is_dir() else path)).header
    )
    if not rows.train:
        raise ConfigError(f"{shown(path)} names no data, as no model or snapshot does. Give --data.")
    if "solver" in header:
        with file.understood(start):
            settings = header["experiment"]["settings"]
            options |= {name: rebuild(settings[name], {}, []) for name in _SETTINGS if name in settings}
            options |= header["solver"].get("options", {})
            method = method or rebuild(settings["method"], {}, [Method, schedules.Schedule])
            keys = [key.rpartition(" ")[0] for key in header["solver"]["callbacks"]]
        if path.is_dir() and options["snapshots"] is None:
            options["snapshots"] = path
        else:
            options["resume_from"] = path
        options["callbacks"] += [KeepBest(key.partition(" ")[2]) for key in keys if key.startswith("KeepBest ")]
    if method is None:
        raise ConfigError(
            f"{shown(path)} is a model, and holds no method. Give one, with a folder and a total: "
            "--method adam --lr 0.001 --snapshots FOLDER --epochs 10."
        )

    saved = with_scores(saved, rows, "train")
    size = settings["batch_size"] if rows.batch_size is None else rows.batch_size
    data = [rows.layer(saved, phase, batch_size=size, shuffle=settings["shuffle"]) for phase in rows.sources]
    if rows.holdout is None and rows.group is None:
        data = [stack.enter_context(rows.packed(saved, layer)) for layer in data]
    else:
        data = _held_out(saved, data[0], rows, stack)
    rest = [layer for layer in saved.layers if not isinstance(layer, DataLayer)]
    net = Net([*data, *rest], saved.backend, saved.seed, saved.classes)
    core_of(net).model_files = core_of(saved).model_files
    core_of(net).read_as(core_of(saved).readings)
    stale = () if "solver" in header else core_of(net).class_shares  # "balanced" weights follow the new labels
    net.parameters.update({name: value for name, value in saved.parameters.items() if name not in stale})
    return net, method


def _held_out(net: Net, own: HDF5Data, rows: Rows, stack: ExitStack) -> list[HDF5Data]:
    """Layers of the training rows and the test rows, divided as `fit` divides them."""
    from minidl.fitting.rows import SHARE, divided, individual_in, read_groups  # not for --help

    share = SHARE if rows.holdout is None else number(None, "--holdout", rows.holdout, above=0, below=1)
    path, notes = as_path(rows.sources["train"]), list[str]()
    column = rows.group or individual_in(path, rows.table, core_of(net).columns, notes)
    keep = [column] if column and not is_folder(path) else []
    layer = stack.enter_context(rows.packed(net, own, keep=keep))
    group = kept_datasets(keep)[keep[0]] if keep and layer is not own else rows.group
    groups = read_groups(layer.source, group, notes)
    columns = layer.dataset().columns
    data, strata = columns.get("data", columns[layer.tops[0]]), None
    every = np.arange(len(data))
    for top in core_of(net).train.graph.labels:
        if columns[top].size == 1:
            strata = read_words(columns[top].widened().take(every).ravel())[0] + 1
    parts = divided(data, every, strata, groups, share, net.seed)
    if not len(parts.test):
        unit = "rows" if groups is None else "groups"
        raise DataError(" ".join([f"{shown(rows.train)} has too few {unit} to hold any out.", *notes]))
    say("\n".join([*notes, *parts.notes, f"Held out {len(parts.test):,} of {len(data):,} rows."]))
    return [replace(layer, rows=parts.train), replace(layer, name="test rows", phase="test", rows=parts.test)]
