import tracemalloc

import h5py
import numpy as np
import pytest

import minidl as md
from minidl import system
from minidl.data import Labels, TrainingData
from minidl.net import core_of
from tests.data.helpers import batches, differences


@pytest.fixture
def small_slabs(monkeypatch):
    """Small rows go the way of huge ones, and small chunks are read without HDF5."""
    for name, value in {"LARGE_ROW": 100, "SLAB_VALUES": 64, "BAND_VALUES": 500}.items():
        monkeypatch.setattr(f"minidl.data.storage.column.{name}", value)
    monkeypatch.setattr("minidl.data.storage.column.Column.keep", lambda *_: None)
    monkeypatch.setattr("minidl.data.storage.layouts.LEAST_CHUNK_BYTES", 0)
    monkeypatch.setattr("minidl.data.storage.layouts.PAGE_BYTES", 40)


def scans(shapes, channels=2):
    """Each value is its own number, and each mask is the first channel modulo 3."""
    x = [10_000 * n + np.arange(channels * np.prod(s), dtype="i4").reshape(channels, *s) for n, s in enumerate(shapes)]
    return x, [(row[0] % 3).astype(np.uint8) for row in x]


def cut(*data, **options):
    return md.MemoryData(data=data, **{"batch_size": 4, **options}).training_dataset()


def stored(path, form, x, y, **storage):
    """The options of a data layer for rows in this form."""
    with h5py.File(path, "w") as file:
        for top, rows in {"data": x, "label": y}.items():
            if form == "group":
                for number, row in enumerate(rows):
                    file.create_dataset(f"{top}/{number}", data=row, **storage)
            elif form == "padded":
                most = np.max([row.shape for row in rows], axis=0)
                full = [np.pad(row, [(0, n) for n in most - row.shape], constant_values=77) for row in rows]
                file.create_dataset(top, data=full, **storage)
            else:
                file.create_dataset(top, data=np.array(rows).T if form == "matlab" else rows, **storage)
        file["n"] = [row.shape for row in y]
    return {
        "source": path,
        "matlab": form == "matlab",
        "sizes": {"data": "n", "label": "n"} if form == "padded" else None,
    }


def segmenter(data, *first, rank=2, **options):
    conv = md.Convolution(name="scores", n_filter=3, kernel=(3,) * rank, pad=1)
    layers = [data, *first, conv, md.SoftmaxLoss(name="loss", bottoms=["scores", "label"])]
    return md.Net(layers, "reference", **options)


