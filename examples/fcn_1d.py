"""A fully convolutional classifier of waveforms. With no inner product, it takes signals of any length."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
rng = np.random.default_rng(0)
KINDS = ["sine", "square", "sawtooth"]


def make_signals(count, length):
    kind = rng.integers(3, size=count)
    cycle = (np.arange(length) / rng.uniform(15, 40, (count, 1)) + rng.random((count, 1))) % 1
    shapes = np.stack([np.sin(2 * np.pi * cycle), np.sign(cycle - 0.5), 2 * cycle - 1])
    signals = shapes[kind, np.arange(count)] * rng.uniform(0.7, 1.4, (count, 1))
    return signals + rng.normal(0, 0.3, (count, length)), np.array(KINDS)[kind]


def block(index, n_filter, kernel):
    return [
        md.Convolution(name=f"conv{index}", n_filter=n_filter, kernel=(kernel,), pad="same", bias=False),
        md.BatchNorm(name=f"norm{index}", neuron="relu"),
    ]


layers = [
    md.MemoryData(name="train", data=make_signals(3000, 128), batch_size=16),
    md.MemoryData(name="test", data=make_signals(600, 128), batch_size=100, phase="test"),
    *block(1, 32, 8),
    *block(2, 64, 5),
    *block(3, 32, 3),
    md.Convolution(name="votes", n_filter=3, kernel=1),
    md.GlobalPooling(name="scores"),
    md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
    md.Accuracy(name="accuracy", bottoms=["scores", "label"]),
]
net = md.Net(layers, backend=args.backend, classes=KINDS)
md.Solver(net, md.Adam(lr=md.schedules.Cosine(3e-3, 400))).solve(max_iter=400)

report = net.evaluate()
print(report)
signals, kinds = make_signals(200, 500)
longer = np.mean(net.classify(signals) == kinds)
print(f"On signals of 500 samples, where it learnt from 128, it gets {longer:.1%} right.")
