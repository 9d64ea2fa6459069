"""How fast training runs from each kind of storage, and how much memory a very large dataset takes.

    python benchmarks/data.py [--nets mlp lenet] [--rows 200000] [--seconds 3] [--rounds 3] [--no-large]

Every measurement has a process of its own, and the kinds of storage take turns. The rows are MNIST's, repeated
and stored as float32. By default they are too many to be held in memory, so the files really are streamed; they
are read from the page cache, since they were just written. The files take about 3.5 GB, in TMPDIR.

The bound for gzip is the step from memory, plus the time that zlib takes for a batch divided by the cores.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

import minidl as md
from minidl.system import default_threads

SHARDS = 1000
BATCH = {"mlp": 128, "lenet": 64}
SOURCES = {"memory": None, "plain file": "plain.h5", "gzip chunks": "gzip.h5", "1,000 shards": "shard*.h5"}
LARGE_ROWS = 2**31 // 784 + 1000


def build(kind, data, backend):
    if kind == "mlp":
        body = [md.InnerProduct(name=f"ip{index}", output_dim=512, neuron="relu") for index in (1, 2)]
    else:
        body = [
            md.Convolution(name="conv1", n_filter=20, kernel=(5, 5)),
            md.Pooling(name="pool1", kernel=2),
            md.Convolution(name="conv2", n_filter=50, kernel=5),
            md.Pooling(name="pool2", kernel=2),
            md.InnerProduct(name="ip1", output_dim=500, neuron="relu"),
        ]
    head = [md.InnerProduct(name="scores", output_dim=10), md.SoftmaxLoss(name="loss", bottoms=["scores", "label"])]
    return md.Net([*data, *body, *head], backend=backend)


def solver_for(net, **options):
    return md.Solver(net, md.SGD(0.001, momentum=0.9, weight_decay=5e-4), progress=False, **options)


def write(path, data, label, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=data, **storage)
        file["label"] = label


def write_sources(folder, rows):
    (images, labels), _ = md.datasets.mnist_sample()
    picked = np.arange(rows) % len(images)
    data, label = images[picked] / np.float32(256), labels[picked]
    write(folder / "plain.h5", data, label)
    write(folder / "gzip.h5", data, label, chunks=(64, 1, 28, 28), compression="gzip")
    for index, shard in enumerate(zip(np.array_split(data, SHARDS), np.array_split(label, SHARDS), strict=True)):
        write(folder / f"shard{index:04}.h5", *shard)


def data_layer(folder, source, batch_size):
    if source is not None:
        return md.HDF5Data(name="train", source=folder / source, batch_size=batch_size)
    with h5py.File(folder / "plain.h5") as file:
        return md.MemoryData(name="train", data=[file["data"][()], file["label"][()]], batch_size=batch_size)


def time_training(kind, folder, source, seconds, backend):
    """The seconds that building the net takes, and those of one iteration."""
    layer = data_layer(folder, source, BATCH[kind])
    start = time.perf_counter()
    solver = solver_for(build(kind, [layer], backend))
    building = time.perf_counter() - start

    def seconds_each(iterations):
        start = time.perf_counter()
        solver.solve(max_iter=solver.iteration + iterations)
        return (time.perf_counter() - start) / iterations

    seconds_each(10)  # compiles
    return building, seconds_each(max(10, round(seconds / seconds_each(500))))


def time_inflating(path):
    """The seconds for each row, on one core."""
    with h5py.File(path) as file:
        data = file["data"]
        height, starts = data.chunks[0], range(0, min(len(data), 8000), data.chunks[0])
        chunks = [data.id.read_direct_chunk((start, 0, 0, 0))[1] for start in starts]
        size, start = data[:height].nbytes, time.perf_counter()
    for chunk in chunks:
        zlib.decompress(chunk, bufsize=size)
    return (time.perf_counter() - start) / len(chunks) / height


def time_checking(folder, source, backend):
    """The seconds of one epoch without snapshots and with them, which digest all rows, and those of a resume."""

    def seconds(**options):
        net, start = build("mlp", [layer], backend), time.perf_counter()
        solver_for(net, **options).solve(epochs=1)
        return time.perf_counter() - start

    layer = data_layer(folder, source, 128)
    solver_for(build("mlp", [layer], backend)).solve(max_iter=1)  # compiles
    with tempfile.TemporaryDirectory() as run:
        return seconds(), seconds(snapshots=run), seconds(snapshots=run)


def write_large(path):
    (images, labels), _ = md.datasets.mnist_sample()
    with h5py.File(path, "w") as file:
        file["label"] = np.resize(labels, LARGE_ROWS)
        data = file.create_dataset("data", (LARGE_ROWS, *images.shape[1:]), np.uint8)
        for start in range(0, LARGE_ROWS, len(images)):
            data[start : start + len(images)] = images[: LARGE_ROWS - start]


def use_large(path, backend):
    """Train for an epoch, evaluate and predict. Gives the accuracy and the peak resident memory, on Linux."""
    data = [md.HDF5Data(name="train", source=path, batch_size=128), md.Rescale(name="pixels", scale=1 / 256)]
    net = build("mlp", data, backend)
    solver_for(net).solve(epochs=1)
    right = net.evaluate(path).confusion.trace()
    assert len(net.predict(path)) == LARGE_ROWS
    return right / LARGE_ROWS, peak_memory()


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend")
    parser.add_argument("--nets", nargs="*", choices=["mlp", "lenet"], default=["mlp", "lenet"])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=3, help="of each timed run")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--no-large", action="store_true", help="leave out the dataset of over 2**31 values")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if args.nets:
            write_sources(folder, args.rows)
            print(f"{args.rows:,} rows\n\n| net | storage | building, s | step, ms | speed |\n|---|---|---|---|---|")
        for kind in args.nets:
            runs = {name: [] for name in SOURCES}
            for _ in range(args.rounds):
                for name, source in SOURCES.items():
                    runs[name].append(in_new_process(time_training, kind, folder, source, args.seconds, args.backend))
            medians = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()}
            for name, (building, step) in medians.items():
                print(f"| {kind} | {name} | {building:.2f} | {step * 1e3:.3f} | {medians['memory'][1] / step:.0%} |")
            bound = medians["memory"][1] + time_inflating(folder / "gzip.h5") * BATCH[kind] / default_threads()
            reached = f"{medians['memory'][1] / bound:.0%}, of which {bound / medians['gzip chunks'][1]:.0%} is reached"
            print(f"| {kind} | the bound for gzip | | {bound * 1e3:.3f} | {reached} |")
        if args.nets:
            print("\n| storage | one epoch, s | with snapshots, s | resuming, s |\n|---|---|---|---|")
            for name, source in SOURCES.items():
                runs = [in_new_process(time_checking, folder, source, args.backend) for _ in range(args.rounds)]
                print(f"| {name} |", *(f"{statistics.median(each):.2f} |" for each in zip(*runs, strict=True)))
        if not args.no_large:
            write_large(folder / "large.h5")
            accuracy, peak = in_new_process(use_large, folder / "large.h5", args.backend)
            print(f"\n{LARGE_ROWS * 784:,} values: peak memory {peak / 1e6:.0f} MB, {accuracy:.1%} of the rows learnt")


if __name__ == "__main__":
    main()
