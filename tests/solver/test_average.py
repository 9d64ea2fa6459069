"""The moving average of the weights."""

import numpy as np
import pytest

import minidl as md
from tests.solver.nets import assert_same_bits, classifier, momentum, solver

KEPT = 0.8


def path_of(iterations, **settings):
    """The weights after each iteration of a run with no average."""
    net, path = classifier(), []
    note = md.Every(1, lambda solver: path.append(dict(net.parameters.items())))
    solver(net, callbacks=[note], **settings).solve(iterations)
    return path


def assert_is_average(net, path):
    for name, value in net.parameters.items():
        expected = np.average([each[name] for each in path], 0, KEPT ** np.arange(len(path))[::-1])
        np.testing.assert_allclose(value, expected, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(("backend", "accumulate"), [("cpu", 1), ("reference", 2)])
def test_it_is_validated_saved_and_left_in_the_net(tmp_path, backend, accumulate):
    net, path = classifier(backend), path_of(9, accumulate=accumulate)
    history = solver(net, average=KEPT, accumulate=accumulate, validate_every=4, snapshots=tmp_path).solve(9)
    assert_is_average(net, path)  # batch norm's statistics too
    assert not np.allclose(net.parameters["ip1/weight"], path[-1]["ip1/weight"], 1e-2)
    assert history.validation["loss"][-1] == net.evaluate()["loss"]
    assert_same_bits(md.load(tmp_path, backend), net)


def test_neither_a_pause_nor_a_resume_changes_a_bit(tmp_path):
    whole, paused, resumed, idle = (classifier("cpu") for _ in range(4))
    solver(whole, average=KEPT).solve(11)
    pausing = solver(paused, average=KEPT, validate_every=2)
    pausing.solve(5), pausing.solve(11)
    solver(classifier("cpu"), average=KEPT, snapshots=tmp_path).solve(5)
    resumed.load_weights(tmp_path)
    solver(resumed, average=KEPT, snapshots=tmp_path).solve(11)
    solver(idle, average=KEPT, snapshots=tmp_path).solve(11)
    for net in paused, resumed, idle:
        assert_same_bits(net, whole)


def test_a_killed_run_with_all_else_resumes_exactly(tmp_path):
    def run(**more):
        settings = {"average": KEPT, "accumulate": 2, "freeze": "ip1/bias", "validate_every": "epoch"}
        training = solver(classifier(), callbacks=[md.KeepBest("loss")], **settings, **more)
        return training.solve(epochs=4).validation["loss"].tolist(), training.net

    scores, whole = run(snapshots=tmp_path, snapshot_every=5)
    for name in "iter_000010.h5", "iter_000014.h5":
        (tmp_path / name).unlink()
    again, resumed = run(snapshots=tmp_path)
    assert again == scores
    assert_same_bits(resumed, whole)
    assert_same_bits(md.load(tmp_path, "reference"), whole)


def test_the_best_is_an_average(tmp_path):
    net, path = classifier(), path_of(12)
    history = solver(net, average=KEPT, validate_every=3, snapshots=tmp_path, callbacks=[md.KeepBest("loss")]).solve(12)
    assert_is_average(net, path[: history.validation_iterations[history.validation["loss"].argmin()]])
    assert_same_bits(md.load(tmp_path, "reference"), net)


def test_it_can_begin_and_end_with_a_continuation(tmp_path):
    path = path_of(12)
    solver(classifier(), snapshots=tmp_path / "a").solve(4)
    with pytest.raises(md.SnapshotError, match="average"):
        solver(classifier(), average=KEPT, snapshots=tmp_path / "a").solve(8)
    solver(net := classifier(), average=KEPT, resume_from=tmp_path / "a", snapshots=tmp_path / "b").solve(8)
    assert_is_average(net, path[4:8])
    solver(net := classifier(), resume_from=tmp_path / "b").solve(12)
    assert_same_bits(net, path[-1])


def test_weights_assigned_between_two_calls_replace_it():
    net = classifier()
    training = solver(net, momentum(1e-9), average=KEPT)
    training.solve(5)
    net.parameters["ip1/bias"] = [3, -3]
    training.solve(6)
    np.testing.assert_allclose(net.parameters["ip1/bias"], [3, -3])


def test_an_error_leaves_the_average_up_to_then():
    net = classifier()
    with pytest.raises(ZeroDivisionError):
        solver(net, average=KEPT, callbacks=[md.Every(5, lambda _: 1 / 0)]).solve(9)
    assert_is_average(net, path_of(5))
