"""`explain`, against arithmetic, finite differences and Captum."""

import tracemalloc

import numpy as np
import pytest

import minidl as md
from minidl.net import runner
from tests.backends_under_test import on_each_backend
from tests.net.small import net, noise, rows

X, Y = noise(6, 4), np.arange(6) % 3
BOTH = {"bottoms": ["ip", "label"]}
METHODS = ["gradient", "integrated", "gradcam"]


def linear(*ending, outputs=3, neuron=None, data=(X, Y), **options):
    built = net(rows(*data), md.InnerProduct(name="ip", output_dim=outputs, neuron=neuron), *ending, **options)
    return built, built.parameters["ip/weight"]


def convolutional(source, *before, rank=1, **options):
    layers = [
        md.Convolution(name="first", n_filter=4, kernel=(3,) * rank, stride=2, neuron="tanh"),
        md.Convolution(name="last", n_filter=5, kernel=(2,) * rank, neuron="relu"),
        md.GlobalPooling(),
        md.InnerProduct(name="ip", output_dim=3),
    ]
    return net(source, *before, *layers, **options)


@pytest.mark.parametrize(
    ("neuron", "ending"),
    [
        (None, [md.SoftmaxLoss(**BOTH)]),
        (None, [md.SoftmaxLoss(phase="train", **BOTH)]),
        (None, [md.Softmax()]),
        ("sigmoid", []),
    ],
)
def test_it_explains_the_predicted_score_before_any_softmax_or_sigmoid(neuron, ending):
    built, weight = linear(*ending, neuron=neuron)
    best = (X @ weight.T).argmax(1)
    np.testing.assert_allclose(built.explain(X), weight[best], 1e-6)
    np.testing.assert_allclose(built.explain(X, "integrated"), weight[best] * X, 1e-5)
    np.testing.assert_allclose(built.explain(X, target=Y), weight[Y], 1e-6)


def test_a_target_is_a_class_in_the_labels_own_values(tmp_path):
    linear(md.SoftmaxLoss(**BOTH), data=(X, 2 * Y + 1), classes=[5, 3, 1])[0].save(tmp_path / "model.h5")
    built = md.load(tmp_path / "model.h5", "reference")
    np.testing.assert_allclose(built.explain(X, target=1)[0], built.parameters["ip/weight"][2], 1e-6)
    data = X, np.array(["well", "ill"])[Y % 2]
    built, weight = linear(md.BinaryCrossEntropyLoss(**BOTH), outputs=1, data=data, classes=["well", "ill"])
    np.testing.assert_allclose(built.explain(X[:2], target=["well", "ill"]), [-weight[0], weight[0]], 1e-6)
    np.testing.assert_allclose(built.explain(X), np.repeat(weight, 6, 0), 1e-6)


def test_a_regression_is_explained_in_raw_units_even_of_unix_times():
    x, y = X.astype(float) * 10 + [1.7e9, 0, 0, 0], 50 * noise(6, 1)
    layers = md.Standardize(), md.InnerProduct(name="ip", output_dim=1), md.SquareLoss(standardize=True, **BOTH)
    built = net(rows(x, y), *layers)
    slope = built.parameters["ip/weight"] * y.std() / built.parameters["standardize1/deviation"]
    np.testing.assert_allclose(built.explain(x, "integrated"), slope * x, 1e-5)


def test_a_data_frame_is_explained_in_its_own_order_of_columns():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    built, weight = linear(md.SoftmaxLoss(**BOTH), data=(frame, Y))
    found = built.explain(frame.assign(unused=1.0)[["d", "unused", "a", "b", "c"]], target=0)
    np.testing.assert_allclose(found[0], [weight[0, 3], 0, *weight[0, :3]], 1e-6)


