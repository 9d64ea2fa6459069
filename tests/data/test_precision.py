"""Values and labels with more digits than float32 has."""

import pickle

import numpy as np
import pytest

import minidl as md
from tests.data.nets import classifier, rows, saved, source, trained, values, weights

SECONDS = np.random.default_rng(0).integers(0, 60, (200, 3))
Y, EPOCH = (SECONDS[:, 0] > 30).astype(int), np.array([1_700_000_007, 0, -5])


def standardized(data, backend="reference", **options):
    return classifier(source(data, **options), md.Standardize(name="z"), backend=backend)


@pytest.mark.parametrize(
    "x",
    [SECONDS + EPOCH, (SECONDS + EPOCH) * 10**9, 2_460_000.5 + SECONDS / 86400, (SECONDS + EPOCH[0]).astype("u4")],
    ids=["seconds", "nanoseconds", "Julian days", "uint32"],
)
@pytest.mark.parametrize("storage", ["memory", "file"])
def test_an_offset_makes_no_difference_through_standardize(tmp_path, storage, x):
    net = trained(standardized((x, Y) if storage == "memory" else saved(tmp_path / "a.h5", x, Y)))
    plain = trained(standardized((SECONDS, Y)))
    expected = plain.predict(SECONDS)
    assert np.allclose(net.parameters["z/mean"], x.mean(axis=0), rtol=0, atol=1e-4 * x.std(axis=0).min())
    assert net.evaluate((x, Y))["loss"] == pytest.approx(plain.evaluate((SECONDS, Y))["loss"], abs=1e-4)
    found, wanted = (each.gradients((rows, Y))["scores/weight"] for each, rows in ((net, x), (plain, SECONDS)))
    assert np.allclose(found, wanted, atol=1e-4)
    net.save(tmp_path / "model.h5")
    other = standardized((x + x.std(axis=0).astype(x.dtype), Y))
    other.load_weights(tmp_path / "model.h5")
    for each in (net, md.load(tmp_path / "model.h5", "reference"), pickle.loads(pickle.dumps(net)), other):
        for count in (200, 1, 1):  # the second call of a shape takes the fast path
            assert np.allclose(each.predict(x[:count]), expected[:count], atol=1e-4)


def test_such_a_net_resumes_exactly_on_the_cpu(tmp_path):
    data = SECONDS + EPOCH, Y
    trained(standardized(data, "cpu"), 4, snapshots=tmp_path)
    net = trained(standardized(data, "cpu"), snapshots=tmp_path)
    assert weights(net) == weights(trained(standardized(data, "cpu")))
    assert np.allclose(weights(net), weights(trained(standardized((SECONDS, Y)))), atol=1e-4)


def test_its_export_takes_float64(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    trained(standardized((SECONDS + EPOCH, Y))).export(tmp_path / "net.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"data": (SECONDS + EPOCH).astype(float)})
    assert np.allclose(found[0], trained(standardized((SECONDS, Y))).predict(SECONDS), atol=1e-4)


@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (5, 3)], ids=str)
def test_rows_of_other_shapes(shape):
    x = np.random.default_rng(0).integers(0, 60, (200, *shape))
    last = [md.Convolution(name="conv", n_filter=2, kernel=(2,))] if len(shape) == 2 else []
    far, near = (classifier(source((each, Y)), md.Standardize(name="z"), *last) for each in (x + EPOCH[0], x))
    assert np.allclose(far.predict(x + EPOCH[0]), near.predict(x), atol=1e-5)


def test_times_within_a_minute_beside_times_within_a_week():
    x = SECONDS * [1, 10_000, 1]
    assert np.allclose(
        standardized((x + EPOCH[0], Y)).predict(x + EPOCH[0]), standardized((x, Y)).predict(x), atol=1e-5
    )


def test_an_assigned_mean_counts_in_full():
    x, net = SECONDS + EPOCH, standardized((SECONDS + EPOCH, Y))
    net.parameters["z/mean"], net.parameters["z/deviation"] = EPOCH + 0.5, np.full(3, 2)
    assert np.array_equal(net.predict(x, "z"), (SECONDS - 0.5) / 2)


def test_a_spread_that_float32_would_lose_is_refused():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(SECONDS + EPOCH, columns=["time", "b", "c"])
    for layers in ([], [md.Rescale(name="scaled", scale=1e-9), md.Standardize(name="z")]):
        with pytest.raises(md.DataError, match=r"column 'time' lies near 17000000.*steps there are 128"):
            trained(classifier(source((frame, Y)), *layers))
    loss = md.SquareLoss(name="loss", bottoms=["ip", "label"], standardize=True)
    with pytest.raises(md.DataError, match=r"'label'.*Subtract an offset"):
        trained(md.Net([source((SECONDS, frame["time"])), md.InnerProduct(name="ip", output_dim=1), loss], "reference"))


