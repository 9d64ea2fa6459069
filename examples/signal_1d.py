"""Find a rare event in 1-D signals that are streamed from a list of HDF5 files.

Only 6% of the signals hold the event, so a net that never finds one is right 94% of the time. The report shows
each class's recall beside that figure, and class_weights="balanced" makes the rare class count.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
rng = np.random.default_rng(0)


def write_shard(path, rows):
    """Slow waves with noise, in a converter's raw counts. An event is a short, fast burst at any time."""
    time = np.arange(360)
    label = rng.random(rows) < 0.06
    wave = np.sin(time * rng.uniform(0.02, 0.1, (rows, 1)) + rng.uniform(0, 7, (rows, 1)))
    burst = np.sin(time * 1.2) * np.exp(-(((time - rng.uniform(30, 330, (rows, 1))) / 12) ** 2))
    signal = wave + label[:, None] * burst + rng.normal(0, 0.3, (rows, 360))
    with h5py.File(path, "w") as file:
        file["data"], file["label"] = (2048 + 400 * signal).astype(np.int16), label


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    names = [f"day{day}.h5" for day in range(6)]
    for name in [*names, "test.h5"]:
        write_shard(folder / name, rows=2000)
    (folder / "train.txt").write_text("\n".join(names))

    layers = [
        md.HDF5Data(name="train", source=folder / "train.txt", batch_size=64),
        md.HDF5Data(name="test", source=folder / "test.h5", batch_size=100, phase="test"),
        md.Standardize(name="signal", bottoms=["data"]),
        md.Convolution(name="conv1", n_filter=16, kernel=9, neuron="relu"),
        md.Pooling(name="pool1", kernel=4),
        md.Convolution(name="conv2", n_filter=32, kernel=5, neuron="relu"),
        md.GlobalPooling(name="anywhere", mode="max"),
        md.InnerProduct(name="scores", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"], class_weights="balanced"),
        md.Accuracy(name="accuracy", bottoms=["scores", "label"]),
    ]
    net = md.Net(layers, backend=args.backend)
    md.Solver(net, md.SGD(lr=0.01, momentum=0.9)).solve(epochs=3)
    report = net.evaluate()
print(report)
