import h5py
import numpy as np
import pytest

import minidl as md
from minidl.files import arrays


def test_the_figures_cover_all_rows_of_all_files(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "READ_VALUES", 20)
    x = (1e4 + np.random.default_rng(0).normal(size=(30, 4))).astype(np.float32)
    x[3, 1], x[22, 0] = np.nan, np.inf
    y = np.where(np.arange(30) < 27, -1, 1)
    for name, rows in (("a.h5", slice(20)), ("b.h5", slice(20, 30))):
        with h5py.File(tmp_path / name, "w") as file:
            file["signals/x"], file["y"] = x[rows], y[rows]
    (tmp_path / "list.txt").write_text("a.h5\nb.h5\n")
    facts = md.inspect(tmp_path / "list.txt")
    found, good = facts["datasets"]["signals/x"], x[np.isfinite(x)].astype(float)
    assert (found["shape"], found["type"], found["bad_rows"]) == ([30, 4], "float32", 2)
    figures = [found[key] for key in ("min", "max", "mean", "deviation")]
    assert figures == pytest.approx([good.min(), good.max(), good.mean(), good.std()], rel=1e-9)
    assert found["first_bad_rows"][1].endswith("b.h5, dataset 'signals/x', row 2")
    assert facts["datasets"]["y"]["classes"] == {-1: 27, 1: 3}
    assert "90.0%" in str(facts)
    assert "classes=[-1, 1]" in str(facts)


def test_a_dataset_that_cannot_be_used_is_named_and_the_rest_described(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["good\x1b[2J"], file["rate"], file["gone"] = np.ones(3), 360, h5py.SoftLink("/nowhere")
        file.create_dataset("unwritten", (100, 2), "f4", chunks=(10, 2))
    facts = md.inspect(tmp_path / "a.h5")
    assert list(facts["datasets"]) == ["good\x1b[2J"]
    assert len(facts["problems"]) == 3
    assert "never written" in str(facts)
    assert "\x1b" not in str(facts)


def test_a_table_is_described_as_it_would_be_packed(tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n1,5;2\n;4\n")
    found = md.inspect(tmp_path / "t.csv")["datasets"]["data"]
    assert (found["shape"], found["min"], found["bad_rows"]) == ([2, 2], 1.5, 1)
    assert "t.csv" in found["first_bad_rows"][0]
    assert [each.name for each in tmp_path.iterdir()] == ["t.csv"]


def test_large_numbers_and_missing_labels_are_described_as_stored(tmp_path):
    (tmp_path / "t.csv").write_text("time,label\n1700000001,a\n1700000003,\n")
    found = md.inspect(tmp_path / "t.csv")["datasets"]
    assert (found["data"]["min"], found["data"]["deviation"]) == (1700000001, 1)
    assert (found["label"]["bad_rows"], found["label"]["classes"]) == (1, {"a": 1})


def test_the_dimensions_of_netcdf_are_no_problems(tmp_path):
    pytest.importorskip("netCDF4")
    pytest.importorskip("xarray").Dataset({"data": (("row", "sensor"), np.ones((5, 2)))}).to_netcdf(tmp_path / "x.nc")
    facts = md.inspect(tmp_path / "x.nc")
    assert (list(facts["datasets"]), facts["problems"]) == (["data"], [])


def test_files_of_caffe_and_matlab(public_data):
    found = md.inspect(public_data / "hdf5" / "sample_data.h5")["datasets"]["data"]
    assert (found["shape"], found["min"], found["max"], found["mean"]) == ([10, 8, 6, 5], 0, 2399, 1199.5)
