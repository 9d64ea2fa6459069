"""Rows with missing values, and rows that were never written, as a user meets them."""

import contextlib
import tracemalloc

import h5py
import numpy as np
import pytest

import minidl as md
from tests.data.nets import classifier, rows, saved, source, trained, values, weights

X, Y = rows()
GAPS = np.where(np.arange(200)[:, None] % 7 == [3, 9, 9], np.nan, X)
WORDS = np.array(["no", "yes"], object)[Y]


@pytest.mark.parametrize("kind", ["object", "string", "str", "category", "list", "None", "blank", "masked"])
def test_a_missing_text_label_is_a_bad_row(kind):
    pd = pytest.importorskip("pandas")
    words = np.where(np.arange(200) == 5, {"None": None, "blank": ""}.get(kind, np.nan), WORDS)
    if kind in ("list", "masked"):
        words = words.tolist() if kind == "list" else np.ma.array(WORDS.astype(str), mask=np.arange(200) == 5)
    elif kind not in ("None", "blank"):
        words = pd.Series(words, dtype=kind)
    with pytest.raises(md.DataError, match="'label', row 5 holds a missing value"):
        classifier(source((X, words)), classes=["no", "yes"])
    net = trained(classifier(source((X, words), on_bad_row="skip", phase=None), classes=["no", "yes"]))
    assert (net.evaluate().rows, net.evaluate().skipped) == (199, 1)


def test_empty_text_can_be_a_class():
    net = classifier(source((X, np.array(["", "yes"])[Y]), phase=None), classes=["", "yes"])
    assert net.evaluate().rows == 200


@pytest.mark.parametrize("dtype", ["Float64", "Int64", "boolean", "object"])
def test_pandas_na_is_a_bad_row(dtype):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Series(Y, dtype=dtype)})
    frame.loc[5, "b"] = pd.NA
    with pytest.raises(md.DataError, match=r"row 5 holds NaN.*column 'b'"):
        values(source((frame, Y)))
    assert np.array_equal(values(source((frame, Y), on_bad_row="skip")), np.delete(np.c_[X[:, 0], Y], 5, axis=0))
    report = classifier(source((X, frame["b"]), on_bad_row="skip", phase=None)).evaluate()
    assert (report.rows, report.skipped) == (199, 1)


@pytest.mark.parametrize("on_bad_row", ["raise", "skip"])
def test_rows_are_checked_after_the_transform(on_bad_row):
    def fill(batch, rng):
        return {top: np.nan_to_num(array) for top, array in batch.items()}

    y = np.where(np.arange(200) == 8, np.nan, Y)
    layer, filled = source((GAPS, y), transform=fill, on_bad_row=on_bad_row), (np.nan_to_num(GAPS), np.nan_to_num(y))
    net = trained(classifier(layer))
    assert weights(net) == weights(trained(classifier(source(filled))))
    assert np.array_equal(net.predict(layer), net.predict(filled[0]))


def in_place(batch, rng):
    batch["data"] *= 2


def mixing(batch, rng):
    return {"data": batch["data"] - batch["data"].mean(axis=0)}


def fussy(batch, rng):
    return {"data": np.asarray_chkfinite(batch["data"])}


@pytest.mark.parametrize("transform", [in_place, mixing, fussy])
def test_a_transform_that_keeps_spreads_or_refuses_nan_skips_just_the_bad_rows(transform):
    options = {"shuffle": False, "transform": transform}
    next_good = (
        np.where(np.isnan(GAPS[:, :1]), np.roll(X, -1, axis=0), X),
        np.where(np.isnan(GAPS[:, 0]), np.roll(Y, -1), Y),
    )
    net = trained(classifier(layer := source((GAPS, Y), on_bad_row="skip", **options)))
    assert weights(net) == weights(trained(classifier(source(next_good, **options))))
    assert net.evaluate(layer).skipped == 29
    with pytest.raises(md.DataError, match="row 3 holds NaN"):
        trained(classifier(source((GAPS, Y), **options)))


def test_a_row_that_the_transform_spoils_is_a_bad_row():
    def spoil(batch, rng):
        batch["data"] += np.where(batch["data"] == X[5], np.nan, 1)

    layer = source((X, Y), transform=spoil, on_bad_row="skip")
    assert np.array_equal(values(layer), np.delete(X, 5, axis=0) + 1)
    trained(classifier(layer))


