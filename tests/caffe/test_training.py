"""Training follows Caffe's arithmetic, worked out here in NumPy."""

from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl.interop.caffe import own_data
from tests.caffe.files import caffemodel, database, dense, given, layer, load, memory, noise

X, TARGET = noise(4, 3), noise(4, 2)
SQUARE = layer("EuclideanLoss", "loss", "fc label")


def one_step(net, method):
    before = dict(net.parameters)
    md.Solver(net, method, progress=False).solve(max_iter=1)
    return before, {name: before[name] - value for name, value in net.parameters.items()}


@pytest.mark.parametrize(
    ("specs", "weight", "bias"),
    [
        ("", (1, 1), (1, 1)),
        ("param { lr_mult: 3 decay_mult: 2 } param { lr_mult: 2 decay_mult: 0 }", (3, 2), (2, 0)),
        ("param { lr_mult: 0 }", (0, 1), (1, 1)),
    ],
)
def test_multipliers_and_the_decay_of_biases(specs, weight, bias):
    net = load(database() + dense("fc", "data", 2, extra=specs) + SQUARE, data=[memory(X, TARGET)])
    before, fall = one_step(net, md.SGD(0.1, weight_decay=0.5))
    error = (X @ before["fc/weight"].T + before["fc/bias"] - TARGET) / 4
    for name, gradient, (rate, decay) in (("fc/weight", error.T @ X, weight), ("fc/bias", error.sum(0), bias)):
        np.testing.assert_allclose(fall[name], 0.1 * rate * (gradient + 0.5 * decay * before[name]), atol=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_can_be_shared_without_its_bias(transposed):
    shared, options = 'param { name: "w" }', f"transpose: {transposed}"
    text = database() + dense("first", "data", 3, extra=shared) + dense("fc", "first", 3, options, shared) + SQUARE
    w, b, c = noise(3, 3), noise(3), noise(3, seed=1)
    net = load(text, {"first": [w, b], "fc": [w, c]}, data=[memory(X, X)])
    assert set(net.parameters) == {"first/weight", "first/bias", "fc/bias"}
    np.testing.assert_allclose(net.predict(X), (X @ w.T + b) @ (w if transposed else w.T) + c, atol=1e-5)


def test_an_old_file_has_its_multipliers_in_lists():
    text = """layers { name: "rows" type: DATA top: "data" top: "label" }
        layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" inner_product_param { num_output: 2 }
                 blobs_lr: 3 blobs_lr: 2 weight_decay: 2 weight_decay: 0 }
        layers { name: "loss" type: EUCLIDEAN_LOSS bottom: "fc" bottom: "label" }"""
    w, b = noise(2, 3), noise(2)
    _, fall = one_step(load(text, {"fc": [w, b]}, data=[memory(X, TARGET)]), md.SGD(0.1, weight_decay=0.5))
    error = (X @ w.T + b - TARGET) / 4
    np.testing.assert_allclose(fall["fc/weight"], 0.3 * (error.T @ X + w), atol=1e-6)
    np.testing.assert_allclose(fall["fc/bias"], 0.2 * error.sum(0), atol=1e-6)


def twins(first, second):
    specs = [f'param {{ name: "w" {each} }} param {{ name: "b" {each} }}' for each in (first, second)]
    return database() + dense("first", "data", 3, extra=specs[0]) + dense("fc", "first", 3, extra=specs[1]) + SQUARE


@pytest.mark.parametrize(
    ("first", "second", "rate", "decay"),
    [
        ("", "lr_mult: 0", 0, 1),
        ("lr_mult: 2", "decay_mult: 0", 2, 0),
        ("decay_mult: 3", "lr_mult: 2", 2, 3),
        ("decay_mult: 0 lr_mult: 2", "", 2, 0),
    ],
)
def test_a_shared_param_takes_each_multiplier_from_the_layer_that_states_it(first, second, rate, decay):
    before, fall = one_step(load(twins(first, second), data=[memory(X, X)]), md.SGD(0.1, weight_decay=0.5))
    w, b = before["first/weight"], before["first/bias"]
    hidden = X @ w.T + b
    error = (hidden @ w.T + b - X) / 4
    gradients = {"first/weight": error.T @ hidden + (error @ w).T @ X, "first/bias": (error + error @ w).sum(0)}
    for name, gradient in gradients.items():
        np.testing.assert_allclose(fall[name], 0.1 * rate * (gradient + 0.5 * decay * before[name]), atol=1e-5)


def test_multipliers_that_disagree_are_refused():
    with pytest.raises(md.ConfigError, match=r"'fc'.*'w' has `lr_mult: 0` here and 1"):
        load(twins("lr_mult: 1", "lr_mult: 0"), data=[memory(X, X)])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_batch_norm_keeps_sums_and_their_factor(backend):
    options = "batch_norm_param { moving_average_fraction: 0.8 }"
    text = database() + layer("BatchNorm", "bn", "data", "bn", options) + dense("fc", "bn", 2) + SQUARE
    x, sums = noise(12, 3) * 2 + 5, [noise(3), noise(3) ** 2, np.float32([1.5])]
    for stored in (None, sums):
        weights = stored and {"bn": stored, "fc": [noise(2, 3), noise(2)]}
        net = load(text, weights, backend=backend, data=[memory(x, noise(12, 2), batch_size=4)])
        md.Solver(net, md.SGD(0.01), progress=False).solve(max_iter=3)
        mean, variance, factor = stored or (0, 0, 0)
        for batch in x.reshape(3, 4, 3):
            mean, variance, factor = 0.8 * mean + batch.mean(0), 0.8 * variance + batch.var(0, ddof=1), 0.8 * factor + 1
        expected = (x - mean / factor) / np.sqrt(variance / factor + 1e-5)
        np.testing.assert_allclose(net.predict(x, "bn"), expected, atol=1e-5)


def test_a_file_for_training_alone_may_ask_for_the_batchs_statistics():
    bn = layer("BatchNorm", "bn", "data", "bn", "batch_norm_param { use_global_stats: false }")
    net = load(
        database(options="include { phase: TRAIN }") + bn + dense("fc", "bn", 2) + SQUARE, data=[memory(X, TARGET)]
    )
    np.testing.assert_allclose(-one_step(net, md.SGD(0.1))[1]["bn/mean"], X.mean(0), atol=1e-6)


def test_a_layer_told_to_test_does_so_in_training():
    still = layer("Dropout", "drop", "data", "x", "phase: TEST") + layer("BatchNorm", "bn", "x", "x", "phase: TEST")
    net = load(database() + still + dense("fc", "x", 2) + SQUARE, data=[memory(X, TARGET)])
    before = net.evaluate(memory(X, TARGET))["loss"]
    assert md.Solver(net, md.SGD(0.1), progress=False).solve(max_iter=1).loss[0] == pytest.approx(before)


def filled(filler, shape="num_output: 60 kernel_size: 5"):
    options = f"convolution_param {{ {shape} weight_filler {{ {filler} }} }}"
    return load(given(1, 20, 9, 9) + layer("Convolution", "c", "data", "c", options)).parameters["c/weight"]


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ("", 0, 0),
        ("value: 0.5", 0.5, 0),
        ('type: "gaussian" mean: 1 std: 0.1', 1, 0.1),
        ('type: "gaussian" sparse: 15', 0, 0.5),
        ('type: "uniform" min: 1 max: 3', 2, 3**-0.5),
        ('type: "xavier"', 0, 500**-0.5),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1500**-0.5),
        ('type: "msra" variance_norm: AVERAGE', 0, 500**-0.5),
        ('type: "positive_unitball"', 1 / 500, 3**-0.5 / 500),
    ],
)
def test_fillers(filler, mean, deviation):
    weight = filled(filler)
    assert weight.mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize("line", [[0.25, 0.75, 0.75, 0.25], [0.5, 1, 0.5]])
