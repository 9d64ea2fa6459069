"""Each model against its paper's formulas in PyTorch."""

import numpy as np
import pytest

import minidl as md
from minidl.testing import Trial
from minidl.wiring import arrange, wire
from tests.export.runtime import check_export, opened

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def check(model, shape, twin, training=True):
    """The twin gets the input, and `take(name)` for each parameter. It must take all that are learnt."""
    trial = Trial(model, [shape], training)
    left = {name.removeprefix("m/"): torch.tensor(value).double() for name, value in trial.parameters.items()}
    expected = twin(torch.tensor(trial.feeds["input0"]).double(), left.pop)
    np.testing.assert_allclose(trial.run(md.Reference())["m"], expected.detach(), rtol=1e-5, atol=1e-6)
    assert not {f"m/{name}" for name in left} & set(trial.varied)


def normed(x, take, name):
    return F.batch_norm(x, None, None, take(f"{name}/scale"), take(f"{name}/bias"), training=True)


def linear(x, take, name="scores"):
    return F.linear(x.flatten(1), take(f"{name}/weight"), take(f"{name}/bias"))


def test_mlp():
    def twin(x, take):
        return linear(linear(linear(x, take, "hidden1").relu(), take, "hidden2").relu(), take)

    check(md.models.MLP(name="m", output_dim=3, hidden_dims=[7, 5]), (4, 2, 6), twin, training=False)
    ratios = [part.ratio for part in md.models.MLP(output_dim=2).parts() if isinstance(part, md.Dropout)]
    assert ratios == [0.1, 0.2, 0.2, 0.3]


def test_fcn():
    def twin(x, take):
        for n in 1, 2, 3:
            x = normed(F.conv1d(x, take(f"convolution{n}/weight"), padding="same"), take, f"batchnorm{n}").relu()
        return linear(x.mean(2), take)

    check(md.models.FCN(name="m", output_dim=3), (2, 3, 12), twin)


@pytest.mark.parametrize("shape", [(2, 15), (2, 3, 15)])
def test_inception_time(shape):
    def twin(x, take):
        start = x = x.reshape(2, -1, 15)
        for n in range(1, 8):
            narrow = F.conv1d(x, take(f"module{n}/bottleneck/weight")) if x.shape[1] > 1 else x
            parts = [F.conv1d(narrow, take(f"module{n}/branch{each}/weight"), padding="same") for each in (1, 2, 3)]
            parts.append(F.conv1d(F.max_pool1d(x, 3, 1, 1), take(f"module{n}/pooled/weight")))
            x = normed(torch.cat(parts, 1), take, f"module{n}/norm").relu()
            if n in (3, 6):
                start = x = (x + normed(F.conv1d(start, take(f"shortcut{n}/weight")), take, f"norm{n}")).relu()
        return linear(x.mean(2), take)

    check(md.models.InceptionTime(name="m", output_dim=3, n_filter=2, kernels=(8, 4, 2), depth=7), shape, twin)


@pytest.mark.parametrize("output", ["last", "sequence"])
def test_tcn(output):
    def twin(x, take):
        for n, dilation in (1, 1), (2, 2), (3, 4):
            y = x
            for name in f"block{n}/conv1", f"block{n}/conv2":
                weight = F.normalize(take(f"{name}/weight"), dim=(1, 2)) * take(f"{name}/gain")[:, None, None]
                y = F.conv1d(F.pad(y, (2 * dilation, 0)), weight, take(f"{name}/bias"), dilation=dilation).relu()
            x = (y + (x if n > 1 else F.conv1d(x, take("block1/shortcut/weight"), take("block1/shortcut/bias")))).relu()
        return linear(x[..., -1], take) if output == "last" else F.conv1d(x, take("scores/weight"), take("scores/bias"))

    check(md.models.TCN(name="m", output_dim=2, n_filter=4, kernel=3, depth=3, output=output), (2, 3, 20), twin)