def preallocated(path, written, count=200, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", (count, 3), "f4", **storage)[:written] = X[:written]
        file.create_dataset("label", (count,), "i8")[:written] = Y[:written]
    return path


@pytest.mark.parametrize("storage", [{}, {"chunks": (200, 3)}], ids=["unchunked", "one chunk"])
def test_training_refuses_rows_at_the_end_that_were_never_written(tmp_path, storage):
    path = preallocated(tmp_path / "a.h5", 50, **storage)
    with pytest.raises(md.DataError, match=r"rows 50 to 199 are zero in every top.*rows=slice\(0, 50\)"):
        trained(classifier(source(path)))
    with h5py.File(path) as file, pytest.raises(md.DataError, match="zero in every top"):
        trained(classifier(source((file["data"], file["label"]))))
    with pytest.raises(md.DataError, match=r"a\.h5, dataset 'data': rows 50 to 199"):
        trained(classifier(source([path, *[saved(tmp_path / "b.h5", X, Y)] * 10])))
    assert len(trained(classifier(source(path, rows=slice(None)))).predict(path)) == 200


@pytest.mark.parametrize(
    ("written", "count", "refused"), [(180, 200, True), (181, 200, False), (24, 40, True), (25, 40, False)]
)
def test_that_takes_16_rows_and_a_tenth(tmp_path, written, count, refused):
    net = classifier(source(preallocated(tmp_path / "a.h5", written, count)))
    with pytest.raises(md.DataError) if refused else np.errstate():
        trained(net, 1)


def test_zeros_with_labels_or_in_the_middle_are_data(tmp_path):
    at_the_end, before = np.arange(200)[:, None] >= 50, np.arange(200) < 199
    trained(classifier(source(saved(tmp_path / "a.h5", np.where(at_the_end, 0, X), np.ones(200)))), 1)
    trained(classifier(source(saved(tmp_path / "b.h5", np.where(before[:, None], 0, X), np.zeros(200)))), 1)


def test_external_storage_that_is_cut_short_or_missing(tmp_path):
    first, second = tmp_path / "1.bin", tmp_path / "2.bin"
    path = saved(tmp_path / "a.h5", X, Y, external=[(first, 0, 1200), (second, 16, h5py.h5f.UNLIMITED)])
    net = classifier(source(path))
    assert np.array_equal(values(source(path)), X)
    second.write_bytes(second.read_bytes()[:-4])
    for use in (lambda: trained(net), lambda: net.predict(path), lambda: classifier(source(path, rows=slice(None)))):
        with pytest.raises(md.DataError, match=r"2\.bin, which is cut short: it has 1,212 of 1,216 bytes"):
            use()
    first.unlink()
    with pytest.raises(md.DataError, match=r"1\.bin, which is missing"):
        net.predict(path)


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        path = saved(tmp_path / "a.h5", np.ones((count, 1), np.uint8), np.ones(count, np.uint8))
        tracemalloc.start()
        try:
            trained(
                classifier(source(path, rows=slice(0, None, 2)), source(path, rows=slice(1, None, 2), phase="test")), 1
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000_000) - peak(4_000_000) < 5 * 8_000_000  # small files are held, at 3 bytes for each row here


@pytest.mark.parametrize(
    ("change", "is_hidden"),
    [
        (lambda x: x > 0, True),
        (lambda x: np.where(2 * x - 1 <= 0, 0, 1.0), True),
        (lambda x: np.nan_to_num(x) > 0, False),
        (lambda x: np.where(x == x, x > 0, 0.5), False),
        (lambda x: np.where(np.isfinite(x) & (x > 0), x, 0), False),
        (lambda x: x[:, :2] > 0, False),
    ],
)
def test_a_transform_that_compares_nan_does_not_hide_it(change, is_hidden):
    x, y = rows()
    x[7, 2] = np.nan
    net = classifier(source((x, y), transform=lambda batch, rng: {"data": change(batch["data"])}))
    with pytest.raises(md.DataError, match=r"row 7 holds NaN.* compares") if is_hidden else contextlib.nullcontext():
        trained(net)
