"""Draws the images of pictures.md and explaining.md: `python docs/make_pictures.py`."""

from pathlib import Path

import numpy as np

import minidl as md
from minidl.cli.solvers import demo_solver

folder = Path(__file__).parent / "images"

lenet = demo_solver()
solver = md.Solver(lenet.net, lenet.method, validate_every=100)
solver.solve(max_iter=2000).plot().savefig(folder / "history.png", dpi=100)
solver.net.evaluate().plot().savefig(folder / "confusion.png", dpi=100)
solver.net.plot_filters().savefig(folder / "filters.png", dpi=100)
solver.net.diagram().save(folder / "lenet.svg")

branches = [
    md.Input(name="ecg", shape=(12, 360)),
    md.Convolution(name="stem", n_filter=32, kernel=(7,), pad="same", neuron="relu"),
    md.Convolution(name="narrow", n_filter=16, kernel=3, pad="same", neuron="relu"),
    md.Convolution(name="wide", n_filter=16, kernel=15, pad="same", neuron="relu", bottoms="stem"),
    md.Concat(name="both", bottoms=["narrow", "wide"]),
    md.ElementWise(name="sum", bottoms=["both", "stem"], neuron="relu"),
    md.GlobalPooling(name="mean"),
    md.InnerProduct(name="scores", output_dim=5),
]
md.Net(branches).diagram().save(folder / "branches.svg")

random = np.random.default_rng(0)
down, across = np.mgrid[:64, :64][:, None] - random.uniform(24, 40, (2, 4, 1, 1))
masks = (np.hypot(down, across / 2) < 10).astype(int) + (np.hypot(down, across - 8) < 5)
scans = [
    md.MemoryData(data=(masks + random.normal(0, 0.4, masks.shape), masks), batch_size=4),
    md.RandomAffine(rotate=45, scale=0.2, bottoms=["data", "label"], tops=["turned", "mask"]),
    md.RandomIntensity(name="scan", shift=0.5),
    md.Convolution(name="scores", n_filter=3, kernel=(1, 1)),
    md.DiceLoss(bottoms=["scores", "mask"]),
]
md.Net(scans).plot_batch().savefig(folder / "batch.png", dpi=70)

x, y = random.normal(size=(256, 1, 60)), np.arange(256) % 2
x[y == 1, :, 40:45] += 3
bumps = [
    md.MemoryData(data=(x, y), batch_size=32),
    md.Convolution(n_filter=8, kernel=(5,), pad=2, neuron="relu"),
    md.GlobalPooling(),
    md.InnerProduct(name="scores", output_dim=2),
    md.SoftmaxLoss(bottoms=["scores", "label"]),
]
solver = md.Solver(md.Net(bumps), md.Adam(0.02))
solver.solve(max_iter=100)
solver.net.plot_explanation(x, "gradcam", target=1, rows=4).savefig(folder / "explanation.png", dpi=80)