@on_each_backend
def test_integrated_gradients_add_up_to_the_change_of_the_score(backend):
    x = noise(3, 2, 12)
    layers = md.Convolution(n_filter=3, kernel=(3,), neuron="tanh"), md.Convolution(n_filter=3, kernel=(1,))
    built = net(md.Input(shape=(2, 12)), *layers, backend=backend)
    scores = built.predict(x)
    change = np.take_along_axis(scores - built.predict(0 * x), scores.argmax(1)[:, None], 1)
    np.testing.assert_allclose(built.explain(x, "integrated").sum((1, 2)), change.sum((1, 2)), 1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("top", ["ip", "last"])
def test_rows_of_different_sizes_get_what_they_would_alone(method, top):
    x = [noise(2, length, seed=length) for length in (9, 80, 14)]
    built = convolutional(md.Input(shape=(2, 20)))
    together = built.explain(x, method, [0, 1, 2] if top == "ip" else None, top=top, steps=3)
    for k, row in enumerate(x):
        alone = convolutional(md.Input(shape=row.shape)).explain(
            row[None], method, k if top == "ip" else None, top=top, steps=3
        )
        np.testing.assert_allclose(together[k], alone[0], atol=1e-6)
        assert together[k].shape == (1 if method == "gradcam" else 2, row.shape[1])


def test_gradcam_lies_where_the_net_looks():
    x = noise(2, 3, 9, 12)
    plain = convolutional(md.Input(shape=x.shape[1:]), rank=2).explain(x, "gradcam", layer="first")
    assert plain.shape == (2, 1, 9, 12) and plain.std() > 0
    margins = [(0, 0), (0, 0), (2, 2), (3, 3)]
    forms = [
        (np.moveaxis(x, 1, -1), md.Channels(axis=-1), np.moveaxis(plain, 1, -1)),
        (np.pad(x, margins), md.Crop(size=(9, 12)), np.pad(plain, margins)),
        (x.reshape(2, -1), md.Reshape(shape=(3, 9, 12)), plain.repeat(3, 1).reshape(2, -1)),
    ]
    for given, layer, expected in forms:
        built = convolutional(md.Input(shape=given.shape[1:]), layer, rank=2)
        np.testing.assert_allclose(built.explain(given, "gradcam", layer="first"), expected, atol=1e-6)


def test_gradcam_follows_axes_that_are_moved_and_added():
    x, rest = noise(2, 1, 9, 12), [md.Convolution(n_filter=3, kernel=(1, 3), neuron="tanh"), md.GlobalPooling()]
    plain = net(md.Input(shape=(9, 1, 12)), *rest).explain(x.reshape(2, 9, 1, 12), "gradcam")
    moved = net(md.Input(shape=(12, 9)), md.Channels(axis=-1), md.Reshape(shape=(9, 1, 12)), *rest)
    np.testing.assert_allclose(moved.explain(x[:, 0].swapaxes(1, 2), "gradcam"), plain[:, 0].swapaxes(1, 2), atol=1e-6)
    with pytest.raises(md.ConfigError, match="needs a layer with spatial axes"):
        net(md.Input(shape=(12, 9)), md.InnerProduct(output_dim=2)).explain(x[:, 0].swapaxes(1, 2), "gradcam")


def test_several_inputs_give_a_dict_and_tokens_are_explained_by_their_embedding():
    tokens = np.arange(12).reshape(6, 2)
    layers = [md.Embedding(name="words", n_token=12, output_dim=3, bottoms="tokens"), md.Flatten(name="flat")]
    layers += [md.Concat(bottoms=["flat", "data"]), md.InnerProduct(name="ip", output_dim=1)]
    built = net(rows(X, tokens, tops=["data", "tokens"]), *layers)
    weight, words = built.parameters["ip/weight"][0], built.predict({"tokens": tokens}, top="words")
    np.testing.assert_allclose(built.explain({"data": X, "tokens": tokens})[0], weight[6:], 1e-6)
    np.testing.assert_allclose(built.explain({"data": X, "words": words})["words"][0].ravel(), weight[:6], 1e-6)
    with pytest.raises(md.ConfigError, match="as with tokens"):
        built.explain({"tokens": tokens}, top="flat")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shap"}, "'gradient' or"),
        ({"target": 3}, "from 0 to 2"),
        ({"target": [0, 1]}, "each of 6 rows"),
        ({"layer": "first"}, "gradcam"),
        ({"method": "gradcam", "layer": "frist"}, "Did you mean 'first'"),
        ({"method": "gradcam", "layer": "ip"}, "no layer with spatial axes"),
        ({"top": "data", "method": "integrated", "steps": 0}, "steps"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(md.ConfigError, match=message):
        convolutional(md.Input(shape=(2, 12))).explain(noise(6, 2, 12), **options)


def test_memory_is_that_of_the_result_and_a_block(monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_VALUES", 1)
    monkeypatch.setattr(runner, "BLOCK_ROWS", 4)
    x = noise(128, 1, 2000)
    built = convolutional(md.Input(shape=x.shape[1:]), backend="cpu")
    built.explain(x[:8])
    tracemalloc.start()
    built.explain(x, "integrated", steps=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("way", ["declared", "torch", "onnx"])
def test_each_method_is_captums(way, tmp_path):
    torch, captum = pytest.importorskip("torch"), pytest.importorskip("captum.attr")
    torch.manual_seed(0)
    nn, x = torch.nn, noise(4, 3, 13, 16)
    body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 5, 2), nn.ReLU())
    model = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3))
    built, early = convolutional(md.Input(shape=x.shape[1:]), rank=2, backend="cpu"), "first"
    built.load_weights({name: w.detach().numpy() for name, w in zip(built.parameters, model.parameters(), strict=True)})
    if way == "torch":
        built = md.Net([md.Input(shape=x.shape[1:]), md.from_torch(nn.Sequential(*model, nn.LogSoftmax(1)), x)])
        early = "model/0.1"
    elif way == "onnx":
        pytest.importorskip("onnx")
        ending = md.Net([*built.layers, md.Softmax()])
        ending.parameters.update(built.parameters)
        ending.export(tmp_path / "model.onnx")
        built, early = md.load(tmp_path / "model.onnx"), "model/first"
    built.save(tmp_path / "model.h5")
    built, given = md.load(tmp_path / "model.h5"), torch.tensor(x, requires_grad=True)
    best = model(given).argmax(1)

    def heat(layer):
        small = captum.LayerGradCam(model, layer).attribute(given, best, relu_attributions=True)
        return captum.LayerAttribution.interpolate(small, x.shape[2:], "bilinear")

    pairs = [
        (built.explain(x), captum.Saliency(model).attribute(given, best, abs=False)),
        (built.explain(x, "integrated", 2), captum.IntegratedGradients(model).attribute(given, target=2)),
        (built.explain(x, "gradcam"), heat(body)),
        (built.explain(x, "gradcam", layer=early), heat(body[1])),
    ]
    for ours, theirs in pairs:
        assert theirs.abs().max() > 0
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4 * theirs.abs().max().item())


