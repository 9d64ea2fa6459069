"""Predictions for a folder. Each net is a fixed threshold, so the right mask is known."""

import csv
from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md

for package in ("PIL", "tifffile", "nibabel"):  # if test_folders has been skipped, it is left half imported
    pytest.importorskip(package)

from tests.files.test_folders import (  # noqa: E402
    COLOURS,
    GREY,
    RGB,
    VOLUME,
    Image,
    in_a_folder,  # noqa: F401
    nibabel,
    picture,
    same,
    scan,
    tiff,
    tifffile,
)

BRIGHT = GREY > 127


def threshold(level=127.5, rank=2, channels=1, classes=None, loss=md.SoftmaxLoss, pooled=False, **options):
    """Saved and loaded, after it was built on the folder `train`. It looks at the first channel."""
    md.pack("train", "train.h5", **options)
    head = [md.GlobalPooling()] * pooled + [
        md.InnerProduct(name="s", output_dim=2) if pooled else md.Convolution(name="s", n_filter=2, kernel=(1,) * rank)
    ]
    layers = [md.HDF5Data(source="train.h5", batch_size=1), *head, loss(bottoms=["s", "label"])]
    net = md.Net(layers, "reference", classes=classes)
    weight = np.zeros((2, channels))
    weight[1, 0] = 1
    net.parameters.update({"s/weight": weight.reshape(net.parameters["s/weight"].shape), "s/bias": [0, -level]})
    net.save("model.h5")
    return md.load("model.h5", "reference")


def shown(name, mode=None):
    with Image.open(name) as image:
        return np.asarray(image.convert(mode) if mode else image)


@pytest.mark.parametrize("codes", ["RAS", "LPS", "IRP", "ASL"])
def test_a_scans_mask_has_its_geometry(codes):
    scan("train/images/a.nii")
    scan("train/masks/a.nii", (VOLUME > 0).astype(np.uint8))
    oblique = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.2, 0) * (0.7, 0.8, 3), (10, -20, 30))
    scan("new/sub/b.nii.gz", VOLUME, oblique, codes, slope=(2, -100))
    assert md.write_predictions(threshold(0.5, rank=3), "new", "out") == 1
    source, mask = nibabel.load("new/sub/b.nii.gz"), nibabel.load("out/sub/b.nii.gz")
    same(np.asarray(mask.dataobj), (source.get_fdata() > 0.5).astype(np.uint8))
    for field in ("srow_x", "srow_y", "srow_z", "quatern_b", "qoffset_x", "sform_code", "qform_code", "pixdim"):
        same(mask.header[field], source.header[field])


def test_masks_of_resampled_channels_return_to_the_scans_grid():
    ball = (np.linalg.norm(np.indices((20, 24, 16)).T - (7.5, 13.5, 5.5), axis=-1).T < 5).astype(np.uint8)
    for folder in ("train/imagesTr", "new"):
        for channel in (0, 1):
            scan(f"{folder}/a_000{channel}.nii", (ball ^ channel) * np.int16(100), codes="SLP")
    scan("train/labelsTr/a.nii", ball, codes="SLP")
    md.write_predictions(threshold(50, rank=3, channels=2, spacing=2), "new", "out")
    found = np.asarray(nibabel.as_closest_canonical(nibabel.load("out/a.nii")).dataobj)
    np.testing.assert_allclose(np.argwhere(found).mean(axis=0), (7.5, 13.5, 5.5))
    assert 2 * (found & ball).sum() / (found.sum() + ball.sum()) > 0.85
    assert (found != found[::2, ::2, ::2].repeat(2, 0).repeat(2, 1).repeat(2, 2)).any(), "the outline has no steps"


