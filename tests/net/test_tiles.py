"""Large rows, through the net in overlapping tiles."""

import tracemalloc

import numpy as np
import pytest

import minidl as md
from tests.net.small import net, noise, rows


def conv(name, n_filter, rank, size=3, **options):
    return md.Convolution(name=name, n_filter=n_filter, kernel=(size,) * rank, **{"pad": size // 2} | options)


def segmenter(shape, size=3, *more, classes=None):
    """With 3 classes. A kernel of `size` 1 makes each position's result the same in any tile."""
    data = rows(noise(2, 2, *shape), np.full((2, *shape), (classes or [0])[0]))
    body = [conv("conv", 4, len(shape), size, neuron="tanh"), conv("scores", 3, len(shape), 1)]
    return net(data, *body, md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]), *more, classes=classes)


def masks(*shape, seed=0):
    return np.random.default_rng(seed).integers(3, size=shape)


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "tile", "overlap"),
    [
        ((53,), (16,), 0.5),
        ((21, 30), (8, 12), 0.25),
        ((21, 12), (8, 12), (0.8, 0.0)),
        ((13, 10, 9), (6, 4, 8), 0.5),
    ],
)
def test_tiles_are_blended_as_in_monai(shape, tile, overlap):
    torch, inferers = pytest.importorskip("torch"), pytest.importorskip("monai.inferers")
    built, x = net(md.Input(shape=(2, *tile)), conv("conv", 3, len(tile), 5)), noise(2, 2, *shape)
    weight, bias = (torch.tensor(built.parameters[f"conv/{name}"]).float() for name in ("weight", "bias"))
    layer = getattr(torch.nn.functional, f"conv{len(tile)}d")
    expected = inferers.sliding_window_inference(
        torch.tensor(x), tile, 3, lambda x: layer(x, weight, bias, padding=2), overlap, mode="gaussian"
    )
    np.testing.assert_allclose(built.predict(x, tile=tile, overlap=overlap), expected, atol=1e-5)


def test_two_tiles_are_weighted_by_a_gaussian_before_the_softmax():
    built, x = segmenter((8,)), noise(1, 2, 12)
    bell = np.maximum(np.exp(-0.5 * (np.arange(8) - 3.5) ** 2), 1e-3)
    first, second = (built.predict(x[..., at : at + 8], "scores") * bell for at in (0, 4))
    after, before = [(0, 0), (0, 0), (0, 4)], [(0, 0), (0, 0), (4, 0)]
    scores = (np.pad(first, after) + np.pad(second, before)) / (np.pad(bell, (0, 4)) + np.pad(bell, (4, 0)))
    np.testing.assert_allclose(built.predict(x, "scores", tile=8), scores, atol=1e-6)
    np.testing.assert_allclose(built.predict(x, tile=8), softmax(scores), atol=1e-6)
    assert np.array_equal(built.classify(x, tile=8), scores.argmax(1))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_rows_of_any_sizes_get_what_they_would_alone(backend):
    built = net(*segmenter((6, 6)).layers, backend=backend)
    given = [noise(2, *shape) for shape in [(14, 9), (4, 5), (3, 17)]]
    found = built.predict(given, tile=(6, 6))
    reference = segmenter((6, 6))
    for row, y in zip(given, found, strict=True):
        np.testing.assert_allclose(y, reference.predict(row[None], tile=(6, 6))[0], atol=1e-5)
    np.testing.assert_allclose(found[1], reference.predict(given[1][None])[0], atol=1e-5)  # no padding reaches it


@pytest.mark.parametrize(
    "layers",
    [
        [conv("valid", 2, 2, 5, pad=0)],
        [conv("strided", 2, 2, 4, pad=0, stride=3)],
        [md.Upsample(factor=(1, 3))],
        [conv("every other", 2, 2, 1, stride=2), md.Permute(axes=(0, 1, 3, 2))],
    ],
)
@pytest.mark.parametrize("overlap", [0, 0.6])
def test_results_of_another_size_land_where_they_belong(layers, overlap):
    """These nets pad nothing, so a tile's results are exact."""
    built, x = net(md.Input(shape=(2, 10, 10)), *layers), noise(3, 2, 31, 26)
    np.testing.assert_allclose(built.predict(x, tile=(10, 10), overlap=overlap), built.predict(x), atol=1e-6)


