"""Whole nets, through the public interface."""

import importlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl.backends.gpu.program import GPUProgram
from tests.backends.gpu import nvrtc
from tests.backends.gpu.stand_in import FakeCuPy, StandIn, gpu_under_test

SEVEN = ["lenet", "signal", "vgg", "volume", "mlp", "fcn", "resnet"]
SECOND_SUITE = ["lstm", "gru", "transformer", "text", "inception", "eegnet", "mobile", "resnet18", "unet"]
SHORTENED = [f"{name}:50@3~" for name in SECOND_SUITE[:5]] + ["eegnet:64@2", "mobile:8@2", "unet:8@1"]


def solver(backend, folder=None):
    rng = np.random.default_rng(0)
    layers = [
        md.MemoryData(name="rows", data=[rng.normal(size=(50, 2, 8, 8)), rng.integers(3, size=50)], batch_size=8),
        md.Convolution(name="conv", n_filter=6, kernel=(3, 3), pad=1, bias=False),
        md.BatchNorm(name="norm", neuron="tanh"),
        md.Pooling(name="pool", kernel=2),
        md.Dropout(name="drop", ratio=0.25),
        md.InnerProduct(name="scores", output_dim=3),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
    ]
    net = md.Net(layers, backend=backend)
    method = md.SGD(lr=md.schedules.Inv(0.02, gamma=0.1, power=0.75), momentum=0.9, weight_decay=1e-3)
    return net, md.Solver(net, method, snapshots=folder, progress=False)


def test_resume_is_bit_for_bit(tmp_path):
    unbroken_net, unbroken = solver(gpu_under_test())
    expected = unbroken.solve(max_iter=30).loss
    solver(gpu_under_test(), tmp_path)[1].solve(max_iter=13)
    net, resumed = solver(gpu_under_test(), tmp_path)
    assert resumed.iteration == 13
    np.testing.assert_array_equal(resumed.solve(max_iter=30).loss, expected)
    for name, value in unbroken_net.parameters.items():
        np.testing.assert_array_equal(net.parameters[name], value, err_msg=name)


def test_a_snapshot_moves_from_cpu_to_gpu_and_back(tmp_path):
    reference, unbroken = solver("reference")
    expected = unbroken.solve(max_iter=15).loss
    for number, backend in enumerate(["cpu", gpu_under_test(), "cpu"]):
        _, moved = solver(backend, tmp_path)
        assert moved.iteration == 5 * number
        found = moved.solve(max_iter=5 * number + 5).loss
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    x = np.random.default_rng(1).normal(size=(11, 2, 8, 8))
    np.testing.assert_allclose(md.load(tmp_path, backend=gpu_under_test()).predict(x), reference.predict(x), atol=1e-4)


MODELS = [
    md.models.MLP(output_dim=3, hidden_dims=[7]),
    md.models.TCN(output_dim=3, n_filter=4, depth=2),
    md.models.ResNet(output_dim=3, rank=1, n_filter=2),
    md.models.MiniRocket(output_dim=3, length=20, n_threshold=2),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_the_ready_models_that_no_benchmark_has(model):
    def losses(backend):
        data = md.MemoryData(data=[np.random.default_rng(0).normal(size=(6, 2, 200)), np.arange(6) % 3], batch_size=3)
        net = md.Net([data, replace(model, name="model"), md.SoftmaxLoss(bottoms=["model", "label"])], backend)
        return md.Solver(net, md.SGD(lr=0.01), progress=False).solve(max_iter=3).loss

    np.testing.assert_allclose(losses(gpu_under_test()), losses("reference"), rtol=1e-3)


def test_every_model_is_among_these_tests():
    elsewhere = {"FCN", "InceptionTime", "EEGNet", "UNet"}  # the first three are benchmark nets
    assert {type(model).__name__ for model in MODELS} | elsewhere == set(md.models.__all__)


@pytest.mark.slow
def test_segmenting_in_patches_and_tiles():
    rng = np.random.default_rng(0)
    images = [rng.normal(size=(1, 9 + row, 12)) for row in range(4)]
    data = {"data": images, "label": [(image[0] > 0.5).astype(int) for image in images]}

    def results(backend):
        layers = [
            md.MemoryData(data=data, batch_size=2, patch=(8, 8), foreground=0.5),
            md.RandomFlip(bottoms=["data", "label"], tops=["flipped", "mask"]),
            md.models.UNet(name="model", bottoms="flipped", output_dim=2, depth=2, n_filter=2),
            md.DiceLoss(name="loss", bottoms=["model", "mask"]),
            md.IoU(name="iou", bottoms=["model", "mask"]),
        ]
        net = md.Net(layers, backend)
        losses = md.Solver(net, md.SGD(lr=0.01), average=0.5, progress=False).solve(max_iter=2).loss
        return [*losses, net.evaluate(data)["iou"], *net.predict(images[0][None]).ravel()]

    np.testing.assert_allclose(results(gpu_under_test()), results("reference"), rtol=1e-3)


@pytest.mark.slow
def test_explaining_and_sampling():
    def results(backend):
        net, x = solver(backend)[0], np.random.default_rng(1).normal(size=(3, 2, 8, 8))
        explained = [net.explain(x, method, steps=4) for method in ("gradient", "integrated", "gradcam")]
        return np.concatenate([np.ravel(each) for each in (*explained, net.predict(x, samples=2))])

    np.testing.assert_allclose(results(gpu_under_test()), results("reference"), atol=1e-4)


@pytest.fixture
def benchmark_net(monkeypatch):
    """Gives the net and its method, with just one batch of data."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    nets, in_minidl = importlib.import_module("nets"), importlib.import_module("in_minidl")
    data = nets.Spec.data
    monkeypatch.setattr(nets.Spec, "data", lambda spec: data(spec, spec.batch))
    return lambda name, backend: (in_minidl.build(nets.named(name), False, backend), in_minidl.method(nets.named(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(f"{name}@2" for name in SEVEN), *SHORTENED])
def test_the_benchmark_nets_train_as_on_the_reference(name, benchmark_net):
    found, expected = (
        md.Solver(*benchmark_net(name, backend), progress=False).solve(max_iter=2).loss
        for backend in (gpu_under_test(with_nvrtc=False), "reference")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SEVEN, "vgg@512", "mlp@512", *SECOND_SUITE, "drawn1", "transformer:4000@2"])
def test_the_benchmark_nets_at_full_size(name, benchmark_net, monkeypatch):
    """None spills. The second suite also runs the last block of each grid, which meets the ends of all buffers."""

    class Done(Exception):
        pass

    def compiled(source):
        assert "gemm<I, Side<" in source
        nvrtc.assert_no_spills(source)
        if name not in SECOND_SUITE:
            raise Done
        return source

    def run_once(*arguments, run=GPUProgram.run, **options):
        run(*arguments, **options)
        raise Done

    monkeypatch.setattr(GPUProgram, "run", run_once)
    backend = StandIn(cupy=FakeCuPy(edit=compiled, last_blocks=1))
    with pytest.raises(Done):
        md.Solver(*benchmark_net(name, backend), progress=False).solve(max_iter=1)
