import numpy as np
import pytest

import minidl as md
from tests.solver.nets import (
    assert_same_bits,
    classifier,
    listing,
    regression,
    saved_iterations,
    signals,
    solver,
    table,
)

NOISY = md.RMSProp(0.1)


def keeping_best(patience=None, **settings):
    return solver(regression(), NOISY, validate_every=4, callbacks=[md.KeepBest("loss", patience)], **settings)


def test_the_best_weights_are_left_and_the_last_go_on(tmp_path):
    training, plain = keeping_best(snapshots=tmp_path, keep=1, snapshot_every=4), solver(regression(), NOISY)
    losses = training.solve(max_iter=56).validation["loss"]
    plain.solve(max_iter=56)
    assert training.net.evaluate()["loss"] == losses.min() < losses[-1]
    assert_same_bits(md.load(tmp_path, backend="reference"), training.net)
    assert_same_bits(md.load(tmp_path / "iter_000056.h5", backend="reference"), plain.net)
    assert np.array_equal(training.solve(max_iter=70).loss, plain.solve(max_iter=70).loss)


def test_more_is_better_for_accuracy_and_no_folder_is_needed(backend):
    net = classifier(backend)
    history = solver(net, validate_every=2, callbacks=[md.KeepBest("accuracy")]).solve(max_iter=30)
    assert net.evaluate()["accuracy"] == history.validation["accuracy"].max() > history.validation["accuracy"].min()


def test_early_stopping_resumes_exactly_and_stays_stopped(tmp_path, capsys):
    whole = keeping_best(patience=3)
    history = whole.solve(max_iter=500)
    assert whole.iteration == history.validation_iterations[history.validation["loss"].argmin()] + 12 < 500
    assert "has not improved in 3 validations" in capsys.readouterr().err
    for total in (4, whole.iteration - 8, whole.iteration - 4, 500):
        broken = keeping_best(patience=3, snapshots=tmp_path)
        broken.solve(max_iter=total)
    assert broken.iteration == whole.iteration
    assert_same_bits(broken.net, whole.net)

    before = listing(tmp_path)
    for again in (broken, keeping_best(patience=3, snapshots=tmp_path)):
        assert len(again.solve(max_iter=1000).loss) == whole.iteration
        assert_same_bits(again.net, whole.net)
    assert all(listing(tmp_path)[name] == before[name] for name in before if name.endswith(".h5"))

    slower = solver(regression(), md.SGD(0.01), validate_every=4, callbacks=whole.callbacks, resume_from=tmp_path)
    assert len(slower.solve(max_iter=1000).loss) > whole.iteration


def test_pauses_between_validations_use_no_patience():
    whole, paused = keeping_best(patience=3), keeping_best(patience=3)
    whole.solve(max_iter=500)
    while not paused.stopped:
        paused.solve(max_iter=paused.iteration + 1)
    assert paused.iteration == whole.iteration


def test_asking_a_finished_run_for_its_iteration_leaves_the_best_weights(tmp_path):
    first, again = keeping_best(snapshots=tmp_path), keeping_best(snapshots=tmp_path)
    first.solve(max_iter=56)
    assert again.iteration == 56
    assert_same_bits(again.net, first.net)


def test_the_best_weights_count_as_the_folders_own(tmp_path):
    keeping_best(snapshots=tmp_path).solve(max_iter=56)
    again = keeping_best(snapshots=tmp_path)
    again.net.load_weights(tmp_path)
    assert np.array_equal(again.solve(max_iter=64).loss, keeping_best().solve(max_iter=64).loss)


def test_an_old_score_does_not_count_on_new_test_data(tmp_path):
    def run(test, total):
        net = classifier(test=test)
        history = solver(net, validate_every=5, callbacks=[md.KeepBest("accuracy")], snapshots=tmp_path).solve(total)
        return net.evaluate()["accuracy"], history.validation["accuracy"]

    data, label = signals(25, seed=1)
    run([data, label], 30)
    rescored, _ = run([data, 1 - label], 30)
    best, scores = run([data, 1 - label], 90)
    assert best == scores[7:].max() > rescored


def test_another_runs_best_is_not_replaced(tmp_path):
    classifier().save(tmp_path / "best.h5")
    with pytest.raises(md.SnapshotError, match=r"best\.h5 comes from another experiment"):
        keeping_best(snapshots=tmp_path).solve(max_iter=4)


def test_a_run_that_died_before_its_first_snapshot_starts_again(tmp_path):
    keeping_best(snapshots=tmp_path).solve(max_iter=8)
    (tmp_path / "iter_000008.h5").unlink()
    assert len(keeping_best(snapshots=tmp_path).solve(max_iter=8).loss) == 8


