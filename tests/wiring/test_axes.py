import re

import numpy as np
import pytest

import minidl as md
from minidl.testing import check_layer
from tests.backends_under_test import on_each_backend
from tests.net.small import net, noise, rows, through


def conv(kernel, name="conv", **options):
    return md.Convolution(name=name, n_filter=2, kernel=kernel, **options)


def pool(kernel):
    return md.Pooling(name="pool", kernel=kernel)


@pytest.mark.parametrize(
    ("shape", "kernel", "weight"),
    [
        ((3, 32, 32), (5, 5), (3, 5, 5)),
        ((28, 28), (5, 5), (1, 5, 5)),
        ((360,), (5,), (1, 5)),
        ((360,), 5, (1, 5)),
        ((1, 360), (5,), (1, 5)),
        ((1, 360), 5, (1, 5)),
        ((12, 360), (5,), (12, 5)),
        ((32, 36, 11), (3, 3, 3), (1, 3, 3, 3)),
        ((2, 8, 8, 8), 3, (2, 3, 3, 3)),
        ((1, 1, 360), (1, 5), (1, 1, 5)),
        ((8, 360, 1), (5, 1), (8, 5, 1)),
        ((47, 12), (5,), (47, 5)),
        ((4, 1), (1,), (4, 1)),
    ],
)
def test_readings_of_raw_data(shape, kernel, weight):
    assert net(md.Input(name="data", shape=shape), conv(kernel)).parameters["conv/weight"].shape[1:] == weight


@pytest.mark.parametrize("layer", [conv, pool])
@pytest.mark.parametrize(
    ("shape", "kernel", "offers"),
    [
        ((28, 28), 5, ["(5,)", "(5, 5)"]),
        ((3, 32, 32), 5, ["(5, 5)", "(5, 5, 5)"]),
        ((32, 32, 3), (3, 3), ["md.Channels"]),
        ((28, 28, 1), (5, 5), ["md.Channels"]),
        ((360, 12), (5,), ["md.Channels"]),
        ((48, 12), (5,), ["md.Channels"]),
        ((1, 1, 360), (5, 1), ["(1, 5)", "Mocha"]),
        ((1, 1, 360), 5, ["(1, 5)"]),
        ((1, 2), (5,), ["does not fit", "(2,)"]),
        ((360,), (5, 5), ["2 spatial axes"]),
    ],
)
def test_guesses_are_refused(layer, shape, kernel, offers):
    with pytest.raises(md.ShapeError, match=re.escape(str(layer(kernel)))) as caught:
        net(md.Input(name="data", shape=shape), md.Rescale(name="scaled", scale=2), layer(kernel))
    assert all(offer in str(caught.value) for offer in offers)


def test_width_first_is_refused_after_a_convolution_and_with_padding():
    signal = md.Input(name="data", shape=(1, 1, 360))
    with pytest.raises(md.ShapeError, match=r"Pooling 'pool'.*\(1, 2\)"):
        net(signal, conv((1, 5)), pool((2, 1)))
    with pytest.raises(md.ShapeError, match=r"\(1, 5\)"):
        net(signal, conv((5, 1), pad="same"))


def test_once_the_channels_are_fixed_one_number_will_do():
    assert through(noise(2, 32, 32, 3), md.Channels(name="c", axis=-1), conv(5)).shape == (2, 2, 28, 28)
    assert through(noise(2, 360, 12), md.Channels(name="c", axis=1), conv(5)).shape == (2, 2, 8)
    assert through(noise(2, 28, 28), md.Channels(name="c", axis=None), conv(5)).shape == (2, 2, 24, 24)
    wide = md.Convolution(name="wide", n_filter=64, kernel=(5, 5))
    assert through(noise(2, 12, 12), wide, pool(2), conv(3)).shape == (2, 2, 2, 2)


