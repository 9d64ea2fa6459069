import io
import sys

import numpy as np
import pytest

import minidl as md
from minidl.solver import loop
from tests.solver.nets import assert_same_bits, classifier, momentum, saved_iterations, signals, solver


def test_it_learns(backend):
    net = classifier(backend, data=signals(200))
    solver(net, momentum(0.02)).solve(max_iter=150)
    assert net.evaluate(dict(zip(["data", "label"], signals(200, seed=2), strict=True)))["accuracy"] > 0.85


def test_results_do_not_depend_on_where_calls_end(backend, one_step_per_call):
    whole, pieces = solver(classifier(backend)), solver(classifier(backend), validate_every=7)
    expected = whole.solve(max_iter=40).loss
    one_step_per_call()
    early = pieces.solve(max_iter=13)
    assert np.array_equal(pieces.solve(max_iter=40).loss, expected)
    assert len(early.loss) == 13
    assert_same_bits(whole.net, pieces.net)


def test_totals():
    training = solver(classifier())  # 40 rows in batches of 6
    assert (training.iteration, training.epoch) == (0, 0)
    assert len(training.solve(epochs=1).loss) == 7
    assert len(training.solve(epochs=3).loss) == 20
    assert (training.iteration, training.epoch) == (20, 3)
    before = dict(training.net.parameters)
    assert len(training.solve(max_iter=20).loss) == 20
    assert_same_bits(before, training.net)
    with pytest.raises(md.ConfigError, match=r"iteration 20.*solver\.iteration.*solver\.epoch"):
        training.solve(epochs=2)
    assert len(training.solve(max_iter=3e1).loss) == 30


@pytest.mark.parametrize(
    "total", [{}, {"max_iter": 5, "epochs": 1}, {"max_iter": -1}, {"max_iter": 2.5}, {"epochs": "1"}]
)
def test_bad_totals(total):
    with pytest.raises(md.ConfigError):
        solver(classifier()).solve(**total)


def test_a_new_solver_starts_at_zero_from_the_present_weights():
    net, twin = classifier(), classifier()
    solver(net).solve(max_iter=5)
    twin.parameters.update(net.parameters)
    assert np.array_equal(solver(net).solve(max_iter=3).loss, solver(twin).solve(max_iter=3).loss)


def test_weights_set_between_two_solves_are_used():
    training = solver(classifier())
    training.solve(max_iter=3)
    training.net.parameters.update({"ip1/weight": np.zeros((2, 36)), "ip1/bias": np.zeros(2)})
    assert training.solve(max_iter=4).loss[-1] == pytest.approx(np.log(2))


