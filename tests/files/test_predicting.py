import csv

import h5py
import numpy as np
import pandas as pd
import pytest

import minidl as md
from minidl.net import runner

X = np.random.default_rng(0).normal(size=(150, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def rows_in_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "CHUNK_VALUES", 300)
    with h5py.File("x.h5", "w") as file:
        file["data"] = X


def classifier(classes):
    layers = [
        md.MemoryData(data=[X[:3], np.array(classes)], batch_size=3),
        md.InnerProduct(name="ip", output_dim=3, weight_init=np.eye(3)),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
    ]
    return md.Net(layers, "reference", classes=classes)


def read(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("classes", "written"),
    [
        (["=SUM(A1)", "-1+cmd", '@a,"b"'], ["'=SUM(A1)", "'-1+cmd", '\'@a,"b"']),
        (["-1", "+2.5", "é"], ["-1", "+2.5", "é"]),
        ([-1, 0, 1], ["-1", "0", "1"]),
    ],
)
def test_a_formula_stays_text_and_a_number_a_number(classes, written):
    assert md.write_predictions(classifier(classes), "x.h5", "out.csv") == 150
    header, *rows = read("out.csv")
    assert header == ["class", *(f"prediction {each}" for each in classes)]
    assert [row[0] for row in rows] == [written[k] for k in X.argmax(1)]
    np.testing.assert_allclose(np.float32([row[1:] for row in rows]), np.exp(X) / np.exp(X).sum(1)[:, None], 1e-5)


def test_each_format_holds_a_blob_exactly():
    net = classifier(["a", "b", "c"])
    for name in ("out.csv", "out.npy", "out.h5"):
        md.write_predictions(net, "x.h5", name, top="ip")
    assert np.array_equal(np.float32(read("out.csv")[1:]), X)
    assert np.array_equal(np.load("out.npy"), X)
    md.write_predictions(net, md.HDF5Data(source="x.h5", batch_size=1, rows=slice(None, None, -1)), "back.h5")
    with h5py.File("out.h5") as blob, h5py.File("back.h5") as back:
        assert np.array_equal(blob["ip"], X)
        assert back["class"].asstr()[()].tolist() == ["abc"[k] for k in X.argmax(1)[::-1]]


def test_a_bad_row_late_in_the_file_leaves_no_output(tmp_path):
    with h5py.File("x.h5", "a") as file:
        file["data"][140, 0] = np.nan
    with pytest.raises(md.DataError, match="row 140"):
        md.write_predictions(classifier([0, 1, 2]), "x.h5", "out.csv")
    assert [each.name for each in tmp_path.iterdir()] == ["x.h5"]


def test_each_row_is_read_and_computed_once():
    seen = []

    def note(batch, rng):
        seen.extend(batch["data"][:, 0])
        return batch

    rows = md.HDF5Data(source="x.h5", tops=["data"], batch_size=1, transform=note)
    net = classifier([0, 1, 2])
    net.predict(rows)
    once, seen[:] = len(seen), []
    md.write_predictions(net, rows, "out.csv")
    assert len(seen) == once


def named_net(shape=None):
    """Its scores are the columns a, b and c."""
    frame = pd.DataFrame(X, columns=[*"abc"]).assign(kind=np.array([*"xyz"])[X.argmax(1)])
    frame.insert(0, "Id", range(len(X)))
    frame.to_csv("train.csv", index=False)
    md.pack("train.csv", "train.h5", shape=shape)
    layers = [
        md.HDF5Data(source="train.h5", batch_size=3),
        md.InnerProduct(name="ip", output_dim=3, weight_init=np.eye(3)),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
    ]
    return md.Net(layers, "reference", classes=[*"xyz"]), frame


@pytest.mark.parametrize("shape", [None, (1, 3)])
def test_a_table_is_matched_by_name(shape):
    net, frame = named_net(shape)
    net.save("model.h5")
    frame.assign(remark="n/a, or so", kind=None)[["remark", "c", "kind", "a", "b"]].to_csv("mixed.csv")
    frame[["c", "a", "b"]].rename(columns=str.upper).to_csv("german.csv", sep=";", decimal=",", index=False)
    frame[["a", "b", "c"]].to_csv("bare.csv", header=False, index=False)
    for each in (net, md.load("model.h5", "reference")):
        for name in ("train.csv", "mixed.csv", "german.csv", "bare.csv"):
            md.write_predictions(each, name, "out.npy", top="ip", force=True)
            assert np.array_equal(np.load("out.npy"), X)
    frame.rename(columns={"b": "bb"}).to_csv("other.csv")
    with pytest.raises(md.DataError, match=r"other.csv has no column 'b'.*Did you mean 'bb'"):
        md.write_predictions(net, "other.csv", "other.npy")


def test_a_frame_in_hdf5_is_matched_by_name():
    pytest.importorskip("tables")
    net, frame = named_net()
    frame[["c", "kind", "a", "b"]].to_hdf("frame.h5", key="rows")  # its words are pickled, but not needed
    md.write_predictions(net, "frame.h5", "out.npy", top="ip")
    assert np.array_equal(np.load("out.npy"), X)


def test_a_net_without_names_takes_a_table_by_position():
    _, frame = named_net()
    frame.drop(columns="kind").to_csv("new.csv", index=False)
    for name in ("train.csv", "new.csv"):
        md.write_predictions(classifier([0, 1, 2]), name, "out.npy", top="ip", force=True)
        assert np.array_equal(np.load("out.npy"), X)


def test_no_file_that_is_read_is_replaced(tmp_path):
    net, _ = named_net()
    np.save("x.npy", X)
    with h5py.File("view.h5", "w") as file:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("x.h5", "data", X.shape)
        file.create_virtual_dataset("data", layout)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    pairs = [(X, "train.h5"), ("train.csv", "train.csv"), ("view.h5", "x.h5"), (np.load("x.npy", "r"), "x.npy")]
    for data, output in pairs:
        with pytest.raises(md.MinidlError, match="is read from that file"):
            md.write_predictions(net, data, output, force=True)
    with pytest.raises(md.MinidlError, match="is read from that file"):
        md.pack("view.h5", "x.h5", datasets={"data": "/data"}, force=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_net_that_ends_in_softmax_gives_classes_for_arrays_too():
    net = md.Net([md.Input(shape=3), md.Softmax(name="p")], "reference", classes=["a", "b", "c"])
    md.write_predictions(net, X, "out.csv")
    assert [row[0] for row in read("out.csv")[1:]] == ["abc"[k] for k in X.argmax(1)]


def test_old_indexes_are_left_out_but_an_id_that_the_net_takes_is_not():
    table = pd.DataFrame({"Id": range(150), "a": X[:, 1], "b": X[:, 2]})
    table.to_csv("once.csv")
    pd.read_csv("once.csv").to_csv("twice.csv")
    net = classifier([0, 1, 2])
    md.write_predictions(net, "twice.csv", "out.npy")
    assert np.allclose(np.load("out.npy"), net.predict(table.to_numpy()))
