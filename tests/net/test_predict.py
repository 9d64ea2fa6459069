import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.net import runner
from tests.backends_under_test import on_each_backend
from tests.net.small import head, net, noise, rows

X, Y = noise(200, 2, 6), np.arange(200) % 3


def scores(built, x):
    return x.reshape(len(x), -1) @ built.parameters["ip/weight"].T.astype(float) + built.parameters["ip/bias"]


def probabilities(built, x):
    powers = np.exp(scores(built, x))
    return powers / powers.sum(1, keepdims=True)


@on_each_backend
def test_any_number_of_rows_with_the_present_weights(backend):
    built = net(rows(X, Y), *head(), backend=backend)
    for count in (1, 2, 64, 65, 128, 200, 1):
        built.parameters["ip/bias"] = [count / 100, 0, 1]
        np.testing.assert_allclose(built.predict(X[:count]), probabilities(built, X[:count]), atol=1e-6)
    assert built.predict(X[:0]).shape == (0, 3)


def test_row_counts_share_two_programs_and_chunks_line_up(monkeypatch):
    compiled = []

    class Counting(md.Reference):
        def compile(self, step, rows, exchange=None):
            compiled.append(rows)
            return super().compile(step, rows)

    monkeypatch.setattr(runner, "CHUNK_VALUES", 1)
    built = net(rows(X, Y), *head(), backend=Counting())
    for count in range(1, 200, 13):
        np.testing.assert_allclose(built.predict(X[:count]), probabilities(built, X[:count]))
    assert compiled == [1, 64]


def test_every_form_of_rows_gives_the_same(tmp_path):
    x = np.round(X * 10)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["data"] = x
    built = net(rows(X, Y), *head())
    expected = built.predict(x)
    forms = [x.tolist(), x.astype(">i2"), x.astype(float), np.asfortranarray(x), {"data": x}, rows(x, Y), x[:, None]]
    with h5py.File(tmp_path / "x.h5") as file:
        for form in [*forms, tmp_path / "x.h5", file["data"]] * 2:
            np.testing.assert_array_equal(built.predict(form), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_bad_row_is_named_on_the_short_way_too(bad):
    built, x = net(rows(X, Y, on_bad_row="skip"), *head()), X[:9].astype(float)
    built.predict(x)
    x[7, 1, 2] = bad
    with pytest.raises(md.DataError, match="row 7"):
        built.predict(x)


def test_top_is_a_blob_or_a_loss():
    built = net(rows(X, Y), *head())
    np.testing.assert_allclose(built.predict(X, top="ip"), scores(built, X))
    np.testing.assert_allclose(built.predict(X, top="loss"), probabilities(built, X))
    with pytest.raises(md.ConfigError, match="Did you mean 'loss'"):
        built.predict(X, top="los")


def test_a_loss_that_only_trains_still_predicts():
    ip, _, accuracy = head()
    built = net(rows(X, Y), ip, md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], phase="train"), accuracy)
    np.testing.assert_allclose(built.predict(X), probabilities(built, X))


def test_several_heads_give_dicts_and_take_classes_by_label_blob():
    data = rows(X, Y + 1, np.where(Y, "yes", "no"), X[:, 0, 0], tops=["data", "label", "answer", "size"])
    layers = [
        *head(),
        md.InnerProduct(name="one", bottoms="data", output_dim=1),
        md.BinaryCrossEntropyLoss(name="binary", bottoms=["one", "answer"]),
        md.SquareLoss(name="square", bottoms=["one", "size"]),
    ]
    with pytest.raises(md.ConfigError, match="must be a dict"):
        net(data, *layers, classes=[1, 2, 3])
    with pytest.raises(md.ConfigError, match="Did you mean 'label'"):
        net(data, *layers, classes={"labels": [1, 2, 3]})
    built = net(data, *layers, classes={"label": [1, 2, 3], "answer": ["no", "yes"]})
    predictions, classes = built.predict(X), built.classify(X)
    assert list(predictions) == ["loss", "binary", "square"] and list(classes) == ["loss", "binary"]
    np.testing.assert_allclose(predictions["binary"], 1 / (1 + np.exp(-predictions["square"])))
    np.testing.assert_array_equal(classes["loss"], scores(built, X).argmax(1) + 1)
    np.testing.assert_array_equal(classes["binary"], np.where(predictions["square"][:, 0] > 0, "yes", "no"))
    assert built.evaluate(data).confusion.keys() == {"label", "answer"}


