"""Rows of different sizes, from each way of storing them to what a program is fed."""

import pickle
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.data import Labels, TrainingData, as_dataset, from_arrays, from_hdf5, ragged
from minidl.errors import ConfigError, DataError
from minidl.graph.sizes import Condition, varying
from tests.data.helpers import differences

FORMS = ["list", "objects", "padded", "padded file", "unwritten padding", "variable-length", "group", "shards"]
LENGTHS = np.random.default_rng(0).integers(3, 90, 23)
ROWS = [np.float32(number + np.arange(2 * n).reshape(2, n) / 1000) for number, n in enumerate(LENGTHS)]
LABELS = np.arange(len(ROWS)) % 3


def padded(rows, fill=np.nan):
    result = np.full((len(rows), *rows[0].shape[:-1], 100), fill, rows[0].dtype)
    for target, row in zip(result, rows, strict=True):
        target[..., : row.shape[-1]] = row
    return result, np.array([row.shape[-1] for row in rows])


def write_variable(file, name, rows):
    dataset = file.create_dataset(name, (len(rows), *rows[0].shape[:-1]), h5py.vlen_dtype(rows[0].dtype))
    for number, row in enumerate(rows):
        for index in np.ndindex(row.shape[:-1]):
            dataset[number, *index] = row[index]


def layer(form, folder, rows=ROWS, fill=np.nan, **options):
    options = {"batch_size": 5, **options}
    (full, n), sizes = padded(rows, fill), {"data": "n"}
    if form in ("list", "objects"):
        return md.MemoryData(data=[rows if form == "list" else np.fromiter(rows, object), LABELS], **options)
    if form == "padded":
        return md.MemoryData(data={"data": full, "label": LABELS, "n": n}, sizes=sizes, **options)
    folder.mkdir(exist_ok=True)
    for shard, these in enumerate([slice(1), slice(1, 9), slice(9, None)] if form == "shards" else [slice(None)]):
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            file["label"], file["n"] = LABELS[these], n
            if form == "padded file":
                file["data"] = full
            elif form == "unwritten padding":
                dataset = file.create_dataset("data", full.shape, full.dtype, chunks=(1, 1, 8), compression="gzip")
                for number, row in enumerate(rows):
                    dataset[number, :, : row.shape[-1]] = row
            elif form == "shards" and shard == 0:
                file["data"] = np.array(rows[these])
            elif form == "group" or shard == 1:
                for number, row in enumerate(rows[these]):
                    file[f"data/rec{number}"] = row
            else:
                write_variable(file, "data", rows[these])
    return md.HDF5Data(source=str(folder / "*.h5"), sizes=sizes if "padd" in form else None, **options)


def fed(dataset, top="data", runner_for=4, **options):
    """Each row as a net gets it, in the dataset's order."""
    found = {}
    for chunk in dataset.chunks(runner_for, **options):
        found |= zip(chunk.places, ragged.cut(chunk.arrays[top], chunk.shapes[top], chunk.arrays), strict=True)
    return [found[place].tolist() for place in sorted(found)]


def listed(rows):
    return [row.tolist() for row in rows]


def batches(dataset, count, start=0, part=None):
    with TrainingData(dataset).stream(0, start, part) as stream:
        return [{name: x[0].copy() for name, x in stream.take(1).items()} for _ in range(count)]


