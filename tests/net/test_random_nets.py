import numpy as np
import pytest
from hypothesis import Phase, given, settings

import minidl as md
from tests.backends_under_test import on_each_backend
from tests.net.random_nets import ROWS, random_nets, torch

RATE, DECAY = 0.01, 0.1


def check_one_step_at_a_time(drawn, backend):
    x, y = drawn.data()
    data = md.MemoryData(name="rows", data=[x, y], batch_size=ROWS, shuffle=False)
    net = md.Net([data, *drawn.builder.layers, drawn.loss], backend, drawn.seed)
    random = np.random.default_rng(drawn.seed)
    for name, value in net.parameters.items():  # a bias of 0 would put padding right on the kink of a neuron
        net.parameters[name] = value + random.uniform(0.001, 0.01, value.shape)
    solver = md.Solver(net, md.SGD(RATE, weight_decay=DECAY), progress=False)
    tolerance = 1e-6 if isinstance(backend, md.Reference) else 2e-4

    def compare(found, expected, what):
        expected = expected.detach().numpy()
        np.testing.assert_allclose(found, expected, 0, tolerance * max(1, np.abs(expected).max()), err_msg=what)

    for iteration in (1, 2):
        before = dict(net.parameters)
        theirs = {name: torch.tensor(value, dtype=torch.float64) for name, value in before.items()}
        compare(net.predict(x), drawn.twin(x, y, theirs, training=False)[0], "prediction")
        learnt = {
            name: each.requires_grad_() for name, each in theirs.items() if not name.endswith(("mean", "variance"))
        }
        _, loss, _ = drawn.twin(x, y, theirs, training=True)
        loss.backward()

        compare(solver.solve(max_iter=iteration).loss[-1], loss, "loss")
        for name, value in theirs.items():
            if name in learnt:
                step = value.grad + DECAY * value * name.endswith("weight")
                compare((before[name] - net.parameters[name]) / RATE, step, name)
            else:
                compare(net.parameters[name], value, name)


def check_every_gradient(drawn, backend):
    """Biases stay 0, so that zeros in the input lie on the kinks of neurons and tie in max pooling."""
    x, y = drawn.data(zeros=True)
    data = md.MemoryData(name="rows", data=[x, y], batch_size=ROWS)
    net = md.Net([data, *drawn.builder.layers, drawn.loss], backend, drawn.seed)
    training = bool(drawn.seed % 2)
    theirs = {name: torch.tensor(value, dtype=torch.float64) for name, value in net.parameters.items()}
    learnt = {name: each.requires_grad_() for name, each in theirs.items() if not name.endswith(("mean", "variance"))}
    _, loss, blobs = drawn.twin(x, y, theirs, training)
    wanted = blobs | learnt
    expected = dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values())), strict=True))
    # Asking for one blob leaves the passes free to rewrite the others.
    for names in (list(wanted), [list(blobs)[drawn.seed % len(blobs)], *learnt]):
        for name, found in net.gradients((x, y), names, training).items():
            tolerance = (1e-6 if isinstance(backend, md.Reference) else 2e-4) * max(0.01, expected[name].abs().max())
            np.testing.assert_allclose(found, expected[name], 0, float(tolerance), err_msg=name)


def check_random_nets(rank, backend, count, check_one=check_one_step_at_a_time):
    @settings(max_examples=count, phases=[Phase.generate], database=None)
    @given(random_nets(rank))
    def check(drawn):
        check_one(drawn, backend)

    check()


@on_each_backend
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_nets_give_the_losses_updates_and_predictions_of_pytorch(rank, backend):
    check_random_nets(rank, backend, 15 if isinstance(backend, md.Reference) else 2)


@on_each_backend
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_blob_of_random_nets_has_the_gradient_of_pytorch(rank, backend):
    check_random_nets(rank, backend, 15 if isinstance(backend, md.Reference) else 2, check_every_gradient)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "count"), [(md.Reference(), 40), (md.CPU(), 5)], ids=["reference", "cpu"])
@pytest.mark.parametrize("check_one", [check_one_step_at_a_time, check_every_gradient])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_many_more_random_nets(rank, check_one, backend, count):
    check_random_nets(rank, backend, count, check_one)
