"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research) as 70,000 PNG files: packing them, and a ResNet."""

import argparse
import gzip
import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import minidl as md

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
EXAMPLE = Path(__file__).parents[1] / "examples" / "image_folders.py"


def write_pngs(source: Path, folder: Path) -> None:
    for prefix, part in ("train", "train"), ("t10k", "test"):
        images = np.frombuffer(gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), "u1")[16:]
        labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for name in CLASSES:
            (folder / part / name).mkdir(parents=True)
        for number, (image, label) in enumerate(zip(images.reshape(-1, 28, 28), labels, strict=True)):
            Image.fromarray(image).save(folder / part / CLASSES[label] / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idx", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four IDX files")
    parser.add_argument("--train", action="store_true", help="also run examples/image_folders.py on them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_pngs(args.idx, folder := Path(scratch))
        start = time.perf_counter()
        for part in ("train", "test"):
            md.pack(folder / part, folder / f"{part}.h5")
        rows = [f"| Packing 70,000 PNG files | {time.perf_counter() - start:.1f} | |"]
        if args.train:
            sys.argv, start = [str(EXAMPLE), "--folder", scratch], time.perf_counter()
            accuracy = runpy.run_path(str(EXAMPLE))["report"]["accuracy"]
            rows.append(f"| Packing, training and testing | {time.perf_counter() - start:.0f} | {accuracy:.2%} |")
    print("| | seconds | test accuracy |", "|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
