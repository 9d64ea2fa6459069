"""What minidl exports comes back, and predicts and trains as the net did."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import minidl as md
from tests.export.test_every_layer import shaken
from tests.from_onnx.graphs import assert_close, learner, rows
from tests.layers.cases import CASES


def round_trip(net, folder, **options):
    net.export(folder / "model.onnx", **options)
    return md.load(folder / "model.onnx", "reference")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_layer(case, tmp_path):
    consulted = case.layer.consults
    bottoms = case.layer.bottoms or [f"input{index}" for index in range(len(case.inputs) - len(consulted))]
    arrays = [
        x[np.arange(5) % len(x)] if isinstance(x, np.ndarray) else rows(5, *x[1:], seed=n)
        for n, x in enumerate(case.inputs)
    ]
    data = md.MemoryData(data=arrays, tops=[*bottoms, *consulted], batch_size=5)
    net = shaken(md.Net([data, replace(case.layer, bottoms=bottoms)], "reference"))
    given = dict(zip(data.tops, arrays, strict=True))
    for top in net.layers[-1].tops:
        back = round_trip(net, tmp_path, top=top)
        assert_close(back.predict({name: given[name] for name in back.layers[-1].bottoms}), net.predict(given, top))


class Running(md.Layer):
    def forward(self, scope, x):
        weight = scope.parameter("weight", (x.shape[1],) * 2, md.initializers.Uniform(-0.5, 0.5))

        def step(h, now):
            return (h := md.ops.tanh(h @ weight + now)), h

        return md.ops.scan(step, x[..., 0], x, reverse=True)[1]


BODIES = {
    "windows": [
        md.Convolution(n_filter=4, kernel=(3,), stride=2, pad="same"),
        md.BatchNorm(neuron="relu"),
        md.Pooling(kernel=(2,), mode="mean"),
    ],
    "recurrent": [md.LSTM(output_dim=3, bidirectional=True), md.GRU(output_dim=3)],
    "attention": [md.Positions(max_length=30), md.Attention(n_head=2, causal=True), md.GroupNorm(n_group=2)],
    "scan": [Running()],
}


@pytest.mark.parametrize("name", BODIES)
def test_free_axes_predict_and_train(name, tmp_path):
    x, target = [rows(2, size, seed=size) for size in (9, 20, 6, 13)], rows(4, 2)
    head = [md.GlobalPooling(), md.InnerProduct(name="model", output_dim=2)]
    loss = md.SquareLoss(bottoms=["model", "label"], weight=0.5)
    data = md.MemoryData(data=[x, target], batch_size=4, shuffle=False)
    net = shaken(md.Net([data, *BODIES[name], *head, loss], "reference"))
    others = [rows(2, size) for size in (7, 29)]
    assert_close(round_trip(net, tmp_path).predict(others), net.predict(others))
    again = learner(tmp_path / "model.onnx", x, target)
    ours, theirs = (md.Solver(each, md.SGD(0.01)).solve(max_iter=3).loss for each in (again, net))
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4) and ours[2] < ours[0]


def test_checks_of_sizes_and_tokens_come_back(tmp_path):
    layers = [md.Input(shape=5), md.Embedding(n_token=9, output_dim=4), md.Positions(max_length=6)]
    back = round_trip(net := md.Net(layers, "reference"), tmp_path, shapes={"data": (None,)})
    assert_close(back.predict([[1, 8, 0]]), net.predict([[1, 8, 0]]))
    for bad in ([[1, 9, 0]], [[1] * 7]):
        with pytest.raises(md.DataError):
            back.predict(bad)


def test_classes_columns_and_gaps_come_back(tmp_path):
    table, labels = pd.DataFrame(rows(12, 3), columns=list("abc")), np.array(["no", "yes"] * 6)
    table.iloc[2, 1] = np.nan
    layers = [
        md.MemoryData(data=[table, labels], batch_size=4),
        md.FillMissing(indicator=True),
        md.InnerProduct(name="scores", output_dim=2),
    ]
    net = md.Net([*layers, md.SoftmaxLoss(bottoms=["scores", "label"])], "reference", classes=["no", "yes"])
    back = round_trip(net, tmp_path)
    assert_close(back.predict(table[list("cab")]), net.predict(table))
    assert list(back.classify(table)) == list(net.classify(table))


def test_an_offset_is_subtracted_in_float64(tmp_path):
    x = rows(40, 2) * [20, 1e-7] + [1.7e9, 3]
    net = md.Net([md.MemoryData(data=[x], tops="data", batch_size=4), md.Standardize()], "reference")
    round_trip(net, tmp_path).save(tmp_path / "model.h5")
    assert_close(md.load(tmp_path / "model.h5").predict(x), net.predict(x))
    layers = [md.MemoryData(data=[x, rows(40, 1)], batch_size=4), md.from_onnx(tmp_path / "model.onnx")]
    head = [md.InnerProduct(name="y", output_dim=1), md.SquareLoss(bottoms=["y", "label"])]
    built = md.Net([*layers, *head], "reference")
    assert md.Solver(built, md.SGD(0.01), progress=False).solve(max_iter=3).loss.max() < 20
    assert_close(built.predict(x, "model"), net.predict(x))
    with pytest.raises(md.ConfigError, match="float64"):
        md.Net([layers[0], md.Identity(), layers[1]])
