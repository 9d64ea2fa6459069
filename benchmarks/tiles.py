"""Tiled prediction on a large volume, against MONAI's sliding window with the same net, weights and blending.

python benchmarks/tiles.py [--size 512 512 300] [--overlap 0.5] [--net nnunet]

Each run has a process of its own. The memory is its peak, less what it held with its libraries and the input.
The default takes about two minutes; the time grows with the volume, and with 1 / (1 - overlap)³.
"""

import argparse
import json
import subprocess
import sys
import threading
import time

import numpy as np
import psutil

CLASSES, TILE = 3, (64, 64, 64)
FILTERS = {"small": (8, 3), "nnunet": (32, 5)}  # at the first level, and the number of levels
RUNS = ["minidl predict", "minidl classify", "minidl evaluate", "MONAI 1", "MONAI 1 channels-last", "MONAI 4"]


def dynunet(name):
    """MONAI's name for nnU-Net's net."""
    import torch
    from monai.networks.nets import DynUNet

    torch.manual_seed(0)
    width, depth = FILTERS[name]
    filters = [min(320, width << level) for level in range(depth)]
    return DynUNet(3, 1, CLASSES, [3] * depth, [1] + [2] * (depth - 1), [2] * (depth - 1), filters).eval()


def in_monai(options, batch, channels_last=False):
    import torch
    from monai.inferers import sliding_window_inference

    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    module = dynunet(options.net).to(memory_format=layout)

    @torch.inference_mode()
    def call(x, label):
        scores = sliding_window_inference(torch.from_numpy(x), TILE, int(batch), module, options.overlap, "gaussian")
        return scores.softmax(1).numpy()

    return call


def in_minidl(options, method):
    import torch

    import minidl as md

    tile = np.zeros((1, 1, *TILE), np.float32)
    model = md.from_torch(dynunet(options.net), torch.from_numpy(tile))
    data = md.MemoryData(data=[tile, tile[:, 0]], batch_size=1)
    net = md.Net([data, model, md.SoftmaxLoss(bottoms=["model", "label"])])
    run = getattr(net, method)
    return lambda x, label: run((x, label) if method == "evaluate" else x, tile=TILE, overlap=options.overlap)


def measured(options):
    engine, *details = options.run.split()
    call = (in_minidl if engine == "minidl" else in_monai)(options, *details)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 1, *options.size), np.float32)
    label = rng.integers(CLASSES, size=(1, *options.size), dtype=np.uint8)
    process, peak, done = psutil.Process(), 0, threading.Event()
    before = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    call(x[..., :64, :64, :96], label[..., :64, :64, :96])  # compiles
    start = time.perf_counter()
    result = call(x, label)
    seconds = time.perf_counter() - start
    peak = max(peak, process.memory_info().rss)
    done.set()
    is_array = isinstance(result, np.ndarray)
    sample = result[..., ::31, ::29, ::23].tolist() if is_array and result.ndim == 5 else None
    return {"seconds": seconds, "bytes": peak - before, "result": result.nbytes if is_array else 0, "sample": sample}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, nargs=3, default=[256, 192, 150])
    parser.add_argument("--overlap", type=float, default=0.5)
    parser.add_argument("--net", choices=FILTERS, default="small")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS, help="MONAI's number is its tiles in a batch")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(json.dumps(measured(options)))
        return
    print(f"{'×'.join(map(str, options.size))}, tiles of 64³, overlap {options.overlap}, net {options.net}\n")
    print("| | seconds | MB beyond the input | of which the result | largest difference from the first |")
    print("|---|---|---|---|---|")
    first = None
    for run in options.only:
        output = subprocess.run([sys.executable, *sys.argv, "--run", run], stdout=subprocess.PIPE, check=True).stdout
        found = json.loads(output.splitlines()[-1])
        first = first or found["sample"]
        difference = f"{abs(np.subtract(first, found['sample'])).max():.0e}" if found["sample"] else ""
        sizes = " | ".join(f"{found[name] / 1e6:,.0f}" for name in ("bytes", "result"))
        print(f"| {run} | {found['seconds']:.2f} | {sizes} | {difference} |", flush=True)


if __name__ == "__main__":
    main()
