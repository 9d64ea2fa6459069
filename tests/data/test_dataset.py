import tracemalloc

import h5py
import numpy as np
import pytest

from minidl import ConfigError, DataError, HDF5Data, MemoryData
from minidl.data import Reading, as_dataset
from tests.data.helpers import TOPS, batches, in_memory, numbered, on_disk, whole, write


@pytest.mark.parametrize(
    "rows",
    [slice(2, 7), slice(None, None, -3), slice(-4, 99), range(3), [7, 1, 1, -1], [4], np.arange(10) % 3 == 0, [3, 3]],
    ids=str,
)
def test_rows_select_as_numpy_does(rows):
    assert whole(in_memory(*numbered(10), rows=rows))[:, 0].tolist() == np.arange(10)[rows].tolist()


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([0, 10], ConfigError, "asks for row 10"),
        ([True, False], ConfigError, "mask in rows= has 2"),
        ([0, 1] * 5, ConfigError, "astype"),
        ([0.5], ConfigError, "must be a slice"),
        (5, ConfigError, "must be a slice"),
        (slice(0, 8.0), ConfigError, "must be a slice"),
        (slice(10, None), DataError, "picks none"),
        ([], DataError, "picks none"),
    ],
)
def test_rows_that_cannot_be_right(rows, error, message):
    with pytest.raises(error, match=message):
        in_memory(*numbered(10), rows=rows)


def test_chunks_count_each_row_once_across_reads(monkeypatch):
    monkeypatch.setattr("minidl.data.pipeline.READ_VALUES", 40)
    data, label = numbered(53)
    bad = [0, 11, *range(20, 30), *range(49, 53)]
    data[bad] = np.nan
    chunks = list(in_memory(data, label, skip_bad_rows=True).chunks(4))
    assert all(1 <= chunk.rows == len(chunk.arrays["label"]) <= 4 for chunk in chunks)
    assert [row[0] for chunk in chunks for row in chunk.arrays["data"]] == sorted(set(range(53)) - set(bad))


def test_shared_rows(tmp_path):
    a, b = (write(tmp_path / name, *numbered(10)) for name in ("a.h5", "b.h5"))
    (tmp_path / "link.h5").symlink_to(b)
    assert on_disk(a).shared_rows(on_disk(b)) == 0
    assert on_disk([a, b], rows=slice(14)).shared_rows(on_disk(tmp_path / "link.h5")) == 4
    assert on_disk(a, rows=[0, 2, 7]).shared_rows(on_disk(a, rows=slice(0, 10, 2))) == 2
    data, label = numbered(10)
    assert in_memory(data, label, rows=slice(6)).shared_rows(in_memory(data, label, rows=slice(4, 10))) == 2
    assert in_memory(data[:6], label[:6]).shared_rows(in_memory(data[6:], label[6:])) == 0
    assert in_memory(data[:8], label[:8]).shared_rows(in_memory(data[5:], label[5:])) == 3
    assert in_memory(data, label).shared_rows(in_memory(data.copy(), label)) == 0


def test_sliding_windows_are_never_copied_whole():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(500_000, dtype=np.float32), 1000)  # 2 GB, as rows
    tracemalloc.start()
    try:
        taken = batches(in_memory(windows, np.zeros(len(windows)), batch_size=8), 20)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert (np.diff(taken) == 1).all()


def test_a_closed_h5py_dataset(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", *numbered(5))) as file:
        arrays = file["data"], file["label"]
        dataset = in_memory(*arrays)
    for use in (lambda: whole(dataset), lambda: in_memory(*arrays)):
        with pytest.raises(DataError, match="has been closed"):
            use()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], 3], "same number of axes"),
        (np.zeros((5, 2)), r"transposed.*\.T"),
        (np.zeros((3, 4)), "same number of rows"),
        (np.ma.masked_equal([[1, 2], [3, -999]], -999), "row 1 holds NaN"),
        (np.array([[1, 2], [None, 3]]), "row 1 holds NaN"),
        (None, "a single value or none"),
    ],
)
def test_arrays_that_cannot_be_used(data, message):
    with pytest.raises(DataError, match=message):
        whole(in_memory(data, [0, 1]))


