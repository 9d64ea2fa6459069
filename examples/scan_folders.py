"""From a folder of NIfTI scans and one of masks to a trained U-Net, and masks on disk for new scans."""

import argparse
import tempfile
from contextlib import chdir
from pathlib import Path

import nibabel
import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
rng = np.random.default_rng(0)


def make_scans(images, masks, count):
    """A bright organ with a dark lesion, in noise. The scans differ in size, spacing and orientation."""
    Path(images).mkdir()
    Path(masks).mkdir()
    for number in range(count):
        size, spacing = rng.integers(28, 44, 3), rng.uniform(1.2, 1.8, 3)
        offsets = (np.moveaxis(np.indices(size), 0, -1) - rng.uniform(0.4, 0.6, 3) * size) * spacing
        organ = np.linalg.norm(offsets / rng.uniform(11, 16, 3), axis=-1) < 1
        lesion = np.linalg.norm(offsets - rng.uniform(-3, 3, 3), axis=-1) < 6
        affine = np.diag([*spacing * rng.choice([-1, 1], 3), 1])
        scan = (100 * organ - 180 * lesion + rng.normal(0, 60, size)).astype(np.int16)
        nibabel.Nifti1Image(scan, affine).to_filename(f"{images}/case{number}.nii.gz")
        nibabel.Nifti1Image(np.uint8(np.where(lesion, 2, organ)), affine).to_filename(f"{masks}/case{number}.nii.gz")


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    make_scans("scans", "masks", 12)
    make_scans("new_scans", "new_masks", 3)

    md.pack(["scans", "masks"], "train.h5", spacing="median")
    layers = [
        md.HDF5Data(source="train.h5", batch_size=2, patch=(24, 24, 24), foreground=0.33),
        md.Standardize(name="normed"),
        md.RandomFlip(bottoms=["normed", "label"], tops=["image", "mask"]),
        md.models.UNet(name="scores", output_dim=3, rank=3, depth=3, n_filter=8),
        md.SoftmaxLoss(bottoms=["scores", "mask"]),
        md.DiceLoss(bottoms=["scores", "mask"]),
    ]
    net = md.Net(layers, backend=args.backend)
    md.Solver(net, md.Adam(md.schedules.Cosine(0.01, 150))).solve(max_iter=150)
    md.write_predictions(net, "new_scans", "predicted")

    md.pack(["new_scans", "new_masks"], "test.h5", like=net)
    print(net.evaluate("test.h5"))
    found, true = (nibabel.load(f"{name}/case0.nii.gz").get_fdata() == 2 for name in ("predicted", "new_masks"))
    dice = 2 * (found & true).sum() / (found.sum() + true.sum())
    print(f"The first lesion's Dice, between the files: {dice:.3f}")
