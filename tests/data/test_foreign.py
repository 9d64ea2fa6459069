"""HDF5 files as other programs write them, or hold them open."""

import contextlib
import errno
import subprocess
import sys

import h5py
import numpy as np
import pytest

import minidl as md
from tests.data.nets import classifier, rows, saved, source, trained, values, weights

X, Y = rows()
pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle")


def test_bools_and_tables_of_pytables(tmp_path):
    tables = pytest.importorskip("tables")
    records = np.zeros(200, [("x", "f4", (3,)), ("more", [("flag", "?"), ("word", "S3")])])
    records["x"], records["more"]["flag"], records["more"]["word"] = X, Y, np.array(["no", "yes"])[Y]
    with tables.open_file(path := tmp_path / "a.h5", "w") as file:
        file.create_array("/", "data", X > 0)
        file.create_carray("/", "label", obj=Y.astype(bool), filters=tables.Filters(1))
        file.create_table("/", "table", records)
        file.create_vlarray("/", "objects", tables.ObjectAtom()).append({})
    assert np.array_equal(values(source(path)), X > 0) and np.array_equal(values(source(path), "label"), Y)
    expected = weights(trained(classifier(source((X, Y)))))
    for field, classes in (("flag", None), ("word", ["no", "yes"])):
        layer = source(path, datasets={"data": "table/x", "label": f"/table/more/{field}"})
        assert weights(trained(classifier(layer, classes=classes))) == expected
    for inner, message in [
        ("table", r"a table with the fields \['x', 'more'\]"),
        ("table/y", r"fields \['x', 'more'\]"),
        ("table/x/y", "no field 'y'"),
        ("objects", "pickled"),
    ]:
        with pytest.raises(md.DataError, match=message):
            values(source(path, datasets={"data": inner}))


def test_a_field_beside_text_of_varying_length(tmp_path):
    records = np.zeros(200, [("name", h5py.string_dtype()), ("age", ">f8")])
    records["name"], records["age"] = np.array(["no", "yes"])[Y], X[:, 0]
    layer = source(saved(tmp_path / "a.h5", records, Y), datasets={"data": "data/age", "label": "data/name"})
    assert np.array_equal(values(layer), X[:, 0])
    assert classifier(layer, classes=["no", "yes"]).evaluate(layer).confusion.sum(axis=1)[1] == Y.sum()


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_dataframes_file_is_named_for_what_it_is(tmp_path, layout):
    pd, _ = pytest.importorskip("pandas"), pytest.importorskip("tables")
    pd.DataFrame(X, columns=["a", "b", "c"]).to_hdf(path := tmp_path / "a.h5", key="df", format=layout)
    for datasets in (None, {"data": "df"}):
        with pytest.raises(md.DataError, match=r"DataFrame\.to_hdf.*minidl pack") as caught:
            values(source(path, datasets=datasets))
        assert "_i_table" not in str(caught.value)
    inner = "df/block0_values" if layout == "fixed" else "df/table/values_block_0"
    assert np.array_equal(values(source(path, datasets={"data": inner})), X)
    if layout == "fixed":
        pd.DataFrame(X[:, ::-1], columns=["c", "b", "a"]).to_hdf(tmp_path / "b.h5", key="df")
        assert np.array_equal(values(source([path, tmp_path / "b.h5"], datasets={"data": inner}))[200:], X)


@pytest.mark.parametrize(
    ("is_group", "attributes", "message"),
    [
        (False, {"MATLAB_class": "table", "MATLAB_object_decode": 3}, "a MATLAB table.*table2array"),
        (False, {"MATLAB_class": "categorical", "MATLAB_object_decode": 3}, r"a MATLAB categorical.*double\(x\)"),
        (False, {"MATLAB_class": "datetime", "MATLAB_object_decode": 3}, "posixtime"),
        (False, {"MATLAB_class": "double", "MATLAB_empty": 1}, "an empty MATLAB array"),
        (True, {"MATLAB_class": "double", "MATLAB_sparse": 5}, r"sparse matrix.*full\(x\)"),
        (True, {"MATLAB_class": "struct"}, "MATLAB struct"),
        (True, {"encoding-type": "csr_matrix"}, "sparse matrix of AnnData"),
        (True, {"encoding-type": "categorical"}, "codes"),
    ],
)
def test_what_only_stands_for_rows(tmp_path, is_group, attributes, message):
    with h5py.File(path := tmp_path / "a.mat", "w") as file:
        pointers = np.array([[0xDD000000, 2, 1, 1, 1, 1]], np.uint32)
        item = file.create_group("data") if is_group else file.create_dataset("data", data=pointers)
        item.attrs.update(
            {key: np.bytes_(value) if isinstance(value, str) else value for key, value in attributes.items()}
        )
    with pytest.raises(md.DataError, match=message):
        values(source(path, matlab=True))


@pytest.mark.parametrize(("base", "least"), [("STD_I32LE", -(2**23)), ("STD_U32BE", 0)])
def test_integers_of_three_bytes(tmp_path, base, least):
    kind, x = getattr(h5py.h5t, base).copy(), np.array([[least, 5], [least + 2**24 - 1, 0]], np.int32)
    kind.set_precision(24), kind.set_size(3)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"data", kind, h5py.h5s.create_simple((2, 2))).write(h5py.h5s.ALL, h5py.h5s.ALL, x)
    assert np.array_equal(values(source(path)), x)
    with h5py.File(path) as file:
        assert np.array_equal(values(source((file["data"], [0, 1]))), x)


WRITER = """
import sys, h5py
file = h5py.File(sys.argv[1], "a", libver="latest")
if sys.argv[2] == "swmr":
    file.swmr_mode = True
print(flush=True)
for line in sys.stdin:
    for dataset in file.values():
        dataset.resize(len(dataset) + 10, axis=0)
        dataset[-10:] = 1
        dataset.flush()
    print(flush=True)
"""


@contextlib.contextmanager
def writing(path, mode):
    """Gives a function that makes the other process append rows."""
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("data", data=X, maxshape=(None, 3))
        file.create_dataset("label", data=Y, maxshape=(None,))
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", WRITER, path, mode], stdin=pipe, stdout=pipe, bufsize=0) as process:
        process.stdout.readline()
        yield lambda: process.stdin.write(b"\n") and process.stdout.readline()


def test_a_file_of_a_swmr_writer_is_read_with_the_rows_that_it_had(tmp_path):
    with writing(path := tmp_path / "a.h5", "swmr") as append:
        net = classifier(source(path))
        append()
        assert weights(trained(net)) == weights(trained(classifier(source((X, Y)))))
        assert len(net.predict(path)) == 210


def test_a_locked_file_is_not_called_damaged(tmp_path):
    with writing(path := tmp_path / "a.h5", "plain"):
        with pytest.raises(md.DataError, match=r"is locked.*HDF5_USE_FILE_LOCKING=FALSE"):
            values(source(path))
        (tmp_path / "copy.h5").write_bytes(path.read_bytes())  # as a writer that crashes leaves it
    with pytest.raises(md.DataError, match=r"marked as open for writing.*h5clear"):
        values(source(tmp_path / "copy.h5"))
    with h5py.File(path, locking=False):
        assert len(values(source(path))) == 200


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def refuse(*arguments, **options):
        raise OSError(code, f"Unable to synchronously open file (unable to lock file, errno = {code})")

    path = saved(tmp_path / "a.h5", X, Y)
    monkeypatch.setattr(h5py.h5f, "open", refuse)
    with pytest.raises(md.DataError, match=r"cannot lock files.*HDF5_USE_FILE_LOCKING=FALSE"):
        values(source(path))
