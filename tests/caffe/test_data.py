from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.net import core_of
from tests.caffe.files import blob, database, dense, given, layer, load, memory, noise

X, Y = 100 * noise(6, 3, 6, 7), np.arange(6) % 2
SEEN = layer("Power", "seen", "data")
HEAD = dense("fc", "data", 2) + layer("SoftmaxWithLoss", "loss", "fc label")


def transformed(options, x=X, weights=None):
    net = load(database(options=f"transform_param {{ {options} }}") + SEEN, weights, data=[memory(x, Y)])
    np.testing.assert_array_equal(net.predict(x, "data"), net.predict(x, "seen"))
    return net.predict(x, "seen")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", X),
        ("scale: 0.5 mean_value: 8", (X - 8) / 2),
        ("mean_value: [1, 2, 3] scale: 2", (X - np.reshape([1, 2, 3], (3, 1, 1))) * 2),
        ('mean_file: "mean.binaryproto" scale: 0.25 crop_size: 3', ((X - X[0]) / 4)[:, :, 1:4, 2:5]),
    ],
)
def test_the_transform_survives_as_layers(options, expected):
    Path("mean.binaryproto").write_bytes(blob(X[0], old=True))
    np.testing.assert_allclose(transformed(options), expected, atol=1e-4)


def test_old_files_keep_the_transform_among_the_data_options():
    text = """layers { name: "d" type: DATA top: "data" top: "label" data_param { source: "db" scale: 0.5 } }
              layers { name: "seen" type: POWER bottom: "data" top: "seen" }"""
    np.testing.assert_allclose(load(text, data=[memory(X, Y)]).predict(X), X / 2)


def test_window_data_gives_its_transform_and_the_centre_of_its_mean():
    options = """transform_param { crop_size: 4 mean_file: "mean" }
        window_data_param { source: "windows.txt" batch_size: 3 scale: 0.5 fg_threshold: 0.5 bg_threshold: 0.5
                            fg_fraction: 0.25 context_pad: 1 crop_mode: "warp" cache_images: true root_folder: "a" }"""
    Path("mean").write_bytes(blob(mean := noise(3, 7, 7), old=True))
    text, x = layer("WindowData", "windows", "", "data label", options) + SEEN, X[..., :4, :4]
    np.testing.assert_allclose(load(text, data=[memory(x, Y)]).predict(x), (x - mean[:, 1:5, 1:5]) / 2, atol=1e-4)
    with pytest.raises(md.ConfigError, match=r"data=\[.*batch_size=3"):
        load(text)


def test_each_phase_has_its_own_transform():
    train = database(options="include { phase: TRAIN } transform_param { crop_size: 4 mirror: true scale: 2 }")
    test = database(options="include { phase: TEST } transform_param { crop_size: 4 scale: 3 }")
    net = load(train + test + SEEN + HEAD, data=[memory(X, Y)])
    np.testing.assert_allclose(net.predict(X, "seen"), 3 * X[:, :, 1:5, 1:5], 1e-6)
    assert {(x.phase, x.mirror) for x in net.layers if isinstance(x, md.Crop)} == {("train", True), ("test", False)}
    assert [x.scale for x in core_of(net).training_layers if isinstance(x, md.Rescale)] == [2]


def test_test_rows_are_not_mirrored_and_the_user_is_told():
    with pytest.warns(UserWarning, match="mirror: true"):
        np.testing.assert_array_equal(transformed("mirror: true"), X)


def test_a_missing_mean_file_is_measured_only_for_a_net_that_starts_afresh():
    with pytest.warns(UserWarning, match="'gone' is missing"):
        np.testing.assert_allclose(transformed('mean_file: "gone"'), X - X.mean(0), atol=1e-3)
    with pytest.raises(md.DataError, match="mean_file gone"):
        transformed('mean_file: "gone"', weights={"fc": [noise(2)]})


def test_a_mean_that_does_not_fit_is_refused():
    Path("mean").write_bytes(blob(noise(3, 7, 6), old=True))
    with pytest.raises(md.ShapeError, match=r"mean_file.*\(1, 3, 7, 6\)"):
        transformed('mean_file: "mean"')
    with pytest.raises(md.ShapeError, match="2 `mean_value`"):
        transformed("mean_value: [1, 2]")


CONV = layer("Convolution", "conv", "data", "conv", "convolution_param { num_output: 2 kernel_size: 3 }")


@pytest.mark.parametrize("head", [database(), given(1, 1, 6, 7)])
def test_images_without_a_channel_axis_have_one_channel(head):
    assert load(head + CONV, data=[memory(X[:, 0], Y)]).predict(X[:, 0]).shape == (6, 2, 4, 5)


def test_channels_last_rows_are_refused_until_a_layer_in_data_moves_them():
    x = noise(6, 16, 16, 3)
    with pytest.raises(md.ShapeError, match=r"md\.Channels"):
        load(database() + CONV, data=[memory(x, Y)])
    data = [memory(x, Y, name="raw", tops=("raw", "label")), md.Channels(name="data", axis=-1)]
    assert load(database() + CONV, data=data).parameters.shapes["conv/weight"] == (2, 3, 3, 3)


def test_memory_data_is_an_input():
    options = "memory_data_param { batch_size: 1 channels: 3 height: 6 width: 7 }"
    np.testing.assert_array_equal(load(layer("MemoryData", "m", "", "data label", options) + SEEN).predict(X), X)


def test_the_files_own_hdf5_layers_are_read_from_any_working_folder():
    Path("project/models").mkdir(parents=True)
    text = ""
    for phase, rows in (("TRAIN", 6), ("TEST", 5)):
        with h5py.File(f"project/{phase}.h5", "w") as file:
            file["data"], file["label"] = X[:rows], Y[:rows]
        Path(f"project/{phase}.txt").write_text(f"{phase}.h5\n")
        options = f'include {{ phase: {phase} }} hdf5_data_param {{ source: "{phase}.txt" batch_size: 2 }}'
        text += layer("HDF5Data", "data", "", "data label", options)
    Path("project/models/net.prototxt").write_text(text + HEAD)
    net = md.from_caffe("project/models/net.prototxt", backend="reference")
    assert net.evaluate().rows == 5
    net.parameters["fc/weight"] = noise(2, X[0].size) / 1000
    in_order = [net.evaluate((X[first : first + 2], Y[first : first + 2]))["loss"] for first in (0, 2, 4, 0)]
    np.testing.assert_allclose(md.Solver(net, md.SGD(0), progress=False).solve(4).loss, in_order, rtol=1e-5)
    with pytest.raises(md.DataError, match=r"(?s)TRAIN\.txt.*data=\["):
        load(text + HEAD)
