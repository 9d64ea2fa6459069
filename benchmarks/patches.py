"""Training a 3-D U-Net on patches of scans on disk: the peak memory, and the speed against scans in memory.

    python benchmarks/patches.py [--gigabytes 10] [--steps 30]

The scans are int16, about 250 x 512 x 512, with masks. The file is written to TMPDIR, and then read from the page cache
as far as it fits. The run from the file standardizes, checks every label and takes snapshots. The run from memory
holds only four of the scans, since a step does not depend on their number.
"""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from data import in_new_process, peak_memory

import minidl as md

OPTIONS = {"batch_size": 2, "patch": (64, 64, 64), "foreground": 0.33}


def write(path, gigabytes):
    mask = np.zeros((270, 512, 512), np.uint8)
    mask[80:160, 150:300, 150:300], mask[100:120, 200:230, 200:230] = 1, 2
    scan = np.random.default_rng(0).integers(-200, 200, mask.shape, np.int16) + 100 * mask
    with h5py.File(path, "w") as file:
        for number in range(max(4, round(gigabytes * 1e9 / (3 * mask[:250].size)))):
            depth = 230 + number * 17 % 41
            file[f"data/{number}"], file[f"label/{number}"] = scan[None, :depth], mask[:depth]


def train(path, in_memory, steps):
    """The seconds up to the first step, those of each later one, and the peak memory."""
    layer = md.HDF5Data(source=path, **OPTIONS)
    if in_memory:
        with h5py.File(path) as file:
            layer = md.MemoryData(data=[[file[f"{top}/{n}"][()] for n in range(4)] for top in layer.tops], **OPTIONS)
    start, ends = time.perf_counter(), []
    unet = md.models.UNet(name="scores", output_dim=3, rank=3, depth=3, n_filter=16)
    net = md.Net([layer, md.Standardize(), unet, md.SoftmaxLoss(bottoms=["scores", "label"])])
    with tempfile.TemporaryDirectory() as run:
        clock = md.Every(1, lambda _: ends.append(time.perf_counter()))
        md.Solver(net, md.SGD(0.01), snapshots=run, callbacks=[clock], progress=False).solve(max_iter=steps + 10)
    return ends[0] - start, (ends[-1] - ends[-1 - steps]) / steps, peak_memory()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "scans.h5"), args.gigabytes)
        print("| scans | to the first step, s | step, ms | speed | peak memory, MB |\n|---|---|---|---|---|")
        runs = {"in memory": True, f"{path.stat().st_size / 1e9:.1f} GB on disk": False}
        runs = {name: in_new_process(train, path, in_memory, args.steps) for name, in_memory in runs.items()}
        for name, (first, step, peak) in runs.items():
            print(f"| {name} | {first:.1f} | {step * 1e3:.0f} | {runs['in memory'][1] / step:.0%} | {peak / 1e6:.0f} |")


if __name__ == "__main__":
    main()
