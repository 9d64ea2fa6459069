"""Losses for values."""

from dataclasses import dataclass

from minidl.graph import ROWS, Blob, Shape, ops
from minidl.layers.fields import NonNegative, Positive
from minidl.layers.metrics import Fit
from minidl.layers.neurons import safe_sqrt
from minidl.layers.scope import Scope, channels_first
from minidl.layers.scores import Loss, Metric, SummedLoss, binary_labels, matched, row_sum


@dataclass(frozen=True, kw_only=True)
class RegressionLoss(SummedLoss):
    """A loss of `bottoms=[prediction, target]`.

    With `standardize=True` the net learns the target's standardized channels, and predicts in the target's own units.
    With `skip_missing=True` a target that is NaN is left out, and so is a row that has no other.
    """

    standardize: bool = False
    skip_missing: bool = False

    def penalty(self, difference: Blob) -> Blob:
        raise NotImplementedError

    def forward(self, scope: Scope, prediction: Blob, target: Blob) -> Blob | tuple[Blob, Blob]:
        target = matched(target, prediction, scope)
        if self.standardize:
            mean, deviation = _units(scope, target)
            target = (target - mean) / deviation
        if not self.skip_missing:
            return self.reduced(self.penalty(prediction - target))
        present = ops.equal(target, target)
        losses = self.penalty(ops.where(present, prediction - target, 0))
        return (row_sum(losses), row_sum(present) > 0) if self.reduction == "sum" else (losses, present)

    def predict(self, scope: Scope, *inputs: Blob) -> Blob:
        if not self.standardize:
            return inputs[0]
        mean, deviation = _units(scope, inputs[0])  # the figures that `forward` measured on the target
        return inputs[0] * deviation + mean

    def detail(self, scores: Shape) -> Metric:
        return Fit(name=self.name, bottoms=self.bottoms, skip_missing=self.skip_missing)


def _units(scope: Scope, x: Blob) -> tuple[Blob, Blob]:
    keep = (1,) if channels_first(x) else ()
    return scope.measure("mean", "mean", x, keep), scope.measure("deviation", "deviation", x, keep)


@dataclass(frozen=True, kw_only=True)
class SquareLoss(RegressionLoss):
    """Half the squared distance, averaged over rows."""

    def penalty(self, difference: Blob) -> Blob:
        return 0.5 * difference * difference


@dataclass(frozen=True, kw_only=True)
class AbsoluteLoss(RegressionLoss):
    """The sum of the absolute differences, averaged over rows."""

    def penalty(self, difference: Blob) -> Blob:
        return abs(difference)


@dataclass(frozen=True, kw_only=True)
class HuberLoss(RegressionLoss):
    """As `SquareLoss` for differences up to `delta`, and growing in a straight line beyond."""

    delta: Positive = 1.0

    def penalty(self, difference: Blob) -> Blob:
        size = abs(difference)
        return ops.where(size < self.delta, 0.5 * size * size, self.delta * (size - 0.5 * self.delta))


@dataclass(frozen=True, kw_only=True)
class GaussianKLLoss(SummedLoss):
    """The divergence of `bottoms=[mean, log_variance]` from the standard normal, averaged over rows.

    That is `Σ (mean² + variance - 1 - log_variance) / 2`. It predicts the mean.
    """

    def forward(self, scope: Scope, mean: Blob, log_variance: Blob) -> Blob | tuple[Blob, Blob]:
        log_variance = matched(log_variance, mean, scope)
        return self.reduced(0.5 * (mean * mean + ops.exp(log_variance) - 1 - log_variance))


@dataclass(frozen=True, kw_only=True)
class ContrastiveLoss(Loss):
    """For `bottoms=[a, b, similar]` at distance `d`: `d² / 2` where `similar` is 1, else `max(0, margin - d)² / 2`.

    It is averaged over rows, and predicts `d`.
    """

    margin: NonNegative = 1.0

    def forward(self, scope: Scope, a: Blob, b: Blob, similar: Blob) -> Blob:
        distance = self.predict(scope, a, b)
        similar = binary_labels(scope, distance, similar)
        return 0.5 * (similar * distance**2 + (1 - similar) * ops.relu(self.margin - distance) ** 2)

    def predict(self, scope: Scope, *inputs: Blob) -> Blob:
        a, b = inputs
        return safe_sqrt(ops.reshape(row_sum((a - matched(b, a, scope)) ** 2), (ROWS,)))