def test_the_bilinear_filler(line):
    weight = filled('type: "bilinear"', f"num_output: 2 kernel_size: {len(line)}")
    np.testing.assert_array_equal(weight[1, 3], np.outer(line, line))


SCORES, LABELS = noise(4, 3, 2, 5), np.arange(40).reshape(4, 1, 2, 5) % 4
PICKED = np.take_along_axis(np.log(np.exp(SCORES).sum(1, keepdims=True)) - SCORES, LABELS % 3, 1)[LABELS != 3].sum()
PROBABILITIES, CLASSES = 1 / (1 + np.exp(-noise(4, 30))), np.array([0, 2, 1, 0])
SIGNS = 2 * np.eye(3)[CLASSES] - 1


@pytest.mark.parametrize(
    ("kind", "options", "scores", "labels", "expected"),
    [
        ("SoftmaxWithLoss", "loss_param { ignore_label: 3 }", SCORES, LABELS, PICKED / 30),
        ("SoftmaxWithLoss", "loss_param { ignore_label: 3 normalization: FULL }", SCORES, LABELS, PICKED / 40),
        ("SoftmaxWithLoss", "loss_param { ignore_label: 3 normalize: false }", SCORES, LABELS, PICKED / 4),
        (
            "EuclideanLoss",
            "loss_weight: 3",
            SCORES,
            PROBABILITIES,
            3 * ((SCORES.reshape(4, 30) - PROBABILITIES) ** 2).sum() / 8,
        ),
        (
            "SigmoidCrossEntropyLoss",
            "",
            noise(4, 30),
            PROBABILITIES,
            (np.logaddexp(0, noise(4, 30)) - PROBABILITIES * noise(4, 30)).sum() / 4,
        ),
        ("HingeLoss", "hinge_loss_param { norm: L2 }", X, CLASSES, (np.maximum(0, 1 - SIGNS * X) ** 2).sum() / 4),
        ("MultinomialLogisticLoss", "", PROBABILITIES, CLASSES, -np.log(PROBABILITIES[range(4), CLASSES]).mean()),
    ],
)
def test_losses(kind, options, scores, labels, expected):
    text = database() + layer("Scale", "s", "data") + layer(kind, "loss", "s label", "", options)
    history = md.Solver(load(text, data=[memory(scores, labels)]), md.SGD(0.1), progress=False).solve(max_iter=1)
    assert history.loss[0] == pytest.approx(expected, rel=1e-5)


