import csv

import h5py
import numpy as np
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


def test_a_net_that_ends_in_softmax_gives_classes_for_arrays_too():
    net = md.Net([md.Input(shape=3), md.Softmax(name="p")], "reference", classes=["a", "b", "c"])
    md.write_predictions(net, X, "out.csv")
    assert [row[0] for row in read("out.csv")[1:]] == ["abc"[k] for k in X.argmax(1)]
