"""Every version must load and resume the files in format_1/. They are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import minidl as md

FOLDER = Path(__file__).with_name("format_1")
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


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_it_loads_and_resumes(tmp_path, backend):
    expected = np.load(FOLDER / "expected.npz")
    for name in ("best", "iter_000010"):
        np.testing.assert_allclose(md.load(FOLDER / f"{name}.h5", backend).predict(DATA), expected[name], atol=1e-5)
    solver = training(shutil.copytree(FOLDER, tmp_path / "run"), backend)
    assert solver.iteration == 10
    history = solver.solve(max_iter=20)
    np.testing.assert_allclose(history.loss, expected["loss"], rtol=1e-4)
    np.testing.assert_allclose(history.validation["loss"], expected["validation"], rtol=1e-4)
