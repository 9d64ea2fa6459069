"""Losses for classes. Each takes `bottoms=[scores, label]`, with a label for each row or for each position."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe, row_size
from minidl.layers.fields import Count, Fraction, Integer, NonNegative, Positive
from minidl.layers.metrics import Confusion
from minidl.layers.neurons import softplus
from minidl.layers.scope import Scope, channels_first
from minidl.layers.scores import Loss, Metric, SummedLoss, binary_labels, class_labels, matched, one_hot, row_sum


@dataclass(frozen=True, kw_only=True)
class ClassLoss(Loss):
    """A loss whose labels are classes, one-hot rows or probabilities. One equal to `ignore_label` is left out."""

    ignore_label: Integer | None = None

    threshold: ClassVar[float] = 0.5  # above which a lone prediction means yes

    def one_score_each(self, scores: Shape) -> bool:
        """Whether each score stands for a yes or no of its own, and not for one class among several."""
        return False

    def targets(self, scope: Scope, scores: Blob, label: Blob) -> tuple[Blob, Blob]:
        """The wanted probability for each score, and 0 where the label is ignored or else 1."""
        if self.one_score_each(scores.shape):
            label = binary_labels(scope, scores, label, self.ignore_label)
            return ops.relu(label), label >= 0
        label = class_labels(scope, scores, label, self.ignore_label)
        if label.shape == scores.shape:
            return label, ops.sum(label, 1, keepdims=True) > 0
        return one_hot(scope, label, ops.positions(scores, 1)), label >= 0

    def predict(self, scope: Scope, *inputs: Blob) -> Blob:
        return ops.sigmoid(inputs[0]) if self.one_score_each(inputs[0].shape) else ops.softmax(inputs[0])

    def classify(self, predictions: np.ndarray) -> np.ndarray:
        if not self.one_score_each(predictions.shape):
            return predictions.argmax(1)
        yes = predictions > self.threshold
        return (yes[:, 0] if yes.shape[1:2] == (1,) else yes).astype(np.intp)

    def detail(self, scores: Shape) -> Metric | None:
        threshold = 0 if self.one_score_each(scores) else None
        return Confusion(name=self.name, bottoms=self.bottoms, ignore_label=self.ignore_label, threshold=threshold)


def _require_weights(loss: Loss, argument: str, expected: str) -> None:
    """A list of weights, or "balanced"."""
    if isinstance(given := getattr(loss, argument), str | dict):
        loss.require(argument, given == "balanced", expected)
    else:
        loss.require_numbers(argument)
        weights = np.asarray(getattr(loss, argument))
        loss.require(argument, weights.ndim == 1 and weights.min() >= 0 and weights.any(), expected)
        loss.settle(argument, tuple(weights.tolist()))


@dataclass(frozen=True, kw_only=True)
class SoftmaxLoss(ClassLoss):
    """The cross-entropy of the softmax of the scores: a weighted mean over rows and positions.

    `class_weights` is a list, or `"balanced"` for the inverse of each class's frequency in the training labels.
    `smoothing` spreads that fraction of each label evenly over all the classes. `focal` is the exponent γ of the focal
    loss, which multiplies each class's term by `(1 - p) ** γ`, so that what is easy counts less. It predicts
    probabilities.
    """

    class_weights: Sequence[float] | Literal["balanced"] | None = None
    smoothing: Fraction = 0.0
    focal: NonNegative = 0.0

    def check(self) -> None:
        super().check()
        if self.class_weights is not None:
            expected = 'None, "balanced", or a list of numbers that are at least 0, one for each class'
            _require_weights(self, "class_weights", expected)

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> tuple[Blob, Blob]:
        target, counts = self.targets(scope, scores, label)
        class_weights = self._class_weights(scope, target)
        if class_weights is not None and scope.registry.batch_size == 1 and row_size(counts.shape) == 1:
            warnings.warn(f"{self}: class_weights cancel in a batch of one label. Raise batch_size.", stacklevel=2)
        wanted = weights = target if class_weights is None else target * class_weights
        if self.smoothing:
            even = counts * (self.smoothing / scores.shape[1])
            wanted = weights * (1 - self.smoothing) + (even if class_weights is None else even * class_weights)
        if self.focal:  # a fractional power has no slope at 0
            wanted = wanted * ops.maximum(1 - self.predict(scope, scores), 1e-12) ** self.focal
        return self.cross_entropy(scores, wanted), ops.sum(weights, 1, keepdims=True)

    def cross_entropy(self, scores: Blob, wanted: Blob) -> Blob:
        shifted = scores - ops.max(scores, 1, keepdims=True)
        logs = shifted - ops.log(ops.sum(ops.exp(shifted), 1, keepdims=True))

        def rule(g: Blob) -> list[Blob]:
            return [g * (ops.exp(logs) * ops.sum(wanted, 1, keepdims=True) - wanted), -g * logs]

        return ops.with_gradient(-ops.sum(wanted * logs, 1, keepdims=True), [scores, wanted], rule)

    def _class_weights(self, scope: Scope, target: Blob) -> Blob | None:
        count = target.shape[1]
        if self.class_weights == "balanced":
            frequency = scope.measure("share", "mean", target)
            return 1 / ops.where(frequency > 0, frequency * count, 1)
        if self.class_weights is None:
            return None
        if len(self.class_weights) != count:
            raise ShapeError(f"it has {len(self.class_weights)} class_weights, and scores for {count} classes.")
        return ops.per_channel(ops.constant(np.array(self.class_weights)), target)


@dataclass(frozen=True, kw_only=True)
class MultinomialLogisticLoss(SoftmaxLoss):
    """As `SoftmaxLoss`, for scores that are probabilities already. As in Caffe, one below 1e-20 counts as 1e-20."""

    def cross_entropy(self, scores: Blob, wanted: Blob) -> Blob:
        return -ops.sum(wanted * ops.log(ops.maximum(scores, 1e-20)), 1, keepdims=True)

    def predict(self, scope: Scope, *inputs: Blob) -> Blob:
        return inputs[0]


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropyLoss(ClassLoss, SummedLoss):
    """The cross-entropy of the sigmoid of each score against its label, summed within a row and averaged over rows.

    Labels have the shape of the scores and are 0 or 1, or with `soft_labels=True` anything between.
    `positive_weight` multiplies the loss of the ones. It is a number, a list with one for each label along axis 1, or
    `"balanced"` for each label's ratio of zeros to ones in the training data. It predicts probabilities, and takes
    scores that have been through no sigmoid, unlike Mocha's.
    """

    positive_weight: float | Sequence[float] | Literal["balanced"] = 1.0
    soft_labels: bool = False

    def check(self) -> None:
        super().check()
        self.require("ignore_label", self.ignore_label is None or not self.soft_labels, "None with soft labels")
        if isinstance(self.positive_weight, Real):
            self.require_number("positive_weight", least=0)
        else:
            _require_weights(
                self, "positive_weight", 'a number of at least 0, a list of one for each label, or "balanced"'
            )

    def detail(self, scores: Shape) -> Metric | None:
        return None if self.soft_labels else super().detail(scores)

    def one_score_each(self, scores: Shape) -> bool:
        return True

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> Blob | tuple[Blob, Blob]:
        target, counts = (matched(label, scores, scope), 1) if self.soft_labels else self.targets(scope, scores, label)
        yes = target * self._positive_weight(scope, target, counts)
        return self.reduced((1 - target + yes) * softplus(scores) - yes * scores, counts)

    def _positive_weight(self, scope: Scope, target: Blob, counts: Any) -> Any:
        keep = (1,) if channels_first(target) else ()
        if self.positive_weight == "balanced":
            ones = scope.measure("share", "mean", target, keep)
            zeros = scope.measure("other_share", "mean", counts - target, keep)
            return ops.where(ones * zeros > 0, zeros, 1) / ops.where(ones * zeros > 0, ones, 1)
        if not isinstance(self.positive_weight, tuple):
            return self.positive_weight
        if len(self.positive_weight) != (count := target.shape[1] if keep else 1):
            raise ShapeError(f"positive_weight has {len(self.positive_weight)} numbers, for scores of {count} labels.")
        return np.reshape(self.positive_weight, (-1, *[1] * (target.ndim - 2)))


@dataclass(frozen=True, kw_only=True)
class HingeLoss(ClassLoss, SummedLoss):
    """`max(0, 1 - sign * score) ** norm`, summed within a row and averaged over rows, as in Caffe.

    The sign is +1 for the right class and -1 for the others. One score stands for two classes. It predicts scores.
    """

    norm: Literal[1, 2] = 1

    threshold = 0

    def one_score_each(self, scores: Shape) -> bool:
        return scores[1:2] in ((), (1,))

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> Blob | tuple[Blob, Blob]:
        target, counts = self.targets(scope, scores, label)
        return self.reduced(ops.relu(1 - (2 * target - 1) * scores) ** self.norm, counts)

    def predict(self, scope: Scope, *inputs: Blob) -> Blob:
        return inputs[0]


@dataclass(frozen=True, kw_only=True)
class DiceLoss(ClassLoss):
    """`1 - (2 Σpt + smooth) / (Σp + Σt + smooth)` over each row's positions, averaged over classes and rows.

    `p` is the softmax of the scores, or the sigmoid where there is one channel, and is what it predicts.
    `background=False` leaves the first of several channels out of the mean. Masks that may overlap, one for each
    channel, get a sigmoid each: that is `multilabel=True`, which the net sets itself if its masks are not one-hot, or
    a binary loss reads them too.
    """

    smooth: Positive = 1.0
    background: bool = True
    multilabel: bool = False

    def one_score_each(self, scores: Shape) -> bool:
        return self.multilabel or scores[1:2] == (1,)

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> Blob:
        if scores.ndim < 3:
            raise ShapeError(f"it needs scores of shape (rows, classes, *spatial), not {describe(scores.shape)}.")
        target, counts = self.targets(scope, scores, label)
        p, space = self.predict(scope, scores) * counts, range(2, scores.ndim)
        losses = 1 - (2 * ops.sum(p * target, space) + self.smooth) / (ops.sum(p + target, space) + self.smooth)
        return losses if self.background or scores.shape[1] == 1 else losses[:, 1:]


@dataclass(frozen=True, kw_only=True)
class WassersteinLoss(ClassLoss):
    """The cost of moving the softmax of the scores onto the label, averaged over rows.

    `ground_metric[i, j]` is the cost from class `i` to class `j`. The plan comes from `iterations` Sinkhorn steps
    with the kernel `exp(-sharpness * ground_metric)`; Mocha calls the sharpness `lambda`. It predicts probabilities.
    """

    ground_metric: np.ndarray
    sharpness: float = 1.0
    iterations: Count = 20

    def check(self) -> None:
        super().check()
        self.require_numbers("ground_metric")
        self.require("ground_metric", np.ndim(self.ground_metric) == 2 and self.ground_metric.min() >= 0, "costs ≥ 0")
        self.require_number("sharpness", least=0, most=30 / max(self.ground_metric.max(), 1e-30))  # float32's range

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> tuple[Blob, Blob]:
        if scores.ndim != 2 or self.ground_metric.shape != scores.shape[1:] * 2:
            raise ShapeError(
                f"it needs scores (rows, K) and a ground_metric (K, K), not {describe(scores.shape)} and "
                f"{self.ground_metric.shape}."
            )
        target, counts = self.targets(scope, scores, label)
        target = ops.where(counts, target, 1 / scores.shape[1])
        source, kernel = ops.softmax(scores), np.exp(-self.sharpness * self.ground_metric)

        def step(u: Blob, _: None) -> tuple[Blob, None]:
            u = source / ((target / (u @ kernel)) @ kernel.T)
            return u / ops.sum(u, 1, keepdims=True), None  # the plan ignores the scale of u, which could drift away

        u, _ = ops.scan(step, source, length=self.iterations)
        cost = u * ((target / (u @ kernel)) @ (kernel * self.ground_metric).T)
        return row_sum(cost * counts), ops.broadcast(counts, (ROWS, 1))
