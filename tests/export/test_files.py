"""What the exported files hold, and that none is ever left half written."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl.graph import Window
from tests.export.runtime import check_export, operators

RANDOM = np.random.default_rng(0)
IMAGES, DIGITS = RANDOM.integers(256, size=(37, 28, 28), dtype=np.uint8), np.arange(37) % 10
X = RANDOM.standard_normal((37, 2, 7, 6))


def shaken(*layers, **options):
    net = md.Net(layers, "reference", **options)
    for name, value in net.parameters.items():
        net.parameters[name] = value + RANDOM.uniform(0, 0.01, value.shape)
    return net


@pytest.fixture
def lenet():
    return shaken(
        md.MemoryData(data=[IMAGES, DIGITS + 1], batch_size=8),
        md.Rescale(name="pixels", scale=1 / 256),
        md.Convolution(name="conv1", n_filter=4, kernel=(5, 5)),
        md.Pooling(name="pool1", kernel=(2, 2)),
        md.Convolution(name="conv2", n_filter=5, kernel=(5, 5)),
        md.Pooling(name="pool2", kernel=(2, 2)),
        md.InnerProduct(name="ip1", output_dim=30, neuron="relu"),
        md.InnerProduct(name="ip2", output_dim=10),
        md.SoftmaxLoss(name="loss", bottoms=["ip2", "label"]),
        classes=range(1, 11),
    )


def test_the_versions_names_and_operators_of_an_onnx_file(lenet, tmp_path):
    model = check_export(lenet, {"data": IMAGES}, tmp_path)
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (8, [("", 18)])
    ends = [*model.graph.input, *model.graph.output]
    shapes = {each.name: [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim] for each in ends}
    assert shapes == {"data": ["rows", 28, 28], "loss": ["rows", 10]}
    native = [each for each in operators(model) if each not in ("Mul", "Add", "Reshape", "Identity")]
    assert native == ["Conv", "MaxPool", "Conv", "MaxPool", "Gemm", "Relu", "Gemm", "Softmax"]
    assert {each.name for each in model.graph.initializer} >= set(lenet.parameters)
    assert {each.key: json.loads(each.value) for each in model.metadata_props} == {"classes": list(range(1, 11))}


def test_the_file_names_the_columns_that_it_takes(tmp_path):
    table = pytest.importorskip("pandas").DataFrame(X[:, :, 0, 0], columns=["width", "höhe"])
    net = shaken(md.MemoryData(data=[table], tops=["data"], batch_size=8), md.InnerProduct(output_dim=2))
    (columns,) = check_export(net, {"data": table.to_numpy()}, tmp_path).metadata_props
    assert (columns.key, json.loads(columns.value)) == ("columns", {"data": ["width", "höhe"]})


def test_groups_of_primitives_become_onnxs_own_operators(tmp_path):
    net = shaken(
        md.Input(shape=X.shape[1:]),
        md.Deconvolution(name="up", n_filter=3, kernel=(2, 2), stride=2, neuron="sigmoid"),
        md.Pooling(name="mean", kernel=2, mode="mean"),
        md.Concat(name="all", bottoms=["mean", "data", "mean"]),
        md.Upsample(name="large"),
    )
    found = operators(check_export(net, {"data": X}, tmp_path))
    assert found == ["ConvTranspose", "Sigmoid", "AveragePool", "Concat", "Resize", "Identity"]


def test_measured_preprocessing_and_each_loss_are_exported(tmp_path):
    x, y = 50 + 9 * X[:, :, 0, 0], 1000 + 100 * X[:, :1, 1, 1]
    net = shaken(
        md.MemoryData(data=[x, y, DIGITS], tops=["data", "y", "label"], batch_size=8),
        md.Standardize(name="unit"),
        md.InnerProduct(name="value", output_dim=1),
        md.InnerProduct(name="scores", output_dim=10, bottoms="unit"),
        md.SquareLoss(name="size", bottoms=["value", "y"], standardize=True),
        md.SoftmaxLoss(name="kind", bottoms=["scores", "label"]),
    )
    model = check_export(net, {"data": x}, tmp_path)
    assert [each.name for each in [*model.graph.input, *model.graph.output]] == ["data", "size", "kind"]


@dataclass(frozen=True, kw_only=True)
class Own(md.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(scope, x)


ops = md.ops
LOOSE = Window((7, 6), (2, 3), (2, 2), (2, 3), (2, 0), (1, 1))  # too few windows on one axis, an empty one on both
OWN = {
    "functions": lambda s, x: ops.floor(3 * x) + ops.cos(x) * ops.erf(x) + (x <= 0.5) + ops.minimum(x, 0.2),
    "where on any number": lambda s, x: ops.where(ops.floor(x), x, 7),
    "gather": lambda s, x: ops.gather(x, ops.floor(3 * ops.crop(x, [0] * 4, (md.ROWS, 1, 7, 4)) + 2), 3),
    "lookup": lambda s, x: ops.gather(s.parameter("t", (1, 1, 1, 5), md.initializers.Gaussian()), ops.floor(x + 2), 3),
    "mirror and pad": lambda s, x: ops.crop(ops.flip(x, (1, 3)), (0, -1, 2, 3), (md.ROWS, 4, 2, 6)),
    "outside": lambda s, x: x + ops.crop(x, (0, 0, 9, 0), x.shape),
    "overlap": lambda s, x: (
        ops.crop(x, (0, 0, 0, 0), (md.ROWS, 4, 7, 6)) + ops.crop(x, (0, -1, 0, 0), (md.ROWS, 4, 7, 6))
    ),
    "over rows": lambda s, x: x - ops.mean(x, 0, keepdims=True),
    "repeat": lambda s, x: ops.broadcast(ops.rearrange(ops.max(x, 2), [0, 2, None, 1]), (md.ROWS, 6, 3, 2)),
    "parameter for each row": lambda s, x: ops.broadcast(s.parameter("p", (3,), 2.0), (md.ROWS, 3)) * ops.sum(x),
    "loose convolution": lambda s, x: ops.convolve(x, s.parameter("w", (3, 2, 2, 2), 0.5), LOOSE),
    "loose pooling": lambda s, x: ops.spread(ops.sum_pool(x, LOOSE), LOOSE),
    "zeros before a maximum": lambda s, x: ops.max_pool(
        ops.crop(-abs(x), (0, 0, -1, -1), (md.ROWS, 2, 9, 8)), Window((9, 8), (4, 3), (3, 3), (2, 2), (0, 0), (1, 1))
    ),
    "nearly a softmax": lambda s, x: ops.exp(x) / ops.sum(ops.exp(2 * x), 1, keepdims=True),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_own_layer(name, tmp_path):
    check_export(shaken(md.Input(shape=X.shape[1:]), Own(name="own", function=OWN[name])), {"data": X}, tmp_path)


def test_a_layer_that_is_random_while_it_predicts_is_refused(tmp_path):
    pytest.importorskip("onnx")
    net = shaken(md.Input(shape=3), Own(name="noisy", function=lambda s, x: x + s.uniform(x.shape)))
    with pytest.raises(md.ConfigError, match="'noisy' draws random numbers"):
        net.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_another_top_and_another_size(tmp_path):
    net = shaken(
        md.Input(shape=(2, 5, 5)), md.Convolution(name="a/Conv", n_filter=2, kernel=(3, 3)), md.Softmax(name="a")
    )
    check_export(net, {"data": X}, tmp_path, top="a/Conv", shapes={"data": X.shape[1:]})
    check_export(net, {"data": X[..., :5, :5]}, tmp_path, top="data")
    for options in (
        {"top": "b"},
        {"shapes": {"date": (2, 5, 5)}},
        {"shapes": {"data": (2, 0.5, 5)}},
        {"shapes": (5, 5)},
    ):
        with pytest.raises(md.ConfigError):
            net.export(tmp_path / "other.onnx", **options)


def test_npz_holds_the_parameters_by_their_names(lenet, tmp_path):
    lenet.export(tmp_path / "new" / "lenet.NPZ")
    with np.load(tmp_path / "new" / "lenet.NPZ") as file:
        np.testing.assert_equal(dict(file), dict(lenet.parameters))


def scales(*names):
    return shaken(md.Input(shape=2), *(md.Scale(name=name, bias=False) for name in names))


def test_mat_holds_them_by_names_that_matlab_takes(lenet, tmp_path):
    io, path = pytest.importorskip("scipy.io"), tmp_path / "weights.mat"
    lenet.export(path)
    found = io.loadmat(path)
    for name, value in lenet.parameters.items():
        np.testing.assert_array_equal(found[name.replace("/", "_")], np.atleast_2d(value), strict=True)
    scales("3a/1x1", "_é", "n" * 99).export(path, force=True)
    assert [name for name, *_ in io.whosmat(path)] == ["x3a_1x1_scale", "x___scale", "n" * 57 + "_scale"]
    with pytest.raises(md.ConfigError, match=r"'a\.b/scale' and 'a-b/scale'"):
        scales("a.b", "a-b").export(path, force=True)


@pytest.mark.skipif(not shutil.which("octave-cli"), reason="needs Octave")
def test_the_octave_script_reproduces_predict(lenet, tmp_path):
    io, folder = pytest.importorskip("scipy.io"), Path(__file__).parents[2] / "examples" / "octave"
    lenet.export(tmp_path / "lenet.mat")
    io.savemat(tmp_path / "images.mat", {"images": IMAGES})
    script = "load images.mat; p = predict_lenet('lenet.mat', images); save -v6 result.mat p"
    subprocess.run(["octave-cli", "--norc", "--path", folder, "--eval", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(io.loadmat(tmp_path / "result.mat")["p"], lenet.predict(IMAGES), atol=1e-6)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(lenet, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "lenet.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(md.SnapshotError, match="No space left"):
        lenet.export(tmp_path / "lenet.npz", force=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_an_unknown_ending_or_a_missing_extra_gets_the_fix(lenet, tmp_path, monkeypatch):
    with pytest.raises(md.ConfigError, match=r"\.onnx, \.npz, \.mat.*net\.save"):
        lenet.export(tmp_path / "lenet.h5")
    for module, extra in (("onnx", "onnx"), ("scipy.io", "mat")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(md.ConfigError, match=rf"pip install \"minidl\[{extra}\]\""):
            lenet.export(tmp_path / f"lenet.{extra}")
    assert not list(tmp_path.iterdir())
