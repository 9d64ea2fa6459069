"""Nets that use many layers together must learn their task."""

import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows


def train(built, iterations, rate=0.01):
    return md.Solver(built, md.Adam(rate), progress=False).solve(max_iter=iterations).loss


def test_signals_in_mochas_shape_train_with_the_kernels_that_the_error_offers():
    labels = np.arange(64) % 2
    x = noise(64, 1, 1, 40) + 2 * np.sin(np.arange(40)) * labels.reshape(-1, 1, 1, 1)

    def lenet(kernel, pool):
        conv = md.Convolution(name="conv", n_filter=4, kernel=kernel)
        return net(rows(x, labels, batch_size=16), conv, md.Pooling(name="pool", kernel=pool), *head(2))

    with pytest.raises(md.ShapeError, match=r"kernel=\(1, 5\)"):
        lenet((5, 1), (2, 1))
    train(built := lenet((1, 5), (1, 2)), 30)
    assert built.evaluate((x, labels))["accuracy"] == 1


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_u_net_labels_each_position_of_volumes_with_odd_sizes(backend, tmp_path):
    x = noise(8, 6, 7, 5)
    mask, same = np.where(x > 0, 7, 3), {"kernel": 3, "pad": "same"}
    mask[:, 0] = 255
    built = net(
        rows(x * 50 + 100, mask),
        md.Standardize(name="std"),
        md.Crop(name="crop", size=(5, 5, 5), mirror=True, bottoms=["std", "label"], tops=["cut", "mask"]),
        md.Convolution(name="fine", n_filter=4, kernel=(1, 1, 1)),
        md.BatchNorm(name="norm", neuron="relu"),
        md.Pooling(name="down", kernel=2),
        md.Convolution(name="coarse", n_filter=2, neuron="relu", **same),
        md.Deconvolution(name="up", n_filter=2, kernel=2, stride=2),
        md.Crop(name="fitted", like="norm"),
        md.Concat(name="both", bottoms=["norm", "fitted"]),
        md.Convolution(name="scores", n_filter=2, kernel=1),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "mask"], ignore_label=255, class_weights="balanced"),
        md.DiceLoss(name="dice", bottoms=["scores", "mask"], weight=0.5),
        md.Accuracy(name="accuracy", bottoms=["scores", "mask"]),
        classes=[3, 7],
        backend=backend,
    )
    train(built, 40, rate=0.05)
    built.save(tmp_path / "unet.h5")
    loaded = md.load(tmp_path / "unet.h5", backend)
    report, found = loaded.evaluate((x * 50 + 100, mask)), loaded.classify(x * 50 + 100)["loss"]
    assert report["accuracy"] == np.mean(found[:, 1:] == mask[:, 1:5, 1:6]) > 0.9


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_conditional_variational_autoencoder(backend):
    kinds = np.where(np.arange(64) % 2, "odd", "even")
    x = np.column_stack([kinds == "odd", *[noise(64) > 0] * 7]) * 0.8 + 0.1
    built = net(
        rows(x, kinds, batch_size=32),
        md.InnerProduct(name="code", output_dim=2),
        md.Slice(name="halves", tops=["mean", "log_variance"]),
        md.Rescale(name="half", bottoms="log_variance", scale=0.5),
        md.Activation(name="deviation", neuron="exp"),
        md.RandomNormal(name="noise", shape=1),
        md.ElementWise(name="spread", bottoms=["noise", "deviation"], operation="multiply"),
        md.ElementWise(name="z", bottoms=["mean", "spread"]),
        md.OneHot(name="kind", bottoms="label", n_class=2),
        md.Concat(name="both", bottoms=["z", "kind"]),
        md.InnerProduct(name="scores", output_dim=8),
        md.BinaryCrossEntropyLoss(name="rebuilt", bottoms=["scores", "data"], soft_labels=True),
        md.GaussianKLLoss(name="kl", bottoms=["mean", "log_variance"], weight=0.1),
        classes=["even", "odd"],
        backend=backend,
    )
    train(built, 150, rate=0.05)
    assert np.abs(built.predict({"data": x, "label": kinds}, top="rebuilt") - x).max() < 0.15


def test_the_training_loss_is_the_weighted_sum_and_the_report_has_each_unweighted():
    x, labels = noise(4, 3), np.arange(4) % 3
    built = net(rows(x, labels), *head(), md.SquareLoss(name="square", bottoms=["ip", "data"], weight=0.25))
    report = built.evaluate((x, labels))
    assert report["square"] == pytest.approx(((built.predict(x, top="ip") - x) ** 2).sum() / 8)
    assert train(built, 1)[0] == pytest.approx(report["loss"] + 0.25 * report["square"])
