"""Training on rows of different sizes."""

from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.data import Stream, TrainingData
from tests.backends_under_test import on_each_backend
from tests.solver.nets import assert_same_bits, recordings, sequence_net, solver


@on_each_backend
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(backend, tmp_path):
    solver(sequence_net(backend), snapshots=tmp_path, validate_every=3).solve(max_iter=3)
    resumed, unbroken = sequence_net(backend), sequence_net(backend)
    found = solver(resumed, snapshots=tmp_path, validate_every=3).solve(max_iter=7)
    expected = solver(unbroken, validate_every=3).solve(max_iter=7)
    assert_same_bits(resumed, unbroken)
    assert found.validation["loss"].tolist() == expected.validation["loss"].tolist()


def test_a_step_follows_the_gradient_of_the_real_values():
    x, y = recordings(6)
    net = sequence_net(data=[x, y], dropout=0)
    expected = {
        name: net.parameters[name] - 0.1 * g for name, g in net.gradients((x, y), training=True).items() if "/" in name
    }
    solver(net, md.SGD(0.1)).solve(max_iter=1)
    for name, value in expected.items():
        np.testing.assert_allclose(net.parameters[name], value, atol=1e-12)


def test_changed_code_is_noticed_and_padding_is_not(tmp_path):
    def build(function):
        @dataclass(frozen=True, kw_only=True)
        class Own(md.Layer):
            def forward(self, scope, x):
                return function(x)

        return sequence_net(extra=[Own(name="own")])

    solver(build(lambda x: x - ops.mean(x, 2, keepdims=True)), snapshots=tmp_path).solve(max_iter=2)
    with pytest.raises(md.SnapshotError, match=r"'own'.*something else"):
        solver(build(lambda x: x - ops.max(x, 2, keepdims=True)), snapshots=tmp_path).solve(max_iter=4)
    assert solver(build(lambda x: x - ops.sum(x, 2, keepdims=True) / x.shape[2]), snapshots=tmp_path).iteration == 2
    assert md.load(tmp_path, "reference").predict(recordings(3)[0]).shape == (3, 2)


@pytest.mark.parametrize("in_scan", [False, True])
def test_divergence_is_blamed_on_the_layer_that_spoils_a_real_value(in_scan):
    @dataclass(frozen=True, kw_only=True)
    class Spoiling(md.Layer):
        def forward(self, scope, x):
            if in_scan:
                return ops.scan(lambda total, now: (total + now, ops.log(total - 1e3)), x[..., 0], x, axis=2)[1]
            return ops.log(x - 1e3)

    @dataclass(frozen=True, kw_only=True)
    class NanInPadding(md.Layer):
        def forward(self, scope, x):
            return x + 0 * ops.log(x.shape[2] - ops.positions(x, 2))

    net = sequence_net(extra=[NanInPadding(), Spoiling(name="spoiling")])
    with pytest.raises(md.DivergenceError, match="forward pass of layer 'spoiling'") as caught:
        solver(net).solve(max_iter=2)
    assert "nan" not in str(caught.value).splitlines()[1]


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_one_long_row_slows_only_its_own_batches(backend, tmp_path, monkeypatch):
    x, y = recordings(600)
    x[7] = np.ones((2, 400), np.float32)

    def trained(*totals, **settings):
        for total in totals:
            data = md.MemoryData(data=[x, y], batch_size=2, shuffle=False)
            layers = [md.Convolution(n_filter=2, kernel=(3,)), md.BatchNorm(), md.GlobalPooling(name="pool")]
            net = md.Net([data, *layers, md.SoftmaxLoss(bottoms=["pool", "label"])], backend)
            solver(net, accumulate=2, **settings).solve(max_iter=total)
        return net

    lengths, take = [], Stream.take
    monkeypatch.setattr(Stream, "take", lambda *given: lengths.append((batch := take(*given))["data"].shape) or batch)
    unbroken = trained(5)
    assert sum(shape[0] for shape in lengths if shape[-1] == 400) == 1
    assert_same_bits(trained(1, 2, 5, snapshots=tmp_path), unbroken)
    monkeypatch.setattr(TrainingData, "usual_shapes", lambda _: None)
    for name, value in trained(5).parameters.items():
        np.testing.assert_allclose(unbroken.parameters[name], value, atol=1e-5)
