"""Gaps that a net lets in, and statistics that count only the values that are there."""

import numpy as np
import pytest

import minidl as md
from tests.data.nets import classifier, rows, source, trained, weights

X, Y = rows()
GAPS = np.where(np.random.default_rng(1).random(X.shape) < 0.2, np.nan, X + np.float32([0, 5, -3]))
FILLED = np.where(np.isnan(GAPS), np.nanmean(GAPS, axis=0), GAPS)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_net_trains_as_on_filled_rows_and_is_saved_so(tmp_path, backend):
    def net():
        return classifier(source((GAPS, Y)), md.FillMissing(indicator=True), md.Standardize(), backend=backend)

    plain = trained(classifier(source((both := np.c_[FILLED, np.isnan(GAPS)], Y)), md.Standardize()))
    trained(net(), 4, snapshots=tmp_path)
    assert weights(trained(net(), snapshots=tmp_path)) == weights(trained(net()))
    loaded = md.load(tmp_path, backend)
    for count in (200, 3, 3):
        assert np.allclose(loaded.predict(GAPS[:count]), plain.predict(both[:count]), atol=1e-5)
    with pytest.raises(md.DataError, match="row 1 holds infinity"):
        loaded.predict([[np.nan, 0, 0], [np.nan, np.inf, 0]])


def test_a_number_fills_too_and_exports(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    net = classifier(source((GAPS, Y)), md.FillMissing(name="filled", value=-7))
    assert np.array_equal(net.predict(GAPS, "filled"), np.nan_to_num(GAPS, nan=-7))
    net.export(tmp_path / "net.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"data": GAPS})[0]
    assert np.allclose(found, net.predict(GAPS), atol=1e-6)


def test_a_corrected_gap_is_other_data(tmp_path):
    trained(classifier(source((GAPS, Y)), md.FillMissing(value=0)), snapshots=tmp_path)
    other = GAPS.copy()
    other[*np.argwhere(np.isnan(GAPS))[5]] = 1
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        trained(classifier(source((other, Y)), md.FillMissing(value=0)), 20, snapshots=tmp_path)


def test_nan_stays_bad_where_any_reader_would_use_it():
    beside = [md.FillMissing(name="filled"), md.Concat(bottoms=["filled", "data"])]
    with pytest.raises(md.DataError, match=r"holds NaN.*FillMissing"):
        trained(classifier(source((GAPS, Y)), *beside))


def test_targets_with_gaps_may_be_standardized():
    layers = [
        md.InnerProduct(name="ip", output_dim=3),
        md.Standardize(name="z", bottoms=["label"]),
        md.SquareLoss(bottoms=["ip", "z"], skip_missing=True),
    ]
    net = trained(md.Net([source((X, GAPS)), *layers], "reference"))
    assert np.allclose(net.parameters["z/mean"], np.nanmean(GAPS, axis=0), atol=1e-6)
    assert np.allclose(net.parameters["z/deviation"], np.nanstd(GAPS, axis=0))


@pytest.mark.parametrize("offset", [0, 1_700_000_000])
@pytest.mark.parametrize("leading", [(), (2,)])
def test_statistics_count_only_real_positions(leading, offset):
    rng = np.random.default_rng(0)
    signals = [offset + rng.normal(n % 5, 3, (*leading, n)) for n in rng.integers(3, 300, 20)]
    body = [md.Standardize(name="z"), md.Convolution(n_filter=2, kernel=(3,)), md.GlobalPooling()]
    net, joined = classifier(source((signals, Y[:20])), *body), np.hstack(signals)
    assert np.allclose(net.parameters["z/mean"], joined.mean(axis=-1), rtol=0, atol=1e-5)
    expected = (signals[3] - joined.mean(axis=-1, keepdims=True)) / joined.std(axis=-1, keepdims=True)
    assert np.allclose(net.predict(signals, "z")[3], expected, atol=1e-5)
