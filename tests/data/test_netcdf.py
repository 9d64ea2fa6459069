"""Packed and missing values, against xarray and netCDF4."""

import h5py
import numpy as np
import pytest

import minidl as md
from tests.data.nets import classifier, rows, source, trained, values, weights

xarray, netCDF4 = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")

X, Y = rows()


def written(path, x=X, y=Y, label=None, **encoding):
    table = xarray.Dataset({"data": (("row", "column"), x), "label": ("row", y)})
    table.to_netcdf(path, encoding={"data": encoding, "label": label or {}})
    return path


def by_xarray(path, **options):
    return xarray.load_dataset(path, **options)["data"].to_numpy().astype(np.float32)


PACKINGS = [
    {"dtype": "i2", "scale_factor": 0.001, "add_offset": 5.0, "_FillValue": -32768},
    {"dtype": "i2", "scale_factor": np.float32(0.01), "add_offset": np.float32(-2), "_FillValue": -1, "zlib": True},
    {"dtype": "i4", "scale_factor": 1e-6, "_FillValue": 0},
    {"dtype": "u1", "scale_factor": 0.05, "add_offset": -6.0, "_FillValue": 255},
    {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.05, "add_offset": -6.0, "_FillValue": -1},
    {"dtype": "f4", "add_offset": 273.15},
]


def test_packed_shards_give_xarrays_values(tmp_path):
    x = np.where(abs(X + 2.01) < 0.02, 0, X)  # so that no value is packed as the fill
    paths = [written(tmp_path / f"{index}.nc", x + 1e-3, **packing) for index, packing in enumerate(PACKINGS)]
    expected, labels = np.concatenate([by_xarray(path) for path in paths]), np.tile(Y, len(paths))
    assert np.array_equal(values(source(paths)), expected)
    assert weights(trained(classifier(source(paths)))) == weights(trained(classifier(source((expected, labels)))))
    for library in (netCDF4.Dataset, h5py.File):
        with library(paths[0]) as file:
            assert np.array_equal(values(source((file["data"], file["label"]))), expected[: len(X)])


@pytest.mark.parametrize("decode", [True, False])
def test_a_model_reads_as_it_was_trained(tmp_path, decode):
    path = written(tmp_path / "a.nc", **PACKINGS[0])
    classifier(source(path, decode=decode)).save(tmp_path / "model.h5")
    net = md.load(tmp_path / "model.h5", "reference")
    assert np.array_equal(net.predict(path, "scores"), net.predict(by_xarray(path, mask_and_scale=decode), "scores"))
    with h5py.File(path) as file:
        assert np.array_equal(net.predict(file["data"], "scores"), net.predict(path, "scores"))


def with_gaps(path, dtype, **attributes):
    """Row 7 has one masked value, and row 9 is never written."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", 20), file.createDimension("column", 3)
        data = file.createVariable("data", dtype, ("row", "column"), fill_value=attributes.pop("_FillValue", None))
        data.setncatts(attributes)
        x = np.ma.masked_equal(np.arange(60).reshape(20, 3), 22)
        data[:9], data[10:] = x[:9], x[10:]
        file.createVariable("label", "i4", ("row",))[:] = Y[:20]
    return path


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        *[(dtype, {}) for dtype in ("f4", "f8", "i2", "i4", "i8")],
        ("f4", {"_FillValue": -999.9}),
        ("f4", {"missing_value": np.float32(-999.9)}),
        ("f8", {"missing_value": 1e20}),
        ("i1", {"_FillValue": -1}),
        ("i2", {"_FillValue": -9999, "scale_factor": 0.5}),
    ],
)
def test_fill_values_are_missing_values(tmp_path, dtype, attributes):
    path = with_gaps(tmp_path / "a.nc", dtype, **attributes)
    with pytest.raises(md.DataError, match=r"row 7 holds NaN \(or a fill value.* at index \(1,\)"):
        values(source(path))
    assert (values(source(path, on_bad_row="skip"))[:, 0] / 3).tolist() == [*range(7), 8, *range(10, 20)]


def test_bytes_have_no_default_fill_and_whole_labels_stay_whole(tmp_path):
    path, seen = written(tmp_path / "a.nc", np.full((200, 3), 255, np.uint8), Y + 2**60), set()
    assert (values(source(path)) == 255).all()
    classifier(source(path, transform=lambda batch, rng: seen.add(batch["label"].dtype)), classes=[2**60, 2**60 + 1])
    assert seen == {np.dtype(np.int64)}


def test_a_filled_label_is_missing_unless_the_loss_ignores_it(tmp_path):
    y = np.where(np.arange(200) % 4, Y, -1)
    path = written(tmp_path / "a.nc", y=y, label={"dtype": "i2", "_FillValue": -1})
    with pytest.raises(md.DataError, match="'label', row 0 holds NaN"):
        classifier(source(path))
    assert classifier(source((X, Y))).evaluate(source(path, on_bad_row="skip")).skipped == 50
    from_file, from_arrays = (trained(classifier(source(data), ignore_label=-1)) for data in (path, (X, y)))
    assert weights(from_file) == weights(from_arrays)
    assert from_file.evaluate(path)["loss"] == from_arrays.evaluate((X, y))["loss"]


def test_a_scale_that_is_not_one_number(tmp_path):
    path = written(tmp_path / "a.nc")
    with netCDF4.Dataset(path, "a") as file:
        file["data"].scale_factor = [1.0, 2.0, 3.0]
    with pytest.raises(md.DataError, match=r"not one number.*decode=False"):
        values(source(path))
    assert np.array_equal(values(source(path, decode=False)), X)
