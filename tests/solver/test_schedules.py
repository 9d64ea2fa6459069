import numpy as np
import pytest

import minidl as md
from minidl.solver import schedules as s
from tests.solver.nets import assert_same_bits, regression, solver


def test_known_answer():
    assert s.Inv(0.01, gamma=1e-4, power=0.75)(100) == pytest.approx(0.00992565, abs=5e-9)


@pytest.mark.parametrize(
    ("schedule", "peer", "arguments"),
    [
        (s.Step(0.1, gamma=0.5, step_size=7), "StepLR", {"step_size": 7, "gamma": 0.5}),
        (s.MultiStep(0.1, gamma=0.3, steps=[11, 4]), "MultiStepLR", {"milestones": [4, 11], "gamma": 0.3}),
        (s.Exponential(0.1, gamma=0.9), "ExponentialLR", {"gamma": 0.9}),
        (s.Polynomial(0.1, iterations=20, power=2), "PolynomialLR", {"total_iters": 20, "power": 2}),
        (s.Cosine(0.1, iterations=30, final=0.01), "CosineAnnealingLR", {"T_max": 30, "eta_min": 0.01}),
        (s.WarmUp(0.1, iterations=5), "LinearLR", {"start_factor": 0.2, "total_iters": 4}),
    ],
)
def test_rates_are_pytorchs(schedule, peer, arguments):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs, expected = getattr(torch.optim.lr_scheduler, peer)(optimizer, **arguments), []
    for _ in range(30):
        expected.append(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    np.testing.assert_allclose(schedule(np.arange(30)), expected, atol=1e-12)


def test_stages_count_from_their_own_start():
    schedule = s.Staged({2: s.Exponential(1, gamma=0.5), 0: 3, 5: s.Polynomial(2, iterations=2)})
    assert schedule(np.arange(9)).tolist() == [3, 3, 1, 0.5, 0.25, 2, 1, 0, 0]
    assert schedule.end == 7


@pytest.mark.parametrize("schedule", [s.Inv(0.1, 1e-3, 0.75), s.Cosine(0.1, 999), s.Exponential(0.1, 0.999)])
def test_a_rate_does_not_depend_on_the_table_that_it_is_in(schedule):
    for size in (1, 3, 17):
        pieces = [schedule(np.arange(first, first + size)) for first in range(0, 306, size)]
        assert np.array_equal(np.concatenate(pieces), schedule(np.arange(306)))


@pytest.mark.parametrize("lr", [s.Cosine(0.1, 10), s.WarmUp(s.Polynomial(0.1, 10), 3), s.Staged({0: 0.1, 10: 0})])
def test_a_total_past_the_end_of_the_schedule_is_refused(lr):
    training = solver(regression(), md.SGD(lr))
    with pytest.raises(md.ConfigError, match="stays at 0 from iteration 10"):
        training.solve(max_iter=11)
    assert len(training.solve(max_iter=10).loss) == 10


@pytest.mark.parametrize(
    "make",
    [
        lambda: s.Step(0.1, gamma=0.1, step_size=0),
        lambda: s.Inv(-1, 1, 1),
        lambda: s.Cosine(float("nan"), 10),
        lambda: s.MultiStep(0.1, 0.1, 5),
        lambda: s.Staged({5: 0.1}),
        lambda: s.Plateau(0.1, "loss", gamma=2),
        lambda: s.WarmUp(lambda t: 0.1, 5),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(md.ConfigError):
        make()


def test_plateau_cuts_the_rate_as_pytorch_does_and_resumes(tmp_path):
    torch = pytest.importorskip("torch")
    method = md.RMSProp(s.Plateau(0.2, "loss", gamma=0.5, patience=2))
    whole = solver(regression(), method, validate_every=4)
    history = whole.solve(max_iter=80)

    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.2), []
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0)
    for loss in history.validation["loss"]:
        theirs.step(loss)
        expected.append(theirs.get_last_lr()[0])
    assert len(set(expected)) > 2
    np.testing.assert_allclose(whole.schedule(history.validation_iterations), expected)

    replayed = solver(regression(), md.RMSProp(s.Staged(dict(zip(range(0, 81, 4), expected, strict=True)))))
    replayed.solve(max_iter=80)
    assert_same_bits(replayed.net, whole.net)

    for total in (13, 14, 30, 47, 80):  # most of these end with a validation of their own
        broken = solver(regression(), method, validate_every=4, snapshots=tmp_path)
        broken.solve(max_iter=total)
    assert_same_bits(broken.net, whole.net)


def test_plateau_needs_validations_of_its_metric():
    with pytest.raises(md.ConfigError, match="validate_every"):
        solver(regression(), md.SGD(s.WarmUp(s.Plateau(0.1, "loss"), 5)))
    with pytest.raises(md.ConfigError, match="Did you mean 'loss'"):
        solver(regression(), md.SGD(s.Plateau(0.1, "los")), validate_every=5)
