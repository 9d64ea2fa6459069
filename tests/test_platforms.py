"""What differs on Windows and macOS. Most of these run on every system."""

import io
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import minidl as md
from tests.solver.nets import assert_same_bits, classifier, regression, saved_iterations, sequence_net, solver
from tests.solver.processes import PRELUDE, ROOT, finish, start, wait_until

windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@windows
@pytest.mark.parametrize("press", ["os.kill(0, signal.CTRL_C_EVENT)", "signal.raise_signal(signal.SIGBREAK)"])
def test_a_key_on_the_console_leaves_a_snapshot(press, tmp_path):
    """The run has a console of its own, and presses Ctrl-C there. Wine cannot send Ctrl-Break that way."""
    script = f"""if True:
        import ctypes
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a background job ignores Ctrl-C
        signal.signal(signal.SIGINT, signal.default_int_handler)
        press = md.Every(20, lambda solver: solver.iteration == 20 and {press})
        solver(classifier("cpu"), snapshots=sys.argv[1], callbacks=[press]).solve(max_iter=10**9)
    """
    command = [sys.executable, "-c", PRELUDE + script, tmp_path]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    printed = finish(subprocess.Popen(command, cwd=ROOT, creationflags=subprocess.CREATE_NO_WINDOW, **streams), None)[1]
    assert "Interrupted" in printed and ("KeyboardInterrupt" in printed) == ("CTRL_C" in press)
    (iteration,) = saved_iterations(tmp_path)
    resumed, whole = solver(classifier("cpu"), snapshots=tmp_path), solver(classifier("cpu"))
    assert np.array_equal(resumed.solve(iteration + 5).loss, whole.solve(iteration + 5).loss)


@windows
def test_another_process_holds_the_folder_until_it_is_killed(tmp_path):
    script = """
        import time
        hold = md.Every(1, lambda _: open(sys.argv[1] + "/started", "w").close() or time.sleep(200))
        solver(classifier(), snapshots=sys.argv[1], callbacks=[hold]).solve(max_iter=2)
    """
    with start(script, tmp_path) as process:
        try:
            wait_until((tmp_path / "started").exists, process)
            with pytest.raises(md.SnapshotError, match="another run is training there"):
                solver(classifier(), snapshots=tmp_path).solve(max_iter=3)
        finally:
            process.kill()
    assert len(solver(classifier(), snapshots=tmp_path).solve(max_iter=3).loss) == 3


def test_a_snapshot_that_is_open_is_pruned_later(tmp_path):
    training = solver(classifier(), snapshots=tmp_path, keep=1)
    training.solve(max_iter=1)
    with (tmp_path / "iter_000001.h5").open("rb"):
        training.solve(max_iter=2)
    training.solve(max_iter=3)
    assert saved_iterations(tmp_path) == [3]


def trained_further(net):
    solver(net).solve(max_iter=5)
    return net


@pytest.mark.slow
def test_a_net_goes_to_a_spawned_process_and_comes_back():
    net = trained_further(classifier("cpu"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same_bits(pool.apply(trained_further, [net]), trained_further(net))


@pytest.mark.parametrize("code_page", ["cp932", "cp1250", "cp1251"])
def test_our_own_words_print_in_any_encoding(code_page, monkeypatch):
    """Windows encodes redirected output in the system's code page, and `print` raises for what that lacks."""
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), code_page))
    for net in classifier(), regression(), sequence_net():
        print(net, net.summary(), net.evaluate(), solver(net).solve(max_iter=2))


@pytest.mark.slow
def test_the_commands_on_a_console_that_lacks_the_user_s_letters(tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONIOENCODING": "cp437", "PYTHONPATH": str(ROOT), "PYTHONUTF8": "0"}
        command = [sys.executable, "-m", "minidl", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, input=b"", capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode("cp437")

    rows = "".join(f"{row % 7},{row},{['猫', 'größer'][row % 2]}\r\n" for row in range(40))
    (tmp_path / "данные.csv").write_bytes(f"長さ,b,label\r\n{rows}".encode("utf-8-sig"))
    run("pack", "данные.csv", "данные.h5", "--label", "label")
    data = md.HDF5Data(source=tmp_path / "данные.h5", batch_size=8)
    layers = [data, md.InnerProduct(name="y", output_dim=2), md.SoftmaxLoss(bottoms=["y", "label"])]
    md.Net(layers, classes=["größer", "猫"]).save(tmp_path / "模.h5")
    assert "größer" in (printed := run("inspect", "данные.h5")) and r"\u732b" in printed
    run("predict", "模.h5", "данные.csv", "结果.csv")
    assert "猫" in (tmp_path / "结果.csv").read_text(encoding="utf-8-sig")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Linux calls functions as macOS does")
def test_kernels_build_load_and_run_as_mach_o(tmp_path):
    """The process crashes if a kernel calls anything but the few functions named here, which macOS has."""
    script = """
        import ctypes, platform, llvmlite.binding as llvm
        arm = platform.machine() == "aarch64"
        llvm.get_process_triple = lambda: "arm64-apple-darwin23.0.0" if arm else "x86_64-apple-darwin23.0.0"
        for name in "memset", "memcpy", "memmove", "bzero", "__bzero":
            llvm.add_symbol(f"_{name}", ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)
        from tests.backends.graphs import CASES, check
        for name in "convolution 1-D", "max pooling", "softmax", "functions", "random", "embedding", "scan":
            check(md.CPU(threads=2), CASES[name](), rows=8)
        found, expected = (solver(classifier(backend)).solve(max_iter=10).loss for backend in ("cpu", "reference"))
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    """
    finish(start(script, MINIDL_CACHE=str(tmp_path)))
    assert {path.read_bytes()[:4] for path in tmp_path.glob("*/kernel_*")} == {b"\xcf\xfa\xed\xfe"}
