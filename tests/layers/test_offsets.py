"""A large offset must not leak into what a normalisation gives. These run in float32, where it could."""

import numpy as np
import pytest

import minidl as md
from minidl.interop.caffe.layers import CaffeMVN
from minidl.testing import Trial
from tests.net.small import net, noise, rows

LAYERS = {
    "layer norm": (md.LayerNorm(name="norm", affine=False), (3, 5000), (1,)),
    "over channels": (md.LayerNorm(name="norm", affine=False, over="channels"), (3, 700, 2), (1,)),
    "batch norm": (md.BatchNorm(name="norm", affine=False), (7, 2, 50, 100), (0, 2, 3)),
    "of a table": (md.BatchNorm(name="norm", affine=False), (1000, 2), (0,)),
    "mvn": (CaffeMVN(name="norm", axis=2, variance=True, eps=1e-9), (3, 2, 5000), (2,)),
}


def in_training(layer, x):
    return Trial(layer, [x.astype(np.float32)], training=True).run(md.CPU())


@pytest.mark.parametrize(("layer", "shape", "axes"), LAYERS.values(), ids=LAYERS)
def test_a_constant_gives_zero_and_an_offset_changes_nothing(layer, shape, axes):
    for value in (273.15, 65535, 1.7e9):
        found = in_training(layer, np.full(shape, value))
        assert (found["norm"] == 0).all() and np.isfinite(found["the gradient of input0"]).all()
    x = (noise(*shape) + np.float32(65535)).astype(float)
    expected = (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)
    np.testing.assert_allclose(in_training(layer, x)["norm"], expected, atol=2**-8)  # the spacing of float32 there


def test_the_running_mean_reaches_a_constant():
    x = np.full((8, 2), [273.15, 65535])
    loss = md.SquareLoss(name="loss", bottoms=["norm", "label"])
    built = net(rows(x, 0 * x), md.BatchNorm(name="norm"), loss, backend="cpu")
    md.Solver(built, md.SGD(0.0), progress=False).solve(max_iter=300)
    assert (built.predict(x) == 0).all()


def test_lrn_of_a_large_constant():
    x = np.full((1, 9), 65535.0)
    found = net(md.Input(shape=9), md.LRN(name="lrn"), backend="cpu").predict(x)
    np.testing.assert_allclose(found[0, 2:-2], 65535 / (1 + 65535**2) ** 0.75, rtol=1e-5)
