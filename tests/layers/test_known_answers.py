import numpy as np
import pytest

import minidl as md
from minidl.testing import Trial
from tests.backends_under_test import on_each_backend
from tests.net.small import net, noise, rows, score, through

BOTTOMS = ["scores", "label"]


@on_each_backend
def test_a_mean_does_not_count_the_overhang(backend):
    pool = md.Pooling(name="pool", kernel=(3, 3), stride=2, mode="mean")
    np.testing.assert_allclose(
        through(np.arange(1, 17).reshape(1, 4, 4), pool, backend=backend).ravel(), [6, 7.5, 12, 13.5], 1e-6
    )


@pytest.mark.parametrize(("length", "kernel", "stride", "pooled"), [(10, 3, 2, 5), (32, 1, 2, 16), (6, 2, 3, 2)])
def test_pooled_lengths(length, kernel, stride, pooled):
    assert through(noise(1, length), md.Pooling(name="pool", kernel=kernel, stride=stride)).shape == (1, 1, pooled)


@on_each_backend
def test_nan_and_infinity_pass_through_max_pooling(backend):
    x = np.array([[10, np.nan, -np.inf, -np.inf, np.inf, 1]])
    trial = Trial(md.Pooling(name="pool", kernel=2), [x], training=False)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(trial.run(backend)["pool"].ravel(), [np.nan, -np.inf, np.inf])


def test_argmax_of_nan_is_nan():
    found = Trial(md.Argmax(name="best"), [np.array([[1, np.nan, 0], [0, 2, 2]])], training=False).run(md.Reference())
    np.testing.assert_array_equal(found["best"], [np.nan, 1])


def test_softmax_loss():
    scores, labels = np.array([[1, 2, 3]] * 2), np.array([2, 0])
    assert score(md.SoftmaxLoss(name="l", bottoms=BOTTOMS), scores, labels)["l"] == pytest.approx(1.407606)
    weighted = md.SoftmaxLoss(name="l", bottoms=BOTTOMS, class_weights=(1, 2, 5))
    assert score(weighted, scores, labels)["l"] == pytest.approx(0.740939)


@on_each_backend
def test_huge_scores_give_the_exact_loss(backend):
    loss = md.SoftmaxLoss(name="l", bottoms=BOTTOMS)
    assert score(loss, np.array([[-431, 279, 427]]), np.array([0]), backend=backend)["l"] == 858


def test_lrn():
    found = through([[1, 2, 3]], md.LRN(name="lrn", size=3, alpha=1, beta=0.75, k=1))
    np.testing.assert_allclose(found, [[0.479207, 0.544546, 0.854815]], atol=1e-6)


def test_lenet_has_431080_parameters():
    lenet = net(
        md.Input(name="data", shape=(1, 28, 28)),
        md.Convolution(name="conv1", n_filter=20, kernel=(5, 5)),
        md.Pooling(name="pool1", kernel=(2, 2)),
        md.Convolution(name="conv2", n_filter=50, kernel=(5, 5)),
        md.Pooling(name="pool2", kernel=(2, 2)),
        md.InnerProduct(name="ip1", output_dim=500, neuron="relu"),
        md.InnerProduct(name="ip2", output_dim=10),
    )
    assert sum(value.size for value in lenet.parameters.values()) == 431_080
    lines = [" ".join(line.split()) for line in lenet.summary().splitlines()]
    assert lines[4] == "conv2 Convolution (rows, 50, 8, 8) 25,050 1,600,000 113.0 kB"
    assert lines[8].startswith("total 431,080 2,293,000")


def test_balanced_weights_come_from_the_training_labels():
    scores, labels = noise(10, 3), np.array([0] * 8 + [1] * 2)
    loss = md.SoftmaxLoss(name="l", bottoms=BOTTOMS, class_weights="balanced")
    losses = np.logaddexp.reduce(scores, axis=1) - scores[np.arange(10), labels]
    built = net(rows(scores, labels, tops=BOTTOMS), loss)
    assert built.evaluate((scores, labels))["l"] == pytest.approx((losses[:8].mean() + losses[8:].mean()) / 2)
    assert built.evaluate((scores[7:9], labels[7:9]))["l"] == pytest.approx((losses[7] + 4 * losses[8]) / 5)


def test_a_batch_of_ignored_labels_has_no_loss_and_no_gradient():
    loss = md.SoftmaxLoss(name="l", bottoms=BOTTOMS, ignore_label=255)
    built, batch = net(rows(noise(2, 3), [0, 255], tops=BOTTOMS), loss), (noise(2, 3), np.array([255, 255]))
    assert built.evaluate(batch)["l"] == 0 and (built.gradients(batch)["scores"] == 0).all()


def test_gradients_stay_finite_at_zero():
    same, loss = noise(2, 3), md.ContrastiveLoss(name="l", bottoms=["a", "root", "similar"])
    data = rows(same * 0, same * 0, [0, 1], tops=["a", "b", "similar"])
    found = net(data, md.Power(name="root", bottoms="b", power=1.5), loss).gradients(data)
    assert (found["a"] == 0).all() and (found["b"] == 0).all()


def test_wasserstein_moves_all_the_mass_onto_one_class():
    scores, costs = noise(4, 3), np.abs(np.subtract.outer(range(3), range(3)))
    expected = (np.exp(scores) / np.exp(scores).sum(1, keepdims=True) * costs[[0, 1, 2, 0]]).sum(1).mean()
    loss = md.WassersteinLoss(name="l", bottoms=BOTTOMS, ground_metric=costs)
    assert score(loss, scores, np.array([0, 1, 2, 0]))["l"] == pytest.approx(expected, rel=1e-5)


def test_wasserstein_takes_any_number_of_iterations():
    costs, target = np.abs(np.subtract.outer(range(3), range(3))), np.array([[0.5, 0.25, 0.258]] * 2)
    losses = [md.WassersteinLoss(name="l", bottoms=BOTTOMS, ground_metric=costs, iterations=n) for n in (100, 20_000)]
    few, many = (score(loss, noise(2, 3), target, backend="cpu")["l"] for loss in losses)
    assert many == pytest.approx(few, rel=1e-5)
