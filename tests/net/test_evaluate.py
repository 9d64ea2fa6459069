import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.net import core_of, runner
from tests.backends_under_test import on_each_backend
from tests.net.small import head, net, noise, rows, score

X, Y = noise(150, 4), np.arange(150) % 3
BOTTOMS = ["scores", "label"]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_VALUES", 1)


def test_the_report_shows_that_an_accuracy_is_only_the_commonest_class():
    labels = np.repeat(["normal", "rare"], [939, 61])
    built = net(rows(noise(1000, 4), labels, phase="test"), *head(2), classes=["normal", "rare"])
    built.parameters["ip/bias"] = [100, 0]
    report = built.evaluate()
    assert (report["accuracy"], report.rows, report.skipped) == (0.939, 1000, 0)
    assert report.recall.tolist() == [1, 0] and report.confusion.tolist() == [[939, 0], [61, 0]]
    lines = [line.split() for line in str(report).splitlines()]
    assert ["normal", "939", "100.0%"] in lines and ["rare", "61", "0.0%"] in lines
    assert "commonest class, 'normal', would score 0.9390" in str(report) and "'rows'" in str(report)
    with pytest.raises(KeyError, match="Did you mean 'accuracy'"):
        report["acuracy"]


@on_each_backend
def test_each_row_counts_once_in_a_weighted_mean(backend):
    weights, labels = np.array([1, 2, 7]), np.sort(Y)
    losses = np.logaddexp.reduce(X[:, :3], axis=1) - X[np.arange(150), labels]
    loss = md.SoftmaxLoss(name="loss", bottoms=BOTTOMS, class_weights=weights)
    report = score(loss, X[:, :3], labels, backend=backend)
    assert report["loss"] == pytest.approx(np.average(losses, weights=weights[labels]), rel=1e-6)


def test_labels_in_any_form_score_alike():
    built = net(rows(X, np.eye(3)[Y]), *head())
    expected = dict(net(rows(X, Y), *head()).evaluate((X, Y)))
    for labels in (Y, Y[:, None], Y[None], Y.astype("f2"), np.eye(3, dtype=bool)[Y]):
        assert dict(built.evaluate({"data": X, "label": labels})) == pytest.approx(expected)
    with pytest.raises(md.DataError, match="row 2"):
        built.evaluate({"data": X, "label": Y + 1})


def test_skipped_rows_are_counted():
    x = X.copy()
    x[[3, 149]] = np.nan
    report = net(rows(x, Y, phase="test", on_bad_row="skip"), *head()).evaluate()
    assert (report.rows, report.skipped, report.confusion.sum()) == (148, 2, 148)
    assert "2 bad rows skipped" in str(report)


def test_training_rows_are_never_scored_by_accident(tmp_path):
    with pytest.raises(md.ConfigError, match="no test data"):
        net(rows(X, Y), *head()).evaluate()
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["x"], file["label"] = X, Y
    data = {"source": tmp_path / "all.h5", "batch_size": 8, "datasets": {"data": "x"}}
    built = net(md.HDF5Data(name="train", rows=slice(100), **data), *head())
    with pytest.raises(md.ConfigError, match="data layer"):
        built.evaluate(tmp_path / "all.h5")
    assert built.evaluate(md.HDF5Data(name="rest", rows=slice(100, None), **data)).rows == 50


