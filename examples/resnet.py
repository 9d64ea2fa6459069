"""A small residual net on handwritten digits, with two kinds of augmentation: a layer, and a function of your own."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
train, test = md.datasets.mnist_sample()


def vary_ink(batch, rng):
    """Draw all randomness from `rng`: then a resumed run sees the very same batches."""
    batch["data"] *= rng.uniform(0.6, 1.2, (len(batch["data"]), 1, 1, 1)).astype(np.float32)
    return batch


def convolution(name, n_filter, stride=1, neuron="relu"):
    return [
        md.Convolution(name=f"{name}_conv", n_filter=n_filter, kernel=(3, 3), stride=stride, pad=1, bias=False),
        md.BatchNorm(name=name, neuron=neuron),
    ]


def stage(name, n_filter):
    """Halve the image, then add a learnt correction to it."""
    return [
        *convolution(f"{name}_in", n_filter, stride=2),
        *convolution(f"{name}_a", n_filter),
        *convolution(f"{name}_b", n_filter, neuron=None),
        md.ElementWise(name=name, bottoms=[f"{name}_in", f"{name}_b"], neuron="relu"),
    ]


layers = [
    md.MemoryData(name="train", data=train, batch_size=32, transform=vary_ink),
    md.MemoryData(name="test", data=test, batch_size=100, phase="test"),
    md.Rescale(name="pixels", scale=1 / 256),
    md.Crop(name="shifted", size=(24, 24)),  # anywhere in training, the centre in tests
    *stage("stage1", 16),
    *stage("stage2", 32),
    md.GlobalPooling(name="mean"),
    md.InnerProduct(name="scores", output_dim=10),
    md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
    md.Accuracy(name="accuracy", bottoms=["scores", "label"]),
]
net = md.Net(layers, backend=args.backend)
rate = md.schedules.WarmUp(md.schedules.Cosine(0.1, 750), 50)
md.Solver(net, md.Nesterov(lr=rate, momentum=0.9, weight_decay=5e-4)).solve(max_iter=750)

report = net.evaluate()
print(report)