@pytest.mark.parametrize("pooled", [False, True])
def test_a_net_trained_on_patches_is_explained_by_its_blended_tiles(pooled):
    x, labels = 5 + noise(2, 2, 9, 13), np.zeros((2,) if pooled else (2, 9, 13))
    built = net(
        rows(x, labels, patch=(6, 8)),
        md.Standardize(),
        md.Convolution(n_filter=3, kernel=(3, 3), pad=1),
        md.InstanceNorm(neuron="tanh"),
        md.Convolution(name="maps", n_filter=3, kernel=(1, 1)),
        (md.GlobalPooling if pooled else md.Identity)(name="ip"),
        md.SoftmaxLoss(**BOTH),
    )

    def score(x):
        return built.predict(x, "ip")[:, 1].reshape(2, -1).sum(1)

    way = noise(*x.shape, seed=1) / 200
    owed = built.explain(x, target=1)
    np.testing.assert_allclose((owed * way).sum((1, 2, 3)), (score(x + way) - score(x - way)) / 2, 5e-3)
    assert not np.allclose(owed, built.explain(x, target=1, tile=False), 0.1)
    assert [y.shape for y in built.explain([x[0], x[1, :, :4]], "gradcam")] == [(1, 9, 13), (1, 4, 13)]


def test_integrated_gradients_of_tiles_add_up_to_the_score():
    x, layers = noise(2, 1, 21), [md.Convolution(n_filter=1, kernel=(4,), stride=2, pad=1, neuron="tanh")]
    built, options = net(rows(x), *layers), {"tile": 8, "overlap": 0.25}
    gain = built.predict(x, **options) - built.predict(0 * x, **options)
    np.testing.assert_allclose(built.explain(x, "integrated", steps=12, **options).sum(2), gain.sum(2), 1e-4)
