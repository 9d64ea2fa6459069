"""Snapshots from one system, resumed on another: `exchange.py FOLDER write`, and later `exchange.py FOLDER resume`."""

import platform
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import minidl as md

HALFWAY, END = 15, 30
CLASSES = ["früh", "spät"]


def solver(folder: Path) -> md.Solver:
    """With a file, text labels, measured figures, random numbers, and starting weights that come from LAPACK."""
    layers = [
        md.HDF5Data(name="train", source=folder / "données.h5", batch_size=8),
        md.Standardize(),
        md.Convolution(n_filter=8, kernel=(3,), weight_init=md.initializers.He(), bias=False),
        md.BatchNorm(neuron="tanh"),
        md.Dropout(ratio=0.2),
        md.GRU(output_dim=8, output="last"),
        md.InnerProduct(name="scores", output_dim=2, weight_init=md.initializers.Orthogonal()),
        md.SoftmaxLoss(bottoms=["scores", "label"]),
    ]
    return md.Solver(
        md.Net(layers, "cpu", classes=CLASSES), md.SGD(0.05, momentum=0.9), snapshots=folder / "run", progress=False
    )


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    with h5py.File(folder / "données.h5", "w") as file:
        file["data"] = np.random.default_rng(0).normal(size=(60, 2, 12)) + np.arange(60)[:, None, None] % 2
        file["label"] = CLASSES * 30
    solver(folder).solve(max_iter=HALFWAY)
    np.save(folder / "losses.npy", continued(folder))


def continued(folder: Path) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        resumed = solver(shutil.copytree(folder, Path(scratch, "copy")))
        assert resumed.iteration == HALFWAY
        return resumed.solve(max_iter=END).loss


if __name__ == "__main__":
    shared, action = Path(sys.argv[1]), sys.argv[2]
    here = f"{platform.system()}-{platform.machine()}-{platform.python_version()}"
    if action == "write":
        write(shared / here)
    else:
        others = [each for each in shared.iterdir() if each.name != here]
        assert others
        for other in others:
            np.testing.assert_allclose(continued(other), np.load(other / "losses.npy"), rtol=1e-4)
            print(f"A snapshot from {other.name} resumes on {here}.")
