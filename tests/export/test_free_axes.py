"""Nets that are exported once with free axes, against a net of each fixed size with the same parameters."""

import numpy as np
import pytest

import minidl as md
from tests.export.runtime import check_export, opened, operators, shaken


def exported(net, folder, **options):
    pytest.importorskip("onnx")
    net.export(folder / "model.onnx", **options)
    return opened((folder / "model.onnx").read_bytes())


def check(layers, channels, built, sizes, folder):
    """A size that the net refuses must be an error in the runtime too. Returns the model."""
    net = shaken(md.Net([md.Input(shape=(channels, *built)), *layers], "reference"))
    model, session = exported(net, folder, shapes={"data": (channels, *[None] * len(built))})
    for rows, size in enumerate([built, *sizes], start=1):
        x = np.random.default_rng(rows).standard_normal((rows, channels, *size), np.float32)
        try:
            fixed = md.Net([md.Input(shape=x.shape[1:]), *layers], "reference")
        except (md.ShapeError, md.DataError):
            with pytest.raises(Exception, match="cannot take this size"):
                session.run(None, {"data": x})
            continue
        for name, value in net.parameters.items():
            fixed.parameters[name] = value
        (found,), expected = session.run(None, {"data": x}), fixed.predict(x)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * max(1, abs(expected).max()), err_msg=str(size))
    return model


