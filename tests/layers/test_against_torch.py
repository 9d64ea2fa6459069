from collections import Counter

import numpy as np
import pytest

import minidl as md
from minidl.testing import Trial
from tests.backends.gpu.stand_in import DEVICE, gpu_under_test
from tests.layers import sequence_cases  # noqa: F401 (adds to CASES)
from tests.layers.cases import CASES, torch


def cases_and_backends():
    """Compiling every case is slow. The stand-in is slowest, so it gets each layer's first case and every third."""
    gpu, seen = gpu_under_test(), Counter()
    for name, case in CASES.items():
        yield pytest.param(case, md.Reference(), id=f"{name}-reference")
        yield pytest.param(case, md.CPU(), id=f"{name}-cpu", marks=pytest.mark.slow)
        if DEVICE or seen[type(case.layer)] % 3 == 0:
            yield pytest.param(case, gpu, id=f"{name}-gpu", marks=pytest.mark.slow)
        seen[type(case.layer)] += 1


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("case", "backend"), list(cases_and_backends()))
def test_values_gradients_and_state_are_those_of_the_twin(case, backend):
    trial = Trial(case.layer, case.inputs, case.training)
    tensors = {}
    for (name, values), given in zip(trial.feeds.items(), case.inputs, strict=True):
        whole = isinstance(given, np.ndarray) and given.dtype.kind == "i"
        tensors[name] = torch.tensor(given) if whole else torch.tensor(values, dtype=torch.float64)
    tensors |= {name: torch.tensor(values, dtype=torch.float64) for name, values in trial.parameters.items()}
    varied = [tensors[name].requires_grad_() for name in trial.varied]

    parameters = {name.removeprefix("layer/"): tensors[name] for name in trial.parameters}
    results = case.twin(*(tensors[name] for name in trial.feeds), **parameters)
    names = [*case.layer.tops, *["the loss"] * isinstance(case.layer, md.Loss)]
    expected = dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))
    total = sum((top * torch.tensor(trial.weights.get(name, 1))).sum() for name, top in expected.items())
    if varied:
        gradients = torch.autograd.grad(total, varied, allow_unused=True, materialize_grads=True)
        expected |= {f"the gradient of {name}": g for name, g in zip(trial.varied, gradients, strict=True)}
    if isinstance(case.layer, md.BatchNorm) and case.training and not case.layer.use_global_stats:
        expected |= {f"the new {name}": tensors[name] for name in ("layer/mean", "layer/variance")}

    found = trial.run(backend)
    assert found.keys() == expected.keys()
    tolerance = 1e-6 if isinstance(backend, md.Reference) else 5e-5  # a layer's fixed tables are float32
    for name, values in expected.items():
        values = values.detach().numpy()
        assert found[name].shape == values.shape or "/" in name
        atol = tolerance * max(np.abs(values).max(), 1)
        np.testing.assert_allclose(found[name].reshape(values.shape), values, rtol=0, atol=atol, err_msg=name)


def test_every_layer_has_a_case():
    elsewhere = {md.Block, md.Layer, md.Loss, md.HDF5Data, md.MemoryData, md.Input, md.RandomNormal}
    exported = (getattr(md, name) for name in md.layers.__all__)
    layers = {each for each in exported if isinstance(each, type) and issubclass(each, md.Layer)}
    untested = layers - elsewhere - {type(case.layer) for case in CASES.values()}
    assert [each for each in untested if not issubclass(each, md.Metric)] == []
