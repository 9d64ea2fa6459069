"""Classify images that lie in a subfolder for each class, and write a table with the class of each new file."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
parser.add_argument("--folder", type=Path, help="has train/ and test/, each with a subfolder for each class")
args = parser.parse_args()
rng = np.random.default_rng(0)


def draw_shapes(folder, count):
    """Noisy outlines of many sizes, as JPEG and PNG, in colour and in grey."""
    for number in range(count):
        size, shape = rng.integers(40, 80), ("ellipse", "rectangle", "line")[number % 3]
        image = Image.fromarray(rng.integers(0, 128, (size, size, 3), np.uint8))
        box = size * rng.uniform((0.05, 0.05, 0.6, 0.6), (0.4, 0.4, 0.95, 0.95))
        getattr(ImageDraw.Draw(image), shape)(box.tolist(), width=3)
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.convert("RGB" if number % 5 else "L").save(folder / shape / f"{number}.{'jpg' if number % 2 else 'png'}")


with tempfile.TemporaryDirectory() as scratch:
    work, folder = Path(scratch), args.folder or Path(scratch)
    if args.folder is None:
        draw_shapes(folder / "train", 450)
        draw_shapes(folder / "test", 90)

    md.pack(folder / "train", work / "train.h5", resize=28)
    md.pack(folder / "test", work / "test.h5", like=work / "train.h5")
    classes = list(md.inspect(work / "train.h5")["datasets"]["label"]["classes"])

    layers = [
        md.HDF5Data(source=work / "train.h5", batch_size=64),
        md.Rescale(scale=1 / 255),
        md.RandomFlip(axes=-1),
        md.models.ResNet(name="scores", output_dim=len(classes), n_filter=16, small=True),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"], smoothing=0.1),
        md.Accuracy(name="accuracy", bottoms=["scores", "label"]),
    ]
    net = md.Net(layers, backend=args.backend, classes=classes)
    rate = md.schedules.WarmUp(md.schedules.Polynomial(0.12, epochs=7), epochs=1)
    md.Solver(net, md.Nesterov(rate, momentum=0.9, weight_decay=5e-4)).solve(epochs=7)
    report = net.evaluate(work / "test.h5")
    print(report)

    # The net reads these files as the training ones were read: in colour or grey, and resized.
    md.write_predictions(net, folder / "test", work / "classes.csv")
    table = (work / "classes.csv").read_text(encoding="utf-8").splitlines()
    print(*table[:3], sep="\n")
