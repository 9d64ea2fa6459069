"""The layers that change training rows at random, and `Resize`."""

from dataclasses import replace

import numpy as np
import pytest

import minidl as md
from minidl.testing import Trial, check_layer
from tests.backends_under_test import BACKENDS
from tests.layers.test_noise import run

random = np.random.default_rng(0)
BOTH = {"name": "move", "tops": ["x", "mask"]}
AFFINE = md.RandomAffine(rotate=40, scale=0.3, shift=0.1, **BOTH)
LAYERS = [
    md.RandomFlip(**BOTH),
    AFFINE,
    md.RandomIntensity(name="x", scale=0.3, shift=0.5),
    md.RandomErase(name="x", share=0.3),
]


def inputs_of(layer, *size):
    return [(4, 2, *size), np.random.default_rng(1).integers(5, size=(4, *size))][: len(layer.tops)]


def maps_of(layer, size, rows):
    """Each row's matrix, and where its centre comes from. Ramps show both, since they are interpolated exactly."""
    ramps = np.broadcast_to(np.indices(size, float), (rows, len(size), *size))
    sources, centre = run(layer, ramps, ramps)["x"], np.array(size) // 2
    origin = sources[(..., *centre)]
    return np.stack([sources[(..., *centre + step)] - origin for step in np.eye(len(size), dtype=int)], -1), origin