def test_validation_is_first_at_the_interval_and_last():
    net = classifier()
    untrained = net.evaluate()["loss"]
    training = solver(net, validate_every=10)
    history = training.solve(max_iter=25)
    assert history.validation_iterations.tolist() == [0, 10, 20, 25]
    assert history.validation["loss"][[0, -1]].tolist() == [untrained, net.evaluate()["loss"]]
    assert training.solve(max_iter=25).validation_iterations.tolist() == [0, 10, 20, 25]
    assert len(training.solve(max_iter=40).validation["accuracy"]) == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": 0}, "keep=0"),
        ({"validate_every": 0}, "validate_every=0"),
        ({"clip_norm": 0}, "clip_norm=0"),
        ({"snapshots": 3}, "snapshots=3"),
        ({"callbacks": [print]}, "md.Every"),
        ({"method": "sgd"}, "md.SGD"),
        ({"freeze": "conv"}, "Did you mean 'conv1'"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises(md.ConfigError, match=message):
        solver(classifier(), **settings)


def test_an_interval_without_a_folder_gets_a_warning():
    with pytest.warns(UserWarning, match="Nothing is saved"):
        solver(classifier(), snapshot_every=5).solve(max_iter=6)


def test_scores_that_are_not_finite_are_saved_as_finite_numbers():
    history, scores = md.History(), [0.5, np.nan, np.inf, -np.inf]
    for score in scores:
        history.add_validation({"score": score}, on_interval=True)
    assert all(np.isfinite(each).all() for each in history.arrays().values())
    np.testing.assert_array_equal(md.History(history.arrays()).validation["score"], scores)


def test_a_net_that_lacks_a_part():
    data, test, *layers = classifier().layers
    with pytest.raises(md.ConfigError, match="needs test data"):
        solver(md.Net([data, *layers], backend="reference"), validate_every=5)
    with pytest.raises(md.ConfigError, match="no loss"):
        solver(md.Net([data, *layers[:-2]], backend="reference"))
    with pytest.raises(md.ConfigError, match="no training data"):
        solver(md.Net([test, *layers], backend="reference"))


def test_the_newest_snapshots_stay_and_no_other_file_is_touched(tmp_path):
    others = {"iter_7.h5.bak": b"1", "notes.txt": b"2", "iter_final.h5": b"3", "best.h5": b"4"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    training = solver(classifier(), snapshots=tmp_path, snapshot_every=5, keep=2)
    training.solve(max_iter=5)
    (tmp_path / "iter_1.h5").write_bytes(b"5")
    training.net.save(tmp_path / "iter_2.h5")
    training.solve(max_iter=23)
    assert saved_iterations(tmp_path) == [1, 2, 20, 23]
    assert {name: (tmp_path / name).read_bytes() for name in others} == others


def test_snapshots_follow_the_clock_by_default(tmp_path, monkeypatch, one_step_per_call):
    solver(classifier(), snapshots=tmp_path / "short").solve(max_iter=4)
    assert saved_iterations(tmp_path / "short") == [4]
    monkeypatch.setattr(loop, "SNAPSHOT_SECONDS", 0)
    one_step_per_call()
    solver(classifier(), snapshots=tmp_path / "long").solve(max_iter=4)
    assert saved_iterations(tmp_path / "long") == [2, 3, 4]


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda: md.SGD(0.1, momentun=0.9), "momentum"),
        (lambda: md.Adam(learning_rate=0.1), "lr"),
        (lambda: md.schedules.Step(0.1, gamma=0.5, stepsize=3), "step_size"),
        (lambda: md.KeepBest("loss", patients=3), "patience"),
        (lambda: md.CSVLog("log.csv", evry=3), "every"),
        (lambda: solver(classifier(), snapshot="run"), "snapshots"),
        (lambda: solver(classifier()).solve(epoch=3), "epochs"),
    ],
)
def test_a_mistyped_keyword(call, meant):
    with pytest.raises(md.ConfigError, match=f"has no argument .*'{meant}'"):
        call()


def test_weights_stay_in_the_programs_layout_between_solves_and_validations(monkeypatch):
    from minidl.backends.cpu.program import CPUProgram

    training = solver(classifier("cpu"), md.Adam(), validate_every=2)
    training.solve(max_iter=2)
    arrays, write = [], CPUProgram.write
    monkeypatch.setattr(CPUProgram, "read", lambda program, name: pytest.fail(f"{name} was read as an array"))
    monkeypatch.setattr(
        CPUProgram, "write", lambda *given: arrays.append(type(given[2]) is np.ndarray) or write(*given)
    )
    for total in (3, 8):
        training.solve(max_iter=total)
    assert arrays and not any(arrays)


def test_progress_is_plain_lines_outside_a_terminal(capsys):
    md.Solver(classifier(), momentum(), validate_every=10).solve(max_iter=10)
    shown = capsys.readouterr().err
    assert "iteration 10/10  loss" in shown and "rate 0.0469" in shown and "accuracy" in shown
    assert "\x1b" not in shown and "\r" not in shown
    solver(classifier(), validate_every=10).solve(max_iter=10)
    assert capsys.readouterr() == ("", "")


def test_progress_is_a_bar_in_a_terminal_and_names_stay_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    layers = [*classifier().layers, md.Accuracy(name="[/red]\x1b[2J", bottoms=["ip1", "label"])]
    md.Solver(md.Net(layers, backend="reference"), momentum(), validate_every=10).solve(max_iter=10)
    assert sys.stderr is terminal
    assert "\x1b[?25l" in terminal.getvalue() and "10/10" in terminal.getvalue()
    assert "[/red]\\x1b[2J" in terminal.getvalue()
