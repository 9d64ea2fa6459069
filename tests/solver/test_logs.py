import csv
import multiprocessing
import os
import signal

import numpy as np
import pytest

import minidl as md
from tests.solver.nets import saved_iterations
from tests.solver.processes import finish, start


def solver(folder, log, *callbacks, lr=0.1, **options):
    x = np.random.default_rng(0).normal(size=(40, 3))
    layers = [
        md.MemoryData(name="train", data=[x, x[:, 0] > 0], batch_size=8),
        md.MemoryData(name="test", data=[-x, x[:, 0] < 0], batch_size=8, phase="test"),
        md.InnerProduct(name="ip", output_dim=2, bottoms="data"),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
        md.Accuracy(name="=hits", bottoms=["ip", "label"]),
    ]
    method = md.SGD(md.schedules.Inv(lr, gamma=1, power=1))
    options |= {"snapshot_every": 10, "validate_every": 6, "progress": False}
    return md.Solver(md.Net(layers, "reference"), method, folder / "run", callbacks=[log, *callbacks], **options)


def read_csv(path):
    with path.open(newline="") as file:
        rows = [(int(row.pop("iteration")), row) for row in csv.DictReader(file)]
    return [(at, name, float(value)) for at, row in rows for name, value in row.items() if value]


def read_events(folder):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader").LegacyEventFileLoader
    events = [event for path in folder.glob("events.*") for event in loader(str(path)).Load()]
    return [(event.step, value.tag, value.simple_value) for event in events for value in event.summary.value]


def aside(folder):
    return sorted([*folder.glob("log.*"), *folder.glob("log/earlier.*")])


@pytest.fixture(params=["csv", "tensorboard"])
def kind(request):
    if request.param == "csv":
        return md.CSVLog, read_csv
    pytest.importorskip("tensorboardX")
    return md.TensorBoard, read_events


def assert_logged(found, history):
    expected = []
    for at in range(4, len(history.loss) + 1, 4):
        expected += [(at, "loss", history.loss[at - 4 : at].mean()), (at, "rate", 0.1 / at)]
    for name, scores in history.validation.items():
        expected += [(at, f"validation/{name}", y) for at, y in zip(history.validation_iterations, scores, strict=True)]
    assert [each[:2] for each in sorted(found)] == [each[:2] for each in sorted(expected)]
    assert [each[2] for each in sorted(found)] == pytest.approx([each[2] for each in sorted(expected)])


def test_the_log_holds_the_history_once_however_often_the_run_stops(tmp_path, kind):
    make, read = kind
    first = solver(tmp_path, make(tmp_path / "log", every=4))
    for total in (8, 12, 12, 15):  # an end on each interval, on both, and on neither
        history = first.solve(total)
        assert_logged(read(tmp_path / "log"), history)
    history = solver(tmp_path, make(tmp_path / "log", every=4)).solve(25)
    assert_logged(read(tmp_path / "log"), history)
    assert not aside(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_a_killed_run_logged_after_its_snapshot_is_replaced(tmp_path, kind):
    make, read = kind
    kill = md.Every(19, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    doomed = solver(tmp_path, make(tmp_path / "log", every=4), kill)
    child = multiprocessing.get_context("fork").Process(target=doomed.solve, args=[30])
    child.start()
    child.join()
    assert max(read(tmp_path / "log"))[0] == 18
    history = solver(tmp_path, make(tmp_path / "log", every=4)).solve(14)
    assert_logged(read(tmp_path / "log"), history)
    assert not aside(tmp_path)


def test_the_new_schedule_is_not_logged_for_iterations_before_it(tmp_path):
    solver(tmp_path, md.CSVLog(tmp_path / "log", every=4)).solve(10)
    solver(tmp_path / "new", md.CSVLog(tmp_path / "log", every=4), lr=6, resume_from=tmp_path / "run").solve(12)
    assert [each for each in read_csv(tmp_path / "log") if each[1] == "rate"] == [(12, "rate", 0.5)]


def test_another_file_is_never_taken_for_the_log(tmp_path):
    (tmp_path / "data.csv").write_text("a,b\n1,2\n")
    with pytest.raises(md.ConfigError, match="not a log"):
        solver(tmp_path, md.CSVLog(tmp_path / "data.csv"))


def test_the_logs_of_earlier_runs_are_kept_beside_it(tmp_path, kind):
    make, read = kind
    log, logged = make(tmp_path / "log", every=4), []
    runs = [solver(tmp_path / name, log, lr=lr) for name, lr in [("a", 0.1), ("b", 0.2), ("c", 0.3)]]
    branch = solver(tmp_path / "branch", log, resume_from=tmp_path / "a/run/iter_000010.h5")
    for training, total in [*zip(runs, [20, 20, 9], strict=True), (runs[0], 24), (branch, 12)]:
        history = training.solve(total)
        logged.append(read(tmp_path / "log"))
    assert_logged(logged[-1], history)
    assert [read(path) for path in aside(tmp_path)] == logged[:-1]


def test_a_run_at_the_same_time_keeps_its_own_log(tmp_path):
    rival = solver(tmp_path / "rival", md.CSVLog(tmp_path / "log", every=4), lr=5)
    meanwhile = md.Every(9, lambda _: rival.solve(6))
    history = solver(tmp_path, md.CSVLog(tmp_path / "log", every=4), meanwhile).solve(16)
    assert_logged(read_csv(tmp_path / "log.1"), history)
    assert max(read_csv(tmp_path / "log"))[0] == 6


def test_a_loop_of_solves_writes_each_row_a_few_times_at_most(tmp_path, kind):
    make, read = kind
    training, rows = solver(tmp_path, log := make(tmp_path / "log", every=4)), []
    all_rows = log._rows
    log._rows = lambda *arguments: [rows.append(row) or row for row in all_rows(*arguments)]
    for total in range(4, 121, 4):
        history = training.solve(total)
    assert_logged(read(tmp_path / "log"), history)
    assert len(rows) < 6 * len({at for at, _ in rows})


def test_a_full_disk_under_a_log(tmp_path, kind):
    make, read = kind
    script = """
        import resource
        from pathlib import Path
        from tests.solver.test_logs import solver
        folder, limit = Path(sys.argv[1]), resource.RLIMIT_FSIZE
        usual = resource.getrlimit(limit)
        size = lambda: max(path.stat().st_size for path in [folder / "log", *folder.glob("log/*")] if path.is_file())
        fill = md.Every(7, lambda _: resource.setrlimit(limit, (size() + 5, usual[1])))
        free = md.Every(8, lambda _: resource.setrlimit(limit, usual))
        try:
            solver(folder, getattr(md, sys.argv[2])(folder / "log", every=4), fill, free).solve(9)
        except md.MinidlError as error:
            print(error)
    """
    assert f"cannot write {tmp_path / 'log'}" in finish(start(script, tmp_path, make.__name__))[0]
    assert saved_iterations(tmp_path / "run") == [8]
    history = solver(tmp_path, make(tmp_path / "log", every=4)).solve(12)
    assert_logged(read(tmp_path / "log"), history)