@pytest.mark.parametrize("size", [(31,), (15, 21), (9, 11, 13)])
def test_affine_moves_an_image_and_its_mask_as_scipy_does(size):
    ndimage = pytest.importorskip("scipy.ndimage")
    layer = replace(AFFINE, rotate=40 * (len(size) > 1))
    x, mask = random.normal(size=(6, 2, *size)), random.choice([3, 7, 255], (6, *size))
    found = run(layer, x, mask)
    for row, (matrix, origin) in enumerate(zip(*maps_of(layer, size, 6), strict=True)):
        move = {"matrix": matrix, "offset": origin - matrix @ (np.array(size) // 2), "mode": "nearest"}
        expected = [ndimage.affine_transform(channel, order=1, **move) for channel in x[row]]
        np.testing.assert_allclose(found["x"][row], expected, atol=1e-5)
        np.testing.assert_array_equal(found["mask"][row], ndimage.affine_transform(mask[row], order=0, **move))


def assert_even(values, limit):
    np.testing.assert_allclose(np.quantile(values, [0, 0.25, 0.5, 0.75, 1]) / limit, np.linspace(-1, 1, 5), atol=0.13)
    assert abs(values).max() <= limit * 1.0001


def test_affine_draws_rigid_turns_zooms_and_shifts_within_their_limits():
    matrices, origins = maps_of(AFFINE, (15, 21), 400)
    zooms = np.linalg.det(matrices) ** -0.5
    turns = matrices * zooms[:, None, None]
    np.testing.assert_allclose(turns @ turns.mT, np.broadcast_to(np.eye(2), turns.shape), atol=1e-6)
    angles = np.degrees(np.arctan2(turns[:, 1, 0], turns[:, 0, 0]))
    shifts = np.linalg.solve(matrices, ((7, 10) - origins)[..., None])[..., 0] / (15, 21)
    for values, limit in (zooms - 1, 0.3), (angles, 40), (shifts[:, 0], 0.1), (shifts[:, 1], 0.1):
        assert_even(values, limit)
    assert abs(np.corrcoef([zooms, angles, *shifts.T]) - np.eye(4)).max() < 0.2


def test_a_tuple_has_a_limit_for_each_axis():
    turns, _ = maps_of(md.RandomAffine(rotate=(30, 0, 0), **BOTH), (5, 7, 7), 400)
    np.testing.assert_allclose(turns[:, 0] - (1, 0, 0), 0, atol=1e-6)
    assert_even(np.degrees(np.arcsin(turns[:, 1, 2])), 30)
    matrices, origins = maps_of(md.RandomAffine(scale=(0.2, 0), shift=(0, 0.1), **BOTH), (9, 9), 400)
    assert_even(1 / matrices[:, 0, 0] - 1, 0.2)
    assert_even(origins[:, 1] - 4, 0.9)
    np.testing.assert_allclose([matrices[:, 1, 1] - 1, origins[:, 0] - 4], 0, atol=1e-6)


@pytest.mark.parametrize(("axes", "flips"), [(None, [(), 0, 1, (0, 1)]), (-1, [(), 1]), ([2], [(), 0])])
def test_each_flip_is_as_likely_as_the_others(axes, flips):
    grid = np.arange(12).reshape(3, 4)
    found = run(md.RandomFlip(axes=axes, **BOTH), np.tile(grid, (400, 2, 1, 1)), np.tile(grid, (400, 1, 1)))
    assert (found["x"] == found["mask"][:, None]).all()
    shares = [(found["mask"] == np.flip(grid, flip)).all((1, 2)).mean() for flip in flips]
    assert sum(shares) == pytest.approx(1) and shares == pytest.approx([1 / len(flips)] * len(flips), abs=0.07)


def test_intensity_has_one_gain_and_offset_a_row_and_noise_for_each_value():
    x = np.tile([[0.0, 1, 2]], (400, 2, 1))
    y = run(md.RandomIntensity(name="y", scale=0.2, shift=3), x)["y"]
    offsets, gains = y[:, :1, :1], y[:, :1, 1:2] - y[:, :1, :1]
    np.testing.assert_allclose(y, x * gains + offsets, atol=1e-6)
    assert_even(gains - 1, 0.2)
    assert_even(offsets, 3)
    noise = (run(md.RandomIntensity(name="y", noise=0.5), x)["y"] - x).reshape(400, 6)
    np.testing.assert_allclose(np.cov(noise.T), 0.25 * np.eye(6), atol=0.05)


@pytest.mark.parametrize(("size", "box"), [((16,), (2,)), ((4, 8, 6), (2, 4, 3))])
def test_erase_zeroes_one_box_anywhere(size, box):
    y = run(md.RandomErase(name="y", share=1 / 8), np.ones((800, 2, *size)))["y"]
    assert (y == y[:, :1]).all() and set(np.unique(y)) == {0, 1} and (y == 0).any(0).all()
    for row in y[:, 0]:
        places = np.argwhere(row == 0)
        assert tuple(np.ptp(places, axis=0) + 1) == box and len(places) == np.prod(box)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_rows_of_different_sizes_are_changed_as_they_would_be_at_their_own_size(layer):
    mixed = Trial(layer, inputs_of(layer, 9, 12), training=True, mixed=True)
    found = mixed.run(md.Reference())
    for row, (height, width) in enumerate(zip(*mixed.sizes.values(), strict=True)):
        alone = run(layer, *(np.nan_to_num(x[..., :height, :width]) for x in mixed.feeds.values()))
        for top in layer.tops:
            np.testing.assert_allclose(found[top][row, ..., :height, :width], alone[top][row], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_backends_draw_the_same_and_gradients_are_right(backend):
    layers = [
        md.RandomFlip(bottoms=["x", "mask"], tops=["a", "b"]),
        md.RandomIntensity(scale=0.3, shift=0.5, noise=0.1),
        md.RandomErase(name="c", share=0.3),
        replace(AFFINE, bottoms=["c", "b"], tops=["d", "e"]),
        md.Resize(bottoms=["d", "e"], tops=["f", "g"], size=(4, 2, 7)),
    ]
    block = md.Block(layers=layers, inputs=["x", "mask"], tops=["y", "z"])
    check_layer(block, *inputs_of(block, 2, 3, 19), backends=[backend])


def test_resize_stays_exact_where_positions_times_lengths_pass_int32():
    rows = [np.arange(n, dtype=np.float32)[None] for n in (70_001, 99_999)]
    layers = [md.MemoryData(data=[rows], tops="data", batch_size=2), md.Resize(size=(50_000,), mode="nearest")]
    for row, found in zip(rows, md.Net(layers).predict(rows), strict=True):
        np.testing.assert_array_equal(found[0], (2 * np.arange(50_000) + 1) * row.size // 100_000)


IMAGES = random.normal(size=(8, 1, 6, 7))
MASKS = np.where(IMAGES[:, 0] > 0, 255, 3)
GIVEN = {"bottoms": ["data", "label"], **BOTH}


def segmenter(move, masks=MASKS, target="mask", loss=md.SoftmaxLoss, n_filter=2, **options):
    scores = md.Convolution(name="scores", n_filter=n_filter, kernel=(1, 1))
    data = md.MemoryData(data=[IMAGES, masks], batch_size=4)
    return md.Net([data, move, scores, loss(bottoms=["scores", target])], "reference", **options)


@pytest.mark.parametrize(
    "move", [md.RandomFlip(**GIVEN), replace(AFFINE, **GIVEN), md.Resize(size=(9, 9), **GIVEN)], ids=str
)
def test_masks_stay_checked_labels(move):
    net = segmenter(move, classes=[3, 255])
    md.Solver(net, md.Adam(0.3), progress=False).solve(max_iter=30)
    assert [set(net.classify(np.full((1, 1, 6, 7), value)).flat) for value in (-1, 1)] == [{3}, {255}]
    with pytest.raises(md.DataError, match=r"row 0 .*label (3|255)"):
        segmenter(move)
    with pytest.raises(md.DataError, match=r"row 0 .*add up to 1"):
        segmenter(move, masks=np.ones((8, 2, 6, 7)))


@pytest.mark.parametrize(
    "move", [md.RandomFlip(), md.RandomAffine(shift=0.1), md.Crop(size=(6, 7), mirror=True)], ids=str
)
def test_a_target_that_stays_behind_is_noticed(move):
    with pytest.raises(md.WiringError, match="moves 'scores' at random, but not 'label'"):
        segmenter(move, target="label", classes=[3, 255])
    with pytest.warns(UserWarning, match="but not 'data'"):
        segmenter(move, target="data", loss=md.SquareLoss, n_filter=1)


def on_images(*layers, label=MASKS > 3):
    return md.Net([md.MemoryData(data=[IMAGES, label], batch_size=4), *layers], "reference")


def scored(bottom="x", kernel=(1, 1), n_filter=2):
    return md.Convolution(name="scores", bottoms=bottom, n_filter=n_filter, kernel=kernel)


@pytest.mark.parametrize(
    "layers",
    [
        [md.RandomFlip(**GIVEN), scored("data")],
        [md.RandomFlip(name="x"), scored(kernel=(3, 3)), md.Crop(name="mask", bottoms="label", like="scores")],
        [md.RandomFlip(name="a"), md.Resize(size=(3, 3), bottoms=["a", "label"], **BOTH), scored()],
        [md.RandomFlip(name="x"), scored(), md.RandomFlip(name="mask", bottoms="label")],
    ],
)
def test_masks_are_noticed_however_they_part_from_their_image(layers):
    with pytest.raises(md.WiringError, match="no longer line up"):
        on_images(*layers, md.SoftmaxLoss(bottoms=["scores", "mask"]))


@pytest.mark.filterwarnings("error")
def test_targets_that_need_no_moving_are_let_be():
    crop, loss = md.Crop(name="x", size=(4, 4), mirror=True), md.SoftmaxLoss(bottoms=["scores", "label"])
    on_images(crop, scored(kernel=(4, 4)), loss, label=np.arange(8) % 2)
    on_images(crop, scored(n_filter=1), md.SquareLoss(bottoms=["scores", "x"]))
    digits = [md.InnerProduct(output_dim=8), md.Reshape(name="scores", shape=(2, 4))]
    on_images(crop, *digits, loss, label=np.ones((8, 4)))


def test_a_move_that_may_be_by_design_is_not_refused():
    with pytest.warns(UserWarning, match="line up"):  # the labels are stored at the size of the cut
        loss = md.SoftmaxLoss(bottoms=["scores", "label"])
        on_images(md.Crop(name="x", size=(6, 6)), scored(), loss, label=MASKS[..., 1:] > 3)
    with pytest.warns(UserWarning, match="line up"):  # an autoencoder of binary images
        layers = [md.RandomFlip(name="x", bottoms="label"), scored(n_filter=1)]
        on_images(*layers, md.BinaryCrossEntropyLoss(bottoms=["scores", "label"]), label=IMAGES > 0)


@pytest.mark.parametrize("label", [MASKS, MASKS[:, None]])
def test_resize_is_like_a_blob_with_or_without_channels(label):
    net = on_images(md.Pooling(kernel=(2, 2)), md.Resize(like="label"), label=label)
    assert net.predict({"data": IMAGES, "label": label}).shape == IMAGES.shape


@pytest.mark.parametrize(
    ("make", "row", "error", "message"),
    [
        (lambda: [md.RandomAffine(rotate=(-10, 10))], (1, 5, 5), md.ConfigError, "rotate=.*either sign"),
        (lambda: [md.RandomAffine(scale=(0.8, 1.2))], (1, 5, 5), md.ConfigError, "scale=.*below 1"),
        (lambda: [md.RandomAffine(rotate=(10, 10))], (1, 5, 5), md.ShapeError, "must be one number."),
        (lambda: [md.RandomAffine(rotate=10)], (28, 28), md.ShapeError, r"Channels\(axis=None\)"),
        (lambda: [md.RandomFlip(axes=(0, 1))], (3, 5, 5), md.ShapeError, r"which are \(2, 3\)"),
        (lambda: [md.RandomFlip(), md.Channels(axis=-1)], (5, 5, 3), md.ShapeError, r"Channels\(axis=-1\) before"),
        (lambda: [md.RandomFlip(**GIVEN)], (1, 5, 5), md.ShapeError, "leave it out of the bottoms"),
        (lambda: [md.RandomFlip(bottoms=["data", "label"])], (1, 5, 5), md.WiringError, "a name in `tops` for each"),
        (lambda: [md.Resize(size=(8, 8))], (16, 16, 3), md.ShapeError, "its 3 channels come last"),
        (lambda: [md.Resize(size=8)], (5, 5), md.ShapeError, r"size=\(8, 8\)"),
        (lambda: [md.Resize(like="label", bottoms="data")], (1, 5, 5), md.ShapeError, "does not fit"),
    ],
)
def test_mistakes(make, row, error, message):
    with pytest.raises(error, match=message):
        md.Net([md.MemoryData(data=[np.ones((4, *row)), np.ones(4)], batch_size=2), *make()], "reference")


def test_raw_images_are_read_as_the_next_convolution_reads_them():
    block = md.Block(name="y", layers=[md.RandomFlip(), md.Convolution(n_filter=1, kernel=(1, 1))])
    y = run(block, np.tile(np.arange(4.0).reshape(2, 2), (40, 1, 1)))["y"]
    assert len(np.unique(y, axis=0)) == 4