def test_keep_best_checks_its_metric():
    with pytest.raises(md.ConfigError, match="validate_every"):
        solver(classifier(), callbacks=[md.KeepBest("accuracy")])
    with pytest.raises(md.ConfigError, match="Did you mean 'accuracy'"):
        solver(classifier(), validate_every=5, callbacks=[md.KeepBest("acuracy")])


def test_a_callback_sees_the_present_and_its_memory_resumes(tmp_path):
    class Sum(md.Callback):
        every = 3

        def on_interval(self, solver):
            memory = solver.memory(self)
            memory["sum"] = memory.get("sum", 0) + solver.net.parameters["ip1/bias"]

    stepwise = solver(regression())
    expected = sum(stepwise.solve(total) and stepwise.net.parameters["ip1/bias"] for total in (3, 6, 9))
    for total in (4, 6, 10):
        training = solver(regression(), callbacks=[callback := Sum()], snapshots=tmp_path)
        training.solve(max_iter=total)
    assert np.array_equal(training.memory(callback)["sum"], expected)


def test_a_callback_can_stop(tmp_path):
    training = solver(regression(), callbacks=md.Every(7, md.Solver.stop), snapshots=tmp_path, validate_every=5)
    assert training.solve(max_iter=100).validation_iterations.tolist() == [0, 5, 7]
    assert saved_iterations(tmp_path) == [7]


@pytest.mark.parametrize("validate_every", [None, 4])
def test_best_h5_wins_only_while_keep_best_has_watched_the_whole_run(tmp_path, validate_every):
    def training(*callbacks, validate_every=4):
        return solver(regression(), snapshots=tmp_path, validate_every=validate_every, callbacks=callbacks)

    training(md.KeepBest("loss")).solve(max_iter=1)
    best = (tmp_path / "best.h5").read_bytes()
    (plain := training(validate_every=validate_every)).solve(max_iter=40)
    assert_same_bits(md.load(tmp_path, "reference"), plain.net)
    (tuned := regression()).load_weights(tmp_path)
    assert_same_bits(tuned, plain.net)
    assert (tmp_path / "best.h5").read_bytes() == best

    (again := training(md.KeepBest("loss"))).solve(max_iter=40)  # it finds the weights that it had missed
    assert_same_bits(again.net, plain.net)
    again.solve(max_iter=50)
    assert_same_bits(md.load(tmp_path, "reference"), again.net)


def test_a_best_h5_from_elsewhere_neither_wins_nor_is_replaced(tmp_path):
    (plain := solver(regression(), NOISY, snapshots=tmp_path)).solve(max_iter=4)
    classifier().save(tmp_path / "best.h5")
    assert_same_bits(md.load(tmp_path, "reference"), plain.net)
    with pytest.raises(md.SnapshotError, match="KeepBest would replace it"):
        keeping_best(snapshots=tmp_path).solve(max_iter=8)


def test_keep_best_and_plateau_count_patience_alike():
    """Each gain is below `min_delta`, though any two together are above it."""
    gains = -np.diff(solver(regression(), md.SGD(0.002), validate_every=3).solve(max_iter=9).validation["loss"])
    min_delta = 1.5 * gains.min()
    assert gains.max() < min_delta
    method = md.SGD(md.schedules.Plateau(0.002, "loss", gamma=0.5, patience=3, min_delta=min_delta))
    training = solver(regression(), method, validate_every=3, callbacks=[md.KeepBest("loss", 3, min_delta)])
    assert len(training.solve(max_iter=30).loss) == 9
    assert training.schedule([8, 9]).tolist() == [0.002, 0.001]


@pytest.mark.parametrize(
    "watching", [{"callbacks": [md.KeepBest("matrix")]}, {"method": md.SGD(md.schedules.Plateau(0.1, "matrix"))}]
)
def test_a_matrix_has_no_best(watching):
    net = md.Net([*classifier().layers, md.Confusion(name="matrix", bottoms=["ip1", "label"])], "reference")
    with pytest.raises(md.ConfigError, match="'matrix'"):
        solver(net, validate_every=2, **watching).solve(max_iter=4)


def test_the_best_by_another_metric_stays_until_it_is_beaten(tmp_path):
    def training(metric):
        net = md.Net([*regression().layers, md.RMSE(name="rmse", bottoms=["ip2", "label"])], "reference")
        return solver(net, NOISY, snapshots=tmp_path, validate_every=4, callbacks=[md.KeepBest(metric)])

    scores = training("loss").solve(max_iter=20).validation["rmse"]
    assert training("rmse").solve(max_iter=24).validation["rmse"][-2:].min() > scores.min()
    assert md.load(tmp_path, "reference").evaluate(table(10, seed=1))["rmse"] == scores.min()