def test_classify_gives_the_labels_own_values():
    with pytest.raises(md.DataError, match=r"classes=\[-1, 1\]"):
        net(rows(X, np.sign(Y - 0.5)), *head(2))
    built = net(rows(X, np.sign(Y - 0.5)), *head(2), classes=np.array([1, -1]))
    assert built.classes == [1, -1]
    np.testing.assert_array_equal(built.classify(X), 1 - 2 * scores(built, X).argmax(1))
    bare = net(md.Input(name="data", shape=(2, 6)), head(2)[0], classes=["a", "b"])
    np.testing.assert_array_equal(bare.classify(X), np.where(scores(bare, X).argmax(1), "b", "a"))


def test_a_net_without_an_inner_product_takes_other_sizes():
    crop = md.Crop(name="crop", size=(6,), bottoms=["data", "label"], tops=["x", "mask"])
    conv = md.Convolution(name="conv", n_filter=3, kernel=(1,))
    built = net(
        rows(X, (X[:, 0] > 0) + 1), conv, md.SoftmaxLoss(name="l", bottoms=["conv", "label"]), classes=[0, 1, 2]
    )
    longer = np.concatenate([X, X], axis=2)
    np.testing.assert_allclose(built.predict(longer), np.tile(built.predict(X), 2))
    assert built.classify(longer).shape == (200, 12)
    assert built.evaluate({"data": longer, "label": np.ones((200, 12))}).confusion[1].sum() == 2400
    cropped = net(rows(X, X[:, 0] > 0), crop, conv, md.SoftmaxLoss(name="l", bottoms=["conv", "mask"]))
    np.testing.assert_allclose(cropped.predict(longer), cropped.predict(longer[..., 3:9]))
    pooled = net(rows(X, Y), conv, md.GlobalPooling(name="pool"), *head())
    np.testing.assert_allclose(pooled.predict(longer), pooled.predict(X))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (noise(3, 2, 5), r"given as \(rows, 2, 5\).*built for \(rows, 2, 6\).*'ip'"),
        (noise(3, 6, 2), "built for"),
        (X[0], r"x\[None\]"),
    ],
)
def test_rows_of_another_shape_are_refused(x, message):
    with pytest.raises(md.ShapeError, match=message):
        net(rows(X, Y), md.Pooling(name="pool", kernel=(2,)), *head()).predict(x)


def test_several_inputs():
    built = net(md.Input(name="a", shape=3), md.Input(name="b", shape=2), md.Concat(name="c", bottoms=["b", "a"]))
    assert built.predict({"a": [[1, 2, 3]], "b": [[4, 5]]}).tolist() == [[4, 5, 1, 2, 3]]
    for _ in range(2):
        with pytest.raises(md.ConfigError, match="dict"):
            built.predict(np.ones((1, 3)))


@on_each_backend
def test_results_are_the_callers_own_also_in_several_threads(backend):
    built = net(rows(X, Y), *head(), backend=backend)
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(built.predict, X[:30, None]))
    np.testing.assert_allclose(np.concatenate(results), probabilities(built, X[:30]), atol=1e-6)


def test_a_net_can_be_copied_and_pickled():
    built = net(rows(X, Y), *head())
    built.parameters["ip/bias"] = [1, 2, 3]
    expected, copies = built.predict(X), [copy.deepcopy(built), pickle.loads(pickle.dumps(built))]
    built.parameters["ip/bias"] = [0, 0, 0]
    for each in copies:
        np.testing.assert_array_equal(each.predict(X), expected)


