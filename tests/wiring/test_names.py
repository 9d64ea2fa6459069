import cProfile

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.net import core_of
from minidl.wiring import arrange, wire
from tests.net.small import head, net, noise, rows

X, Y = noise(12, 5), np.arange(12) % 3
TRAIN, TEST = rows(X, Y), rows(X + 1, Y, name="test", phase="test")


def double(name, **wiring):
    return md.Rescale(name=name, scale=2, **wiring)


def test_bottoms_default_to_the_first_top_of_the_layer_before_in_the_same_phase():
    built = net(TRAIN, TEST, double("a", tops="first"), double("only", phase="train"), double("b"))
    assert [layer.bottoms for layer in core_of(built).training_layers] == [(), ("data",), ("first",), ("only",)]
    np.testing.assert_array_equal(built.predict(X), 4 * X)


def test_layers_come_in_any_order_and_a_blob_feeds_many():
    total = md.ElementWise(name="sum", bottoms=["a", "b"])
    built = net(total, double("b", bottoms="a"), double("a", bottoms=["data"]), TRAIN)
    np.testing.assert_array_equal(built.predict(X), 6 * X.astype(float))


def test_a_layer_is_unchanged_by_its_nets():
    layer = md.InnerProduct(name="ip", output_dim=2)
    first, second = net(TRAIN, layer), net(md.Input(name="x", shape=7), double("a"), layer)
    assert (first.parameters["ip/weight"].shape, second.parameters["ip/weight"].shape) == ((2, 5), (2, 7))
    assert second.layers[-1] is layer and layer == md.InnerProduct(name="ip", output_dim=2)
    with pytest.raises(AttributeError):
        layer.output_dim = 3


def test_a_name_may_serve_once_in_each_phase():
    built = net(TRAIN, TEST, double("a", phase="train"), md.Rescale(name="a", scale=3, phase="test"))
    np.testing.assert_array_equal(built.predict(X), 3 * X.astype(float))


def test_each_name_of_one_blob_has_its_own_gradient():
    same = [md.Identity(name="a", bottoms="data"), md.Dropout(name="b", bottoms="a"), md.Reshape(name="c", shape=5)]
    total = md.ElementWise(name="sum", bottoms=["data", "a", "b", "c"], coefficients=[1, 2, 4, 8])
    built = net(rows(X, 0 * X), *same, total, md.SquareLoss(name="loss", bottoms=["sum", "label"]))
    factors = {"data": 15, "a": 14, "b": 12, "c": 8, "sum": 1}
    for name, gradient in built.gradients((X, 0 * X), of=list(factors)).items():
        np.testing.assert_allclose(gradient, factors[name] * 15 * X / len(X), rtol=1e-5, err_msg=name)


def tangle(count):
    """Listed last first: a chain of raw data, then layers that share a weight, and one layer that reads them all."""
    layers = [md.BatchNorm(name=f"n{i + 1}", bottoms=f"n{i}") for i in range(count)]
    layers += [md.InnerProduct(name=f"ip{i}", bottoms=f"n{i}", output_dim=1, param_key="all") for i in range(count)]
    return [
        md.Concat(name="all", bottoms=[f"ip{i}" for i in range(count)]),
        *layers[::-1],
        md.Input(name="n0", shape=2),
    ]


def test_wiring_takes_linear_time():
    def calls(layers):
        with cProfile.Profile() as profile:
            wire(arrange(layers, "train"), {"n0": (2,)})
        return sum(each.callcount for each in profile.getstats())

    assert calls(tangle(400)) < 4.1 * calls(tangle(100))


def test_an_option_on_a_later_layer_of_a_shared_weight_is_not_ignored():
    twins = [md.InnerProduct(name=name, output_dim=5, param_key="w", weight_lr=lr) for name, lr in (("a", 1), ("b", 0))]
    with pytest.raises(md.ConfigError, match=r"'b'.*lr_mult 0.*Set the option on 'a'"):
        md.Solver(net(TRAIN, *twins, *head()), md.SGD(0.1))