def peak_of(call):
    tracemalloc.start()
    result, peak = call(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


def losses(net, iterations, **options):
    return md.Solver(net, md.SGD(0.01), progress=False, **options).solve(max_iter=iterations).loss.tolist()


@pytest.mark.parametrize(("shape", "patch"), [((9,), (4,)), ((6, 5), (4, 2)), ((4, 5, 3), (3, 3, 3))])
def test_every_box_occurs_equally_often_and_tops_are_cut_alike(shape, patch):
    x, y = scans([shape] * 3)
    dataset = cut(x, y, np.arange(3), tops=["data", "label", "row"], patch=patch, batch_size=30)
    boxes, masks, rows = (np.concatenate(batches(dataset, 40, top)) for top in ("data", "label", "row"))
    corners = [np.unravel_index(int(box.flat[0]) % 10_000, shape) for box in boxes]
    for box, row, corner in zip(boxes, rows.astype(int), corners, strict=True):
        assert np.array_equal(box, x[row][:, *(slice(at, at + n) for at, n in zip(corner, patch, strict=True))])
    assert np.array_equal(masks, boxes[:, 0] % 3)
    counts = np.unique(corners, axis=0, return_counts=True)[1]
    assert len(counts) == np.prod(np.subtract(shape, patch) + 1)
    assert abs(counts / counts.mean() - 1).max() < 4 / np.sqrt(counts.mean())


@pytest.mark.parametrize(
    ("form", "storage"),
    [
        *[(form, {}) for form in ("array", "matlab", "group", "padded")],
        ("array", {"chunks": True, "compression": "gzip", "shuffle": True}),
        ("array", {"chunks": True, "compression": "lzf"}),
        ("group", {"chunks": True, "compression": "gzip"}),
        ("group", {"chunks": True, "fletcher32": True}),
    ],
)
def test_patches_and_digests_depend_on_seed_and_iteration_and_not_on_storage(tmp_path, small_slabs, form, storage):
    x, y = scans([(6, 9, 20), (7, 3, 15), (5, 8, 21)] if form in ("group", "padded") else [(6, 9, 20)] * 3)
    options = {"patch": (2, 4, 5), "foreground": 0.5, "batch_size": 4}
    reference = cut(x, y, **options)
    dataset = md.HDF5Data(**stored(tmp_path / "a.h5", form, x, y, **storage), **options).training_dataset()
    for top in ("data", "label"):
        expected = batches(reference, 6, top)
        assert np.array_equal(batches(dataset, 3, top, start=3, part=slice(1, 3)), expected[3:, 1:3])
    assert not np.array_equal(batches(dataset, 6, "label", seed=1), expected)
    assert differences(reference, dataset) == []
    x[2][1, 4, 7, 14] += 1
    assert "values of data differ" in differences(cut(x, y, **options), dataset)[0]


@pytest.mark.parametrize("form", ["array", "group"])
def test_training_reads_no_more_than_the_box(tmp_path, monkeypatch, form):
    x = np.ones((2, 1, 300, 5000), np.uint8)
    layer = md.HDF5Data(**stored(tmp_path / "a.h5", form, x, x[:, 0]), patch=(8, 16), foreground=1, batch_size=2)
    data, counts, read_at = TrainingData(layer.training_dataset(), digest=False), [], system.read_at
    data.stream(0).close()  # which finds the foreground
    monkeypatch.setattr(system, "read_at", lambda *given: counts.append(count := read_at(*given)) or count)
    with data.stream(0, values=1) as stream:
        stream.take(1)
    assert 0 < sum(counts) <= 3 * 2 * 2 * 8 * 16  # at most three batches ahead, of two rows of two tops


@pytest.mark.parametrize("kind", ["numbers", "classes", "one-hot", "overlapping"])
def test_the_share_foreground_is_centred_on_a_label(small_slabs, kind):
    mask = np.zeros((2, 200, 200), int)  # the second row has none
    mask[0, 50, 60], mask[0, 199, 0], mask[0, 100:120] = 1, 2, 9 * (kind == "numbers")
    labels = {
        "numbers": Labels(3, (9, 8), ignore=9),
        "classes": Labels(3, (9, 8), [5, 6, 7]),
        "one-hot": Labels(3, (9, 8)),
    }
    hot = np.moveaxis(np.eye(10)[mask], -1, 1)
    y = {"numbers": mask, "classes": mask + 5, "one-hot": hot[:, :3], "overlapping": hot[:, 1:3]}[kind]
    x = np.arange(mask.size).reshape(2, 1, 200, 200)
    dataset = cut(x, y, patch=(9, 8), foreground=0.4, batch_size=100)
    dataset = dataset.with_labels({"label": labels[kind]} if kind in labels else {})
    corners = batches(dataset, 20)[:, :, 0, 0, 0].ravel()
    for corner in (x[0, 0, 46, 56], x[0, 0, 191, 0]):
        assert abs((corners == corner).sum() / 1000 - 0.2) < 0.04
    assert len(np.unique(corners[corners >= 40_000])) > 950


def test_a_large_foreground_is_sampled_evenly(small_slabs, monkeypatch):
    monkeypatch.setattr("minidl.data.storage.column.SLAB_VALUES", 10_000)
    mask = np.ones((1, 512, 512), np.uint8)
    kept = TrainingData(cut(mask, mask, patch=(2, 2), foreground=1))._foreground.of(0)
    assert len(np.unique(kept)) == len(kept) == 4096
    for quarters in (kept // 512 // 128, kept % 512 // 128, kept % 4):
        assert abs(np.bincount(quarters) / 1024 - 1).max() < 0.1


def test_the_padding_of_a_small_row_changes_nothing():
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(2, *shape)) for shape in [(3, 6), (6, 2), (6, 6)]]
    y = [rng.integers(0, 3, row.shape[1:]) for row in x]
    whole, patched = (md.MemoryData(data=[x, y], batch_size=3, patch=patch) for patch in (None, (8, 6)))
    assert losses(segmenter(patched, md.BatchNorm()), 3) == losses(segmenter(whole, md.BatchNorm()), 3)
    assert cut(x, y, patch=(3, 2)).shapes == {"data": (2, 3, 2), "label": (3, 2)}
    assert [str(size) for size in cut(x, y, patch=(3, 4)).shapes["label"]] == ["3", "≤4"]


