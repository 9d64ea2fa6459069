"""Every kind of layer, and random nets of them, in ONNX Runtime."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings

import minidl as md
from tests.export.runtime import check_export, shaken
from tests.layers import sequence_cases  # noqa: F401 (adds to CASES)
from tests.layers.cases import CASES
from tests.net.random_nets import random_nets


@pytest.mark.parametrize("opset", [None, pytest.param(11, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_layer(case, opset, tmp_path):
    random, consulted = np.random.default_rng(0), case.layer.consults
    bottoms = case.layer.bottoms or [f"input{index}" for index in range(len(case.inputs) - len(consulted))]
    arrays = [
        x[np.arange(37) % len(x)] if isinstance(x, np.ndarray) else random.standard_normal((37, *x[1:]))
        for x in case.inputs
    ]
    data = md.MemoryData(data=arrays, tops=[*bottoms, *consulted], batch_size=37)
    net = shaken(md.Net([data, replace(case.layer, bottoms=bottoms)], "reference"))
    for top in case.layer.tops:
        check_export(net, dict(zip(data.tops, arrays, strict=True)), tmp_path, top=top, opset=opset)


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_nets(rank, count, tmp_path):
    @settings(max_examples=count, phases=[Phase.generate], database=None)
    @given(random_nets(rank))
    def check(drawn):
        data = md.MemoryData(data=list(drawn.data()), batch_size=5)
        net = shaken(md.Net([data, *drawn.builder.layers, drawn.loss], "reference", drawn.seed))
        x = np.random.default_rng(drawn.seed).standard_normal((37, *drawn.builder.shape))
        check_export(net, {"data": x}, tmp_path, top=drawn.builder.top)

    check()


def test_a_scaled_deconvolution_that_keeps_the_size_is_no_upsampling(tmp_path):
    layers = [md.Input(shape=(2, 5)), md.Deconvolution(n_filter=2, kernel=(3,), pad=1, bias=False, neuron="prelu")]
    x = np.random.default_rng(0).standard_normal((37, 2, 5))
    check_export(shaken(md.Net(layers, "reference")), {"data": x}, tmp_path)
