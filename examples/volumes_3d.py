"""Tell balls, rods and discs apart in noisy 3-D volumes, at any place and in any direction."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
rng = np.random.default_rng(0)
RADII = {"ball": (3.5, 3.5), "rod": (7, 2.2), "disc": (1.5, 5.5)}  # along and across the shape's axis


def make_volumes(count):
    names = rng.choice(list(RADII), count)
    grid = np.moveaxis(np.indices((16, 16, 16)), 0, -1)
    volumes = rng.normal(0, 0.3, (count, 16, 16, 16)).astype(np.float32)
    for volume, name in zip(volumes, names, strict=True):
        offset, axis = grid - rng.uniform(6, 9, 3), rng.normal(size=3)
        along = (offset @ axis) ** 2 / (axis @ axis)
        across = (offset**2).sum(axis=-1) - along
        volume += along / RADII[name][0] ** 2 + across / RADII[name][1] ** 2 < 1
    return volumes, names


train, test = make_volumes(1200), make_volumes(300)
layers = [
    md.MemoryData(name="train", data=train, batch_size=16),
    md.MemoryData(name="test", data=test, batch_size=50, phase="test"),
    md.Convolution(name="conv1", n_filter=16, kernel=(3, 3, 3), pad=1, bias=False),
    md.BatchNorm(name="norm1", neuron="relu"),
    md.Pooling(name="pool1", kernel=2),
    md.Convolution(name="conv2", n_filter=16, kernel=3, pad=1, bias=False),
    md.BatchNorm(name="norm2", neuron="relu"),
    md.Pooling(name="pool2", kernel=2),
    md.Convolution(name="conv3", n_filter=32, kernel=3, pad=1, bias=False),
    md.BatchNorm(name="norm3", neuron="relu"),
    md.GlobalPooling(name="mean"),
    md.InnerProduct(name="scores", output_dim=3),
    md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
    md.Accuracy(name="accuracy", bottoms=["scores", "label"]),
]
net = md.Net(layers, backend=args.backend, classes=list(RADII))
md.Solver(net, md.Adam(lr=md.schedules.Cosine(3e-3, 400))).solve(max_iter=400)

report = net.evaluate()
print(report)
print("The first test volumes are taken for", net.classify(test[0][:5]), "and are", test[1][:5])