def at_least(dataset, length):
    return dataset.expecting(
        conditions=[Condition(dataset.shapes["data"][1], length, np.inf, "conv", "it is too short")]
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_rows_batches_and_digest(form, tmp_path):
    dataset, plain = layer(form, tmp_path).dataset(), layer("list", tmp_path).dataset()
    assert dataset.shapes == {"data": (2, varying("data:size2", max(LENGTHS))), "label": ()}
    assert fed(dataset) == fed(pickle.loads(pickle.dumps(dataset))) == listed(ROWS)
    np.testing.assert_equal(batches(dataset, 6), batches(plain, 6))
    assert differences(dataset, plain) == []


@pytest.mark.parametrize("form", ["padded", "variable-length", "group"])
def test_a_digest_sees_values_and_sizes_but_no_padding(form, tmp_path):
    first = layer(form, tmp_path / "a").dataset()
    assert differences(first, layer(form, tmp_path / "b", fill=np.inf).dataset()) == []
    for name, row in {"value": ROWS[7] + 1, "size": ROWS[7][:, :-1]}.items():
        other = layer(form, tmp_path / name, [*ROWS[:7], row, *ROWS[8:]]).dataset()
        assert "values of data differ" in differences(first, other)[0]


def test_batches_are_sorted_whole_and_then_split(tmp_path):
    dataset = layer("list", tmp_path).dataset()
    whole = batches(dataset, 23)
    assert sorted(int(row[0, 0]) for batch in whole for row in batch["data"]) == sorted(5 * list(range(23)))
    for batch in whole:
        numbers, sizes = batch["data"][:, 0, 0].astype(int), batch["data:size2"]
        assert sizes.dtype == np.int32
        assert sizes.tolist() == LENGTHS[numbers].tolist() == sorted(sizes, reverse=True)
        assert batch["label"].tolist() == LABELS[numbers].tolist()
    parts = [{name: x[2:] for name, x in batch.items()} for batch in whole[7:]]
    np.testing.assert_equal(batches(dataset, 16, start=7, part=slice(2, 5)), parts)


def test_one_long_row_pads_no_other():
    rows = [np.ones((1, 10))] * 2000 + [np.ones((1, 100_000))]
    assert sum(chunk.arrays["data"].size for chunk in from_arrays({"data": rows}).chunks(64)) < 4 * 120_000


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_any_rank_with_a_label_at_each_position(rank):
    rng = np.random.default_rng(rank)
    masks = [rng.choice([5, 7, 255], rng.integers(1, 40, rank)) for _ in range(9)]
    dataset = from_arrays({"data": [np.stack([mask, -mask]) for mask in masks], "label": masks})
    assert dataset.shapes["label"] == dataset.shapes["data"][1:]
    dataset = dataset.with_labels({"label": Labels(2, dataset.shapes["label"], [7, 5], ignore=255)})
    assert fed(dataset, "label") == listed(np.select([mask == 7, mask == 5], [0, 1], -1) for mask in masks)
    assert dataset.class_counts["label"].tolist() == [sum((m == each).sum() for m in masks) for each in (7, 5)]
    masks[6].flat[-1] = 9
    with pytest.raises(DataError, match="row 6 has the label 9"):
        dataset.with_labels(dataset.labels)


def test_one_hot_labels_and_text_at_each_position():
    tags = [np.array([0, 2, 1]), np.array([1])]
    one_hot = from_arrays({"label": [np.eye(3)[:, each] for each in tags]})
    assert fed(one_hot.with_labels({"label": Labels(3, soft=True)}), "label") == listed(np.eye(3)[:, t] for t in tags)
    words = from_arrays({"label": [["a", "c", "b"], ["b"]]})
    assert fed(words.with_labels({"label": Labels(3, classes="abc")}), "label") == listed(tags)


@pytest.mark.parametrize("form", ["list", "group", "variable-length"])
def test_equal_rows_are_an_ordinary_array(form, tmp_path):
    rows = [row[:, :3] for row in ROWS]
    dataset = layer(form, tmp_path, rows).dataset()
    assert dataset.shapes["data"] == (2, 3)
    assert fed(dataset) == listed(rows)
    assert ragged.varies(layer("padded", tmp_path, rows).dataset().shapes)


@pytest.mark.parametrize("form", ["list", "padded file", "group"])
@pytest.mark.parametrize(("row", "fault"), [([[1, 2], [3, np.nan]], r"NaN at index \(1, 1\)"), ([[], []], "is empty")])
def test_bad_rows(form, row, fault, tmp_path):
    rows = [*ROWS[:12], np.float32(row), *ROWS[13:]]
    with pytest.raises(DataError, match=rf"row 12 (\('rec12'\) )?(holds )?{fault}"):
        fed(layer(form, tmp_path, rows).dataset())
    assert fed(layer(form, tmp_path, rows, on_bad_row="skip").dataset()) == listed(ROWS[:12] + ROWS[13:])


def test_a_row_that_is_too_short_is_a_bad_row(tmp_path):
    short = int(np.argmax(LENGTHS < 20))
    message = rf"row {short} has the shape \(2, {LENGTHS[short]}\), which the layer 'conv' cannot take: it is too short"
    with pytest.raises(DataError, match=message):
        at_least(layer("list", tmp_path).dataset(), 20).expecting(check=True)
    skipping = at_least(layer("list", tmp_path, on_bad_row="skip").dataset(), 20).expecting(check=True)
    assert fed(skipping) == listed(row for row in ROWS if row.shape[1] >= 20)
    assert sum(chunk.rows for chunk in skipping.chunks(4)) == (LENGTHS >= 20).sum()
    assert min(batch["data:size2"].min() for batch in batches(skipping, 10)) >= 20


def test_exact_chunks_have_one_size(tmp_path):
    def runner_for(shapes):
        if shapes["data"][1] == LENGTHS[4]:
            raise DataError("It does not fit.")
        return SimpleNamespace(chunk_rows=3, conditions=())

    skipping = layer("list", tmp_path, on_bad_row="skip").dataset()
    assert fed(skipping, runner_for=runner_for, exact=True) == listed(r for r in ROWS if r.shape != ROWS[4].shape)
    with pytest.raises(DataError, match="row 4: It does not fit"):
        fed(layer("list", tmp_path).dataset(), runner_for=runner_for, exact=True)


@pytest.mark.parametrize(
    "change", [lambda row: np.negative(row, out=row), lambda row: row[:, :3], lambda row: row.repeat(3, axis=1)]
)
def test_a_transform_gets_a_list_and_may_change_the_sizes(change, tmp_path):
    expected = [change(row.copy()) for row in ROWS]
    dataset = layer("list", tmp_path, transform=lambda batch, rng: {"data": list(map(change, batch["data"]))}).dataset()
    assert ragged.varies(dataset.shapes) == (expected[0].shape != expected[1].shape)
    assert fed(dataset) == fed(dataset) == listed(expected)
    for batch in batches(dataset, 5):
        assert all(row in listed(expected) for row in listed(ragged.cut(batch["data"], dataset.shapes["data"], batch)))


def test_sizes_along_other_axes():
    full = np.arange(3 * 6 * 2).reshape(3, 6, 2)
    last = from_arrays({"data": full}, sizes={"data": [5, 1, 3]})
    assert fed(last) == listed([full[0, :5], full[1, :1], full[2, :3]])
    both = from_arrays({"data": full}, sizes={"data": [[2, 1], [1, 2], [6, 2]]})
    assert fed(both) == listed([full[0, :2, :1], full[1, :1], full[2]])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([1, 2], "a number for each row"),
        ([1, 9, 2], "up to 6. For row 1 it has 9"),
        ([1, 2.5, 6], "For row 1 it has 2.5"),
        ([1, -1, 6], "For row 1 it has -1"),
        ([4, 1, 2], "would fit axis 1 as well"),
        ("n", "names 'n', which the arrays lacks"),
    ],
)
def test_sizes_that_cannot_be_right(sizes, message):
    with pytest.raises(DataError, match=message):
        from_arrays({"data": np.ones((3, 4, 6))}, sizes={"data": sizes})


