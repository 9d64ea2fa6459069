"""Draws the images of pictures.md: `python docs/make_pictures.py`."""

from pathlib import Path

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
