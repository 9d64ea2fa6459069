"""Folders into HDF5. The files are written by the formats' own libraries, or byte by byte."""

import gzip
import os
import struct
import unicodedata
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.files.folders import workers

Image, ImageOps = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")
tifffile, nibabel = pytest.importorskip("tifffile"), pytest.importorskip("nibabel")

RANDOM = np.random.default_rng(0)
RGB, DEEP = RANDOM.integers(0, 256, (6, 9, 3), np.uint8), RANDOM.integers(0, 2**16, (6, 9, 4), np.uint16)
GREY, PLANES = RGB[..., 0], RGB.transpose(2, 0, 1)
VOLUME = RANDOM.integers(-1000, 3000, (5, 6, 7), np.int16)
LABELS = (GREY // 86).astype(np.uint8)
COLOURS = np.uint8([[0, 0, 0], [0, 0, 128], [200, 0, 0]])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(name):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def picture(name, values=GREY, palette=None, mode=None, **options):
    image = Image.fromarray(values)
    if palette is not None:
        image.putpalette(palette.tobytes())
    image.convert(mode or image.mode).save(made(name), **options)


def tiff(name, values, **options):
    tifffile.imwrite(made(name), values, **options)


def scan(name, values=VOLUME, affine=None, codes="RAS", slope=None, kind=None):
    """`values` are in RAS, and are stored as `codes` say."""
    image = (kind or nibabel.Nifti1Image)(values, np.eye(4) if affine is None else affine)
    image = image.as_reoriented(
        nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", codes)))
    )
    if slope:
        image.header.set_slope_inter(*slope)
    content = image.to_bytes()
    made(name).write_bytes(gzip.compress(content) if name.lower().endswith("gz") else content)


def png(name, values, colour_type, size=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = values.astype(">u2").view(np.uint8).reshape(*values.shape[:2], -1)
    rows = np.concatenate([rows[:, :1], np.diff(rows, axis=1)], axis=1)  # PNG's filter 1, which counts in pixels
    header = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), 16, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\1" + row.tobytes() for row in rows))
    made(name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b""))


def sound(name, values, rate=8000, subtype="PCM_16", **options):
    pytest.importorskip("soundfile").write(made(name), values, rate, subtype, **options)


def packed(*sources, output="out.h5", **options):
    found = {"notes": " ".join(md.pack(sources or "in", output, force=True, **options))}
    with h5py.File(output) as file:
        for name, item in file.items():
            if isinstance(item, h5py.Group):
                found[name] = [row[()] for row in item.values()]
            else:
                found[name] = item.asstr()[()].tolist() if item.dtype == object else item[()]
    return found


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def refused(pattern, *sources, error=md.DataError, **options):
    with pytest.raises(error, match=pattern):
        md.pack(sources or "in", "refused.h5", **options)
    assert not list(Path().glob("*refused*"))


def cut(name, share=0.7):
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(share * len(content))])


