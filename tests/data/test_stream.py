import gc
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from minidl import BackendError, ConfigError, DataError, system
from minidl.data import Labels, TrainingData
from tests.data.helpers import batches, differences, in_memory, numbered, on_disk, row_numbers, streamed, whole, write


def add_noise(batch, rng):
    batch["data"] += rng.normal(size=batch["data"].shape)
    return batch


def test_batches_run_on_across_epochs_in_the_order_of_the_rows():
    assert row_numbers(in_memory(*numbered(5), batch_size=3, shuffle=False), 3).tolist() == [
        [0, 1, 2],
        [3, 4, 0],
        [1, 2, 3],
    ]


def test_fewer_rows_than_a_batch():
    epochs = row_numbers(in_memory(*numbered(3), batch_size=8), 3).reshape(8, 3)
    assert (np.sort(epochs) == [0, 1, 2]).all()


def test_batches_are_contiguous_float32_and_labels_stay_with_their_rows():
    data, label = numbered(100)
    with streamed(in_memory(np.asfortranarray(data, np.float64), label, batch_size=6)) as stream:
        for most in [1, 5, 3, 100, 100]:
            arrays = stream.take(steps := min(most, stream.ready()))
            assert (arrays["data"].shape, arrays["label"].shape) == ((steps, 6, 3), (steps, 6))
            assert all(array.dtype == np.float32 and array.flags.c_contiguous for array in arrays.values())
            assert (arrays["data"][..., 0] % 3 == arrays["label"]).all()


def test_a_batch_in_use_is_not_overwritten_by_prefetch():
    with streamed(in_memory(*numbered(5000), batch_size=4)) as stream:
        for _ in range(12):
            array = stream.take(stream.ready())["data"]
            before = array.copy()
            threading.Event().wait(0.005)
            assert (array == before).all()


@pytest.mark.parametrize("transform", [None, add_noise])
@pytest.mark.parametrize("shuffle", [True, False])
def test_any_start_step_count_or_part_gives_the_same_batches(tmp_path, small_memory, shuffle, transform):
    data, label = numbered(3000)
    data[[5, 6, 700, 2999]] = np.nan
    options = {"batch_size": 50, "shuffle": shuffle, "transform": transform, "skip_bad_rows": True}
    dataset = on_disk(write(tmp_path / "a.h5", data, label), **options)
    expected = batches(dataset, 150)
    assert np.isfinite(expected).all()
    assert (batches(dataset, 150, most=1) == expected).all()
    for start in [1, 19, 20, 59, 60, 140]:
        assert (batches(dataset, 10, start=start) == expected[start : start + 10]).all()
    for part in [slice(0, 17), slice(17, 50), slice(1, None, 3), slice(0, 0)]:
        assert np.array_equal(batches(dataset, 150, part=part), expected[:, part])
    assert (batches(dataset, 5, seed=1) == expected[:5]).all() == (not shuffle and transform is None)


@pytest.mark.parametrize("rows", [None, slice(100, None, 2), np.random.default_rng(0).permutation(3000)[:2500]])
@pytest.mark.parametrize("memory", ["small", "ample"])
def test_the_same_rows_give_the_same_batches_and_fingerprint_however_stored(tmp_path, request, memory, rows):
    if memory == "small":
        request.getfixturevalue("small_memory")
    data, label = numbered(3000)
    np.save(tmp_path / "data.npy", data)
    options = {"batch_size": 32, "rows": rows}
    shards = [write(tmp_path / f"{n}.h5", *numbered(n, first)) for first, n in [(0, 7), (7, 0), (7, 1), (8, 2992)]]
    with h5py.File(write(tmp_path / "open.h5", data, label)) as file:
        reference, *others = [
            in_memory(data, label, **options),
            in_memory(np.load(tmp_path / "data.npy", mmap_mode="r"), label[:, None].astype(float), **options),
            in_memory(file["data"], file["label"], **options),
            on_disk(write(tmp_path / "plain.h5", data.astype(">i2"), label[None]), **options),
            on_disk(write(tmp_path / "gzip.h5", data, label, chunks=(4, 3), compression="gzip"), **options),
            on_disk(write(tmp_path / "tall.h5", data, label, chunks=(1000, 1), compression="gzip"), **options),
            on_disk(write(tmp_path / "matlab.h5", data.T, label), matlab=True, **options),
            on_disk(shards, **options),
        ]
        expected = batches(reference, 200)
        chosen = np.arange(3000)[slice(None) if rows is None else rows]
        assert sorted(expected[..., 0].ravel()[: len(chosen)]) == sorted(chosen)
        for dataset in others:
            assert whole(dataset)[:, 0].tolist() == chosen.tolist()
            assert (batches(dataset, 200) == expected).all()
            assert differences(reference, dataset) == []