@pytest.mark.parametrize("nothing", [[], X[:0], {"data": X[:0]}])
def test_no_rows_in_any_form_give_no_results(nothing):
    assert net(md.Input(name="data", shape=np.array([2, 6])), head()[0]).predict(nothing).shape == (0, 3)


def test_preprocessing_that_predict_would_leave_out_gets_a_warning(recwarn):
    def halved(batch, rng):
        return {"data": batch["data"] / 2}

    def layers(phase):
        return [
            md.MemoryData(data=[np.ones((4, 3)), np.arange(4) % 2], batch_size=2, phase=phase, transform=halved),
            md.InnerProduct(name="ip", output_dim=2),
            md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
        ]

    md.Net(layers("train"))
    assert not recwarn
    with pytest.warns(UserWarning, match="predict, saved models and exports do not apply it"):
        md.Net(layers("test"))


@pytest.mark.parametrize("loss_phase", [None, "train"])
def test_the_first_predict_wires_only_what_the_net_has_not(loss_phase):
    calls = []

    class Counted(md.Layer):
        def forward(self, scope, x):
            calls.append(x)
            return x

    ip, loss, accuracy = head()
    built = net(rows(X, Y), Counted(name="counted"), ip, dataclasses.replace(loss, phase=loss_phase), accuracy)
    calls.clear()
    built.predict(X), built.classify(X[:1]), built.evaluate((X, Y))
    assert len(calls) == (loss_phase == "train")


def test_an_inner_blob_may_be_given():
    code = md.InnerProduct(name="code", output_dim=5, neuron="relu")
    built, z = net(rows(X, Y), code, *head()), noise(200, 5, seed=1)
    for given in ({"data": X, "code": z}, {"code": z}):
        np.testing.assert_allclose(built.predict(given), probabilities(built, z))
        np.testing.assert_array_equal(built.classify(given), scores(built, z).argmax(1))
        assert built.evaluate(given | {"label": Y})["accuracy"] == np.mean(scores(built, z).argmax(1) == Y)
        found = built.gradients(given | {"label": Y}, of="ip/bias")["ip/bias"]
        np.testing.assert_allclose(found, (probabilities(built, z) - np.eye(3)[Y]).mean(0))
    assert built.predict({"code": z[:0]}).shape == (0, 3)
    with pytest.raises(md.ShapeError, match=r"'code' was given as \(rows, 4\)"):
        built.predict({"code": z[:, :4]})


def test_an_inner_blob_replaces_only_its_own_name_and_may_have_another_size():
    both = md.ElementWise(name="both", bottoms=["data", "same"], operation="subtract")
    built, z = net(md.Input(name="data", shape=(2, 6)), md.Identity(name="same"), both), noise(200, 2, 6, seed=1)
    for size in (6, 4):
        found = built.predict({"data": X[..., :size], "same": z[..., :size]})
        np.testing.assert_allclose(found, (X - z)[..., :size], atol=1e-6)
    with pytest.raises(md.DataError, match="needs 'data'"):
        built.predict({"same": z})


def test_a_decoder_with_tied_weights_takes_its_code():
    layers = [md.InnerProduct(name="code", output_dim=3), md.InnerProduct(name="back", output_dim=4, tied_to="code")]
    built, z = net(md.Input(name="data", shape=4), *layers), noise(5, 3)
    np.testing.assert_allclose(built.predict({"code": z}), z @ built.parameters["code/weight"])


def test_labels_that_are_an_input_too_are_encoded_as_in_training():
    column = md.Reshape(name="column", bottoms="label", shape=(1,))
    built = net(rows(X, 10 * Y), column, *head(), classes=[20, 10, 0])
    np.testing.assert_allclose(built.predict({"label": 10 * Y}), probabilities(built, 2.0 - Y))


