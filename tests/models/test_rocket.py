"""MiniRocket's features."""

from itertools import combinations

import numpy as np
import pytest

import minidl as md


def features_of(rows, length, backend):
    model = md.models.MiniRocket(name="model", output_dim=2, length=length, n_threshold=1)
    return md.Net([md.MemoryData(data=[rows], tops=["data"], batch_size=4), model], backend)


def test_they_are_those_of_plain_loops():
    x = np.random.default_rng(0).normal(size=(6, 17)).astype(np.float32).astype(float)
    kernels = [np.where(np.isin(range(9), high), 2, -1) for high in combinations(range(9), 3)]
    golden = (np.arange(1, 4 * 3 * 84 + 1) * 0.3819660112501051 % 1).clip(0.005, 0.995).reshape(4, 3, 84, 1)
    levels, expected = iter(-np.sign(golden - 0.5) * np.log(1 - 2 * abs(golden - 0.5))), []
    for signals in x, np.diff(x, prepend=x[:, :1]):
        for dilation in 1, 2:
            spread = [np.kron(kernel, np.eye(dilation)[0])[: 8 * dilation + 1] for kernel in kernels]
            y = np.array([[np.correlate(signal, kernel, "same") for kernel in spread] for signal in signals])
            y /= np.sqrt(abs(y)).mean((0, 2))[:, None] ** 2 * 4 / np.pi
            often, late, far = next(levels)
            time, beyond = np.linspace(-16 / 17, 16 / 17, 17), np.where(far > 0, y - far, far - y)
            expected += [(y - often).clip(-0.1, 0.1), (y - late).clip(-0.1, 0.1) * time, beyond.clip(0)]
    expected = np.stack(expected, 2).mean(3)
    deviation = np.where(expected.std(0) > 1e-12, expected.std(0), 1)
    found = features_of(x, 17, "cpu").predict(x, "model/features")
    np.testing.assert_allclose(
        found, (expected - expected.mean(0)) / (deviation + 4e-4) * np.tile([1, 0.3, 1], 4), atol=5e-3
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_a_row_gets_what_it_would_alone(channels):
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=(channels, length)) for length in (12, 1, 30, 7, 19)]
    net = features_of(rows, 9, "reference")
    alone = np.concatenate([net.predict(row[None], "model/features") for row in rows])
    np.testing.assert_allclose(net.predict(rows, "model/features"), alone, atol=1e-6)