def test_each_form_of_x(tmp_path):
    data, label = numbered(5)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["data"] = data
    layers = [HDF5Data(source=path, batch_size=2), MemoryData(data=[data, label], batch_size=2)]
    with h5py.File(path) as file:
        for x in [data, data.tolist(), {"data": data, "note": None}, file["data"], file, path, [str(path)], *layers]:
            dataset = as_dataset(x, ["data"])
            assert list(dataset.shapes) == ["data"] and (whole(dataset) == data).all()
    assert (whole(as_dataset((data, label), TOPS, scoring=True), "label") == label).all()


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.zeros((2, 2)), ConfigError, "Give a dict"),
        ({"data": [1], "labels": [1]}, DataError, "Did you mean 'labels'"),
        ((row for row in [1]), ConfigError, "generator.*transform"),
    ],
)
def test_x_that_lacks_something(x, error, message):
    with pytest.raises(error, match=message):
        as_dataset(x, TOPS)


def test_a_bad_row_is_skipped_in_scoring_but_never_in_predicting():
    layer = MemoryData(data=[[[1.0], [np.nan]], [0, 1]], batch_size=2, on_bad_row="skip")
    assert len(whole(as_dataset(layer, TOPS, scoring=True))) == 1
    with pytest.raises(DataError, match="row 1 holds NaN"):
        whole(as_dataset(layer, ["data"]))


def test_a_bare_source_is_read_as_the_nets_layers_read_theirs(tmp_path):
    data, label = numbered(5)
    with h5py.File(path := tmp_path / "a.mat", "w") as file:
        file["X"], file["label"] = data.T, label
    reading = on_disk(path, datasets={"data": "X"}, matlab=True).reading
    assert (whole(as_dataset(path, TOPS, [reading, reading], scoring=True)) == data).all()
    for other, message in [(Reading({"data": "Y"}, True), "'X', 'Y'"), (Reading({"data": "X"}), "matlab=True")]:
        with pytest.raises(ConfigError, match=f"{message}.*Give a data layer"):
            as_dataset(path, ["data"], [reading, other])


def test_a_file_split_by_rows_is_not_scored_whole(tmp_path):
    path, other = (write(tmp_path / name, *numbered(5)) for name in ("a.h5", "b.h5"))
    readings = [on_disk(path, rows=slice(3)).reading]
    with pytest.raises(ConfigError, match=r"split .*a\.h5 by rows=.*Give a data layer"):
        as_dataset(tmp_path / "*.h5", TOPS, readings, scoring=True)
    assert len(as_dataset(path, ["data"], readings)) == len(as_dataset(other, TOPS, readings, scoring=True)) == 5


@pytest.mark.parametrize("count", [2, 3, 9])
def test_shards_of_a_pass_transform_each_row_once_and_as_one_process_does(count):
    def transform(batch, rng):
        seen.extend(batch["data"][:, 0].tolist())
        return {"data": batch["data"] + rng.random()}

    seen = []
    dataset = in_memory(*numbered(23), batch_size=4, transform=transform)
    expected = whole(dataset)
    seen.clear()
    chunks = [chunk for rank in range(count) for chunk in dataset.changed(shard=(rank, count)).chunks(7)]
    assert np.array_equal(np.concatenate([chunk.arrays["data"] for chunk in chunks]), expected)
    assert seen == list(range(23))


def test_too_few_arrays_are_counted():
    x = np.zeros((4, 2))
    for given, message in [([x, x], "A list of 2 was given, but 3 arrays"), (x, "One array was given, but 3")]:
        with pytest.raises(ConfigError, match=message):
            as_dataset(given, ["a", "b", "label"], scoring=True)
