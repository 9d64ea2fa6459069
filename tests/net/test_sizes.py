"""Rows of different sizes through a net. The expected values come from nets built for each row's own size."""

from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl import ops
from tests.backends_under_test import on_each_backend
from tests.net.small import head, net, noise, rows

LENGTHS = [9, 70, 5, 31, 70, 12, 6]
X = [noise(2, n, seed=k) for k, n in enumerate(LENGTHS)]
Y = np.arange(len(X)) % 3
TAGS = [(x[0] > 0).astype(int) + (x[1] > 1) for x in X]


class Counting(md.Reference):
    def __init__(self):
        vars(self)["compiled"] = []

    def compile(self, step, rows, exchange=None):
        self.compiled.append(step.feeds()["data"][1:])
        return super().compile(step, rows, exchange)


@dataclass(frozen=True, kw_only=True)
class OverLength(md.Layer):
    """Needs one number for the length."""

    def forward(self, scope, x):
        return x * np.linspace(1, 2, int(x.shape[2]))


def conv(name="conv", n_filter=3, **options):
    return md.Convolution(name=name, n_filter=n_filter, kernel=(3,), bias_init=0.5, **options)


def classifier():
    return [conv(neuron="relu"), md.BatchNorm(), md.GlobalPooling(name="pool"), *head()]


def tagger(*first):
    scores = [md.SoftmaxLoss(name="loss", bottoms=["conv", "label"])]
    scores += [kind(name=kind.__name__, bottoms=["conv", "label"]) for kind in (md.Accuracy, md.AUC)]
    return [*first, conv(pad=1), *scores]


def alone(layers, call, labels, **options):
    """What a net of each row's own size gives."""
    nets = [net(rows(x[None], np.array([y])), *layers) for x, y in zip(X, labels, strict=True)]
    return [getattr(each, call)(x[None], **options)[0] for each, x in zip(nets, X, strict=True)]


def assert_rows(found, expected):
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, atol=2e-5)


@on_each_backend
def test_each_row_gets_what_it_would_alone(backend):
    built = net(rows(X, Y), *classifier(), backend=backend)
    scores, features = built.predict(X), built.predict(X, "conv")
    assert isinstance(scores, np.ndarray) and isinstance(features, list)
    assert_rows(scores, alone(classifier(), "predict", Y))
    assert_rows(features, alone(classifier(), "predict", Y, top="conv"))


@pytest.mark.parametrize("first", [[], [OverLength()]], ids=["at capacities", "at exact sizes"])
def test_a_net_of_one_size_predicts_and_scores_any(first):
    metrics = pytest.importorskip("sklearn.metrics")
    built = net(rows(X[0][None], TAGS[0][None]), rows(X, TAGS, name="test", phase="test"), *tagger(*first))
    shares = alone(tagger(*first), "predict", TAGS)
    assert_rows(built.predict(X), shares)
    assert_rows(built.classify(X), [each.argmax(0) for each in shares])
    shares, true = np.hstack(shares).T, np.hstack(TAGS)
    for report in (built.evaluate(), built.evaluate([X, TAGS])):
        assert report.rows == len(X)
        assert report["loss"] == pytest.approx(metrics.log_loss(true, shares), 1e-5)
        assert report["AUC"] == pytest.approx(metrics.roc_auc_score(true, shares, multi_class="ovr"), 1e-5)
        np.testing.assert_array_equal(report.confusion, metrics.confusion_matrix(true, shares.argmax(1)))


def test_a_result_is_a_list_only_where_sizes_differ_or_are_given():
    built, padded = net(rows(X, TAGS), *tagger()), np.full((len(X), 2, 80), np.nan, np.float32)
    for row, x in zip(padded, X, strict=True):
        row[:, : x.shape[1]] = x
    assert_rows(built.predict({"data": padded, "n": LENGTHS}, sizes={"data": "n"}), built.predict(X))
    assert built.predict([X[1], X[4]]).shape == (2, 3, 70)
    assert isinstance(built.classify(padded[[1, 4]], sizes=[70, 70]), list)


def test_regression_metrics_count_real_and_present_values():
    metrics = pytest.importorskip("sklearn.metrics")
    targets = [np.where(noise(*x.shape, seed=9) > 1, np.nan, x + noise(*x.shape, seed=8) + 5) for x in X]
    scores = [kind(name=kind.__name__, bottoms=["data", "label"], skip_missing=True) for kind in (md.RMSE, md.R2)]
    loss = md.SquareLoss(name="loss", bottoms=["data", "label"], skip_missing=True)
    built = net(rows(X, targets, phase="test"), loss, *scores)
    x, y = np.hstack(X), np.hstack(targets)
    each = [metrics.r2_score(b[b == b], a[b == b]) for a, b in zip(x, y, strict=True)]
    for report in (built.evaluate(), built.evaluate((x.T[..., None], y.T[..., None]))):
        assert report["RMSE"] == pytest.approx(np.sqrt(np.nanmean((x - y) ** 2)), 1e-5)
        np.testing.assert_allclose(report.each["R2"], each, 1e-5)
        assert report.fits["loss"] == pytest.approx((report["RMSE"], np.mean(each)), 1e-5)
    with pytest.raises(md.DataError, match="row"):
        net(rows(X, targets, phase="test"), loss, md.RMSE(bottoms=["data", "label"])).evaluate()


