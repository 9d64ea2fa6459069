"""`predict(samples=)`."""

import numpy as np
import pytest

import minidl as md
from tests.net.small import net, noise


def dropping(*before, shape=(1, 50), backend="reference"):
    return net(md.Input(shape=shape), *before, md.Dropout(ratio=0.25), backend=backend)


def test_each_row_and_draw_has_a_mask_of_its_own_and_the_seed_repeats_them_on_any_backend():
    x = np.ones((150, 1, 200), np.float32)
    draws = dropping().predict(x, samples=3, seed=5)
    assert draws.shape == (3, 150, 1, 200) and len(np.unique(draws.reshape(450, -1), axis=0)) == 450
    assert np.unique(draws) == pytest.approx([0, 4 / 3]) and (draws == 0).mean() == pytest.approx(0.25, abs=0.01)
    other = dropping(backend="cpu")
    other.predict(x[..., :70], samples=1)  # which must not change the program for the next size
    assert np.array_equal(other.predict(x, samples=3, seed=5) > 0, draws > 0)
    assert not np.array_equal(other.predict(x, samples=1, seed=6)[0] > 0, draws[1] > 0)
    assert np.array_equal(other.predict(x), x)


def test_batch_norm_and_augmentation_are_as_in_testing():
    built, x = dropping(md.RandomFlip(), md.RandomIntensity(noise=1), md.BatchNorm()), noise(4, 1, 50) + 3
    draws = built.predict(x, samples=4)
    np.testing.assert_allclose(draws, (draws != 0) * built.predict(x) * 4 / 3, rtol=1e-6)


def test_rows_of_different_sizes_and_tiles_have_draws_too():
    draws = dropping().predict([np.ones((1, 400)), np.ones((1, 7))], samples=2, tile=50, overlap=0)
    assert [[row.shape for row in draw] for draw in draws] == [[(1, 400), (1, 7)]] * 2
    assert len(np.unique(np.reshape([draw[0] > 0 for draw in draws], (16, 50)), axis=0)) == 16


def test_a_net_without_noise_says_that_its_draws_are_alike():
    with pytest.warns(UserWarning, match="All the samples are the same") as caught:
        net(md.Input(shape=(3,)), md.InnerProduct(output_dim=2)).predict(noise(2, 3), samples=2)
    assert caught[0].filename == __file__
    with pytest.raises(md.ConfigError, match="samples=0"):
        dropping().predict(noise(2, 1, 50), samples=0)
