"""Learn the digits 5 to 9 from 300 images, on top of frozen convolutions that were trained on 0 to 4."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
train, test = md.datasets.mnist_sample()

FEATURES = [
    md.Rescale(name="pixels", scale=1 / 256, bottoms=["data"]),
    md.Convolution(name="conv1", n_filter=16, kernel=(5, 5), neuron="relu"),
    md.Pooling(name="pool1", kernel=2),
    md.Convolution(name="conv2", n_filter=32, kernel=5, neuron="relu"),
    md.Pooling(name="pool2", kernel=2),
]


def digit_net(digits, most_rows=None):
    layers = [
        md.MemoryData(
            name="train", data=train, rows=np.flatnonzero(np.isin(train[1], digits))[:most_rows], batch_size=32
        ),
        md.MemoryData(name="test", data=test, rows=np.isin(test[1], digits), batch_size=100, phase="test"),
        *FEATURES,
        md.InnerProduct(name="head", output_dim=len(digits)),
        md.SoftmaxLoss(name="loss", bottoms=["head", "label"]),
        md.Accuracy(name="accuracy", bottoms=["head", "label"]),
    ]
    return md.Net(layers, backend=args.backend, classes=digits)


first = digit_net([0, 1, 2, 3, 4])
md.Solver(first, md.Adam(lr=2e-3)).solve(epochs=3)

second = digit_net([5, 6, 7, 8, 9], most_rows=300)
with tempfile.TemporaryDirectory() as folder:
    first.save(Path(folder, "first.h5"))
    second.load_weights(Path(folder, "first.h5"), skip=["head"])
md.Solver(second, md.Adam(lr=5e-3), freeze=["conv1", "conv2"]).solve(max_iter=200)

report = second.evaluate()
print(report)
unchanged = [name for name in first.parameters if np.array_equal(first.parameters[name], second.parameters[name])]
print("Unchanged by fine-tuning:", unchanged)
