"""Metrics and the report, against scikit-learn."""

import tracemalloc

import numpy as np
import pytest

import minidl as md
from minidl.layers import counting
from minidl.net import runner
from tests.net.small import net, noise, rows, score

sklearn = pytest.importorskip("sklearn.metrics")
special = pytest.importorskip("scipy.special")

BOTH = {"bottoms": ["data", "label"]}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_VALUES", 1)
    monkeypatch.setattr(counting, "SLAB_VALUES", 200)


def report_of(scores, labels, *layers, **options):
    return net(rows(scores, labels, phase="test"), *layers, **options).evaluate()


def lines(report):
    return [line.split() for line in str(report).splitlines()]


@pytest.mark.parametrize("positions", [(), (2,)])
@pytest.mark.parametrize("loss_phase", [None, "train"])
def test_several_labels_in_a_row_are_scored_one_by_one(positions, loss_phase):
    truth = noise(150, 3, *positions) > 0.5
    scores = 2 * truth - 1 + noise(*truth.shape, seed=1)
    scores[:, 2] -= 20  # never found
    report = report_of(
        scores,
        truth,
        md.BinaryCrossEntropyLoss(name="loss", phase=loss_phase, **BOTH),
        md.BinaryAccuracy(name="balanced", balanced=True, **BOTH),
        md.AUC(name="auc", **BOTH),
    )
    truth, scores = (np.moveaxis(each, 1, -1).reshape(-1, 3) for each in (truth, scores))
    precision, recall, f1, counts = sklearn.precision_recall_fscore_support(truth, scores > 0, zero_division=np.nan)
    areas = sklearn.roc_auc_score(truth, scores, average=None)
    last, mean = (next(line for line in lines(report) if line[0] == first) for first in ("2", "mean"))
    assert last[-5:] == [str(counts[2]), "-", "0.0%", "0.0%", f"{areas[2]:.4f}"]
    macro = sklearn.precision_recall_fscore_support(truth, scores > 0, zero_division=np.nan, average="macro")[:3]
    assert mean[-4:] == [*(f"{each:.1%}" for each in macro), f"{areas.mean():.4f}"]
    np.testing.assert_allclose([report.precision, report.recall, report.f1], [precision, recall, f1])
    np.testing.assert_array_equal(report.confusion, sklearn.multilabel_confusion_matrix(truth, scores > 0))
    np.testing.assert_allclose([report["auc"], *report.each["auc"]], [areas.mean(), *areas])
    balanced = [sklearn.balanced_accuracy_score(truth[:, k], scores[:, k] > 0) for k in range(3)]
    assert report["balanced"] == pytest.approx(np.mean(balanced)) and "would score 0.5000" in str(report)


def test_auc_of_several_labels_leaves_out_ignored_ones_and_labels_without_both_answers():
    scores, labels = noise(150, 3), (noise(150, 3, seed=1) > 0).astype(int)
    labels[:70, 0], labels[:, 2] = 9, 0
    report = report_of(scores, labels, md.AUC(name="auc", multilabel=True, ignore_label=9, **BOTH))
    areas = [sklearn.roc_auc_score(labels[70:, 0], scores[70:, 0]), sklearn.roc_auc_score(labels[:, 1], scores[:, 1])]
    np.testing.assert_allclose([report["auc"], *report.each["auc"]], [np.mean(areas), *areas, np.nan])


@pytest.mark.parametrize(
    ("options", "baseline"),
    [({}, 0.9), ({"balanced": True}, 1 / 3), ({"top_k": 2}, 0.97), ({"top_k": 2, "balanced": True}, 2 / 3)],
)
def test_an_accuracy_stands_beside_its_own_baseline(options, baseline):
    labels = np.repeat([1, 2, 0], [90, 7, 3])  # no row of class 3
    text = str(report_of(noise(100, 4), labels, md.Accuracy(name="a", **options, **BOTH)))
    assert text.count("would score") == 1 and f"would score {baseline:.4f}" in text