def test_very_large_rows_are_read_with_no_window(tmp_path, small_memory, monkeypatch):
    monkeypatch.setattr("minidl.data.sampler.HELD_VALUES", 5000)
    data, label = numbered(200, width=500)
    expected = batches(in_memory(data, label, batch_size=16), 40)
    assert (batches(on_disk(write(tmp_path / "a.h5", data, label), batch_size=16), 40) == expected).all()


@pytest.mark.parametrize("layout", ["sorted in gzip chunks", "one class for each file"])
def test_batches_are_well_mixed(tmp_path, small_memory, layout):
    data, label = numbered(20_000)[0], np.arange(20_000) // 5000
    if layout == "sorted in gzip chunks":
        source = write(tmp_path / "a.h5", data, label, chunks=(8, 3), compression="gzip")
    else:
        source = [write(tmp_path / f"{k}.h5", data[label == k], label[label == k]) for k in range(4)]
    shares = (batches(on_disk(source, batch_size=100), 200, "label")[..., None] == np.arange(4)).mean(axis=1)
    assert shares.min() > 0.05
    assert shares.std() < 1.1 * np.sqrt(0.25 * 0.75 / 100)  # the spread of a full shuffle


def test_a_bad_row_raises_when_its_batch_is_due_and_names_file_dataset_and_row(tmp_path):
    data, label = numbered(100, first=100)
    data[57, 2] = np.nan
    files = [write(tmp_path / "good.h5", *numbered(100)), write(tmp_path / "bad.h5", data, label)]
    with streamed(on_disk(files, batch_size=4, shuffle=False)) as stream:
        while stream.iteration < 157 // 4:
            assert np.isfinite(stream.take(stream.ready())["data"]).all()
        for _ in range(2):
            with pytest.raises(DataError, match=r"bad\.h5, dataset 'data', row 57 holds NaN at index \(2,\)"):
                stream.ready()
        assert stream.iteration == 157 // 4


def test_a_skipped_row_gives_way_to_the_next_good_one_and_is_counted():
    data, label = numbered(8)
    data[[2, 3, 7]] = np.inf
    dataset = in_memory(data, label, batch_size=4, shuffle=False, skip_bad_rows=True)
    assert row_numbers(dataset, 2).tolist() == [[0, 1, 4, 4], [4, 5, 6, 0]]
    assert batches(dataset, 2, "label").tolist() == [[0, 1, 1, 1], [1, 2, 0, 0]]
    with streamed(dataset) as stream:
        counts = [stream.take(1) and stream.skipped for _ in range(4)]
        assert counts == [2, 3, 5, 6]
        assert "row 2 holds infinity" in stream.first_skipped


def test_nothing_but_bad_rows_is_an_error_even_when_skipping():
    dataset = in_memory(np.full((9, 2), np.nan), np.zeros(9), skip_bad_rows=True)
    with pytest.raises(DataError, match="all 9 rows"):
        batches(dataset, 1)
    with pytest.raises(DataError, match="All 9 rows"):
        whole(dataset)