def solver_file(text):
    Path("net.prototxt").write_text(database() + dense("fc", "data", 2, "bias_term: false") + SQUARE)
    Path("solver.prototxt").write_text(text if "net" in text else f'net: "net.prototxt" {text}')
    return md.read_caffe_solver("solver.prototxt")


def caffe_update(kind, g, a, b, t):
    """A weight's fall and the two histories in Caffe's solvers, at the rate 0.1, momentum 0.9 and delta 0.01."""
    match kind:
        case "SGD":
            return (a := 0.9 * a + 0.1 * g), a, b
        case "Nesterov":
            return 1.9 * (new := 0.9 * a + 0.1 * g) - 0.9 * a, new, b
        case "AdaGrad":
            return 0.1 * g / (np.sqrt(a := a + g * g) + 0.01), a, b
        case "RMSProp":
            return 0.1 * g / (np.sqrt(a := 0.99 * a + 0.01 * g * g) + 0.01), a, b
        case "AdaDelta":
            step = g * np.sqrt((b + 0.01) / ((a := 0.9 * a + 0.1 * g * g) + 0.01))
            return 0.1 * step, a, 0.9 * b + 0.1 * step * step
    a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g * g
    return 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * a / (np.sqrt(b) + 0.01), a, b


@pytest.mark.parametrize("penalty", ["L1", "L2"])
@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_each_solver_type_with_accumulation_clipping_and_decay(kind, penalty):
    plan = solver_file(
        (f'type: "{kind}"' if penalty == "L2" else f"solver_type: {kind.upper()}")
        + f' base_lr: 0.1 lr_policy: "fixed" momentum: {0 if kind in ("AdaGrad", "RMSProp") else 0.9} delta: 0.01'
        + f' weight_decay: 0.2 regularization_type: "{penalty}" iter_size: 2 clip_gradients: 1.5 max_iter: 3'
    )
    net = plan.net(data=[memory(X, TARGET, batch_size=2)], backend="reference")
    w, a, b = net.parameters["fc/weight"], 0, 0
    for t in (1, 2, 3):
        total = (X @ w.T - TARGET).T @ X / 2
        g = total * min(1, 1.5 / np.linalg.norm(total)) / 2 + 0.2 * (w if penalty == "L2" else np.sign(w))
        fall, a, b = caffe_update(kind, g, a, b, t)
        w = w - fall
    plan.solver(net, progress=False).solve(max_iter=plan.max_iter)
    np.testing.assert_allclose(net.parameters["fc/weight"], w, atol=1e-6)


