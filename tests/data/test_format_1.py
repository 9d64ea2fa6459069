"""A model or run of format 1 reads its data as it did then. Version 0.1 wrote the files, with `run(…, 5)` and 10."""

import shutil
from pathlib import Path

import h5py
import numpy as np

import minidl as md
from tests.data.nets import classifier, saved, source, trained

FOLDER = Path(__file__).with_name("format_1")


def packed(folder):
    """All that is read differently now: a scale, a fill value, Unix times, a gap to fill in, and zeros at the end."""
    numbers = np.arange(200)
    x, y = np.c_[numbers * 37 % 101, 1_700_000_030 + numbers % 60, numbers % 7].astype(float), numbers % 2
    x[3, 0], x[150:], y[150:] = np.nan, 0, 0
    with h5py.File(path := saved(folder / "a.nc", x, y), "a") as file:
        file["data"].attrs.update({"scale_factor": 0.5, "_FillValue": 6.0})
    return path


def run(folder, iterations):
    layer = source(
        packed(folder), on_bad_row="skip", transform=lambda batch, rng: {"data": np.nan_to_num(batch["data"])}
    )
    return trained(classifier(layer, md.Standardize(name="z")), iterations, snapshots=folder / "run")


def test_a_run_goes_on_as_it_began_through_later_snapshots_too(tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(FOLDER / "iter_000005.h5", tmp_path / "run")
    run(tmp_path, 7)
    net, expected = run(tmp_path, 10), np.load(FOLDER / "weight_after_10.npy")
    assert np.allclose(net.parameters["scores/weight"], expected, rtol=1e-9)
    x = np.arange(15.0).reshape(5, 3)
    with h5py.File(path := saved(tmp_path / "b.nc", x, np.zeros(5)), "a") as file:
        file["data"].attrs["scale_factor"] = 0.5
    for each in (net, md.load(tmp_path / "run", "reference"), md.load(FOLDER / "iter_000005.h5", "reference")):
        for given in (path, source(path)):
            assert np.array_equal(each.predict(given, "z"), each.predict(x, "z"))


def test_its_weights_bring_raw_values_to_another_net(tmp_path):
    net = classifier(source(packed(tmp_path), rows=slice(4, 100)), md.Standardize(name="z"))
    net.load_weights(FOLDER / "iter_000005.h5")
    with h5py.File(tmp_path / "a.nc") as file:
        assert np.array_equal(net.predict(net.layers[0], "z"), net.predict(file["data"][4:100], "z"))
