"""Whole nets, through the public interface."""

import importlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import minidl as md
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
]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_the_ready_models_that_no_benchmark_has(model):
    def losses(backend):
        data = md.MemoryData(data=[np.random.default_rng(0).normal(size=(6, 2, 200)), np.arange(6) % 3], batch_size=3)
        net = md.Net([data, replace(model, name="model"), md.SoftmaxLoss(bottoms=["model", "label"])], backend)
        return md.Solver(net, md.SGD(lr=0.01), progress=False).solve(max_iter=3).loss

    np.testing.assert_allclose(losses(gpu_under_test()), losses("reference"), rtol=1e-3)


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
        for backend in (gpu_under_test(), "reference")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*SEVEN, *(f"{name}@512" for name in SEVEN), *SECOND_SUITE, "drawn1", "drawn2", "transformer:4000@2"]
)
def test_the_benchmark_nets_spill_nothing_at_full_size(name, benchmark_net):
    class Printed(Exception):
        pass

    def stop(source):
        raise Printed(source)

    with pytest.raises(Printed) as printed:
        md.Solver(*benchmark_net(name, StandIn(cupy=FakeCuPy(edit=stop))), progress=False).solve(max_iter=1)
    assert "gemm<I, Side<" in str(printed.value)
    nvrtc.assert_no_spills(str(printed.value))