def test_r2_is_the_mean_over_the_targets():
    target = (noise(150, 4) * [1000, 1, 0, 0] + [0, 1e5, 273.15, 5]).astype(np.float32)
    prediction = target.copy()
    prediction[:, 1], prediction[0, 3] = target[:, 1].mean(dtype=float), 6
    each = sklearn.r2_score(target.astype(float), prediction.astype(float), multioutput="raw_values")
    report = report_of(prediction, target, md.R2(name="r2", **BOTH))
    np.testing.assert_allclose([report["r2"], *report.each["r2"]], [each.mean(), *each], atol=1e-9)
    assert ["0", "1.0000"] in lines(report)
    report = report_of(prediction, target, md.SquareLoss(name="loss", **BOTH))
    assert f"R² {each.mean():.4f}" in str(report) and ["0", "1.0000"] in lines(report)


def exact_areas(scores, labels):
    scores = scores.astype(float)
    odds = {k: scores[:, k] - special.logsumexp(np.delete(scores, k, 1), axis=1) for k in np.unique(labels)}
    return [sklearn.roc_auc_score(labels == k, each) for k, each in odds.items()]


@pytest.mark.parametrize("n_classes", [2, 3, 7])
@pytest.mark.parametrize("scale", [1, 500, 1e30])
def test_auc_ranks_by_log_odds_however_large_the_scores(n_classes, scale):
    labels = np.arange(150) % n_classes
    scores = ((noise(150, n_classes) + np.eye(n_classes)[labels]) * scale).astype(np.float32)
    report = report_of(scores, labels, md.AUC(name="auc", **BOTH))
    assert report["auc"] == pytest.approx(np.mean(exact_areas(scores, labels)), abs=1e-12)
    lone = score(md.AUC(name="auc", **BOTH), scores[:, :1], labels == 0)
    assert lone["auc"] == pytest.approx(sklearn.roc_auc_score(labels == 0, scores[:, 0]))


@pytest.mark.parametrize("top", ["softmax", "loss"])
def test_auc_of_probabilities_is_that_of_their_scores(top):
    scores, labels = 500 * noise(150, 3), np.arange(150) % 3
    layers = md.Softmax(name="softmax"), md.SoftmaxLoss(name="loss", **BOTH), md.AUC(name="auc", bottoms=[top, "label"])
    np.testing.assert_allclose(report_of(scores, labels, *layers).each["auc"], exact_areas(scores, labels))


def test_auc_is_the_same_when_the_scores_are_too_many_to_keep(monkeypatch):
    monkeypatch.setattr("minidl.net.evaluation.KEPT_VALUES", 300)
    scores, labels = np.round(noise(150, 3)), np.arange(150) % 3
    scores[:, 2] = -1000  # so that equal differences tie exactly
    report = report_of(scores, labels, md.AUC(name="auc", **BOTH))
    assert report.rows == 150
    np.testing.assert_allclose(report.each["auc"][:2], exact_areas(scores, labels)[:2])


def test_memory_follows_the_rows_with_100_000_classes(monkeypatch):
    monkeypatch.setattr(runner, "BLOCK_ROWS", 4)
    monkeypatch.setattr("minidl.net.evaluation.KEPT_VALUES", 2**20)
    x, both = noise(160, 2), {"bottoms": ["ip", "label"]}
    layers = [md.InnerProduct(name="ip", output_dim=100_000), md.SoftmaxLoss(name="loss", **both)]
    layers += [md.Accuracy(name="accuracy", **both), md.Confusion(name="matrix", **both), md.AUC(name="auc", **both)]
    built = net(rows(x, np.arange(160)), *layers)
    tracemalloc.start()
    try:
        said = built.classify(x)
        labels = np.where(np.arange(160) % 4, 99_999, said)
        report = built.evaluate((x, labels))
        text, peak = str(report), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 160 * 100_000 * 4  # what the scores alone would take
    assert report["accuracy"] == np.mean(said == labels) and len(text) < 3000 and 0.5 < report["auc"] < 1
    assert report["matrix"][99_999, said[1]] == np.sum((labels == 99_999) & (said == said[1]))
    assert (report.confusion.sum(), report.recall[99_999], report.recall[said[0]]) == (160, 0, 1)
    pytest.importorskip("matplotlib")
    assert report.plot().axes[0].get_title("left") == "40 of 160 right"
