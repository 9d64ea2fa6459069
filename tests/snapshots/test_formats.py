"""Every version must load and resume the files in format_1/ and format_2/. They are never written again."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import minidl as md

HERE = Path(__file__).parent
DATA = np.sin(np.arange(30 * 16) ** 2 / 7).round(3).reshape(30, 16) * 5 + 2
LABEL = np.where(DATA[:, :4].sum(axis=1) > 8, "high", "low")


def training(folder, backend):
    layers = [
        md.MemoryData(name="train", data=[DATA, LABEL], batch_size=7, rows=slice(0, 24)),
        md.MemoryData(name="test", data=[DATA, LABEL], batch_size=7, rows=slice(24, 30), phase="test"),
        md.Standardize(name="input", bottoms="data"),
        md.Convolution(name="conv", n_filter=3, kernel=(3,), bias=False),
        md.BatchNorm(name="norm", neuron=md.neurons.LeakyReLU(0.1)),
        md.Pooling(name="pool", kernel=(2,)),
        md.Dropout(name="drop", ratio=0.25),
        md.InnerProduct(name="ip", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], class_weights=[1, 2]),
        md.Accuracy(name="accuracy", bottoms=["ip", "label"]),
    ]
    net = md.Net(layers, backend=backend, seed=3, classes=["low", "high"])
    method = md.Adam(md.schedules.Step(0.02, gamma=0.5, step_size=12), weight_decay=1e-3)
    return md.Solver(net, method, snapshots=folder, validate_every=5, callbacks=[md.KeepBest("loss")], progress=False)


@dataclass(frozen=True, kw_only=True)
class Swing(md.Layer):
    def forward(self, scope, x):
        y = x * scope.parameter("gain", [x.shape[1]], 1.0)
        return md.ops.with_gradient(md.ops.tanh(y), [y], lambda g: [g / (1 + y * y)])


def flipped(batch, rng):
    return {**batch, "data": batch["data"] * rng.choice([1, 0.9], (len(batch["data"]), 1))}


def own_code(folder, keep_best=True, layer=Swing, **options):
    """A layer and a transform of the user's, a rate that follows the validations, and accumulated gradients."""
    layers = [
        md.MemoryData(name="train", data=[DATA, LABEL], batch_size=4, rows=slice(0, 24), transform=flipped),
        md.MemoryData(name="test", data=[DATA, LABEL], batch_size=7, rows=slice(24, 30), phase="test"),
        md.InnerProduct(name="hidden", output_dim=3, bottoms="data"),
        layer(name="swing"),
        md.InnerProduct(name="ip", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], class_weights="balanced"),
    ]
    method = md.SGD(md.schedules.Plateau(0.02, "loss", gamma=0.8, patience=2, min_delta=0.011), momentum=0.5)
    options |= {"validate_every": 2, "accumulate": 2, "clip_norm": 1, "keep": 1, "progress": False}
    net = md.Net(layers, "reference", classes=["low", "high"])
    return md.Solver(net, method, folder, callbacks=[md.KeepBest("loss", patience=50)] * keep_best, **options)


@pytest.fixture(params=["format_1", "format_2"])
def files(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "run")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_it_loads_and_resumes(files, backend):
    expected = np.load(files / "expected.npz")
    for name, path in [("best", files / "best.h5"), ("best", files), ("iter_000010", files / "iter_000010.h5")]:
        np.testing.assert_allclose(md.load(path, backend).predict(DATA), expected[name], atol=1e-5)
    solver = training(files, backend)
    assert solver.iteration == 10
    history = solver.solve(max_iter=20)
    np.testing.assert_allclose(history.loss, expected["loss"], rtol=1e-4)
    np.testing.assert_allclose(history.validation["loss"], expected["validation"], rtol=1e-4)


def test_a_run_with_the_users_code_that_went_on_without_keep_best(files):
    """KeepBest watched up to iteration 2, and the snapshot is of iteration 16."""
    folder = files / "own_code"
    expected = np.load(folder / "expected.npz")
    np.testing.assert_allclose(md.load(folder, "reference").predict(DATA), expected["predictions"], rtol=1e-9)

    @dataclass(frozen=True, kw_only=True)
    class Other(md.Layer):
        def forward(self, scope, x):
            return x * scope.parameter("gain", [x.shape[1]], 1.0)

    Other.__name__ = "Swing"
    with pytest.raises(md.SnapshotError, match=r"layer 'swing'.* computes something else"):
        own_code(folder, layer=Other).solve(max_iter=20)
    Other.__name__ = "Other"
    for total in (20, 30):  # the second time from a file of today's format
        history = own_code(folder).solve(max_iter=total)
    np.testing.assert_allclose(history.loss, expected["loss"], rtol=1e-9)


CROPPING = """
layer { name: "data" type: "HDF5Data" top: "data" top: "label" }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 3 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "inner" type: "Crop" bottom: "label" bottom: "conv" top: "inner" crop_param { offset: 1 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "conv" bottom: "inner" top: "loss"
        loss_param { ignore_label: 255 } }
"""


def moved_labels(folder, through):
    """Labels that format 1 fed as they were stored, since a layer lay between them and the loss."""
    images = DATA.reshape(30, 1, 4, 4) / 5
    data = md.MemoryData(data=[images, np.where(images > 1.37, 255, abs(images * 7).astype(int) % 3)], batch_size=7)
    if through == "crop":
        pytest.importorskip("google.protobuf")
        (folder / "net.prototxt").write_text(CROPPING)
        net = md.from_caffe(folder / "net.prototxt", data=[data], backend="reference")
    else:
        conv = md.Convolution(name="conv", n_filter=3, kernel=(2, 2), stride=2)
        pool = md.Pooling(name="coarse", kernel=(2, 2), bottoms="label")
        loss = md.SoftmaxLoss(name="loss", bottoms=["conv", "coarse"], ignore_label=255)
        net = md.Net([data, conv, pool, loss], "reference")
    return md.Solver(net, md.Adam(0.05), snapshots=folder, progress=False)


@pytest.mark.parametrize("through", ["pooling", "crop"])
def test_a_run_of_format_1_whose_ignored_labels_pass_through_a_layer(through, tmp_path):
    folder = shutil.copytree(HERE / "format_1" / f"labels_{through}", tmp_path / "run")
    assert moved_labels(folder, through).iteration == 4
    for total in (6, 10):  # the second time from a file of today's format
        history = moved_labels(folder, through).solve(max_iter=total)
    np.testing.assert_allclose(history.loss, np.load(folder / "losses.npy"), rtol=1e-9)
