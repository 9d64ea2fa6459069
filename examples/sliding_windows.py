"""Train on every window of one long recording, without making a copy of each.

The recording is a memory map, and NumPy's sliding_window_view shows it as one row for each window. minidl reads
only the rows that it needs, so the 100,000 windows (200 MB as an array) never exist all at once.
"""

import argparse
import tempfile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
SAMPLES, WINDOW, SPLIT = 100_000, 256, 80_000


def vary_gain(batch, rng):
    batch["data"] *= rng.uniform(0.8, 1.25, (len(batch["data"]), 2, 1))
    return batch


with tempfile.TemporaryFile() as file:
    # Two noisy sensors on a machine that changes, now and then, between three speeds.
    rng = np.random.default_rng(0)
    state = np.repeat(rng.integers(3, size=SAMPLES // 2000), 2000)
    angle = np.cumsum(np.array([0.2, 0.3, 0.45])[state])
    recording = np.memmap(file, np.float32, "w+", shape=(SAMPLES, 2))
    recording[:] = np.stack([np.sin(angle), np.cos(2 * angle)], axis=1) + rng.normal(0, 1, (SAMPLES, 2))

    windows = sliding_window_view(recording, WINDOW, axis=0)  # (windows, sensors, time)
    labels = state[WINDOW // 2 :][: len(windows)]  # the state at each window's centre
    data = [windows, labels]

    # Neighbouring windows overlap, so split by time and leave a gap: a random split would test on training samples.
    layers = [
        md.MemoryData(name="train", data=data, rows=slice(0, SPLIT - WINDOW), batch_size=32, transform=vary_gain),
        md.MemoryData(name="test", data=data, rows=slice(SPLIT, None, 16), batch_size=100, phase="test"),
        md.Convolution(name="conv1", n_filter=16, kernel=(15,), stride=2, neuron="relu"),
        md.Convolution(name="conv2", n_filter=16, kernel=(7,), stride=2, neuron="relu"),
        md.GlobalPooling(name="mean"),
        md.InnerProduct(name="scores", output_dim=3),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
        md.Accuracy(name="accuracy", bottoms=["scores", "label"]),
    ]
    net = md.Net(layers, backend=args.backend)
    md.Solver(net, md.Adam(lr=3e-3)).solve(max_iter=500)
    report = net.evaluate()
print(report)
