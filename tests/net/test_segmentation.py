"""`Dice`, `IoU` and the report of a segmentation."""

import tracemalloc

import numpy as np
import pytest

import minidl as md
from minidl.layers import counting
from tests.net.small import net, noise, rows

BOTH = {"bottoms": ["data", "label"]}


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(counting, "SLAB_VALUES", 500)


def report_of(scores, labels, *layers, **options):
    return net(rows(scores, labels, phase="test"), *layers, **options).evaluate()


def one_hot(labels, count=4):
    return np.moveaxis(np.eye(count)[labels], -1, 1)


def scans(*space):
    """Of four classes. Some rows lack class 2, where it is still predicted, and none has class 3."""
    labels = noise(6, 3, *space).argmax(1)
    labels[:2] %= 2
    return (noise(6, 4, *space, seed=1) + 1.5 * one_hot(labels)).astype(np.float32), labels


def by_sets(predicted, true):
    """The Dice of each row of two masks, averaged over the rows whose true mask is not empty."""
    pairs = [(a, b) for a, b in zip(predicted, true, strict=True) if b.any()]
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])


@pytest.mark.slow
@pytest.mark.parametrize("space", [(30,), (9, 7), (4, 6, 5)])
@pytest.mark.parametrize("background", [False, True])
def test_dice_and_iou_are_those_of_monai(space, background):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("monai.metrics")
    scores, labels = scans(*space)
    layers = [kind(name=kind.__name__, background=background, **BOTH) for kind in (md.Dice, md.IoU)]
    report = report_of(scores, labels, *layers)
    for name, compute in {"Dice": theirs.compute_dice, "IoU": theirs.compute_iou}.items():
        masks = torch.tensor(one_hot(scores.argmax(1))), torch.tensor(one_hot(labels))
        each = compute(*masks, include_background=background).nanmean(0)
        np.testing.assert_allclose(report.each[name][not background :], each, rtol=1e-6)
        assert report[name] == pytest.approx(each.nanmean().item())


@pytest.mark.parametrize("form", ["classes", "one-hot", "ignored", "different sizes", "probabilities"])
def test_each_row_and_class_is_scored_by_itself(form):
    scores, labels = scans(9, 7)
    counted = np.ones(labels.shape, bool)
    given, options = (scores, one_hot(labels) if form == "one-hot" else labels), dict(BOTH)
    if form in ("ignored", "different sizes"):
        counted[::2, 5:] = False
        given, options["ignore_label"] = (scores, np.where(counted, labels, 255)), 255
    if form == "different sizes":
        given = [[row[..., : 9 if k % 2 else 5, :] for k, row in enumerate(x)] for x in (scores, labels)]
    if form == "probabilities":
        options["bottoms"] = ["softmax", "label"]
    report = report_of(*given, md.Softmax(name="softmax"), md.Dice(name="dice", **options))
    each = [by_sets((scores.argmax(1) == k) & counted, (labels == k) & counted) for k in (1, 2)]
    np.testing.assert_allclose([report["dice"], *report.each["dice"]], [np.mean(each), np.nan, *each, np.nan])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("top", "threshold"), [("data", 0), ("loss", 0), ("loss", 0.5)])
def test_masks_that_overlap_all_count(channels, top, threshold):
    masks = noise(6, channels, 9, 7) > 0
    scores = noise(*masks.shape, seed=1) + masks - 0.5
    dice = md.Dice(name="dice", bottoms=[top, "label"], threshold=threshold)
    report = report_of(scores, masks, md.BinaryCrossEntropyLoss(name="loss", **BOTH), dice)
    each = [by_sets(scores[:, k] > 0, masks[:, k]) for k in range(channels)]
    np.testing.assert_allclose([report["dice"], *report.each["dice"][-channels:]], [np.mean(each), *each])


def test_a_report_leads_with_dice_even_if_the_net_asks_only_for_accuracy():
    scores, labels = scans(9, 7)
    layers = md.SoftmaxLoss(name="loss", **BOTH), md.Accuracy(name="accuracy", **BOTH)
    report = report_of(scores, np.array(list("abcd"))[labels], *layers, classes=list("abcd"))
    lines = [line.split() for line in str(report).splitlines()[1:]]
    each = [by_sets(scores.argmax(1) == k, labels == k) for k in (1, 2)]
    assert [line[0] for line in lines] == ["class", *"abcd", "mean", "loss", "accuracy", "Always"]
    assert [line[1] for line in lines[:6]] == [
        "Dice",
        "-",
        f"{each[0]:.4f}",
        f"{each[1]:.4f}",
        "-",
        f"{np.mean(each):.4f}",
    ]
    assert list(report) == ["loss", "accuracy"]


def test_dice_needs_positions():
    with pytest.raises(md.ShapeError, match=r"Dice.*\(rows, classes, \*spatial\)"):
        report_of(noise(6, 3), np.arange(6) % 3, md.Dice(**BOTH))


def test_a_large_row_is_counted_in_less_memory_than_it_takes(monkeypatch):
    monkeypatch.setattr(counting, "SLAB_VALUES", 2**14)
    scores, labels = noise(1, 3, 64, 64, 64), np.ones((1, 1, 64, 64, 64), np.float32)
    tracemalloc.start()
    for kind in (md.Dice, md.Accuracy, md.Confusion):
        kind(**BOTH).tally(scores, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.nbytes / 4


class Own(md.Layer):
    def forward(self, scope, x):
        return md.ops.sigmoid(x)


@pytest.mark.parametrize("squash", [md.Activation(neuron="sigmoid"), md.Scale(neuron="sigmoid"), md.Softmax(), Own()])
def test_metrics_tell_probabilities_from_scores(squash):
    scores = noise(6, 1, 9) * np.array([[1], [-1]], np.float32)
    masks, given = one_hot(noise(6, 2, 9, seed=1).argmax(1), 2), {"bottoms": ["p", "label"]}
    metrics = md.Dice(name="dice", **given), md.BinaryAccuracy(name="right", **given)
    report = net(rows(scores, masks), md.Block(name="p", layers=[squash]), *metrics).evaluate([scores, masks], tile=4)
    assert report["right"] == pytest.approx(((scores > 0) == masks).mean())
    assert report["dice"] == pytest.approx(np.mean([by_sets(scores[:, k] > 0, masks[:, k] > 0) for k in range(2)]))


@pytest.mark.parametrize("loss", [md.DiceLoss, md.BinaryCrossEntropyLoss])
def test_masks_are_known_to_overlap_though_the_loss_reads_them_flipped(loss):
    scores, masks = noise(6, 2, 9), noise(6, 2, 9, seed=1) > 0
    layers = md.RandomFlip(tops=["x", "mask"], **BOTH), loss(bottoms=["x", "mask"]), md.Dice(name="dice", **BOTH)
    found = net(rows(scores, masks), *layers).evaluate([scores, masks])["dice"]
    assert found == pytest.approx(np.mean([by_sets(scores[:, k] > 0, masks[:, k]) for k in range(2)]))