def test_a_run_resumes_exactly_and_another_patch_is_another_experiment(tmp_path):
    source = stored(tmp_path / "a.h5", "group", *scans([(9, 8), (3, 12), (10, 10)]))

    def run(iterations, folder="run", **options):
        layer = md.HDF5Data(**source, batch_size=2, **{"patch": (4, 4), "foreground": 0.5, **options})
        return losses(segmenter(layer, md.Standardize()), iterations, snapshots=tmp_path / folder)

    assert run(2) and run(5) == run(5, "unbroken")
    assert md.load(tmp_path / "run").layers[0].patch == (4, 4)
    for other in ({"patch": (4, 5)}, {"foreground": 0.2}, {"patch": None, "foreground": 0}):
        with pytest.raises(md.SnapshotError, match=next(iter(other))):
            run(6, **other)


@pytest.mark.parametrize("first", [[], [md.Rescale(scale=2.0)]])
@pytest.mark.parametrize("large", [False, True])
def test_standardize_and_class_counts_see_whole_rows(request, first, large):
    if large:
        request.getfixturevalue("small_slabs")
    x, y = scans([(9, 18), (13, 12)])
    net = segmenter(md.MemoryData(data=[x, y], batch_size=2, patch=(4, 4)), *first, md.Standardize(name="s"))
    values = np.hstack([row.reshape(2, -1) for row in x]) * (1 + len(first))
    np.testing.assert_allclose(net.parameters["s/mean"], values.mean(axis=1), rtol=1e-6)
    np.testing.assert_allclose(net.parameters["s/deviation"], values.std(axis=1), rtol=1e-6)
    assert core_of(net).train.data.class_counts["label"].tolist() == [106] * 3
    y[1][12, 11] = 3
    with pytest.raises(md.DataError, match="row 1 has the label 3"):
        segmenter(md.MemoryData(data=[x, y], batch_size=2, patch=(4, 4)))


def test_a_transform_gets_patches_and_standardize_follows_it():
    x, y = scans([(9, 18), (13, 12)])

    def transform(batch, rng):
        assert batch["data"].shape == (2, 2, 4, 4)
        return {"data": rng.normal(5, 1, batch["data"].shape)}

    net = segmenter(
        md.MemoryData(data=[x, y], batch_size=2, patch=(4, 4), transform=transform), md.Standardize(name="s")
    )
    np.testing.assert_allclose(net.parameters["s/mean"], 5, atol=0.1)


def test_no_pass_holds_a_whole_row(tmp_path):
    x = np.ones((2, 1, 2048, 4096), np.uint8)
    source = stored(tmp_path / "a.h5", "array", x, x[:, 0] * (np.arange(4096) < 9))
    losses(segmenter(md.MemoryData(data=scans([(8, 8)]), batch_size=1)), 1, snapshots=tmp_path / "imports")
    layer = md.HDF5Data(**source, batch_size=2, patch=(8, 8), foreground=0.5)
    _, peak = peak_of(lambda: losses(segmenter(layer, md.Standardize()), 2, snapshots=tmp_path / "run"))
    assert peak < 4 * x[0].size  # one row as float32. Half of that is the masks, which are small enough to keep.


def test_a_gap_spoils_only_the_patches_that_hold_it(tmp_path):
    x, y = np.ones((1, 1, 8, 8)), np.zeros((1, 8, 8), int)
    x[0, 0, 0, :4] = np.nan
    assert np.isfinite(batches(cut(x, y, patch=(4, 4), on_bad_row="skip"), 20)).all()
    skipping = md.MemoryData(data=[x, y], batch_size=1, patch=(4, 4), on_bad_row="skip")
    assert segmenter(skipping, md.Standardize(name="s")).parameters["s/mean"] == 1

    def run():
        return losses(segmenter(md.MemoryData(data=[x, y], batch_size=1, patch=(4, 4))), 30, snapshots=tmp_path)

    with pytest.raises(md.DataError, match="row 0 holds NaN"):
        run()
    x[0, 0, 0] = 0
    assert len(run()) == 30


