import numpy as np
import pytest

import minidl as md
from minidl.testing import Trial, check_layer
from tests.backends_under_test import on_each_backend

CROP = md.Crop(name="crop", size=(3, 4), mirror=True, tops=["image", "mask"])


def run(layer, *inputs, training=True, seed=0):
    return Trial(layer, inputs, training, seed).run(md.Reference())


@pytest.mark.parametrize(("kind", "kept"), [(md.Dropout, 1 / 0.7), (md.RandomMask, 1)])
def test_a_share_is_dropped(kind, kept):
    ones = np.ones((100, 100))
    y = run(kind(name="y", ratio=0.3), ones)["y"]
    np.testing.assert_allclose(np.unique(y), [0, kept])
    assert np.mean(y == 0) == pytest.approx(0.3, abs=0.015)
    assert (run(kind(name="z", ratio=0.3), ones)["z"] != y).any()
    assert (run(kind(name="y", ratio=0.3), ones, seed=1)["y"] != y).any()


def test_whole_channels_are_dropped():
    y = run(md.Dropout(name="y", ratio=0.25, over="channels"), np.ones((50, 40, 3, 2)))["y"]
    assert (y == y[..., :1, :1]).all() and y.std(0).all() and y.std(1).all()
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.03)


def test_random_normal():
    layer = md.RandomNormal(name="y", shape=(50, 100), mean=2, std=3)
    y = run(layer)["y"]
    assert [y.mean(), y.std()] == pytest.approx([2, 3], abs=0.1)
    assert np.mean(np.abs(y - 2) < 3) == pytest.approx(0.6827, abs=0.015)
    assert (run(layer, training=False)["y"] == 2).all()


def test_crop_cuts_an_image_and_its_mask_alike_at_every_place():
    grid = np.arange(30).reshape(5, 6)
    tops = run(CROP, np.tile(grid, (400, 2, 1, 1)), np.tile(grid, (400, 1, 1)))
    assert (tops["image"] == tops["mask"][:, None]).all()
    windows = np.lib.stride_tricks.sliding_window_view(grid, (3, 4)).reshape(-1, 3, 4)
    np.testing.assert_array_equal(np.unique(tops["mask"], axis=0), np.unique([*windows, *windows[..., ::-1]], axis=0))
    unmirrored = run(md.Crop(name="y", size=(3, 4)), np.tile(grid, (400, 1, 1)))["y"]
    np.testing.assert_array_equal(np.unique(unmirrored, axis=0), windows)


@on_each_backend
@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (CROP, [(3, 2, 5, 6), (3, 5, 6)]),
        (md.Dropout(name="y"), [(3, 2, 5)]),
        (md.RandomNormal(name="y", shape=7), []),
    ],
)
def test_backends_draw_the_same(layer, inputs, backend):
    check_layer(layer, *inputs, backends=[backend])
