import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import minidl as md
from minidl.backends.cpu import cache, compiler
from tests.backends.graphs import CASES, check

PREDICT = """
import minidl as md
from minidl.backends.cpu import team
net = md.Net([md.Input(shape=1), md.Rescale(name="y", scale=2)], "cpu")
print(net.predict([[21.0]]).item(), len(team._join.stats.cache_hits))
"""


def zero_the_middle(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


def test_equal_kernels_come_from_the_cache_and_a_damaged_one_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path))
    built, machine_code = [], compiler.machine_code
    monkeypatch.setattr(compiler, "machine_code", lambda *given: built.append(1) or machine_code(*given))
    check(md.CPU(), CASES["softmax"]())
    files = list(tmp_path.glob("*/kernel_*"))
    assert len(built) == len(files) > 2

    files[0].write_bytes(files[1].read_bytes())
    files[1].write_bytes(zero_the_middle(files[1].read_bytes()))
    files[2].write_bytes(b"")
    built.clear()
    check(md.CPU(), CASES["softmax"]())
    assert len(built) == 3


@pytest.mark.parametrize(
    ("ending", "damage"),
    [
        ("nbc", zero_the_middle),
        pytest.param("nbi", lambda _: b"", marks=pytest.mark.slow),
        pytest.param("nbc", lambda _: b"", marks=pytest.mark.slow),
        pytest.param("nbi", zero_the_middle, marks=pytest.mark.slow),
    ],
)
def test_numba_s_files_are_outside_the_package_and_built_again_when_damaged(ending, damage, tmp_path):
    """Files left in the package after an uninstall would shadow a later editable install."""
    shutil.copytree(Path(md.__file__).parent, tmp_path / "minidl", ignore=shutil.ignore_patterns("__pycache__"))
    before = set(tmp_path.rglob("*"))

    def result_and_cache_hits():
        environment = os.environ | {"MINIDL_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", PREDICT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert result_and_cache_hits() == ["42.0", "0"]
    assert {path.relative_to(tmp_path).parts[0] for path in set(tmp_path.rglob("*")) - before} == {"cache"}
    (path,) = tmp_path.rglob(f"*.{ending}")
    path.write_bytes(damage(path.read_bytes()))
    assert [result_and_cache_hits(), result_and_cache_hits()] == [["42.0", "0"], ["42.0", "1"]]


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "file" / "cache"))
    check(md.CPU(), CASES["softmax"]())


def test_pruning_keeps_what_was_used_last_and_all_that_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    old_version, here = tmp_path / ("a" * 16), cache.folder()
    others = [tmp_path / "mnist/kernel_1", tmp_path / "kernel_1", tmp_path / ("b" * 16) / "thesis.tex"]
    days = dict.fromkeys([*others, old_version / "kernel_1", old_version / "cpu_1/team._take_part.nbi.1"], 31)
    days |= {here / f"kernel_{age}": age for age in (1, 2, 3, 4)}
    for path, age in days.items():
        cache.write(path, bytes(1000))
        os.utime(path, (time.time() - age * 86400,) * 2)
    assert cache.read(here / "kernel_4")
    cache.write(here / "kernel_00", bytes(1000))
    assert {path.name for path in here.iterdir()} == {"kernel_00", "kernel_4", "kernel_1"}
    assert not old_version.exists() and all(path.exists() for path in others)

    monkeypatch.setattr(cache, "MAX_BYTES", 10**6)
    os.utime(here / "kernel_1", (0, 0))
    cache.prune()
    assert {path.name for path in here.iterdir()} == {"kernel_00", "kernel_4"}
