import gzip
import pickle
import struct
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.files import arrays, labels, table

X = np.arange(7 * 6).reshape(7, 2, 3)
Y = np.arange(7) % 3


@pytest.fixture(autouse=True)
def in_a_folder_with_small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 100)


def packed(source, **options):
    md.pack(source, "out.h5", force=True, **options)
    with h5py.File("out.h5") as file:
        return {name: file[name][()] for name in file}


def idx(array, code):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize("dtype", ["u1", ">i2", "<f2", ">f8", "?"])
@pytest.mark.parametrize("order", "CF")
def test_npy_and_npz_keep_their_values_and_type(dtype, order):
    x = np.asarray(X, dtype, order=order)
    np.save("x.npy", x)
    np.savez_compressed("x.npz", data=x)
    for source in ("x.npy", "x.npz"):
        found = packed(source)["data"]
        assert np.array_equal(found, x)
        assert found.dtype == x.dtype.newbyteorder("=")


@pytest.mark.parametrize(("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")])
def test_idx_gzipped_or_not(tmp_path, code, dtype):
    (tmp_path / "images").write_bytes(gzip.compress(idx(X.astype(dtype), code)))
    (tmp_path / "labels").write_bytes(idx(Y.astype("u1"), 8))
    found = packed(["images", "labels"], shape=(1, 2, 3))
    assert np.array_equal(found["data"], X[:, None])
    assert np.array_equal(found["label"], Y)


def test_arrays_are_picked_and_renamed_and_text_labels_train():
    np.savez("all.npz", x=X, y=np.array(["no", "sí", "=1"])[Y], rate=360)
    assert list(packed("all.npz")) == ["x", "y"]
    assert list(packed("all.npz", datasets={"data": "x", "label": "y"})) == ["data", "label"]
    layers = [
        md.HDF5Data(source="out.h5", batch_size=7),
        md.InnerProduct(name="ip", output_dim=3),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
    ]
    report = md.Net(layers, "reference", classes=["no", "sí", "=1"]).evaluate("out.h5")
    assert report.confusion.sum(1).tolist() == [3, 2, 2]


def test_two_tables_are_data_and_labels_and_are_never_joined(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n3,4\n")
    (tmp_path / "y.csv").write_text("label\ncat\ndog\n")
    found = packed(["x.csv", "y.csv"])
    assert (found["data"].tolist(), found["label"].tolist()) == ([[1, 2], [3, 4]], [b"cat", b"dog"])
    with pytest.raises(md.DataError, match="To join files"):
        packed(["x.csv", "x.csv"])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere.npy", {}, "nowhere.npy cannot be read: No such file"),
        ("short.npy", {}, "ends in row 6 of 7"),
        ("twice.npy", {}, "goes on after"),
        ("flipped.npz", {}, "damaged"),
        ("objects.npy", {}, "type object"),
        ("empty.npy", {}, "no rows"),
        ("huge", {}, "needs .* bytes"),
        (["x.npy", "few.npy"], {}, "7 rows, but few.npy has 3"),
        ("x.npy", {"shape": (5,)}, "6 values"),
        ("x.npy", {"label": 1}, "--label is for tables"),
        ("x.npz", {"datasets": {"data": "image"}}, "Did you mean 'images'"),
    ],
)
def test_a_failure_leaves_the_old_output_and_nothing_else(tmp_path, source, options, message):
    for name, array in {"x": X, "few": Y[:3], "empty": X[:0], "objects": X.astype(object)}.items():
        np.save(name, array)
    np.savez("x", images=X)
    whole = (tmp_path / "x.npy").read_bytes()
    flipped = (tmp_path / "x.npz").read_bytes().replace(X[3].tobytes(), X[4].tobytes())
    huge = struct.pack(">2xBB2I", 8, 2, 2**31, 2**31)
    files = {"short.npy": whole[:-1], "twice.npy": whole * 2, "flipped.npz": flipped, "huge": huge, "out.h5": b"old"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    before = set(tmp_path.iterdir())
    with pytest.raises(md.MinidlError, match=message):
        packed(source, **options)
    assert set(tmp_path.iterdir()) == before
    assert (tmp_path / "out.h5").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is a PNG image"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "is a JPEG image"),
        (b"PAR1\x15\x04\x15\0", "is a Parquet table"),
        (pickle.dumps(X), "is a Python pickle"),
        (b"PK\x05\x06" + bytes(18), "is not text"),
        (b"\x93NUMPY\x01\x00\x04\x00{}  ", "cannot be read"),
        (np.random.default_rng(0).bytes(10**5), "is not text"),
        (b"a,label\n" + b"x" * 10**5 + b",1\n", "not a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named_briefly_and_not_called_damaged(tmp_path, content, message):
    if content.startswith(b"PAR1"):
        pytest.importorskip("pyarrow")
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(md.DataError, match=message) as caught:
        packed("file")
    assert len(str(caught.value)) < 400
    assert "damaged" not in str(caught.value)


def test_a_full_disk_is_one_message_and_leaves_no_file(tmp_path):
    np.save("x.npy", np.zeros((1000, 100)))
    limited = "import resource as r, minidl.cli; r.setrlimit(r.RLIMIT_FSIZE, (10**5, 10**5)); minidl.cli.main()"
    done = subprocess.run([sys.executable, "-c", limited, "pack", "x.npy", "out.h5"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: cannot write out.h5")
    assert done.stderr.count("\n") == 1
    assert [each.name for each in tmp_path.iterdir()] == ["x.npy"]


@pytest.mark.parametrize("name", ["x.npz", "x.csv"])
def test_memory_does_not_grow_with_the_file(monkeypatch, name):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(table, "BLOCK_CELLS", 2**10)
    monkeypatch.setattr(labels, "MOST_VALUES", 100)
    peaks = []
    for rows in (2000, 2000, 12_000):  # the first also pays for imports
        x = np.random.default_rng(0).random((rows, 10))
        np.savez_compressed("x.npz", x=x)
        np.savetxt("x.csv", x, delimiter=",", fmt="%.4f")
        tracemalloc.start()
        md.pack(name, "out.h5", force=True, **({"label": 1} if name == "x.csv" else {}))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000  # as float32, the added rows take 400,000 bytes


def test_mnist(public_data, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 2**23)
    found = packed([public_data / "mnist" / f"t10k-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1")])
    images, labels = md.datasets.mnist_sample()[1]
    assert np.array_equal(found["data"][:2000], images[:, 0])
    assert np.array_equal(found["label"][:2000], labels)


def test_an_array_picked_twice_is_not_left_as_zeros():
    np.savez("x.npz", x=X)
    with pytest.raises(md.ConfigError, match="'x' is picked twice"):
        packed("x.npz", datasets={"data": "x", "label": "x"})


def test_datasets_of_an_hdf5_file_may_keep_their_names(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"], file["label"], file["other"] = np.eye(2), [0, 1], [5]
    md.pack(tmp_path / "in.h5", tmp_path / "copy.h5", datasets={"data": "data", "label": "label"})
    with h5py.File(tmp_path / "copy.h5") as file:
        assert {name: each[()].tolist() for name, each in file.items()} == {"data": [[1, 0], [0, 1]], "label": [0, 1]}
    with pytest.raises(md.ConfigError, match=r"pack has no argument 'labels'\. Did you mean 'label'"):
        md.pack(tmp_path / "in.h5", tmp_path / "b.h5", labels=1)
