"""Whole models, as PyTorch's two exporters, Keras and Caffe2 wrote them."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from tests.from_onnx.graphs import assert_close, check, check_learning, expected, learner, onnx, rows

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from benchmarks import zoo  # noqa: E402
from tests.imported.against_torch import Calls  # noqa: E402
from tests.imported.test_torch_models import small  # noqa: E402

HERE, slow = Path(__file__).parent, pytest.mark.slow
EXPORTERS = [pytest.param(False, id="script"), pytest.param(True, id="dynamo", marks=slow)]


def exported(module, x, folder, dynamo, batch, **options):
    """`batch` is None for a free one."""
    if dynamo:
        pytest.importorskip("onnxscript")
    if batch is None:
        sizes = {0: torch.export.Dim.DYNAMIC}
        options |= (
            {"dynamic_shapes": ((sizes,) if isinstance(module, Calls) else sizes,)}
            if dynamo
            else {"dynamic_axes": {"x": [0]}}
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.tensor(x[: batch or 2]),)
        torch.onnx.export(
            module, example, folder / "model.onnx", dynamo=dynamo, input_names=["x"], verbose=False, **options
        )
    return folder / "model.onnx"


def made(make):
    """With no two parameters alike, as after training."""
    torch.manual_seed(0)
    module = make().eval()
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 100
    return module


def side_by_side(*parts):
    return Calls(lambda self, x: torch.cat([part(x).flatten(1) for part in self.parts], 1), parts=nn.ModuleList(parts))


def neurons():
    names = "ReLU6 ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh LeakyReLU PReLU Softplus Softsign"
    others = [nn.GELU("tanh"), nn.Softmax(1), nn.LogSoftmax(1), nn.GLU(1), nn.LogSigmoid(), nn.Softshrink()]
    return side_by_side(*(getattr(nn, name)() for name in names.split()), *others)


def windows():
    return side_by_side(
        *(nn.Conv2d(4, 2, 3, padding=1, padding_mode=mode) for mode in ("zeros", "reflect", "replicate", "circular")),
        *(nn.Conv2d(4, 2, 4, padding="same"), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2)),
        *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2), nn.LPPool2d(2, 2)),
        *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        *(nn.AdaptiveAvgPool2d(2), nn.AdaptiveMaxPool2d(1), nn.PixelShuffle(2), nn.PixelUnshuffle(2)),
        *(nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        *(nn.Upsample((9, 7)), nn.Upsample((9, 7), mode="bilinear", align_corners=True)),
    )


def norms():
    kinds = [nn.GroupNorm(2, 4), nn.InstanceNorm3d(4, affine=True), nn.InstanceNorm3d(4), nn.LayerNorm([3, 5])]
    return side_by_side(*kinds, nn.LocalResponseNorm(3), nn.ConvTranspose3d(4, 1, 2), nn.Conv3d(4, 1, 2))


def sequences():
    def forward(self, tokens):
        x = self.encoder(self.embedding(tokens))
        return torch.cat([self.lstm(x)[0][:, -1], self.gru(x)[1][-1], self.attention(x[:, :2], x, x)[0].mean(1)], 1)

    return Calls(
        forward,
        embedding=nn.Embedding(9, 8),
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), 2),
        lstm=nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(8, 3, batch_first=True),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
    )


def check_training(module, path, x):
    """Three steps give PyTorch's losses. Returns the net."""
    target = rows(*module(torch.tensor(x)).shape, seed=1)
    net, method, losses = learner(path, x, target), torch.optim.SGD(module.train().parameters(), 0.1), []
    for _ in range(3):
        method.zero_grad()
        losses.append(((module(torch.tensor(x)) - torch.tensor(target)) ** 2).mean() / 2)
        losses[-1].backward()
        method.step()
    assert_close(
        md.Solver(net, md.SGD(0.1, momentum=0)).solve(max_iter=3).loss, torch.stack(losses).detach().numpy(), 1e-5
    )
    return net


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize(
    ("make", "x", "batch"),
    [
        (neurons, rows(6, 4, 3), None),
        (windows, rows(6, 4, 6, 6), None),
        (norms, rows(6, 4, 2, 3, 5), 2),
        *((sequences, np.arange(30).reshape(6, 5) ** 2 % 7, batch) for batch in (None, 1, 2)),
    ],
    ids=["neurons", "windows", "norms", "sequences", "sequences of batch 1", "sequences of batch 2"],
)
def test_torch_nn(make, x, batch, dynamo, tmp_path):
    check(path := exported(module := made(make), x, tmp_path, dynamo, batch), x)
    check_training(module, path, x)


