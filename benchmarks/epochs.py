"""A whole epoch from files with flip, affine and intensity, against MONAI (3-D patches) and torchvision (2-D).

    python benchmarks/epochs.py [volumes] [images] [--workers 0 1 2]

Both sides start from the same folder, and train the same net with the same augmentation. minidl packs the folder
once, which is timed apart. The peer gets its faster memory format, and is timed with each number of workers. MONAI is
also timed from a cache in memory, which is filled beforehand. No side's start-up or compiling counts.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import nets
import numpy as np
from data import in_new_process

SCANS, PATCH, FOREGROUND, FILTERS, CLASSES = 12, (64, 64, 64), 0.33, (16, 32, 64), 3
IMAGES = 2048
ROTATE, ZOOM, SHIFT, GAIN, OFFSET = 15, 0.1, 0.1, 0.1, 0.1
RATE, MOMENTUM = 0.01, 0.9


def write_volumes(folder):
    """Uncompressed NIfTI, which is the quickest for MONAI."""
    import nibabel

    rng = np.random.default_rng(0)
    for number in range(SCANS):
        mask = np.zeros((192, 192, rng.integers(100, 160)), np.uint8)
        mask[60:120, 70:130, 30:70], mask[80:100, 90:110, 40:60] = 1, 2
        scan = rng.integers(-200, 200, mask.shape, np.int16) + 100 * mask
        for name, values in {"scans": scan, "masks": mask}.items():
            (folder / name).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / name / f"{number:02}.nii")


def write_images(folder):
    from PIL import Image

    rng, (channels, *size) = np.random.default_rng(0), nets.named("vgg").row
    for number in range(IMAGES):
        (path := folder / "images" / str(number % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (*size, channels), np.uint8)).save(path / f"{number}.png")


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_minidl(task, folder):
    """The seconds of packing, and those of an epoch."""
    import specs
    from in_minidl import translated

    import minidl as md

    packed, moves = folder / "packed.h5", {"rotate": ROTATE, "scale": ZOOM, "shift": SHIFT}
    intensity = md.RandomIntensity(name="x", bottoms=["moved"], scale=GAIN, shift=OFFSET)
    if task == "volumes":
        packing = seconds(lambda: md.pack([folder / "scans", folder / "masks"], packed, progress=False))
        layers = [
            md.HDF5Data(source=packed, batch_size=2, patch=PATCH, foreground=FOREGROUND),
            md.Rescale(name="scaled", scale=1 / 200),
            md.RandomFlip(bottoms=["scaled", "label"], tops=["flipped", "mask"]),
            md.RandomAffine(bottoms=["flipped", "mask"], tops=["moved", "y"], **moves),
            intensity,
            md.models.UNet(name="scores", output_dim=CLASSES, rank=3, depth=len(FILTERS), n_filter=FILTERS[0]),
            md.SoftmaxLoss(bottoms=["scores", "y"]),
        ]
    else:
        spec, packing = nets.named("vgg"), seconds(lambda: md.pack(folder / "images", packed, progress=False))
        layers = [md.HDF5Data(source=packed, batch_size=spec.batch), md.Rescale(scale=1 / 255), md.RandomFlip(axes=-1)]
        layers += [md.RandomAffine(name="moved", **moves), intensity]
        layers += translated(specs.chain(spec.layers, spec.row), "x")
        layers += [md.SoftmaxLoss(bottoms=[layers[-1].name, "label"])]
    net = md.Net(layers)
    solver = md.Solver(net, md.SGD(RATE, momentum=MOMENTUM), progress=False)
    solver.solve(epochs=1)
    return packing, seconds(lambda: solver.solve(epochs=2))


def monai_parts(folder):
    from monai import data, networks, transforms as t

    keys = ["image", "label"]
    files = [{"image": scan, "label": folder / "masks" / scan.name} for scan in sorted((folder / "scans").iterdir())]
    load = t.LoadImaged(keys, ensure_channel_first=True, dtype=None)
    place = {"spatial_size": PATCH, "pos": FOREGROUND, "neg": 1 - FOREGROUND}
    affine = {"rotate_range": [np.radians(ROTATE)] * 3, "scale_range": [ZOOM] * 3}
    affine |= {"translate_range": [SHIFT * size for size in PATCH], "padding_mode": "border"}
    steps = [
        load,
        t.FgBgToIndicesd("label"),
        t.RandCropByPosNegLabeld(
            keys, "label", **place, fg_indices_key="label_fg_indices", bg_indices_key="label_bg_indices"
        ),
        t.SelectItemsd(keys),
        *(t.RandFlipd(keys, 0.5, axis) for axis in range(3)),
        t.RandAffined(keys, PATCH, 1, mode=["bilinear", "nearest"], cache_grid=True, **affine),
        t.NormalizeIntensityd("image", 0, 200),
        t.RandScaleIntensityd("image", GAIN, 1),
        t.RandShiftIntensityd("image", OFFSET, prob=1),
    ]
    datasets = {
        "": data.Dataset(files, t.Compose(steps)),
        ", cached": data.CacheDataset(files, t.Compose(steps), progress=False),
    }
    strides = [1] + [2] * (len(FILTERS) - 1)
    model = networks.nets.DynUNet(3, 1, CLASSES, [3] * len(FILTERS), strides, strides[1:], FILTERS)
    return (
        model,
        datasets,
        data.DataLoader,
        2,
        lambda batch: (batch["image"].as_tensor(), batch["label"].as_tensor()[:, 0]),
    )


def torchvision_parts(folder):
    import in_torch
    import torch
    from zoo import library

    v2, spec = library("torchvision.transforms.v2"), nets.named("vgg")
    steps = [
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(ROTATE, (SHIFT, SHIFT), (1 - ZOOM, 1 + ZOOM), interpolation=v2.InterpolationMode.BILINEAR),
        v2.PILToTensor(),
        v2.Lambda(scaled),
    ]
    images = library("torchvision.datasets").ImageFolder(folder / "images", v2.Compose(steps))
    return in_torch.Model(spec), {"": images}, torch.utils.data.DataLoader, spec.batch, tuple


def scaled(image):
    return image * (np.random.uniform(1 - GAIN, 1 + GAIN) / 255) + np.random.uniform(-OFFSET, OFFSET)


def in_peer(task, folder, workers):
    """The seconds of an epoch, by setting."""
    import torch

    model, datasets, loader_of, rows, pair_of = (monai_parts if task == "volumes" else torchvision_parts)(folder)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)

    def train(batches, layout):
        model.to(memory_format=layout)
        for x, y in map(pair_of, batches):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.contiguous(memory_format=layout)), y.long()).backward()
            optimizer.step()

    first = [next(iter(loader_of(datasets[""], batch_size=rows)))]
    layouts = [torch.contiguous_format, torch.channels_last_3d if task == "volumes" else torch.channels_last]
    layout = min(layouts, key=lambda each: train(first, each) or seconds(lambda: train(first, each)))
    found = {}
    for count in workers:
        for name, dataset in datasets.items():
            options = {"persistent_workers": True, "multiprocessing_context": "fork"} if count else {}
            loader = loader_of(dataset, batch_size=rows, shuffle=True, num_workers=count, **options)
            next(iter(loader))  # starts the workers
            found[f"{count} workers{name}"] = seconds(lambda: train(loader, layout))  # noqa: B023
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["volumes", "images"])
    parser.add_argument(
        "--workers", nargs="+", type=int, default=sorted({0, max(1, os.cpu_count() // 2), os.cpu_count()})
    )
    args = parser.parse_args()
    print("| task | engine | epoch, s | against minidl |\n|---|---|---|---|")
    for task in args.tasks:
        write, peer = {"volumes": (write_volumes, "MONAI"), "images": (write_images, "torchvision")}[task]
        with tempfile.TemporaryDirectory() as temporary:
            write(folder := Path(temporary))
            packing, ours = in_new_process(in_minidl, task, folder)
            print(f"| {task} | minidl, after {packing:.1f} s of packing | {ours:.2f} | |", flush=True)
            for setting, theirs in in_new_process(in_peer, task, folder, args.workers).items():
                print(f"| {task} | {peer}, {setting} | {theirs:.2f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
