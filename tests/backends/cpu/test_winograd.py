import numpy as np
import pytest

import minidl as md
from minidl.backends.cpu import bands, processor, winograd
from minidl.graph import Step, ops
from tests.backends.graphs import check, convolved, feed, trained, window

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(bands, "PRIVATE_CACHE", 8000)
    monkeypatch.setattr(bands, "_POSITIONS", 1)


def way_of(y):
    return winograd.choose(y.inputs[0], processor.host(), 64, training=True)


@pytest.mark.parametrize(
    ("size", "taps"),
    [((64,), 3), ((63,), 4), ((64,), 5), ((64,), 6), ((64,), 7), ((70,), 39), ((12, 13), 3), ((9, 9), 3), ((8, 8), 4)],
)
def test_the_error_stays_within_1e_5_of_the_scale(size, taps):
    y = convolved(feed("x", 128, *size), "w", 128, taps, pad=taps // 2)
    assert len(way_of(y).filters) == len(size)
    check(md.CPU(), trained(y), rows=64, used_rows=2, steps=1, tolerance=1e-5)


@pytest.mark.parametrize("in_bands", [False, True])
@pytest.mark.parametrize(
    ("size", "taps", "stride", "pad", "groups"),
    [
        ((90,), 5, 2, 2, 1),
        ((131,), 21, 2, 7, 1),
        ((200,), 9, 3, 4, 2),
        ((31, 24), 5, 2, 1, 1),
        ((24, 24), 4, 2, 1, 1),
        ((23, 30), 7, (2, 1), 3, 1),
        ((16, 15), 3, 1, 1, 3),
    ],
)
def test_strides_and_groups(size, taps, stride, pad, groups, in_bands, request):
    if in_bands:
        request.getfixturevalue("small_bands")
    y = convolved(feed("x", 60, *size), "w", 72, taps, groups, stride=stride, pad=pad)
    assert way_of(y)
    check(md.CPU(), trained(y), rows=64, used_rows=2, steps=1, tolerance=1e-5)


def test_an_axis_of_one_position():
    y = convolved(feed("x", 128, 1, 30), "w", 128, (3, 1), pad=(4, 0))
    assert way_of(y).filters[0].axis == 0
    check(md.CPU(), trained(y), rows=64, used_rows=2, steps=1)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))])
@pytest.mark.usefixtures("small_bands")
def test_drawn_convolutions_in_bands(seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    size = random.integers(*[(100, 200), (14, 30), (9, 13)][rank - 1], rank).tolist()
    taps = int(random.choice([[3, 5, 9], [3, 3, 4, 5], [3]][rank - 1]))
    x = feed("x", int(random.choice([40, 50] if rank == 1 else [2, 20, 33])), *size)
    y = convolved(x, "w", int(random.choice([24, 32, 40])), taps, pad=int(random.integers(taps + 1)))
    check(md.CPU(threads=3), trained(ops.tanh(y)), rows=[2, 20][seed % 2], used_rows=2, steps=1, seed=seed)


@pytest.mark.usefixtures("small_bands")
def test_bands_of_rows_that_differ_in_size():
    def net(backend):
        layers = [
            md.MemoryData(data=(rows, np.arange(3) % 2), batch_size=3),
            md.Channels(axis=1),
            md.Convolution(n_filter=32, kernel=(3, 3), pad=1, neuron="tanh"),
            md.Convolution(n_filter=64, kernel=(5, 5), stride=2, pad=1),
            md.GlobalPooling(),
            md.InnerProduct(name="scores", output_dim=2),
            md.SoftmaxLoss(bottoms=["scores", "label"]),
        ]
        net = md.Net(layers, backend, seed=0)
        return md.Solver(net, md.SGD(lr=0.5)).solve(max_iter=3).loss

    random = np.random.default_rng(0)
    rows = [random.normal(size=(32, *size)).astype(np.float32) for size in [(30, 9), (7, 21), (18, 17)]]
    np.testing.assert_allclose(net(md.CPU(threads=2)), net(md.Reference()), rtol=1e-4)


def test_the_transforms_of_a_large_volume_never_exist_whole():
    x = convolved(feed("x", 1, 48, 48, 48), "first", 16, 1)
    step = Step({"y": ops.sum(convolved(x, "w", 16, 3, pad=1), (2, 3, 4))})
    assert way_of(step.outputs["y"].inputs[0].inputs[0])
    assert md.CPU(threads=2).compile(step, 1)._storage.memory.size < 2.5 * 16 * 48**3


@pytest.mark.parametrize("outlier", [1.0, 1e8, np.nan])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.usefixtures("small_bands")
def test_a_nested_tile_sees_nothing_beyond_each_window(outlier, groups):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(32 * groups, 27, 30)), np.float32(random.normal(size=(40 * groups, 32, 3, 3)) / 17)
    x[:, 5:10, 3:14] = x[:, 18:, 21:26] = 0
    x[5, 13, 2::11] = outlier
    y = ops.convolve(feed("x", *x.shape), ops.constant(weight), window(x.shape[1:], 3, pad=1), groups)
    assert len(winograd.choose(y, processor.host(), 1, training=False).filters) == 2
    found = md.CPU().compile(Step({"y": y}), 1).run({"x": x[None, None]}, 1, 1)["y"][0, 0]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(np.float32(x), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    pairs = zip(np.split(np.float64(windows), groups), np.split(weight, groups), strict=True)
    expected = np.concatenate([np.einsum("chwij,fcij->fhw", *pair) for pair in pairs])
    reach = abs(windows).max(axis=(0, 3, 4))
    np.testing.assert_allclose(found[:, reach < 9], expected[:, reach < 9], rtol=0, atol=2e-4)
    assert (reach == 0).sum() >= 40
    assert not found[:, reach == 0].any()
