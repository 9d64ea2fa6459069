import os
import stat
import sys
import threading

import pytest

from minidl import DataError, atomic
from minidl.atomic import replacing


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "private"
    path.write_text("old")
    path.chmod(0o600)
    with replacing(path, DataError) as partial:
        partial.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(DataError, match="not a plain file"), replacing(pipe, DataError):
        pass
    assert pipe.is_fifo()


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path):
    (path := tmp_path / "scores.csv").write_text("old")
    with replacing(path, DataError) as partial:
        partial.write_text("new")
        (closing := threading.Timer(0.1, path.open().close)).start()
    closing.join()
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"scores.csv": "new"}


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace a file that is open")
def test_a_file_that_stays_open_is_left_and_the_new_one_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_TRIES", 2)
    (path := tmp_path / "scores.csv").write_text("old")
    with (
        path.open(),
        pytest.raises(DataError, match=r"has it open.*scores \(1\)"),
        replacing(path, DataError) as partial,
    ):
        partial.write_text("new")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {
        "scores.csv": "old",
        "scores (1).csv": "new",
    }