@pytest.mark.parametrize("opset", [9, 11, 13, 17, pytest.param(23, marks=slow)])
def test_each_opset(opset, tmp_path):
    make = (
        (lambda: zoo.Encoder())
        if opset > 13
        else (
            lambda: nn.Sequential(
                nn.Conv1d(5, 4, 3),
                nn.ReLU6(),
                nn.ReflectionPad1d(1),
                nn.Upsample(scale_factor=2),
                nn.GELU(),
                nn.LayerNorm(16),
                nn.Softmax(1),
            )
        )
    )
    x = rows(6, 5, 8)
    check(exported(made(make), x, tmp_path, opset > 20, None, opset_version=opset), x)


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize("mode", ["EVAL", "TRAINING"])
def test_batch_norm_trains_as_in_pytorch_whichever_mode_was_exported(mode, batch, tmp_path):
    torch.manual_seed(0)
    module, x = (
        nn.Sequential(nn.BatchNorm1d(3), nn.Conv1d(3, 3, 3), nn.ReLU(), nn.BatchNorm1d(3, momentum=0.3)),
        rows(6, 3, 8),
    )
    path = exported(module, x, tmp_path, False, batch, training=getattr(torch.onnx.TrainingMode, mode))
    for initializer in onnx.load(path).graph.initializer:  # tracing in training moves the statistics
        module.state_dict()[initializer.name].copy_(torch.tensor(onnx.numpy_helper.to_array(initializer)))
    assert_close(md.load(path).predict(x), module.eval()(torch.tensor(x)).detach().numpy())
    net = check_training(module, path, x)
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            assert_close(net.parameters[f"model/{name}"], value.numpy())


@slow
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(name, False) for name in zoo.MODELS if name != "eegnet"]  # the older exporter cannot write that
    + [(name, True) for name in ("resnet18", "convnext", "vit", "unet", "eegnet")],
)
def test_library_models(name, dynamo, tmp_path):
    make, row = small(name)
    x = rows(2, *row)
    check(path := exported(made(make), x, tmp_path, dynamo, None if dynamo else 1), x)
    target = rows(*expected(path, x).shape)
    losses = md.Solver(learner(path, x, target), md.Adam(1e-6)).solve(max_iter=2).loss
    assert losses[1] < losses[0]


@pytest.mark.parametrize("name", ["images", "signals", "tokens"])
def test_keras(name):
    results, path = np.load(HERE / "keras_results.npz"), HERE / f"keras_{name}.onnx"
    assert_close(md.load(path, "reference").predict(results[f"{name} x"]), results[f"{name} y"])
    net = check_learning(path, results[f"{name} x"])
    assert len(net.parameters) == {"images": 11, "signals": 10, "tokens": 13}[name]


LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"


@slow
@pytest.mark.parametrize("name", LIGHT.split())
def test_old_models_with_a_batch_of_1(name, tmp_path):
    """They fill all weights with one number, which would hide mistakes. So these get random ones."""
    source = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"
    layer, model, random = md.from_onnx(source), onnx.load(source), np.random.default_rng(0)
    assert sum(len(each.shape) > 1 for each in layer.arrays) >= sum(node.op_type == "Conv" for node in model.graph.node)
    if name in ("bvlc_alexnet", "densenet121", "vgg19", "zfnet512"):  # large, and with no other operators
        return
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape = layer.start[node.output[0]].shape
        values = (
            random.normal(size=shape) / np.prod(shape[1:]) ** 0.5 if len(shape) > 1 else random.uniform(0.5, 1, shape)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), node.output[0]))
        model.graph.node.remove(node)
    model.ir_version = 4
    onnx.save(model, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", rows(2, 3, 224, 224))


@slow
def test_sentence_embeddings_from_hugging_face():
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sentences = [[101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102], [101, 7592, 2088, 102], [101, 2748, 102]]
    ids = np.array([each + [0] * (9 - len(each)) for each in sentences])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(int), "token_type_ids": ids * 0}
    net, wanted = md.load(path, "cpu"), expected(path, *inputs.values())
    assert_close(net.predict(inputs), wanted)
    unpadded = net.predict(
        {name: [row[: len(n)] for row, n in zip(x, sentences, strict=True)] for name, x in inputs.items()}
    )
    for found, row in zip(unpadded, wanted, strict=True):
        assert_close(found, row[: len(found)])
    with pytest.raises(md.DataError, match="row 1"):
        net.predict(inputs | {"input_ids": ids + np.array([[0], [30522], [0]])})
