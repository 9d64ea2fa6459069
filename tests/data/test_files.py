import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from minidl import DataError
from minidl.data.storage import files
from tests.data.helpers import numbered, on_disk, whole, write

FIRST, SECOND = "shard one.h5", "données/été #2.hdf5"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Two shards of rows 0-3 and 4-6, away from the working folder."""
    write(tmp_path / "set" / FIRST, *numbered(4))
    write(tmp_path / "set" / SECOND, *numbered(3, first=4))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "set"


def rows_of(source):
    return whole(on_disk(source))[:, 0].tolist()


@pytest.mark.parametrize(
    "text",
    [
        f"{FIRST}\n{SECOND}\n",
        f"{FIRST}\r\n{SECOND}\r\n",
        f"{FIRST}\r{SECOND}\r",
        f"\ufeff{FIRST}\n{SECOND}",
        f"\n# the shards\n{FIRST}  \t\n \n  # more\n  {SECOND}\n\n",
        f"{FIRST}  # the first\n./{SECOND} # the second\n",
        f"set/{FIRST}\nset/{SECOND}\n",
        f"FOLDER/{FIRST}\n~/{SECOND}\n",
    ],
)
def test_lists_as_people_write_them(folder, monkeypatch, text):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(folder))
    (folder / "list.txt").write_bytes(text.replace("FOLDER", str(folder)).encode())
    assert rows_of(folder / "list.txt") == list(range(7))


def test_accents_in_a_list_under_an_ascii_locale(folder):
    (folder / "list.txt").write_bytes(SECOND.encode())
    code = "from minidl.data import from_hdf5; assert len(from_hdf5('set/list.txt', ['data'])) == 3"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | ascii_only, check=True)


def test_a_listed_path_that_could_be_two_files(folder, tmp_path, monkeypatch):
    (folder / "list.txt").write_text(FIRST)
    other = write(tmp_path / FIRST, *numbered(2))
    with pytest.raises(DataError, match="line 1") as caught:
        on_disk("set/list.txt")
    assert str(other) in str(caught.value) and str(folder / FIRST) in str(caught.value)
    monkeypatch.chdir(folder)
    assert rows_of("list.txt") == [0, 1, 2, 3]


def test_each_kind_of_source(folder, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(folder))
    assert rows_of(folder / FIRST) == rows_of(f"~/{FIRST}") == rows_of("set/*.h5") == [0, 1, 2, 3]
    assert rows_of([f"set/{SECOND}", folder / FIRST]) == rows_of("~/**/*.h*5") == [4, 5, 6, 0, 1, 2, 3]
    assert rows_of(write(folder / "run[1].txt", *numbered(2))) == [0, 1]


def test_the_working_folder_may_change_after_opening(folder):
    dataset = on_disk(f"set/{FIRST}")
    os.chdir(folder)
    assert len(whole(dataset)) == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("set/shard on.h5", "does not exist.*Did you mean 'shard one.h5'"),
        ("sets/a.h5", "Neither does its folder"),
        ("set", r"is a folder.*set/\*\.h5"),
        ("set/*.hdf", "No file matches"),
        ("~nobody-at-all/a.h5", "does not exist"),
        ("x" * 5000, "does not exist"),
        ("a\0*", "does not exist"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_sources_that_name_no_file(folder, source, message):
    with pytest.raises(DataError, match=message):
        on_disk(source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.mat", b"MATLAB 5.0 MAT-file".ljust(200), "older than v7.3.*-v7.3"),
        ("a.npz", np.savez, r"\.npz.*np\.load.*h5py\.File"),
        ("a.npy", np.save, r"\.npy.*mmap_mode"),
        ("a.csv", b"x,y\n1,2\n", "CSV.*minidl pack"),
        ("a.txt", b"1.5\t2e-3\t7\n", "line 1 holds numbers.*CSV"),
        ("a.h5", b"", "empty, cut short"),
        ("a.h5", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.h5.gz", b"\x1f\x8b\x08", "Decompress"),
        ("a.txt", "a.h5".encode("utf-16"), "save it as UTF-8"),
        ("a.txt", b"# nothing\n\n", "lists no files"),
        ("a.txt", b"\n\nlost.h5\n", "line 3: there is no file lost.h5"),
        ("a.txt", b"\x1b[2Jlost.h5\n", r"no file '\\x1b\[2Jlost.h5'"),
        ("a.txt", b"a.txt\n", "a.txt is not an HDF5 file"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, name, content, message):
    path = tmp_path / name
    content(path, np.zeros(3)) if callable(content) else path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        on_disk(path)


def test_a_list_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(files.LIST_BYTES + 1)
    with pytest.raises(DataError, match="at most 64 MB"):
        on_disk(tmp_path / "huge.bin")


def test_a_file_with_a_user_block_as_matlab_writes_it(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["data"], file["label"] = numbered(5)
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert rows_of(tmp_path / "a.mat") == [0, 1, 2, 3, 4]


PIECES = [
    FIRST,
    SECOND,
    "list.txt",
    "\n",
    "\r\n",
    " ",
    "#",
    " #",
    "\ufeff",
    "\0",
    "./",
    "*",
    "1,2",
    "y" * 300,
    "1 " * 9999,
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([piece.encode() for piece in PIECES]) | st.binary(max_size=6), max_size=8))
def test_any_list_file_gives_files_or_a_printable_data_error(folder, pieces):
    Path(folder / "list.txt").write_bytes(b"".join(pieces))
    try:
        rows = rows_of(folder / "list.txt")
    except DataError as error:
        assert str(error).isprintable() and len(str(error)) < 2000
    else:
        assert rows and set(rows) <= set(range(7))