@pytest.mark.parametrize(
    ("shape", "after", "axis"),
    [
        ((6,), [md.InnerProduct(name="ip", output_dim=2)], 1),
        ((6,), [md.InnerProduct(name="ip", output_dim=9), conv((3,))], 1),
        ((6,), [conv((3,))], None),
        ((6,), [md.Dropout(name="drop"), pool(2), conv(3)], None),
        ((6,), [*(md.Identity(name=f"n{k}") for k in range(1100)), conv(3)], None),
        ((3, 6), [conv((3,))], 1),
        ((3, 6), [conv((3, 3))], None),
        ((6, 5, 3), [md.Channels(name="c", axis=-1), conv(3)], 3),
        ((6, 5, 3), [md.Permute(name="p", axes=(0, 3, 1, 2)), conv((3, 3))], 3),
        ((36,), [md.Reshape(name="r", shape=(1, 6, 6)), conv(3)], None),
        ((2, 36), [md.Reshape(name="r", shape=(2, 6, 6)), conv((3, 3))], 1),
    ],
)
def test_standardize_takes_the_channels_of_the_convolution_after_it(shape, after, axis):
    x = noise(20, *shape) * 3 + 5
    built = net(rows(x), md.Standardize(name="std"), *after)
    axes = tuple(each for each in range(x.ndim) if each != axis)
    mean, deviation = x.mean(axes, float, keepdims=True), x.std(axes, float, keepdims=True)
    np.testing.assert_allclose(built.parameters["std/mean"], mean.ravel())
    np.testing.assert_allclose(built.parameters["std/deviation"], deviation.ravel())
    np.testing.assert_allclose(built.predict(x, top="std"), (x - mean) / deviation, atol=1e-12)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (md.SquareLoss(name="l", bottoms=["data", "label"]), "must match"),
        (md.SoftmaxLoss(name="l", bottoms=["label", "data"]), "BinaryCrossEntropyLoss"),
        (md.SoftmaxLoss(name="l", bottoms=["data", "label"]), r"need labels of shape \(rows, 6\)"),
        (md.ElementWise(name="l", bottoms=["data", "label"]), "same shape"),
        (md.Concat(name="l", bottoms=["data", "label"]), "cannot be joined"),
        (md.Rescale(name="l", scale=[1, 2, 3]), r"the shape \(3, 1\)"),
        (md.Reshape(name="l", shape=(4, -1)), "sizes differ"),
        (md.Slice(name="l", tops=["a", "b"]), "equal pieces"),
        (md.Softmax(name="l", axis=-3), "no axis -3"),
        (md.Crop(name="l", size=(7,)), "does not fit"),
        (md.Pad(name="l", pad=(6,), mode="reflect"), "too short"),
        (md.Convolution(name="l", n_filter=2, n_group=2, kernel=(3,)), "does not divide its 3"),
        (md.Deconvolution(name="l", n_filter=2, kernel=(3,), pad=4), "leaves nothing"),
        (md.InnerProduct(name="l", output_dim=2, weight_init=np.ones((18, 2))), r"\(2, 18\)"),
    ],
)
def test_shapes_that_do_not_fit_name_the_layer_and_its_bottoms(layer, message):
    with pytest.raises(md.ShapeError, match=f"'l', reading.*{message}"):
        net(rows(noise(4, 3, 6), np.zeros(4)), layer)


@on_each_backend
@pytest.mark.parametrize("mode", ["max", "mean"])
def test_rounding_up_lets_a_kernel_be_larger_than_its_input(backend, mode):
    torch = pytest.importorskip("torch")
    x = noise(3, 2, 2, 7)
    layer = md.Pooling(name="pool", kernel=(3, 3), stride=2, mode=mode)
    expected = getattr(torch.nn.functional, "max_pool2d" if mode == "max" else "avg_pool2d")
    np.testing.assert_allclose(
        through(x, layer, backend=backend), expected(torch.tensor(x), 3, 2, ceil_mode=True), atol=1e-6
    )
    check_layer(layer, x, backends=[backend])


@pytest.mark.parametrize("options", [{"kernel": 5, "rounding": "floor"}, {"kernel": 5, "stride": 1}, {"kernel": 9}])
def test_a_pooling_kernel_that_leaves_no_window_or_is_mostly_overhang_is_refused(options):
    with pytest.raises(md.ShapeError, match="does not fit"):
        through(noise(2, 4), md.Pooling(name="pool", **options))


def test_standardize_sees_the_channel_that_pooling_adds():
    built = net(rows(noise(4, 8, 8)), md.Standardize(name="std"), pool((2, 2)), conv(3))
    assert built.parameters.shapes["std/mean"] == (1,)
