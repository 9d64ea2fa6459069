"""Real MPI jobs on this machine, over the loopback."""

import pickle
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import minidl as md
from minidl.solver.ranks import Ranks
from tests.solver.nets import assert_same_bits, classifier, regression, saved_iterations, sequence_net, solver
from tests.solver.processes import ROOT, finish, start

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and the mpiexec of the mpich wheel"
)
PRELUDE = """
        import pickle
        from mpi4py import MPI
        from tests.solver.test_ranks import weighted
        world, folder = MPI.COMM_WORLD, sys.argv[1]
        def report(value):
            with open(f"{folder}/rank{world.rank}", "wb") as file:
                pickle.dump(value, file)
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def job(ranks, script, folder, *arguments):
    launcher = [MPIEXEC, "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1", "-n", str(ranks)]
    return start(PRELUDE + script, folder, *arguments, launcher=launcher, OMP_NUM_THREADS="")


def reports(folder, ranks):
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(ranks)]


def weighted(backend, **settings):
    """Batches of 7, class weights, dropout, batch norm, clipping, accumulation, and 25 test rows."""
    *layers, _, accuracy = classifier(batch_size=7).layers
    layers += [
        md.SoftmaxLoss(name="loss", bottoms=["ip1", "label"], class_weights=[1, 4]),
        md.AUC(name="auc", bottoms=["ip1", "label"]),
        accuracy,
    ]
    settings |= {"clip_norm": 1, "accumulate": 2, "validate_every": 5, "callbacks": [md.KeepBest("auc")]}
    return solver(md.Net(layers, backend=backend), **settings)


@needs_mpi
@pytest.mark.parametrize(("ranks", "backend"), [(3, "cpu"), slow(2, "cpu"), slow(3, "reference")])
def test_ranks_give_the_result_of_one_process_and_resume(tmp_path, ranks, backend):
    script = """
        whole = weighted(sys.argv[2], communicator=world, progress=True)
        if world.rank:
            whole.net.parameters["ip1/bias"] = [1, 2]  # rank 0's count
        history = whole.solve(max_iter=20)
        for total in (10, 20):
            broken = weighted(sys.argv[2], communicator=world, snapshots=folder + "/run")
            assert broken.iteration == total - 10
            resumed = broken.solve(max_iter=total)
        assert_same_bits(resumed.arrays(), history.arrays())
        assert_same_bits(broken.net, whole.net)
        report((history.arrays(), dict(whole.net.parameters), whole.evaluate().confusion))
    """
    printed = finish(job(ranks, script, tmp_path, backend))[1]
    assert printed.count("iteration 20/20") == printed.count("Resuming") == 1

    alone = weighted("reference")
    expected, (first, *others) = alone.solve(max_iter=20).arrays(), reports(tmp_path, ranks)
    for found, wanted in [(first[0], expected), (first[1], alone.net.parameters)]:
        for name in wanted:
            np.testing.assert_allclose(found[name], wanted[name], rtol=1e-4, atol=1e-5, err_msg=name)
    assert np.array_equal(first[2], alone.net.evaluate().confusion)
    for other in others:
        assert_same_bits(other[0], first[0])
        assert_same_bits(other[1], first[1])

    assert saved_iterations(tmp_path / "run") == [10, 20]
    on_one = weighted("reference", snapshots=tmp_path / "run").solve(max_iter=25)
    np.testing.assert_allclose(on_one.loss, alone.solve(max_iter=25).loss, rtol=1e-4)


@needs_mpi
def test_ranks_split_rows_of_different_sizes(tmp_path):
    script = """
        training = solver(sequence_net(), communicator=world, validate_every=2)
        report(training.solve(max_iter=4).arrays())
    """
    finish(job(2, script, tmp_path))
    for name, wanted in solver(sequence_net(), validate_every=2).solve(max_iter=4).arrays().items():
        np.testing.assert_allclose(reports(tmp_path, 2)[1][name], wanted, rtol=1e-6, err_msg=name)


def on_patches(test_rows, **settings):
    random = np.random.default_rng(0)
    x = [random.normal(size=(1, 9 + row, 14 - row)) for row in range(8)]
    y, on = [each[0] > 0 for each in x], {"bottoms": ["scores", "label"]}
    layers = [
        md.MemoryData(data=[x[3:], y[3:]], patch=(6, 6), batch_size=4),
        md.MemoryData(name="test", data=[x[:test_rows], y[:test_rows]], batch_size=1, phase="test"),
        md.Convolution(name="scores", n_filter=2, kernel=(3, 3), pad=1),
        *(kind(**on) for kind in (md.SoftmaxLoss, md.DiceLoss, md.Dice, md.AUC)),
    ]
    return solver(md.Net(layers, "reference"), validate_every=2, average=0.5, **settings).solve(max_iter=4).arrays()


@needs_mpi
def test_ranks_validate_in_tiles_even_with_fewer_rows_than_ranks(tmp_path):
    script = """
        from tests.solver.test_ranks import on_patches
        report([on_patches(rows, communicator=world) for rows in (1, 3)])
    """
    finish(job(2, script, tmp_path))
    for found, rows in zip(reports(tmp_path, 2)[1], (1, 3), strict=True):
        for name, wanted in on_patches(rows).items():
            np.testing.assert_allclose(found[name], wanted, rtol=1e-6, err_msg=name)


@needs_mpi
def test_every_rank_raises_what_one_rank_meets(tmp_path):
    script = """
        def attempt(net, method=None, total=50, **settings):
            try:
                training = solver(net, method, communicator=world, **settings)
                return f"ended at {len(training.solve(total).loss)}"
            except Exception as error:
                return f"{type(error).__name__} {getattr(error, 'iteration', '')}: {error}"

        def on_last_rank(action):
            return [md.Every(4, lambda solver: solver.rank == 2 and action(solver))]

        data = signals()
        data[0][35, 0, 0] = np.nan
        open(folder + "/file", "w").close()
        report([
            attempt(classifier(data=data, shuffle=False), accumulate=2, snapshots=folder + "/row"),
            attempt(regression(), md.SGD(3.0), 2000),
            attempt(classifier(), callbacks=on_last_rank(lambda solver: 1 / 0), snapshots=folder + "/zero"),
            attempt(classifier(), callbacks=on_last_rank(md.Solver.stop)),
            attempt(classifier(), snapshots=folder + "/file/run"),
            attempt(classifier(seed=world.rank // 2)),
            attempt(classifier(), total=5 + world.rank // 2),
            attempt(classifier(batch_size=2)),
            attempt(classifier(), keep=world.rank),
            attempt(classifier(test=signals(2)), validate_every=25),
        ])
    """
    finish(job(3, script, tmp_path))
    first, *others = reports(tmp_path, 3)
    assert others == [first, first]
    assert [saved_iterations(tmp_path / each) for each in ("row", "zero")] == [[2], [4]]
    with pytest.raises(md.DivergenceError) as alone:
        solver(regression(), md.SGD(3.0)).solve(2000)
    expected = [
        ("DataError", "row 35"),
        (f"DivergenceError {alone.value.iteration}:", repr(alone.value.layer)),
        ("ZeroDivisionError", ""),
        ("ended at 4", ""),
        ("SnapshotError", "cannot write"),
        ("ConfigError", "seed  0 there, 1 here"),
        ("ConfigError", "Rank 2 differs"),
        ("ConfigError", "batch_size=2"),
        ("ConfigError", "keep=0"),
        ("ended at 50", ""),
    ]
    for found, (kind, words) in zip(first, expected, strict=True):
        assert found.startswith(kind) and words in found


@needs_mpi
@pytest.mark.parametrize("where", ["callback", slow("script"), slow("step")])
def test_an_uncaught_error_ends_the_job_with_one_message(tmp_path, where):
    script = """
        def fail(*_):
            if world.rank == 1:
                raise ValueError("out " + "of order")

        training = solver(classifier(), communicator=world, callbacks=[md.Every(3, fail)] * (sys.argv[2] == "callback"))
        if sys.argv[2] == "script":
            fail()
        if sys.argv[2] == "step" and world.rank == 1:
            md.backends.reference.ReferenceProgram.run = fail
        training.solve(max_iter=50)
    """
    assert finish(job(2, script, tmp_path, where), status=None)[1].count("ValueError: out of order") == 1


@needs_mpi
@pytest.mark.parametrize("name", ["SIGTERM", slow("SIGINT")])
def test_a_signal_on_one_rank_saves_and_ends_all(tmp_path, name):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        terminate = md.Every(7, lambda solver: solver.rank == 1 and signal.raise_signal(signal.Signals[sys.argv[2]]))
        solver(classifier(), communicator=world, snapshots=folder, callbacks=[terminate]).solve(max_iter=10**6)
    """
    printed = finish(job(2, script, tmp_path, name), status=None)[1]
    assert (printed.count("Interrupted"), printed.count("Traceback")) == (1, name == "SIGINT")
    assert saved_iterations(tmp_path) == [7]


@needs_mpi
@pytest.mark.slow
def test_the_script_in_the_docs(tmp_path):
    (tmp_path / "train.py").write_text((ROOT / "docs/cluster.md").read_text().split("```py\n")[1].split("```")[0])
    finish(job(2, "        import runpy; os.chdir(folder); runpy.run_path('train.py')", tmp_path))
    assert md.load(tmp_path / "model.h5").classify(np.eye(8)[:1] * [[3], [-3]]).tolist() == [1, 0]


@needs_mpi
def test_ranks_on_one_machine_divide_its_cores_and_gpus(tmp_path):
    script = """
        from types import SimpleNamespace
        from minidl.solver import ranks

        def used(backend, kind, setting):
            ran, compile = set(), kind.compile

            def noting(self, *arguments):
                program = (compile if kind is md.CPU else md.backends.Reference.compile)(self, *arguments)
                run = program.run
                program.run = lambda *arguments: ran.add(getattr(self, setting)) or run(*arguments)
                return program

            kind.compile, net = noting, regression(backend)
            net.evaluate()  # compiled before the ranks are known
            training = solver(net, communicator=world, validate_every=2)
            ran.clear()
            training.solve(max_iter=2)
            return ran

        ranks.default_threads = lambda: 6
        md.GPU.open = lambda self: None
        runtime = SimpleNamespace(getDeviceCount=lambda: 2)
        ranks.import_cupy = lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
        report([used("cpu", md.CPU, "threads"), used("gpu", md.GPU, "device")])
    """
    finish(job(2, script, tmp_path))
    assert reports(tmp_path, 2) == [[{3}, {0}], [{3}, {1}]]


@needs_mpi
def test_weights_and_snapshots_of_any_size_reach_all_ranks(tmp_path):
    """Scaled down: this communicator's pickles hold 64 kB, as those of an MPI before version 4 hold 2 GiB."""
    script = """
        from minidl.solver import ranks

        class Limited(MPI.Intracomm):
            def allgather(self, value):
                assert len(pickle.dumps(value)) < 2**16
                return super().allgather(value)

        ranks._MOST_VALUES = 1000
        for total in (1, 2):
            net = classifier(extra=[md.InnerProduct(name="wide", output_dim=500)])
            solver(net, snapshots=folder + "/run", communicator=Limited(world)).solve(max_iter=total)
        report(dict(net.parameters))
    """
    finish(job(2, script, tmp_path))
    solver(alone := classifier(extra=[md.InnerProduct(name="wide", output_dim=500)])).solve(max_iter=2)
    for found in reports(tmp_path, 2):
        np.testing.assert_allclose(found["wide/weight"], alone.parameters["wide/weight"], atol=1e-9)


@needs_mpi
def test_tasks_that_mpi_does_not_see_are_refused():
    script = """
        from mpi4py import MPI
        solver(regression()).solve(max_iter=1)
        try:
            solver(regression(), communicator=MPI.COMM_WORLD)
        except md.ConfigError as error:
            print(error)
        os.environ["SLURM_STEP_NUM_TASKS"] = "1"
        solver(regression(), communicator=MPI.COMM_WORLD).solve(max_iter=1)
    """
    assert "srun --mpi=pmix" in finish(start(script, SLURM_STEP_NUM_TASKS="4"))[0]


def test_ranks_on_other_machines_take_no_gpu_here(monkeypatch):
    class OfFour:
        """Ranks 0 and 2 are on another machine."""

        rank, size, Allreduce = 3, 4, None

        def allgather(self, sent):
            elsewhere = (None, ("another machine", *sent[1][1:]))
            return [elsewhere, sent, elsewhere, sent]

    runtime = SimpleNamespace(getDeviceCount=lambda: 4)
    monkeypatch.setattr(
        "minidl.solver.ranks.import_cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    )
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    assert Ranks(OfFour()).divided(md.GPU()) == md.GPU(device=1)


def test_what_is_no_communicator():
    with pytest.raises(md.ConfigError, match=r"MPI\.COMM_WORLD"):
        solver(classifier(), communicator=True)


def transformed(calls, spoilt=-1):
    """A transform that draws for each row and mixes rows, and that makes NaN of the row `spoilt`."""

    def mix(batch, rng):
        calls.append(len(x := batch["data"]))
        noisy = np.array([row + rng.normal() for row in x / 100 + x[::-1] / 300])
        return {"data": np.where(x == spoilt, np.nan, noisy)}

    x = np.arange(700.0)[:, None]
    data = md.MemoryData(data=[x, x[:, 0] % 2], batch_size=7, shuffle=False, transform=mix)
    scores = md.InnerProduct(name="scores", output_dim=2)
    return md.Net([data, scores, md.SoftmaxLoss(bottoms=["scores", "label"])], "reference")


@needs_mpi
def test_ranks_share_the_transform_and_still_give_the_result_of_one_process(tmp_path):
    script = """
        from tests.solver.test_ranks import transformed
        training = solver(transformed(calls := []), communicator=world)
        training.solve(max_iter=1)
        calls.clear()
        losses, count = training.solve(max_iter=200).loss, len(calls)
        try:
            solver(transformed([], 40), communicator=world, snapshots=folder + "/run").solve(max_iter=50)
        except md.DataError as error:
            report((losses, count, str(error)))
    """
    finish(job(3, script, tmp_path))
    expected = solver(transformed([])).solve(max_iter=200).loss
    for losses, count, error in reports(tmp_path, 3):
        np.testing.assert_allclose(losses, expected, rtol=1e-6)
        assert count < 200 / 3 + 16 and "row 40, in batch 5" in error
    assert saved_iterations(tmp_path / "run") == [5]
