"""However `solve` ends, the last whole iteration is saved, and the run goes on as an unbroken one would."""

import h5py
import numpy as np
import pytest

import minidl as md
from tests.solver.nets import assert_same_bits, classifier, regression, saved_iterations, signals, solver


def failing(error, at=7):
    def fail(solver):
        if solver.iteration == at:
            raise error

    return md.Every(1, fail)


@pytest.mark.parametrize("error", [ValueError("mine"), OSError(28, "full"), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_in_a_callback(tmp_path, error):
    with pytest.raises(type(error)) as caught:
        solver(classifier(), snapshots=tmp_path, callbacks=[failing(error)]).solve(max_iter=20)
    assert caught.value is error and "Iteration 7 is saved" in error.__notes__[0]
    assert saved_iterations(tmp_path) == [7]
    assert np.array_equal(solver(classifier(), snapshots=tmp_path).solve(12).loss, solver(classifier()).solve(12).loss)


def test_the_other_callbacks_of_that_iteration_are_not_lost(tmp_path):
    class Fails(md.Callback):
        def on_validation(self, solver, report):
            if solver.iteration == 4:
                raise ValueError

    class Count(md.Callback):
        every = 2

        def on_interval(self, solver):
            solver.memory(self)["calls"] = solver.memory(self).get("calls", 0) + 1

    def training(*first, **settings):
        return solver(regression(), validate_every=4, callbacks=[*first, md.KeepBest("loss"), Count()], **settings)

    with pytest.raises(ValueError):
        training(Fails(), snapshots=tmp_path).solve(max_iter=8)
    assert saved_iterations(tmp_path) == [4]
    resumed, whole = training(snapshots=tmp_path), training()
    resumed.solve(max_iter=4), whole.solve(max_iter=4)
    assert resumed.memory(resumed.callbacks[1])["calls"] == 2
    assert_same_bits(resumed.net, whole.net)


@pytest.mark.parametrize(("accumulate", "last"), [(1, 5), (2, 2), (4, 1)])
def test_a_bad_row_and_then_its_repair(tmp_path, backend, accumulate, last):
    def training(data=None, **settings):
        return solver(classifier(backend, data=data, shuffle=False), accumulate=accumulate, **settings)

    data = signals()
    data[0][33, 0, 3] = np.nan  # in batch 5
    with pytest.raises(md.DataError, match="row 33"):
        training(data, snapshots=tmp_path).solve(max_iter=20)
    assert saved_iterations(tmp_path) == [last]
    repaired, whole = training(snapshots=tmp_path), training()
    assert repaired.iteration == last
    assert np.array_equal(repaired.solve(max_iter=9).loss, whole.solve(max_iter=9).loss)
    assert_same_bits(repaired.net, whole.net)


def test_a_transform_that_fails(tmp_path):
    data = signals()
    data[0][33] = 99

    def transform(batch, rng):
        if (batch["data"] == 99).all((1, 2)).any() and armed:
            raise ZeroDivisionError
        return batch

    armed = False
    training = solver(classifier(data=data, shuffle=False, transform=transform), snapshots=tmp_path)
    training.solve(max_iter=1)
    armed = True
    with pytest.raises((ZeroDivisionError, md.DataError)):
        training.solve(max_iter=20)
    assert saved_iterations(tmp_path) == [1, 5]


def test_a_bad_test_row(tmp_path):
    test = signals(25, seed=1)
    spoil = md.Every(3, lambda solver: test[0].fill(np.nan))
    with pytest.raises(md.DataError):
        solver(classifier(test=test), snapshots=tmp_path, validate_every=5, callbacks=[spoil]).solve(max_iter=20)
    history = solver(classifier(), snapshots=tmp_path, validate_every=5).solve(max_iter=10)
    assert saved_iterations(tmp_path) == [5, 10] and history.validation_iterations.tolist() == [0, 5, 10]


def test_a_test_file_that_is_replaced_during_solve(tmp_path):
    def write(seed):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file["data"], file["label"] = signals(seed=seed)
        (tmp_path / "new.h5").replace(tmp_path / "rows.h5")

    write(0)
    layers = [each for each in classifier().layers if each.phase != "test"]
    net = md.Net(
        [md.HDF5Data(name="test", source=tmp_path / "rows.h5", batch_size=6, phase="test"), *layers], "reference"
    )
    callbacks = [md.Every(3, lambda solver: solver.iteration == 3 and write(1))]
    with pytest.raises(md.DataError, match=r"rows\.h5"):
        solver(net, snapshots=tmp_path / "run", validate_every=5, callbacks=callbacks).solve(max_iter=20)
    assert saved_iterations(tmp_path / "run") == [5]


def test_a_sudden_divergence_is_saved_but_no_soaring_run(tmp_path):
    sudden = md.SGD(md.schedules.Staged({0: 0.05, 30: 1e300}))
    with pytest.raises(md.DivergenceError, match=r"last good snapshot is .*iter_000030"):
        solver(regression(), sudden, snapshots=tmp_path / "sudden").solve(max_iter=50)
    with pytest.raises(md.DivergenceError):
        solver(regression(), md.SGD(3.0), snapshots=tmp_path / "soars").solve(max_iter=2000)
    assert len(solver(regression(), md.SGD(0.01), snapshots=tmp_path / "soars").solve(max_iter=5).loss) == 5


def test_a_replay_after_divergence_keeps_what_a_callback_assigned():
    def training():
        shrink = md.Every(4, lambda solver: solver.net.parameters.update({"ip2/bias": [1, -1]}))
        return solver(regression(), md.SGD(md.schedules.Staged({0: 0.05, 10: 1e300})), callbacks=[shrink])

    diverging, stopped = training(), training()
    with pytest.raises(md.DivergenceError):
        diverging.solve(max_iter=20)
    stopped.solve(max_iter=10)
    assert_same_bits(diverging.net, stopped.net)


def test_the_first_error_is_the_one_raised_if_saving_fails_too(tmp_path):
    class Untidy(md.Callback):
        def on_start(self, solver):
            solver.memory(self)["name"] = "text"

    with pytest.raises(ValueError) as caught:
        solver(regression(), snapshots=tmp_path, callbacks=[Untidy(), failing(ValueError())]).solve(max_iter=20)
    assert "could not be saved" in caught.value.__notes__[0] and "'name'" in caught.value.__notes__[0]
