"""Data that changes: between two runs, and in the middle of one."""

import os

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.data.storage.column import Column
from tests.data.nets import classifier, rows, saved, source, trained, weights

X, Y = rows(3000)


def altered(array, row, value):
    array = array.copy()
    array[row] = value
    return array


def stored(folder, storage, x, y=Y):
    if storage == "memory":
        return x, y
    if storage == "map":
        np.save(folder / "x.npy", x)
        return np.load(folder / "x.npy", mmap_mode="r"), y
    return saved(folder / "a.h5", x, y, **({"chunks": (8, 3), "compression": "gzip"} if storage == "gzip" else {}))


@pytest.mark.parametrize("storage", ["memory", "map", "plain", "gzip"])
@pytest.mark.parametrize("memory", ["ample", "small"])
def test_any_changed_value_makes_another_experiment(tmp_path, request, memory, storage):
    if memory == "small":
        request.getfixturevalue("small_memory")

    def run(x, y=Y):
        return trained(classifier(source(stored(tmp_path, storage, x, y))), 3, snapshots=tmp_path / "run")

    expected = weights(run(X))
    for row in (1, 1234, 2998):
        with pytest.raises(md.SnapshotError, match="values of data differ"):
            run(altered(X, (row, 2), np.nextafter(X[row, 2], np.float32(9))))
    with pytest.raises(md.SnapshotError, match="values of label differ"):
        run(X, altered(Y, 77, 1 - Y[77]))
    with pytest.raises(md.SnapshotError, match="values of data"):
        run(altered(X, 1234, np.nan))
    assert weights(run(X.astype(float), Y.astype(np.float32))) == expected


def test_a_change_that_float32_would_hide_counts(tmp_path):
    def run(times):
        trained(classifier(source((times, Y)), md.Standardize(name="z")), 2, snapshots=tmp_path / "run")

    run(times := 1_700_000_000 + np.arange(9000).reshape(3000, 3) % 60)
    run(times)
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        run(altered(times, (1234, 0), times[1234, 0] + 1))


def test_an_array_changed_between_two_solves_is_noticed(tmp_path):
    x = X.copy()
    solver = md.Solver(classifier(source((x, Y))), md.SGD(0.1), progress=False, snapshots=tmp_path / "run")
    solver.solve(max_iter=2)
    x[1234] = 0
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        solver.solve(max_iter=4)


def jitter(batch, rng):
    return {"data": batch["data"] + rng.normal(size=batch["data"].shape)}


@pytest.mark.parametrize("transform", [None, jitter])
@pytest.mark.parametrize("storage", ["memory", "gzip"])
def test_correcting_a_bad_row_is_the_same_experiment(tmp_path, small_memory, storage, transform):
    def run(x, folder="run"):
        layer = source(stored(tmp_path, storage, x), shuffle=False, transform=transform)
        return trained(classifier(layer), 10, snapshots=tmp_path / folder)

    with pytest.raises(md.DataError, match="row 95 holds NaN"):  # it is in the sample that probes the transform
        run(altered(X, [95, 2500], np.nan))
    assert list((tmp_path / "run").glob("iter_*4.h5"))
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        run(altered(X, 96, 0))
    assert weights(run(X)) == weights(run(X)) == weights(run(X, "unbroken"))
    with pytest.raises(md.SnapshotError, match="values of data differ"):  # by now it has touched the weights
        run(altered(X, 95, 0))


@pytest.mark.parametrize("storage", ["memory", "plain"])
def test_so_is_correcting_a_row_that_the_transform_made_bad(tmp_path, small_memory, storage):
    def run(x, folder="run"):
        layer = source(stored(tmp_path, storage, x), shuffle=False, transform=logarithm)
        return trained(classifier(layer), 10, snapshots=tmp_path / folder)

    def logarithm(batch, rng):
        with np.errstate(divide="ignore"):
            return {"data": np.log(abs(batch["data"]))}

    for _ in range(2):
        with pytest.raises(md.DataError, match=r"made NaN or infinity out of .* row 95,"):
            run(altered(X, 95, 0))
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        run(altered(X, 94, 1))
    assert weights(run(X)) == weights(run(X, "unbroken"))


