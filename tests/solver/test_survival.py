"""Signals, kills, full disks and rival runs."""

import errno
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import minidl as md
from minidl.snapshots import file
from minidl.system import ENDING_SIGNALS
from tests.solver.nets import assert_same_bits, classifier, saved_iterations, solver
from tests.solver.processes import finish, start, wait_until

KILLS = int(os.environ.get("MINIDL_TEST_KILLS", 3))

ENDLESS = """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup this one
    started = md.Every(20, lambda solver: open(sys.argv[1] + "/started", "w").close())
    solver(classifier("cpu"), snapshots=sys.argv[1], callbacks=[started]).solve(max_iter=10**9)
"""


@pytest.mark.parametrize("number", [*ENDING_SIGNALS[:2], pytest.param(ENDING_SIGNALS[2], marks=pytest.mark.slow)])
def test_a_signal_leaves_a_snapshot_and_then_the_usual_exit(tmp_path, number):
    process = start(ENDLESS, tmp_path)
    try:
        wait_until((tmp_path / "started").exists, process)
        with pytest.raises(md.SnapshotError, match="another run is training there"):
            solver(classifier("cpu"), snapshots=tmp_path).solve(max_iter=10**6)
    finally:
        process.send_signal(number)
        process.send_signal(number)
    assert "Interrupted" in finish(process, status=-number)[1]
    (iteration,) = saved_iterations(tmp_path)
    resumed, whole = solver(classifier("cpu"), snapshots=tmp_path), solver(classifier("cpu"))
    assert np.array_equal(resumed.solve(iteration + 5).loss, whole.solve(iteration + 5).loss)


def test_the_programs_own_handler_runs_after_the_snapshot_and_is_put_back(tmp_path):
    seen = []

    def own(number, frame):
        seen.append(saved_iterations(tmp_path))

    usual, interrupt = signal.signal(signal.SIGTERM, own), signal.getsignal(signal.SIGINT)
    try:
        terminate = md.Every(7, lambda solver: signal.raise_signal(signal.SIGTERM))
        history = solver(classifier(), snapshots=tmp_path, callbacks=[terminate]).solve(max_iter=10)
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (own, interrupt)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert seen == [[7]]
    assert np.array_equal(history.loss, solver(classifier()).solve(max_iter=10).loss)


def killable(folder):
    keep_best = md.KeepBest("loss")
    return solver(classifier("cpu"), snapshots=folder, snapshot_every=7, validate_every=10, callbacks=[keep_best])


def digests(folder):
    return {path.name: file.digest(file.read(path).stored()) for path in folder.iterdir() if path.name != ".lock"}


def test_killed_runs_end_on_the_bits_of_an_unbroken_one(tmp_path):
    """Nearly all of such a run's time goes to writing and pruning. Set MINIDL_TEST_KILLS for more of them."""
    whole = killable(tmp_path / "whole")
    expected, moments = whole.solve(max_iter=200), random.Random(0)
    script = "from tests.solver.test_survival import killable; killable(sys.argv[1]).solve(max_iter=200)"
    killed = 0
    for run in range(3 * KILLS):
        folder = tmp_path / str(run)
        process = start(script, folder)
        wait_until((folder / "best.h5").exists, process)
        due = moments.randrange(10, 130)  # by the run's own progress, since the machine's load changes
        wait_until(lambda folder=folder, due=due: max(saved_iterations(folder), default=0) >= due, process)
        time.sleep(moments.uniform(0, 0.015))  # to any point in the writing of the next snapshot
        process.kill()
        process.communicate()
        for path in folder.glob("*.h5"):
            md.load(path)
        again = killable(folder)
        killed += again.iteration < 200
        assert_same_bits(again.solve(max_iter=200).arrays(), expected.arrays())
        assert_same_bits(again.net, whole.net)
        assert digests(folder) == digests(tmp_path / "whole")
        if killed == KILLS:
            return
    pytest.fail("too few runs were killed before their end")


def test_a_full_disk_loses_nothing(tmp_path):
    solver(classifier(), snapshots=tmp_path, keep=1).solve(max_iter=5)
    before = (tmp_path / "iter_000005.h5").read_bytes()
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), int(sys.argv[2])))
        training = solver(classifier(), snapshots=sys.argv[1], keep=1)
        try:
            training.solve(max_iter=10)
        except md.SnapshotError as error:
            print(training.iteration, error)
    """
    assert finish(start(script, tmp_path, len(before) // 2))[0].startswith("10 cannot write")
    assert finish(start(script, tmp_path, 0))[0].startswith("5 cannot write")
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"iter_000005.h5"}
    assert (tmp_path / "iter_000005.h5").read_bytes() == before
    assert np.array_equal(solver(classifier(), snapshots=tmp_path).solve(10).loss, solver(classifier()).solve(10).loss)


@pytest.mark.parametrize("folder", ["file", "file/run"])
def test_a_folder_that_cannot_be_written_fails_before_the_first_iteration(tmp_path, folder):
    (tmp_path / "file").touch()
    net = classifier()
    with pytest.raises(md.SnapshotError, match="cannot"):
        solver(net, snapshots=tmp_path / folder).solve(max_iter=5)
    assert_same_bits(net, classifier())


def test_a_second_run_in_the_same_process_is_refused_until_solve_ends(tmp_path):
    refusals = []

    def rival():
        with pytest.raises(md.SnapshotError, match="another run is training there") as refusal:
            solver(classifier(), snapshots=tmp_path).solve(max_iter=9)
        refusals.append(refusal)

    def rivals(solver):
        rival()
        thread = threading.Thread(target=rival)
        thread.start()
        thread.join()

    first = solver(classifier(), snapshots=tmp_path, callbacks=[md.Every(4, rivals)])
    first.solve(max_iter=5)
    assert len(refusals) == 2
    assert len(solver(classifier(), snapshots=tmp_path).solve(max_iter=9).loss) == 9


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_file_system_without_locks_is_named_and_can_be_used(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "no")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    with pytest.raises(md.SnapshotError, match=r"has no locks.*HDF5_USE_FILE_LOCKING"):
        solver(classifier(), snapshots=tmp_path).solve(max_iter=2)
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "FALSE")
    solver(classifier(), snapshots=tmp_path).solve(max_iter=2)
    assert saved_iterations(tmp_path) == [2]
