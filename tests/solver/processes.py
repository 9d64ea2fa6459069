"""Scripts in processes of their own."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRELUDE = "import os, signal, sys\nimport numpy as np\nimport minidl as md\nfrom tests.solver.nets import *\n"


def start(script, *arguments, launcher=(), **environment):
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """What it printed, on standard output and on standard error. The status None stands for any failure."""
    try:
        printed = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, printed[1]
    return printed


def wait_until(holds, process):
    deadline = time.monotonic() + 200
    while not holds():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
