"""The data layers as users meet them: in a net, with a solver."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md
from tests.data.helpers import numbered, write

X, Y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 3


def classifier(*data, **options):
    layers = [md.InnerProduct(name="ip", output_dim=3), md.SoftmaxLoss(name="loss", bottoms=["ip", "label"])]
    return md.Net([*data, *layers], backend="reference", **options)


def solve(net, iterations, **options):
    return md.Solver(net, md.SGD(0.1, momentum=0.9), progress=False, **options).solve(max_iter=iterations)


@pytest.mark.parametrize(
    ("layer", "arguments", "message"),
    [
        (md.MemoryData, {"data": [X, Y], "batch_size": 0}, "batch_size=0"),
        (md.MemoryData, {"data": [X, Y], "batch_size": 2.5}, "whole number"),
        (md.MemoryData, {"data": [X, Y], "shuffle": "no"}, "True or False"),
        (md.MemoryData, {"data": [X, Y], "on_bad_row": "ignore"}, "'raise' or 'skip'"),
        (md.MemoryData, {"data": [X, Y], "transform": 3}, "a function"),
        (md.MemoryData, {"data": [X, Y], "tops": ["a", "a"]}, "all differ"),
        (md.MemoryData, {"data": [X, Y], "bottoms": "a"}, "no bottoms"),
        (md.MemoryData, {"data": X}, "one array for each"),
        (md.MemoryData, {"data": {"data": X, "labels": Y}}, "Did you mean 'labels'"),
        (md.MemoryData, {"data": "train.h5"}, "use HDF5Data"),
        (md.MemoryData, {"data": (row for row in X)}, "generator.*transform"),
        (md.MemoryData, {"data": [(row for row in X), Y]}, "generator.*transform"),
        (md.HDF5Data, {"source": (row for row in X)}, "generator.*transform"),
        (md.HDF5Data, {"source": X}, "MemoryData"),
        (md.HDF5Data, {"source": []}, "an empty list"),
        (md.HDF5Data, {"source": "a.h5", "datasets": ["x", "y"]}, "a dict from top"),
        (md.HDF5Data, {"source": "a.h5", "datasets": {"labels": "y"}}, "Did you mean 'label'"),
    ],
)
def test_arguments_that_cannot_be_right(layer, arguments, message):
    with pytest.raises(md.ConfigError, match=message):
        layer(**{"name": "d", "batch_size": 4, **arguments})


@pytest.mark.parametrize("shape", [(None, 3), (-1, 3), "3", (0,)])
def test_an_input_needs_the_shape_of_one_row(shape):
    with pytest.raises(md.ConfigError, match="without the row axis"):
        md.Input(name="x", shape=shape)


def test_a_data_layer_is_an_immutable_description(tmp_path):
    mask = Y == 0
    layer = md.MemoryData(name="d", data={"label": Y, "data": X}, batch_size=4, rows=mask)
    mask[:] = True
    assert len(layer.dataset()) == 14 and layer.phase == "train" and layer.data[0] is X
    assert dataclasses.replace(layer, phase="test").data[1] is Y
    assert layer in {layer} and md.HDF5Data(name="d", source=tmp_path / "later.h5", batch_size=1).shuffle


def test_files_from_a_glob_object_are_refused_with_the_fix(tmp_path):
    with pytest.raises(md.ConfigError, match=r"sorted\("):
        md.HDF5Data(name="d", source=tmp_path.glob("*.h5"), batch_size=4)


def test_files_and_arrays_train_alike(tmp_path):
    files = [write(tmp_path / f"{i}.h5", X[i : i + 10], Y[i : i + 10] + 1) for i in range(0, 40, 10)]
    from_files = solve(classifier(md.HDF5Data(name="d", source=files, batch_size=16), classes=[1, 2, 3]), 10)
    from_arrays = solve(classifier(md.MemoryData(name="d", data=[X, Y], batch_size=16)), 10)
    assert np.array_equal(from_files.loss, from_arrays.loss)


def test_a_nan_in_one_file_is_named_before_it_touches_a_weight(tmp_path):
    files = [write(tmp_path / f"{i:02}.h5", X, Y) for i in range(20)]
    with h5py.File(files[13], "a") as file:
        file["data"][22, 1] = np.nan
    layer = md.HDF5Data(name="d", source=files, batch_size=8, shuffle=False)
    stopped, expected = classifier(layer), classifier(layer)
    with pytest.raises(md.DataError, match=r"13\.h5, dataset 'data', row 22 holds NaN"):
        solve(stopped, 100)
    solve(expected, (13 * 40 + 22) // 8)
    assert np.array_equal(stopped.parameters["ip/weight"], expected.parameters["ip/weight"])


def test_skipping_and_a_transform_resume_exactly(tmp_path):
    def jitter(batch, rng):
        return {"data": batch["data"] + rng.normal(size=(8, 3))}

    path = write(tmp_path / "a.h5", np.where(np.arange(40)[:, None] % 9, X, np.nan), Y)
    layer = md.HDF5Data(name="d", source=path, batch_size=8, on_bad_row="skip", transform=jitter)
    unbroken = solve(classifier(layer), 20)
    solve(classifier(layer), 7, snapshots=tmp_path / "run")
    assert np.array_equal(solve(classifier(layer), 20, snapshots=tmp_path / "run").loss, unbroken.loss)


def test_bad_rows_are_counted_in_a_report_and_refused_by_predict(tmp_path):
    data, label = numbered(10)
    data[[3, 9]] = np.inf
    layer = md.HDF5Data(name="d", source=write(tmp_path / "a.h5", data, label), batch_size=4, on_bad_row="skip")
    net = classifier(layer)
    report = net.evaluate(layer)
    assert (report.rows, report.skipped) == (8, 2) and "a.h5" in str(report)
    with pytest.raises(md.DataError, match="row 3 holds infinity"):
        net.predict(layer)


def test_rows_in_both_phases_get_a_warning(tmp_path):
    options = {"source": write(tmp_path / "a.h5", X, Y), "batch_size": 4}
    train = md.HDF5Data(name="train", rows=slice(30), **options)
    with pytest.warns(UserWarning, match="5 of the 15 test rows"):
        classifier(train, md.HDF5Data(name="test", rows=slice(25, None), phase="test", **options))


LARGE = """
import re, sys
import h5py, numpy as np
import minidl as md

