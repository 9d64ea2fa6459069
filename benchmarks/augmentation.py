"""What flip, affine and intensity together add to a training step. `python benchmarks/augmentation.py [net ...]`

Where there is a label for each position, the mask moves too. Each net takes turns with its plain twin.
"""

import statistics
import sys
import time

import in_minidl
import nets
import numpy as np
import specs
from run import header, row

import minidl as md

TURNS, SECONDS_A_TURN = 7, 0.3


def of_spec(spec):
    return spec.data(), spec.batch, in_minidl.translated(specs.chain(spec.layers, spec.row), "x")


def volumes():
    random = np.random.default_rng(0)
    data = random.standard_normal((8, 1, 48, 48, 48), np.float32), random.integers(3, size=(8, 48, 48, 48))
    return data, 2, [md.models.UNet(name="unet", bottoms="x", output_dim=3, rank=3, depth=3, n_filter=16)]


NETS = {
    "vgg": lambda: of_spec(nets.NETS["vgg"]),
    "unet": lambda: of_spec(nets.SECOND_SUITE["unet"]),
    "unet3d": volumes,
}


def stepper(data, batch_size, body, augmented):
    """A function that trains for some more steps, and gives the seconds that each took."""
    count = 2 if data[1].ndim > 1 else 1
    given, flipped, moved = ["data", "label"][:count], ["flipped", "flipped_mask"][:count], ["moved", "mask"][:count]
    changes = [
        md.RandomFlip(bottoms=given, tops=flipped),
        md.RandomAffine(bottoms=flipped, tops=moved, rotate=30, scale=0.2, shift=0.1),
        md.RandomIntensity(name="x", scale=0.2, shift=0.1, noise=0.1),
    ]
    loss = md.SoftmaxLoss(bottoms=[body[-1].name, "mask" if augmented and count == 2 else "label"])
    first = changes if augmented else [md.Identity(name="x")]
    net = md.Net([md.MemoryData(data=data, batch_size=batch_size), *first, *body, loss])
    solver = md.Solver(net, md.SGD(specs.RATE, momentum=specs.MOMENTUM), progress=False)

    def seconds(steps):
        began = time.perf_counter()
        solver.solve(max_iter=solver.iteration + steps)
        return (time.perf_counter() - began) / steps

    seconds(2)
    return seconds


if __name__ == "__main__":
    header("Augmentation: ms for a step", "net", "plain", "augmented", "added")
    for name in sys.argv[1:] or NETS:
        pair = [stepper(*NETS[name](), augmented) for augmented in (False, True)]
        steps = max(3, round(SECONDS_A_TURN / pair[0](3)))
        turns = [[seconds(steps) for seconds in pair] for _ in range(TURNS)]
        plain, augmented = (1e3 * statistics.median(each) for each in zip(*turns, strict=True))
        row(name, plain, augmented, f"{augmented / plain - 1:.1%}")