def test_a_row_that_the_transform_fills_in_is_no_bad_row(tmp_path):
    def run(x):
        layer = source((x, Y), transform=lambda batch, rng: {"data": np.nan_to_num(batch["data"])})
        trained(classifier(layer), 2, snapshots=tmp_path / "run")

    run(gap := altered(X, (1234, 0), np.nan))
    run(gap)
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        run(altered(gap, (1234, 1), 0))


@pytest.mark.parametrize("storage", ["plain", "map"])
def test_huge_files_are_digested_as_read_and_not_again_while_unchanged(tmp_path, small_memory, monkeypatch, storage):
    monkeypatch.setattr("minidl.data.extras.digests.WHOLE_BYTES", 0)
    x, y = rows(40_000)
    data, read, take = stored(tmp_path, storage, x, y), [], Column.take

    def counting(column, numbers, *more):
        read.append(len(numbers) * (column.size > 1))
        return take(column, numbers, *more)

    def run(iterations):
        read.clear()
        trained(classifier(source(data, batch_size=1000, shuffle=False)), iterations, snapshots=tmp_path / "run")
        return sum(read)

    monkeypatch.setattr(Column, "take", counting)
    assert run(2) < 20_000
    run(40)
    assert run(40) < 1000
    data = stored(tmp_path, storage, x, y)
    assert run(40) >= 40_000
    data = stored(tmp_path, storage, altered(x, 1234, 0), y)  # which only the first of these runs has read
    with pytest.raises(md.SnapshotError, match="values of data differ"):
        run(40)


def replace(path):
    saved(path.with_name("new.h5"), X[::-1], Y[::-1]).replace(path)


def rewrite(path):
    times = path.stat()
    with path.open("r+b") as file:
        file.write(saved(path.with_name("new.h5"), X[::-1], Y[::-1]).read_bytes())
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("change", [replace, rewrite, os.remove, "map"])
def test_a_file_that_changes_during_solve_stops_it_before_a_new_row_is_used(tmp_path, small_memory, change):
    data = stored(tmp_path, "map" if change == "map" else "plain", X)
    act = (lambda: np.save(tmp_path / "x.npy", X[::-1])) if change == "map" else lambda: change(data)
    net = classifier(source(data, batch_size=500))
    with pytest.raises(md.DataError, match="while it was in use"):
        trained(
            net,
            1000,
            callbacks=[md.Every(1, lambda solver: solver.iteration == 1 and act())],
            snapshots=tmp_path / "run",
        )
    done = int(max((tmp_path / "run").glob("iter_*.h5")).stem[5:])
    assert weights(net) == weights(trained(classifier(source((X, Y), batch_size=500)), done))


def test_new_permissions_or_links_are_no_change(tmp_path, small_memory):
    path = saved(tmp_path / "a.h5", X, Y)
    acts = {1: lambda: path.chmod(0o400), 20: lambda: os.link(path, tmp_path / "backup.h5")}
    every = md.Every(1, lambda solver: acts.get(solver.iteration, list)())
    net = trained(classifier(source(path, batch_size=500)), 50, callbacks=[every])
    assert weights(net) == weights(trained(classifier(source((X, Y), batch_size=500)), 50))


def test_a_file_that_changes_during_a_pass_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("minidl.data.pipeline.READ_VALUES", 400)
    chunks = source(path := saved(tmp_path / "a.h5", X, Y)).dataset().chunks(100)
    next(chunks)
    replace(path)
    with pytest.raises(md.DataError, match="while it was in use"):
        list(chunks)


def test_the_files_of_a_dataset(tmp_path):
    raw, inner = tmp_path / "raw.bin", saved(tmp_path / "inner.h5", X, Y)
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("inner.h5", "data", X.shape)
    with h5py.File(outer := tmp_path / "outer.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
        file.create_dataset("label", data=Y, external=raw)
    assert set(source(outer).dataset().files) == {outer, inner, raw}
    with h5py.File(inner) as file:
        assert source((stored(tmp_path, "map", X)[0][:, :2], file["label"])).dataset().files == [
            tmp_path / "x.npy",
            inner,
        ]