folder, storage = sys.argv[1:]
rows, width = 2**19 + 100, 4096
label = (np.arange(rows) * 4 // rows).astype(np.uint8)
patterns = np.repeat(np.eye(4, dtype=np.uint8), width // 4, axis=1)
if storage == "memory map":
    with open(f"{folder}/data.raw", "wb") as file:
        for start in range(0, rows, 4096):
            patterns[label[start : start + 4096]].tofile(file)
    x = np.memmap(f"{folder}/data.raw", np.uint8, "r", shape=(rows, width))
    layer = md.MemoryData(name="train", data=[x, label], batch_size=64)
else:
    x = f"{folder}/data.h5"
    chunks = {"plain": None, "gzip": (16, width), "tall gzip": (8192, 64)}[storage]
    with h5py.File(x, "w") as file:
        file["label"] = label
        data = file.create_dataset("data", (rows, width), np.uint8, chunks=chunks, compression=chunks and 1)
        for start in range(0, rows, 8192):
            data[start : start + 8192] = patterns[label[start : start + 8192]]
    layer = md.HDF5Data(name="train", source=x, batch_size=64)

scores = md.InnerProduct(name="scores", output_dim=4)
net = md.Net([layer, scores, md.SoftmaxLoss(name="loss", bottoms=["scores", "label"])], backend="cpu")
history = md.Solver(net, md.SGD(1e-3), progress=False).solve(epochs=1)
assert history.loss[1000:].max() < 0.01  # batches in the order of the file would meet each class as a surprise
assert np.array_equal(net.classify(x), label)
assert net.evaluate(layer).confusion.trace() == rows
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak memory from /proc")
@pytest.mark.parametrize("storage", ["plain", "gzip", "tall gzip", "memory map"])
def test_over_two_gigabytes_and_2_to_the_31_values_in_under_one_gigabyte(tmp_path, storage):
    try:
        result = subprocess.run([sys.executable, "-c", LARGE, tmp_path, storage], capture_output=True, text=True)
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
    assert result.returncode == 0, result.stderr
    print(f"peak: {int(result.stdout) // 1000} MB")
    assert int(result.stdout) * 1024 < 1e9