def drawn_layer(random, rank):
    """Each keeps the four channels."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def each_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank))

    window = {"kernel": each_axis(2, 3), "stride": each_axis(1, 2, 3)}
    recurrent = pick(md.LSTM, md.GRU, md.RNN)(output_dim=2, bidirectional=True)
    side = [md.Pooling(kernel=2), md.Upsample(), md.Crop(name="cut", like="input")]
    return pick(
        md.Convolution(n_filter=4, **window, pad=pick(0, 1, "same", "causal"), dilation=pick(1, 2), neuron="elu"),
        md.Convolution(n_filter=4, **window, pad="same", n_group=2, neuron="leaky_relu"),
        md.Deconvolution(n_filter=4, kernel=each_axis(2, 3), stride=each_axis(1, 2), pad=pick(0, 1)),
        md.Pooling(**window, pad=pick(0, 1, "same"), mode="max", rounding=pick("ceil", "floor")),
        md.Pooling(**window, pad=pick(0, 1, "same"), mode="mean", rounding=pick("ceil", "floor")),
        md.Upsample(factor=each_axis(1, 2, 3), mode=pick("nearest", "linear")),
        md.Pad(pad=each_axis(0, 2), pad_after=1, mode=pick("constant", "edge", "reflect"), value=0.5),
        md.Crop(size=each_axis(2, 3)),
        pick(md.BatchNorm(), md.LayerNorm(over=pick("all", "channels")), md.LRN(mode=pick("across", "within"))),
        pick(md.GroupNorm(n_group=2, eps=0.01), md.InstanceNorm(eps=0.01, affine=False)),
        pick(md.Softmax(axis=-1), md.Positions(kind="sinusoid"), md.Positions(max_length=2000)),
        pick(md.Attention(n_head=2, causal=pick(False, True)), md.Transformer(n_head=1, hidden_dim=5)),
        md.Block(layers=[*side, md.ElementWise(bottoms=["input", "cut"])]),
        *[recurrent] * 3 * (rank == 1),
    )


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 60))])
def test_drawn_nets_at_drawn_sizes(seed, tmp_path):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    built, *sizes = (tuple(each) for each in random.integers(1, [60, 14, 7][rank - 1], (6, rank)).tolist())
    layers = [md.Channels(axis=1)]
    while len(layers) < 5:
        longer = [*layers, drawn_layer(random, rank)]
        try:
            if np.prod(md.Net([md.Input(shape=(4, *built)), *longer]).predict(np.ones((0, 4, *built))).shape[2:]) < 300:
                layers = longer
        except (md.ShapeError, md.DataError):
            pass
    check(layers, 4, built, sizes, tmp_path)


@pytest.mark.parametrize(
    ("model", "built", "sizes"),
    [
        (md.models.FCN(output_dim=3), [20], [[1], [51]]),
        (md.models.InceptionTime(output_dim=3, n_filter=4), [20], [[7], [90]]),
        (md.models.TCN(output_dim=3), [20], [[1], [70]]),
        (md.models.ResNet(output_dim=3, rank=2), [16, 16], [[9, 21]]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_ready_models(model, built, sizes, tmp_path):
    check([model], 2, built, sizes, tmp_path)


@pytest.mark.parametrize(
    ("layers", "native", "absent"),
    [
        ([md.LSTM(output_dim=3, bidirectional=True), md.LSTM(output_dim=2, output="last")], ["LSTM"] * 3, {"Scan"}),
        ([md.GRU(output_dim=3), md.RNN(output_dim=2, neuron="relu")], ["GRU", "RNN"], {"Scan"}),
        ([md.Attention(n_head=2, causal=True)], ["Softmax"], {"Scan", "Einsum", "Exp"}),
        ([md.Pooling(kernel=(3,), stride=2), md.Pooling(kernel=(2,))], ["MaxPool"] * 2, {"Pad", "Slice"}),
        (
            [md.BatchNorm(neuron="elu"), md.Upsample(factor=(3,), mode="linear")],
            ["BatchNormalization", "Elu", "Resize"],
            {"Pad"},
        ),
        ([md.GroupNorm(n_group=2, neuron="leaky_relu")], ["InstanceNormalization", "LeakyRelu"], {"Sqrt"}),
    ],
)
def test_layers_become_the_operators_that_runtimes_have_kernels_for(layers, native, absent, tmp_path):
    found = operators(check(layers, 4, [30], [[700]], tmp_path))
    assert [each for each in found if each in native] == native and not absent & set(found)


def test_learnt_positions_take_no_longer_row(tmp_path):
    net = shaken(md.Net([md.Input(shape=(2, 9)), md.Positions()], "reference"))
    _, session = exported(net, tmp_path, shapes={"data": (2, None)})
    x = np.ones((1, 2, 10), np.float32)
    np.testing.assert_allclose(session.run(None, {"data": x[..., :4]})[0], net.predict(x[..., :9])[..., :4], 1e-6)
    with pytest.raises(Exception, match="cannot take this size"):
        session.run(None, {"data": x})


def test_axes_that_differed_in_training_are_free_by_default(tmp_path):
    random = np.random.default_rng(0)
    tokens, signals = [random.integers(7, size=n) for n in (3, 8, 5)], [random.normal(size=(2, n)) for n in (3, 8, 5)]
    layers = [
        md.MemoryData(data=[tokens, signals], tops=["tokens", "signal"], batch_size=2),
        md.FillMissing(name="filled", bottoms=["signal"], indicator=True),
        md.Embedding(name="words", bottoms=["tokens"], n_token=7, output_dim=3),
        md.Concat(bottoms=["words", "filled"]),
        md.GRU(output_dim=4, bidirectional=True),
    ]
    longer = {"tokens": random.integers(7, size=(37, 40)), "signal": random.normal(size=(37, 2, 40))}
    longer["signal"][:, 1, ::3] = np.nan
    model = check_export(shaken(md.Net(layers, "reference")), longer, tmp_path)
    assert len({each.type.tensor_type.shape.dim[-1].dim_param for each in model.graph.input} - {""}) == 1


@pytest.mark.parametrize("token", [-1, 7])
def test_a_token_that_minidl_refuses_is_an_error_in_the_runtime(token, tmp_path):
    _, session = exported(md.Net([md.Input(shape=2), md.Embedding(n_token=7, output_dim=3)], "reference"), tmp_path)
    assert session.run(None, {"data": np.int32([[0, 6]])})[0].all()
    with pytest.raises(Exception, match="a token is not from 0 to 6"):
        session.run(None, {"data": np.int32([[0, token]])})
