import contextlib
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from minidl import DataError
from minidl.data import Labels, TrainingData, from_hdf5
from tests.data.helpers import batches, in_memory, numbered, on_disk, row_numbers, streamed, whole, write


@pytest.fixture(scope="module")
def thousand_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return [write(folder / f"{index:04}.h5", *numbered(2, first=2 * index)) for index in range(1000)]


def without_label(path):
    with h5py.File(path, "w") as file:
        file["data"] = numbered(2)[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "line 901: there is no file .*shard.h5"),
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "shard.h5 cannot be read.*truncated"),
        (lambda path: path.write_bytes(b""), "shard.h5 is not an HDF5 file"),
        (without_label, "shard.h5 has no dataset 'label'"),
        (lambda path: write(path, *numbered(2, width=4)), r"shard.h5, dataset 'data' has rows of shape \(4,\).*\(3,\)"),
        (lambda path: write(path, numbered(2)[0], [0, 1, 2, 0]), "shard.h5.*same number of rows"),
    ],
)
def test_a_bad_shard_is_named_on_opening(tmp_path, thousand_shards, spoil, message):
    spoil(shard := write(tmp_path / "shard.h5", *numbered(2)))
    (tmp_path / "list.txt").write_text("\n".join(map(str, [*thousand_shards[:900], shard, *thousand_shards[901:]])))
    with pytest.raises(DataError, match=message):
        on_disk(tmp_path / "list.txt")


def test_more_shards_than_files_may_be_open(thousand_shards, small_memory):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert sorted(row_numbers(on_disk(thousand_shards, batch_size=100), 20).ravel()) == list(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_empty_shards_are_passed_over_but_some_rows_are_needed(tmp_path):
    empty = write(tmp_path / "empty.h5", np.zeros(0), np.zeros(0))
    assert whole(on_disk([empty, write(tmp_path / "a.h5", *numbered(2)), empty])).shape == (2, 3)
    with pytest.raises(DataError, match="no rows"):
        on_disk([empty, empty])


def test_a_missing_dataset_gets_a_list_of_those_in_the_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["Data"], file["meta/y"] = numbered(5)
        file["lost"] = h5py.ExternalLink("nowhere.h5", "/x")
    with pytest.raises(DataError, match=r"no dataset 'data'.*'Data' \(5, 3\), 'meta/y' \(5,\).*Did you mean 'Data'"):
        on_disk(tmp_path / "a.h5")
    for path, message in [
        ("meta", "In a group, each dataset counts as a row"),
        ("lost", "a broken link"),
        ("Data/x", "no dataset"),
    ]:
        with pytest.raises(DataError, match=message):
            on_disk(tmp_path / "a.h5", datasets={"data": path, "label": "meta/y"})
    assert len(on_disk(tmp_path / "a.h5", datasets={"data": "Data", "label": "/meta/y"})) == 5


def test_a_dataset_behind_an_external_link(tmp_path):
    write(tmp_path / "real.h5", *numbered(5))
    with h5py.File(tmp_path / "links.h5", "w") as file:
        for name in ("data", "label"):
            file[name] = h5py.ExternalLink("real.h5", name)
    assert (whole(on_disk(tmp_path / "links.h5")) == numbered(5)[0]).all()


DTYPES = ["u1", "i2", "f2", "f8", "?", ">f4", ">u2", ">f8", "i8", "u8"]


@pytest.mark.parametrize("dtypes", [*([dtype] for dtype in DTYPES), DTYPES, ["i1", "u1", "?"]], ids=" ".join)
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=["plain", "gzip"])
def test_every_numeric_type_reads_as_float32(tmp_path, dtypes, storage):
    shards = [np.arange(120, 126).reshape(3, 2).astype(dtype) for dtype in dtypes]
    paths = [write(tmp_path / f"{i}.h5", shard, [0, 1, 2], **storage) for i, shard in enumerate(shards)]
    dataset, expected = on_disk(paths, batch_size=3, shuffle=False), np.stack(shards, dtype="f4", casting="unsafe")
    assert (whole(dataset) == expected.reshape(-1, 2)).all()
    assert (batches(dataset, len(shards)) == expected).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