def test_scores_without_positions_are_averaged_and_other_inputs_repeated():
    x, age = noise(3, 1, 20), noise(3, 2, seed=1)
    built = net(
        rows(x[..., :8], age, np.arange(3), tops=["data", "age", "label"]),
        conv("conv", 2, 1),
        md.Flatten(name="flat"),
        md.Concat(bottoms=["flat", "age"]),
        md.InnerProduct(name="scores", output_dim=3),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
    )
    scores = np.mean([built.predict((x[..., at : at + 8], age), "scores") for at in (0, 4, 8, 12)], 0)
    np.testing.assert_allclose(built.predict((x, age), tile=(8,)), softmax(scores), atol=1e-6)
    report = built.evaluate((x, age, np.arange(3)), tile=(8,))
    assert report["loss"] == pytest.approx(-np.log(softmax(scores).diagonal()).mean(), rel=1e-5)


@pytest.mark.parametrize("sizes", [[(9, 14)] * 2, [(9, 14), (4, 5), (13, 7)]])
def test_evaluate_scores_the_blend_of_each_whole_row(sizes):
    on = {"bottoms": ["scores", "label"]}
    scorers = [md.DiceLoss(name="dice_loss", **on), md.Dice(name="dice", **on), md.Accuracy(name="accuracy", **on)]
    built = segmenter((6, 6), 3, *scorers)
    x, y = [noise(2, *each) for each in sizes], [masks(*each) for each in sizes]
    report = built.evaluate([x, y], tile=(6, 6))
    scores = list(built.predict(x, "scores", tile=(6, 6)))
    expected = net(rows(scores, y, tops=on["bottoms"], phase="test"), built.layers[3], *scorers).evaluate()
    assert dict(report) == pytest.approx(dict(expected), rel=1e-5)
    assert report["loss"] != pytest.approx(built.evaluate([x, y])["loss"], rel=1e-4)
    right = [each == label for each, label in zip(built.classify(x, "loss", tile=(6, 6)), y, strict=True)]
    assert report["accuracy"] == pytest.approx(np.concatenate(right, axis=None).mean())


def test_an_autoencoder_for_one_size_is_scored_against_the_whole_input():
    x = noise(2, 1, 19)
    layers = [md.InnerProduct(output_dim=6), md.Reshape(name="copy", shape=(1, 6))]
    built = net(rows(x[..., :6]), *layers, md.SquareLoss(name="loss", bottoms=["copy", "data"]))
    expected = 0.5 * ((built.predict(x, tile=6) - x) ** 2).sum() / 2
    assert built.evaluate(x, tile=6)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_net_trained_on_patches_tiles_by_them_in_validation_and_after_loading(tmp_path):
    x, y = [noise(2, 9, 14), noise(2, 5, 11)], [masks(9, 14), masks(5, 11)]
    test = [noise(2, 12, 13, seed=1)], [masks(12, 13)]
    data = [rows(x, y, patch=(6, 6)), rows(*test, name="test", phase="test")]
    built = net(*data, *segmenter((6, 6)).layers[1:])
    history = md.Solver(built, md.SGD(0.1), validate_every=2, progress=False).solve(2)
    plain = segmenter((6, 6))
    plain.parameters.update(built.parameters)
    assert history.validation["loss"][-1] == pytest.approx(plain.evaluate(test, tile=(6, 6))["loss"])
    built.save(tmp_path / "model.h5")
    for each in (built, md.load(tmp_path / "model.h5", "reference")):
        for _ in range(2):  # the second call may take the shortcut
            assert np.array_equal(each.predict(np.array(test[0]), tile=False), plain.predict(test[0]))
            assert np.array_equal(each.predict(np.array(test[0])), plain.predict(test[0], tile=(6, 6)))
        assert np.array_equal(each.predict(test[0], tile=(8, 8)), plain.predict(test[0], tile=(8, 8)))


@pytest.mark.parametrize(("classes", "dtype"), [(None, "uint8"), ([-1, 0, 128], "int16"), (["a", "b", "c"], "U1")])
def test_a_mask_has_the_labels_own_values_in_a_small_type(classes, dtype):
    built, x = segmenter((4, 4), 1, classes=classes), noise(2, 2, 7, 9)
    found = built.classify(x, tile=4)
    assert found.dtype == built.classify(x[:0], tile=4).dtype == dtype and np.array_equal(found, built.classify(x))


