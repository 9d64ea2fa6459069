"""A 3-D U-Net that marks faint lesions, voxel by voxel, in noisy volumes of 32×36×11."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
rng = np.random.default_rng(0)
SHAPE = (32, 36, 11)


def make_volumes(count):
    """Each has two ellipsoids that are no brighter than the noise is strong."""
    grid = np.moveaxis(np.indices(SHAPE), 0, -1)
    masks = np.zeros((count, *SHAPE), bool)
    for mask in masks:
        for _ in range(2):
            centre, radii = rng.uniform(0.2, 0.8, 3) * SHAPE, rng.uniform((4, 4, 2), (8, 8, 4))
            mask |= (((grid - centre) / radii) ** 2).sum(axis=-1) < 1
    return (masks + rng.normal(0, 1, masks.shape)).astype(np.float32), masks


def convolution(name, n_filter):
    return md.Convolution(name=name, n_filter=n_filter, kernel=(3, 3, 3), pad=1, neuron="relu")


def up_to(skip, n_filter):
    """Pooling rounds 11 up to 6, which doubles to 12: so cut to the size of the blob to be joined."""
    return [
        md.Deconvolution(name=f"{skip}_up", n_filter=n_filter, kernel=2, stride=2, neuron="relu"),
        md.Crop(name=f"{skip}_cut", like=skip),
        md.Concat(name=f"{skip}_joined", bottoms=[skip, f"{skip}_cut"]),
        convolution(f"{skip}_out", n_filter),
    ]


volumes, masks = make_volumes(20)
layers = [
    md.MemoryData(name="train", data=make_volumes(100), batch_size=2),
    md.MemoryData(name="test", data=[volumes, masks], batch_size=4, phase="test"),
    convolution("fine", 8),
    md.Pooling(name="pool1", kernel=2),
    convolution("middle", 16),
    md.Pooling(name="pool2", kernel=2),
    convolution("coarse", 32),
    *up_to("middle", 16),
    *up_to("fine", 8),
    md.Convolution(name="scores", n_filter=2, kernel=1),
    md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
]
net = md.Net(layers, backend=args.backend)
md.Solver(net, md.Adam(lr=md.schedules.Cosine(5e-3, 200))).solve(max_iter=200)
print(net.evaluate())

found = net.classify(volumes) == 1
dice = 2 * (found & masks).sum() / (found.sum() + masks.sum())
print(f"Dice overlap with the true masks: {dice:.3f}")