@pytest.mark.parametrize("form", ["list", "group", "padded"])
def test_an_empty_row_is_a_bad_row_like_any_other(tmp_path, small_slabs, form):
    x, y = scans([(9, 18), (0, 7), (13, 12)])

    def run(on_bad_row):
        options = {"batch_size": 3, "patch": (4, 4), "foreground": 1, "on_bad_row": on_bad_row}
        if form == "list":
            return losses(segmenter(md.MemoryData(data=[x, y], **options), md.Standardize()), 2)
        return losses(segmenter(md.HDF5Data(**source, **options), md.Standardize()), 2)

    source = stored(tmp_path / "a.h5", form, x, y) if form != "list" else None
    assert np.isfinite(run("skip")).all()
    with pytest.raises(md.DataError, match="row 1"):
        run("raise")


def test_channels_last_and_several_data_layers():
    x, y = scans([(9, 8)] * 2, channels=3)
    options = {"batch_size": 2, "patch": (4, 5), "foreground": 0.5}
    expected = losses(segmenter(md.MemoryData(data=[x, y], **options), md.Rescale(scale=1e-4)), 3)
    last = md.MemoryData(data=[np.moveaxis(x, 1, -1), y], **options)
    assert losses(segmenter(last, md.Rescale(scale=1e-4), md.Channels(axis=-1)), 3) == expected
    masks, images = (md.MemoryData(name=top, tops=[top], data=[a], **options) for top, a in [("label", y), ("data", x)])
    assert losses(segmenter(masks, images, md.Rescale(scale=1e-4)), 3) == expected
    with pytest.raises(md.ConfigError, match="same patch"):
        segmenter(md.MemoryData(name="masks", tops=["label"], data=[y], batch_size=2), images)


def test_mistakes():
    x, y = scans([(9, 8), (7, 7), (8, 8)])
    for options, message in [
        ({"patch": 4}, r"such as \(64, 64, 64\)"),
        ({"patch": (4, 0)}, "a size for each"),
        ({"foreground": 0.5}, "unless there is a patch"),
        ({"patch": (4, 4), "foreground": 2}, "foreground"),
        ({"patch": (4,) * 4}, "more axes than a row"),
    ]:
        with pytest.raises(md.ConfigError, match=message):
            cut(x, y, **options)
    with pytest.raises(md.ConfigError, match="no top with a label for each position"):
        TrainingData(cut(x, [0, 1, 0], patch=(4, 4), foreground=0.5))
    with pytest.raises(md.DataError, match=r"row 1 has the size \(7, 6\), but that row of 'data' has \(7, 7\)"):
        cut(x, [y[0], y[1][:, :6], y[2]], patch=(4, 4))


def test_a_row_that_spans_its_file_is_read_in_pieces(tmp_path):
    x = np.arange(200 * 10_001, dtype=np.float32).reshape(200, -1)
    column = md.HDF5Data(**stored(tmp_path / "a.h5", "matlab", x, x[:, 0]), batch_size=1).dataset().columns["data"]
    rows, peak = peak_of(lambda: column.take(np.array([3, 4])))
    assert np.array_equal(rows, x[3:5]) and peak < x.nbytes / 4


@pytest.mark.parametrize("names", ["cab", "ca", "fedcba", "fb"])
def test_a_box_of_named_columns_in_another_order(tmp_path, names):
    by_channel = "f" not in names
    x = np.arange(600_000 if by_channel else 12, dtype=np.float32).reshape(2, 3, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=x).attrs["columns"] = list("abc" if by_channel else "abcdef")
    column = md.HDF5Data(source=tmp_path / "a.h5", tops=["data"], batch_size=1).dataset().columns["data"]
    column = column.converted(names=tuple(names))
    row = x[1].reshape(3 if by_channel else 6, -1)[["abcdef".index(name) for name in names]].reshape(column.shape)
    box = (slice(1, 2), slice(1, 2))[: row.ndim]
    out = np.empty(row[box].shape)
    _, peak = peak_of(lambda: column.take_boxes(np.array([1]), [box], [out]))
    assert out == row[box] and peak < 100_000