STACK = DEEP.transpose(2, 0, 1)[[0, 1, 2, 3, 0]]
HYPER = np.stack([STACK, STACK // 2], 1)
RGB_VOXELS = np.ascontiguousarray(np.stack([RGB] * 2)).view([(band, "u1") for band in "RGB"])[..., 0]
FILES = {
    "colour.PNG": (lambda name: picture(name, RGB), PLANES),
    "alpha.png": (lambda name: picture(name, np.dstack([RGB, GREY])), PLANES),
    "grey alpha.png": (lambda name: picture(name, RGB[..., :2]), GREY[None]),
    "16 bits.png": (lambda name: picture(name, DEEP[..., 0]), DEEP[None, ..., 0]),
    "16 bits of colour.png": (lambda name: png(name, DEEP[..., :3], 2), STACK[:3]),
    "16 bits with alpha.png": (lambda name: png(name, DEEP, 6), STACK[:3]),
    "16 bits of grey and alpha.png": (lambda name: png(name, DEEP[..., :2], 4), STACK[:1]),
    "16 bits.pgm": (lambda name: picture(name, DEEP[..., 0]), STACK[:1]),
    "1 bit.png": (lambda name: picture(name, GREY > 99), (GREY[None] > 99) * np.uint8(255)),
    "palette.png": (lambda name: picture(name, LABELS, COLOURS), COLOURS.T[:, LABELS]),
    "palette.gif": (lambda name: picture(name, LABELS, COLOURS), COLOURS.T[:, LABELS]),
    "really a png.jpg": (lambda name: picture(name, RGB, format="PNG"), PLANES),
    "colour.bmp": (lambda name: picture(name, RGB), PLANES),
    "cmyk.tif": (lambda name: picture(name, RGB, mode="CMYK"), PLANES),
    "alpha.tif": (lambda name: picture(name, np.dstack([RGB, GREY])), PLANES),
    "palette.tif": (lambda name: picture(name, LABELS, COLOURS), COLOURS.T[:, LABELS]),
    "1 bit.tif": (lambda name: picture(name, GREY > 99), (GREY[None] > 99) * np.uint8(255)),
    "lzw.TIFF": (
        lambda name: pytest.importorskip("imagecodecs") and picture(name, RGB, compression="tiff_lzw"),
        PLANES,
    ),
    "planar.tif": (lambda name: tiff(name, PLANES, photometric="rgb", planarconfig="separate"), PLANES),
    "four bands.tif": (lambda name: tiff(name, DEEP, photometric="rgb"), STACK[:4]),
    "white is zero.tif": (lambda name: tiff(name, GREY, photometric="miniswhite"), 255 - GREY[None]),
    "big-endian.tif": (lambda name: tiff(name, STACK, byteorder=">", bigtiff=True), STACK[None]),
    "float.tif": (lambda name: tiff(name, GREY / np.float32(7)), GREY[None] / np.float32(7)),
    "page by page.tif": (lambda name: [tiff(name, page, append=True) for page in STACK], STACK[None]),
    "plain pages.tif": (lambda name: tiff(name, STACK, metadata=None), STACK[None]),
    "imagej.tif": (lambda name: tiff(name, HYPER, imagej=True, metadata={"axes": "ZCYX"}), HYPER.swapaxes(0, 1)),
    "stack.ome.tif": (lambda name: tiff(name, HYPER, metadata={"axes": "ZCYX"}), HYPER.swapaxes(0, 1)),
    "thumbnail.tif": (lambda name: [tiff(name, GREY), tiff(name, RGB[:2], append=True, subfiletype=1)], GREY[None]),
    "plain.nii": (scan, VOLUME[None]),
    "turned.NII.GZ": (lambda name: scan(name, codes="PIL"), VOLUME[None]),
    "second.nii.gz": (lambda name: scan(name, codes="LAS", kind=nibabel.Nifti2Image), VOLUME[None]),
    "scaled.nii": (lambda name: scan(name, slope=(0.5, -1024)), VOLUME[None] / np.float32(2) - 1024),
    "4-D.nii": (lambda name: scan(name, np.stack([VOLUME, -VOLUME], -1), codes="ASL"), np.stack([VOLUME, -VOLUME])),
    "2-D.nii": (lambda name: scan(name, GREY, np.diag([-1, 1, 1, 1])), GREY[None, ::-1]),
    "colour.nii": (lambda name: scan(name, RGB_VOXELS), np.stack([PLANES] * 2, 1)),
    "stereo.wav": (lambda name: sound(name, VOLUME[0, :, :2]), VOLUME[0, :, :2].T),
    "mono.flac": (lambda name: sound(name, VOLUME.ravel()), VOLUME.reshape(1, -1)),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_its_values_in_their_type(name):
    write, expected = FILES[name]
    write(f"in/{name}")
    same(packed()["data"], expected[None])


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
def test_the_orientation_tag_turns_an_image_as_pillow_shows_it(ending):
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        picture(f"in/{orientation}.{ending}", RGB, exif=exif)
    found = packed()
    for name, values in zip(found["file"], found["data"], strict=True):
        with Image.open(f"in/{name}") as image:
            same(values, np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1))


def test_a_cmyk_jpeg_is_not_inverted():
    picture("in/a.jpg", np.full((8, 8, 3), (200, 90, 10), np.uint8), mode="CMYK")
    np.testing.assert_allclose(packed()["data"][0, :, 4, 4], (200, 90, 10), atol=3)


def test_classes_come_from_subfolders_and_litter_is_passed_over():
    accent = unicodedata.normalize("NFD", "Zellé")
    picture(f"in/{accent}/deep/b.png", RGB)
    picture("in/cat/a.png")
    for litter in ["cat/._a.png", "cat/Thumbs.db", ".DS_Store", "__MACOSX/cat/a.png", ".cache/c.png", "README.txt"]:
        made(f"in/{litter}").write_bytes(b"\0\5\26\7")
    found = packed()
    assert (found["label"], found["file"]) == (["Zellé", "cat"], [f"{accent}/deep/b.png", "cat/a.png"])
    same(found["data"], np.stack([PLANES, [GREY] * 3]))
    assert found["notes"].endswith(": 1 .txt.")


def test_numbers_as_classes_and_no_classes():
    for name in ("in/10/a.png", "in/2/a.png"):
        picture(name)
    assert packed()["label"].tolist() == [10, 2]
    assert "label" not in packed("in/2") and "label" not in packed(label=())
    picture("in/02/a.png")
    assert packed()["label"] == ["02", "10", "2"]
    picture("in/loose.png")
    refused("loose.png has no class")


def test_folders_that_are_not_classes():
    for name in ("in/train/a/1.png", "in/test/a/1.png", "zip/all/a/1.png"):
        picture(name)
    refused("subfolders .*train.* would be mixed")
    refused("one class. Pack .*all", "zip")
    for name in ("red", "green", "seg"):
        picture(f"cases/a/a_{name}.png")
    refused("a_seg.png is a mask, but no image", "cases")
    made("labels.csv").touch()
    refused("labels.csv is neither a folder nor an image", "zip", "labels.csv")
    for name in ("faces/mask/1.png", "faces/no_mask/1.png", "faces/with mask/1.png"):
        picture(name)
    assert packed("faces")["label"] == ["mask", "no_mask", "with mask"]
    made("dicom/1.dcm").touch()
    refused("only 1 .dcm.*dcm2niix", "dicom")
    refused("--drop is for tables", drop="a", error=md.ConfigError)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_links():
    picture("elsewhere/a.png")
    made("in/cat").symlink_to("../elsewhere")
    assert packed()["file"] == ["cat/a.png"]
    Path("elsewhere/b.png").symlink_to("gone.png")
    refused("b.png cannot be read: No such file")
    Path("elsewhere/loop").symlink_to("../in")
    refused("loop is a link to a folder that holds it")


def test_rows_of_different_sizes_reach_a_net_in_order():
    rows = [RANDOM.integers(0, 256, (3 + k, 20 - k), np.uint8) for k in range(12)]
    for number, row in enumerate(rows):
        picture(f"in/{number:02}.png", row)
    packed()
    net = md.Net([md.HDF5Data(source="out.h5", tops=["data"], batch_size=4), md.GlobalPooling()], "reference")
    np.testing.assert_allclose(net.predict("out.h5").ravel(), [row.mean() for row in rows], 1e-5)


def test_resizing_is_pillows_and_leaves_labels_whole():
    picture("in/a.png", RGB)
    picture("masks/a.png", LABELS * 100)
    found = packed("in", "masks", resize=(13, 4))
    same(found["data"][0], np.asarray(Image.fromarray(RGB).resize((4, 13), Image.BILINEAR)).transpose(2, 0, 1))
    same(
        found["label"][0],
        LABELS[np.ix_(*(((np.arange(n) + 0.5) * old / n).astype(int) for n, old in [(13, 6), (4, 9)]))] * 100,
    )
    refused("one for each of the 2 spatial axes", resize=(1, 2, 3), error=md.ConfigError)
    refused("would grow to", resize=10**6)


def test_a_volume_is_resized_as_scipy_does_it():
    ndimage = pytest.importorskip("scipy.ndimage")
    scan("in/a.nii", VOLUME, codes="PIL")
    expected = ndimage.zoom(VOLUME.astype(float), (2, 1.5, 11 / 7), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(packed(resize=(10, 9, 11))["data"][0, 0], expected, atol=0.501)


def test_scans_get_one_spacing():
    """The values are each voxel's place in mm, so interpolation must keep that so."""
    for name, step in [("a", 1), ("b", 2), ("c", 2)]:
        places = (np.indices((24 // step, 6, 8))[0] + np.float32(0.5)) * step
        scan(f"in/{name}.nii", places.astype(np.float32), np.diag([step, 1, 1, 1]), "SLP")
    assert "from 1×1×1 to 2×1×1 mm" in packed()["notes"]
    packed("in/a.nii", output="fine.h5")
    assert "the net's own from 1×1×1" in packed("in/b.nii", like="fine.h5")["notes"]
    assert "voxels" not in packed("in/a.nii", like="fine.h5")["notes"]
    found = packed(spacing="median")["data"]
    assert found.shape == (3, 1, 12, 6, 8)
    np.testing.assert_allclose(found[:, 0, 1:-1, 2, 3], [np.arange(3, 22, 2)] * 3, 1e-6)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a/x.1.JPG", "a/x.1.png"),
        ("é.png", unicodedata.normalize("NFD", "é_mask.png")),
        ("img007.png", "label007.tif"),
        ("case_7_0000.png", "case_7.png"),
        ("frame_0000.png", "frame_0000.png"),
        ("1TP_6.png", "1TP_6_L.png"),
        ("ISIC_7.png", "ISIC_7_Segmentation.png"),
    ],
)
def test_masks_pair_by_name(image, mask):
    picture(f"in/{image}")
    picture(f"masks/{mask}", LABELS)
    picture("masks/0 spare_L.png")
    found = packed("in", "masks")
    same(found["label"], LABELS[None])
    assert found["file"] == [image] and "0 spare_L.png" in found["notes"]


@pytest.mark.parametrize(
    ("image", "mask", "sources"),
    [
        ("images/{}.png", "Masks/{}.png", ["in"]),
        ("{}.png", "{}_mask.png", ["in"]),
        ("{}/imaging.png", "{}/segmentation.png", ["in", "in"]),
        ("{}.png", "drawn/{}.png", ["in", "in/drawn"]),
    ],
)
def test_masks_within_the_images_folder(image, mask, sources):
    for number in (1, 2):
        picture("in/" + image.format(number), GREY // number)
        picture("in/" + mask.format(number), LABELS // number)
    found = packed(*sources)
    same(found["data"][:, 0], np.stack([GREY, GREY // 2]))
    same(found["label"], np.stack([LABELS, LABELS // 2]))


def test_nnu_nets_channels():
    for name, values in [("imagesTr/a_0000", VOLUME), ("imagesTr/a_0001", -VOLUME), ("imagesTs/b_0001", VOLUME)]:
        scan(f"in/{name}.nii.gz", values, codes="LPS")
    scan("in/labelsTr/a.nii.gz", (VOLUME > 0).astype(np.float64), codes="LPS")
    found = packed()
    same(found["data"][0], np.stack([VOLUME, -VOLUME]))
    same(found["label"][0], (VOLUME > 0).astype(np.uint8))
    refused("b_0001.nii.gz is one channel.*_0000 is missing", "in/imagesTs")


def test_a_mask_that_is_missing_or_does_not_fit():
    scan("in/a.nii")
    scan("masks/b.nii")
    refused("a.nii has no mask", "in", "masks")
    shifted = nibabel.affines.from_matvec(np.eye(3), (0, 3, 0))
    for options, message in [
        ({"values": VOLUME[1:]}, "another size, 4×6×7 against 5×6×7"),
        ({"codes": "LAS"}, "another orientation, LAS against RAS"),
        ({"affine": shifted}, "3 mm away"),
        ({"affine": np.diag([1, 1, 2, 1])}, "7 mm away"),
    ]:
        scan("masks/a.nii", **options)
        refused(f"a.nii does not fit.*{message}", "in", "masks")
    scan("masks/a.nii.gz")
    refused("two masks", "in", "masks")


WHITE = (LABELS > 0) * np.uint8(255)
MASKS = {
    "palette": ([(LABELS, COLOURS[::-1]), (LABELS // 2, COLOURS[::-1])], [LABELS, LABELS // 2]),
    "a black palette": ([(LABELS, 0 * COLOURS), (0 * LABELS,)], [LABELS, 0 * LABELS]),
    "palette beside grey": ([(LABELS, COLOURS), (LABELS,)], [LABELS, LABELS]),
    "0 and 255": ([(WHITE,), (np.dstack([WHITE] * 3),), (LABELS > 0,)], [WHITE] * 3),
    "1 bit": ([(LABELS > 0,), (LABELS > 9,)], [WHITE // 255, 0 * WHITE]),
    "colours": ([(COLOURS[LABELS // 2 * 2],), (LABELS, COLOURS), (0 * GREY,)], [LABELS // 2 * 2, LABELS, 0 * GREY]),
    "alpha alone": ([(np.dstack([0 * RGB, WHITE]),)], [WHITE]),
    "16 bits": ([(LABELS * np.uint16(300),), (LABELS,)], [LABELS * np.uint16(300), LABELS]),
}


@pytest.mark.parametrize("case", MASKS)
def test_masks_give_labels(case):
    for number, mask in enumerate(MASKS[case][0]):
        picture(f"in/{number}.png")
        picture(f"masks/{number}.png", *mask)
    same(packed("in", "masks")["label"], np.stack(MASKS[case][1]))


def test_masks_whose_labels_are_in_doubt():
    disc = (np.hypot(*np.indices((40, 40)) - 20) < 13) * np.uint8(255)
    picture("in/a.png", disc)
    picture("jpeg/a.jpg", disc)
    same(packed("in", "jpeg")["label"][0], disc)
    picture("jpeg/a.jpg", np.maximum(disc, 100))
    refused("a.jpg is a JPEG that is not black and white", "in", "jpeg")
    picture("photos/a.png", RANDOM.integers(0, 256, (40, 40, 3), np.uint8))
    refused("a.png, have more than 256 colours", "in", "photos")
    for name, palette in [("a", COLOURS), ("b", COLOURS[::-1])]:
        picture(f"in/{name}.png")
        picture(f"masks/{name}.png", LABELS, palette)
    refused("palettes differ: index", "in", "masks")
    picture("masks/a.png", WHITE // 255)
    picture("masks/b.png", WHITE)
    refused("a.png marks with 1 and .*b.png with 255", "in", "masks")


def test_test_rows_must_be_packed_as_the_training_rows():
    for part, labels in [("train", LABELS), ("test", LABELS // 2 * 2)]:
        picture(f"{part}/images/a.png", RGB if part == "train" else GREY)
        picture(f"{part}/masks/a.png", COLOURS[labels])
    packed("train", output="train.h5")
    layers = [md.Convolution(name="scores", n_filter=3, kernel=(1, 1)), md.SoftmaxLoss(bottoms=["scores", "label"])]
    md.Net([md.HDF5Data(source="train.h5", batch_size=1), *layers], "reference").save("model.h5")
    for like in ("train.h5", "model.h5"):
        found = packed("test", like=like)
        same(found["label"][0], LABELS // 2 * 2)
        same(found["data"][0], np.stack([GREY] * 3))
        assert md.load("model.h5", "reference").evaluate("out.h5").rows == 1
    picture("test/images/a.png", RGB)
    packed("test")
    with pytest.raises(md.DataError, match=r"packed otherwise.*colours.*--like"):
        md.load("model.h5", "reference").evaluate("out.h5")


def test_sound_of_several_types_gets_one_scale():
    wave = VOLUME.ravel()
    sound("in/a.wav", wave)
    sound("in/b.wav", np.stack([wave, -wave], 1), subtype="PCM_24")
    sound("in/c.wav", wave / 2**15, subtype="FLOAT")
    same(packed()["data"], np.float32([[wave, wave], [wave, -wave], [wave, wave]]) / 2**15)
    packed("in/a.wav", output="mono.h5")
    same(packed(like="mono.h5")["data"][:, 0], np.stack([wave, 0 * wave, wave]))
    sound("in/d.wav", wave, 44100)
    refused("d.wav has a sample rate of 44100 Hz, but .*b.wav has a sample rate of 8000 Hz")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda: picture("in/b.png", DEEP[..., 0]),
            "b.png has values of 16 bits or more, but .*a.png has values of 8 bits",
        ),
        (lambda: tiff("in/b.tif", STACK), "b.tif has 3 spatial axes"),
        (lambda: tiff("in/b.tif", PLANES[:2], metadata={"axes": "CYX"}), "a.png has 1 channel.*, but .*b.tif has 2"),
        (lambda: tiff("in/b.tif", HYPER), "b.tif has the axes 5×2×6×9"),
        (lambda: [tiff("in/b.tif", page, append=True) for page in (GREY, GREY.T)], "b.tif holds 2 separate images"),
        (lambda: scan("in/b.nii"), "b.nii has the kind 'scan'"),
        (lambda: scan("in/b.nii", VOLUME.astype(np.complex64)), "b.nii holds complex64"),
        (lambda: picture("in/b.png", np.dstack([0 * RGB, GREY])), "b.png is all one colour"),
        (lambda: picture("in/b.gif", save_all=True, append_images=[Image.fromarray(~GREY)]), "b.gif is an animation"),
        (lambda: Path("in/b.ppm").write_bytes(b"P6 1 1 65535\n" + bytes(6)), "b.ppm is a PPM of more than 8 bits"),
        (lambda: made("in/b.png").touch(), "b.png is empty"),
        (lambda: made("in/b.jpg").write_text("<html>Not found</html>"), "b.jpg is not an image"),
        (lambda: png("in/b.png", DEEP, 6, (10**6, 10**6)), "b.png claims too many pixels"),
        (lambda: png("in/b.png", DEEP, 6, (9000, 9000)), "b.png is cut short or damaged: it claims"),
    ],
)
def test_a_file_that_cannot_join_the_others(write, message):
    picture("in/a.png")
    write()
    refused(message)


def test_headers_that_claim_absurd_sizes():
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000,) * 3)
    made("in/a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    refused("a.nii.gz .* claims a size of 1×30000×30000×30000")
    tiff("tiff/a.tif", GREY, metadata=None, compression="zlib")
    with tifffile.TiffFile("tiff/a.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(2**30)
    refused("a.tif .* claims a size of", "tiff")


NOISE = RANDOM.integers(0, 256, (7, 40, 40), np.uint8)
WHOLE = {
    "a.png": lambda name: picture(name, NOISE[0]),
    "a.jpg": lambda name: picture(name, NOISE[0]),
    "a.tif": lambda name: tiff(name, NOISE),
    "pages.tif": lambda name: [tiff(name, page, append=True, metadata=None) for page in NOISE],
    "imagej.tif": lambda name: tiff(name, NOISE, imagej=True, truncate=True),
    "zlib.tif": lambda name: tiff(name, NOISE[0] // 16, compression="zlib"),
    "a.nii": lambda name: scan(name, NOISE.astype(np.int16)),
    "a.nii.gz": lambda name: scan(name, NOISE),
    "a.wav": lambda name: sound(name, NOISE.ravel().astype(np.int16)),
    "rf64.wav": lambda name: sound(name, NOISE.ravel().astype(np.int16), format="RF64"),
    "a.flac": lambda name: sound(name, NOISE.ravel().astype(np.int16)),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_is_cut_short_is_refused_or_left_out(name):
    for folder in "ab":
        WHOLE[name](f"in/{folder}/{name}")
    cut(f"in/a/{name}")
    refused(f"{name} .*cut short")
    found = packed(on_bad_row="skip")
    assert found["label"] == ["b"] and len(found["data"]) == 1 and "Left out" in found["notes"]


def test_processes_give_what_threads_give(monkeypatch):
    pytest.importorskip("joblib")
    for number in range(30):
        picture(f"in/{number:02}.png", GREY + np.uint8(number))
    made("in/15 broken.png").write_bytes(b"?")
    monkeypatch.setattr(workers, "MANY_FILES", 4)
    monkeypatch.setattr(workers, "default_threads", lambda: 2)
    same(packed(on_bad_row="skip")["data"][:, 0], GREY + np.arange(30, dtype=np.uint8)[:, None, None])


def test_workers_stay_few_files_ahead():
    begun = []
    with workers.workers(100) as pool:
        for done, _ in enumerate(pool.map(begun.append, [(k,) for k in range(100)], [workers.BATCH_BYTES] * 100)):
            assert len(begun) <= done + workers.default_threads() + 2


def test_the_commands_options(capsys):
    from minidl.cli import main

    scan("in/a/1.nii")
    for options, shape in [("--resize 2x3,4", "(1, 1, 2, 3, 4)"), ("--spacing 0.5", "(1, 1, 10, 12, 14)")]:
        with pytest.raises(SystemExit, match="0"):
            main(f"pack in out.h5 --force {options}".split())
        assert shape in capsys.readouterr().out
    assert md.inspect("in")["datasets"]["data"]["max"] == VOLUME.max()