@pytest.mark.parametrize(
    ("mask", "classes", "mode"),
    [
        ((BRIGHT * np.uint8(255),), [0, 255], "L"),
        ((BRIGHT.astype(np.uint8), COLOURS), None, "P"),
        ((COLOURS[2 * BRIGHT],), None, "RGB"),
    ],
)
def test_a_pictures_mask_looks_like_the_training_masks(mask, classes, mode):
    picture("train/images/a.png")
    picture("train/masks/a.png", *mask)
    (exif := Image.Exif())[274] = 6
    picture("new/a.PNG", np.rot90(GREY), exif=exif)
    picture("new/b.tif", np.dstack([GREY] * 3))
    picture("new/c.jpg", RGB)
    md.write_predictions(threshold(classes=classes), "new", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.PNG", "b.tif", "c.png"]
    for name in ("out/a.PNG", "out/b.tif"):
        same(shown(name), mask[0])
        same(shown(name, "RGB"), shown("train/masks/a.png", "RGB"))
    same(shown("out/c.png", "L") > 0, shown("new/c.jpg", "RGB") @ [0.299, 0.587, 0.114] > 127.5)


def test_named_modalities_are_channels_in_the_order_of_training():
    for name, values in [("t1ce", -VOLUME), ("t1", 2 * VOLUME), ("flair", VOLUME), ("seg", np.uint8(VOLUME > 0))]:
        scan(f"train/a/a_{name}.nii", values)
    for name, values in [("T1", VOLUME), ("flair", -VOLUME), ("t1ce", VOLUME), ("seg", VOLUME)]:
        scan(f"new/b_{name}.nii", values)
    net = threshold(0.5, rank=3, channels=3)
    with h5py.File("train.h5") as file:
        same(file["data"][0], np.stack([VOLUME, 2 * VOLUME, -VOLUME]))
    assert md.write_predictions(net, "new", "out") == 1
    same(np.asarray(nibabel.load("out/b.nii").dataobj), np.uint8(VOLUME < 0))
    Path("new/b_flair.nii").rename("new/b_t2.nii")
    with pytest.raises(md.DataError, match="channel _flair is missing"):
        md.write_predictions(net, "new", "other")


def test_a_scan_with_the_wrong_units_is_not_shrunk_to_nothing():
    scan("train/a_ct.nii")
    scan("train/a_seg.nii", np.uint8(VOLUME > 0))
    net, image = threshold(rank=3, spacing=1), nibabel.Nifti1Image(VOLUME, np.eye(4))
    image.header.set_xyzt_units("micron")
    image.to_filename("b.nii")
    with pytest.raises(md.DataError, match=r"one voxel.*0.001×0.001×0.001 mm"):
        md.write_predictions(net, "b.nii", "mask.nii")


def test_a_blob_is_written_as_numbers():
    stack = np.stack([GREY] * 5)
    tiff("train/images/a.tif", stack)
    tiff("train/masks/a.tif", stack > 127)
    md.write_predictions(threshold(rank=3), "train/images/a.tif", "s.tiff", top="s", tile=4)
    np.testing.assert_allclose(tifffile.imread("s.tiff"), [0 * stack, stack - 127.5], atol=1e-4)


def test_nothing_is_replaced_by_accident():
    for name in ("train/images/a.png", "train/images/b.png", "train/masks/a.png", "train/masks/b.png", "out/b.png"):
        picture(name, GREY // 128)
    net = threshold()
    for source, output, force, message in [
        ("train/images", "out", False, "b.png exists"),
        ("train/images", "one.png", True, "names one file, and there are 2"),
        ("train/images/a.png", "one.jpg", True, r"ends in \.png"),
        ("train/images", "train/images", True, "among the images"),
        ("train/images/a.png", "train/images", True, "data is read from that file"),
    ]:
        with pytest.raises(md.ConfigError, match=message):
            md.write_predictions(net, source, output, force=force)
    assert not Path("out/a.png").exists() and shown("out/b.png").any() and shown("train/images/a.png").any()
    picture("train/images/a.jpg")
    with pytest.raises(md.DataError, match="would both be"):
        md.write_predictions(net, "train/images", "elsewhere")


def test_classes_carry_their_files_and_new_images_are_read_as_the_old():
    picture("train/dark/a.png", RGB // 4)
    picture("train/light/a.png", RGB // 4 + 190)
    net = threshold(channels=3, classes=["dark", "light"], pooled=True, resize=4)
    picture("new/=1.png", np.full((30, 7), 200, np.uint8))
    picture("new/z/é.jpg", RGB // 4)
    md.pack("new", "new.h5", like=net, label=())
    for source in ("new.h5", "new"):
        md.write_predictions(net, source, "out.csv", force=True)
        rows = list(csv.reader(Path("out.csv").read_text(encoding="utf-8").splitlines()))
        assert [row[:2] for row in rows] == [["file", "class"], ["'=1.png", "light"], ["z/é.jpg", "dark"]]
    md.write_predictions(net, md.HDF5Data(source="train.h5", batch_size=1, rows=[1, 0]), "out.h5", keep="label")
    with h5py.File("out.h5") as file:
        assert file["file"].asstr()[()].tolist() == ["light/a.png", "dark/a.png"]
        assert file["label"].asstr()[()].tolist() == file["class"].asstr()[()].tolist() == ["light", "dark"]
    with pytest.raises(md.ConfigError, match=r"does not cover.*\.csv"):
        md.write_predictions(net, "new", "masks")
    picture("new/deep.png", GREY.astype(np.uint16))
    with pytest.raises(md.DataError, match="16 bits or more, but the net's training data has values of 8 bits"):
        md.write_predictions(net, "new", "deep.csv")
