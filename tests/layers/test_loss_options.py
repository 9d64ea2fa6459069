"""Row weights, weights for each label, and the losses for segmentation."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import minidl as md
from tests.layers.test_noise import run

random = np.random.default_rng(0)
X, COUNTS = random.normal(size=(7, 2, 5)), np.array([2, 0, 1, 3, 1, 0, 4])
CLASSES, BITS, VALUES = (
    random.integers(3, size=(7, 5)),
    random.integers(2, size=(7, 3, 5)),
    random.normal(size=(7, 3, 5)),
)
GIVEN = {"name": "loss", "bottoms": ["scores", "label"]}


@dataclass(frozen=True, kw_only=True)
class Quartic(md.Loss):
    def forward(self, scope, prediction, target):
        return (prediction - target) ** 4


def net_of(data, *losses, **options):
    rows = md.MemoryData(data=data, tops=["data", "label", "weight"][: len(data)], batch_size=len(data[0]))
    return md.Net([rows, md.Convolution(name="scores", n_filter=3, kernel=(1,)), *losses], "reference", **options)


def stepped(net):
    md.Solver(net, md.SGD(0.1), progress=False).solve(max_iter=2)
    return net.parameters["scores/weight"]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "target"),
    [
        (md.SoftmaxLoss, {"class_weights": [1, 3, 2], "ignore_label": 0}, CLASSES),
        (md.DiceLoss, {}, CLASSES),
        (md.BinaryCrossEntropyLoss, {"reduction": "mean"}, BITS),
        (md.SquareLoss, {"skip_missing": True}, np.where(BITS, VALUES, np.nan)),
        (Quartic, {}, VALUES),
    ],
)
def test_a_row_of_weight_n_counts_as_n_rows(kind, options, target, mixed):
    data = [[row[..., : 5 - n % 3] for n, row in enumerate(x)] if mixed else x for x in (X, target)]
    repeated = [[x[n] for n in np.arange(7).repeat(COUNTS)] for x in data]
    plain = net_of(repeated, kind(**GIVEN, **options))
    weighted = net_of([*data, COUNTS], kind(name="loss", bottoms=["scores", "label", "weight"], **options))
    assert weighted.evaluate([*data, COUNTS])["loss"] == pytest.approx(plain.evaluate(repeated)["loss"])
    np.testing.assert_allclose(stepped(weighted), stepped(plain), atol=1e-6)


def test_the_weighted_mean_is_over_all_chunks_and_predicting_needs_no_weights(tmp_path):
    x, y, weights = random.normal(size=(3, 50_000))
    weights = np.sort(abs(weights))
    layers = [
        md.MemoryData(data=[x, y, weights], tops=["x", "y", "root"], batch_size=8),
        md.Power(name="weight", bottoms="root", power=2),
        md.Block(
            name="head",
            bottoms=["x", "y", "weight"],
            inputs=["a", "b", "c"],
            layers=[md.AbsoluteLoss(name="loss", bottoms=["a", "b", "c"])],
        ),
    ]
    md.Net(layers, "reference").save(tmp_path / "model.h5")
    net = md.load(tmp_path / "model.h5", "reference")
    assert net.evaluate([x, y, weights])["head/loss"] == pytest.approx(np.average(abs(x - y), weights=weights**2))
    np.testing.assert_allclose(net.predict(x[:3]), x[:3], 1e-6)


def test_a_weight_for_each_position():
    loss, keeps = md.SoftmaxLoss(bottoms=["scores", "label", "weight"]), CLASSES != 1
    ignoring = net_of([X, CLASSES], md.SoftmaxLoss(**GIVEN, ignore_label=1))
    np.testing.assert_allclose(stepped(net_of([X, CLASSES, keeps], loss)), stepped(ignoring), atol=1e-6)


@pytest.mark.parametrize("shape", [(7, 5), (7, 1, 5), (7, 3, 5)])
def test_a_mean_over_values_takes_weights_for_them_or_their_positions(shape):
    weights, given = np.random.default_rng(1).random(shape), {"name": "loss", "bottoms": ["scores", "label", "weight"]}
    net = net_of(data := [X, VALUES, weights], md.AbsoluteLoss(reduction="mean", **given))
    spread = np.broadcast_to(weights.reshape(7, -1, 5), VALUES.shape)
    assert net.evaluate(data)["loss"] == pytest.approx(np.average(abs(net.predict(X) - VALUES), weights=spread))
    with pytest.raises(md.ShapeError, match='reduction="mean"'):
        net_of(data, md.AbsoluteLoss(**given))


class Worst(Quartic):
    def result(self, total, count):
        return total


@pytest.mark.parametrize(
    ("kind", "weights", "error", "message"),
    [
        (Quartic, COUNTS * [1, 1, 1, -1, 1, 1, 1], md.DataError, "row 3 .* the weight -3"),
        (Quartic, COUNTS * 0, md.DataError, "no row would count"),
        (Quartic, np.ones((7, 2)), md.ShapeError, "one weight for each row"),
        (Worst, COUNTS, md.ConfigError, "its own tally or result"),
    ],
)
def test_unfit_weights_are_refused(kind, weights, error, message):
    with pytest.raises(error, match=message):
        net_of([X, VALUES, weights], kind(bottoms=["scores", "label", "weight"]))


def test_balanced_is_each_labels_ratio_of_zeros_to_ones():
    y = np.zeros((7, 3, 5), int)
    y[0, 0], y[1:3, 0], y[:5, 1] = 1, 9, 1  # the third label has no ones
    balanced, listed = (
        net_of([X, y], md.BinaryCrossEntropyLoss(**GIVEN, positive_weight=each, ignore_label=9))
        for each in ("balanced", [4 / 1, 2 / 5, 1])
    )
    np.testing.assert_allclose(stepped(balanced), stepped(listed), atol=1e-6)
    assert balanced.evaluate([X, BITS])["loss"] == pytest.approx(listed.evaluate([X, BITS])["loss"])
    with pytest.raises(md.ShapeError, match="2 numbers, for scores of 3 labels"):
        net_of([X, BITS], md.BinaryCrossEntropyLoss(**GIVEN, positive_weight=[1, 2]))


def test_the_focal_loss_has_a_gradient_where_the_net_is_sure():
    found = run(md.SoftmaxLoss(focal=0.5), np.array([[500.0, 0], [0, 500]]), np.array([0, 0]))
    np.testing.assert_allclose(found["the gradient of input0"], [[0, 0], [-0.5, 0.5]], atol=1e-9)


@pytest.mark.parametrize("others", [[], [md.BinaryCrossEntropyLoss(bottoms=["scores", "label"])]])
def test_dice_loss_sees_that_masks_overlap_and_remembers_it(others, tmp_path):
    net_of([X, BITS], md.DiceLoss(**GIVEN), *others).save(tmp_path / "model.h5")
    net = md.load(tmp_path / "model.h5", "reference")
    np.testing.assert_allclose(net.predict(X, "loss"), 1 / (1 + np.exp(-net.predict(X, "scores"))), 1e-6)


def test_it_sees_that_inside_blocks_too(tmp_path):
    layer = md.DiceLoss(bottoms=["a", "b"])
    for _ in range(2):
        layer = md.Block(name="head", bottoms=["a", "b"], inputs=["a", "b"], layers=[layer])
    net_of([X, BITS], replace(layer, bottoms=["scores", "label"])).save(tmp_path / "model.h5")
    net = md.load(tmp_path / "model.h5", "reference")
    np.testing.assert_allclose(net.predict(X), 1 / (1 + np.exp(-net.predict(X, "scores"))), 1e-6)


@pytest.mark.parametrize("squash", [md.Softmax(), md.Activation(neuron="sigmoid")], ids=str)
def test_dice_loss_on_probabilities_is_noticed(squash):
    with pytest.warns(UserWarning, match="Give it the scores without one"):
        net_of([X, CLASSES], md.Block(name="p", layers=[squash]), md.DiceLoss(bottoms=["p", "label"]))


def test_weights_that_would_cancel_in_a_batch_of_one_are_noticed():
    def solved(loss):
        data = md.MemoryData(data=[X, CLASSES[:, 0], COUNTS], tops=["data", "label", "weight"], batch_size=1)
        md.Solver(md.Net([data, md.InnerProduct(name="scores", output_dim=3), loss], "reference"), md.SGD(0.1))

    with pytest.raises(md.ConfigError, match="Raise batch_size"):
        solved(md.SoftmaxLoss(bottoms=["scores", "label", "weight"]))
    with pytest.warns(UserWarning, match="Raise batch_size"):
        solved(md.SoftmaxLoss(**GIVEN, class_weights=[1, 2, 3]))


def test_one_hot_masks_get_a_softmax():
    one_hot = np.eye(3)[CLASSES].swapaxes(1, 2)
    np.testing.assert_allclose(net_of([X, one_hot], md.DiceLoss(**GIVEN)).predict(X).sum(1), 1, 1e-6)
    with pytest.raises(md.DataError, match="add up to 1"):
        net_of([X, BITS], md.DiceLoss(**GIVEN), md.SoftmaxLoss(bottoms=["scores", "label"]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_against_monai():
    torch, monai = pytest.importorskip("torch"), pytest.importorskip("monai.losses")
    smooth, exclusive = {"smooth_nr": 1, "smooth_dr": 1}, {"softmax": True, "to_onehot_y": True}
    focal = monai.FocalLoss(gamma=2, use_softmax=True, to_onehot_y=True)
    for ours, theirs, target in [
        (md.DiceLoss(), monai.DiceLoss(**exclusive, **smooth), CLASSES[:, None]),
        (md.DiceLoss(background=False, smooth=1e-5), monai.DiceLoss(False, **exclusive), CLASSES[:, None]),
        (md.DiceLoss(multilabel=True), monai.DiceLoss(sigmoid=True, **smooth), BITS),
        (md.SoftmaxLoss(focal=2, weight=1 / 3), focal, CLASSES[:, None]),  # MONAI also averages over the classes
    ]:
        expected = theirs(torch.tensor(VALUES), torch.tensor(target)).item()
        assert run(ours, VALUES, target)["the loss"] == pytest.approx(expected, 1e-5)
