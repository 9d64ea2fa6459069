"""A large net's weights stay in the training program through validations, and from one `solve` to the next."""

import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows

X, Y = noise(24, 5), np.arange(24) % 3


@pytest.fixture
def large(monkeypatch):
    return lambda: monkeypatch.setattr("minidl.solver.trainer.FEW_VALUES", 0)


def solver(backend, lr=0.1, **options):
    data = [rows(X[:16], Y[:16]), rows(X[16:], Y[16:], name="test", phase="test")]
    built = net(*data, md.InnerProduct(output_dim=7), md.BatchNorm(neuron="relu"), *head(), backend=backend)
    return md.Solver(built, md.SGD(lr, momentum=0.9), progress=False, **options)


def test_nothing_is_copied_and_the_results_are_the_same(large, monkeypatch):
    def trained(copies):
        each = solver("cpu", validate_every=1)
        each.solve(1)
        program = type(each._trainer._bound.program)
        with monkeypatch.context() as patch:
            patch.setattr(
                program, "copy", lambda self, name, copy=program.copy: copies.append(name) or copy(self, name)
            )
            for total in (2, 3, 4):
                each.solve(total)
        each.net.parameters["ip/bias"] = [1, 2, 3]
        return each.evaluate()["loss"], each.solve(6).validation["loss"].tolist(), each.net.predict(X).tolist()

    monkeypatch.setattr("minidl.solver.trainer.CHECK_SECONDS", 1e9)
    expected = trained(copies := [])
    assert copies
    large()
    assert trained(copies := []) == expected and not copies


class Overflow(md.schedules.Schedule):
    """Iteration 3 makes the weights infinite, from a finite loss."""

    def __call__(self, iteration):
        return np.where(np.asarray(iteration) == 3, 1e42, 0.1)


@pytest.mark.parametrize("validate_every", [None, 1])
def test_weights_that_are_not_finite_reach_nobody(large, validate_every):
    sound = solver("reference", validate_every=validate_every)
    sound.solve(1)
    expected = sound.solve(3)
    large()
    each = solver("reference", Overflow(), validate_every=validate_every)
    each.solve(1)
    with pytest.raises(md.DivergenceError):
        each.solve(4)
        each.net.predict(X)
    assert np.array_equal(each.net.predict(X), sound.net.predict(X))
    assert np.array_equal(each.history.validation_iterations, expected.validation_iterations)
