"""After Dempster, Schmidt and Webb (2021), "MiniRocket", with ideas from Tan and others (2022), "MultiRocket"."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, Window, ops
from minidl.graph.shapes import describe
from minidl.layers import InnerProduct, Layer, Scope
from minidl.layers.fields import Count
from minidl.layers.initializers import Draws
from minidl.layers.spatial import along, cells, padded
from minidl.models.base import Architecture

_TAPS = 9
_KERNELS = np.array([[[2 if tap in high else -1 for tap in range(_TAPS)]] for high in combinations(range(_TAPS), 3)])
_DILATIONS = 12  # at most
_RAMP = 0.1  # half its width, in mean sizes of the response
_WEIGHTS = 1, 0.3, 1  # of how often, how late and how far: in many sets it does not matter where a pattern lies
_BIAS_LR = 1000  # only the bias can say which class is common, and the rate for so many weights would not move it
_LEAST_DEVIATION = 4e-4  # keeps a feature that hardly varied in training from swamping the others in a new row


@dataclass(frozen=True, kw_only=True)
class MiniRocket(Architecture):
    """For few signals, of any length: 84 fixed kernels at many dilations, and a learnt last layer.

    The widest kernel spans `length`, which should be that of a usual row. The features say how often, how late and
    how far a kernel's response to the signal, or to its differences, passes a threshold; each kernel has `n_threshold`
    for each of those. Unlike the papers', a threshold is a narrow ramp, so that the input has a gradient.
    """

    length: Count
    n_threshold: Count = 36

    def parts(self) -> list[Layer]:
        return [
            RocketFeatures(name="features", length=self.length, n_threshold=self.n_threshold),
            InnerProduct(name="scores", output_dim=self.output_dim, weight_init=0.0, bias_lr=_BIAS_LR),
        ]


@dataclass(frozen=True, kw_only=True)
class RocketFeatures(Layer):
    """Standardized on the training rows, which also give the scale of each kernel's thresholds."""

    length: Count
    n_threshold: Count

    fixes_channels = True

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if x.ndim not in (2, 3):
            raise ShapeError(f"it needs (rows, channels, time) or (rows, time), not {describe(x.shape)}.")
        x = x if x.ndim == 3 else x[:, None]
        differences = x - along(padded(scope, x, 2, 1, 0, "edge"), 2, 0, x.shape[2])
        widest = max(1, (self.length - 1) / (_TAPS - 1))
        dilations, counts = np.unique(np.geomspace(1, widest, _DILATIONS).astype(int), return_counts=True)
        counts = np.tile(np.ceil(counts * self.n_threshold / _DILATIONS).astype(int), 2)
        pairs = [(signal, int(dilation)) for signal in (x, differences) for dilation in dilations]
        responses = [_response(*pair, key) for key, pair in enumerate(pairs)]

        # A mean of roots is not ruled by a few spikes. For a Laplace distribution, this scale is the mean size.
        roots = ops.concatenate([ops.mean(ops.sqrt(abs(y)), 2) for y in responses], 1)
        scales = scope.measure("root", "mean", roots) ** 2 * (4 / np.pi) + 1e-12
        gains = ops.reshape(1 / scales, (len(responses), len(_KERNELS), 1))
        ends = np.cumsum(counts) * len(_WEIGHTS) * len(_KERNELS)
        thresholds = np.split(_laplace_quantiles(ends[-1]), ends)
        pooled = [each for k, y in enumerate(responses) for each in _pooled(y * gains[k : k + 1], thresholds[k])]

        features = ops.concatenate(pooled, 2)
        mean, deviation = (scope.measure(name, name, features, keep=(1, 2)) for name in ("mean", "deviation"))
        weights = np.concatenate([np.repeat(_WEIGHTS, count) for count in counts])
        return (features - mean) * (weights / (deviation + _LEAST_DEVIATION))


def _response(x: Blob, dilation: int, key: int) -> Blob:
    """Of several channels, each kernel reads the sum of one to nine, drawn by `key`."""
    _, channels, length = x.shape
    if channels > 1:
        draws = Draws(key).uniform((len(_KERNELS), channels + 1))
        count = np.floor((min(channels, _TAPS) + 1) ** draws[:, :1])
        x = ops.einsum("nct,kc->nkt", x, (draws[:, 1:].argsort(1, kind="stable") < count).astype(float))
    window = Window((length,), (length,), (_TAPS,), (1,), (_TAPS // 2 * dilation,), (dilation,))
    return ops.convolve(x, ops.constant(_KERNELS.astype(float)), window, groups=x.shape[1])


def _laplace_quantiles(count: int) -> np.ndarray:
    """Steps of the golden ratio spread any run of them evenly."""
    share = (np.arange(1, count + 1) * (3 - np.sqrt(5)) / 2 % 1).clip(0.005, 0.995)
    return np.where(share < 0.5, np.log(2 * share), -np.log(2 - 2 * share))


def _pooled(y: Blob, thresholds: np.ndarray) -> list[Blob]:
    """How often, how late and how far `y` passes the thresholds, a third of which serve each question."""
    often, late, far = thresholds.reshape(3, len(_KERNELS), -1, 1)
    y = y[:, :, None]
    time = (ops.positions(y, 3) + 0.5) * (2 / cells(y, 3)) - 1

    def ramp(levels: np.ndarray) -> Blob:
        return ops.minimum(ops.maximum(y - levels, -_RAMP), _RAMP)

    terms = ramp(often), ramp(late) * time, ops.relu(y * np.sign(far) - abs(far))
    return [ops.mean(each, 3) for each in terms]