def test_a_long_chain_needs_no_recursion():
    chain = [md.Identity(name=f"n{i + 1}", bottoms=f"n{i}") for i in reversed(range(1500))]
    np.testing.assert_array_equal(net(*chain, md.Input(name="n0", shape=5)).predict(X), X)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([TRAIN, double("a", bottoms="dta")], "Rescale 'a' reads the blob 'dta'.*Did you mean 'data'"),
        ([TRAIN, double("a", tops="out"), double("b", bottoms="a")], "Did you mean its top 'out'"),
        ([TRAIN, double("a"), double("a")], "Two layers of the train phase are named 'a'"),
        ([TRAIN, TEST, double("a"), double("a", phase="test", tops="b")], "test phase are named 'a'"),
        ([TRAIN, double("a", tops="data")], "both make the blob 'data'.*in place"),
        ([TRAIN, rows(X, Y, name="test")], 'give it phase="test"'),
        ([TRAIN, rows(X[1:], name="more", tops=["z"])], "not stay together: they differ in row count"),
        ([TRAIN, rows(X, name="more", tops=["z"], shuffle=False)], "differ in shuffle"),
        ([TRAIN, rows(X, name="more", tops=["z"], rows=slice(None, None, -1))], "differ in rows"),
        ([TRAIN, rows(X, name="more", tops=["z"], transform=lambda batch, rng: batch)], "one has a transform"),
        ([TRAIN, md.Input(name="z", shape=3)], "one has no rows"),
        ([TRAIN, double("a", bottoms="b"), double("b", bottoms="a")], "cycle: 'a' → 'b' → 'a'"),
        ([TRAIN, double("a", phase="train"), double("b", bottoms="a")], "test phase lacks.*phase='train'"),
        ([TRAIN, *head()[:2], double("a")], "SoftmaxLoss 'loss' before it"),
        ([TRAIN, *head(), double("a")], "Accuracy 'accuracy' before it"),
        ([TRAIN, *head(), double("a", bottoms="accuracy")], "is a metric"),
        ([double("a"), TRAIN], "no layer comes before it"),
        ([TRAIN, md.SoftmaxLoss(name="loss")], r"takes bottoms=\[scores, label\]"),
        ([TRAIN, double("a", bottoms=["data", "label"])], r"takes bottoms=\[x\]"),
        ([TRAIN, md.Concat(name="both")], "takes bottoms"),
        ([TRAIN, double("a", tops=["b", "c"])], "gives 1 blobs"),
        ([double("a")], "no data"),
        ([TRAIN, *head(), md.InnerProduct(name="idle", bottoms="data", output_dim=2)], "'idle' reach no loss"),
    ],
)
def test_wiring_errors(layers, message):
    with pytest.raises(md.WiringError, match=message):
        net(*layers)


def test_test_rows_of_another_shape_are_refused_when_the_net_is_built():
    with pytest.raises(md.ShapeError, match=r"'ip/weight' in the shape \(3, 5\) for the training data, but \(3, 6\)"):
        net(TRAIN, rows(noise(12, 6), Y, name="test", phase="test"), *head())
    with pytest.raises(md.ShapeError, match="'ip/weight'"):  # as many values, but channels last
        net(rows(noise(12, 3, 4, 4), Y), rows(noise(12, 4, 4, 3), Y, name="test", phase="test"), *head())


def test_rows_in_both_phases_get_a_warning():
    with pytest.warns(UserWarning, match="2 of the 6 test rows"):
        net(rows(X, Y, rows=slice(8)), rows(X, Y, name="test", phase="test", rows=slice(6, None)), *head())


def test_building_compiles_nothing():
    class Refusing(md.Backend):
        def compile(self, *arguments):
            raise AssertionError

    built = net(TRAIN, md.Standardize(name="std"), *head(), backend=Refusing())
    assert "total" in built.summary()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: md.Convolution(name="c", n_filters=3, kernel=3), "Did you mean 'n_filter'"),
        (lambda: md.Convolution(name="c", kernel=3), "needs the argument `n_filter`"),
        (lambda: md.Convolution("c"), "keyword arguments"),
        (lambda: md.Convolution(name="c", n_filter=0, kernel=3), "Convolution 'c': n_filter=0"),
        (lambda: md.Convolution(name="c", n_filter=3, kernel=(3, 0)), "kernel="),
        (lambda: md.Convolution(name="c", n_filter=3, kernel=2.5), "kernel="),
        (lambda: md.Convolution(name="c", n_filter=3, kernel=(3,) * 4), "1, 2 or 3"),
        (lambda: md.Convolution(name="c", n_filter=3, kernel=(3, 3), stride=(1,)), "stride="),
        (lambda: md.Convolution(name="c", n_filter=3, kernel=3, pad="valid"), "pad="),
        (lambda: md.Convolution(name="c", n_filter=3, kernel=3, n_group=2), "multiple of n_group"),
        (lambda: md.InnerProduct(name="c", output_dim=3, neuron="rleu"), "Did you mean 'relu'"),
        (lambda: md.InnerProduct(name="c", output_dim=3, neuron=md.neurons.ReLU), "neuron="),
        (lambda: md.InnerProduct(name="c", output_dim=3, weight_init="he"), "initializers.He"),
        (lambda: md.Pooling(name="p", kernel=2, pad=2), "empty"),
        (lambda: md.Pooling(name="p", kernel=2, mode="avg"), "'max' or 'mean'"),
        (lambda: md.Dropout(name="d", ratio=1), "below 1"),
        (lambda: md.Rescale(name="r", scale=np.nan), "finite"),
        (lambda: md.Rescale(name="r", phase="validation"), "phase="),
        (lambda: md.Concat(name="c", axis=0), "rows"),
        (lambda: md.Channels(name="c", axis=2), "axis=2"),
        (lambda: md.SoftmaxLoss(name="l", class_weights=[1, -1]), "class_weights="),
        (lambda: md.SoftmaxLoss(name="l", class_weights="auto"), "balanced"),
        (lambda: net(TRAIN, head()), r"Item 1.*write a \*"),
        (lambda: net(TRAIN, seed=0.5), "seed"),
    ],
)
def test_arguments_that_cannot_be_right(make, message):
    with pytest.raises(md.ConfigError, match=message):
        make()