@pytest.mark.parametrize("built_on", [X, noise(7, 2, 50)], ids=["mixed", "one size"])
def test_a_few_programs_serve_all_lengths(built_on):
    built, many = net(rows(built_on, Y), *classifier(), backend=Counting()), [noise(2, n) for n in range(3, 603, 3)]
    together = built.predict(many)
    assert len(built.backend.compiled) == 3
    assert_rows([built.predict(x[None])[0] for x in many], together)
    assert len(built.backend.compiled) <= 7


def test_a_few_programs_serve_images_of_all_sizes():
    built = net(md.Input(shape=(1, 8, 8)), md.Rescale(scale=2), backend=Counting())
    images = [noise(1, *size) for size in np.random.default_rng(0).integers(17, 129, (60, 2))]
    for _ in range(2):
        assert_rows(built.predict(images), [2 * x for x in images])
    assert len(built.backend.compiled) <= 4


def test_the_built_size_and_one_that_keeps_coming_are_exact():
    built = net(rows(noise(7, 2, 50), Y), *classifier(), backend=Counting())
    for length in [20, 21, 50, *[22, 23] * 5, *[22] * 40]:
        built.predict(noise(1, 2, length))
    assert [str(shape[1]) for shape in built.backend.compiled] == ["20", "≤64", "50", "22"]


@pytest.mark.parametrize("first", [[], [OverLength()]], ids=["at capacities", "at exact sizes"])
def test_a_row_that_is_too_short_is_named(first):
    built, short = net(rows(noise(7, 2, 50), Y), *first, *classifier()), [*X[:3], noise(2, 2), *X[4:]]
    for call in (lambda: built.predict(short), lambda: built.evaluate([short, Y])):
        with pytest.raises(md.DataError, match=r"row 3\b.*'conv'"):
            call()
    built.predict(X[0][None]), built.predict(X[1][None])
    with pytest.raises(md.DataError, match=r"row 0\b.*'conv'"):
        built.predict(short[3][None])
    with pytest.raises(md.DataError, match=r"row 3\b.*'conv'"):
        net(rows(short, Y), *classifier())


def test_only_training_is_refused():
    with pytest.raises(md.ShapeError, match=r"OverLength.*md\.Crop"):
        net(rows(X, Y), OverLength(), *classifier())
    with pytest.raises(md.ShapeError, match=r"'ip'.*GlobalPooling"):
        net(rows(X, Y), conv(), *head())
    with pytest.raises(md.ShapeError, match=r"'ip'.*GlobalPooling"):
        net(rows(noise(7, 2, 70), Y), conv(), *head()).predict(X)


def test_a_last_state_or_tokens_take_any_length():
    tokens = [np.arange(n) % 5 for n in LENGTHS]
    layers = [md.Embedding(n_token=5, output_dim=4), md.Positions(), md.GRU(output_dim=4, output="last"), *head()]
    built = net(rows(tokens, Y), rows(tokens[:1] * 7, Y, name="test", phase="test"), *layers)
    for _ in range(2):  # the second time, by the fast path
        assert_rows([built.predict(each[None])[0] for each in tokens[:1]], built.predict(tokens)[:1])
    for wrong in (tokens[0] + 1, tokens[0] + 1e-9):
        with pytest.raises(md.DataError, match="row 0"):
            built.predict(wrong[None])
    with pytest.raises(md.DataError, match=r"row 1\b.*positions1"):
        built.predict([tokens[0], np.zeros(71)])


def test_nan_is_blamed_on_a_real_value_and_not_on_padding():
    @dataclass(frozen=True, kw_only=True)
    class Log(md.Layer):
        def forward(self, scope, x):
            return ops.log(x) * 0 + x - 1

    built = net(rows(X, Y), Log(name="first"), Log(name="second"))
    good = [abs(x) + 2 for x in X]
    assert_rows(built.predict(good), [abs(x) for x in X])
    with pytest.raises(md.DataError, match=r"row 5\b.*'second'"):
        built.predict([*good[:5], good[5] * 0 + 0.5, good[6]])


def test_gradients_are_each_row_s_own():
    found = net(rows(X, Y), *classifier()).gradients((X, Y))
    each = [net(rows(x[None], Y[:1]), *classifier()).gradients((x[None], y[None])) for x, y in zip(X, Y, strict=True)]
    assert_rows(found["data"], [g["data"][0] / len(X) for g in each])
    np.testing.assert_allclose(found["conv/weight"], np.mean([g["conv/weight"] for g in each], 0), atol=1e-6)


def test_tables_pictures_and_files_show_the_longest_row(tmp_path):
    built = net(rows(X, Y), *classifier(), backend=md.CPU(threads=1))
    built.save(tmp_path / "model.h5")
    loaded = md.load(tmp_path / "model.h5", "reference")
    assert_rows(loaded.predict(X), built.predict(X))
    for each in (built, loaded):
        line = next(line for line in each.summary().splitlines() if line.startswith("conv"))
        assert "(rows, 3, ≤68)" in line and f" {68 * 18:,} " in line
        assert "3 × ≤68" in each.diagram().svg
    assert "conv" in str(built.profile(show=False))


@pytest.mark.parametrize(("built_on", "shapes"), [(X, None), (noise(7, 2, 50), {"data": (2, None)})])
def test_export_leaves_an_axis_free(built_on, shapes, tmp_path):
    runtime, built = pytest.importorskip("onnxruntime"), net(rows(built_on, Y), *classifier())
    built.export(tmp_path / "model.onnx", shapes=shapes)
    session, longer = runtime.InferenceSession(tmp_path / "model.onnx"), [*X, noise(2, 300)]
    assert_rows([session.run(None, {"data": x[None]})[0][0] for x in longer], built.predict(longer))
