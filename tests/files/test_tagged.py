import gzip

import h5py
import numpy as np
import pytest

import minidl as md

SERIES = np.random.default_rng(0).normal(size=(4, 3, 5)).round(3)
KINDS = ["walk", "run", "NA", "run"]
ARFF = """% a comment, with commas
@RELATION 'two words'

@ATTRIBUTE 'petal length'\tREAL
@attribute width numeric
@attribute kind{'a, b', "it's", c}
@DATA
% another
1.5,-2,'a, b'
3, 4e1, 'it\\'s'

5,?,c % a remark
"""


def packed(folder, content, name="in.txt", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    md.pack(folder / name, folder / "out.h5", force=True, **options)
    with h5py.File(folder / "out.h5") as file:
        label = file.get("label")
        label = None if label is None else (label.asstr() if label.dtype == object else label)[()].tolist()
        return file["data"][()], label, list(file["data"].attrs.get("columns", ()))


def channels(row, between):
    return between.join(",".join(map(str, channel)) for channel in row)


def ts(x, tag, labels=None):
    rows = [channels(row, ":") + (f":{labels[k]}" if labels else "") for k, row in enumerate(x)]
    return "\n".join(["#About: it"] * 300 + ["@problemName Moves", "@timeStamps false", tag, "@data", *rows])


@pytest.mark.parametrize("x", [SERIES, SERIES[:, :1]])
@pytest.mark.parametrize(
    ("tag", "labels"),
    [
        ("@classLabel true walk run NA", KINDS),
        ("@classlabel true -1 1", [1, -1, 1, 1]),
        ("@targetLabel true", [0.5, 2, -1.25, 3]),
        ("@classLabel false", None),
    ],
)
def test_ts_gives_channels_and_labels(tmp_path, x, tag, labels):
    for options in [{}, {"label": "last"}] if labels else [{}]:
        data, label, names = packed(tmp_path, gzip.compress(ts(x, tag, labels).encode()), **options)
        assert np.array_equal(data, x.astype(np.float32))
        assert (label, names) == (labels, [])


def test_arff_gives_names_and_takes_the_last_attribute_for_the_label(tmp_path):
    data, label, names = packed(tmp_path, ARFF.replace("\n", "\r\n"), on_bad_row="keep")
    np.testing.assert_array_equal(data, [[1.5, -2], [3, 40], [5, np.nan]])
    assert (label, names) == (["a, b", "it's", "c"], ["petal length", "width"])
    assert packed(tmp_path, "@relation r\n@attribute a real\n@attribute y real\n@data\n1,2.5\n")[1] == [2.5]


def test_arff_with_several_channels(tmp_path):
    inner = [f"@attribute t{k} numeric" for k in range(5)]
    rows = ["'" + channels(row, "\\n") + f"',{k}" for k, row in enumerate(SERIES)]
    head = ["@relation r", "@attribute x relational", *inner, "@end x", "@attribute y {0,1,2,3}", "@data"]
    data, label, _ = packed(tmp_path, "\n".join(head + rows))
    assert np.array_equal(data, SERIES.astype(np.float32))
    assert label == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("@classLabel true a\n@data\n1,2:3,4:a\n1:2,3,4:a\n", r"line 4 has series of the lengths \[1, 3\]"),
        ("@classLabel true a\n@data\n1,2:a\n1,?:a\n", "line 4.*missing"),
        ("@timeStamps true\n@data\n(0,1),(1,2)\n", "time stamp"),
        ("@problemName p\n@data\n", "no series"),
        ("@relation r\n1,2\n", "before @data"),
        ("@relation r\n@data\n1,2\n", "line 3 has 2 cells"),
        (ARFF, "line 12, column 'width'.*missing"),
        (ARFF + "{0 1, 2 c}\n", "line 13.*sparse"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(md.DataError, match=message):
        packed(tmp_path, content)