def test_names_from_mocha_and_caffe_get_ours():
    with pytest.raises(AttributeError, match=r"Mocha's name.*md\.Convolution\."):
        md.ConvolutionLayer  # noqa: B018
    with pytest.raises(md.MinidlError, match=r"Caffe's name.*md\.SquareLoss"):
        md.EuclideanLoss  # noqa: B018
    with pytest.raises(AttributeError, match="Did you mean 'BatchNorm'"):
        md.Batchnorm  # noqa: B018


def test_two_data_layers_train_as_one_with_two_tops(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["signals"] = X
    signals = md.HDF5Data(name="x", source=tmp_path / "x.h5", batch_size=4, tops="data", datasets={"data": "signals"})
    two, one = net(rows(Y, tops="label"), signals, *head()), net(TRAIN, *head())
    losses = [md.Solver(each, md.SGD(0.1), progress=False).solve(7).loss for each in (one, two)]
    np.testing.assert_array_equal(*losses)
    two.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(
        md.load(tmp_path / "model.h5", "reference").predict(tmp_path / "x.h5"), one.predict(X)
    )


@pytest.mark.parametrize(
    "make", [lambda x: md.Rescale(name="a", scale=x), lambda x: rows(x), lambda x: rows(X, Y, rows=x[:, 0] > 0)]
)
def test_layers_that_hold_arrays_compare_and_hash_by_value(make):
    assert make(X) == make(X.copy()) != make(-X)
    assert len({make(X), make(X.copy()), make(-X), TEST}) == 3


def test_a_layer_with_weights_in_the_test_phase_only_gets_a_warning():
    twins = [md.InnerProduct(name=phase, output_dim=3, tops="h", phase=phase) for phase in ("train", "test")]
    with pytest.warns(UserWarning, match="'test' is in the test phase only"):
        net(TRAIN, *twins, *head())


@pytest.mark.parametrize(
    ("squash", "loss", "labels"),
    [
        (md.Softmax(name="p"), md.SoftmaxLoss, Y),
        (md.InnerProduct(name="p", output_dim=1, neuron="sigmoid"), md.BinaryCrossEntropyLoss, Y % 2),
    ],
)
def test_probabilities_given_to_a_loss_of_scores_get_a_warning(squash, loss, labels):
    with pytest.warns(UserWarning, match="'loss' applies a .* itself, after that of .* 'p'"):
        net(rows(X, labels), squash, loss(name="loss", bottoms=["p", "label"]))


def test_a_layer_that_is_no_dataclass_is_told_so():
    class Gain(md.Layer):
        gain: float = 2.0

    with pytest.raises(md.ConfigError, match="@dataclass"):
        Gain(name="gain", gain=3.0)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: md.ElementWise(name="a", broadcast="no"),
        lambda: md.Reduction(name="a", keepdims="no"),
        lambda: md.BatchNorm(name="a", param_key=1),
        lambda: md.Accuracy(name="a", balanced=[[1], [1, 2]]),
        lambda: net(TRAIN, *head()).load_weights("model.h5", skip=head()[0]),
    ],
)
def test_arguments_of_the_wrong_type_are_refused(mistake):
    with pytest.raises(md.ConfigError):
        mistake()
