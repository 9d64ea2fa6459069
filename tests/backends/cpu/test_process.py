"""The backend in a process that forks, or whose address space is limited."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and limits that are enforced")

PRELUDE = """
import os, resource, signal, sys, threading, time
import numpy as np, psutil
import minidl as md
from minidl.graph import ROWS, Blob, Step, ops, primitives

def summed(width, threads=2):
    x = Blob(primitives.Feed((ROWS, width), "x"))
    program = md.CPU(threads=threads).compile(Step({"y": ops.sum(x, 1)}), 8)
    return program.run({"x": np.ones((1, 8, width), np.float32)}, 1, 8)["y"].max()

def leave(megabytes, limit=resource.RLIMIT_AS):
    used = psutil.Process().memory_info()
    taken = used.vms if limit == resource.RLIMIT_AS else used.data
    resource.setrlimit(limit, (taken + megabytes * 2**20, resource.RLIM_INFINITY))
"""


def printed(script):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_fork_while_another_thread_imports_compiles_or_runs():
    script = """
        def fork():
            if (child := os.fork()) == 0:
                signal.alarm(40)
                thread = threading.Thread(target=lambda: os._exit(int(summed(2**16) != 2**16)))
                summed(2**16), thread.start(), thread.join()
            print(os.waitpid(child, 0)[1], flush=True)

        def hold(lock, held):
            with lock:
                held.set()
                time.sleep(0.2)

        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                summed(2**16)

        threading.Thread(target=keep_busy).start()
        while "llvmlite" not in sys.modules:
            time.sleep(0.001)
        for _ in range(4):
            fork()
        done.set()

        import llvmlite.binding
        threading.Thread(target=hold, args=(llvmlite.binding.ffi.lib._lock, held := threading.Event())).start()
        held.wait()
        fork()
    """
    assert printed(script) == ["0"] * 5


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_each_limit_on_memory_works_or_is_named(limit):
    script = f"""
        def attempt(megabytes, *arguments):
            leave(megabytes, resource.{limit})
            try:
                print(summed(*arguments))
            except md.BackendError as error:
                print("ulimit" in str(error))

        for megabytes in range(20, 5000, 100):  # until the compiler fits
            if "llvmlite.binding" not in sys.modules:
                attempt(megabytes, 3)
        attempt(2, 4)
        attempt(200, 2**16, 64)
        np.ones(2**24)  # threads have not taken the rest
    """
    *refused, first, cramped, many_threads = printed(script)
    assert (set(refused), first, cramped, many_threads) == ({"True"}, "3.0", "True", "65536.0")
