"""Padding never changes a result."""

from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl.graph.sizes import capacity
from minidl.interop.caffe import layers as caffe
from minidl.testing import Trial, check_layer
from tests.backends_under_test import on_each_backend
from tests.layers.cases import CASES, F, labels, torch
from tests.wiring.drawn_nets import DrawnNet

ROWS, RATE = 5, 0.01


def with_nan(rows):
    """Padded beyond the longest, and each row's sizes."""
    sizes = np.array([row.shape[1:] for row in rows])
    x = np.full((len(rows), len(rows[0]), *sizes.max(0) + 1), np.nan, np.float32)
    for padded, row in zip(x, rows, strict=True):
        padded[tuple(map(slice, row.shape))] = row
    return x, sizes


def check_drawn_net(rank, seed, backend):
    """False if too few of the drawn rows fit the net."""
    drawn, rows, fixed, unfit = DrawnNet(rank, seed), [], [], []
    for row in (drawn.row() for _ in range(30) if len(rows) < ROWS):
        try:
            fixed.append(md.Net([md.Input(shape=row.shape), *drawn.layers], "reference"))
            rows.append(row)
        except md.ShapeError as error:
            unfit += [] if "Mocha" in str(error) else [row]
    if len(rows) < ROWS:
        return False
    targets = [drawn.target(net.predict(row[None])[0]) for net, row in zip(fixed, rows, strict=True)]
    x, sizes = with_nan(rows)
    data = md.MemoryData(data=[x, targets], sizes={"data": sizes}, batch_size=ROWS)
    net = md.Net([data, *drawn.layers, drawn.loss], backend, seed)
    for name, value in net.parameters.items():  # a bias of 0 would hide a leak
        net.parameters[name] = value + drawn.random.uniform(0.05, 0.3, value.shape) / value[0].size
    before, tolerance = dict(net.parameters), 1e-5 if isinstance(backend, md.Reference) else 3e-4

    def compare(found, expected, what):
        expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
        assert np.shape(found) == np.shape(expected), what
        atol = tolerance * max(1, np.abs(expected).max())
        np.testing.assert_allclose(found, expected, 0, atol, equal_nan=False, err_msg=f"{what} of seed {seed}")

    for found, alone, row in zip(net.predict(x, drawn.top, sizes=sizes), fixed, rows, strict=True):
        alone.parameters.update(before)
        compare(found, alone.predict(row[None])[0], "a prediction")
    for row in unfit[:2]:
        with pytest.raises(md.DataError, match=r"row 2\b"):
            net.predict([*rows[:2], row])

    theirs = {name: torch.tensor(value, dtype=torch.float64) for name, value in before.items()}
    learnt = {name: each.requires_grad_() for name, each in theirs.items() if not name.endswith(("mean", "variance"))}
    (loss := drawn.twin_loss(rows, targets, theirs)).backward()
    compare(md.Solver(net, md.SGD(RATE), progress=False).solve(max_iter=1).loss[0], loss, "the loss")
    for name, after in net.parameters.items():
        found, expected = (
            ((before[name] - after) / RATE, theirs[name].grad) if name in learnt else (after, theirs[name])
        )
        compare(found, expected, name)
    return True


@on_each_backend
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("first", [0, pytest.param(100, marks=pytest.mark.slow)])
def test_drawn_nets_predict_as_each_row_alone_and_train_as_pytorch(rank, first, backend):
    if first and rank == 3 and isinstance(backend, md.Reference):
        pytest.skip("attention over a padded volume takes the reference minutes")
    count = (8 if isinstance(backend, md.Reference) else 1) * (3 if first else 1)
    assert sum(check_drawn_net(rank, seed, backend) for seed in range(first, first + count)) > count / 2


IMAGE = (3, 4, 5, 6)
LAYERS = {name: (case.layer, case.inputs) for name, case in CASES.items() if "530" not in name} | {
    "MVN": (caffe.CaffeMVN(axis=2, variance=True, eps=0.1), [IMAGE]),
    "ArgMax": (caffe.CaffeArgMax(axis=3, top_k=2, values=False), [IMAGE]),
    "ArgMax of rows": (caffe.CaffeArgMax(axis=None, top_k=2, values=True), [IMAGE]),
    "CaffeSoftmaxLoss": (caffe.CaffeSoftmaxLoss(over="positions"), [IMAGE, labels(4, 3, 5, 6)]),
    "Caffe's pooling": (md.Pooling(kernel=(2, 4), stride=3, mode="mean", rounding="caffe"), [IMAGE]),
}


@pytest.mark.parametrize(("layer", "inputs"), LAYERS.values(), ids=LAYERS)
def test_each_layer_gives_a_row_what_it_would_alone(layer, inputs):
    try:
        trial = Trial(layer, inputs, training=False, mixed=True)
    except md.ShapeError:
        assert isinstance(layer, md.InnerProduct | md.Scale)
    else:
        trial.check_rows(trial.run(md.Reference()), 1e-5) if trial.sizes else None


@pytest.mark.parametrize(
    "layer", [md.Dropout(), md.Dropout(over="channels"), md.Crop(size=(2, 3), mirror=True)], ids=str
)
def test_noise_reads_no_padding(layer):
    check_layer(layer, (9, 4, 5, 6), backends=[])


