import os
import time

import minidl as md
from minidl.backends.cpu import cache, compiler, team
from tests.backends.graphs import CASES, check


def zero_the_middle(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


def test_equal_kernels_come_from_the_cache_and_a_damaged_one_is_built_again(tmp_path, monkeypatch):
    team.compiled()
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


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "file" / "cache"))
    check(md.CPU(), CASES["softmax"]())


def test_pruning_keeps_what_was_used_last_and_all_that_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    old_version, here = tmp_path / ("a" * 16), cache.folder()
    others = [tmp_path / "mnist/kernel_1", tmp_path / "kernel_1", tmp_path / ("b" * 16) / "thesis.tex"]
    days = dict.fromkeys([*others, old_version / "kernel_1"], 31)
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