def test_classify_keeps_large_labels_apart():
    labels = np.array([1, 2**63 + 1, 2**63 + 2], np.uint64)
    built = net(md.Input(name="data", shape=3), md.Softmax(name="softmax"), classes=labels)
    assert built.classify(np.eye(3)).tolist() == labels.tolist()


@on_each_backend
def test_a_finite_row_that_gives_nan_is_named_with_the_layer(backend, tmp_path):
    built, x = net(rows(X, Y), md.Power(name="root", power=0.5), *head(), backend=backend), abs(X)
    built.predict(x)  # so that arrays take the fast path
    x[170, 1, 2] = -1
    for call in (
        built.classify,
        built.predict,
        lambda x: built.evaluate((x, Y)),
        lambda x: md.write_predictions(built, x, tmp_path / "out.csv", progress=False),
    ):
        with pytest.raises(md.DataError, match=r"row 170\b.*NaN first appears in the layer 'root'"):
            call(x)
    assert not list(tmp_path.iterdir())


def test_nan_from_an_overflow_names_the_layer_that_overflowed():
    built = net(rows(X, Y), md.Activation(name="grown", neuron="exp"), *head())
    with pytest.raises(md.DataError, match=r"row 1\b.*'grown' gives infinity"):
        built.classify(np.stack([X[0], X[1] + 1000]))


def test_a_transposed_image_is_refused_behind_a_layer_of_ones_own_that_flattens():
    class Unroll(md.Layer):
        def forward(self, scope, x):
            return md.ops.reshape(x, (md.ROWS, 24))

    net = md.Net([md.Input(shape=(1, 4, 6)), Unroll(), md.InnerProduct(output_dim=2)], "reference")
    with pytest.raises(md.ShapeError, match="fits that size alone"):
        net.predict(np.zeros((3, 1, 6, 4)))


def test_losses_on_the_same_scores_are_one_head_and_top_picks_among_several():
    x, on = noise(4, 2, 5), {"bottoms": ["scores", "label"]}
    layers = [
        rows(x, np.full((4, 5), 7), np.zeros(4), tops=["data", "label", "kind"]),
        md.Convolution(name="scores", n_filter=3, kernel=(1,)),
        md.SoftmaxLoss(name="loss", **on),
        md.DiceLoss(name="dice", **on),
    ]
    built = net(*layers, classes=[7, 8, 9])
    expected = 7 + built.predict(x, "scores").argmax(1)
    found = built.classify(x)
    assert list(found) == ["loss", "dice"] and all(np.array_equal(each, expected) for each in found.values())
    kind = [md.InnerProduct(name="ip", bottoms=["scores"], output_dim=2), md.HingeLoss(bottoms=["ip", "kind"])]
    built = net(*layers, *kind, md.SquareLoss(name="square", bottoms=["ip", "ip"]), classes={"label": [7, 8, 9]})
    assert list(built.classify(x)) == ["loss", "dice", "hingeloss1"]
    assert all(np.array_equal(built.classify(x, top), expected) for top in ("dice", "scores"))
    with pytest.raises(md.ConfigError, match="'square' is none"):
        built.classify(x, "square")


def test_scores_that_overflow_alike_have_no_class():
    built, x = (
        net(md.Input(shape=(3,)), md.Rescale(scale=1e30), backend="cpu"),
        np.float32([[1, 1e20, 2], [1, 1e20, 1e30]]),
    )
    assert built.classify(x[:1]) == [1]
    with pytest.raises(md.DataError, match=r"Row 1 .* all infinite"):
        built.classify(x)


def test_a_computed_token_that_is_out_of_range_is_named_as_the_cause():
    built = net(md.Input(shape=(2,)), md.Rescale(scale=2), md.Embedding(name="table", n_token=5, output_dim=3))
    with pytest.raises(md.DataError, match=r"row 1\b.*'table' was given a token .* 0 to 4"):
        built.predict(np.array([[1, 2], [1, 3]]))
