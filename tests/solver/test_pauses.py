"""A large net's weights stay in the training program through validations, and from one `solve` to the next."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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


@pytest.mark.parametrize("average", [None, 0.5])
def test_nothing_is_copied_and_the_results_are_the_same(large, monkeypatch, average):
    def trained(copies):
        each = solver("cpu", validate_every=1, average=average)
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


@pytest.mark.parametrize(
    "options", [{}, {"validate_every": 1}, {"average": 0.5}, {"average": 0.5, "validate_every": 1}]
)
@pytest.mark.parametrize("use", ["predict", "evaluate", "save", "export", "solve"])
def test_weights_that_are_not_finite_reach_nobody(large, tmp_path, options, use):
    sound = solver("reference", **options)
    sound.solve(1)
    expected = sound.solve(3)
    large()
    each = solver("reference", Overflow(), **options)
    each.solve(1)
    arguments = {"predict": [X], "evaluate": [], "solve": [5]}.get(use, [tmp_path / "model.npz"])
    with pytest.raises(md.DivergenceError):
        each.solve(4)
        getattr(each if hasattr(each, use) else each.net, use)(*arguments)
    assert np.array_equal(each.net.predict(X), sound.net.predict(X)) and not list(tmp_path.iterdir())
    assert np.array_equal(each.history.validation_iterations, expected.validation_iterations)


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_nor_a_callback_that_catches_errors_nor_another_thread(in_a_thread):
    def read(solver):
        with suppress(md.DivergenceError):
            seen.append(solver.net.parameters["ip/weight"])

    with ThreadPoolExecutor(1) as pool, pytest.raises(md.DivergenceError):
        seen, callback = [], md.Every(1, (lambda solver: pool.submit(read, solver).result()) if in_a_thread else read)
        solver("reference", Overflow(), callbacks=[callback]).solve(6)
    assert len(seen) == 3 + in_a_thread and np.isfinite(seen).all()


def test_setting_the_best_aside_copies_neither_it_nor_the_methods_state(large, monkeypatch):
    large(), monkeypatch.setattr("minidl.solver.trainer.CHECK_SECONDS", 1e9)
    each = solver("reference", validate_every=1, callbacks=[md.KeepBest("loss")])
    each.solve(1)
    checked = each._state.method
    each.solve(2), each.solve(3)
    assert each._state.method is checked
    assert each.net.parameters["ip/weight"] is each.callbacks[0].weights_to_leave(each)["ip/weight"]
