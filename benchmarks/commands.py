"""Times each `minidl` command on a small and a large input: `python benchmarks/commands.py [word …]`.

Words pick the lines that contain them. Each line runs in a new process, after a first run that fills the kernel
cache. It needs about 2 GB in the temporary folder.
"""

import gzip
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The inputs are made in another process, since a child starts with its parent's peak memory.
ROWS = {"small": 1000, "large": 200_000}
LINES = {
    "--help": "",
    "devices": "",
    "demo": "2,000 iterations",
    "pack {size}.csv out.h5 --force": "{rows:,} rows of 100 decimals",
    "pack {size}-de.csv out.h5 --force": "{rows:,} rows with `;` and decimal commas",
    "pack {size}.npy out.h5 --force": "{rows:,} images as float32",
    "pack {size}-idx.gz out.h5 --force": "{rows:,} images",
    "fit {size}-words.csv {fresh}/model.h5 --label kind": "{rows:,} rows of 20 numbers and 2 words",
    "predict words.h5 {size}-words.csv out.csv --force": "{rows:,} rows of 20 numbers and 2 words",
    "inspect {size}.h5": "{rows:,} images",
    "train lenet.h5 --data {size}.h5 --epochs 1 --method sgd --lr 0.01 --snapshots {fresh}": "LeNet, {rows:,} images",
    "test lenet.h5 {size}.h5": "LeNet, {rows:,} images",
    "predict lenet.h5 {size}.h5 out.csv --force": "LeNet, {rows:,} images",
    "time {size}-net.h5": "{layers} convolutions",
    "draw {size}-net.h5 out.svg --force": "{layers} convolutions",
    "convert {size}-net.h5 out.onnx --force": "{layers} convolutions",
}
LAYERS = {"small": 2, "large": 100}


def make_inputs():
    import h5py
    import numpy as np
    import pandas as pd

    import minidl as md
    from minidl.cli.solvers import demo_solver

    demo_solver().net.save("lenet.h5")
    (images, labels), _ = md.datasets.mnist_sample()
    table = np.random.default_rng(0).normal(size=(1000, 100))
    text = "".join(",".join(f"{x:.5f}" for x in row) + f",{k % 3}\n" for k, row in enumerate(table))
    header = "".join(f"x{k}," for k in range(100)) + "label\n"
    for size, rows in ROWS.items():
        whole = header + text * (rows // 1000)
        Path(f"{size}.csv").write_text(whole)
        Path(f"{size}-de.csv").write_text(whole.replace(",", ";").replace(".", ","))
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(rng.normal(size=(rows, 20)).round(4)).add_prefix("x")
        frame = frame.assign(ward=rng.choice([*"abcdef"], rows), sex=rng.choice(["F", "M"], rows))
        frame.assign(kind=np.where(frame.x0 > (frame.sex == "F"), "ill", "well")).to_csv(f"{size}-words.csv")
        x = np.resize(images, (rows, 1, 28, 28))
        np.save(f"{size}.npy", x.astype(np.float32))
        Path(f"{size}-idx.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, rows, 28, 28) + x.tobytes(), 1))
        with h5py.File(f"{size}.h5", "w") as file:
            file["data"], file["label"] = x, np.resize(labels, rows)
        options = {"n_filter": 32, "kernel": (3, 3), "pad": 1, "neuron": "relu"}
        layers = [md.Convolution(name=f"conv{k}", **options) for k in range(LAYERS[size])]
        md.Net([md.Input(shape=(3, 16, 16)), *layers]).save(f"{size}-net.h5")
    measure("fit small-words.csv words.h5 --label kind")


def measure(line):
    """Seconds on the clock and on the processors, and the peak memory in MB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen([sys.executable, "-m", "minidl", *line.split()], stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            output.seek(0)
            sys.exit(f"minidl {line} failed:\n{output.read().decode()}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main(words):
    subprocess.run([sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['make_inputs']()"], check=True)
    print("| command | input | seconds | CPU seconds | peak MB |\n|---|---|--:|--:|--:|")
    for line, described in LINES.items():
        if words and not any(word in line for word in words):
            continue
        for size in ROWS if "{size}" in line else ["small"]:
            if size == "small" or "-net" in line:
                measure(line.format(size=size, fresh=tempfile.mkdtemp(dir=".")))
            wall, cpu, megabytes = measure(line.format(size=size, fresh=tempfile.mkdtemp(dir=".")))
            name = " ".join(line.split()[: 1 + line.startswith("pack")]).replace("{size}", "x")
            about = described.format(rows=ROWS[size], layers=LAYERS[size])
            print(f"| `{name}` | {about} | {wall:.1f} | {cpu:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1:])
