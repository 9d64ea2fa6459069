"""Small nets and comparisons that the tests of training share."""

from dataclasses import dataclass

import numpy as np

import minidl as md
from minidl.graph import ops


def signals(rows=40, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.integers(0, 2, rows)
    data = rng.normal(size=(rows, 1, 20)) + label[:, None, None] * np.sin(np.arange(20))
    return [data.astype(np.float32), label]


def classifier(backend="reference", seed=0, data=None, extra=(), pool=2, neuron="relu", test=None, **reading):
    """Shuffled batches, running statistics and random numbers: all that a resume must get right."""
    layers = [
        md.MemoryData(name="train", data=data or signals(), **{"batch_size": 6, **reading}),
        md.MemoryData(name="test", data=test or signals(25, seed=1), batch_size=10, phase="test"),
        md.Convolution(name="conv1", n_filter=4, kernel=(3,), bias=False, bottoms="data"),
        md.BatchNorm(name="norm", neuron=neuron),
        md.Pooling(name="pool1", kernel=(pool,)),
        md.Dropout(name="drop", ratio=0.2),
        *extra,
        md.InnerProduct(name="ip1", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["ip1", "label"]),
        md.Accuracy(name="accuracy", bottoms=["ip1", "label"]),
    ]
    return md.Net(layers, backend=backend, seed=seed)


def recordings(rows=20, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.integers(0, 2, rows)
    return [[rng.normal(each, size=(2, rng.integers(4, 20))).astype(np.float32) for each in label], label]


def sequence_net(backend="reference", data=None, dropout=0.2, extra=()):
    layers = [
        md.MemoryData(name="train", data=data or recordings(), batch_size=6),
        md.MemoryData(name="test", data=recordings(9, seed=1), batch_size=10, phase="test"),
        md.Standardize(),
        md.Convolution(n_filter=4, kernel=(3,), bias=False),
        md.BatchNorm(neuron="relu"),
        *extra,
        md.Dropout(ratio=dropout),
        md.GRU(output_dim=3, bidirectional=True, output="last"),
        md.InnerProduct(name="ip", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
    ]
    return md.Net(layers, backend=backend)


def table(rows=24, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(rows, 5))
    return [(data * scale).astype(np.float32), np.sin(data[:, :2]).astype(np.float32)]


def regression(backend="reference", data=None, batch_size=8, first=None, second=None, neuron="tanh", **reading):
    layers = [
        md.MemoryData(name="train", data=data or table(), batch_size=batch_size, shuffle=False, **reading),
        md.MemoryData(name="test", data=table(10, seed=1), batch_size=10, phase="test"),
        md.InnerProduct(name="ip1", output_dim=4, neuron=neuron, bottoms="data", **(first or {})),
        md.InnerProduct(name="ip2", output_dim=2, **(second or {})),
        md.SquareLoss(name="loss", bottoms=["ip2", "label"]),
    ]
    return md.Net(layers, backend=backend)


def momentum(lr=0.05):
    return md.SGD(md.schedules.Inv(lr, gamma=0.01, power=0.75), momentum=0.9, weight_decay=1e-3)


def solver(net, method=None, **settings):
    return md.Solver(net, method or momentum(), **{"progress": False, **settings})


def assert_same_bits(a, b):
    a, b = (getattr(each, "parameters", each) for each in (a, b))
    assert list(a) == list(b)
    for name in a:
        assert a[name].tobytes() == b[name].tobytes(), name


def saved_iterations(folder):
    return sorted(int(path.stem.removeprefix("iter_")) for path in folder.glob("iter_[0-9]*.h5"))


def listing(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@dataclass(frozen=True)
class Lion(md.Method):
    """A user's own method."""

    def step(self, scope, w, g):
        trend = 0.9 * scope.state("mean") + 0.1 * g
        scope.average("mean", g, 0.99)
        return w - scope.lr * ops.where(trend > 0, 1, -1)