def test_a_transform_gets_the_users_labels_and_may_change_shapes_and_labels():
    recording = np.arange(1000.0)

    def cut(batch, rng):
        return {"data": recording[batch["data"][:, None] + np.arange(5)], "label": batch["label"] == "odd"}

    starts = np.arange(900)
    dataset = in_memory(starts, np.where(starts % 2, "odd", "even"), batch_size=8, transform=cut)
    dataset = dataset.with_labels({"label": Labels(2)})
    assert dataset.shapes == {"data": (5,), "label": ()}
    assert dataset.class_counts["label"].tolist() == [450, 450]
    windows = batches(dataset, 3)
    assert (np.diff(windows) == 1).all()
    assert (windows[..., 0] % 2 == batches(dataset, 3, "label")).all()


def test_a_transform_draws_anew_for_each_batch_and_leaves_the_source_alone():
    data = np.zeros((4, 3), np.float32)
    dataset = in_memory(data, np.zeros(4), batch_size=4, transform=add_noise)
    assert len(np.unique(batches(dataset, 10))) == 120
    assert whole(dataset).any() and TrainingData(dataset).sample()["data"].any()
    assert not data.any()


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda batch, rng: batch["data"], ConfigError, "must return a dict"),
        (lambda batch, rng: {"Data": batch["data"]}, ConfigError, r"not the keys \['Data'\]"),
        (lambda batch, rng: {"data": batch["data"][:2]}, DataError, "keep the batch's 4 rows"),
        (lambda batch, rng: {"data": np.fft.fft(batch["data"])}, DataError, "real numbers"),
        (lambda batch, rng: {"data": batch["data"][:, : rng.integers(1, 4)]}, DataError, "the same shape"),
        (lambda batch, rng: {"data": np.where(batch["data"] == 7, np.nan, 0)}, DataError, "made NaN .* row 7,"),
        (lambda batch, rng: {"data": batch["data"] * (1 // (int(batch["data"][0, 0]) - 8))}, ZeroDivisionError, ""),
    ],
)
def test_faults_of_a_transform(transform, error, message):
    with pytest.raises(error, match=message or None):
        batches(in_memory(*numbered(20), batch_size=4, shuffle=False, transform=transform), 20)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="counts handles in /proc")
def test_no_thread_or_handle_outlives_a_stream(tmp_path, small_memory):
    def in_use():
        gc.collect()
        return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))

    data, label = numbered(3000)
    data[1500] = np.nan
    paths = [write(tmp_path / "a.h5", data, label), write(tmp_path / "b.h5", data, label, chunks=(900, 1))]
    before = in_use()
    for path in paths * 5:
        streamed(on_disk(path)).close()
        next(on_disk(path, skip_bad_rows=True).chunks(1))
        with pytest.raises(DataError):
            batches(on_disk(path), 100)
    assert in_use() == before


def test_a_closed_stream_refuses_to_give_more():
    with streamed(in_memory(*numbered(9))) as stream:
        stream.close()
    with pytest.raises(ConfigError, match="closed"):
        stream.take(1)


def test_one_dataset_serves_several_threads(tmp_path, small_memory):
    dataset = on_disk(write(tmp_path / "a.h5", *numbered(3000), chunks=(4, 3), compression="gzip"))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: batches(dataset, 100), range(3)))
    assert all((result == batches(in_memory(*numbered(3000)), 100)).all() for result in results)


def send_batches(dataset, pipe):
    pipe.send(batches(dataset, 60))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_can_use_a_dataset_while_its_parent_streams(tmp_path, request, method):
    if method == "fork":  # a spawned child would not share the patched sizes
        request.getfixturevalue("small_memory")
    files = [write(tmp_path / f"{rows}.h5", *numbered(2000), chunks=(rows, 3), compression="gzip") for rows in (4, 999)]
    dataset, context = on_disk(files), multiprocessing.get_context(method)
    expected = batches(dataset, 60)
    receiver, sender = context.Pipe(duplex=False)
    with streamed(dataset, 1):
        child = context.Process(target=send_batches, args=(dataset, sender), daemon=True)
        child.start()
        assert receiver.poll(60)
        assert (receiver.recv() == expected).all()
    child.join()
    assert (batches(pickle.loads(pickle.dumps(dataset)), 60) == expected).all()


