"""Layers written as a user would, with `forward` alone."""

from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.testing import check_layer
from tests.backends_under_test import on_each_backend
from tests.net.small import net, noise, rows


@dataclass(frozen=True, kw_only=True)
class PlainBatchNorm(md.Layer):
    def forward(self, scope, x):
        shape, axes = (1, x.shape[1], 1), (0, 2)
        kept_mean, kept_variance = scope.state("mean", shape), scope.state("variance", shape, 1)
        mean, variance = kept_mean, kept_variance
        if scope.training:
            mean, count = ops.mean(x, axes, keepdims=True), ops.count(x, axes)
            variance = ops.mean((x - mean) ** 2, axes, keepdims=True)
            scope.update(kept_mean, 0.9 * kept_mean + 0.1 * mean)
            scope.update(kept_variance, 0.9 * kept_variance + 0.1 * variance * count / (count - 1))
        return (x - mean) / ops.sqrt(variance + 1e-5) * scope.parameter("scale", shape, 1) + scope.parameter(
            "bias", shape
        )


@dataclass(frozen=True, kw_only=True)
class Residual(md.Layer):
    def forward(self, scope, x, change):
        return ops.relu(x + change)


@dataclass(frozen=True, kw_only=True)
class SharedMixer(md.Layer):
    def forward(self, scope, x):
        weight = scope.parameter("weight", (x.shape[1], x.shape[1], 1), md.initializers.Xavier(), key="mixer")
        return ops.sum(ops.rearrange(x, [0, None, 1, 2]) * weight, 2)


@dataclass(frozen=True)
class Softsign(md.Neuron):
    reach: float = 1.0

    def forward(self, scope, x):
        return x / (self.reach + abs(x))


@dataclass(frozen=True, kw_only=True)
class QuarticLoss(md.Loss):
    def forward(self, scope, prediction, target):
        return (prediction - target) ** 4


X, Y = noise(6, 3, 5), noise(6, 3, 5, seed=1)
LAYERS = [
    rows(X, Y, batch_size=6),
    SharedMixer(name="first"),
    PlainBatchNorm(name="norm"),
    md.Activation(name="soft", neuron=Softsign(2)),
    SharedMixer(name="second"),
    Residual(name="sum", bottoms=["first", "second"]),
    QuarticLoss(name="loss", bottoms=["sum", "label"]),
]


@on_each_backend
def test_batch_norm_a_residual_sum_and_a_shared_weight_train_as_in_pytorch(backend):
    torch = pytest.importorskip("torch")
    built, norm = net(*LAYERS, backend=backend), torch.nn.BatchNorm1d(3).double()
    weight = torch.tensor(built.parameters["mixer/weight"][..., 0], dtype=torch.float64, requires_grad=True)

    def twin():
        first = weight @ torch.tensor(X).double()
        normal = norm(first)
        return (first + weight @ (normal / (2 + normal.abs()))).relu()

    method, losses = torch.optim.SGD([weight, *norm.parameters()], lr=0.01, momentum=0.9), []
    for _ in range(10):
        method.zero_grad()
        (loss := ((twin() - torch.tensor(Y)) ** 4).mean()).backward()
        method.step()
        losses.append(loss.item())
    history = md.Solver(built, md.SGD(0.01, momentum=0.9), progress=False).solve(max_iter=10)
    np.testing.assert_allclose(history.loss, losses, rtol=1e-4)
    norm.eval()
    np.testing.assert_allclose(built.predict(X), twin().detach(), atol=1e-4)


def test_they_save_and_load(tmp_path):
    built = net(*LAYERS)
    built.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(md.load(tmp_path / "model.h5", "reference").predict(X), built.predict(X))


def test_check_layer_passes_right_layers():
    check_layer(PlainBatchNorm(name="norm"), (4, 3, 5), backends=[])
    check_layer(QuarticLoss(name="loss"), (4, 3), (4, 3), backends=[])
    check_layer(md.SoftmaxLoss(name="loss"), (4, 3), np.array([0, 2, 1, 1]), backends=[])
    check_layer(md.Accuracy(name="accuracy"), (4, 3), np.array([0, 2, 1, 1]), backends=["reference"])


def test_check_layer_finds_a_wrong_gradient():
    @dataclass(frozen=True, kw_only=True)
    class Wrong(md.Layer):
        def forward(self, scope, x):
            return ops.with_gradient(x * x, [x], lambda g: [g * x * 2.01])

    with pytest.raises(AssertionError, match=r"Wrong 'w', in training: the gradient of input0 .* finite differences"):
        check_layer(Wrong(name="w"), (4, 3), backends=[])


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_check_layer_finds_a_wrong_backend(fault):
    class Faulty(md.Reference):
        def compile(self, step, rows):
            return super().compile(step.rewritten(lambda blob: blob * fault if blob.has_rows else blob), rows)

    with pytest.raises(AssertionError, match="on the reference backend"):
        check_layer(Residual(name="sum"), (4, 3), (4, 3), backends=[Faulty()])


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda self, scope, x: np.zeros(3), md.ConfigError, "must return blobs"),
        (lambda self, scope, x: ops.sum(x), md.ShapeError, "rows first"),
        (lambda self, scope, x: x if x > 0 else -x, md.ConfigError, "ops.where"),
        (lambda self, scope, x: x * scope.parameter("w", x.shape), md.ShapeError, "leave out the rows"),
    ],
)
def test_mistakes_in_forward_name_the_layer(forward, error, message):
    with pytest.raises(error, match=f"Mine 'mine'.*{message}"):
        net(rows(X), type("Mine", (md.Layer,), {"forward": forward})(name="mine"))