def test_a_value_beyond_float32_is_a_bad_row(tmp_path, storage):
    path = write(tmp_path / "a.h5", [[1, 2], [3e38, 4], [5, -1e39]], [0, 1, 2], **storage)
    for read in (whole, lambda dataset: batches(dataset, 1)):
        with pytest.raises(DataError, match=r"row 2 holds infinity \(or a value too large for float32\)"):
            read(on_disk(path))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros(3, complex), "complex numbers"),
        (np.zeros(3, [("x", "f4"), ("y", "f4")]), r"fields \['x', 'y'\].*path/x"),
        (3.0, "a single value"),
        (h5py.Empty("f4"), "a single value or none"),
        (np.zeros((3, 0)), "hold no values"),
    ],
)
def test_datasets_that_are_not_rows_of_numbers(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        on_disk(write(tmp_path / "a.h5", data, [0, 1, 2]))


@pytest.mark.parametrize("label_shape", [(1, 5), (5,)])
def test_a_transposed_matrix_offers_matlab_and_then_works(tmp_path, label_shape):
    data, label = np.arange(15.0).reshape(5, 3), numbered(5)[1]
    path = write(tmp_path / "a.mat", data.T, label.reshape(label_shape))
    with pytest.raises(DataError, match=r"\(3, 5\).*transposed.*matlab=True"):
        on_disk(path)
    dataset = on_disk(path, matlab=True)
    assert (whole(dataset) == data).all() and (whole(dataset, "label").ravel() == label).all()


def test_matlab_reverses_all_axes_and_is_not_for_files_with_rows_first(tmp_path):
    data = np.arange(120).reshape(5, 2, 3, 4)
    assert (whole(on_disk(write(tmp_path / "a.h5", data.T, np.zeros((5, 1))), matlab=True)) == data).all()
    mocha = write(tmp_path / "b.h5", data, np.zeros((5, 1)))
    assert (whole(on_disk(mocha)) == data).all()
    with pytest.raises(DataError, match="Leave out matlab=True"):
        on_disk(mocha, matlab=True)


def test_files_written_by_caffe_and_matlab(public_data):
    folder = public_data / "hdf5"
    dataset = on_disk(folder / "sample_data*.h5")
    assert (whole(dataset) == np.arange(4800).reshape(20, 8, 6, 5)).all()
    assert dataset.label_counts("label") == dict.fromkeys(range(1, 11), 2)
    with h5py.File(folder / "matlab_v73.mat") as file:
        expected = file["var2"][()].T.astype(np.float32)
    assert (whole(from_hdf5(folder / "matlab_v73.mat", ["var2"], matlab=True), "var2") == expected).all()
    with pytest.raises(DataError, match=r"older than v7\.3"):
        on_disk(folder / "matlab_v7.mat")


def virtual(folder, names, rows=None):
    layout = h5py.VirtualLayout((rows or 4 * len(names), 3), "f4")
    for index, name in enumerate(names):
        layout[4 * index : 4 * index + 4] = h5py.VirtualSource(name, "data", (4, 3))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
        file["label"] = np.zeros(layout.shape[0])
    return folder / "all.h5"


def test_a_virtual_dataset_needs_all_its_sources(tmp_path):
    write(tmp_path / "a.h5", *numbered(4))
    second = write(tmp_path / "b.h5", *numbered(4, first=4))
    dataset = on_disk(virtual(tmp_path, ["a.h5", "/moved/away/b.h5"]))
    assert whole(dataset)[:, 0].tolist() == list(range(8))
    second.unlink()
    with pytest.raises(DataError, match=r"is not now.*b\.h5"):
        whole(dataset)
    with pytest.raises(DataError, match=r"virtual dataset.*b\.h5 is missing"):
        on_disk(tmp_path / "all.h5")
    h5py.File(second, "w").close()
    with pytest.raises(DataError, match="no such dataset"):
        on_disk(tmp_path / "all.h5")
    with pytest.raises(DataError, match="rows 4 to 9 were never written"):
        on_disk(virtual(tmp_path, ["a.h5"], rows=10))
    write(second, *numbered(2))
    with pytest.raises(DataError, match="cannot be read"):
        whole(on_disk(virtual(tmp_path, ["a.h5", "b.h5"])))


def preallocated(path, written, **storage):
    with h5py.File(path, "w") as file:
        data = file.create_dataset("data", (100, 4), "f4", **storage)
        for rows in written:
            data[rows] = 1
        file["label"] = np.zeros(100)
    return path


def test_chunks_that_were_never_written_offer_rows(tmp_path):
    path = preallocated(tmp_path / "a.h5", [np.s_[:63]], chunks=(10, 2))
    with pytest.raises(DataError, match=r"rows 70 to 99 were never written.*rows=slice\(0, 63\)"):
        on_disk(path)
    assert batches(on_disk(path, rows=slice(0, 63)), 3).all()
    with h5py.File(path) as file, pytest.raises(DataError, match="never written"):
        in_memory(file["data"], file["label"])


@pytest.mark.parametrize(
    ("written", "storage", "message"),
    [
        ([], {}, "rows 0 to 99"),
        ([np.s_[:20], np.s_[30:]], {"chunks": (10, 4)}, "rows 20 to 29"),
        ([np.s_[:90], np.s_[90:, :2]], {"chunks": (10, 2)}, "rows 90 to 99"),
        ([np.s_[40:50]], {"chunks": (10, 4), "fillvalue": 0}, "rows 50 to 99"),
    ],
)
def test_other_holes(tmp_path, written, storage, message):
    with pytest.raises(DataError, match=f"{message} were never written"):
        on_disk(preallocated(tmp_path / "a.h5", written, **storage))


def test_a_chosen_fill_value_allows_a_sparse_dataset(tmp_path):
    path = preallocated(tmp_path / "a.h5", [np.s_[95:]], chunks=(10, 4), fillvalue=7)
    assert whole(on_disk(path))[:, 0].tolist() == [7] * 95 + [1] * 5


@contextlib.contextmanager
def held_open(path, mode):
    code = "import h5py, sys; file = h5py.File(*sys.argv[1:]); print(flush=True); sys.stdin.read()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code, path, mode], stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        yield


def test_a_file_that_another_process_has_open(tmp_path):
    path = write(tmp_path / "a.h5", *numbered(5), compression="gzip")
    with held_open(path, "a"), pytest.raises(DataError, match="another process has it open for writing"):
        on_disk(path)
    path.chmod(0o444)
    with held_open(path, "r"):
        assert len(whole(on_disk(path))) == 5


def test_a_file_that_this_process_is_still_writing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"], file["label"] = numbered(5)
        file["data"][3] = 9
        assert whole(on_disk(tmp_path / "a.h5"))[:, 0].tolist() == [0, 1, 2, 9, 4]


def test_a_corrected_file_is_read_anew_and_a_reshaped_one_refused(tmp_path):
    data, label = numbered(5)
    dataset = on_disk(path := write(tmp_path / "a.h5", data * np.nan, label), batch_size=5, shuffle=False)
    with pytest.raises(DataError, match="NaN"):
        batches(dataset, 1)
    write(path, data, label, compression="gzip")
    assert (whole(dataset) == data).all() and (batches(dataset, 1)[0] == data).all()
    write(path, *numbered(6))
    with pytest.raises(DataError, match="has changed since the net was built"):
        batches(dataset, 1)


def test_a_damaged_chunk_is_named_and_can_be_left_out(tmp_path):
    path = write(tmp_path / "a.h5", *numbered(100), chunks=(10, 3), compression="gzip")
    with h5py.File(path) as file:
        offset = file["data"].id.get_chunk_info(9).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8)
    with pytest.raises(DataError, match=r"a\.h5, dataset 'data', rows \d+ to 99, cannot be read"):
        batches(on_disk(path), 3)
    assert row_numbers(on_disk(path, rows=slice(90)), 3).max() == 89


