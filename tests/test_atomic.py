import os
import stat

import pytest

from minidl import DataError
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