def test_sizes_are_remembered_for_files_and_dicts(tmp_path):
    source = layer("padded file", tmp_path / "a")
    readings, (full, n) = [source.dataset().reading], padded(ROWS)
    for x in (source.source, layer("group", tmp_path / "b").source, {"data": full, "n": n}, ROWS):
        assert fed(as_dataset(x, ["data"], readings)) == listed(ROWS)
    assert fed(as_dataset(full, ["data"], sizes=n)) == listed(ROWS)
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file["data"] = full
    with pytest.raises(DataError, match="no dataset 'n'"):
        as_dataset(tmp_path / "c.h5", ["data"], readings)
    with pytest.raises(ConfigError, match="data must be a dict"):
        md.MemoryData(data=[full, LABELS], sizes={"data": "n"}, batch_size=1)


def test_stored_values_are_read_as_they_are_meant(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        write_variable(file, "big", [np.array([1, 2, 300], ">i2"), np.array([4], ">i2")])
        for name, row, scale in [("b", [2, 4], 0.5), ("a", [1], 10)]:
            file[f"scaled/{name}"] = np.int16(row)
            file[f"scaled/{name}"].attrs["scale_factor"] = scale
        file["other/a"], file["other/c"] = 0, 1
        file.create_dataset("holes", (2, 16), "f4", chunks=(1, 4))[:, :4] = 1
        file["n"] = [4, 5]
    assert fed(from_hdf5(path, ["big"]), "big") == [[1, 2, 300], [4]]
    assert fed(from_hdf5(path, ["scaled"]), "scaled") == [[10], [1, 2]]
    with pytest.raises(DataError, match="only one has 'b'"):
        from_hdf5(path, ["scaled", "other"])
    with pytest.raises(DataError, match="rows 1 to 1 were never written"):
        from_hdf5(path, ["holes"], sizes={"holes": "n"})


def test_tokens_are_checked_and_exact():
    rows, count = [[2**24 + 1, 0, 5], [2**30 + 3]], {"data": 2**30 + 4}
    for given in (rows, [rows[0]]):
        dataset = from_arrays({"data": given}).expecting(tokens=count, check=True)
        assert fed(dataset) == given
        assert batches(dataset, 1)[0]["data"][0].tolist() == rows[0]
    for wrong in (-1, 0.5, 2**30 + 4):
        with pytest.raises(DataError, match=f"row 2 holds {wrong}, but an Embedding"):
            from_arrays({"data": [*rows, [1, wrong]]}).expecting(tokens=count, check=True)


def test_only_a_batch_with_the_long_row_is_padded_to_it():
    rows = [np.full((1, 3 + number % 50), number) for number in range(99)] + [np.full((1, 10_000), 99)]
    data = TrainingData(dataset := from_arrays({"data": rows}, batch_size=5))
    usual = data.usual_shapes()
    assert usual == {"data": (1, varying("data:size2", 64))}
    for part in (slice(None), slice(0, 0)):
        with data.stream(0, part=part, usual=usual) as stream:
            for expected in batches(dataset, 40):
                room = 10_000 if expected["data"][0, 0, 0] == 99 else 64
                assert stream.shapes["data"][1].capacity == room
                assert np.array_equal(stream.take(1)["data"][0], expected["data"][part, :, :room])
    assert TrainingData(from_arrays({"data": ROWS})).usual_shapes() is None


def test_evaluate_takes_one_entry_for_a_single_top_too():
    for given in (ROWS, [ROWS], [listed(ROWS)]):
        assert fed(as_dataset(given, ["data"], scoring=True)) == listed(ROWS)
    assert fed(as_dataset([[[1, 2], [3, 4]]], ["data"], scoring=True)) == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize("form", ["map", "tall chunks", "variable-length", "group"])
def test_files_that_are_read_in_windows(form, tmp_path, monkeypatch):
    monkeypatch.setattr("minidl.data.sampler.WINDOW_ROWS", 100)
    monkeypatch.setattr("minidl.data.storage.column.Column.keep", lambda *_: None)
    rows = [row + 100 * copy for copy in range(12) for row in ROWS]
    full, n = padded(rows)
    np.save(tmp_path / "a.npy", full)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("tall chunks", data=full, chunks=(len(full), 1, 10), compression="gzip")
        file["n"] = n
        write_variable(file, "variable-length", rows)
        file.update({f"group/{number}": row for number, row in enumerate(rows)})
    if form == "map":
        dataset = from_arrays({"data": np.load(tmp_path / "a.npy", "r")}, sizes={"data": n})
    else:
        dataset = from_hdf5(tmp_path / "a.h5", ["data"], {"data": form}, sizes={"data": "n"})
    np.testing.assert_equal(batches(dataset, 12), batches(from_arrays({"data": rows}), 12))
    assert differences(dataset, from_arrays({"data": rows})) == []
