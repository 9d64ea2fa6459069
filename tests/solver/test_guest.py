"""Training among other things: threads, child processes, notebooks, PyTorch."""

import gc
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md
from tests.solver.nets import classifier, regression, signals, solver
from tests.solver.processes import ROOT, finish, start

linux = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")


def last_loss(seed=0, **settings):
    return float(solver(classifier("cpu", seed=seed), **settings).solve(max_iter=200).loss[-1])


def test_two_nets_in_two_threads(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: last_loss(seed, snapshots=tmp_path / str(seed)), [0, 1]))
    assert together == [last_loss(0), last_loss(1)]


def test_fork_and_spawn_after_training():
    script = """
        import multiprocessing
        from tests.solver.test_guest import last_loss
        training = solver(classifier("cpu"))
        training.solve(max_iter=100)
        go_on = lambda: print(training.solve(max_iter=200).loss[-1], flush=True)
        child = multiprocessing.get_context("fork").Process(target=go_on)
        child.start()
        child.join()
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(last_loss), flush=True)
        go_on()
    """
    assert [float(each) for each in finish(start(script))[0].split()] == [last_loss()] * 4


def test_pytorch_in_the_same_process():
    torch = pytest.importorskip("torch")
    alone, square, products = last_loss(), torch.ones(300, 300), []
    assert last_loss(callbacks=[md.Every(50, lambda solver: products.append((square @ square)[0, 0].item()))]) == alone
    assert products == [300] * 4


def test_denormal_numbers_survive_a_solve():
    last_loss()
    assert (np.float32(1e-30) * np.float32(1e-10)).tobytes() != bytes(4)
    assert float(np.float32(1e-40) * np.float32(1e10)) == pytest.approx(1e-30, rel=1e-3, abs=0)


@pytest.mark.slow
def test_a_notebook(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    cells = [
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom tests.solver.nets import *\nnet = classifier('cpu')",
        *(f"history = md.Solver(net, momentum(), snapshots='run').solve({total})" for total in (100, 200)),
        "print(history.loss[-1])",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, cwd=str(tmp_path))
    shown = "".join(output.get("text", "") for output in notebook.cells[2].outputs)
    assert "Resuming" in shown and "200/200" in shown
    assert float(notebook.cells[3].outputs[0].text) == last_loss()


@pytest.mark.slow
def test_eight_processes_start_on_one_cold_cache_from_a_read_only_install(tmp_path):
    install = shutil.copytree(ROOT / "minidl", tmp_path / "site/minidl", ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(install.rglob("__init__.py")):  # permissions would not stop root, but a file in the way does
        package.with_name("__pycache__").touch()
    before = sorted(install.rglob("*"))
    environment = {"PYTHONPATH": f"{install.parent}{os.pathsep}{ROOT}", "MINIDL_CACHE": str(tmp_path / "cache")}
    environment |= {"PYTHONSAFEPATH": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    script = """
        assert md.__file__.startswith(sys.argv[1])
        print(solver(classifier("cpu")).solve(max_iter=200).loss[-1])
    """
    processes = [start(script, install, **environment) for _ in range(8)]
    assert [float(finish(process)[0]) for process in processes] == [last_loss()] * 8
    assert float(finish(start(script, install, **environment))[0]) == last_loss()
    assert sorted(install.rglob("*")) == before


def held():
    """Resident megabytes, threads and open files."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, files = (len(list(Path("/proc/self", each).iterdir())) for each in ("task", "fd"))
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, threads, files


@linux
@pytest.mark.parametrize(("count", "megabytes"), [(20, 10), pytest.param(400, 4, marks=pytest.mark.slow)])
def test_nets_that_are_dropped_leave_nothing_behind(tmp_path, count, megabytes):
    """In a new process, since the resident size of one that has run other tests moves on its own."""
    script = """
        from tests.solver.test_guest import Path, train_and_drop
        train_and_drop(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    """
    finish(start(script, tmp_path, count, megabytes))


def train_and_drop(tmp_path, count, megabytes):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["data"], file["label"] = signals()
    layers = [md.HDF5Data(name="train", source=tmp_path / "data.h5", batch_size=6), *classifier().layers[1:]]

    def train(times):
        for _ in range(times):
            net = md.Net(layers, backend="cpu")
            solver(net, snapshots=tmp_path / "run").solve(max_iter=3)
            net.predict(signals()[0])
            shutil.rmtree(tmp_path / "run")
        return held()

    (memory, threads, files), (memory_after, threads_after, files_after) = train(count // 5), train(count)
    assert memory_after - memory < megabytes
    assert threads_after <= threads and files_after <= files
    assert not [each for each in threading.enumerate() if each.name.startswith("minidl-batches")]


def test_only_the_history_grows_with_the_iterations():
    training = solver(regression("cpu"), md.SGD(0.01))
    training.solve(max_iter=1000)
    tracemalloc.start()
    try:
        training.solve(max_iter=100_000)
        gc.collect()
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown < 2 * 8 * 100_000 + 300_000  # the history may have room for twice its losses