@pytest.mark.parametrize("shape", [(3, 5, 70), (3, 1, 5, 70)])
def test_eegnet(shape):
    def twin(x, take):
        x = normed(F.conv2d(x.reshape(3, 1, 5, 70), take("temporal/weight"), padding="same"), take, "batchnorm1")
        x = F.avg_pool2d(F.elu(normed(F.conv2d(x, take("spatial/weight"), groups=8), take, "batchnorm2")), (1, 4))
        x = F.conv2d(F.conv2d(x, take("depthwise/weight"), padding="same", groups=16), take("pointwise/weight"))
        return linear(F.avg_pool2d(F.elu(normed(x, take, "batchnorm3")), (1, 8)), take)

    check(md.models.EEGNet(name="m", output_dim=4, kernel=10, dropout=0), shape, twin)


@pytest.mark.parametrize(("depth", "small"), [(18, False), (50, False), (18, True)])
def test_resnet(depth, small):
    def twin(x, take):
        def layer(x, name, stride=1):
            weight = take(f"{name}/weight")
            return normed(F.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2), take, f"{name}_norm")

        x = layer(x, "stem").relu() if small else F.max_pool2d(layer(x, "stem", 2).relu(), 3, 2, 1)
        for stage, count in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3), 1):
            for n in range(1, count + 1):
                at, stride = f"stage{stage}/block{n}/", 2 if n == 1 < stage else 1
                y = layer(x, at + "first", stride if depth == 18 else 1).relu()
                y = layer(y if depth == 18 else layer(y, at + "middle", stride).relu(), at + "last")
                x = (y + (x if x.shape == y.shape else layer(x, at + "shortcut", stride))).relu()
        return linear(x.mean((2, 3)), take)

    shape = (3, 2, 10, 18) if small else (3, 2, 38, 70)
    check(md.models.ResNet(name="m", output_dim=3, depth=depth, n_filter=2, small=small), shape, twin)


@pytest.mark.parametrize(("depth", "count"), [(18, 11_689_512), (34, 21_797_672), (101, 44_549_160), (152, 60_192_808)])
def test_resnet_has_as_many_parameters_as_torchvisions(depth, count):
    layers = arrange([md.Input(shape=(3, 64, 64)), md.models.ResNet(output_dim=1000, depth=depth)], "train")
    assert sum(np.prod(each.shape) for each in wire(layers, {"data": (3, 64, 64)}).learnt) == count


@pytest.mark.parametrize(("size", "stride"), [((21,), (2,)), ((12, 9), (2, 2)), ((3, 7, 10), (1, 2, 3))])
def test_unet(size, stride):
    conv, deconv = getattr(F, f"conv{len(size)}d"), getattr(F, f"conv_transpose{len(size)}d")

    def twin(x, take):
        def pair(x, at, stride=1):
            for name, step in (f"{at}/first", stride), (f"{at}/second", 1):
                x = conv(x, take(f"{name}/weight"), stride=step, padding=1)
                x = F.leaky_relu(F.instance_norm(x, weight=take(f"{name}_norm/scale"), bias=take(f"{name}_norm/bias")))
            return x

        first = pair(x, "down1")
        x = pair(second := pair(first, "down2", stride), "down3", stride)
        for at, skip in ("up2", second), ("up1", first):
            x = deconv(x, take(f"{at}/grown/weight"), take(f"{at}/grown/bias"), stride)
            x = pair(torch.cat([x[tuple(map(slice, skip.shape))], skip], 1), at)
        return conv(x, take("scores/weight"), take("scores/bias"))

    model = md.models.UNet(name="m", output_dim=3, rank=len(size), depth=3, n_filter=2, stride=stride)
    check(model, (2, 2, *size), twin)


@pytest.mark.slow
def test_unet_has_the_filters_of_monais_nnunet():
    nets = pytest.importorskip("monai.networks.nets")
    theirs = nets.DynUNet(3, 2, 4, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, trans_bias=True)
    layers = arrange([md.Input(shape=(2, 9, 9, 9)), md.models.UNet(output_dim=4, rank=3)], "train")
    ours = wire(layers, {"data": (2, 9, 9, 9)}).learnt
    assert sorted(each.shape for each in ours) == sorted(tuple(each.shape) for each in theirs.parameters())