def test_a_thread_that_cannot_start_is_minidls_own_error(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(BackendError, match="ulimit"):
        batches(in_memory(*numbered(9)), 2)


@pytest.mark.parametrize("transform", [None, add_noise])
def test_many_threads_give_the_same_batches_up_to_a_bad_row(tmp_path, small_memory, monkeypatch, transform):
    monkeypatch.setattr("minidl.data.storage.layouts.LEAST_CHUNK_BYTES", 0)
    monkeypatch.setattr("minidl.data.storage.column.TASK_VALUES", 100)
    data, label = numbered(6000)
    options = {"batch_size": 50, "transform": transform}
    expected = batches(in_memory(data, label, **options), 100)
    data[row_numbers(in_memory(data, label, batch_size=50), 1, start=100)[0, 7]] = np.nan
    dataset = on_disk(write(tmp_path / "a.h5", data, label, chunks=(8, 3), compression="gzip"), **options)
    found = []
    with TrainingData(dataset).stream(0, values=500, threads=16) as stream, pytest.raises(DataError, match="NaN"):
        while True:
            found += list(stream.take(stream.ready())["data"].copy())
    assert np.array_equal(found, expected)


def test_a_part_of_each_batch_reads_only_its_own_rows(tmp_path, small_memory, monkeypatch):
    monkeypatch.setattr("minidl.data.sampler.WINDOW_VALUES", 2**18)
    data, label = numbered(4000, width=512)
    expected = batches(in_memory(data, label, batch_size=40), 100)[:, 10:20]
    training, counts, read_at = (
        TrainingData(on_disk(write(tmp_path / "a.h5", data, label), batch_size=40), False),
        [],
        system.read_at,
    )
    monkeypatch.setattr(system, "read_at", lambda *given: counts.append(count := read_at(*given)) or count)
    with training.stream(0, 0, slice(10, 20), values=1) as stream:
        assert all(np.array_equal(stream.take(1)["data"][0], batch) for batch in expected)
    # An epoch has 8 windows, and 2 more may be read ahead. Labels are so small that each window reads across them all.
    assert data.nbytes / 4 <= sum(counts) < (8 + 2) * (data.nbytes / 8 / 4 + label.nbytes) * 1.05


def test_a_transform_may_reuse_a_buffer_and_is_called_in_order():
    buffer, firsts = np.empty((50, 3), np.float32), []

    def through_buffer(batch, rng):
        buffer[:] = batch["data"]
        threading.Event().wait(0.0002)
        firsts.append(buffer[0, 0])
        return {"data": buffer}

    training = TrainingData(in_memory(*numbered(3000), batch_size=50, shuffle=False, transform=through_buffer))
    for meddles in (False, True):
        found, firsts[:] = [], []
        with training.stream(0, values=500, threads=16) as stream:
            while stream.iteration < 60:
                arrays = stream.take(stream.ready())
                if meddles:  # as a snapshot does
                    training.sample()
                found += arrays["data"][..., 0].ravel().tolist()
        assert found[:3000] == list(range(3000))
        assert meddles or firsts[:60] == list(range(0, 3000, 50))


def test_a_rank_digests_the_windows_in_which_only_others_have_batches(tmp_path, small_memory, monkeypatch):
    monkeypatch.setattr("minidl.data.extras.digests.WHOLE_BYTES", 0)
    data, label = numbered(1280, width=63)  # twenty windows of 64 rows
    options = {"batch_size": 32, "shuffle": False, "transform": add_noise}
    training = TrainingData(on_disk(write(tmp_path / "a.h5", data, label), **options))
    first_of_four = SimpleNamespace(rank=0, count=4, part=lambda *_: slice(8), all_to_all=lambda sent: sent[:1] * 4)
    with training.stream(0, peers=first_of_four) as stream:
        while stream.iteration < 32:
            stream.take(stream.ready())
    data[300] += 1
    changed = TrainingData(on_disk(write(tmp_path / "b.h5", data, label), **options))
    assert "row 300" in changed.differences(training.fingerprint())[0]
