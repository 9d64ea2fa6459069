import numpy as np
import pytest

import minidl as md
from minidl.graph import Blob
from minidl.graph.primitives import Variable
from minidl.layers.scope import Parameter
from minidl.solver.step import Recipe, TrainingStep
from minidl.wiring import Graph
from tests.solver.nets import Lion, assert_same_bits, classifier, regression, solver, table

NAMES = ["ip1/weight", "ip1/bias", "ip2/weight", "ip2/bias"]
PEERS = [
    (md.SGD(0.1), "SGD", {"lr": 0.1}),
    (md.SGD(0.1, 0.9, 0.01), "SGD", {"lr": 0.1, "momentum": 0.9}),
    (md.Nesterov(0.1, 0.8, 0.01), "SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    (md.Adam(), "Adam", {}),
    (md.Adam(0.02, (0.8, 0.9), 1e-3, weight_decay=0.1), "Adam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3}),
    (md.AdamW(0.05), "AdamW", {"lr": 0.05}),
    (md.Adagrad(weight_decay=0.1), "Adagrad", {}),
    (md.Adadelta(weight_decay=0.1), "Adadelta", {}),
    (md.RMSProp(), "RMSprop", {}),
    (md.RMSProp(0.003, 0.9, momentum=0.5, weight_decay=0.1), "RMSprop", {"lr": 0.003, "alpha": 0.9, "momentum": 0.5}),
]


class Peer:
    """`regression` in PyTorch."""

    def __init__(self, net):
        self.torch = pytest.importorskip("torch")
        self.weights = [self.torch.tensor(net.parameters[name].astype(float), requires_grad=True) for name in NAMES]

    def loss(self, iteration):
        x, y = (self.torch.tensor(each[iteration % 3 * 8 :][:8]).double() for each in table())
        w1, b1, w2, b2 = self.weights
        return (((x @ w1.T + b1).tanh() @ w2.T + b2 - y) ** 2).sum() / 16

    def train(self, optimizer, penalty=lambda: 0, before=lambda: None, after=lambda: None):
        losses = []
        for iteration in range(12):
            optimizer.zero_grad()
            losses.append(self.loss(iteration).item())
            (self.loss(iteration) + penalty()).backward()
            before()
            optimizer.step()
            with self.torch.no_grad():
                after()
        return losses

    def assert_equal(self, net):
        for name, weight in zip(NAMES, self.weights, strict=True):
            np.testing.assert_allclose(net.parameters[name], weight.detach(), atol=2e-5, err_msg=name)


@pytest.mark.parametrize(("method", "name", "arguments"), PEERS)
def test_methods_follow_pytorch(backend, method, name, arguments):
    net = regression(backend)
    peer = Peer(net)
    groups = [
        {"params": peer.weights[0::2], "weight_decay": method.weight_decay},
        {"params": peer.weights[1::2], "weight_decay": 0},
    ]
    losses = peer.train(getattr(peer.torch.optim, name)(groups, **arguments))
    np.testing.assert_allclose(solver(net, method).solve(max_iter=12).loss, losses, rtol=1e-4)
    peer.assert_equal(net)


@pytest.mark.parametrize(("kind", "expected"), [(md.SGD, -0.471), (md.Nesterov, -0.6339)])
def test_the_rate_is_inside_the_velocity_as_in_caffe(kind, expected):
    w = Blob(Variable((), "w"))
    graph = Graph(parameters={"w": Parameter("w", w, (), "learnt", ("w",))}, loss=w * 1)
    step = TrainingStep(Recipe(graph, kind(0.1, momentum=0.9)), {})
    program = md.Reference().compile(step.step, 1)
    program.run(step.tables(md.schedules.Step(0.1, gamma=0.1, step_size=2), 0, 3), 3, 1)
    assert program.read("w") == pytest.approx(expected)


def test_clipping_takes_the_joint_norm_before_decay(backend):
    net = regression(backend)
    peer = Peer(net)
    groups = [{"params": peer.weights[0::2], "weight_decay": 0.1}, {"params": peer.weights[1::2]}]
    norms = []
    peer.train(
        peer.torch.optim.SGD(groups, lr=0.2),
        before=lambda: norms.append(peer.torch.nn.utils.clip_grad_norm_(peer.weights, 0.7)),
    )
    assert min(norms) < 0.7 < max(norms)
    solver(net, md.SGD(0.2, weight_decay=0.1), clip_norm=0.7).solve(max_iter=12)
    peer.assert_equal(net)


def test_multipliers_penalties_and_max_norm(backend):
    first, second = {"weight_lr": 0.5, "weight_decay_mult": 3, "l1": 0.02}, {"l2": 0.05, "max_norm": 0.6}
    net = regression(backend, first=first, second=second)
    peer = Peer(net)
    w1, b1, w2, b2 = peer.weights
    groups = [
        {"params": [w1], "lr": 0.05, "weight_decay": 0.03},
        {"params": [w2], "weight_decay": 0.01},
        {"params": [b1, b2]},
    ]
    peer.train(
        peer.torch.optim.SGD(groups, lr=0.1, momentum=0.9),
        penalty=lambda: (0.02 + 3 * 0.004) * w1.abs().sum() + 0.004 * w2.abs().sum() + 0.025 * (w2**2).sum(),
        after=lambda: w2.renorm_(2, 0, 0.6),
    )
    solver(net, md.SGD(0.1, 0.9, weight_decay=0.01, l1=0.004)).solve(max_iter=12)
    peer.assert_equal(net)


def test_accumulating_equals_a_larger_batch(backend):
    method = md.Adam(md.schedules.Exponential(0.05, gamma=0.9), weight_decay=0.01)
    small = solver(regression(backend, batch_size=4), method, accumulate=3, clip_norm=0.5)
    large = solver(regression("reference", batch_size=12), method, clip_norm=0.5)
    np.testing.assert_allclose(small.solve(epochs=5).loss, large.solve(max_iter=10).loss, rtol=1e-4)
    for name in NAMES:
        np.testing.assert_allclose(small.net.parameters[name], large.net.parameters[name], atol=1e-5)


def test_a_frozen_layer_keeps_its_bits(backend):
    net = classifier(backend)
    before = dict(net.parameters)
    solver(net, md.AdamW(0.01, weight_decay=0.1), freeze=["conv1", "norm"]).solve(max_iter=5)
    changed = [name for name in before if not np.array_equal(before[name], net.parameters[name])]
    assert changed == ["ip1/weight", "ip1/bias"]


@pytest.mark.parametrize("method", [*(each[0] for each in PEERS), Lion(0.01)])
def test_every_method_resumes_exactly(method, tmp_path):
    whole = solver(regression(), method, accumulate=2)
    whole.solve(max_iter=9)
    for total in (4, 9):
        broken = solver(regression(), method, accumulate=2, snapshots=tmp_path)
        broken.solve(max_iter=total)
    assert_same_bits(broken.net, whole.net)


def test_a_users_own_method(backend):
    net = regression(backend)
    before = net.parameters["ip1/weight"]
    training = solver(net, Lion(0.01))
    training.solve(max_iter=1)
    np.testing.assert_allclose(abs(net.parameters["ip1/weight"] - before), 0.01, rtol=1e-4)
    loss = training.solve(max_iter=90).loss
    assert loss[-3:].mean() < loss[:3].mean() / 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: md.SGD(-0.1),
        lambda: md.SGD("0.1"),
        lambda: md.SGD(0.1, momentum=1),
        lambda: md.SGD(0.1, weight_decay=-1),
        lambda: md.Adam(betas=0.9),
        lambda: md.Adam(betas=(0.9, 1)),
        lambda: md.RMSProp(eps=0),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(md.ConfigError):
        make()