def test_accuracies():
    labels = np.minimum(np.arange(150) // 40, 2)  # no row of class 3
    place = (X[np.arange(150), labels, None] < X).sum(1)
    assert score(md.Accuracy(name="a", bottoms=BOTTOMS, top_k=2), X, labels)["a"] == np.mean(place < 2)
    recalls = [np.mean(place[labels == each] == 0) for each in range(3)]
    report = score(md.Accuracy(name="a", bottoms=BOTTOMS, balanced=True), X, labels)
    assert report["a"] == pytest.approx(np.mean(recalls))
    np.testing.assert_allclose(report.recall, [*recalls, np.nan])
    assert score(md.Accuracy(name="a", bottoms=BOTTOMS, ignore_label=0), X, labels)["a"] == np.mean(place[40:] == 0)
    assert score(md.Accuracy(name="a", bottoms=BOTTOMS), 0 * X, labels)["a"] == 40 / 150  # a tie is no free hit
    yes = noise(150, 4, seed=1) > 0
    binary = md.BinaryAccuracy(name="a", bottoms=BOTTOMS, threshold=0.5)
    assert score(binary, X, yes)["a"] == np.mean(yes == (X > 0.5))


def test_confusion_counts_each_position():
    scores, labels = noise(70, 3, 5), np.arange(350).reshape(70, 5) % 3
    expected = [[np.sum((labels == true) & (scores.argmax(1) == said)) for said in range(3)] for true in range(3)]
    assert score(md.Confusion(name="c", bottoms=BOTTOMS), scores, labels)["c"].tolist() == expected


def test_auc_is_the_share_of_pairs_in_order():
    def area(values, positive):
        return np.mean(np.sign(values[positive, None] - values[~positive]) / 2 + 0.5)

    auc, tied = md.AUC(name="auc", bottoms=BOTTOMS), np.round(X[:, :2] * 2)
    assert score(auc, tied[:, :1], Y == 1)["auc"] == pytest.approx(area(tied[:, 0], Y == 1))
    assert score(auc, tied, Y == 1)["auc"] == pytest.approx(area(tied[:, 1] - tied[:, 0], Y == 1))
    shares = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    assert score(auc, X, Y)["auc"] == pytest.approx(np.mean([area(shares[:, k], k == Y) for k in range(3)]))


def test_a_standardized_target_is_predicted_and_scored_in_its_own_units():
    target = (noise(150, 2, seed=1) * [5, 0.1] + [1e5, -3]).astype(np.float32)
    both = ["ip", "label"]
    scorers = [md.RMSE(name="rmse", bottoms=both), md.R2(name="r2", bottoms=both)]
    loss = md.SquareLoss(name="loss", bottoms=both, standardize=True)
    built = net(rows(X, target), md.InnerProduct(name="ip", output_dim=2), *scorers, loss)
    mean, deviation, raw = target.mean(0, float), target.std(0, float), built.predict(X, top="ip")
    np.testing.assert_allclose(built.predict(X), raw * deviation + mean)
    report, errors = built.evaluate((X, target)), raw * deviation + mean - target
    assert report["loss"] == pytest.approx(((errors / deviation) ** 2).sum(1).mean() / 2)
    assert report["rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert report["r2"] == pytest.approx(np.mean(1 - (errors**2).sum(0) / ((target - mean) ** 2).sum(0)))
    assert f"RMSE {report['rmse']:.4g}, R² {report['r2']:.4f}" in str(report)
    assert [core_of(built).higher_is_better(name) for name in report] == [False, False, True]


def test_labels_that_the_net_computes_cannot_be_wrong_in_silence():
    def report(shift):
        shifted = md.Rescale(name="shifted", bottoms="label", shift=shift)
        return net(rows(X, Y + 1, phase="test"), head()[0], shifted, *head(label="shifted")[1:]).evaluate()

    assert dict(report(-1)) == dict(net(rows(X, Y, phase="test"), *head()).evaluate())
    with pytest.raises(md.DataError, match="'shifted' holds labels outside 0 … 2"):
        report(0)


def test_names_cannot_act_on_the_terminal():
    built = net(rows(X, Y, phase="test"), head()[0], md.SoftmaxLoss(name="\x1b[2J", bottoms=["ip", "label"]))
    assert "\x1b" not in str(built.evaluate()) + built.summary()


def on_three_ranks(built):
    """Each rank's future report, with threads for processes."""
    barrier, parts = threading.Barrier(3, timeout=20), [None] * 3

    def evaluate(rank):
        def all_gather(part):
            parts[rank] = pickle.dumps(part)
            barrier.wait()
            gathered = list(map(pickle.loads, parts))
            barrier.wait()
            return gathered

        return core_of(built).evaluator.evaluate(shard=(rank, 3), all_gather=all_gather)

    with ThreadPoolExecutor(3) as threads:
        return [threads.submit(evaluate, rank) for rank in range(3)]


def test_rows_split_among_processes_count_once():
    built = net(rows(X[:130], Y[:130], phase="test"), *head(), md.AUC(name="auc", bottoms=["ip", "label"]))
    alone = built.evaluate()
    for together in (each.result() for each in on_three_ranks(built)):
        assert dict(together) == pytest.approx(dict(alone))
        assert together.rows == 130 and together.confusion.tolist() == alone.confusion.tolist()


def test_all_processes_raise_the_error_that_one_finds():
    x = abs(X)
    x[120] = -1
    for each in on_three_ranks(net(rows(x, Y, phase="test"), md.Power(name="root", power=0.5), *head())):
        with pytest.raises(md.DataError, match=r"row 120\b.*'root'"):
            each.result()


def test_a_validation_gives_nan_where_evaluate_raises():
    built = net(rows(X, Y, phase="test"), md.Power(name="root", power=0.5), *head())
    assert np.isnan(list(core_of(built).evaluator.evaluate(nan_scores=True).values())).all()


def test_data_may_be_a_list_of_arrays_as_in_memory_data():
    built = net(rows(X, Y, phase="test"), *head())
    assert built.evaluate([X, Y]) == built.evaluate()