@pytest.mark.parametrize(
    ("policy", "rate"),
    [
        ("step", 2 * 0.5**3),
        ("multistep", 2 * 0.5**2),
        ("exp", 2 * 0.5**10),
        ("inv", 2 / 6**2),
        ("poly", 2 * 0.75**2),
        ("sigmoid", 2 / (1 + np.exp(-0.5 * 7))),
    ],
)
def test_each_policy_at_iteration_ten(policy, rate):
    text = f'lr_policy: "{policy}" base_lr: 2 gamma: 0.5 power: 2 stepsize: 3 stepvalue: [4, 10, 11] max_iter: 40'
    assert solver_file(text).method.lr(10) == pytest.approx(rate)


def test_separate_nets_stages_and_weights_of_a_solver_file():
    metric = layer("EuclideanLoss", "score", "fc label", "score", 'include { stage: "val" }')
    Path("test.prototxt").write_text(database() + dense("fc", "data", 2, "bias_term: false") + metric)
    Path("start.caffemodel").write_bytes(caffemodel({"fc": [noise(2, 3)]}))
    plan = solver_file(
        'train_net: "net.prototxt" test_net: "test.prototxt" test_state { stage: "val" } lr_policy: "fixed" '
        'weights: "start.caffemodel" random_seed: 7 test_interval: 2 snapshot: 4'
    )
    net = plan.net(data=[memory(X, TARGET), memory(X + 1, TARGET, phase="test")], backend="reference")
    assert dict(net.evaluate()) == {"score": pytest.approx((((X + 1) @ noise(2, 3).T - TARGET) ** 2).sum() / 8)}
    solver = plan.solver(net, snapshots="run", progress=False)
    assert plan.own_data() == own_data("test.prototxt") == (["data", "label"], 4)
    assert net.seed == 7
    assert list(solver.solve(max_iter=8).validation_iterations)[-4:] == [2, 4, 6, 8]
    assert sorted(path.name for path in Path("run").glob("iter_*"))[-2:] == ["iter_000004.h5", "iter_000008.h5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('lr_policy: "steps"', "Did you mean 'step'"),
        ('lr_policy: "step" base_lr: 1 gamma: 0.1', "step_size"),
        ('lr_policy: "fixed" type: "LBFGS"', "LBFGS"),
        ('lr_policy: "fixed" rampup_interval: 5', "rampup_interval"),
        ('name: "LeNet"', "from_caffe"),
    ],
)
def test_a_wrong_solver_file_gets_a_message(text, message):
    with pytest.raises(md.ConfigError, match=rf"solver\.prototxt.*{message}"):
        solver_file(text)