@dataclass(frozen=True, kw_only=True)
class Scaled(md.Layer):
    by: object

    def forward(self, scope, x):
        return x * self.by(x.shape[2])


def test_check_layer_finds_a_layer_that_depends_on_the_padding():
    check_layer(Scaled(by=lambda n: n), (4, 2, 9), backends=[])
    check_layer(Scaled(by=np.sqrt), (4, 2, 9), backends=[])  # nets refuse this one
    with pytest.raises(AssertionError, match=r"on rows of different sizes: row \d .* alone"):
        check_layer(Scaled(by=capacity), (4, 2, 9), backends=[])


SIGNALS = [np.ones((2, n), np.float32) for n in (9, 4, 12)]


class Middle(md.Metric):
    def forward(self, scope, x):
        return x[:, :, int(x.shape[2] / 2)]


def test_a_metric_that_cannot_honour_sizes_leaves_training_alone():
    rows = [np.arange(n, dtype=np.float32)[None] for n in (9, 4, 12)]
    layers = [md.Standardize(name="x"), md.Scale(name="y"), md.SquareLoss(bottoms=["y", "x"])]
    data = md.MemoryData(data=[rows], tops="data", batch_size=3)
    net = md.Net([data, *layers, Middle(name="middle", bottoms="data")], "reference")
    md.Solver(net, md.SGD(0.1), progress=False).solve(max_iter=1)
    assert net.evaluate({"data": rows})["middle"] == pytest.approx((4 + 2 + 6) / 3)


@pytest.mark.parametrize("layer", [md.LSTM(output_dim=2), md.Convolution(n_filter=2, kernel=(2,))], ids=str)
def test_a_wide_and_short_row_is_doubted_only_when_the_net_is_built(layer):
    with pytest.raises(md.ShapeError, match="its 3 channels come last"):
        md.Net([md.Input(shape=(40, 3)), layer])
    net, x = md.Net([md.Input(shape=(40, 50)), layer], "reference"), np.ones((1, 40, 50))
    short = net.predict(x[..., :3])
    np.testing.assert_allclose(short, net.predict(x)[..., : short.shape[-1]], 1e-6)


def test_batch_norm_after_all_rows_are_pooled_to_one_position():
    layers = [md.Pooling(kernel=(12,), stride=12, pad="same"), md.BatchNorm(name="norm", momentum=0)]
    x = [np.full((1, n), n, np.float32) for n in (9, 4, 11)]
    net = md.Net(
        [md.MemoryData(data=[x], tops="data", batch_size=3), *layers, md.SquareLoss(bottoms=["norm", "pooling1"])],
        "reference",
    )
    md.Solver(net, md.SGD(0.1), progress=False).solve(max_iter=1)
    assert [net.parameters[f"norm/{name}"].item() for name in ("mean", "variance")] == pytest.approx([8, 13])


@pytest.mark.parametrize("soft", [False, True])
def test_targets_may_be_of_one_size_where_the_rows_are_not(soft):
    random = np.random.default_rng(0)
    x, y = [random.normal(size=(3, n)) for n in (7, 8)], random.integers(3, size=(2, 4))
    layers = [md.Pooling(kernel=(2,)), md.SoftmaxLoss(name="loss", bottoms=["pooling1", "label"])]
    labels = np.eye(3)[y].swapaxes(1, 2) if soft else y
    net = md.Net([md.MemoryData(data=[x, labels], batch_size=2), *layers], "reference")
    scores = torch.stack([F.max_pool1d(torch.tensor(row), 2, ceil_mode=True) for row in x])
    assert net.evaluate([x, labels])["loss"] == pytest.approx(F.cross_entropy(scores, torch.tensor(y)).item())
    with pytest.raises(md.DataError, match=r"row 0.*name their top in `sizes`"):
        md.Net([md.MemoryData(data=[[x[0][:, :5], x[1]], labels], batch_size=2), *layers], "reference")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([md.InnerProduct(output_dim=2)], r"InnerProduct 'innerproduct1', reading 'data' \(rows, 2, ≤12\).*GlobalPool"),
        ([md.Flatten(), md.InnerProduct(output_dim=2)], "InnerProduct.*GlobalPooling"),
        ([md.Reshape(shape=(2, 12))], "Reshape.*-1.*Crop"),
        ([md.Scale(axis=2)], "Scale.*must be fixed.*GlobalPooling"),
        ([Scaled(by=np.sqrt)], "Scaled.*as one number.*GlobalPooling"),
        ([Scaled(by=np.arange)], "Scaled.*as one number.*GlobalPooling"),
        ([md.Permute(axes=(0, 2, 1)), md.LSTM(output_dim=2)], r"LSTM.*md.Channels\(axis=-1\)"),
        ([md.Permute(axes=(0, 2, 1)), md.Standardize(), md.Convolution(n_filter=1, kernel=(3,))], "axis=-1"),
        ([md.SoftmaxLoss(bottoms=["data", "label"])], "SoftmaxLoss.*GlobalPooling"),
    ],
)
def test_a_layer_that_cannot_honour_sizes_is_named_with_the_fix(layers, message):
    with pytest.raises(md.ShapeError, match=message):
        md.Net([md.MemoryData(data=[SIGNALS, np.array([0, 1, 0])], batch_size=3), *layers], "reference")
