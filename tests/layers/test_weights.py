import numpy as np
import pytest

import minidl as md
from minidl import initializers as init
from tests.net.small import head, net, noise, rows

X, Y = noise(8, 2, 3), np.arange(8) % 3


def started(initializer, filters=40):
    conv = md.Convolution(name="c", n_filter=filters, kernel=(5,), weight_init=initializer)
    return net(md.Input(name="data", shape=(50, 20)), conv).parameters["c/weight"]


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        (init.Xavier(), 0, (1 / 250) ** 0.5),
        (init.Xavier("out"), 0, (1 / 200) ** 0.5),
        (init.He("mean"), 0, (2 / 225) ** 0.5),
        (init.Gaussian(std=2, mean=1), 1, 2),
        (init.Gaussian(sparse=10), 0, 0.5),
        (init.Uniform(1, 4), 2.5, 3 / 12**0.5),
        (init.Constant(0.5), 0.5, 0),
        (0.5, 0.5, 0),
    ],
)
def test_initializers(initializer, mean, deviation):
    weight = started(initializer)
    assert weight.mean() == pytest.approx(mean, abs=0.04 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.04)


@pytest.mark.parametrize("filters", [40, 300])
def test_orthogonal(filters):
    np.testing.assert_allclose(np.linalg.svdvals(started(init.Orthogonal(2), filters).reshape(filters, -1)), 2, 1e-5)


def test_a_layer_keeps_its_own_copy_of_an_array():
    array = noise(3, 6)
    layer = md.InnerProduct(name="ip", output_dim=3, weight_init=array)
    array[:] = 0
    np.testing.assert_array_equal(net(rows(X), layer).parameters["ip/weight"], noise(3, 6))


def test_multipliers_and_penalties_reach_the_update():
    options = {"weight_lr": 2, "bias_lr": 3, "weight_decay_mult": 0.5, "bias_decay_mult": 1, "l1": 0.2, "l2": 0.3}
    built = net(rows(X, Y, batch_size=8), md.InnerProduct(name="ip", output_dim=3, bias_init=1, **options), *head()[1:])
    w, g = built.parameters["ip/weight"], built.gradients((X, Y))
    md.Solver(built, md.SGD(0.1, weight_decay=0.4), progress=False).solve(max_iter=1)
    np.testing.assert_allclose(built.parameters["ip/weight"], w - 0.2 * (g["ip/weight"] + 0.5 * w + 0.2 * np.sign(w)))
    np.testing.assert_allclose(built.parameters["ip/bias"], 1 - 0.3 * (g["ip/bias"] + 0.4))


def test_max_norm_caps_each_unit():
    built = net(rows(X, Y), md.InnerProduct(name="ip", output_dim=3, max_norm=0.1), *head()[1:])
    md.Solver(built, md.SGD(0.1), progress=False).solve(max_iter=1)
    np.testing.assert_allclose(np.linalg.norm(built.parameters["ip/weight"], axis=1), 0.1)


def test_a_shared_weight_gets_the_sum_of_its_gradients():
    def siamese(key):
        twins = [md.InnerProduct(name=f"{x}_code", bottoms=x, output_dim=3, param_key=key) for x in "ab"]
        return net(data, *twins, md.ContrastiveLoss(name="loss", bottoms=["a_code", "b_code", "same"], margin=9))

    data = rows(X, X[::-1].reshape(8, 6), Y % 2, tops=["a", "b", "same"])
    shared, apart = siamese("code"), siamese(None)
    assert list(shared.parameters) == ["code/weight", "code/bias"]
    apart.parameters.update(dict.fromkeys(["a_code/weight", "b_code/weight"], shared.parameters["code/weight"]))
    parts = apart.gradients(data)
    np.testing.assert_allclose(shared.gradients(data)["code/weight"], parts["a_code/weight"] + parts["b_code/weight"])


def test_a_shared_weight_has_one_shape():
    with pytest.raises(md.ShapeError, match="shares it with 'a'"):
        net(rows(X), *(md.InnerProduct(name=name, output_dim=3, param_key="w") for name in "ab"))


def test_shared_batch_statistics_are_updated_in_turn():
    norms = [md.BatchNorm(name=f"{x}_norm", bottoms=x, param_key="bn", momentum=0.5) for x in "ab"]
    data = rows(X, X + 4, tops=["a", "b"], batch_size=8)
    built = net(data, *norms, md.SquareLoss(name="loss", bottoms=["a_norm", "b_norm"]))
    md.Solver(built, md.SGD(0.1), progress=False).solve(max_iter=1)
    np.testing.assert_allclose(built.parameters["bn/mean"], 0.75 * X.mean((0, 2)) + 2, 1e-6)


def test_tied_weights_are_the_transpose():
    def autoencoder(outputs):
        decoder = md.InnerProduct(name="decoder", output_dim=outputs, tied_to="encoder", bias_init=1)
        return net(rows(X), md.InnerProduct(name="encoder", output_dim=4), decoder)

    built = autoencoder(6)
    assert list(built.parameters) == ["encoder/weight", "encoder/bias", "decoder/bias"]
    w = built.parameters["encoder/weight"]
    np.testing.assert_allclose(built.predict(X), X.reshape(8, 6) @ w.T @ w + 1)
    with pytest.raises(md.ShapeError, match="maps 4 to 6"):
        autoencoder(5)

    down, up = (
        md.Convolution(name="down", n_filter=4, kernel=(1,)),
        md.Deconvolution(name="up", n_filter=2, kernel=1, tied_to="down"),
    )
    built = net(rows(X), down, up)
    w = built.parameters["down/weight"][..., 0]
    np.testing.assert_allclose(built.predict(X), w.T @ w @ X)


def test_a_frozen_batch_norm_keeps_its_bits_and_uses_its_running_statistics():
    built = net(rows(X, Y, batch_size=8), md.BatchNorm(name="bn"), *head())
    before, loss = dict(built.parameters), built.evaluate((X, Y))["loss"]
    history = md.Solver(built, md.SGD(0.1, weight_decay=0.1), freeze=["bn"], progress=False).solve(max_iter=2)
    assert history.loss[0] == pytest.approx(loss)
    assert [name for name in before if (before[name] != built.parameters[name]).any()] == ["ip/weight", "ip/bias"]


def test_batch_norm_refuses_to_train_on_one_value():
    built = net(
        rows(X, Y, batch_size=1), md.InnerProduct(name="hidden", output_dim=4), md.BatchNorm(name="bn"), *head()
    )
    with pytest.raises(md.ConfigError, match=r"'bn'.*Raise batch_size"):
        md.Solver(built, md.SGD(0.1), progress=False).solve(max_iter=1)