@pytest.mark.parametrize("last", [md.Identity(), md.Resize(size=(5, 8)), md.Resize(like="data", bottoms="m/down2")])
def test_unet_exports_for_any_size(last, tmp_path):
    net = md.Net(
        [md.Input(shape=(1, 8, 8)), md.models.UNet(name="m", output_dim=2, depth=3, n_filter=2), last], "reference"
    )
    pytest.importorskip("onnx")
    net.export(tmp_path / "model.onnx", shapes={"data": (1, None, None)})
    _, session = opened((tmp_path / "model.onnx").read_bytes())
    x = np.random.default_rng(0).standard_normal((2, 1, 13, 18), np.float32)
    np.testing.assert_allclose(session.run(None, {"data": x})[0], net.predict(x), atol=1e-4)


SMALL = {
    "MLP": (md.models.MLP(name="m", output_dim=2, hidden_dims=16), (40,)),
    "FCN": (md.models.FCN(name="m", output_dim=2, n_filters=8, kernels=3), (40,)),
    "InceptionTime": (md.models.InceptionTime(name="m", output_dim=2, n_filter=2, kernels=5, depth=3), (40,)),
    "TCN": (md.models.TCN(name="m", output_dim=2, n_filter=4, kernel=3, depth=2, dropout=0.1), (40,)),
    "EEGNet": (md.models.EEGNet(name="m", output_dim=2, n_filter=2, kernel=5), (3, 40)),
    "ResNet 1": (md.models.ResNet(name="m", output_dim=2, n_filter=2, rank=1), (40,)),
    "ResNet 3": (md.models.ResNet(name="m", output_dim=2, n_filter=2, rank=3), (2, 6, 7, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "row"), SMALL.values(), ids=SMALL)
def test_each_learns_is_saved_and_exports(model, row, tmp_path):
    y = np.arange(64) % 2
    x = np.random.default_rng(0).normal(size=(64, *row)) + (2 * y - 1).reshape(-1, *[1] * len(row))
    net = md.Net([md.MemoryData(data=(x, y), batch_size=16), model, md.SoftmaxLoss(bottoms=["m", "label"])])
    md.Solver(net, md.Adam(0.01), progress=False).solve(max_iter=80)
    assert np.mean(net.classify(x) == y) >= 0.9
    net.save(tmp_path / "model.h5")
    loaded = md.load(tmp_path / "model.h5")
    assert loaded.layers[1] == net.layers[1] and np.array_equal(loaded.predict(x), net.predict(x))
    check_export(net, {"data": x}, tmp_path)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [("MLP", {"hidden_dims": ()}), ("FCN", {"kernels": (3, 3)}), ("ResNet", {"depth": 20}), ("TCN", {"kernel": 0})],
)
def test_a_wrong_argument_is_named(kind, wrong):
    with pytest.raises(md.ConfigError, match=f"{kind}.*{next(iter(wrong))}="):
        getattr(md.models, kind)(output_dim=2, **wrong)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        *((SMALL[name][0], [(2,), (40,), (13,)]) for name in ["FCN", "InceptionTime", "TCN", "ResNet 1"]),
        (md.models.ResNet(output_dim=2, n_filter=2), [(5, 40), (37, 9)]),
        (md.models.UNet(output_dim=2, n_filter=2, depth=3), [(5, 16), (15, 9), (1, 2)]),
        (md.Block(layers=[md.GroupNorm(n_group=1), md.Transformer(n_head=2, hidden_dim=3)]), [(2, 5), (4, 3)]),
        (md.Block(layers=[md.Pooling(kernel=12, pad="same"), md.GroupNorm(n_group=1)]), [(9,), (4,), (11,)]),
    ],
)
def test_rows_of_different_sizes_get_what_they_would_alone(model, sizes):
    rows = [np.random.default_rng(0).normal(size=(2, *size)) for size in sizes]
    net = md.Net(
        [md.MemoryData(data=[rows], tops="data", batch_size=2), md.Channels(axis=1), model], backend="reference"
    )
    for row, found in zip(rows, net.predict(rows), strict=True):
        alone = md.Net([md.Input(shape=row.shape), md.Channels(axis=1), model], backend="reference")
        np.testing.assert_allclose(found, alone.predict(row[None])[0], atol=1e-5)