def test_classify_keeps_neither_a_copy_of_the_input_nor_all_the_scores():
    built = net(md.Input(shape=(1, 32, 32)), conv("scores", 4, 2, 1), backend="cpu")
    x = (100 * noise(1, 1, 6144, 256)).astype(np.int16)
    built.classify(x[:, :, :64], tile=32)
    tracemalloc.start()
    found = built.classify(x, tile=32, overlap=0.25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.shape == (1, 6144, 256) and peak < x.size * 4  # the scores alone would take 16 bytes for each


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tile": (0, 4)}, md.ConfigError, "a size for each spatial axis"),
        ({"tile": True}, md.ConfigError, "a size for each spatial axis"),
        ({"tile": (4, 4), "overlap": 1}, md.ConfigError, "from 0 to below 1"),
        ({"tile": (4, 4), "overlap": (0.5,) * 3}, md.ConfigError, "one for each of its axes"),
        ({"overlap": 32}, md.ConfigError, "from 0 to below 1"),
        ({"tile": (4, 4, 4, 4)}, md.ShapeError, "4 spatial axes"),
        ({"tile": (1, 4, 4)}, md.ShapeError, "cannot take tiles"),
    ],
)
def test_tiles_that_cannot_be_right_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        segmenter((4, 4)).predict(noise(1, 2, 9, 9), **options)


@pytest.mark.parametrize("last", [md.Crop(size=(2, 2)), md.Flatten()])
def test_a_result_that_cannot_be_put_together_is_refused(last):
    with pytest.raises(md.ShapeError, match="cannot be put together"):
        net(md.Input(shape=(1, 4, 4)), conv("conv", 2, 2), last).predict(noise(1, 1, 9, 9), tile=(4, 4))


@pytest.mark.parametrize(("last", "words"), [(md.Argmax(), "holds indices"), (conv("far", 2, 1, stride=16), "of 16")])
def test_indices_are_not_blended_and_no_input_is_passed_over(last, words):
    with pytest.raises(md.MinidlError, match=words):
        net(md.Input(shape=(2, 8)), conv("scores", 3, 1), last).predict(noise(1, 2, 45), tile=8)


def test_a_bad_row_is_named():
    built, x = net(md.Input(shape=(1, 4)), md.Power(name="root", power=0.5)), abs(noise(3, 1, 30))
    x[2, 0, 25] = -1
    with pytest.raises(md.DataError, match=r"row 2\b.*'root'"):
        built.predict(x, tile=4)
    x[1, 0, 3] = np.nan
    with pytest.raises(md.DataError, match=r"row 1\b.*NaN at index \(0, 3\)"):
        built.predict(x, tile=4)


class Centred(md.Loss):
    """Each position depends on all the others."""

    def forward(self, scope, scores, label):
        return md.ops.sum((scores - md.ops.mean(scores, (2, 3), keepdims=True)) ** 2, (1, 2, 3))


class Scaled(md.Loss):
    """Each position depends on the row's size."""

    def forward(self, scope, scores, label):
        return md.ops.sum(abs(scores) / scores.shape[2], (1, 2, 3))


@pytest.mark.parametrize(
    "loss",
    [
        md.DiceLoss(bottoms=["scores", "label"], background=False),
        md.SoftmaxLoss(bottoms=["scores", "label"], class_weights=[1, 2, 3], focal=2),
        md.SquareLoss(bottoms=["conv", "conv"], reduction="mean"),
        md.AUC(bottoms=["scores", "label"]),
        Centred(bottoms=["scores", "label"]),
        Scaled(bottoms=["scores", "label"]),
    ],
)
def test_the_losses_of_a_large_row_are_right_in_slabs_or_else_in_one_piece(loss, monkeypatch):
    monkeypatch.setattr("minidl.net.tiling.slabs.SLAB_VALUES", 120)
    built, data = segmenter((6, 6), 1, loss), (noise(2, 2, 23, 7), masks(2, 23, 7))
    assert dict(built.evaluate(data, tile=6)) == pytest.approx(dict(built.evaluate(data)), rel=1e-5)


def test_evaluate_holds_little_but_the_scores_and_labels_of_a_row(monkeypatch):
    monkeypatch.setattr("minidl.net.tiling.slabs.SLAB_VALUES", 2**15)
    built = net(*segmenter((128, 128), 1, md.DiceLoss(bottoms=["scores", "label"])).layers, backend="cpu")
    data = noise(1, 2, 4096, 512), masks(1, 4096, 512).astype(np.uint8)
    built.evaluate([each[..., :256, :] for each in data], tile=128, overlap=0)
    tracemalloc.start()
    built.evaluate(data, tile=128, overlap=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * 4 * (3 + 1) * data[1].size
