import pickle

import h5py
import numpy as np
import pandas as pd
import pytest

import minidl as md
from minidl.files import table

pytestmark = pytest.mark.filterwarnings("ignore:.*(pickle|Python identifier)")
RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame(
    {"é a": RNG.normal(size=9), "n": np.arange(9), "on": np.arange(9) % 2 == 0, "b": RNG.normal(size=9).astype("f4")}
)
KINDS = ["café", "tea", "tea"] * 3


@pytest.fixture(autouse=True)
def in_a_folder_with_small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "BLOCK_CELLS", 30)


@pytest.fixture
def saved(monkeypatch):
    """Writes a frame with pandas. From then on, nothing can be unpickled."""
    pytest.importorskip("tables")

    def save(frame, **options):
        frame.to_hdf("in.h5", key="a/frame", **options)
        for name in ("loads", "load", "Unpickler"):
            monkeypatch.setattr(pickle, name, None)

    return save


def packed(**options):
    md.pack("in.h5", "out.h5", force=True, **options)
    with h5py.File("out.h5") as file:
        label = file["label"].asstr() if file["label"].dtype == object else file["label"]
        return file["data"][()], label[()].tolist(), list(file["data"].attrs.get("columns", ()))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (2**60 + np.arange(9) % 3, {}),
        (np.arange(9) < 4, {"complevel": 3}),
        (KINDS, {"format": "table"}),
        (KINDS, {"format": "table", "data_columns": True}),
        (pd.Categorical(KINDS), {"format": "table"}),
        (pd.Categorical([30, 10, 20] * 3), {"format": "table"}),
    ],
)
def test_a_frame_is_packed_and_inspected(saved, labels, options):
    saved(NUMBERS.assign(label=labels, Id=range(9)).set_axis([*"rowsnamed"]), **options)
    data, label, names = packed()
    assert np.array_equal(data, NUMBERS.to_numpy(np.float32))
    assert (label, names) == (list(labels), list(NUMBERS))
    facts = md.inspect("in.h5")
    assert facts["problems"] == []
    assert any(each["min"] == pytest.approx(NUMBERS["é a"].min()) for each in facts["datasets"].values())


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_columns_named_by_numbers_and_an_index_of_two_levels(saved, form):
    frame = pd.DataFrame({5: [1.5, 2.5], 3: [1, 2], 400: [0, 1]}, pd.MultiIndex.from_tuples([(7, 8), (7, 9)]))
    saved(frame, format=form)
    data, label, names = packed(label="last")
    assert (data.tolist(), label, names) == ([[1.5, 1], [2.5, 2]], [0, 1], ["5", "3"])


@pytest.mark.parametrize("labels", [["a", None, "b"], pd.Categorical(["a", None, "b"])])
def test_a_missing_label_is_a_bad_row(saved, labels):
    saved(pd.DataFrame({"x": [1, 2, 3], "label": labels}), format="table")
    with pytest.raises(md.DataError, match=r"row 1.*label is missing"):
        packed()
    assert packed(on_bad_row="skip")[1] == ["a", "b"]


@pytest.mark.parametrize(
    ("column", "form", "message"),
    [
        (KINDS, "fixed", 'pickled.*format="table"'),
        (pd.date_range("2020", periods=9), "fixed", "dates"),
        (pd.date_range("2020", periods=9, tz="UTC"), "table", "dates"),
    ],
)
def test_a_column_that_cannot_be_read_can_be_dropped(saved, column, form, message):
    saved(NUMBERS.assign(extra=column), format=form)
    with pytest.raises(md.DataError, match=f"column 'extra' holds {message}.*--drop 5"):
        packed()
    assert packed(drop="extra", label="n")[1] == list(range(9))
    assert md.inspect("in.h5")["problems"] == []


def test_compound_datasets_as_in_anndata():
    types = [("cell_id", "S4"), ("age", ">i2"), ("umap", "f4", 2), ("kind", h5py.string_dtype())]
    obs = np.array([(f"c{k}", k * k, (k, -k), KINDS[k]) for k in range(9)], types)
    with h5py.File("in.h5", "w") as file:
        file["X"], file["obs"], file["var"] = NUMBERS.to_numpy("f4"), obs, np.zeros(4, [("mean", "f4")])
        file["uns/neighbours"], file["new/codes"], file["new/categories"] = 15, np.int8([1, 0, -1] * 3), ["a", "b"]
    with pytest.raises(md.DataError, match=r"2 tables.*--key"):
        packed()
    data, label, names = packed(key="obs")
    assert (data.tolist(), label, names) == ([[k * k, k, -k] for k in range(9)], KINDS, ["age", "umap 0", "umap 1"])
    data, label, _ = packed(datasets={"data": "X", "label": "obs/kind"})
    assert (data.tolist(), label) == (NUMBERS.to_numpy("f4").tolist(), KINDS)
    assert packed(datasets={"data": "X", "label": "new"})[1] == ["b", "a", ""] * 3
    facts = md.inspect("in.h5")
    assert (facts["problems"], facts["datasets"]["obs/age"]["max"]) == ([], 64)


def test_plain_hdf5_needs_no_packing():
    with h5py.File("in.h5", "w") as file:
        file["data"] = np.ones(3)
    with pytest.raises(md.DataError, match="no packing"):
        packed()