def test_a_transform_can_subtract_the_offset():
    layer = source((SECONDS + EPOCH, Y), transform=lambda batch, rng: {"data": (batch["data"] - EPOCH) / 64})
    assert weights(trained(classifier(layer))) == weights(trained(classifier(source((SECONDS / 64, Y)))))


def test_what_float32_loses_harmlessly_is_no_error():
    x = rows()[0].astype(float)
    shares = abs(x) / abs(x).sum(axis=1, keepdims=True)
    position = np.linspace(-20, 20, 80) + x[:, :1]
    a_year = np.sort(np.random.default_rng(0).integers(0, 3 * 10**7, (200, 1)), axis=0) + EPOCH[0]
    for table in (np.c_[x, shares.sum(axis=1)], np.tanh(position), np.exp(-(position**2)), a_year):
        net = classifier(source((table, Y)), md.Rescale(name="scaled", scale=1 / abs(table).max()))
        assert np.isfinite(weights(trained(net, 1))).all()


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        ([2**24, 2**24 + 1, 2**24 + 2], np.uint64),
        ([2**24, 2**24 + 1, 0], np.float64),
        ([1, 2**63 + 1, 2**63 + 2], np.uint64),
        ([1, 2**63 + 1, 2**63 + 2], list),
        ([2**53, 2**53 + 1, -1], object),
        ([1.00000001, 1.00000002, 3], np.float64),
    ],
)
def test_different_labels_stay_different(tmp_path, classes, dtype):
    x, y = np.eye(3)[np.arange(60) % 3], classes * 20
    y = y if dtype is list else np.array(y, dtype)
    for data in [(x, y)] if dtype in (list, object) else [(x, y), saved(tmp_path / "a.h5", x, y)]:
        with pytest.raises(md.DataError) as caught:
            classifier(source(data), outputs=3)
        assert f"classes={sorted(classes)}" in str(caught.value)
        if classes[1] > 2**24:
            with pytest.raises(md.DataError, match=f"row 1 has the label {classes[1]}"):
                classifier(source(data), classes=classes[::2])
        net = trained(classifier(source(data), outputs=3, classes=classes))
        assert net.classify(x[:3]).tolist() == classes


def test_large_labels_for_each_position_and_in_shards_of_unlike_types(tmp_path):
    classes = [2**53, 2**53 + 1]
    paths = [saved(tmp_path / f"{kind}.h5", np.eye(2), np.array(classes, kind)) for kind in ("i8", "u8")]
    assert classifier(source(paths), classes=classes).evaluate(paths).confusion.sum(axis=1).tolist() == [2, 2]
    mask = 2**24 + np.array([[0, 1, 1], [1, 1, 0]])
    loss = md.SoftmaxLoss(name="loss", bottoms=["data", "label"])
    net = md.Net([source((np.ones((2, 2, 3)), mask), phase=None), loss], "reference", classes=[2**24, 2**24 + 1])
    assert net.evaluate().confusion.sum(axis=1).tolist() == [2, 4]


def test_masked_values_are_missing_whatever_their_type():
    masked = np.ma.masked_equal(np.array([2**24 + 1, -1, 2**24]), -1)
    net = classifier(source((np.eye(3), masked), on_bad_row="skip", phase=None), classes=[2**24, 2**24 + 1])
    assert net.evaluate().confusion.sum(axis=1).tolist() == [1, 1]
    assert len(values(source((masked[:, None], [0, 1, 0]), on_bad_row="skip"))) == 2


def test_rounding_noise_is_no_spread():
    x, y = rows(400)
    x = np.c_[x, np.diff(np.arange(401) * 0.01)]
    trained(classifier(source((x, y))))
    assert standardized((x, y)).parameters["z/deviation"][3] == 1


def test_times_that_vary_only_between_the_sampled_rows():
    x = np.full((4000, 1), 1_700_000_007)
    x[100:400] += 30
    found = standardized((x, np.arange(4000) % 2)).predict(x, "z")
    assert np.allclose(found, (x - x.mean()) / x.std(), atol=1e-4)


def test_whole_numbers_that_even_float64_would_merge():
    with pytest.raises(md.DataError, match="even for float64"):
        trained(standardized((SECONDS + EPOCH * 10**9, Y)))


@pytest.mark.parametrize(("span", "is_lost"), [(60, True), (100_000, False)])
def test_times_that_were_rounded_to_float32_are_not_predicted_on(span, is_lost):
    times = 1.7e9 + np.linspace(0, span, 200)[:, None]
    net = classifier(source((times, np.arange(200) // 100)), md.Standardize())
    expected = net.predict(times)
    if is_lost:
        with pytest.raises(md.DataError, match="float32 has steps of 128"):
            net.predict(np.float32(times))
    else:
        np.testing.assert_allclose(net.predict(np.float32(times)), expected, atol=0.01)
