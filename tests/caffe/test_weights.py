from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md
from tests.caffe.files import caffemodel, dense, given, layer, load, noise

TEXT = given(1, 3) + dense("a/b", "data", 4) + dense("c", "a/b", 2)
WEIGHTS = {"a/b": [noise(4, 3), noise(4)], "c": [noise(2, 4), noise(2)]}


def check(net):
    for name, (weight, bias) in WEIGHTS.items():
        np.testing.assert_array_equal(net.parameters[f"{name}/weight"], weight)
        np.testing.assert_array_equal(net.parameters[f"{name}/bias"], bias)


def write_hdf5(path, weights):
    with h5py.File(path, "w") as file:
        for name, blobs in weights.items():
            for index, values in enumerate(blobs):
                file[f"data/{name}/{index}"] = values


def test_each_format_gives_the_same_parameters():
    check(load(TEXT, WEIGHTS | {"only in training": [noise(3)]}))
    check(load(TEXT, WEIGHTS, old=True))
    check(load(TEXT, {name: [each.astype(np.float64) for each in blobs] for name, blobs in WEIGHTS.items()}))
    write_hdf5("weights.h5", WEIGHTS)
    check(md.from_caffe("net.prototxt", "weights.h5"))


def test_weights_within_the_text_are_read():
    net = load(given(1, 2) + layer("Scale", "s", "data", "s", "blobs { shape { dim: 2 } data: 3 data: 5 }"))
    assert net.predict(np.ones((1, 2))).tolist() == [[3, 5]]


def test_a_shared_parameter_may_be_stored_under_any_of_its_layers():
    shared = 'param { name: "w" } param { name: "b" }'
    Path("net.prototxt").write_text(
        given(1, 3) + dense("a", "data", 3, extra=shared) + dense("b", "a", 3, extra=shared)
    )
    write_hdf5("weights.h5", {"b": [noise(3, 3), noise(3)]})
    net = md.from_caffe("net.prototxt", "weights.h5")
    assert list(net.parameters) == ["a/weight", "a/bias"]
    np.testing.assert_array_equal(net.parameters["a/weight"], noise(3, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c": [], "old c": WEIGHTS["c"]}, "c/weight   missing.*weights for 'old c'"),
        ({"c": [noise(4, 2), noise(2)]}, r"c/weight   shape \(4, 2\) there, \(2, 4\) here"),
        ({"c": WEIGHTS["c"][:1]}, "c/bias   missing"),
        ({"c": [*WEIGHTS["c"], noise(1)]}, "3 blobs there, 2 here"),
        ({"c": [noise(2, 4), np.float32([np.nan, 0])]}, "c/bias   holds NaN"),
    ],
)
def test_a_layer_that_does_not_fit_is_listed_unless_it_is_skipped(change, message):
    with pytest.raises(md.SnapshotError, match=rf"(?s){message}.*skip=\['c'\]"):
        load(TEXT, WEIGHTS | change)
    net = load(TEXT, WEIGHTS | change, skip="c")
    np.testing.assert_array_equal(net.parameters["a/b/weight"], WEIGHTS["a/b"][0])
    np.testing.assert_array_equal(net.parameters["c/weight"], load(TEXT).parameters["c/weight"])


def test_a_mistyped_skip_is_refused():
    with pytest.raises(md.ConfigError, match="Did you mean 'a/b'"):
        load(TEXT, WEIGHTS, skip=["a_b"])


def test_no_cut_or_foreign_file_loads():
    load(TEXT).save("ours.h5")
    write_hdf5("whole.h5", WEIGHTS)
    whole, hdf5 = caffemodel(WEIGHTS), Path("whole.h5").read_bytes()
    cut = [whole[:size] for size in range(0, len(whole), 3)]
    for content in [*cut, hdf5[:1000], TEXT.encode(), b"version https://git-lfs", Path("ours.h5").read_bytes()]:
        Path("bad").write_bytes(content)
        with pytest.raises(md.SnapshotError, match="bad"):
            md.from_caffe("net.prototxt", "bad")
    np.savez("weights.npz", w=noise(3))
    Path("pointer.caffemodel").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, kind in (("weights.npz", "a zip archive"), ("pointer.caffemodel", "a Git LFS pointer")):
        with pytest.raises(md.SnapshotError, match=f"it is {kind}"):
            md.from_caffe("net.prototxt", path)
    for path in ("nowhere", "."):
        with pytest.raises(md.SnapshotError, match="cannot read the weights"):
            md.from_caffe("net.prototxt", path)
