"""Format 1 stored Caffe's layers as classes of their own. The files in format_1/ are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import minidl as md

FOLDER = Path(__file__).with_name("format_1")
DATA = np.sin(np.arange(12 * 2 * 8 * 7) ** 2 / 7).round(3).reshape(12, 2, 8, 7)
TOPS = ("loss", "mean", "fold", "best", "above")


def training(folder):
    pytest.importorskip("google.protobuf")
    data = [md.MemoryData(data=[DATA, np.arange(12) % 3], batch_size=4)]
    with pytest.warns(UserWarning, match="mean_file"):
        net = md.from_caffe(FOLDER / "net.prototxt", data=data, backend="reference")
    return md.Solver(net, md.SGD(0.05, momentum=0.9, weight_decay=0.01), snapshots=folder, progress=False)


@pytest.mark.parametrize("file", ["model.h5", "iter_000003.h5"])
def test_it_predicts_the_same(file):
    net, expected = md.load(FOLDER / file, "reference"), np.load(FOLDER / "expected.npz")
    for top in TOPS:
        np.testing.assert_allclose(net.predict(DATA, top), expected[top], atol=1e-6)


def test_it_resumes(tmp_path):
    solver, expected = training(shutil.copytree(FOLDER, tmp_path / "run")), np.load(FOLDER / "expected.npz")
    assert solver.iteration == 3
    np.testing.assert_allclose(solver.solve(max_iter=6).loss, expected["losses"], rtol=1e-6)
    np.testing.assert_allclose(solver.net.predict(DATA), expected["resumed"], atol=1e-6)
