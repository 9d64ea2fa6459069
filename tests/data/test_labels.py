import h5py
import numpy as np
import pytest

from minidl import ConfigError, DataError
from minidl.data import IGNORED, Labels
from tests.data.helpers import batches, in_memory, on_disk, whole, write

INDICES = np.array([2, 0, 1, 1, 0, 2, 2])
NAMES = np.array(["cat", "émeu", "dog"])


def encode(label, labels, rows=None, **options):
    return in_memory(np.zeros((rows or len(label), 2)), label, **options).with_labels({"label": labels})


@pytest.mark.parametrize(
    ("label", "classes"),
    [
        *[(INDICES.astype(dtype), None) for dtype in ["u1", "u8", ">i4", "f2", "f8"]],
        (INDICES.tolist(), None),
        (INDICES.astype(object), None),
        (INDICES[:, None], None),
        (INDICES[None], None),
        (INDICES[:, None, None, None], None),
        (np.eye(3)[INDICES], None),
        (np.eye(3, dtype=bool)[INDICES], None),
        (INDICES + 1.0, [1, 2, 3]),
        (-INDICES, np.array([0, -1, -2])),
        (INDICES + 2**40, range(2**40, 2**40 + 3)),
        (np.array([0.1, 0.2, 0.3])[INDICES], [0.1, 0.2, 0.3]),
        (NAMES[INDICES], NAMES),
        (NAMES[INDICES].astype(object), NAMES.tolist()),
        (np.char.encode(NAMES[INDICES], "utf-8")[None], NAMES.tolist()),
    ],
)
def test_each_form_of_label_becomes_indices(label, classes):
    dataset = encode(label, Labels(3, classes=classes), rows=7, batch_size=7, shuffle=False)
    assert dataset.shapes["label"] == ()
    assert whole(dataset, "label").tolist() == batches(dataset, 1, "label")[0].tolist() == INDICES.tolist()
    assert dataset.class_counts["label"].tolist() == [2, 2, 3]


@pytest.mark.parametrize("dtype", [h5py.string_dtype(), "S8"])
def test_text_labels_in_a_file(tmp_path, dtype):
    label = np.array([name.encode() for name in NAMES[INDICES]], dtype)
    dataset = on_disk(write(tmp_path / "a.h5", np.zeros((7, 2)), label))
    assert dataset.label_counts("label") == {"cat": 2, "dog": 3, "émeu": 2}
    assert whole(dataset.with_labels({"label": Labels(3, classes=NAMES)}), "label").tolist() == INDICES.tolist()
    with pytest.raises(DataError, match="row 0 holds the text 'dog'"):
        whole(dataset)


@pytest.mark.parametrize(
    ("label", "count", "fix"),
    [
        (INDICES + 1.0, 3, "classes=[1, 2, 3]"),
        (np.array([1, -1, 1]), 2, "classes=[-1, 1]"),
        (NAMES[INDICES], 3, "classes=['cat', 'dog', 'émeu']"),
    ],
)
@pytest.mark.parametrize("skip", [False, True])
def test_other_values_get_the_fix_and_are_never_skipped(label, count, fix, skip):
    with pytest.raises(DataError) as caught:
        encode(label, Labels(count), skip_bad_rows=skip)
    assert f"md.Net(layers, {fix})" in str(caught.value)


@pytest.mark.parametrize(("value", "shown"), [(2.5, "2.5"), (np.nan, "NaN"), (3, "label 3"), (-1, "label -1")])
def test_a_wrong_label_is_named_by_file_and_row(tmp_path, value, shown):
    label = INDICES.astype(float)
    good = write(tmp_path / "good.h5", np.zeros((7, 2)), label)
    label[4] = value
    dataset = on_disk([good, write(tmp_path / "bad.h5", np.zeros((7, 2)), label)])
    with pytest.raises(DataError, match=rf"bad\.h5, dataset 'label', row 4 .*{shown}"):
        dataset.with_labels({"label": Labels(3)})


def test_a_missing_label_can_be_skipped_and_unused_rows_are_not_checked():
    label = np.array([0, np.nan, 1, 99])
    dataset = in_memory(np.zeros((4, 2)), label, rows=slice(3), skip_bad_rows=True).with_labels({"label": Labels(2)})
    assert whole(dataset, "label").tolist() == [0, 1]


@pytest.mark.parametrize("ignore", [255, -1])
def test_labels_for_each_position_with_one_ignored(ignore):
    mask = np.array([[[[0, 1], [ignore, 1]]], [[[2, ignore], [0, 0]]]])
    dataset = encode(mask, Labels(3, (2, 2), ignore=ignore))
    assert whole(dataset, "label").tolist() == [[[0, 1], [IGNORED, 1]], [[2, IGNORED], [0, 0]]]
    assert dataset.class_counts["label"].tolist() == [3, 2, 1]
    shares = whole(encode(mask, Labels(3, (2, 2), ignore=ignore, soft=True)), "label")
    assert shares[0].tolist() == [[[1, 0], [0, 0]], [[0, 1], [0, 1]], [[0, 0], [0, 0]]]


def test_soft_labels_pass_through():
    soft = np.array([[1, 0], [0.25, 0.75]])
    dataset = encode(soft, Labels(2))
    assert dataset.labels["label"].soft and dataset.shapes["label"] == (2,)
    assert (whole(dataset, "label") == soft).all()
    assert dataset.class_counts["label"].tolist() == [1.25, 0.75]


@pytest.mark.parametrize(
    ("row", "message"), [([1, 0, 1], "binary loss"), ([0, 0, 0], "add up to 1"), ([2, -1, 0], "add up to 1")]
)
def test_rows_that_are_no_distribution(row, message):
    with pytest.raises(DataError, match=f"row 1 .*{message}"):
        encode(np.array([[0, 1, 0], row]), Labels(3))


def test_labels_of_another_shape():
    with pytest.raises(DataError, match=r"shape \(4,\), but the scores have \(3,\)"):
        encode(np.eye(4), Labels(3))


@pytest.mark.parametrize(("classes", "message"), [([1, 1], "once"), ([1, "a"], "once"), ([1, 2, 3], "scores 2")])
def test_classes_that_cannot_be_right(classes, message):
    with pytest.raises(ConfigError, match=message):
        Labels(2, classes=classes)


def test_a_label_outside_the_given_classes():
    with pytest.raises(DataError, match=r"row 0 has the label 'dog', but .* classes=\['cat', 'émeu'\]"):
        encode(NAMES[INDICES], Labels(2, classes=["cat", "émeu"]))


def test_classes_that_the_stored_type_has_merged_are_refused():
    days = np.array([20240103, 20240104, 20240105])
    assert encode(days, Labels(3, classes=days)).class_counts["label"].tolist() == [1, 1, 1]
    with pytest.raises(DataError, match="not distinct as float32"):
        encode(days.astype(np.float32), Labels(3, classes=days))


def test_classes_are_not_names_for_other_values():
    with pytest.raises(DataError, match="no other names"):
        encode(INDICES, Labels(3, classes=NAMES))