def test_damage_anywhere_in_a_file_gives_rows_or_a_data_error(tmp_path):
    content = write(tmp_path / "a.h5", *numbered(40), chunks=(10, 3), compression="gzip").read_bytes()
    refused = 0
    for offset in np.random.default_rng(0).choice(np.flatnonzero(np.frombuffer(content, "u1")), 150):
        (tmp_path / "b.h5").write_bytes(content[:offset] + b"\0" + content[offset + 1 :])
        try:
            whole(on_disk(tmp_path / "b.h5").with_labels({"label": Labels(3)}))
        except DataError:
            refused += 1
    assert refused > 50


def test_tall_chunks_are_unpacked_once_and_the_user_is_told(tmp_path, small_memory, capsys, monkeypatch):
    path = write(tmp_path / "a.h5", *numbered(3000), chunks=(1000, 3), compression="gzip")
    dataset = on_disk(path)
    assert (batches(dataset, 50) == batches(dataset, 50)).all()
    assert capsys.readouterr().err.count("chunks 1,000 rows high") == 1
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=100))
    with pytest.raises(DataError, match="Set TMPDIR"):
        streamed(on_disk(path))


def test_filters_from_hdf5plugin_are_loaded_when_needed(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # importing netCDF4 sets it
    hdf5plugin = pytest.importorskip("hdf5plugin")
    path = write(tmp_path / "a.h5", *numbered(500), **hdf5plugin.Zstd())
    code = """if True:
        import sys
        from minidl import DataError
        from minidl.data import from_hdf5
        sys.modules["hdf5plugin"] = None
        try:
            from_hdf5(sys.argv[1], ["data"])
        except DataError as error:
            print(error)
        del sys.modules["hdf5plugin"]
        print(next(from_hdf5(sys.argv[1], ["data"]).chunks(500)).arrays["data"][:, 0].sum())
    """
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert result.stdout.endswith('pip install "minidl[filters]"\n124750.0\n')


def test_rows_that_still_hold_a_chosen_fill_value_were_never_written(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (100, 3), "f4", fillvalue=-9999.9)[:30] = 1
        file.create_dataset("label", (100,), "i4")[:30] = 1
    with pytest.raises(DataError, match="rows 30 to 99 are zero in every top, or the fill value"):
        TrainingData(on_disk(path)).refresh({}, [])


@pytest.mark.parametrize("dtype", [">i2", "<f8", "?"])
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}])
def test_chunks_are_read_on_several_cores_without_hdf5(tmp_path, monkeypatch, dtype, storage):
    monkeypatch.setattr("minidl.data.threads.default_threads", lambda: 4)
    x = np.random.default_rng(0).integers(0, 9, (300, 70, 50)).astype(dtype)
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        last = file.create_dataset("data", data=x, chunks=(32, 32, 16), **storage).id.get_chunk_info(119)
    dataset = from_hdf5(path, ["data"])
    assert dataset.columns["data"].parts[0].is_direct or h5py.version.hdf5_version_tuple < (2,)
    assert np.array_equal(whole(dataset), x)
    assert np.array_equal(whole(from_hdf5(path, ["data"], matlab=True, rows=[40, 3, 4])), x.T[[40, 3, 4]])
    if storage:
        with path.open("r+b") as raw:
            raw.seek(last.byte_offset + last.size // 2)
            raw.write(b"damage")
        with pytest.raises(DataError, match=r"a\.h5.* damaged"):
            whole(dataset)
