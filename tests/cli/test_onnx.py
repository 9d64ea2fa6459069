"""Each command on an ONNX model, which has no loss and its own name for the input."""

from pathlib import Path

import numpy as np
import pytest

import minidl as md
from tests.data.nets import rows, saved
from tests.files.test_lengths import run

onnx = pytest.importorskip("onnx")

X, Y = rows(40)
WEIGHT = np.float32([[0.5, 1], [1, 0], [0, -1]])
SCORES = X @ WEIGHT
SHARES = np.exp(SCORES) / np.exp(SCORES).sum(axis=1, keepdims=True)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIDL_BACKEND", "reference")
    saved("a.h5", X, Y)
    np.savetxt("a.csv", np.c_[X, Y + 5], delimiter=",", header="a,b,c,label", comments="")


def write(last):
    x, y = (onnx.helper.make_tensor_value_info(name, 1, ["n", n]) for name, n in (("input.1", 3), ("y", 2)))
    nodes = [onnx.helper.make_node("MatMul", ["input.1", "w"], ["z"]), onnx.helper.make_node(last, ["z"], ["y"])]
    graph = onnx.helper.make_graph(nodes, "g", [x], [y], [onnx.numpy_helper.from_array(WEIGHT, "w")])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), "m.onnx")


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_a_classifier_is_scored_and_trained_alike_with_or_without_its_softmax(last, capsys):
    write(last)
    expected = [-np.log(SHARES[range(40), Y]).mean(), np.mean(SCORES.argmax(axis=1) == Y)]
    for data in ("a.h5", "a.csv --class 5 --class 6"):
        assert list(run(capsys, f"test m.onnx {data}")["scores"].values()) == pytest.approx(expected, 1e-5)
    run(capsys, "train m.onnx --data a.h5 --method sgd --lr 0.1 --max-iter 1 --batch-size 40 --snapshots run")
    step = 0.1 * X.T @ (SHARES - np.eye(2)[Y]) / 40
    assert np.allclose(md.load("run").parameters["model/w"], WEIGHT - step, atol=1e-5)
    assert run(capsys, "train run --data a.h5 --max-iter 2")["iteration"] == 2


def test_targets_of_the_outputs_shape_make_it_a_regression(capsys):
    write("Identity")
    saved("b.h5", X, SCORES + 3)
    assert run(capsys, "test m.onnx b.h5")["scores"]["rmse1"] == pytest.approx(3)


def test_the_other_commands(capsys):
    write("Softmax")
    for data in ("a.h5", "a.csv"):
        run(capsys, f"predict m.onnx {data} out.npy --force")
        assert np.allclose(np.load("out.npy"), SHARES, atol=1e-6)
    assert run(capsys, "inspect m.onnx")["parameters"] == {"model/w": [3, 2]}
    run(capsys, "convert m.onnx m.h5")
    assert np.allclose(md.load("m.h5").predict(X), SHARES, atol=1e-6)
    run(capsys, "draw m.onnx m.svg")
    assert "input.1" in Path("m.svg").read_text()
    assert run(capsys, "time m.onnx --rows 2 --backend cpu")["timings"]
