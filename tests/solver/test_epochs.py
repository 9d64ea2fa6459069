"""Epochs as a unit. `classifier` has 40 rows in batches of 6, so epochs end in iterations 7, 14, 20 and 27."""

import numpy as np
import pytest

import minidl as md
from minidl.solver import schedules as s
from tests.solver.nets import Lion, assert_same_bits, classifier, saved_iterations, solver


def test_intervals_follow_the_epochs(tmp_path):
    seen = []
    note = md.Every("epoch", lambda solver: seen.append(solver.epoch))
    training = solver(
        classifier(), validate_every="epoch", snapshot_every="2 epochs", snapshots=tmp_path, callbacks=[note]
    )
    assert training.solve(30).validation_iterations.tolist() == [0, 7, 14, 20, 27, 30]
    assert seen == [1, 2, 3, 4] and saved_iterations(tmp_path) == [14, 27, 30]


@pytest.mark.parametrize(
    ("in_epochs", "in_iterations"),
    [
        (s.Cosine(1, epochs=3), s.Cosine(1, 20)),
        (s.WarmUp(s.Polynomial(1, final=0.1, epochs=4), epochs=0.3), s.WarmUp(s.Polynomial(1, 27, 0.1), 2)),
        (s.Step(1, 0.5, epochs=1), s.MultiStep(1, 0.5, [7, 14, 20, 27])),
        (s.MultiStep(1, 0.5, epochs=[3, 1.5]), s.MultiStep(1, 0.5, [10, 20])),
        (s.Staged(epochs={0: 1, 2: s.Cosine(1, epochs=1)}), s.Staged({0: 1, 14: s.Cosine(1, 7)})),
    ],
)
def test_a_schedule_in_epochs(in_epochs, in_iterations):
    found = solver(classifier(), md.SGD(in_epochs)).schedule
    assert np.array_equal(found(np.arange(30)), in_iterations(np.arange(30))) and found.end == in_iterations.end


def test_such_a_schedule_resumes_and_ends(tmp_path):
    method = Lion(s.Cosine(0.01, epochs=2))
    solver(whole := classifier(), method).solve(epochs=2)
    solver(classifier(), method, snapshots=tmp_path).solve(epochs=1)
    (resumed := solver(classifier(), method, snapshots=tmp_path)).solve(epochs=2)
    assert_same_bits(resumed.net, whole)
    with pytest.raises(md.ConfigError, match=r"stays at 0 from iteration 14.*Use epochs=2,"):
        resumed.solve(epochs=3)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: s.Cosine(1), "either iterations or epochs"),
        (lambda: s.Step(1, 0.5, 3, epochs=1), "either step_size or epochs"),
        (lambda: s.Cosine(1, epochs=0), "above 0"),
        (lambda: s.Cosine(1, epochs=2)(5), "solver.schedule"),
        (lambda: solver(classifier(), validate_every="0 epochs"), '"5 epochs"'),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(md.ConfigError, match=words):
        mistake()
